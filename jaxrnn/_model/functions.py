"""The functions that initialize and run any layer.

Each checks what only concrete values can show, and then calls a jitted function. Outside `jit`, a
call therefore compiles once for each model and shape.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core import host
from jaxrnn._core.arrays import Array, ArrayLike, DType, PyTree, blank_step
from jaxrnn._core.checks import as_arrays, as_float_dtype, as_key
from jaxrnn._core.layout import Layout, as_lengths, check_length_range
from jaxrnn._loop import BackendName, Options
from jaxrnn._model.calls import (
    check_model,
    checked_call,
    checked_inputs,
    compiled,
    last_output_of,
    run_model,
)
from jaxrnn._model.protocol import Layer
from jaxrnn._model.running import RunContext


def init(
    model: Layer,
    key: Array,
    xs: PyTree,
    *,
    constants: PyTree = None,
    dtype: DType = jnp.float32,
    time_major: bool = True,
    batch_rank: int | None = None,
) -> PyTree:
    """Returns new params for `model`, as nested dicts of arrays.

    Outside a JAX transformation it runs the initializers in NumPy, which saves compiling them.
    Inside one, the params are the same up to rounding.

    Args:
        model: any layer.
        key: a PRNG key.
        xs: an example input, as for `apply`. Only its feature shapes and its dtype matter.
        constants: an example of what `apply` will be given.
        dtype: the float dtype of the params. As in `cast`, those that need it stay in float32.
        time_major: as for `apply`.
        batch_rank: as for `apply`.

    Examples:
        >>> params = rnn.init(rnn.LSTM(8), jax.random.key(0), jnp.ones((5, 2, 3)))
        >>> jax.tree.map(jnp.shape, params)
        {'b': (32,), 'w_h': (8, 32), 'w_x': (3, 32)}
    """
    dtype = as_float_dtype(dtype)
    xs, layout = checked_inputs(model, xs, batch_rank, time_major)
    arrays = as_key(key), xs, as_arrays(constants, "constants")
    if host.can_take(arrays):
        traced, leaves = _init.trace(model, layout, dtype, *arrays), jax.tree.leaves(arrays)
        # An initializer may close over a traced value, which is a constant or one more argument.
        if host.can_take(traced.jaxpr.consts) and len(traced.jaxpr.in_avals) == len(leaves):
            params = host.evaluate(traced.jaxpr, *leaves)
            return jax.tree.unflatten(jax.tree.structure(traced.out_info), params)
    return _init(model, layout, dtype, *arrays)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _init(
    model: Layer, layout: Layout, dtype: DType, key: Array, xs: PyTree, constants: PyTree
) -> PyTree:
    ctx = RunContext(constants=constants, param_dtype=dtype, _layout=layout)
    params = jax.tree.map(jnp.asarray, model.init(key, blank_step(layout.to_time_major(xs)), ctx))
    return model.cast_params(params, dtype)


def initial_state(
    model: Layer,
    params: PyTree,
    x: PyTree,
    *,
    constants: PyTree = None,
    batch_rank: int | None = None,
) -> PyTree:
    """Returns the state before the first step. Its leaves are `[*batch, ...]`.

    Args:
        model: any layer.
        params: its params.
        x: an example of one step's input, `[*batch, features]`. Its values do not matter.
        constants: as for `apply`.
        batch_rank: as for `apply`.

    Examples:
        >>> model, xs = rnn.GRU(8), jnp.ones((5, 2, 3))
        >>> rnn.initial_state(model, rnn.init(model, jax.random.key(0), xs), xs[0]).shape
        (2, 8)
    """
    x, layout = checked_inputs(model, x, batch_rank, has_time=False)
    return _initial_state(
        model, layout, as_arrays(params, "params"), x, as_arrays(constants, "constants")
    )


@functools.partial(jax.jit, static_argnums=1)
def _initial_state(
    model: Layer, layout: Layout, params: PyTree, x: PyTree, constants: PyTree
) -> PyTree:
    # With a time axis, so that a model that cannot stream still has a state to give to `apply`.
    ctx = RunContext(constants=constants, _layout=Layout(1, layout.batch_shape, 0))
    return ctx.initial_state(model, params, blank_step(layout.to_time_major(x)))


def apply(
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
    time_major: bool | None = None,
    checkpoint_every: int | None = None,
    unroll: int | None = None,
    batch_rank: int | None = None,
    backend: BackendName = None,
    truncate_every: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Runs `model` over whole sequences, and returns `(state, ys)`.

    Args:
        model: any layer.
        params: its params.
        xs: `[T, *batch, features]`, with any number of batch axes; or a pytree of such arrays.
        state: the state before the first step. By default it is `reset_state`, and so is the state
            of any inner layer whose entry is None.
        lengths: integers `[*batch]`, shorthand for `sequence_mask(lengths, T)`.
        mask: booleans `[T, *batch]`, True at real steps. A masked step is as if it were not there:
            the state stays and the output is zero.
        reset: booleans `[T, *batch]`, True where a step starts a new sequence.
        reset_state: what a new sequence starts from. By default it is `initial_state`.
        constants: arrays with no time axis, which layers find in `ctx.constants`.
        key: a PRNG key, which turns dropout and zoneout on.
        time_major: if False, `xs`, `ys`, `mask` and `reset` are `[*batch, T, ...]`. None means
            True, but raises for a model that was converted from one whose batch axis comes first.
        checkpoint_every: as for `time_loop`. The gradient takes less memory and more time.
        unroll: as for `time_loop`.
        batch_rank: the number of batch axes, for an input that does not have one feature axis.
        backend: as for `time_loop`: "kernel", "xla", or None for the faster.
        truncate_every: as for `time_loop`: truncated backpropagation through time, in each layer.

    Returns:
        The state after each row's last real step, and `ys`, of shape `[T, *batch, features]`.

    Examples:
        >>> model, xs = rnn.Bidirectional(rnn.GRU(8)), jnp.ones((5, 2, 3))
        >>> state, ys = rnn.apply(model, rnn.init(model, jax.random.key(0), xs), xs, lengths=[5, 2])
        >>> ys.shape, bool(ys[2:, 1].any())
        ((5, 2, 16), False)
    """
    layout, call = checked_call(
        model,
        params,
        xs,
        state=state,
        lengths=lengths,
        mask=mask,
        reset=reset,
        reset_state=reset_state,
        constants=constants,
        key=key,
        time_major=time_major,
        batch_rank=batch_rank,
    )
    options = Options(checkpoint_every, unroll, backend, truncate_every)
    return compiled(_run, model, layout, call, options=options)


