"""What `Conv1D` and `Pool1D` share: windows over each row's real steps, with no loop over time."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Array, at_least_float32, promoted_dtype
from jaxrnn._core.masks import at_steps, nan_unless, real_steps_first, select, zero_unless
from jaxrnn._model import Context, Layer


def slide(
    mix: Callable[[list[Array]], Array],
    offsets: range,
    past: Array,
    xs: Array,
    past_at_reset: Array,
    mask: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    """Returns the new `past`, and `mix` of the inputs that lie `offsets` real steps from each step.

    All arrays are time-major, and `xs` is zero at masked steps. A window never crosses a reset. It
    reads `past` before the first step, `past_at_reset` before a reset, and zeros after a sequence.
    """
    num_steps, before, after = xs.shape[0], len(past), offsets[-1]
    if mask is not None:
        (xs, reset), _ = real_steps_first((xs, reset), mask)
    padded = pad_time(jnp.concatenate([past, xs]), 0, after)
    taps = [lax.slice_in_dim(padded, before + i, before + i + num_steps) for i in offsets]
    if (is_real := mask) is None:
        if reset is None:
            return padded[num_steps:][:before], mix(taps)
        is_real = jnp.ones_like(reset)
    steps = jnp.expand_dims(jnp.arange(-before, num_steps, dtype="int32"), range(1, is_real.ndim))
    kept, steps = steps[:before] + is_real.sum(axis=0, keepdims=True, dtype="int32"), steps[before:]
    past = at_steps(padded, before + kept)
    if reset is not None:
        starts = lax.cummax(jnp.where(reset, steps, -before))  # of each step's sequence

        def within(x: Array, step: Array, start: Array) -> Array:
            return select(step >= start, x, at_steps(past_at_reset, before + step - start))

        for i, offset in enumerate(offsets):
            if offset < 0:
                taps[i] = within(taps[i], steps + offset, starts)
            elif offset > 0:
                taps[i] = zero_unless(pad_time(starts, 0, offset)[offset:] == starts, taps[i])
        past = within(past, kept, starts[-1:]) if before else past
    ys = mix(taps)
    return past, ys if mask is None else at_steps(ys, mask.cumsum(axis=0, dtype="int32") - 1)


def count_real_steps(xs: Array, ctx: Context) -> Array:
    if ctx.mask is None:
        return jnp.full(ctx.batch_shape, xs.shape[0], jnp.int32)
    return ctx.mask.sum(axis=0, dtype="int32")


def no_steps_pending(x: Array, ctx: Context) -> Array:
    """The initial "pending" of `check_chunk`. It is a float, so that it can hold NaN."""
    return jnp.zeros_like(x, at_least_float32(promoted_dtype(x)), ctx.batch_shape)


def check_chunk(
    layer: Layer, period: int | None, pending: Array, xs: Array, ys: Array, ctx: Context
) -> tuple[Array, Array]:
    """Refuses to continue a row whose earlier chunks did not end at a multiple of `period` steps.

    Its windows would then start in the wrong places. If `period` is None, no chunk can follow
    another. Returns the new `pending`, the count of steps since the last such multiple, and `ys`.
    """
    lengths = count_real_steps(xs, ctx)
    is_exact = (pending == 0) | (lengths == 0)
    advice = f"every earlier chunk of a row must have a multiple of {period} real steps"
    if period is None:
        advice = "its windows would span two chunks. Use a causal Conv1D"
    message = (
        f"{ctx.name_of(layer)} cannot continue from this state: {advice}. To start afresh "
        "instead, pass None as the state, or as this layer's entry in a dict of states"
    )
    added = lengths.clip(0, 1) if period is None else lengths % period
    pending = nan_unless(is_exact, pending + added.astype(pending.dtype))
    return pending, ctx.require(is_exact, ys, message)


def pad_time(xs: Array, before: int, after: int) -> Array:
    return jnp.pad(xs, [(before, after), *[(0, 0)] * (xs.ndim - 1)])
