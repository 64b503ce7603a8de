"""Chooses how a map loops: which axes merge, which one is vectorized, and in what order."""

import itertools
import math
from typing import NamedTuple

from jaxrnn._core.arrays import Shape
from jaxrnn._kernel import expressions as ex
from jaxrnn._kernel.expressions import Node, Write
from jaxrnn._kernel.stages import Map

_COSTLY_OPERATION = 15  # instructions
_HORIZONTAL_REDUCTION = 8
_SHORT_BODY = 6  # nodes; such a reduction waits for its own accumulator, unless it has several


class LoopNest(NamedTuple):
    extents: dict[int, int]  # by the map's axis, from the outermost loop to the innermost
    vector_axis: int | None
    lanes: int
    varies_along: dict[Node | Write, frozenset[int]]  # for a write, this is about its address


def plan(stage: Map, machine_lanes: int, interleave: int) -> LoopNest:
    """A costly body takes `interleave` vectors at once, so that their latencies overlap."""
    nodes, writes = stage.nodes, [write for _, write in stage.writes]
    # The strides and the run-time index of each access to memory.
    accesses = [(n.attribute.strides, n.inputs) for n in nodes if n.op in ("read", "iota")]
    accesses += [(write.strides, write.roots[1:]) for write in writes]
    extents = _merged_axes(stage.shape, [strides for strides, _ in accesses])

    varies: dict[Node | Write, frozenset[int]] = {}

    def axes_of(strides: Shape, inputs: tuple[Node, ...]) -> frozenset[int]:
        own = frozenset(axis for axis in extents if strides and strides[axis])
        return own.union(*map(varies.__getitem__, inputs))

    for node in nodes:
        strides = node.attribute.strides if node.op in ("read", "iota") else ()
        varies[node] = axes_of(strides, node.inputs)
    varies |= {write: axes_of(write.strides, write.roots[1:]) for write in writes}

    widest = max(4, *(ex.ITEM_SIZES[node.dtype] for node in nodes))
    lanes = machine_lanes * 4 // widest
    body = sum(_COSTLY_OPERATION if node.op in ex.COSTLY else 1 for node in nodes) + len(writes)

    def cost(axis: int) -> float:
        # Lanes that are not adjacent in memory are read or written one by one.
        scattered = sum(
            s[axis] not in (0, 1) or axis in axes_of((), index) for s, index in accesses
        )
        reductions = sum(axis not in varies[write] for write in writes)
        along_axis = -(-extents[axis] // lanes) * body + 2 * scattered * extents[axis]
        return (along_axis + reductions * _HORIZONTAL_REDUCTION) / extents[axis]

    # Two lanes of a scatter could have the same address.
    candidates = [a for a in extents if not any(a in axes_of((), w.roots[1:]) for w in writes)]
    if not candidates:
        return LoopNest(extents, None, 1, varies)
    vector_axis = min(reversed(candidates), key=cost)
    length = extents[vector_axis]
    lanes *= interleave if any(node.op in ex.COSTLY for node in nodes) else 1
    lanes = min(lanes, 2 ** (length - 1).bit_length())

    # An axis that is reduced goes inside, so that the accumulator stays in a register.
    reduced = [axis for axis in extents if any(axis not in varies[write] for write in writes)]
    inner = [vector_axis] if vector_axis in reduced else [vector_axis, *reduced]
    if reduced and body <= _SHORT_BODY:
        lanes *= math.gcd(length // lanes, 4) if length % lanes == 0 else 1
    order = [axis for axis in extents if axis not in inner] + inner
    return LoopNest({axis: extents[axis] for axis in order}, vector_axis, lanes, varies)


def _merged_axes(shape: Shape, all_strides: list[Shape]) -> dict[int, int]:
    """Absorbs each axis into an inner one, if every access goes on from one into the other."""
    extents = dict(enumerate(shape))
    for inner, outer in itertools.permutations(reversed(range(len(shape))), 2):
        if {inner, outer} <= set(extents) and all(
            strides[outer] == strides[inner] * extents[inner] for strides in all_strides
        ):
            extents[inner] *= extents.pop(outer)
    return extents