def step(
    model: Layer,
    params: PyTree,
    state: PyTree,
    x: PyTree,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: PyTree = None,
    constants: PyTree = None,
    key: Array | None = None,
    batch_rank: int | None = None,
    backend: BackendName = None,
) -> tuple[PyTree, PyTree]:
    """Runs `model` for one step, and returns `(state, y)`.

    It is `apply` without the time axis: `x` and `y` are `[*batch, features]`, and `mask` and
    `reset` are `[*batch]`. It raises for a model that reads the future. Each call with a key draws
    new dropout masks, even those that `apply` holds fixed over a sequence.

    Examples:
        >>> model, xs = rnn.LSTM(8), jnp.ones((5, 2, 3))
        >>> params = rnn.init(model, jax.random.key(0), xs)
        >>> state = rnn.initial_state(model, params, xs[0])
        >>> for x in xs:
        ...     state, y = rnn.step(model, params, state, x)
        >>> bool(jnp.allclose(y, rnn.apply(model, params, xs)[1][-1], atol=1e-6))
        True
    """
    layout, call = checked_call(
        model,
        params,
        x,
        state=state,
        mask=mask,
        reset=reset,
        reset_state=reset_state,
        constants=constants,
        key=key,
        batch_rank=batch_rank,
        has_time=False,
    )
    return compiled(_run, model, layout, call, options=Options(backend=backend))


def last_output(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    constants: PyTree = None,
    key: Array | None = None,
    time_major: bool | None = None,
    checkpoint_every: int | None = None,
    unroll: int | None = None,
    batch_rank: int | None = None,
    backend: BackendName = None,
    truncate_every: int | None = None,
) -> PyTree:
    """Runs `model`, and returns each row's output once it has read its whole sequence.

    That is the output at the last real step of a layer that runs forwards, and at the first of one
    that runs backwards. A `Bidirectional` merges the two. Later layers that treat each step alone,
    such as a classifier's head, then run on that one result. The arguments are those of `apply`.

    Returns:
        `[*batch, features]`, with zeros for a row that has no real step.

    Examples:
        >>> model = rnn.Stack([rnn.Bidirectional(rnn.GRU(8)), rnn.Dense(10)])
        >>> xs = jnp.ones((5, 2, 3))
        >>> rnn.last_output(model, rnn.init(model, jax.random.key(0), xs), xs, lengths=[5, 2]).shape
        (2, 10)
    """
    layout, call = checked_call(
        model,
        params,
        xs,
        state=state,
        lengths=lengths,
        mask=mask,
        constants=constants,
        key=key,
        time_major=time_major,
        batch_rank=batch_rank,
    )
    options = Options(checkpoint_every, unroll, backend, truncate_every)
    return compiled(last_output_of, model, layout, call, options=options)


def output_lengths(model: Layer, lengths: ArrayLike) -> Array:
    """How many real steps each row of the output has, if those of the input have `lengths`.

    They differ only if a layer changes the time axis. The output's real steps then come first.

    Examples:
        >>> rnn.output_lengths(rnn.GRU(8), [5, 2]).tolist()
        [5, 2]
    """
    check_model(model)
    check_length_range(lengths := as_lengths(lengths), np.iinfo(np.int32).max)
    return jnp.asarray(model.output_lengths(lengths.astype(np.int32)))


def _run(model: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: RunContext) -> PyTree:
    state, ys = run_model(model, params, state, xs, ctx)
    return state, ctx._layout.from_time_major(ys)
