"""From a caller's arguments to what a layer takes: checked arrays, a state and a context."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxrnn import _layout
from jaxrnn._checks import as_arrays, as_key, check_count, check_flag, conform, describe, is_traced
from jaxrnn._layout import Layout, Marks
from jaxrnn._types import Array, ArrayLike, PyTree, blank_step
from jaxrnn.layers._calls import start_layer
from jaxrnn.layers.base import Layer, check_layer
from jaxrnn.layers.context import Context

_NO_MARKS = Marks(None, None, None)


class Call(NamedTuple):
    """The arrays among `apply`'s arguments, still in the caller's layout."""

    params: PyTree
    xs: PyTree
    marks: Marks
    state: PyTree
    reset_state: PyTree
    constants: PyTree
    key: Array | None


def checked_inputs(
    model: Layer,
    xs: PyTree,
    batch_rank: int | None,
    time_major: bool = True,
    marks: Marks = _NO_MARKS,
    has_time: bool = True,
) -> tuple[PyTree, Layout]:
    """The inputs as arrays, and their layout. Without `has_time` they are a single step."""
    check_layer(model, "model")
    check_count(batch_rank, "batch_rank", minimum=0, optional=True)
    check_flag(time_major, "time_major")
    name = "xs" if has_time else "x"
    xs = as_arrays(xs, name)
    if not jax.tree.leaves(xs):
        raise ValueError(f"{name} must hold at least one array, but is {describe(xs)}")
    if batch_rank is None:
        batch_rank = _layout.marked_batch_rank(marks, has_time=has_time)
    if batch_rank is None:
        rank = model._input_rank()
        batch_rank = _layout.infer_batch_rank(xs, has_time=has_time, feature_rank=rank)
    time_axis = (0 if time_major else batch_rank) if has_time else None
    return xs, _layout.find_layout(xs, marks, batch_rank, time_axis)


def checked_call(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: PyTree = None,
    constants: PyTree = None,
    key: Array | None = None,
    time_major: bool = True,
    batch_rank: int | None = None,
    has_time: bool = True,
) -> tuple[Layout, Call]:
    """Checks what only concrete values can show, so it runs before `jit` hides them."""
    marks = _layout.as_marks(lengths, mask, reset)
    xs, layout = checked_inputs(model, xs, batch_rank, time_major, marks, has_time)
    model._check_values(xs, functools.partial(_real_steps, layout, marks), Context(_layout=layout))
    return layout, Call(
        params=as_arrays(params, "params"),
        xs=xs,
        marks=marks,
        state=as_arrays(state, "state"),
        reset_state=as_arrays(reset_state, "reset_state"),
        constants=as_arrays(constants, "constants"),
        key=None if key is None else as_key(key),
    )


def _real_steps(layout: Layout, marks: Marks) -> np.ndarray | None:
    """The mask in the caller's layout, or None if its values are not known."""
    marks = marks._replace(reset=None)
    if any(map(is_traced, marks)):
        return None
    with jax.ensure_compile_time_eval():
        mask, _ = layout.mask_and_reset(marks)
        if mask is None:
            return np.ones(layout.shape_of(layout.batch_shape), bool)
        return _layout.local_values(layout.from_time_major(mask))


def begin(model: Layer, layout: Layout, call: Call) -> tuple[PyTree, PyTree, Context]:
    """The state, the time-major inputs and the context with which the model's `apply` starts."""
    xs = layout.to_time_major(call.xs)
    ctx = Context(constants=call.constants, _layout=layout)
    start = start_layer(model, call.params, blank_step(xs), ctx)
    if call.reset_state is not None:
        start = conform(call.reset_state, start, "reset_state")
        ctx = ctx.replace(reset_state=start)
    state = start if call.state is None else conform(call.state, start, "state")

    mask, reset = layout.mask_and_reset(call.marks)
    key, sequence_key = (None, None) if call.key is None else jax.random.split(call.key)
    return state, xs, ctx.replace(key=key, sequence_key=sequence_key, mask=mask, reset=reset)
