"""Builds a model's graph a layer at a time, for the importers of whole models.

A value is either a sequence or one vector per sequence. A vector is represented as the
`last_output` of the node that produced it, so the layers after it need no special handling.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.labels import flat_sources, numbered
from jaxrnn._model import Layer, Node
from jaxrnn._model.wiring import owner_of
from jaxrnn.activations import Activation
from jaxrnn.graph.model import Graph
from jaxrnn.interop._assemble import Converted, labelled, with_frozen
from jaxrnn.interop._sources import is_copy
from jaxrnn.layers.affine import Affine
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense
from jaxrnn.layers.pooling import Pool, Repeat
from jaxrnn.layers.tied import Tied
from jaxrnn.stack import Reverse

Path = tuple[str, ...]  # the names of the enclosing models, and then a layer's own
MAX_SIZE = 2**15
# Every length up to the largest that is followed, and one that stands for all the others.
SIZES = np.append(np.arange(1, MAX_SIZE + 1), 2**31)


class _Details(NamedTuple):
    path: Path
    params: PyTree = None
    frozen: Sequence[str] = ()
    reads_vectors: bool = False


class Network:
    """The nodes of a `Wiring`. Some go unused, so they have numbers until `assemble` names them."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.details: dict[str, _Details] = {}  # of the inputs too
        self.owners: dict[Hashable, str] = {}  # the first node to use each of the source's weights

    def input(self, name: str, width: int | None = None) -> "Value":
        self.details[label := str(len(self.details))] = _Details((name,))
        return Value(self, label, width)

    def put(self, node: Node, details: _Details) -> str:
        self.nodes[label := str(len(self.details))], self.details[label] = node, details
        return label

    def copy(self, label: str, reads_vectors: bool = False, **changes: Any) -> str:
        node = replace(self.nodes[label], shares=owner_of(label, self.nodes[label]), **changes)
        return self.put(node, self.details[label]._replace(reads_vectors=reads_vectors))

    def inputs_of(self, label: str) -> list[tuple[str, str]]:
        """The label of each source, and its index in brackets if it has one."""
        sources = map(str, flat_sources(self.nodes[label].sources))
        return [(own := source.partition("[")[0], source[len(own) :]) for source in sources]


@dataclass(frozen=True)
class Value:
    network: Network
    label: str
    width: int | None = None
    part: str = ""  # its index in brackets, if the node has several outputs
    is_vector: bool = False
    is_reversed: bool = False  # the source library stores it in reverse time order
    is_static: bool = False  # it is computed from `constants` alone
    lengths: np.ndarray = field(default_factory=lambda: SIZES, compare=False)  # for each of `SIZES`

    @property
    def layer(self) -> Layer | None:
        """That of its node, or None for an input."""
        return getattr(self.network.nodes.get(self.label), "layer", None)

    def has_steps_of(self, other: "Value") -> bool:
        """An input that is too short for either of them does not count."""
        return not (
            (self.lengths != other.lengths) & (self.lengths > 0) & (other.lengths > 0)
        ).any()


def add(
    path: Path,
    layer: Layer,
    params: PyTree,
    *sources: Value,
    width: int | None = None,
    weights: Hashable = None,
    frozen: Sequence[str] = (),
) -> Value:
    """Adds a layer and returns its output. Layers with equal `weights` share their params."""
    if len({source.is_vector for source in sources}) > 1:
        raise ValueError(f"{path[-1]!r} combines a sequence with one vector per sequence")
    if sources[0].is_vector and not all(map(sources[0].has_steps_of, sources)):
        sources = tuple(last_of(repeated(source, 1)) for source in sources)
    first, network, widths = sources[0], sources[0].network, [source.width for source in sources]
    if not all(first.has_steps_of(s) and first.is_reversed == s.is_reversed for s in sources):
        raise ValueError(f"{path[-1]!r} combines sequences that differ in length or in time order")
    if width is None and None not in widths:
        width = (sum if isinstance(layer, graph.Concatenate) else max)(filter(None, widths))
    node = Node(layer, tuple(s.label + s.part for s in sources), shares=network.owners.get(weights))
    label = network.put(node, _Details(path, params, frozen, first.is_vector))
    if weights is not None:
        network.owners.setdefault(weights, label)
    is_static = first.is_vector and all(source.is_static for source in sources)
    lengths = layer.output_lengths(first.lengths)
    return Value(network, label, width, "", first.is_vector, first.is_reversed, is_static, lengths)


