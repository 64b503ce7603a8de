"""An array together with its mask and resets, which is what passes between layers.

A layer's input or output is a pytree of these. `values` gives the plain arrays that `apply` takes.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import Array, PyTree
from jaxrnn._core.masks import (
    flip_time,
    nan_unless,
    real_steps_first,
    resets_going_back,
    zero_unless,
)
from jaxrnn._model.containers import different_lengths
from jaxrnn._model.protocol import Context


@dataclasses.dataclass(frozen=True, eq=False)
class TimeAxis:
    """Which steps are real, and which start a new sequence."""

    mask: Array | None = None
    reset: Array | None = None
    # What has been done to the caller's time axis. Axes with equal histories have equal masks.
    history: tuple[Hashable, ...] = ("input",)
    is_packed: bool = False  # each row's real steps come first
    # The resets before a flip, since `resets_going_back` loses a reset at the first step.
    opposite_reset: Array | None = None

    def backward_resets(self) -> Array | None:
        """The steps at which a reversed run is reset."""
        if self.reset is None or self.opposite_reset is not None:
            return self.opposite_reset
        return resets_going_back(self.reset, self.mask)

    def flipped(self) -> "TimeAxis":
        mask, reset, opposite = flip_time((self.mask, self.backward_resets(), self.reset))
        return TimeAxis(mask, reset, (*self.history, "flipped"), opposite_reset=opposite)


@dataclasses.dataclass(frozen=True, eq=False)
class Sequence:
    values: Array  # [T, *batch, ...]
    time: TimeAxis
    is_zeroed: bool = False  # whether the padding is known to be zero
    origin: int | None = None  # which of the caller's inputs it is, if it is one
    end: Any = None  # under `last_output`: see `endings`
    formula: Any = None  # another way to compute `values`: see `fusion`


Sequences: TypeAlias = PyTree


def values(xs: Sequences) -> PyTree:
    return jax.tree.map(lambda x: x.values, xs)


def time_of(xs: Sequences) -> TimeAxis:
    """The time axis of aligned sequences."""
    return jax.tree.leaves(xs)[0].time


def num_steps_of(xs: Sequences) -> int:
    return jax.tree.leaves(xs)[0].values.shape[0]


def changed(xs: Sequences, **changes: Any) -> Sequences:
    return jax.tree.map(lambda x: dataclasses.replace(x, **changes), xs)


def zeroed(xs: Sequences) -> Sequences:
    def zero(x: Sequence) -> Sequence:
        if x.is_zeroed:
            return x
        return dataclasses.replace(x, values=zero_unless(x.time.mask, x.values), is_zeroed=True)

    return jax.tree.map(zero, xs)


def flipped(xs: Sequences, time: TimeAxis) -> Sequences:
    return jax.tree.map(lambda x: dataclasses.replace(x, values=flip_time(x.values), time=time), xs)


def packed(xs: Sequences) -> Sequences:
    """Moves each row's real steps to its start."""

    def pack(x: Sequence) -> Sequence:
        if x.time.mask is None or x.time.is_packed:
            return x
        moved, mask = real_steps_first(x.values, x.time.mask)
        time = TimeAxis(mask, None, (*x.time.history, "packed"), is_packed=True)
        return dataclasses.replace(x, values=moved, time=time)

    return jax.tree.map(pack, xs)


def aligned(xs: Sequences, name: str, ctx: Context) -> Sequences:
    """Puts sequences on one time axis. They must have the same number of real steps in each row."""
    if len({x.time.history for x in jax.tree.leaves(xs)}) <= 1:
        return xs
    leaves = jax.tree.leaves(xs := packed(xs))
    counts = [x.values.shape[0] for x in leaves]
    if len(set(counts)) > 1:
        raise ValueError(f"{different_lengths(name)}: {' and '.join(map(str, counts))} steps")
    first, *others = (x.time for x in leaves)
    history = (*first.history, tuple(time.history for time in others))
    if first.mask is None:
        return changed(xs, time=TimeAxis(history=history))
    masks = [x.time.mask for x in leaves]
    anywhere = functools.reduce(jnp.logical_or, masks)
    is_same = (anywhere == functools.reduce(jnp.logical_and, masks)).all(axis=0)
    checked = ctx.require(is_same, values(zeroed(xs)), f"{different_lengths(name)} in some row")
    time = TimeAxis(anywhere, None, history, is_packed=True)

    def on_common_axis(x: Sequence, y: Array) -> Sequence:
        end = x.end._replace(y=nan_unless(is_same, x.end.y)) if hasattr(x.end, "y") else x.end
        return Sequence(y, time, end=end)

    return jax.tree.map(on_common_axis, xs, checked)
