"""Saves the work of padding, by running two rows of a batch one after the other.

Shapes are fixed under `jit`, but a loop's trip count need not be. The shortest row is paired with
the longest, the second shortest with the second longest, and so on. Each pair shares a lane, with a
reset between its rows, and the loop stops when the longest lane ends:

    row 0  a a . . . .
    row 1  b b b b b b        lane 0  a a b b b b b b . . . .
    row 2  c c c . . .   ->   lane 1  c c c d d d d d . . . .
    row 3  d d d d d .

This needs a step that treats every row alike and alone, at any batch size.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._masks import choose
from jaxrnn._types import Array, PyTree
from jaxrnn.scan import run_steps


def run_in_pairs(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    state: PyTree,
    xs: PyTree,
    mask: Array,
    *,
    reverse: bool,
    unroll: int | None,
) -> tuple[PyTree, PyTree]:
    """`time_loop(step, state, xs, mask=mask, reverse=reverse)`, for a mask `[T, B]`."""
    num_steps, num_rows = mask.shape
    num_lanes, num_cells = -(-num_rows // 2), num_steps * num_rows
    counts = mask.astype(jnp.int32)
    lengths = counts.sum(axis=0, dtype=jnp.int32)
    order = jnp.argsort(lengths)
    rank = jnp.argsort(order).astype(jnp.int32)
    first_rows, second_rows = order[:num_lanes], order[::-1][:num_lanes]
    lane = jnp.minimum(rank, num_rows - 1 - rank)
    start = jnp.where(rank < num_lanes, 0, lengths[first_rows][lane])

    # Flat indices between the two arrangements. One that is out of range stands for padding.
    lane_step = start[None] + jax.lax.cumsum(counts, axis=0, reverse=reverse) - 1
    num_places = 2 * num_steps * num_lanes
    place = jnp.where(mask, lane_step * num_lanes + lane[None], num_places)
    cell = jnp.full(num_places, num_cells).at[place.ravel()].set(jnp.arange(num_cells), mode="drop")
    cell = cell.reshape(2 * num_steps, num_lanes)
    is_real = cell < num_cells
    is_second_start = (
        jnp.arange(2 * num_steps, dtype=jnp.int32)[:, None] == lengths[first_rows][None]
    )

    def also_showing_state(state: PyTree, x: PyTree, _: Any) -> tuple[PyTree, PyTree]:
        state, y = step(state, x)
        return state, (state, y)

    _, (states, ys) = run_steps(
        also_showing_state,
        jax.tree.map(lambda leaf: leaf[first_rows], state),
        _take(xs, cell),
        num_steps=2 * num_steps,
        mask=is_real,
        reset=is_second_start & is_real,
        reset_state=jax.tree.map(lambda leaf: leaf[second_rows], state),
        checkpoint_every=None,
        unroll=unroll,
    )
    ends = _take(states, (start + lengths - 1) * num_lanes + lane)
    return choose(lengths > 0, ends, state), _take(ys, place)


def _take(tree: PyTree, indices: Array) -> PyTree:
    """Picks from the first two axes by flat index, with zeros where it is out of range."""

    def take(leaf: Array) -> Array:
        return jax.lax.collapse(leaf, 0, 2).at[indices].get(mode="fill", fill_value=0)

    return jax.tree.map(take, tree)
