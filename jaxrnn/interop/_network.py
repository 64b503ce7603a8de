"""The dataflow graph that the whole-model importers build, and its conversion to a model.

A value is either a sequence or one vector per sequence. A vector is represented as the
`last_output` of the node that produced it, so the layers after it need no special handling.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.labels import numbered
from jaxrnn._model import Layer
from jaxrnn.activations import Activation
from jaxrnn.graph.model import Graph
from jaxrnn.interop._assemble import Converted, labelled
from jaxrnn.layers.affine import Affine
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense
from jaxrnn.layers.pooling import Pool, Repeat
from jaxrnn.layers.tied import Tied
from jaxrnn.stack import Reverse

Path = tuple[str, ...]
_SERIAL = itertools.count()
_PROBE_LENGTHS = (*range(1, 9), *range(1000, 1064))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    path: Path  # the labels of the enclosing models, and then its own
    layer: Layer | None = None  # None for an input
    params: PyTree = None
    sources: tuple["Value", ...] = ()
    weights: Hashable = dataclasses.field(default_factory=object)  # equal if weights are shared
    serial: int = dataclasses.field(default_factory=_SERIAL.__next__, init=False)


@dataclasses.dataclass(frozen=True)
class Value:
    node: Node
    width: int | None = None
    part: int | None = None  # its index, if the node has several outputs
    is_vector: bool = False
    is_reversed: bool = False  # the source library stores it in reverse time order
    time: tuple[int, ...] = _PROBE_LENGTHS  # its length for each probe length of the input


def model_input(name: str, width: int | None = None) -> Value:
    """An input of the model. `name` is what a `Graph` calls it."""
    return Value(Node((name,)), width)


def add(
    path: Path,
    layer: Layer,
    params: PyTree,
    source: Value,
    *others: Value,
    width: int | None = None,
    weights: Hashable = None,
) -> Value:
    """Adds a layer and returns its output. By default, the width is inferred from the sources."""
    sources = source, *others
    if len({source.is_vector for source in sources}) > 1:
        raise ValueError(f"{path[-1]!r} combines a sequence with one vector per sequence")
    if len({source.time for source in sources}) > 1 and sources[0].is_vector:
        sources = tuple(last_of(repeated(source, 1)) for source in sources)
    if len({(source.time, source.is_reversed) for source in sources}) > 1:
        raise ValueError(f"{path[-1]!r} combines sequences that differ in length or in time order")
    first, widths = sources[0], [source.width for source in sources]
    if width is None and None not in widths:
        width = (sum if isinstance(layer, graph.Concatenate) else max)(filter(None, widths))
    node = Node(path, layer, params, sources, object() if weights is None else weights)
    time = tuple(layer.output_lengths(np.array(first.time)).tolist())
    return Value(node, width, None, first.is_vector, first.is_reversed, time)


def add_temporal(
    path: Path, layer: Layer, params: PyTree, source: Value, *others: Value, **options: Any
) -> Value:
    """Like `add`, for a layer whose result depends on the order of the steps."""
    if source.is_vector:
        raise ValueError(f"{path[-1]!r} needs a sequence, but gets one vector per sequence")
    if source.is_reversed:
        if layer.output_lengths(lengths := np.ones(1, int)) is not lengths:
            raise ValueError(f"{path[-1]!r} changes the length of a sequence that is reversed")
        layer = Reverse(layer)
    return add(path, layer, params, source, *others, **options)


def activate(path: Path, activation: Activation, source: Value) -> Value:
    return add(path, graph.Activation(activation), {}, source)


def affine(
    path: Path,
    scale: np.ndarray,
    offset: np.ndarray,
    source: Value,
    frozen: tuple[str, ...] = (),
    **options: Any,
) -> Value:
    """`x * scale + offset`, feature by feature."""
    params = {"scale": scale, "offset": offset}
    return add(path, Affine(frozen), params, source, width=len(scale), **options)


def batch_norm(
    path: Path, source: Value, statistics: Sequence[Any], epsilon: float, **options: Any
) -> Value:
    """Batch normalization at inference. `statistics` is its gain, offset, mean and variance."""
    gain, offset, mean, variance = statistics
    scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
    scale, offset = (x.astype(mean.dtype) for x in (scale, offset - mean * scale))
    return affine(path, scale, offset, source, **options)


def merge(path: Path, how: str, *sources: Value) -> Value:
    if how == "mean":
        return activate(path, ("linear", 1 / len(sources), 0), merge(path, "add", *sources))
    nodes = {"concatenate": graph.Concatenate, "add": graph.Add, "multiply": graph.Multiply}
    if how in nodes:
        return add(path, nodes[how](), {}, *sources)
    value, *others = sources
    for other in others:
        value = add(path, graph.Function(getattr(jnp, how)), {}, value, other)
    return value


def slice_features(source: Value, start: int, stop: int) -> Value:
    if stop - start == source.width:
        return source
    assert source.width is not None
    sections = [size for size in (start, stop - start, source.width - stop) if size]
    split = add(("split",), graph.Split(sections), {}, source, width=stop - start)
    return dataclasses.replace(split, part=int(start > 0))


def last_of(source: Value) -> Value:
    """The `last_output` of the node that produces `source`."""
    return dataclasses.replace(source, is_vector=True, is_reversed=False)


def pool(path: Path, mode: str, source: Value) -> Value:
    return last_of(add_temporal(path, Pool(mode), {}, source))


def repeated(vector: Value, count: int) -> Value:
    """Repeats a vector over time, at the node that produced it; later layers run on the copies."""
    nodes: dict[Node, Node] = {}
    time = (count,) * len(vector.time)

    def copies(value: Value) -> Value:
        if (node := value.node) not in nodes:
            if node.layer is None:
                raise ValueError(f"the input {node.path[-1]!r} has no time axis, and is repeated")
            if node.sources[0].is_vector:
                nodes[node] = dataclasses.replace(node, sources=tuple(map(copies, node.sources)))
            else:
                nodes[node] = dataclasses.replace(node, layer=Repeat(node.layer, count))
        return dataclasses.replace(value, node=nodes[node], is_vector=False, time=time)

    return copies(vector)


def tie(path: Path, embedding: Node, source: Value, bias: np.ndarray) -> Value:
    """The logits from multiplying `source` by the embedding's own table (tied weights)."""
    assert embedding.layer is not None
    body = assemble(source, start=embedding)
    params = {"embedding": embedding.params, "body": body.params, "b": bias}
    node = Node(
        path, Tied(embedding.layer, body.model), params, embedding.sources, embedding.weights
    )
    return dataclasses.replace(source, node=node, width=len(bias), part=None)


