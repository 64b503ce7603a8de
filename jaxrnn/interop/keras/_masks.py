"""Follows Keras's masks, which belong to single tensors, and which some layers drop.

A mask becomes a node of the converted model. Every layer reads every step, as it does in Keras.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrnn import graph
from jaxrnn._model import Cell, Layer
from jaxrnn.graph.model import Graph
from jaxrnn.interop import _network
from jaxrnn.interop._network import Path, Value
from jaxrnn.interop._sources import differs
from jaxrnn.interop.keras._configs import ACTIVATIONS, CELLS, is_operation, name_of
from jaxrnn.interop.keras._sources import Entry, Version
from jaxrnn.layers.masking import Masking, SkipMasked
from jaxrnn.layers.stochastic import Dropout
from jaxrnn.stack import Bidirectional, Stack

_ALWAYS_KEEP = (
    *("InputLayer", "Dense", "Dropout", "SpatialDropout1D", "ActivityRegularization"),
    *("LayerNormalization", "BatchNormalization", *ACTIVATIONS),
)
_LOOPS = *CELLS, "RNN", "Bidirectional", "TimeDistributed"
_LOOPS_DROP_MASKS = 3, 16, 0  # earlier versions keep them, and no later one has been tried


class Masked(NamedTuple):
    value: Value
    mask: Value | None = None


def masking(path: Path, x: Value, padding: float) -> Masked:
    pair = _network.add(path, Masking(padding), {}, x)
    zeroed = dataclasses.replace(pair, part="[0]") if padding else x
    return Masked(zeroed, dataclasses.replace(pair, part="[1]", width=1))


def mask_of(x: Masked, entry: Entry) -> Value | None:
    """The mask that the layer `entry` reads with `x`."""
    if x.mask is None or x.mask.is_reversed == x.value.is_reversed:
        return x.mask
    differs(
        "go_backwards",
        f"Keras gives {name_of(entry)} a sequence that go_backwards has reversed, with a mask that "
        "is not reversed, while in jaxrnn each step keeps its own mask",
    )
    return dataclasses.replace(x.mask, is_reversed=x.value.is_reversed)


def mask_after(entry: Entry, mask: Value | None, version: Version) -> Value | None:
    """The mask of the sequence that a layer with one input returns."""
    kind = entry["class_name"]
    if kind in _LOOPS and mask and version > _LOOPS_DROP_MASKS:
        differs("mask", f"{name_of(entry)} passes on its mask, which this Keras may not do")
    keeps = kind in _ALWAYS_KEEP or (kind == "Identity" and version >= (3,))
    return mask if keeps or (kind in _LOOPS and version != _LOOPS_DROP_MASKS) else None


def skipping(layer: Layer) -> Layer:
    """A recurrent layer with the same params and state, which takes a pair `(xs, mask)`."""
    if isinstance(layer, Cell):
        return SkipMasked(layer)
    if isinstance(layer, Bidirectional):
        return Bidirectional(skipping(layer.forward), skipping(layer.backward), merge=layer.merge)
    assert isinstance(layer, Stack)
    nodes, last = dict[str, tuple[Layer | str, ...]](), "input[0]"
    for label, inner in layer.layers:
        is_dropout = isinstance(inner, Dropout)
        nodes[label] = (inner, last) if is_dropout else (skipping(inner), last, "input[1]")
        last = label
    return Graph(nodes, last)


def zeroed(path: Path, x: Value, mask: Value) -> Value:
    return _network.add(beside(path, "zeroed"), graph.Multiply(), {}, x, mask, width=x.width)


def merge(path: Path, entry: Entry, how: str, sources: list[Masked], version: Version) -> Masked:
    """Keras 2 joins masks by AND, and Keras 3.0 to 3.3 drop them.

    Later versions join them by OR, and leave a masked input out of a product, maximum or minimum.
    """
    drops, is_newer = is_operation(entry) or (3,) <= version < (3, 4), version >= (3, 4)
    masks = [None if drops else mask_of(x, entry) for x in sources]

    def joined(*masks: Value | None) -> Value | None:
        if not (all(masks) if is_newer else any(masks)):
            return None
        how = "maximum" if is_newer else "minimum"
        return _network.merge(beside(path, "mask"), how, *dict.fromkeys(filter(None, masks)))

    def select(mask: Value | None, a: Value, b: Value) -> Value:
        return _network.add(beside(path, "select"), graph.Select(), {}, mask, a, b) if mask else a

    def where_unmasked(a: Masked, b: Masked) -> Masked:
        both = _network.merge(path, how, a.value, b.value)
        value = select(b.mask, select(a.mask, both, b.value), a.value)
        return Masked(value, joined(a.mask, b.mask))

    values = [x.value for x in sources]
    if not (any(masks) and is_newer and how in ("multiply", "maximum", "minimum")):
        return Masked(_network.merge(path, how, *values), joined(*masks))
    value, mask = functools.reduce(where_unmasked, map(Masked, values, masks))
    return Masked(zeroed(path, value, mask) if mask and how == "multiply" else value, mask)


class GivenMasks:
    """Converts the `mask=` arguments in a functional model.

    Keras 3.0 to 3.15 write their own masks there too, as ORs of comparisons with the padding.
    """

    def __init__(self, layers: dict[str, Entry], read: Callable[[Any], Value]):
        self._layers = layers
        self._compared = functools.cache(
            lambda name, history, padding: masking((name,), read(history), padding).mask
        )

    def attach(self, given: Any, x: Masked, reader: Entry) -> Masked:
        try:
            terms = dict.fromkeys(self._terms(given))
        except LookupError:
            terms = {}
        if not terms:
            differs(
                "mask",
                f"{name_of(reader)} is given a mask that cannot be converted, so it would follow "
                "only the mask of its input and the one that you pass to apply",
            )
            return x
        masks = list(filter(None, terms))
        return Masked(
            x.value, None if None in terms else _network.merge(("mask",), "maximum", *masks)
        )

    def _terms(self, tensor: Any) -> list[Value | None]:
        """The masks whose OR is `tensor`, reduced over any features. None is True at every step."""
        if not isinstance(tensor, dict):  # as Keras 2 writes a tensor
            raise LookupError
        name, call, _ = tensor["config"]["keras_history"]
        step, rank = self._layers[name], len(tensor["config"]["shape"])
        arguments, axis = step["inbound_nodes"][call]["args"], step["config"].get("axis")
        match is_operation(step) and step["class_name"], arguments, rank, axis:
            case "NotEqual", [{"config": x}, int() | float() as padding], 2 | 3, None:
                return [self._compared(name, tuple(x["keras_history"]), padding)]
            case "ZerosLike" | "OnesLike" as kind, _, 3, None:
                return [None] * (kind == "OnesLike")
            case (
                ("Any", [{"config": {"shape": [_, _, _]}}] as parts, 2, -1 | [-1])
                | ("ExpandDims", parts, 3, -1)
                | ("Concatenate", [parts], 3, -1 | 2)
            ):
                return [term for part in parts for term in self._terms(part)]
            case "LogicalOr", [{"config": a}, {"config": b}], _, None:
                if len(a["shape"]) == len(b["shape"]):
                    return [*self._terms(arguments[0]), *self._terms(arguments[1])]
        raise LookupError


def beside(path: Path, role: str) -> Path:
    """The path of a node that Keras has no layer for."""
    return *path[:-1], f"{path[-1]}_{role}"
