"""Forecasts by feeding a model its own output."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import Array, ArrayLike, PyTree, blank_step, common_dtype, is_inexact
from jaxrnn._core.checks import as_arrays, as_key, check_batch_axes, conform, describe, name_at
from jaxrnn._core.layout import Layout
from jaxrnn._core.masks import as_sequence, nan_unless, zero_unless
from jaxrnn._core.purity import call_if_pure
from jaxrnn._loop import BackendName, Options
from jaxrnn._model import Layer
from jaxrnn._model.calls import checked_call, compiled
from jaxrnn._model.running import RunContext
from jaxrnn._prompts import check_prompt, read_prompt
from jaxrnn.scan import run_steps

_IMPURE_FEEDBACK = (
    "feedback must be pure, since it is traced once for all steps, but it changes from one call to "
    "the next, as it does if it reads an iterator. Pass the inputs of the later steps as future, "
    "and take them as feedback(y, future[t])"
)
_IMPURE_SAMPLE = (
    "sample must be pure, since it is traced once for all steps, but it changes from one call to "
    "the next. Draw with jax.random, from the key that it is given"
)


def rollout(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    num_steps: int,
    *,
    feedback: Callable[..., PyTree] | None = None,
    future: PyTree = None,
    sample: Callable[[Array, PyTree], PyTree] | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    state: PyTree = None,
    constants: PyTree = None,
    key: Array | None = None,
    time_major: bool | None = None,
    checkpoint_every: int | None = None,
    unroll: int | None = None,
    backend: BackendName = None,
    truncate_every: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Reads `xs`, and then feeds each output back as the next input. It can be differentiated.

        state, y = the state and the output at each row's last real step of xs
        ys[0]    = sample(keys[0], y)

        state, y = step(state, feedback(ys[t], future[t])),    for t = 0, ..., num_steps-2
        ys[t+1]  = sample(keys[t+1], y)

    The model must run by `step`. The arguments not listed here are those of `apply`. The loop
    options apply to the loop over `xs` and to the feedback loop. Each counts its own steps.

    Args:
        xs: `[T, *batch, features]`, with at least one real step in each row. With `mask`, the
            padding may be anywhere. A row that a traced length or mask leaves empty gives zeros.
        num_steps: how many outputs.
        feedback: gives the next input, as `feedback(y)`, or `feedback(y, future[t])` if there is a
            `future`. By default the input is `y`, or the two concatenated along the last axis. It
            must be pure. Outside `jit`, each new function is compiled anew.
        future: the known inputs of the steps that are fed back, such as calendar features:
            `[num_steps - 1, *batch, ...]` or as `time_major` says, or a pytree of such arrays.
        sample: a pure function `(key, y)` that draws from one step's output for the whole batch.
            The draw is what is returned and fed back. An output that holds NaN raises. If it is
            traced, the row's draws from there on are NaN, or 0 if they are integers, and the row's
            state is NaN.
        key: the key of the draws if there is a `sample`, and dropout then stays off. Otherwise it
            turns dropout on, and a dropout mask that `apply` holds fixed stays so in a rollout.

    Returns:
        The state that gave the last output, and `ys`, `[num_steps, *batch, ...]` or as `time_major`
            says. To continue, give that state, with the input that `ys[-1:]` leads to as `xs`.

    Examples:
        >>> doubling = rnn.Dense(1, bias=False), {"w": [[2.0]]}
        >>> rnn.rollout(*doubling, [[5.0], [1.0]], 3)[1].tolist()
        [[2.0], [4.0], [8.0]]
        >>> adding = rnn.Dense(1, bias=False), {"w": [[1.0], [1.0]]}  # the value and a covariate
        >>> rnn.rollout(*adding, [[0.0, 1.0]], 3, future=[[10.0], [100.0]])[1].tolist()
        [[1.0], [11.0], [111.0]]
    """
    _check_function(feedback, "feedback", ["y"] if future is None else ["y", "future[t]"])
    _check_function(sample, "sample", ["key", "y"])
    if sample is not None and key is None:
        raise ValueError("sample needs a key to draw with: pass key=jax.random.key(...)")
    key, sample_key = (key, None) if sample is None else (None, as_key(key))
    given: dict[str, Any] = {"state": state, "lengths": lengths, "mask": mask, "key": key}
    layout, call = checked_call(
        model, params, xs, constants=constants, time_major=time_major, **given
    )
    check_prompt(layout, call, num_steps, "xs")
    future = None if future is None else _checked_future(future, layout, num_steps)
    functions = [None if f is None else jax.tree_util.Partial(f) for f in (feedback, sample)]
    options = Options(checkpoint_every, unroll, backend, truncate_every)
    arrays = *functions, future, sample_key
    return compiled(_rollout, model, layout, call, *arrays, options=options, num_steps=num_steps)


