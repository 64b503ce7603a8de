"""Finds which recurrent nodes make one network: those joined by nothing but changes of layout.

Whether some operators only change the layout is tested, by passing numbered elements through them.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrnn.interop.onnx._nodes import Recurrent
from jaxrnn.interop.onnx._operators import OPERATORS
from jaxrnn.interop.onnx._values import LAYOUT, Scope

_MERGES = {"Concat": "concat", "Add": "sum", "Sum": "sum", "Mul": "mul", "Mean": "mean"}
_MAX_PROBE = 2**24


@dataclasses.dataclass(eq=False)
class Stage:
    """One of our layers: a node, or a forward and a reverse node whose outputs are merged."""

    nodes: list[Recurrent]
    output: str
    merge: str = "concat"
    feature_order: np.ndarray | None = None  # in which it reads the stage before


def find_networks(root: Scope) -> list[list[Stage]]:
    scopes = list(root.with_inner())
    nodes = [
        Recurrent(node, scope)
        for scope in scopes
        for node in scope.graph.node
        if node.op_type in (*OPERATORS, "DynamicQuantizeLSTM", "AttnLSTM")
    ]
    pairs = [pair for scope in scopes for pair in _pairs(scope, nodes)]
    paired = {id(node): pair for pair in pairs for node in pair.nodes}
    stages = list(dict.fromkeys(paired.get(id(node)) or Stage([node], node.y) for node in nodes))

    readers: dict[Stage, list[tuple[Stage, np.ndarray]]] = {stage: [] for stage in stages}
    for upper in stages:
        first = upper.nodes[0]
        origin = _origin(first.scope, first.inputs.get("X", ""))
        for lower in stages:
            is_below = (
                lower is not upper and lower.output == origin and _sees(first, lower.nodes[0])
            )
            if is_below and (order := _feature_order(lower, upper)) is not None:
                readers[lower].append((upper, order))

    networks: list[list[Stage]] = []
    ends: dict[Stage, list[Stage]] = {}
    for stage in stages:  # a graph lists each node after those that it reads
        network = ends.pop(stage, None)
        if network is None or _starts_from(stage, network):
            stage.feature_order = None
            networks.append(network := [])
        network.append(stage)
        if len(readers[stage]) == 1:
            ((upper, upper.feature_order),) = readers[stage]
            ends[upper] = network
    return networks


def _sees(upper: Recurrent, lower: Recurrent) -> bool:
    scope: Scope | None = upper.scope
    while scope is not None and scope is not lower.scope:
        scope = scope.outer
    return scope is not None


def _starts_from(stage: Stage, network: list[Stage]) -> bool:
    """Whether its initial state comes from the stages below, as a decoder's does."""
    below = {name for lower in network for node in lower.nodes for name in node.outputs}
    return any(
        below & node.scope.ancestors(node.inputs[role])
        for node in stage.nodes
        for role in node.inputs.keys() & {"initial_h", "initial_c"}
    )


def _path(scope: Scope, name: str) -> Iterator[Any]:
    """The changes of layout that lead to a value, last first."""
    seen = set()
    while (
        (node := scope.producer(name)) is not None and node.op_type in LAYOUT and name not in seen
    ):
        seen.add(name)
        yield node
        name = node.input[0]


def _origin(scope: Scope, name: str) -> str:
    return [name, *(node.input[0] for node in _path(scope, name))][-1]


def _pairs(scope: Scope, nodes: list[Recurrent]) -> Iterator[Stage]:
    unpaired = {node.y: node for node in nodes if node.scope is scope and node.is_standard}
    for join in scope.graph.node:
        if join.op_type not in _MERGES or len(join.input) != 2:
            continue
        both = [unpaired[y] for name in join.input if (y := _origin(scope, name)) in unpaired]
        ways = sorted(node.direction for node in both)
        readings = {(node.inputs.get("X"), node.is_batch_major) for node in both}
        if ways != ["forward", "reverse"] or len(readings) > 1:
            continue
        stage = Stage(both, join.output[0], _MERGES[join.op_type])
        for found, expected in _probes(stage, scope, stage.output):
            if any(
                np.array_equal(found.ravel(), e.ravel())
                for e in (expected, expected.swapaxes(0, 1))
            ):
                for node in both:
                    del unpaired[node.y]
                yield stage
                break


def _feature_order(lower: Stage, upper: Stage) -> np.ndarray | None:
    reader = upper.nodes[0]
    if not all(node.is_standard for node in (*lower.nodes, reader)):
        return None
    for found, expected in _probes(lower, reader.scope, reader.inputs["X"]):
        found = found.swapaxes(0, 1) if reader.is_batch_major and found.ndim == 3 else found
        if found.shape == expected.shape:
            order = np.empty(found.shape[-1], int)
            order[np.argsort(found[0, 0])] = np.argsort(expected[0, 0])
            if np.array_equal(found, expected[..., order]):
                return order
    return None


def _probes(stage: Stage, scope: Scope, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """What `name` holds if the stage's nodes give numbered elements; and the stage's `[T, B, F]`.

    A Reshape may fix T and B, so each pair that one of them mentions is tried.
    """
    lengths = [5, 3]
    for node in _path(scope, name):
        if node.op_type == "Reshape":
            with contextlib.suppress(ValueError):
                lengths += [int(n) for n in scope.value(node.input[1]).flat[:2] if n > 0]
    sizes = [node.weights("R").shape[-1] for node in stage.nodes]
    for num_steps, batch in itertools.product(dict.fromkeys(lengths), repeat=2):
        if num_steps * batch * 2 * sum(sizes) > _MAX_PROBE:
            continue
        given = {}
        outputs: list[np.ndarray] = []
        for node, size in zip(stage.nodes, sizes, strict=True):
            count, start = num_steps * batch * node.ways * size, sum(y.size for y in outputs)
            y = np.arange(start + 1, start + 1 + count, dtype=float).reshape(
                num_steps, batch, -1, size
            )
            given[node.y] = y.swapaxes(0, 1) if node.is_batch_major else y.swapaxes(1, 2)
            outputs.append(y.reshape(num_steps, batch, -1))
        for leading in (num_steps, batch), (batch, num_steps):
            try:
                found = scope.value(name, _shapes_of_inputs(scope, leading) | given)
                yield found, _merged(outputs, stage.merge)
            except ValueError:  # these lengths do not fit
                continue


def _shapes_of_inputs(scope: Scope, leading: tuple[int, int]) -> dict[str, np.ndarray]:
    """Stand-ins for the graph's inputs, from which a Reshape may take T and B."""
    while scope.outer is not None:
        scope = scope.outer
    shapes = {name: given.type.tensor_type.shape.dim for name, given in scope.inputs.items()}
    return {
        name: np.broadcast_to(
            0.0, [d.dim_value or (*leading, 1)[min(i, 2)] for i, d in enumerate(dims)]
        )
        for name, dims in shapes.items()
    }


def _merged(outputs: list[np.ndarray], merge: str) -> np.ndarray:
    if merge == "concat":
        return np.concatenate(outputs, axis=-1)
    a, b = outputs
    return {"sum": a + b, "mul": a * b, "mean": (a + b) / 2}[merge]