def add_temporal(
    path: Path, layer: Layer, params: PyTree, source: Value, *others: Value, **options: Any
) -> Value:
    """Like `add`, for a layer whose result depends on the order of the steps."""
    if source.is_vector:
        raise ValueError(f"{path[-1]!r} needs a sequence, but gets one vector per sequence")
    if source.is_reversed and layer.changes_time:
        raise ValueError(f"{path[-1]!r} changes the length of a sequence that is reversed")
    layer = Reverse(layer) if source.is_reversed else layer
    return add(path, layer, params, source, *others, **options)


def activate(path: Path, activation: Activation, source: Value) -> Value:
    return add(path, graph.Activation(activation), {}, source)


def constant(path: Path, name: str, sequence: Value, width: int | None) -> Value:
    value = add(path, graph.Constant(name), {}, sequence)
    return replace(last_of(value), width=width, is_static=True)


def batch_norm(statistics: Sequence[Any], epsilon: float) -> Converted:
    """Batch normalization at inference. `statistics` is its gain, offset, mean and variance."""
    gain, offset, mean, variance = statistics
    params = {
        "scale": gain,
        "offset": offset,
        "mean": mean,
        "deviation": np.sqrt(variance + epsilon),
    }
    return Converted(Affine(standardize=True), params)


def merge(path: Path, how: str, *sources: Value) -> Value:
    if how == "mean":
        return activate(path, ("linear", 1 / len(sources), 0), merge(path, "add", *sources))
    nodes = {"concatenate": graph.Concatenate, "add": graph.Add, "multiply": graph.Multiply}
    if how in nodes:
        return add(path, nodes[how](), {}, *sources)
    return functools.reduce(
        functools.partial(add, path, graph.Function(getattr(jnp, how)), {}), sources
    )


def slice_features(source: Value, start: int, stop: int) -> Value:
    if source.width in (None, stop - start):
        return source
    sections = [size for size in (start, stop - start, (source.width or 0) - stop) if size]
    split = add(("split",), graph.Split(sections), {}, source, width=stop - start)
    return replace(split, part=f"[{int(start > 0)}]")


def last_of(source: Value) -> Value:
    """The `last_output` of the node that produces `source`."""
    return replace(source, is_vector=True, is_reversed=False)


def pool(path: Path, mode: str, source: Value) -> Value:
    return last_of(add_temporal(path, Pool(mode), {}, source))


def repeated(vector: Value, count: int) -> Value:
    """Repeats a vector over time, at the nodes that produced it; later layers run on the copies."""
    label = _rebuilt(vector, lambda node: {"layer": Repeat(node.layer, count)}, False)
    return replace(vector, label=label, is_vector=False, lengths=np.full_like(SIZES, count))


def alongside(static: Value, other: Value) -> Value:
    """Static features on the time axis of another value."""
    label = static.label
    if not static.has_steps_of(other):
        label = _rebuilt(static, lambda _: {"sources": (other.label + other.part,)}, True)
    return replace(static, label=label, is_vector=other.is_vector, lengths=other.lengths)


def _rebuilt(vector: Value, changes: Callable[[Node], Any], reads_vectors: bool) -> str:
    """Copies the nodes that compute a vector, with `changes` to those that read a sequence."""
    network = vector.network

    @functools.cache
    def copy(label: str) -> str:
        if label not in network.nodes:
            name = network.details[label].path[-1]
            raise ValueError(f"the input {name!r} has no time axis, and is repeated")
        if not network.details[label].reads_vectors:
            return network.copy(label, **changes(network.nodes[label]))
        sources = tuple(copy(own) + part for own, part in network.inputs_of(label))
        return network.copy(label, reads_vectors, sources=sources)

    return copy(vector.label)