def assemble(outputs: PyTree, start: Node | None = None) -> Converted:
    """A `Stack` if the layers form a chain, otherwise a `Graph`. `start` replaces the input."""
    ends: list[Value] = jax.tree.leaves(outputs)
    nodes, inputs = _needed(ends, start)
    if start is not None and inputs != [start]:
        raise ValueError(
            f"the layers between {start.path[-1]!r} and its tied output layer read other inputs too"
        )
    names = {node: "input" if node is start else node.path[0] for node in inputs}
    reads = collections.Counter(v.node for v in (*ends, *(s for n in nodes for s in n.sources)))
    uses = collections.Counter(node.weights for node in nodes)
    entries: dict[Node, Converted] = {}
    folded_into: dict[Node, Node] = {}  # maps an activation to the layer that it was folded into
    for node in nodes:
        assert node.layer is not None
        before = node.sources[0].node
        is_alone = before in entries and reads[before] == uses[before.weights] == 1
        if is_alone and (folded := _with_activation(entries[before].model, node.layer)):
            entries[before], folded_into[node] = Converted(folded, before.params), before
        else:
            entries[node] = Converted(node.layer, node.params)

    is_chain = all(len(n.sources) == 1 and reads[n] == uses[n.weights] == 1 for n in nodes)
    is_chain &= all(v.part is None for v in (*ends, *(n.sources[0] for n in nodes)))
    if is_chain and isinstance(outputs, Value) and list(names.values()) == ["input"]:
        return _stack([(node.path, entry) for node, entry in entries.items()])
    return _graph(entries, folded_into, names, outputs)


def _needed(ends: list[Value], start: Node | None) -> tuple[list[Node], list[Node]]:
    """The layer nodes that `ends` depend on, in topological order, and the input nodes."""
    found, waiting = set(), [value.node for value in ends]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node is start else [source.node for source in node.sources]
    in_order = sorted(found, key=lambda node: node.serial)
    inputs = [node for node in in_order if node.layer is None or node is start]
    return [node for node in in_order if node not in inputs], inputs


def _with_activation(layer: Layer, after: Layer) -> Layer | None:
    is_bare = isinstance(layer, Dense | Conv1D) and layer.activation is None
    if is_bare and isinstance(after, graph.Activation):
        return dataclasses.replace(layer, activation=after.activation)  # type: ignore[type-var]
    return None


def _stack(entries: list[tuple[Path, Converted]]) -> Converted:
    layers: dict[str, Converted] = {}
    for (label, is_model), group in itertools.groupby(entries, lambda e: (e[0][0], len(e[0]) > 1)):
        inner = [(path[1:], entry) for path, entry in group]
        for entry in [_stack(inner)] if is_model else [entry for _, entry in inner]:
            layers[numbered(label, layers)] = entry
    return labelled(layers) if layers else Converted(graph.Identity(), {})


def _graph(
    entries: dict[Node, Converted],
    folded_into: dict[Node, Node],
    labels: dict[Node, str],
    outputs: PyTree,
) -> Converted:
    def source(value: Value) -> str:
        label = labels[folded_into.get(value.node, value.node)]
        return label if value.part is None else f"{label}[{value.part}]"

    nodes: dict[str, tuple[Any, ...]] = {}
    params, owners = {}, dict[Hashable, str]()
    for node, (layer, own) in entries.items():
        label = labels[node] = numbered(".".join(node.path), {"input", *labels.values()})
        owner = owners.setdefault(node.weights, label) if jax.tree.leaves(own) else label
        if owner == label:
            params[label] = own
        elif nodes[owner][0] != layer:
            raise ValueError(f"{owner!r} and {label!r} use the same weights in different ways")
        nodes[label] = layer if owner == label else owner, *map(source, node.sources)
    model = Graph(nodes, jax.tree.map(source, outputs))
    model.output_lengths(np.ones(1, int))  # raises if the outputs differ in length
    return Converted(model, params)
