"""Heuristics for how a call is divided among threads, and for when XLA would be faster."""

import math

from jaxrnn._kernel import expressions as ex
from jaxrnn._kernel import machine
from jaxrnn._kernel.expressions import ITEM_SIZES, Buffer, Role
from jaxrnn._kernel.memory import Extra, Memory, RowIndex, Sizes
from jaxrnn._kernel.stages import (
    Block,
    Map,
    Phase,
    Stages,
    all_of,
    map_elements,
    maps_of,
    matrix_bytes,
)

_WORK_PER_THREAD = 2**22  # in multiplications; about twice the cost of waking a thread
_LONG_CALL = 2**26  # multiplications
_MAP_WORK = 30  # one element of a map costs about as much as this many multiplications
_EFFICIENT_ROWS = 32  # with this many rows, arithmetic costs more than reading uncached matrices
_TILE_POSITIONS = 128  # enough to amortize reading the matrices, and few enough to stay in cache
_SPARE_BYTES = 2**23  # what all threads together may take for their tiles, and for their sums
_NARROW = 8  # a state with fewer features leaves most vector lanes idle
_LARGE_MATMUL = 2**15  # multiplications


def work_per_position(stages: Stages) -> int:
    gemms = (stage.shape for stage in all_of(stages) if not isinstance(stage, Block))
    return sum(map(math.prod, gemms)) + _MAP_WORK * map_elements(all_of(stages))


def needs_thread_groups(stages: Stages) -> bool:
    """Whether the matrices are so large that threads may have to divide their columns."""
    largest = max(matrix_bytes(all_of(stages)) / 2, matrix_bytes(stages[Phase.DURING]))
    return largest > machine.CORE_CACHE_BYTES and machine.CAN_YIELD


