"""Generates the loop over one row's time steps, with every size known.

It has no tiles, threads or calls, so a step has the least latency, and the code needs no runtime.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrnn._kernel import gemm, machine
from jaxrnn._kernel.builder import BYTE, INDEX, INT, POINTER, Builder, Pointer, Value
from jaxrnn._kernel.direct import data_of, flushing_subnormals, scratch_memory
from jaxrnn._kernel.expressions import Buffer, Matmul, Results, Role, Source, Temporary
from jaxrnn._kernel.maps import write_block
from jaxrnn._kernel.memory import Memory, stored_kind
from jaxrnn._kernel.stages import Block, Map, Stages, all_of, maps_of, schedule, touched_by
from jaxrnn._kernel.weights import Weights


class Stream:
    """A step with one input and one output.

    Its memory holds the state, at the byte offsets in `states`, and then the scratch.
    """

    def __init__(
        self, results: Results, states: dict[Buffer, int], state_bytes: int, weights: Weights
    ):
        self.stages, self.machine = schedule(results, ()), weights.machine
        self._copies = _needless_copies(self.stages)
        for stage in maps_of(all_of(self.stages)):
            stage.writes = [(t, w) for t, w in stage.writes if t not in self._copies]
        for block in (stage for stage in all_of(self.stages) if isinstance(stage, Block)):
            block.loops = [loop for loop in block.loops if getattr(loop, "writes", True)]
        self._memory = memory = Memory(self.stages, self.machine, None, False)
        self._states, self._state_bytes = states, state_bytes
        self.weights = weights.read_by(memory)
        self._scratch, self.num_bytes = {}, state_bytes
        for area, words in memory.strides.items():
            self._scratch[area], self.num_bytes = self.num_bytes, self.num_bytes + 4 * words

    def emit(
        self,
        memory: Value,
        sequences: dict[Role, Value],
        steps: tuple[Value | int, Value],
        address_of: Callable[[np.ndarray], Value],
    ) -> None:
        """Emits a range of steps, which read and write the `sequences` at those indices."""
        builder, start = memory.builder, Pointer(memory, BYTE)
        weights = {key: address_of(array) for key, array in self.weights.items()}

        def located(source: Source, t: Value) -> Pointer:
            source, kind = self._copies.get(source, source), stored_kind(source.dtype)
            if source in weights:
                return Pointer(weights[source], kind)
            if isinstance(source, Buffer) and source.has_time_axis:
                return Pointer(sequences[source.role], kind) + t * source.size
            if isinstance(source, Buffer):
                return Pointer((start + self._states[source]).address, kind)
            area, word = self._memory.scratch_locations[source]
            return Pointer((start + (self._scratch[area] + 4 * word)).address, kind)

        with builder.loop(*steps) as t:
            for stage in all_of(self.stages):
                if isinstance(stage, Block):
                    addresses = {source: located(source, t) for source in stage.sources}
                    lanes, interleave = self.machine.lanes, self.machine.registers // 8
                    write_block(builder, stage, lanes, addresses, {}, interleave)
                elif isinstance(stage, Matmul):
                    operand, result = located(stage.operand, t), located(stage, t)
                    self._matmul(
                        stage, operand, Pointer(weights[stage.matrix], result.kind), result
                    )

    def _matmul(self, stage: Matmul, operand: Pointer, matrix: Pointer, result: Pointer) -> None:
        (blocks, height, depth, _), panels = stage.shape, self._memory.panels(stage)
        builder = operand.address.builder
        with _loop(builder, blocks) as block, _loop(builder, height) as number:
            line, own = block * height + number, matrix + block * (depth * panels.width)
            gemm.emit_gemv(panels, depth, operand + line * depth, own, result + line * stage.pitch)

    def for_numpy(self, library: machine.Library) -> Any:
        """The function `(state, new_state, xs, ys, rows, steps)` of contiguous arrays.

        They hold one row after another. It returns 1 if it is out of memory.
        """
        builder, size = Builder(*[POINTER] * 4, INDEX, INDEX, returns=INT), self._state_bytes
        *arrays, num_rows, num_steps = builder.arguments
        state, new_state, xs, ys = map(data_of, arrays)
        with (
            scratch_memory(builder, self.num_bytes) as memory,
            flushing_subnormals(builder, self.machine),
            builder.loop(0, num_rows) as row,
        ):
            memory.copy_from(Pointer(state, BYTE) + row * size, size)
            self.emit(
                memory.address,
                {Role.INPUT: xs, Role.OUTPUT: ys},
                (row * num_steps, (row + 1) * num_steps),
                lambda array: builder.index(array.ctypes.data).cast("inttoptr", POINTER),
            )
            (Pointer(new_state, BYTE) + row * size).copy_from(memory, size)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.py_object] * 4, *[ctypes.c_int64] * 2)
        return prototype(library.address_of(builder.finish("stream", self.machine)))


def _loop(builder: Builder, count: int) -> Any:
    return builder.loop(0, count) if count > 1 else contextlib.nullcontext(0)


def _needless_copies(stages: Stages) -> dict[Source, Source]:
    """The copies of a state that nothing reads once the step has overwritten that element."""
    loops: list[Any] = [
        loop for stage in all_of(stages) for loop in getattr(stage, "loops", [stage])
    ]
    writes = [
        (i, *pair) for i, loop in enumerate(loops) if isinstance(loop, Map) for pair in loop.writes
    ]
    found: dict[Source, Source] = {}
    for _, copy, (shape, _, strides, value, combine, _) in writes:
        state: Any = getattr(value.attribute, "source", None)
        if not (isinstance(copy, Temporary) and getattr(state, "role", None) is Role.STATE):
            continue
        is_whole = len(copy.writes) == 1 and copy.size == state.size == math.prod(shape)
        if combine or value.inputs or not is_whole or value.attribute != (state, 0, strides):
            continue
        own = [(i, write) for i, target, write in writes if target == state]
        first, write = own[0] if own else (len(loops), None)
        if any(copy in touched_by(loop) for loop in loops[first + 1 :]):
            continue
        nodes = loops[first].nodes if write else []
        reads = [n for n in nodes if getattr(n.attribute, "source", None) == copy]
        if all(len(own) == 1 and not n.inputs and n.attribute[1:] == own[0][1][1:3] for n in reads):
            found[copy] = state
    return found
