"""Walks over the steps of a tile."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Array
from jaxrnn._loop.program import Slot, Values
from jaxrnn._loop.tiles import Carry, Index, Tile, Tiling, read, write
from jaxrnn._loop.xla import strategy

Buffers: TypeAlias = list[dict[Any, Array]]
Body: TypeAlias = Callable[[Array, Carry], tuple[Carry, Buffers]]


@dataclasses.dataclass(frozen=True)
class Walk(Tiling):
    def over_steps(
        self, body: Body[Carry], carry: Carry, buffers: Buffers, starts: Sequence[Index], size: int
    ) -> tuple[Carry, Buffers]:
        """Calls `body` with each step's offset into a tile, and stores what it gives for buffers.

        The tile begins at `starts[i]` of `buffers[i]`.
        """

        def one_step(count: Array, both: tuple[Carry, Buffers]) -> tuple[Carry, Buffers]:
            offset = size - 1 - count if self.reverse else count
            carry, values = body(offset, both[0])
            places = [start + offset for start in starts]
            return carry, list(map(write, both[1], places, values))

        def one_burst(count: Array, both: tuple[Carry, Buffers]) -> tuple[Carry, Buffers]:
            first = size - (count + 1) * burst if self.reverse else count * burst
            carry, found = both[0], []
            for offset in range(burst)[::order]:
                carry, values = traced_once(first + offset, carry)
                found.append(values)
            stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *found[::order])
            tiles = [Tile(count, start + first, burst) for start in starts]
            return carry, list(map(Tile.write, tiles, both[1], stacked))

        burst, both = strategy.burst_size(self.loop, self.target, size), (carry, buffers)
        if burst == 1:
            return lax.fori_loop(0, size, one_step, both, unroll=self.loop.settings.options.unroll)
        order, traced_once = -1 if self.reverse else 1, jax.jit(body)
        both = lax.fori_loop(0, size // burst, one_burst, both)
        return lax.fori_loop(size - size % burst, size, one_step, both) if size % burst else both

    def read(self, buffers: Values, index: Index) -> Values:
        """One step of each buffer, read in the blocks that the step will cut it into."""

        def block(buffer: Array, start: int, stop: int) -> Array:
            corner = [
                index,
                *(jnp.full_like(index, at) for at in [0] * (buffer.ndim - 2) + [start]),
            ]
            shape = 1, *buffer.shape[1:-1], stop - start
            piece = lax.dynamic_slice(buffer, corner, shape, allow_negative_indices=False)
            return piece[0]

        def in_blocks(slot: Slot, buffer: Array) -> Array:
            edges = strategy.block_edges(self.loop, self.target, slot)
            if len(edges) <= 2:
                return read(buffer, index)
            return jnp.concatenate([block(buffer, *pair) for pair in itertools.pairwise(edges)], -1)

        return {slot: in_blocks(slot, buffer) for slot, buffer in buffers.items()}