class Sizer:
    """Divides the rows among threads, and the columns too if rows are few and matrices large.

    It measures the stages once, so that the sizes of each new call take only microseconds.
    """

    def __init__(self, stages: Stages, memory: Memory):
        self._work, self._matrices = work_per_position(stages), matrix_bytes(all_of(stages))
        self._is_step_short = matrix_bytes(stages[Phase.DURING]) <= machine.CORE_CACHE_BYTES
        self._needs_groups, self._has_mask = needs_thread_groups(stages), bool(memory.mask)
        # A thread group has its own copy of each weight gradient, and a thread of each other sum.
        sums = _bytes([b for b in memory.buffers if b.role in (Role.TOTAL, Role.TABLE)])
        self._most_threads = _copies(sums)
        self._most_parts = _copies(matrix_bytes(memory.weight_grads))
        self._tile_bytes = 4 * memory.strides[Extra.TILE_SCRATCH]
        self._step_bytes = 4 * memory.strides[Extra.STEP_SCRATCH]
        per_row = [b for b in memory.buffers if any(RowIndex.of(b.axes).has_axis)]
        kept = [b for b in memory.buffers if b.role in (Role.STATE, Role.SUM)]
        self._row_bytes = _bytes(kept + [b for b in per_row if b.role is Role.INVARIANT])

    def __call__(self, row_groups: int, num_rows: int, num_steps: int, reverse: bool) -> Sizes:
        rows, useful = num_rows // row_groups, self._work * num_rows * num_steps // _WORK_PER_THREAD
        all_threads = min(machine.num_threads(), useful, self._most_threads) if useful else 1
        threads = -(-all_threads // row_groups)

        per_group = 1
        if self._needs_groups:
            # Each thread's share of a stage must take longer than synchronizing with the others.
            wanted = rows // _EFFICIENT_ROWS
            if self._is_step_short:
                # One thread of a group would run the steps alone, so each takes rows if it can.
                wanted = max(wanted, min(rows, rows * num_steps // _TILE_POSITIONS))
            per_group = threads // min(max(wanted, 1), threads, self._most_parts)
            per_group = min(per_group, 2 * self._matrices // machine.CORE_CACHE_BYTES)
        parts = min(threads // per_group, rows, self._most_parts)
        partitions = parts * row_groups
        thread_groups = min(partitions, -(-all_threads // per_group))

        capacity, rows_at_once = self._tile(per_group, thread_groups, num_rows)
        own_rows = -(-rows // parts)
        capacity -= capacity % own_rows if own_rows <= rows_at_once else 0  # whole time steps
        capacity = min(capacity, own_rows * num_steps)
        # With a mask, a partition of short rows has more than its share.
        rows_at_once = min(rows_at_once, rows if self._has_mask else own_rows)
        jobs = thread_groups * per_group
        counts = jobs, thread_groups, partitions, row_groups, num_rows, num_steps
        return Sizes(*counts, capacity, rows_at_once, reverse)

    def _tile(self, threads_per_group: int, thread_groups: int, num_rows: int) -> tuple[int, int]:
        """The most positions in a tile, and the most rows that go through the steps together."""
        tile, step = self._tile_bytes, self._step_bytes
        # More positions save passes over the matrices, but should not push much more out of cache.
        cached = 2 * max(machine.CORE_CACHE_BYTES, self._matrices)
        # A plain loop would hold the values of all rows for one step.
        affordable = (_SPARE_BYTES // (tile + step) + num_rows) // thread_groups
        capacity = min(_TILE_POSITIONS * min(threads_per_group, 2), cached // tile, affordable)
        capacity = max(capacity, 1)
        return capacity, max(min(capacity, cached // 4 // (self._row_bytes + step)), 1)


def _bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.size * ITEM_SIZES[buffer.dtype] for buffer in buffers)


def _copies(num_bytes: int) -> int:
    return max(_SPARE_BYTES // max(num_bytes, 1), 2)


def why_slower(stages: Stages, memory: Memory, sizes: Sizes, vmap_size: int) -> str | None:
    """The reason why XLA would be faster than the kernel, or None."""
    matrices = matrix_bytes(all_of(stages))
    widths = [buffer.size for buffer in memory.buffers if buffer.role is Role.STATE]
    rows = sizes.num_rows // sizes.row_groups
    if widths and is_narrow(max(widths), rows):
        return "its state has few features, and XLA can vectorize across rows"
    is_scalar = not matrices and not any(stage.shape for stage in maps_of(all_of(stages)))
    if widths and is_scalar and not _is_training(memory):
        return "it computes only scalars, for which XLA's own loop has less overhead"
    if matrices > 2 * machine.CORE_CACHE_BYTES and rows * sizes.num_steps < _EFFICIENT_ROWS:
        return "it has too few steps to amortize packing its matrices"
    if matrices > machine.CORE_CACHE_BYTES and rows < 4 and vmap_size >= 4:
        return "the kernel would run the elements of a vmap one by one, each on very few rows"
    if any(map(_is_large_matmul, maps_of(all_of(stages)))):
        return "it multiplies large matrices that differ from row to row, which XLA does faster"
    if _bytes([buffer for buffer in memory.buffers if buffer.role is Role.TABLE]) > _SPARE_BYTES:
        return "each thread would need its own copy of a large table's gradient"
    per_step = work_per_position(stages) * sizes.num_rows // _WORK_PER_THREAD
    # The kernel's lead on one core is larger in training than in inference.
    if (4 if _is_training(memory) else 2) * sizes.jobs <= min(machine.num_threads(), per_step):
        return "it has too few independent rows for the cores, and XLA can divide each operation"
    return None


def is_long_inference(stages: Stages, memory: Memory, sizes: Sizes) -> bool:
    """Whether a call takes a millisecond or so, and is not part of a gradient.

    A shorter one gains more from running on the caller's thread than the caller gains by going on.
    """
    work = work_per_position(stages) * sizes.num_rows * sizes.num_steps
    return not _is_training(memory) and work >= _LONG_CALL


def _is_training(memory: Memory) -> bool:
    return bool(memory.totals) or any(b.role in (Role.RESIDUAL, Role.SUM) for b in memory.buffers)


def is_narrow(state_size: int, num_rows: int) -> bool:
    """Whether vectors across the rows would be much fuller than vectors along their features."""
    return state_size < _NARROW and num_rows >= _EFFICIENT_ROWS


def _is_large_matmul(stage: Map) -> bool:
    """Whether a reduction uses each element that it reads many times."""
    count = math.prod(stage.shape)

    def size(access: ex.Access) -> int:
        return math.prod(n for n, s in zip(stage.shape, access.strides, strict=True) if s)

    return count >= _LARGE_MATMUL and any(
        write.value.op == "mul"
        and write.combine == "add"
        and 0 in write.strides
        and count > _NARROW * sum(map(size, ex.accesses_of(ex.nodes_of([write.value]))))
        for _, write in stage.writes
    )