def tie(embedding: Value, source: Value, bias: np.ndarray, frozen: Sequence[str]) -> Value:
    """The logits from multiplying `source` by the embedding's own table (tied weights)."""
    network, label = source.network, embedding.label
    body, node = assemble(source, start=label), network.nodes[label]
    params = {"embedding": network.details[label].params, "body": body.params, "b": bias}
    node = Node(Tied(node.layer, body.model), node.sources, shares=owner_of(label, node))
    label = network.put(node, _Details(("tied",), params, frozen))
    return replace(source, label=label, width=len(bias), part="")


def assemble(outputs: PyTree, start: str | None = None) -> Converted:
    """A `Stack` if the layers form a chain, otherwise a `Graph`. `start` replaces the input."""
    ends: list[Value] = jax.tree.leaves(outputs)
    network, reads = ends[0].network, collections.Counter(end.label for end in ends)
    nodes: dict[str, Node] = {}
    for label, node in reversed(network.nodes.items()):
        if label in reads and label != start:
            nodes[label] = node
            reads.update(own for own, _ in network.inputs_of(label))
    nodes = dict(reversed(nodes.items()))
    names = {label: network.details[label].path[0] for label in reads if label not in nodes}
    if start is not None and list(names) != [start]:
        name = network.details[start].path[-1]
        raise ValueError(f"the layers between {name!r} and its tied output layer read other inputs")
    names = names if start is None else {start: "input"}

    uses = collections.Counter(itertools.starmap(owner_of, nodes.items()))
    is_alone = {k: reads[k] == uses[owner_of(k, node)] == 1 for k, node in nodes.items()}
    layers, folded_into, is_chain = dict[str, Layer](), {}, not ends[0].part
    for label, node in nodes.items():
        (before, part), *others = network.inputs_of(label)
        is_chain &= is_alone[label] and not (part or others)
        match layers.get(before), node.layer:
            case (Dense() | Conv1D()) as bare, graph.Activation(activation) if (
                is_alone[before] and bare.activation is None
            ):
                layers[before], folded_into[label] = replace(bare, activation=activation), before
            case _:
                layers[label] = node.layer
    entries = {
        label: with_frozen(
            Converted(layer, network.details[label].params), network.details[label].frozen
        )
        for label, layer in layers.items()
    }
    if is_chain and isinstance(outputs, Value) and list(names.values()) == ["input"]:
        return _stack([(network.details[label].path, entry) for label, entry in entries.items()])

    def source(label: str, part: str) -> str:
        return names[folded_into.get(label, label)] + part

    named, params, owners = dict[str, tuple[Any, ...]](), {}, dict[str, str]()
    for label, (layer, own) in entries.items():
        name = numbered(".".join(network.details[label].path), {"input", *names.values()})
        owner = owners.setdefault(owner_of(label, nodes[label]), name) if own else name
        if owner == name:
            params[name] = own
        elif not is_copy(Converted(named[owner][0], params[owner]), Converted(layer, own)):
            raise ValueError(f"{owner!r} and {name!r} use the same weights in different ways")
        sources = itertools.starmap(source, network.inputs_of(label))
        named[name], names[label] = (layer if owner == name else owner, *sources), name
    model = Graph(named, jax.tree.map(lambda value: source(value.label, value.part), outputs))
    model.output_lengths(np.ones(1, int))  # raises if the outputs differ in length
    return Converted(model, params)


def _stack(entries: list[tuple[Path, Converted]]) -> Converted:
    layers: dict[str, Converted] = {}
    for (label, is_model), group in itertools.groupby(entries, lambda e: (e[0][0], len(e[0]) > 1)):
        inner = [(path[1:], entry) for path, entry in group]
        for entry in [_stack(inner)] if is_model else [entry for _, entry in inner]:
            layers[numbered(label, layers)] = entry
    return labelled(layers) if layers else Converted(graph.Identity(), {})
