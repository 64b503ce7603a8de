"""Generates the function that runs the stages on one tile of positions."""

import contextlib

from jaxrnn._kernel import gemm, machine
from jaxrnn._kernel.builder import BOOL, BYTES, INDEX, Function, Local, Pointer, Value
from jaxrnn._kernel.expressions import ITEM_SIZES, Buffer, Matmul, Role, Source, WeightGradient
from jaxrnn._kernel.gemm import Strided
from jaxrnn._kernel.maps import write_block
from jaxrnn._kernel.memory import Extra, Job, Memory, is_shared, is_total, stored_kind
from jaxrnn._kernel.stages import Block, Phase, Stage, Stages, matrix_bytes, touched_by
from jaxrnn._kernel.thread_groups import ThreadGroup

_PREFETCH_DISTANCE = 3  # positions ahead; a map reads too many streams for the hardware prefetcher
_LONG_STREAM_BYTES = 2**14  # the hardware does follow a stream that is as long as this
_GEMM_ITEMS_PER_THREAD = 16  # small work items, so that a slow thread delays the others little


class Tile(Job):
    """Runs the stages on the first `count` positions in the job's list."""

    def __init__(self, memory: Memory):
        super().__init__(memory, INDEX, INDEX, INDEX, returns=INDEX)
        self.partition, self.count, num_items = self.arguments[2:]
        self.threads = ThreadGroup(self, num_items)
        self.row_group = self.partition * self.sizes.row_groups // self.sizes.partitions

    def write(self, stages: Stages) -> Function:
        self._run(stages[Phase.BEFORE], self.index(0), self.count)
        # With small matrices, a time step is too short to share, so one thread runs them all.
        is_small = matrix_bytes(stages[Phase.DURING]) <= machine.CORE_CACHE_BYTES
        with self.threads.share(0, 1, 0) if is_small else contextlib.nullcontext():
            self._run_time_steps(stages[Phase.DURING])
        self._run(stages[Phase.AFTER], self.index(0), self.count)
        self.terminate(f"ret {self.threads.num_items.value}")
        return self.finish("tile", self.memory.machine)

    def _run_time_steps(self, stages: list[Stage]) -> None:
        stop = Local(self.index(0))
        with self.while_(lambda: stop.value < self.count):
            first = stop.value
            t, limit = self._step_and_row(first)[0], self.count.min(first + self.sizes.rows_at_once)
            with self.while_(
                lambda: (stop.value < limit) & self._step_and_row(stop.value)[0].equals(t)
            ):
                stop.value += 1
            self._run(stages, first, stop.value, t)

    def _step_and_row(self, position: Value) -> list[Value]:
        """The time step and the row of a position, which is clamped to the end of the list."""
        entry = self.starts[Extra.POSITIONS] + position.min(self.count - 1) * 2
        return [(entry + i).load().cast("sext", INDEX) for i in range(2)]

    def _scratch(self, source: Source, position: Value, first: Value, item: Value) -> Pointer:
        scratch, offset = self.memory.scratch_locations[source]
        entry = position - first if scratch is Extra.STEP_SCRATCH else position
        entry = item if scratch is Extra.BLOCK_SCRATCH else entry
        start = self.starts[scratch] + entry * self.memory.strides[scratch] + offset
        return Pointer(start.address, stored_kind(source.dtype))

    def _run(self, stages: list[Stage], first: Value, stop: Value, t: Value | None = None) -> None:
        """`t` is given if all the positions are at that time step."""
        for stage in stages:
            if not isinstance(stage, Block):
                self._gemm(stage, first, stop - first, t)
                continue
            # Positions in one row add to the same sums. So threads can share such a block only
            # within one time step, where all the rows differ.
            has_sum = any(isinstance(s, Buffer) and s.role is Role.SUM for s in stage.sources)
            with (
                self.threads.share(first, stop, int(t is not None or not has_sum)) as item,
                self.loop(item.start, item.stop) as position,
            ):
                self._block(stage, position, first, item.number)

    def _block(self, block: Block, position: Value, first: Value, item: Value) -> None:
        current, later = (self._step_and_row(position + n) for n in (0, _PREFETCH_DISTANCE))
        addresses: dict[Source, Pointer] = {}
        upcoming: dict[Source, Pointer] = {}
        for source in block.sources:
            if not isinstance(source, Buffer):
                addresses[source] = self._scratch(source, position, first, item)
            elif is_total(source):
                size = self.memory.shape(source, self.sizes)[2]
                addresses[source] = self.total(source, self.partition) + item * size
            else:
                addresses[source] = self.in_buffer(source, *current)
                is_short = source.size * ITEM_SIZES[source.dtype] < _LONG_STREAM_BYTES
                if source.has_time_axis and is_short:
                    upcoming[source] = self.in_buffer(source, *later)
        write_block(self, block, self.memory.machine.lanes, addresses, upcoming)

    def _gemm(
        self, stage: Matmul | WeightGradient, first: Value, count: Value, t: Value | None
    ) -> None:
        blocks, panels = stage.shape.blocks, self.memory.panels(stage)
        # Threads divide the blocks, or the panels if there is only one block.
        num_parts = blocks if blocks > 1 else panels.number
        # Every other step starts with the part of the matrix that the cache still holds.
        goes_back = None if t is None else (t & 1).equals(1)
        with self.threads.share(0, num_parts, _GEMM_ITEMS_PER_THREAD, goes_back) as (low, high, _):
            if blocks == 1:
                self._one_gemm(stage, self.index(0), (low, high), first, count)
                return
            with self.loop(low, high) as block:
                self._one_gemm(
                    stage, block, (self.index(0), self.index(panels.number)), first, count
                )

    def _one_gemm(
        self,
        stage: Matmul | WeightGradient,
        block: Value,
        part: tuple[Value, Value],
        first: Value,
        count: Value,
    ) -> None:
        """Each position has `height` lines. A call runs along the positions or along the lines."""
        (blocks, height, depth, width), panels = stage.shape, self.memory.panels(stage)
        by_lines = count < height if height > 1 else self.constant(False, BOOL)
        length, step = by_lines.select(height, count), panels.panel_width

        def lines(source: Source, pitch: int, call: Value) -> Strided:
            start = self._scratch(source, first, first, first) + block * (height * pitch)
            scratch = self.memory.scratch_locations[source][0]
            stride = self.index(self.memory.strides[scratch] * 4 // BYTES[start.kind])
            start += call * by_lines.select(stride, pitch)
            return Strided(start, by_lines.select(pitch, stride), 1)

        num_calls = self.loop(0, by_lines.select(count, height)) if height > 1 else None
        with num_calls or contextlib.nullcontext(self.index(0)) as call:
            left = lines(touched_by(stage)[0], depth, call)
            if isinstance(stage, Matmul):
                number = block if is_shared(stage.matrix.axes) else self.row_group * blocks + block
                start = self.starts[stage.matrix] + number * (depth * panels.width)
                right, result = Strided(start, step, step * depth), lines(stage, stage.pitch, call)
                gemm.emit_gemm(panels, part, length, depth, left, right, result, False)
            else:
                start = self.total(stage, self.partition) + block * (depth * panels.width)
                left, result = (
                    Strided(left.start, 1, left.row_stride),
                    Strided(start, panels.width, 1),
                )
                right = lines(stage.right, width, call)._replace(column_stride=step)
                gemm.emit_gemm(panels, part, depth, length, left, right, result, True)
