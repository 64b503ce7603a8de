"""From a caller's arguments to a jitted run of the model, and the checks before and after it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxrnn._core.arrays import Array, ArrayLike, PyTree, blank_step, gives_zeros, is_inexact
from jaxrnn._core.checks import as_arrays, as_key, conform, describe
from jaxrnn._core.layout import (
    HOW_TO_MASK_FEATURES,
    Layout,
    Masks,
    as_masks,
    find_layout,
    local_real_steps,
    local_values,
)
from jaxrnn._core.masks import as_sequence, nan_in_rows, nan_unless, only_step
from jaxrnn._core.random import split
from jaxrnn._loop import Options
from jaxrnn._model import fusion, running
from jaxrnn._model.containers import sublayers
from jaxrnn._model.context import Shared
from jaxrnn._model.endings import read_ending
from jaxrnn._model.protocol import Layer, check_is_layer, is_from_batch_first, too_deep
from jaxrnn._model.running import RunContext
from jaxrnn._model.sequences import Sequence, Sequences, TimeAxis, values, zeroed
from jaxrnn._model.snapshots import Snapshot

_NO_MASKS, _NO_OPTIONS = Masks(None, None, None), Options()


class Call(NamedTuple):
    """The arrays among `apply`'s arguments, still in the caller's layout."""

    params: PyTree
    xs: PyTree
    masks: Masks
    state: PyTree
    reset_state: PyTree
    constants: PyTree
    key: Array | None


def check_model(model: Layer) -> None:
    """Raises unless it is a layer, with no more nesting than the limit."""
    _input_rank(model)


def _input_rank(model: Layer) -> int | None:
    check_is_layer(model, "model")
    try:
        return _cached_input_rank(Snapshot(model))
    except RecursionError:
        raise too_deep("model") from None


@functools.lru_cache(maxsize=256)
def _cached_input_rank(model: Snapshot) -> int | None:
    list(sublayers(model.layer))  # which checks the depth
    return model.layer.input_rank()


def checked_inputs(
    model: Layer,
    xs: PyTree,
    batch_rank: int | None,
    time_major: bool | None = True,
    masks: Masks = _NO_MASKS,
    has_time: bool = True,
) -> tuple[PyTree, Layout]:
    """The inputs as arrays, and their layout. Without `has_time` they are a single step."""
    feature_rank, name = _input_rank(model), "xs" if has_time else "x"
    xs = as_arrays(xs, name)
    if not jax.tree.leaves(xs):
        raise ValueError(f"{name} must hold at least one array, but is {describe(xs)}")
    axes: dict[str, Any] = {"time_major": time_major is None or time_major, "has_time": has_time}
    layout = find_layout(xs, masks, batch_rank, feature_rank=feature_rank, **axes)
    if time_major is None and layout.batch_shape and _holds_batch_first(Snapshot(model)):
        raise ValueError(
            "the model was converted from one that takes [batch, time, ...], so say how xs is laid "
            "out: time_major=False if its batch axis comes first, and time_major=True if time does"
        )
    return xs, layout


@functools.lru_cache(maxsize=256)
def _holds_batch_first(model: Snapshot) -> bool:
    return any(is_from_batch_first(sub.layer) for sub in sublayers(model.layer))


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
    time_major: bool | None = True,
    batch_rank: int | None = None,
    has_time: bool = True,
) -> tuple[Layout, Call]:
    """Checks what only concrete values can show, so it runs before `jit` hides them."""
    masks = as_masks(lengths, mask, reset)
    xs, layout = checked_inputs(model, xs, batch_rank, time_major, masks, has_time)
    return layout, Call(
        params=as_arrays(params, "params"),
        xs=xs,
        masks=masks,
        state=as_arrays(state, "state"),
        reset_state=as_arrays(reset_state, "reset_state"),
        constants=as_arrays(constants, "constants"),
        key=None if key is None else as_key(key),
    )


def compiled(
    function: Callable[..., PyTree],
    model: Layer,
    layout: Layout,
    call: Call,
    *arrays: PyTree,
    options: Options = _NO_OPTIONS,
    **settings: Any,
) -> PyTree:
    """Jits `function(model, params, state, xs, ctx, *arrays, **settings)`, then runs the checks."""
    static = function, layout, options, tuple(settings.items())
    try:
        result, checks, are_met = _traced(*static, model, call, arrays)
    except ValueError as error:
        floats = [x.shape for x in jax.tree.leaves(call.xs) if is_inexact(x)]
        if getattr(call.masks.mask, "shape", None) in floats:
            error.args = (f"{str(error).removesuffix('.')}. {HOW_TO_MASK_FEATURES}",)
        raise
    for position, name, check in checks.of_inputs:
        inputs = local_values(jax.tree.leaves(call.xs)[position])
        if inputs is not None and (is_real := local_real_steps(layout, call.masks)) is not None:
            try:
                check(inputs[is_real])
            except ValueError as error:
                raise ValueError(f"{name} {error}") from None
    for message, is_met in zip(checks.messages, map(local_values, are_met), strict=True):
        if is_met is not None and not is_met.all():
            raise ValueError(message)
    return result


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Checks:
    """A result with no arrays, so `jit` returns it again without tracing."""

    of_inputs: tuple[Any, ...]
    messages: tuple[str, ...]


@functools.partial(jax.jit, static_argnums=range(4))
def _traced(
    function: Any,
    layout: Layout,
    options: Options,
    settings: Any,
    model: Layer,
    call: Call,
    arrays: Any,
) -> tuple[PyTree, _Checks, list[Array]]:
    state, xs, ctx = begin(model, layout, call)
    ctx, shared = ctx.replace(options=options), ctx._call
    result = function(model, call.params, state, xs, ctx, *arrays, **dict(settings))
    checks = _Checks(tuple(shared.input_checks), tuple(m for m, _ in shared.requirements))
    return result, checks, [is_met for _, is_met in shared.requirements]


def begin(model: Layer, layout: Layout, call: Call) -> tuple[PyTree, PyTree, RunContext]:
    """The state, the time-major inputs and the context with which the model starts."""
    xs, shared = layout.to_time_major(call.xs), Shared(is_valid=layout.valid_rows(call.masks))
    ctx = RunContext(constants=call.constants, _layout=layout, _call=shared)

    def initial_state() -> PyTree:
        return ctx.initial_state(model, call.params, blank_step(xs))

    reset_state = conform(call.reset_state, initial_state(), "reset_state", fill=True)
    state = conform(call.state, reset_state, "state", fill=True)
    mask, reset = layout.mask_and_reset(call.masks)
    is_zero = reset is not None and call.reset_state is None and all(gives_zeros(initial_state))
    key, sequence_key = (None, None) if call.key is None else split(call.key, 2)
    fields = {"key": key, "sequence_key": sequence_key, "mask": mask, "reset": reset}
    time = TimeAxis(mask, reset, is_packed=call.masks.mask is None)
    ctx = ctx.replace(**fields, reset_state=reset_state, _resets_to_zeros=is_zero, _time=time)
    return state, xs, ctx


def run_model(
    model: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: RunContext
) -> tuple[PyTree, PyTree]:
    """Runs the model on the caller's own inputs, as `begin` returns them."""
    state, ys = running.run(model, params, state, as_inputs(xs, ctx), ctx)
    return nan_in_rows(ctx._call.is_valid, state, values(zeroed(fusion.computed(ys))))


def last_output_of(
    model: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: RunContext
) -> PyTree:
    ys = running.run(model, params, state, as_inputs(xs, ctx), ctx.replace(_wants_ends=True))[1]
    return nan_unless(ctx._call.is_valid, read_ending(ys).y)


def step_model(
    model: Layer, params: PyTree, state: PyTree, x: PyTree, ctx: RunContext, mask: Any = None
) -> tuple[PyTree, PyTree]:
    """Runs one step inside a tool's own loop. `mask` is `[*batch]`."""
    ctx = for_one_step(ctx).replace(mask=as_sequence(mask), options=_NO_OPTIONS)
    state, ys = ctx.run(model, params, state, as_sequence(x))
    return state, only_step(ys)


def for_one_step(ctx: Any) -> Any:
    layout = dataclasses.replace(ctx._layout, num_steps=1, time_axis=None)
    return ctx.replace(mask=None, reset=None, _layout=layout, _scope=None)


def as_inputs(xs: PyTree, ctx: RunContext) -> Sequences:
    leaves, structure = jax.tree.flatten(xs)
    sequences = [Sequence(x, ctx._time, origin=i) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, sequences)
