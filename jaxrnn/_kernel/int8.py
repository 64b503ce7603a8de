"""Matmuls in 8-bit integers, with scales that need no calibration data.

    x @ w  ~  (q - zero) @ v * scale of the line * scale of the column

`v` holds the weights as signed bytes. `q` holds the line `x` as bytes, and is made at run time from
that line's own range, so nothing is ever clipped. The sum is exact in 32 bits.

The IR has no bytes. A word holds four of them, from the four quarters of the depth, so packing
takes only slices and shifts. A `Matmul` of words adds up the four products of each pair.
"""

from typing import NamedTuple

import numpy as np

from jaxrnn._kernel import reductions
from jaxrnn._kernel import tensors as tn
from jaxrnn._kernel.builder import BYTE, INT, SHORT, Machine, Value
from jaxrnn._kernel.expressions import MatmulShape
from jaxrnn._kernel.tensors import Tensor

SINGLE = "vpdpbusd", "sdot"  # these multiply and accumulate in one instruction
_MIN_DEPTH, _MIN_SIZE = 48, 2**13  # below these, quantizing a line costs more than it saves
_MAX_DEPTH = 2**16  # 255 * 127 times this fits in 32 bits
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits


class Quantized(NamedTuple):
    """A `[blocks, depth, width]` matrix. Its depth is padded to a multiple of 4."""

    words: np.ndarray  # [blocks, depth / 4, width]
    row_scales: np.ndarray  # [blocks, 1, depth]
    column_scales: np.ndarray  # [blocks, 1, width]
    column_sums: np.ndarray  # [blocks, 1, width]


def pays(shape: MatmulShape, matrices: np.ndarray) -> bool:
    is_large = shape.depth >= _MIN_DEPTH and shape.depth * shape.width >= _MIN_SIZE
    fits = shape.depth <= _MAX_DEPTH and matrices.dtype == np.float32
    return is_large and fits and bool(np.isfinite(matrices).all())


def quantized(matrices: np.ndarray, machine: Machine) -> Quantized:
    blocks, depth, width = matrices.shape
    # A feature with large values has small weights, so one scale would lose both those weights and
    # the other features. Each row's size is therefore moved from the matrix to the feature.
    # The columns count alike in that size, so that a large one does not disturb the others.
    squares = np.square(matrices, dtype=np.float64)
    squares = _divided(squares, squares.mean(axis=1, keepdims=True))
    row_scales = np.sqrt(squares.mean(axis=2, keepdims=True)).astype(np.float32)
    quarters = np.pad(_divided(matrices, row_scales), [(0, 0), (0, -depth % 4), (0, 0)])
    quarters = quarters.reshape(blocks, 4, -1, width)
    largest = abs(quarters).max(axis=(1, 2), keepdims=True)
    if machine.byte_dot == "vpmaddubsw":
        # It saturates the sum of two products at 16 bits, which 255 * 128 does not reach.
        pairs = abs(quarters[:, ::2] + quarters[:, 1::2]).max(axis=(1, 2), keepdims=True)
        largest = np.maximum(largest, pairs * np.float32(1.001))
    values = np.rint(_divided(quarters, largest / 127)).astype(np.int8)
    words = np.ascontiguousarray(np.moveaxis(values, 1, -1)).view("<i4")[..., 0]
    sums = values.sum(axis=(1, 2), dtype=np.int32)[:, None]
    return Quantized(words, row_scales.swapaxes(1, 2), largest[:, 0] / 127, sums)


def _divided(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, 1)


def quantized_lines(lines: Tensor, machine: Machine) -> tuple[Tensor, Tensor, Tensor]:
    """The words of `[blocks, height, depth]`, and each line's scale and zero point.

    A line that is not finite gets a scale that is not, which carries into all of its results.
    """
    blocks, height, depth = lines.shape
    padding = tn.full((blocks, height, -depth % 4), 0, "float32")
    lines = tn.stored(tn.concatenate([lines, padding], 2))
    low, high = (tn.elementwise(op, reductions.reduce(op, lines, [2]), 0) for op in ("min", "max"))
    # One of the 255 intervals is spare, since the zero point is rounded up to an integer.
    top, bottom = (tn.elementwise("mul", end, 1 / 254) for end in (high, low))
    scale = tn.elementwise("max", tn.elementwise("sub", top, bottom), 2.0**-120)
    inverse = tn.elementwise("div", 1, scale)
    zero = tn.elementwise("ceil", tn.elementwise("neg", tn.elementwise("mul", low, inverse)))
    if machine.byte_dot == "sdot":  # it takes signed bytes on both sides
        zero = tn.elementwise("sub", zero, 128)
    offset, size = tn.elementwise("add", zero, _ROUNDER), lines.shape[2] // 4

    def shifted_bytes(number: int) -> Tensor:
        quarter = tn.slice_axis(lines, 2, number * size, (number + 1) * size)
        rounded = tn.elementwise("add", tn.elementwise("mul", quarter, inverse), offset)
        bits = tn.elementwise("bitcast_convert_type", rounded, attribute="int32")
        return tn.elementwise("shift_left", tn.elementwise("and", bits, 255), 8 * number)

    return tn.fold("or", map(shifted_bytes, range(4))), scale, tn.convert(zero, "int32")


def dot(line: Value, weights: Value, total: Value, machine: Machine) -> Value:
    """Adds to each lane of `total` the dot product of that lane's four bytes in the other two."""
    builder, bits = total.builder, 32 * total.lanes
    if machine.byte_dot == "vpdpbusd":
        return builder.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total, line, weights, like=total)
    operands = line.viewed_as(BYTE), weights.viewed_as(BYTE)
    if machine.byte_dot == "sdot":
        return builder.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, *operands, like=total)
    line, weights = line.viewed_as(SHORT), weights.viewed_as(SHORT)
    if machine.byte_dot == "vpmaddubsw":
        names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if bits == 512 else names
        pairs = builder.call(f"llvm.x86.{names[0]}", *operands, like=line)
        return total + builder.call(f"llvm.x86.{names[1]}", pairs, pairs.like(1), like=total)
    for a, b in (line & 255, weights << 8 >> 8), (line >> 8 & 255, weights >> 8):
        products = a.cast("sext", INT) * b.cast("sext", INT)
        even, odd = (products.shuffle(products, range(i, products.lanes, 2)) for i in (0, 1))
        total += even + odd
    return total
