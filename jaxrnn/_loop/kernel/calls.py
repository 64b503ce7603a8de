"""Runs a kernel on JAX's arrays: lays them out by rows, sizes the work, and puts the results back."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._loop.backend import Refusal
from jaxrnn._loop.kernel import ffi, machine, products, walk
from jaxrnn._loop.kernel.expressions import Axes, Buffer, Matrix, Outer, Pieces
from jaxrnn._loop.kernel.products import Panels
from jaxrnn._loop.kernel.rows import Rows
from jaxrnn._loop.kernel.stages import Map, all_of, schedule
from jaxrnn._loop.kernel.walk import Memory, Sizes
from jaxrnn._loop.options import Settings
from jaxrnn._loop.program import Kind, Slot, Values, bind, bytes_computed, evaluate
from jaxrnn._types import Array, Shape, distribute_like, over_time

_WORK_PER_JOB = 2**22  # multiplications: about twice what waking a thread costs
_CORE_CACHE_BYTES = 2**19  # a modest level 2 cache
_TILE_CELLS = 128  # enough to repay a pass over the matrices, and few enough to stay in the cache
_XLA_TILE_BYTES = 2**22


class Kernel:
    """A loop in which each step adds to `outers`, and gives each buffer of `results` its pieces."""

    def __init__(
        self, rows: Rows, settings: Settings, results: dict[Buffer, Pieces], outers: Sequence[Outer]
    ):
        self.rows, self.settings, self.machine = rows, settings, machine.host()
        self.stages = schedule(results, list(dict.fromkeys(outers)))
        self.memory = Memory(self.stages, self.machine, settings.masked)
        grouped = [item.axes for item in (*self.memory.matrices, *outers)]
        rank = max(
            (i + 1 for axes in grouped for i, a in enumerate(axes) if a is not None), default=0
        )
        self.group_shape = rows.batch[:rank]
        self.num_rows = math.prod(rows.batch)
        if max(self.num_rows, settings.num_steps) >= 2**31:
            raise Refusal("it has 2**31 rows or steps, or more")

    @property
    def inputs(self) -> list[Slot]:
        """The values that XLA gives the kernel."""
        return [key.slot for key in self.memory.arguments if key != walk.MASK]

    def sizes(self) -> Sizes:
        groups, threads = math.prod(self.group_shape), machine.num_threads()
        group_rows, num_steps = self.num_rows // groups, self.settings.num_steps
        matrices = sum(m.depth * m.width for m in self.memory.matrices)
        matrices += sum(outer.left.width * outer.right.width for outer in self.memory.outers)
        # An element of a map takes about as long as 30 multiplications in a product.
        work = matrices + 30 * sum(s.width for s in all_of(self.stages) if isinstance(s, Map))
        # Matrices beyond a core's cache come in too slowly for a job with very few rows.
        least_rows = 1 if 4 * matrices <= _CORE_CACHE_BYTES else 4
        parts = min(
            -(-threads // groups),
            group_rows // least_rows,
            work * group_rows * num_steps // _WORK_PER_JOB,
        )
        parts = max(parts, 1)

        capacity, own_rows = _TILE_CELLS, -(-group_rows // parts)
        capacity -= capacity % own_rows if own_rows < capacity else 0
        capacity = min(capacity, own_rows * num_steps)
        return Sizes(
            groups * parts, groups, self.num_rows, num_steps, capacity, self.settings.reverse
        )

    def __call__(self, arrays: Values, mask: Array | None) -> dict[Any, Array]:
        """From the values of `inputs` to those of the results, by `Buffer` or `Outer`."""
        memory, sizes = self.memory, self.sizes()

        def argument(key: Any) -> Array:
            if key == walk.MASK:
                return jnp.reshape(mask, (sizes.num_steps, sizes.num_rows))  # type: ignore[arg-type]
            if isinstance(key, Matrix):
                return self._packed(key, arrays[key.slot])
            lead = (sizes.num_steps,) * key.by_time
            if not key.by_row:
                return arrays[key.slot].reshape(*lead, key.width)
            by_rows = _gather_axes(arrays[key.slot], key.axes, self.rows.batch, len(lead))
            return by_rows.reshape(*lead, sizes.num_rows, key.width)

        def shape(key: Any) -> Shape:
            if isinstance(key, Buffer):
                return *(sizes.num_steps,) * key.by_time, sizes.num_rows, key.width
            if isinstance(key, Outer):
                return sizes.jobs, key.left.width, Panels.of(key.right.width, self.machine).width
            if key == walk.CELLS:
                return sizes.jobs, sizes.capacity + walk.LINE, 2
            return sizes.jobs, sizes.capacity, memory.strides[key]

        found = ffi.call(
            walk.write_kernel(self.stages, memory, self.machine),
            self.machine,
            sizes,
            [argument(key) for key in memory.arguments],
            [shape(key) for key in memory.results],
            {
                i: memory.results.index(k)
                for i, k in enumerate(memory.arguments)
                if k in memory.results
            },
        )
        return dict(zip(memory.results, found, strict=True))

    def _packed(self, matrix: Matrix, array: Array) -> Array:
        is_shared = all(axis is None for axis in matrix.axes)
        groups = () if is_shared else self.group_shape
        sides = (matrix.depth, matrix.width)[:: -1 if matrix.is_transposed else 1]
        array = _gather_axes(array, matrix.axes[: len(groups)], groups, 0).reshape(-1, *sides)
        panels = Panels.of(matrix.width, self.machine)
        return products.pack(array, matrix.is_transposed, panels, machine.num_threads())

    def restored(self, key: Buffer | Outer, array: Array, slot: Slot) -> Array:
        """A result in the shape and order of its value in the step."""
        batch, lead = self.rows.batch, ()
        if isinstance(key, Outer):
            by_job = array[..., : key.right.width].reshape(
                *self.group_shape, -1, *array.shape[1:2], key.right.width
            )
            array = sum(jnp.unstack(by_job, axis=-3)[1:], by_job[..., 0, :, :])
            shared = tuple(i for i in range(len(self.group_shape)) if key.axes[i] is None)
            array = array.sum(shared).swapaxes(-1, -2)
            batch = tuple(n for n, axis in zip(batch, key.axes, strict=True) if axis is not None)
        elif key.by_time:
            lead = array.shape[:1]
        shape, axes = slot.type.shape, [axis for axis in key.axes if axis is not None]
        array = array.reshape(*lead, *batch, *(n for a, n in enumerate(shape) if a not in axes))
        array = jnp.moveaxis(
            array, range(len(lead), len(lead) + len(axes)), [len(lead) + a for a in axes]
        )
        return distribute_like(array, over_time(slot.type, lead[0]) if lead else slot.type)


def _gather_axes(array: Array, axes: Axes, sizes: Shape, skipped: int) -> Array:
    """Brings the batch axes to the front, after `skipped` others, and adds those that it lacks."""
    present = [skipped + axis for axis in axes if axis is not None]
    array = jnp.moveaxis(array, present, range(skipped, skipped + len(present)))
    array = jnp.expand_dims(array, [skipped + i for i, axis in enumerate(axes) if axis is None])
    return jnp.broadcast_to(
        array, (*array.shape[:skipped], *sizes, *array.shape[skipped + len(sizes) :])
    )


def left_to_xla(rows: Rows, slots: list[Slot], fixed: Values, xs: Values, num_steps: int) -> Values:
    """Values that need no state. Those that need the input get a time axis."""
    given = fixed | rows.constants | xs
    missing = [slot for slot in dict.fromkeys(slots) if slot not in given]
    once = [slot for slot in missing if slot.kind < Kind.INPUT]
    found = given | bind(once, evaluate(rows.ops, once, fixed | rows.constants))
    if stepwise := [slot for slot in missing if slot.kind == Kind.INPUT]:

        def one_step(x: Values) -> list[Array]:
            return evaluate(rows.ops, stepwise, fixed | rows.constants | x)

        size = _XLA_TILE_BYTES // max(bytes_computed(rows.ops, stepwise, given), 1)
        if size >= num_steps:
            return found | bind(stepwise, jax.vmap(one_step)(xs))
        size = next((n for n in range(size, size // 2, -1) if num_steps % n == 0), max(size, 1))
        found |= bind(stepwise, lax.map(one_step, xs, batch_size=size))
    return found