def _check_function(function: Any, name: str, arguments: list[str]) -> None:
    if function is None:
        return
    usage = f"{name}({', '.join(arguments)})"
    if not callable(function):
        raise ValueError(f"{name} must be a function, {usage}, but is {describe(function)}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        hint = ". It takes future[t] only if future is given" if arguments == ["y"] else ""
        raise ValueError(f"{name} is called as {usage}, but takes {signature}{hint}") from None


def _checked_future(future: PyTree, layout: Layout, num_steps: int) -> PyTree:
    future, count = as_arrays(future, "future"), max(num_steps - 1, 0)
    if not jax.tree.leaves(future):
        raise ValueError(f"future must hold at least one array, but is {describe(future)}")
    expected = Layout(count, layout.batch_shape, layout.time_axis).shape_of(layout.batch_shape)
    axes = "[*batch, num_steps - 1]" if layout.time_axis else "[num_steps - 1, *batch]"
    for path, leaf in jax.tree.leaves_with_path(future):
        if leaf.shape[: len(expected)] != expected:
            raise ValueError(
                f"{name_at('future', path)} must start with {axes} = {expected}, but has shape "
                f"{leaf.shape}. The first output comes from xs alone, so future has one step for "
                "each of the others"
            )
    return future


def _rollout(
    model: Layer,
    params: PyTree,
    state: PyTree,
    xs: PyTree,
    ctx: RunContext,
    feedback: Any,
    sample: Any,
    future: PyTree,
    sample_key: Array | None,
    num_steps: int,
) -> tuple[PyTree, PyTree]:
    count, dropout_key = max(num_steps - 1, 0), ctx.child("rollout").key
    state, y, is_active, step = read_prompt(model, params, state, xs, ctx)

    def draw(key: Array | None, y: PyTree) -> tuple[PyTree, Array | None]:
        if sample is None:
            return y, None
        drawn = call_if_pure(sample, (key, y), count, _IMPURE_SAMPLE)
        check_batch_axes(drawn, ctx.batch_shape, "sample(key, y)")
        return drawn, _rows_with_nan(y, is_active)

    def next_input(y: PyTree, known: PyTree) -> PyTree:
        if feedback is not None:
            arguments = (y,) if future is None else (y, known)
            x = call_if_pure(feedback, arguments, count, _IMPURE_FEEDBACK)
            name = "feedback(y)" if future is None else "feedback(y, future[t])"
        elif future is not None:
            x = _concatenated(y, known, len(ctx.batch_shape))
            name = "the output, concatenated with future[t],"
        else:
            x, name = y, "the output that is fed back"
        return conform(x, _wide_enough(blank_step(xs), x), name)

    def feed_back(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        (state, y), (known, key) = carry, inputs
        state, y = step(state, next_input(y, known), None, key if sample is None else None)
        y, has_nan = draw(key, y)
        state, y = conform((state, y), carry, "step")
        return (state, y), (y, has_nan)

    first_key, later_key = (
        (None, dropout_key) if sample_key is None else jax.random.split(sample_key)
    )
    keys = None if later_key is None else jax.random.split(later_key, count)
    first = zero_unless(None if ctx.mask is None else is_active, draw(first_key, y))
    mask = None if ctx.mask is None else jnp.broadcast_to(is_active, (count, *is_active.shape))
    settings: dict[str, Any] = {"reset": None, "reset_state": None, "options": ctx.options}
    inputs = ctx._layout.to_time_major(future), keys
    (state, _), later = run_steps(
        feed_back, (state, first[0]), inputs, num_steps=count, mask=mask, **settings
    )
    ys, has_nan = jax.tree.map(
        lambda *both: jnp.concatenate(both)[:num_steps], as_sequence(first), later
    )
    if sample is not None:  # a draw can hide NaN: a categorical one gives token 0
        is_valid, is_early = ~has_nan.any(axis=0), has_nan.astype(jnp.int32).cumsum(axis=0) == 0
        ctx.require(is_valid, (), "the model's output holds NaN in some row, so sample cannot draw")
        state, ys = nan_unless(is_valid, state), nan_unless(is_early, zero_unless(is_early, ys))
    return state, ctx._layout.from_time_major(ys)


def _rows_with_nan(y: PyTree, rows: Array) -> Array:
    floats = filter(is_inexact, jax.tree.leaves(y))
    flags = (jnp.isnan(leaf).any(axis=range(rows.ndim, leaf.ndim)) for leaf in floats)
    return functools.reduce(jnp.logical_or, flags, jnp.zeros_like(rows))


def _concatenated(y: PyTree, known: PyTree, batch_rank: int) -> Array:
    are_arrays = hasattr(y, "shape") and hasattr(known, "shape")
    if not (are_arrays and y.ndim == known.ndim > batch_rank and y.shape[:-1] == known.shape[:-1]):
        raise ValueError(
            "without feedback, the output and future[t] are concatenated along their last axis, "
            f"which must be a feature axis of both, but they are {describe(y)} and "
            f"{describe(known)}. For one feature, add an axis; otherwise pass feedback"
        )
    return jnp.concatenate([part.astype(common_dtype(y, known)) for part in (y, known)], axis=-1)


def _wide_enough(blank: PyTree, x: PyTree) -> PyTree:
    """A prompt in bfloat16 or uint8 must not round what is fed back."""
    leaves, structure = jax.tree.flatten(blank)
    if len(given := jax.tree.leaves(x)) != len(leaves):
        return blank
    return jax.tree.unflatten(structure, map(jnp.astype, leaves, map(common_dtype, leaves, given)))
