"""One layer's line in a summary, and how its parts are written."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn.graph.model import Graph
from jaxrnn.layers._running import children_of
from jaxrnn.layers._wiring import Node, Source, Wiring
from jaxrnn.layers.base import Layer, Wrapper
from jaxrnn.layers.tied import Tied
from jaxrnn.stack import SideBySide, Stack


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer of a `Summary`.

    Attributes:
        path: the labels that lead to it, which are none for the model itself.
        layer: the layer.
        sources: what it reads: labels beside its own, or the inputs of the layer that it is in.
        output: a `jax.ShapeDtypeStruct` for each array of its output, in the caller's layout.
        state: likewise for its state.
        num_params: how many numbers its params hold, with those of the layers inside it.
        shares: the label of the node whose weights it uses, or None.
    """

    path: tuple[str, ...]
    layer: Layer
    sources: tuple[str, ...]
    output: PyTree
    state: PyTree
    num_params: int
    shares: str | None

    @property
    def label(self) -> str:
        """The path, as `freeze` takes it: "enc/forward"."""
        return "/".join(self.path)


def wiring_of(layer: Layer) -> Wiring | None:
    """What each child reads. Of a user's container, only its children are known."""
    if isinstance(layer, Wrapper):
        return wiring_of(layer.layer)
    if isinstance(layer, Graph):
        return layer._wired
    if not layer._holds_others:
        return None
    children = children_of(layer)
    own, outer = [Source(label, label) for label in children], Source("input", None)
    if isinstance(layer, Stack | Tied):
        entries = zip(children.items(), [outer, *own], strict=False)
        return Wiring({k: Node(inner, (source,)) for (k, inner), source in entries}, (own[-1],))
    sources = (outer,) if isinstance(layer, SideBySide) else ()
    return Wiring({label: Node(inner, sources) for label, inner in children.items()}, tuple(own))


def walk(node: Node, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Each layer, and then those inside it."""
    yield path, node
    wiring = wiring_of(node.layer)
    for label, inner in wiring.nodes.items() if wiring else ():
        yield from walk(inner, (*path, label))


def texts(sources: Sequence[Source]) -> tuple[str, ...]:
    return tuple(source.text for source in sources)


def brief(value: Any) -> str:
    """A layer as a user writes it, without defaults or layers that have their own rows."""
    if not isinstance(value, Layer):
        return getattr(value, "__name__", None) or repr(value)
    layer: Any = value
    declared = dataclasses.fields(layer) if hasattr(layer, "__dataclass_fields__") else ()
    fields = [field for field in declared if field.repr]
    if isinstance(value, Stack | Graph | SideBySide):
        fields = [field for field in fields if field.kw_only]
    elif not isinstance(value, Wrapper):
        shown = list(children_of(value).values())
        fields = [
            field for field in fields if not any(getattr(value, field.name) is c for c in shown)
        ]
    settings = [
        brief(setting) if field.default is dataclasses.MISSING else f"{field.name}={brief(setting)}"
        for field in fields
        if (setting := getattr(value, field.name)) != field.default
    ]
    return type(value).__name__ + (f"({', '.join(settings)})" if settings else "")


def shapes(tree: PyTree) -> str:
    """Such as `h: [8, 64], c: [8, 64]`."""
    return ", ".join(each_shape(tree))


def each_shape(tree: PyTree) -> list[str]:
    def entry(value: PyTree) -> str:
        return shapes(value) if hasattr(value, "shape") else f"({shapes(value)})"

    if hasattr(tree, "shape"):
        return [str(list(tree.shape))]
    named = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(named, Mapping):
        return [f"{k}: {entry(v)}" for k, v in named.items() if jax.tree.leaves(v)]
    return list(map(entry, tree if isinstance(tree, tuple | list) else jax.tree.leaves(tree)))


def printable(text: str) -> str:
    """Spells out what would break a line or steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
