"""Assigns each of a kernel's values to a buffer of the call, or to an offset in scratch memory."""

import collections
import enum
import math
from typing import Any, NamedTuple

from jaxrnn._core.arrays import Shape
from jaxrnn._kernel import ffi
from jaxrnn._kernel.builder import BYTE, INDEX, INT, Machine, Pointer, Value
from jaxrnn._kernel.elementwise import KINDS
from jaxrnn._kernel.expressions import (
    ITEM_SIZES,
    ROW_ALIGNMENT,
    Axes,
    Buffer,
    Matmul,
    Role,
    Source,
    WeightGradient,
)
from jaxrnn._kernel.gemm import Panels
from jaxrnn._kernel.machine import CACHE_LINE
from jaxrnn._kernel.stages import Block, Phase, Stage, Stages, all_of, touched_by


class Sizes(NamedTuple):
    """The sizes that are passed at run time, so that one kernel serves any T and any batch."""

    jobs: Any
    thread_groups: Any  # each has the same number of jobs, and its own partitions
    partitions: Any  # each is a range of the rows of one row group
    row_groups: Any  # each has the same number of partitions and rows, and its own matrices
    num_rows: Any
    num_steps: Any
    capacity: Any  # the most positions in a tile
    rows_at_once: Any  # this many rows go through all time steps before the next ones start
    reverse: Any


class Extra(enum.Enum):
    """The buffers that the kernel needs in addition to the step's own arrays."""

    WORK_COUNTERS = "how many work items a thread group has finished, and claimed from each thread"
    POSITIONS = "a job's list of (time step, row) pairs"
    TILE_SCRATCH = "a thread group's temporaries, with an entry for each position in the tile"
    STEP_SCRATCH = "the same, for temporaries that live for only one time step"
    BLOCK_SCRATCH = "those that live in only one block, with an entry for each work item"


class RowIndex(NamedTuple):
    """For arrays that have only some batch axes: each row's index in them, and then their count."""

    has_axis: tuple[bool, ...]

    @classmethod
    def of(cls, axes: Axes) -> "RowIndex":
        return cls(tuple(axis is not None for axis in axes))

    @property
    def is_needed(self) -> bool:
        return len(set(self.has_axis)) > 1


def is_total(key: Any) -> bool:
    """Whether many rows add to it. Threads then have their own copies, which XLA sums."""
    return isinstance(key, WeightGradient) or (
        isinstance(key, Buffer) and key.role in (Role.TOTAL, Role.TABLE)
    )


def is_shared(axes: Axes) -> bool:
    return all(axis is None for axis in axes)


def stored_kind(dtype: str) -> str:
    return BYTE if dtype == "bool" else KINDS[dtype]


