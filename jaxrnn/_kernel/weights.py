"""Weights whose values are known when the code is generated, so that they are packed only once."""

import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._core.arrays import ArrayType
from jaxrnn._kernel import gemm, int8, reductions
from jaxrnn._kernel import tensors as tn
from jaxrnn._kernel.builder import Machine
from jaxrnn._kernel.errors import Unsupported
from jaxrnn._kernel.expressions import Buffer, MatmulShape, Matrix, Role
from jaxrnn._kernel.memory import Memory
from jaxrnn._kernel.tensors import Tensor

ALIGNMENT = 64  # bytes in a cache line, and in the widest vector


class Constant(NamedTuple):
    """The name of an array. Equal arrays have equal names, so that kernels share one copy."""

    type: ArrayType
    digest: bytes


class Weights:
    """Puts known arrays into the IR, and afterwards gives each kernel the memory that it reads."""

    def __init__(self, machine: Machine, uses_int8: bool):
        self.machine, self._uses_int8 = machine, uses_int8
        self._arrays: dict[Constant, np.ndarray] = {}
        self._quantized: dict[Constant, int8.Quantized] = {}
        self._in_memory: dict[Any, np.ndarray] = {}

    def _named(self, array: np.ndarray) -> Constant:
        if array.size >= 2**31:
            raise Unsupported("it has a weight of 2**31 elements or more")
        digest = hashlib.sha256(np.ascontiguousarray(array).data).digest()
        name = Constant(jax.ShapeDtypeStruct(array.shape, array.dtype), digest)
        self._arrays.setdefault(name, array)
        return name

    def tensor(self, array: np.ndarray) -> Tensor:
        dtype = str(array.dtype)
        if not array.size:
            return Tensor(array.shape, ())
        if is_uniform(array):
            return tn.full(array.shape, array.flat[0], dtype)
        own = without_broadcast(array)
        buffer = Buffer(self._named(own), (None,), Role.INVARIANT, own.size, dtype)
        return tn.broadcast(tn.read(buffer, own.shape), array.shape)

    def matmul(self, operand: Tensor, matrices: np.ndarray, shape: MatmulShape) -> Tensor:
        """`[blocks, height, depth] @ [blocks, depth, width]`, in int8 if wanted and faster."""
        if not (self._uses_int8 and int8.pays(shape, matrices)):
            return reductions.matmul(operand, self._matrix(matrices), shape)
        if (name := self._named(matrices)) not in self._quantized:
            self._quantized[name] = int8.quantized(matrices, self.machine)
        own = self._quantized[name]
        lines = tn.elementwise("mul", tn.reshape(operand, shape[:3]), self.tensor(own.row_scales))
        words, scale, zero = int8.quantized_lines(lines, self.machine)
        sums = reductions.matmul(
            words, self._matrix(own.words), shape._replace(depth=words.shape[2])
        )
        sums = tn.elementwise(
            "sub", sums, tn.elementwise("mul", zero, self.tensor(own.column_sums))
        )
        scales = tn.elementwise("mul", scale, self.tensor(own.column_scales))
        return tn.elementwise("mul", tn.convert(sums, "float32"), scales)

    def _matrix(self, matrices: np.ndarray) -> Matrix:
        return Matrix(self._named(matrices), (None,), ((0,), (1,), (2,)))

    def read_by(self, memory: Memory) -> dict[Any, np.ndarray]:
        """The arrays for those of the kernel's arguments that are weights."""
        found = {}
        for key in memory.arguments:
            if isinstance(name := getattr(key, "var", None), Constant):
                panels = memory.panels(memory.matrices[key]) if isinstance(key, Matrix) else None
                if (name, panels) not in self._in_memory:
                    array = self._arrays[name]
                    array = gemm.pack_now(array, panels) if panels else array
                    is_ready = array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT
                    self._in_memory[name, panels] = array if is_ready else aligned_copy(array)
                found[key] = self._in_memory[name, panels]
        return found


def is_uniform(array: np.ndarray) -> bool:
    """Whether all its elements have the same bits."""
    bits = array.view(f"u{array.itemsize}")
    return bool(array.size and bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all())


def without_broadcast(array: np.ndarray) -> np.ndarray:
    """A view with size 1 for each axis along which the array is only broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy
