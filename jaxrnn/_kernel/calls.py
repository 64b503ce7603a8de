"""Runs a kernel on JAX's arrays, converting them to its row-major layout and back."""

import functools
import math
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._core.arrays import Array, Shape, distribute_like, over_time
from jaxrnn._kernel import ffi, gemm, machine, printer, sizing
from jaxrnn._kernel.builder import Function
from jaxrnn._kernel.driver import Driver
from jaxrnn._kernel.errors import Unsupported, check_size
from jaxrnn._kernel.expressions import (
    ArrayRef,
    Axes,
    Buffer,
    Matmul,
    Matrix,
    Results,
    Role,
    WeightGradient,
)
from jaxrnn._kernel.memory import Extra, Memory, RowIndex, Sizes, is_shared, is_total
from jaxrnn._kernel.stages import all_of, maps_of, schedule


class Kernel:
    """A loop that makes the writes in `results` to their buffers, and sums `weight_grads`."""

    def __init__(
        self,
        batch: Shape,
        results: Results,
        weight_grads: Sequence[WeightGradient],
        mask: Buffer | None,
    ):
        self.batch, self.mask = batch, mask
        self._program = results, list(dict.fromkeys(weight_grads))
        self.stages = schedule(*self._program)
        check_size(sum(len(stage.nodes) for stage in maps_of(all_of(self.stages))))
        self._layouts: dict[Any, Memory] = {}
        self._code: dict[Memory, Function] = {}
        memory = self.memory()
        self.inputs: list[Any] = [key.var for key in memory.arguments if hasattr(key, "var")]
        axes = [key.axes for key in [*memory.matrices, *memory.totals]]
        rank = max((i + 1 for own in axes for i, a in enumerate(own) if a is not None), default=0)
        self.row_group_shape = batch[:rank]
        # A row group is a contiguous range of rows. So a matrix that varies along one batch axis
        # has to be copied along any other axis of the row groups.
        self.copies_matrices = any(None in own[:rank] and not is_shared(own) for own in axes)

    def memory(self, uses_thread_groups: bool = False) -> Memory:
        if (key := (machine.host(), self.mask, uses_thread_groups)) not in self._layouts:
            self._layouts[key] = Memory(self.stages, *key)
        return self._layouts[key]

    def sizes(self, num_steps: int, reverse: bool) -> Sizes:
        """How a call is divided among threads. The same code serves any number of steps."""
        lengths = math.prod(self.batch), num_steps, *self.memory().strides.values()
        if max(*lengths, *(buffer.size for buffer in self.memory().buffers)) >= 2**31:
            raise Unsupported("it has 2**31 rows, steps or elements in a row, or more")
        counts = math.prod(self.row_group_shape), math.prod(self.batch), num_steps
        return sizing.Sizer(self.stages, self.memory())(*counts, reverse)

    def __call__(self, sizes: Sizes, arrays: Mapping[Any, Array]) -> dict[Any, Array]:
        """Takes the arrays for `inputs`, and returns results by `Buffer` or `WeightGradient`."""
        memory = self.memory(sizes.jobs > sizes.thread_groups)
        if memory not in self._code:
            self._code[memory] = Driver(self.stages, memory).write()
            if folder := os.environ.get("JAXRNN_DUMP_KERNELS"):
                self._dump(pathlib.Path(folder), self._code[memory])

        def argument(key: Any) -> Array:
            if key is Extra.WORK_COUNTERS:
                return jnp.zeros(memory.shape(key, sizes), jnp.float32)
            if isinstance(key, RowIndex):
                shape = [n if has else 1 for n, has in zip(self.batch, key.has_axis, strict=True)]
                indices = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
                return jnp.append(jnp.broadcast_to(indices, self.batch), np.int32(indices.size))
            if isinstance(key, Matrix):
                return self._packed(memory.matrices[key], arrays[key.var], memory)
            rank = int(key.has_time_axis)
            present = [rank + axis for axis in key.axes if axis is not None]
            array = jnp.moveaxis(arrays[key.var], present, range(rank, rank + len(present)))
            return array.reshape(*array.shape[:rank], -1, key.size)

        changed = [key for key in memory.arguments if key in memory.results]
        found = ffi.call(
            self._code[memory],
            sizes,
            [argument(key) for key in memory.arguments],
            [
                jax.ShapeDtypeStruct(memory.shape(key, sizes), getattr(key, "dtype", "float32"))
                for key in memory.results
            ],
            {memory.arguments.index(key): memory.results.index(key) for key in changed},
            sizing.is_long_inference(self.stages, memory, sizes),
        )
        return dict(zip(memory.results, found, strict=True))

    def _dump(self, folder: pathlib.Path, driver: Function) -> None:
        """Writes the step as it is after each stage of the compiler."""
        tile = driver.uses[0]
        texts = {
            "1_expressions.txt": printer.format_expressions(*self._program),
            "2_stages.txt": printer.format_stages(self.stages),
            "3_generated.ll": tile.text,
            "4_optimized.ll": str(machine.optimized(tile)),
            "5_assembly.s": machine.assembly(tile),
        }
        (folder / tile.name).mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / tile.name / name).write_text(text)

    def _packed(self, matmul: Matmul, array: Array, memory: Memory) -> Array:
        axes, (blocks, depth, width) = matmul.matrix.axes, matmul.matrix.order
        is_transposed = min(depth) > max(width)  # packing transposes faster than XLA
        order = *blocks, *(width + depth if is_transposed else depth + width)
        own = [axis for axis in axes if axis is not None]
        array = array.transpose(*own, *order, *sorted({*range(array.ndim)} - {*own, *order}))
        sides = (matmul.shape.depth, matmul.shape.width)[:: -1 if is_transposed else 1]
        if own:
            groups = self.row_group_shape
            shape = [1 if axis is None else n for n, axis in zip(groups, axes, strict=False)]
            array = array.reshape(*shape, -1)
            array = jnp.broadcast_to(array, (*groups, array.shape[-1]))
        return gemm.pack(array.reshape(-1, *sides), is_transposed, memory.panels(matmul))

    def restored(self, key: Buffer | WeightGradient, array: Array, var: ArrayRef) -> Array:
        """Converts a result back to the shape and axis order of `var`."""
        time = [len(array)] if isinstance(key, Buffer) and key.has_time_axis else []
        if is_total(key):
            array = self._sum_of_copies(key, array)
        elif isinstance(key, Buffer) and key.role is Role.SUM:
            array = _summed_where_absent(array.reshape(*self.batch, -1), key.axes)
        order = [axis for axis in key.axes if axis is not None]
        order += key.order if isinstance(key, WeightGradient) else ()
        order += [axis for axis in range(var.type.ndim) if axis not in order]
        array = array.reshape([*time, *(var.type.shape[axis] for axis in order)])
        array = jnp.moveaxis(array, range(len(time), array.ndim), [len(time) + a for a in order])
        return distribute_like(array, over_time(var.type, *time) if time else var.type)

    def _sum_of_copies(self, key: Buffer | WeightGradient, array: Array) -> Array:
        if isinstance(key, WeightGradient):
            lines, width = key.shape.blocks * key.shape.depth, key.shape.width
        else:
            lines, width = 1, key.size
        groups = () if is_shared(key.axes) else self.row_group_shape
        copies = array.reshape(*groups, -1, lines, array.shape[-1] // lines)[..., :width]
        # XLA fuses these additions into one pass, while its reduction over a major axis is slow.
        total = functools.reduce(lax.add, jnp.unstack(copies, axis=-3))
        return _summed_where_absent(total, key.axes[: len(groups)])


def _summed_where_absent(array: Array, axes: Axes) -> Array:
    absent = tuple(i for i, axis in enumerate(axes) if axis is None)
    return array.sum(absent) if absent else array