class Memory:
    def __init__(
        self, stages: Stages, machine: Machine, mask: Buffer | None, uses_thread_groups: bool
    ):
        self.machine, self.mask, self.uses_thread_groups = machine, mask, uses_thread_groups
        users: dict[Source, dict[Stage, Phase]] = collections.defaultdict(dict)
        for phase in Phase:
            for stage in stages[phase]:
                for source in touched_by(stage):
                    users[source][stage] = phase
        self.buffers = [source for source in users if isinstance(source, Buffer)]
        self.buffers += [mask] if mask and mask not in users else []
        self.weight_grads = [stage for stage in all_of(stages) if isinstance(stage, WeightGradient)]
        matmuls = [source for source in users if isinstance(source, Matmul)]
        # For each matrix, the matmul with the most lines that uses it.
        self.matrices = {s.matrix: s for s in sorted(matmuls, key=lambda s: s.shape.num_lines)}
        self._place_temporaries({s: u for s, u in users.items() if not isinstance(s, Buffer)})

        read = [b for b in self.buffers if b.role in (Role.INVARIANT, Role.INPUT)]
        indices = dict.fromkeys(i for b in read if (i := RowIndex.of(b.axes)).is_needed)
        changed: list[Any] = [b for b in self.buffers if b.role is Role.STATE]
        changed += [Extra.WORK_COUNTERS] * uses_thread_groups
        written = [b for b in self.buffers if b not in read + changed]
        self.arguments: list[Any] = [*read, *self.matrices, *indices, *changed]
        self.results: list[Any] = [*changed, *written, *self.weight_grads]
        self.results += Extra.POSITIONS, *self.strides
        self.totals = list(filter(is_total, self.results))

    def _place_temporaries(self, users: dict[Source, dict[Stage, Phase]]) -> None:
        """Finds the offsets and strides in scratch memory, which count 4-byte words."""
        self.scratch_locations: dict[Source, tuple[Extra, int]] = {}
        ends = dict.fromkeys([Extra.TILE_SCRATCH, Extra.STEP_SCRATCH, Extra.BLOCK_SCRATCH], 0)
        used_by_block: dict[Stage, int] = collections.defaultdict(int)
        for source, stages in users.items():
            size = max([source.size, *(self._reach(stage, source) for stage in stages)])
            words = (size + -size % self.machine.lanes) * max(ITEM_SIZES[source.dtype] // 4, 1)
            first, *others = stages
            if isinstance(first, Block) and not others:  # blocks all reuse the same memory
                scratch, start = Extra.BLOCK_SCRATCH, used_by_block[first]
                used_by_block[first] += words
            else:
                is_in_step = set(stages.values()) == {Phase.DURING}
                start = ends[scratch := Extra.STEP_SCRATCH if is_in_step else Extra.TILE_SCRATCH]
            self.scratch_locations[source] = scratch, start
            ends[scratch] = max(ends[scratch], start + words)
        # A stride of an odd number of cache lines spreads the positions over the cache's sets.
        self.strides = {key: (-(-end // CACHE_LINE) | 1) * CACHE_LINE for key, end in ends.items()}

    def _reach(self, stage: Stage, source: Source) -> int:
        """How much of a source a GEMM touches, since it reads and writes whole panels."""
        if isinstance(stage, Block) or source != touched_by(stage)[1]:
            return 0
        pitch = stage.pitch if isinstance(stage, Matmul) else stage.shape.width
        return (stage.shape.num_lines - 1) * pitch + self.panels(stage).width

    def panels(self, stage: Matmul | WeightGradient) -> Panels:
        # A matmul must not write into its next line. All that use one matrix share its panels.
        is_tight = isinstance(stage, Matmul) and self.matrices[stage.matrix].shape.num_lines > 1
        limit = stage.shape.width + -stage.shape.width % ROW_ALIGNMENT if is_tight else math.inf
        return Panels.of(stage.shape.width, self.machine, KINDS[stage.dtype], limit)

    def shape(self, key: Any, sizes: Sizes) -> Shape:
        """A result's shape. Scratch is padded to avoid false sharing."""
        if is_total(key):
            copies = sizes.thread_groups if is_shared(key.axes) else sizes.partitions
            if isinstance(key, WeightGradient):
                return copies, 1, key.shape.blocks * key.shape.depth * self.panels(key).width
            # Each work item has a running sum, and for a TOTAL also a partial sum that feeds it.
            count = sizes.jobs // sizes.thread_groups * (1 + (key.role is Role.TOTAL))
            return copies, count, key.size + -key.size % ROW_ALIGNMENT
        if isinstance(key, Buffer):
            return *[sizes.num_steps] * key.has_time_axis, sizes.num_rows, key.size
        if key is Extra.WORK_COUNTERS:
            return sizes.thread_groups, sizes.jobs // sizes.thread_groups + 1, 2 * CACHE_LINE
        if key is Extra.POSITIONS:
            return sizes.jobs, sizes.capacity + CACHE_LINE, 2
        entries = {
            Extra.TILE_SCRATCH: sizes.capacity,
            Extra.STEP_SCRATCH: sizes.rows_at_once,
            Extra.BLOCK_SCRATCH: sizes.jobs // sizes.thread_groups,
        }
        return sizes.thread_groups, entries[key], self.strides[key]


class Job(ffi.Job):
    """Builds one function of a kernel. `starts` points to this job's part of each buffer."""

    def __init__(self, memory: Memory, *more: str, **options: Any):
        super().__init__(*more, **options)
        self.memory = memory
        self.sizes = sizes = Sizes(*map(self.size, range(len(Sizes._fields))))
        self.threads_per_group = sizes.jobs // sizes.thread_groups
        self.thread_group = self.number // self.threads_per_group
        keys = memory.arguments + memory.results
        self.starts = {key: self._start_of(key, index) for index, key in enumerate(keys)}

    def _start_of(self, key: Any, index: int) -> Pointer:
        if isinstance(key, RowIndex):
            return self.buffer(index, INT)
        if not isinstance(key, Extra):
            return self.buffer(index, stored_kind(self.memory.matrices.get(key, key).dtype))
        _, height, width = self.memory.shape(key, self.sizes)
        owner = self.number if key is Extra.POSITIONS else self.thread_group
        start = self.buffer(index) + owner * height * width
        return Pointer(start.address, INDEX if key is Extra.WORK_COUNTERS else INT)

    def total(self, key: Buffer | WeightGradient, partition: Value) -> Pointer:
        """The first of the copies of a total to which this job adds the partition's rows."""
        _, count, size = self.memory.shape(key, self.sizes)
        owner = self.thread_group if is_shared(key.axes) else partition
        return self.starts[key] + owner * count * size

    def in_buffer(self, buffer: Buffer, t: Value, row: Value) -> Pointer:
        index, count, rows = row, self.sizes.num_rows, RowIndex.of(buffer.axes)
        if buffer.role is not Role.SUM and rows.is_needed:
            table = self.starts[rows]
            index, count = ((table + at).load().cast("sext", INDEX) for at in (row, count))
        elif buffer.role is not Role.SUM and buffer.axes and is_shared(buffer.axes):
            index, count = self.index(0), self.index(1)
        if buffer.has_time_axis:
            index += t * count
        return self.starts[buffer] + index * buffer.size
