"""Walks over time a tile of steps at once, reading and writing whole-sequence buffers in place."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._loop import strategy
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.one_kernel import as_one_kernel
from jaxrnn._loop.program import Slot, Values
from jaxrnn._types import Array, PyTree

Carry = TypeVar("Carry")
Index = int | Array


@dataclasses.dataclass(frozen=True)
class Tile:
    number: Index
    start: Index
    size: int

    def of(self, buffers: PyTree) -> PyTree:
        take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda buffer: take(buffer, self.start, self.size), buffers)

    def write(self, buffers: PyTree, values: PyTree) -> PyTree:
        put = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda buffer, v: put(buffer, v, self.start, 0), buffers, values)


def read(buffers: PyTree, index: Index) -> PyTree:
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda buffer: take(buffer, index), buffers)


def write(buffers: PyTree, index: Index, values: PyTree) -> PyTree:
    put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda buffer, value: put(buffer, value, index, 0), buffers, values)


@dataclasses.dataclass(frozen=True)
class Walk:
    """The order of one pass: the loop's own for values, and the opposite for cotangents."""

    loop: Loop
    target: strategy.Target
    reverse: bool

    def over_tiles(self, body: Callable[[Tile, Carry], Carry], carry: Carry, xs: Values) -> Carry:
        size = strategy.tile_size(self.loop, self.target)
        num_whole, rest = divmod(self.loop.settings.num_steps, size)
        first: Index = 0
        stop: Index = num_whole
        if num_whole > 1 and strategy.skips_padding(self.loop, self.target):
            mask = xs[self.loop.program.x[0]][: num_whole * size]
            has_work = _any_across_vmap(mask.reshape(num_whole, -1).any(axis=1))
            numbers = jnp.arange(num_whole)
            first = jnp.min(jnp.where(has_work, numbers, num_whole))
            stop = jnp.max(jnp.where(has_work, numbers + 1, 0))

        def whole_tile(count: Array, carry: Carry) -> Carry:
            number = first + stop - 1 - count if self.reverse else count
            return body(Tile(number, number * size, size), carry)

        def whole_tiles(carry: Carry) -> Carry:
            if num_whole == 1:
                return body(Tile(0, 0, size), carry)
            return lax.fori_loop(first, stop, whole_tile, carry)

        def last_tile(carry: Carry) -> Carry:
            return body(Tile(num_whole, num_whole * size, rest), carry) if rest else carry

        return whole_tiles(last_tile(carry)) if self.reverse else last_tile(whole_tiles(carry))

    def over_steps(self, body: Callable[[Array, Carry], Carry], carry: Carry, tile: Tile) -> Carry:
        """Calls `body` with each step's offset into the tile."""

        unroll = self.loop.settings.unroll or 1

        def one_step(count: Array, carry: Carry) -> Carry:
            return body(tile.size - 1 - count if self.reverse else count, carry)

        def run(carry: Carry) -> Carry:
            return lax.fori_loop(0, tile.size, one_step, carry, unroll=unroll)

        if tile.size >= 2 * unroll and strategy.tries_one_kernel(self.loop, self.target):
            return as_one_kernel(run, carry)
        return run(carry)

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


@jax.custom_batching.custom_vmap
def _any_across_vmap(flags: Array) -> Array:
    """Under `vmap`, one trip count for all members: several would copy every buffer per tile."""
    return flags


@_any_across_vmap.def_vmap
def _merge_flags(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_across_vmap(flags.any(axis=0)), False
