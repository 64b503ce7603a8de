"""Matrix multiplication. The code does not depend on the step, so a process compiles it once.

The right-hand matrix is packed into panels that are a few vectors wide. The microkernel multiplies
a few rows by one panel: it keeps its accumulators in registers, and reads the panel sequentially.
An integer in either matrix stands for four bytes: see `int8`.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from jaxrnn._core.arrays import Array
from jaxrnn._kernel import ffi, int8, machine
from jaxrnn._kernel.builder import (
    BYTES,
    INDEX,
    INT,
    POINTER,
    Builder,
    Function,
    Local,
    Machine,
    Pointer,
    Value,
)
from jaxrnn._kernel.machine import CACHE_LINE

_BLOCK_BYTES = 2**17  # how much of a panel is reused for all rows; it fits in any level 2 cache
_MAX_ROWS = 8  # in a microkernel, where each row needs a register for its address
_CHAINS = 8  # independent sums that it takes to hide the latency of a multiply-add
_UNROLLED = 64  # multiply-adds
_BYTES_PER_JOB = 2**20  # packing less than this is quicker than waking a thread


class Panels(NamedTuple):
    """How a matrix's columns are divided into panels."""

    machine: Machine
    kind: str
    vectors: int  # the width of a panel, in vectors
    number: int

    @classmethod
    def of(cls, width: int, machine: Machine, kind: str, limit: float) -> "Panels":
        """The cheapest division, weighing padding against the extra loads of narrow panels."""
        needed = -(-width // cls(machine, kind, 1, 1).lanes)
        sizes = range(1, 3 + machine.registers // 16)
        choices = (cls(machine, kind, n, -(-needed // n)) for n in sizes)
        return min(
            (panels for panels in choices if panels.width <= limit),
            key=lambda p: p.number * (p.vectors + 0.5 * (1 + p.vectors / p.rows)),
        )

    @property
    def lanes(self) -> int:
        return self.machine.lanes * 4 // BYTES[self.kind]

    @property
    def rows(self) -> int:
        spare = 2 if self.kind == INT and self.machine.byte_dot not in int8.SINGLE else 0
        return min((self.machine.registers * 3 // 4 - spare) // self.vectors, _MAX_ROWS)

    @property
    def panel_width(self) -> int:
        return self.vectors * self.lanes

    @property
    def width(self) -> int:
        return self.number * self.panel_width


class Strided(NamedTuple):
    """A matrix in memory."""

    start: Pointer
    row_stride: Value | int  # in elements
    column_stride: Value | int  # in a right operand, this is the stride from panel to panel


def emit_gemm(
    panels: Panels,
    part: tuple[Value, Value],
    rows: Value | int,
    depth: Value | int,
    left: Strided,
    right: Strided,
    result: Strided,
    accumulate: bool,
) -> None:
    """Emits a call that computes `left @ right` for the range of panels in `part`.

    It overwrites `result`, or adds to it if `accumulate` is set.
    """
    function = _gemm(panels._replace(number=0))
    builder = left.start.address.builder
    first, stop = part
    right = right._replace(start=right.start + first * right.column_stride)
    out = result.start + first * panels.panel_width
    builder.call(
        function, rows, depth, stop - first, int(accumulate), *left, *right, out, result.row_stride
    )


@functools.cache
def _gemm(panels: Panels) -> Function:
    builder = Builder(*[INDEX] * 4, *[POINTER, INDEX, INDEX] * 2, POINTER, INDEX)
    rows, depth, count, accumulate = builder.arguments[:4]
    a, a_row_stride, a_column_stride, w, w_row_stride, w_panel_stride = builder.arguments[4:10]
    out, out_row_stride = builder.arguments[10:]
    kind, lanes = panels.kind, panels.lanes
    block, per_line = (
        _BLOCK_BYTES // (BYTES[kind] * panels.panel_width),
        CACHE_LINE * 4 // BYTES[kind],
    )

    def microkernel(row: Value, height: int, panel: Value, num_panels: int, start: Value) -> None:
        stop = (start + block).min(depth)
        columns = [(p, v * lanes) for p in range(num_panels) for v in range(panels.vectors)]
        accumulators = [
            [Local(builder.constant(0, kind, lanes)) for _ in columns] for _ in range(height)
        ]
        left, right = (
            Pointer(a, kind) + row * a_row_stride,
            Pointer(w, kind) + panel * w_panel_stride,
        )
        origin = Pointer(out, kind) + row * out_row_stride + panel * panels.panel_width
        for r, n in itertools.product(range(height), range(0, len(columns) * lanes, per_line)):
            (origin + out_row_stride * r + n).prefetch()
        with builder.loop(start, stop) as k:
            weights = [
                (right + k * w_row_stride + w_panel_stride * p + v).load(lanes) for p, v in columns
            ]
            for r, line in enumerate(accumulators):
                factor = (left + k * a_column_stride + a_row_stride * r).load().splat(lanes)
                for total, weight in zip(line, weights, strict=True):
                    total.value = _multiply_add(factor, weight, total.value, panels.machine)
        outputs = [
            (origin + out_row_stride * r + n * lanes, total)
            for r, line in enumerate(accumulators)
            for n, total in enumerate(line)
        ]
        with builder.if_(start + accumulate > 0):
            for address, total in outputs:
                total.value += address.load(lanes)
        for address, total in outputs:
            address.store(total.value)

    # A single row has too few accumulators to hide the FMA latency, so it takes two panels at once.
    paired = rows.equals(1).select(count & -2, 0)
    with builder.loop(0, paired, 2) as panel, builder.loop(0, depth, block) as start:
        microkernel(builder.index(0), 1, panel, 2, start)

    # Divide the rows into blocks of nearly equal height, since a very short block is inefficient.
    with builder.if_(paired < count):
        num_blocks = (rows + (panels.rows - 1)) // panels.rows
        short, num_tall = rows // num_blocks, rows % num_blocks
        with (
            builder.loop(paired, count) as panel,
            builder.loop(0, depth, block) as start,
            builder.loop(0, num_blocks) as number,
        ):
            row = number * short + number.min(num_tall)
            height = (number < num_tall).select(short + 1, short)
            for case in range(1, panels.rows + 1):
                with builder.if_(height.equals(case)):
                    microkernel(row, case, panel, 1, start)
    return builder.finish("gemm", panels.machine, is_generic=True)


def _multiply_add(factor: Value, weight: Value, total: Value, target: Machine) -> Value:
    if factor.is_float:
        return factor.intrinsic("fmuladd", weight, total)
    return int8.dot(factor, weight, total, target)


def emit_gemv(
    panels: Panels, depth: int, vector: Pointer, matrix: Pointer, result: Pointer
) -> None:
    """Emits `vector @ matrix` in line, for sizes that are known. It is written for latency."""
    builder, lanes, size = vector.address.builder, panels.lanes, panels.panel_width

    def multiply(first: Value | int, num_panels: int) -> None:
        columns = [(p, v * lanes) for p in range(num_panels) for v in range(panels.vectors)]
        # With few columns, several partial sums keep the additions from waiting for each other.
        count = max(min(_CHAINS // len(columns), depth // 2), 1)
        zero, start = builder.constant(0, panels.kind, lanes), matrix + first * (depth * size)
        sums = [[Local(zero) for _ in columns] for _ in range(count)]

        def add_lines(top: Value | int, number: int) -> None:
            for k in range(number):
                factor, line = (vector + (top + k)).load().splat(lanes), start + (top + k) * size
                for total, (p, v) in zip(sums[k % count], columns, strict=True):
                    weight = (line + (p * depth * size + v)).load(lanes)
                    total.value = _multiply_add(factor, weight, total.value, panels.machine)

        looped = 0 if depth * len(columns) <= _UNROLLED else depth - depth % count
        if looped:
            with builder.loop(0, looped, count) as top:
                add_lines(top, count)
        add_lines(looped, depth - looped)
        for n, partial in enumerate(zip(*sums, strict=True)):
            terms = [total.value for total in partial]
            while len(terms) > 1:
                terms = [*terms[2:], terms[0] + terms[1]]
            (result + first * size + n * lanes).store(terms[0])

    at_once = max(panels.machine.registers * 3 // 4 // panels.vectors, 1)
    whole = panels.number - panels.number % at_once if panels.number > at_once else 0
    if whole:
        with builder.loop(0, whole, at_once) as first:
            multiply(first, at_once)
    if whole < panels.number:
        multiply(whole, panels.number - whole)


def pack_now(matrices: np.ndarray, panels: Panels) -> np.ndarray:
    """What `pack` gives, for values that are known."""
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, panels.width - matrices.shape[2])])
    return padded.reshape(*matrices.shape[:2], panels.number, -1).swapaxes(1, 2)


def pack(matrices: Array, is_transposed: bool, panels: Panels) -> Array:
    """Packs `[count, depth, width]`, or its transpose, as `[count, panels, depth, n]`."""
    count, num_rows, num_columns = matrices.shape
    depth = num_columns if is_transposed else num_rows
    result = jax.ShapeDtypeStruct((count, panels.number, depth, panels.panel_width), matrices.dtype)
    jobs = max(min(BYTES[panels.kind] * result.size // _BYTES_PER_JOB, machine.num_threads()), 1)
    sizes = jobs, count, num_rows, num_columns, panels.number, depth, panels.panel_width
    body = _pack(is_transposed, panels._replace(vectors=0, number=0))
    return ffi.call(body, sizes, [matrices], [result], {})[0]


@functools.cache
def _pack(is_transposed: bool, panels: Panels) -> Function:
    """Copies blocks of `lanes` by `lanes`, in the memory order of the source."""
    builder, lanes, kind = ffi.Job(), panels.lanes, panels.kind
    jobs, count, num_rows, num_columns, number, depth, panel_width = map(builder.size, range(7))
    height, length = (depth, number * panel_width)[:: -1 if is_transposed else 1]
    per_matrix = (height + (lanes - 1)) // lanes
    bands = count * per_matrix
    with builder.loop(bands * builder.number // jobs, bands * (builder.number + 1) // jobs) as band:
        matrix, top = band // per_matrix, band % per_matrix * lanes
        source = builder.buffer(0, kind) + (matrix * num_rows + top) * num_columns
        square = Pointer(builder.allocate(f"[{lanes} x <{lanes} x {kind}>]"), kind)
        with builder.loop(0, length, lanes) as left:
            with builder.loop(0, lanes) as line:
                remaining = (top + line < num_rows).select(num_columns - left, 0)
                lane_numbers = builder.constant(range(lanes), INT, lanes)
                mask = lane_numbers < remaining.cast("trunc", INT).splat(lanes)
                (square + line * lanes).store(
                    (source + line * num_columns + left).load(lanes, mask)
                )
            if is_transposed:
                lines = _transposed([(square + n * lanes).load(lanes) for n in range(lanes)])
                for n, vector in enumerate(lines):
                    (square + n * lanes).store(vector)
            k, column = (left, top) if is_transposed else (top, left)
            start = ((matrix * number + column // panel_width) * depth + k) * panel_width
            origin = builder.buffer(1, kind) + start + column % panel_width
            with builder.loop(0, (depth - k).min(lanes)) as line:
                (origin + panel_width * line).store((square + line * lanes).load(lanes))
    return builder.finish("pack", panels.machine)


def _transposed(lines: list[Value]) -> list[Value]:
    """Transposes a square of vectors. Each pass interleaves the two halves, log2(lanes) times."""
    size, half = len(lines), len(lines) // 2
    orders = [[n for i in range(h, h + half) for n in (i, i + size)] for h in (0, half)]
    for _ in range(half.bit_length()):
        lines = [lines[i].shuffle(lines[i + half], order) for i in range(half) for order in orders]
    return lines
