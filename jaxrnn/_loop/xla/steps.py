"""Walks over the steps of a tile."""

import dataclasses
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Array
from jaxrnn._loop.program import Slot, Values
from jaxrnn._loop.tiles import Carry, Index, Tile, Tiling, read
from jaxrnn._loop.xla import strategy


@dataclasses.dataclass(frozen=True)
class Walk(Tiling):
    def over_steps(self, body: Callable[[Array, Carry], Carry], carry: Carry, tile: Tile) -> Carry:
        """Calls `body` with each step's offset into the tile."""

        def one_step(count: Array, carry: Carry) -> Carry:
            return body(tile.size - 1 - count if self.reverse else count, carry)

        unroll = self.loop.settings.options.unroll or 1
        return lax.fori_loop(0, tile.size, one_step, carry, unroll=unroll)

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
