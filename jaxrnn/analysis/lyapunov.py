"""Lyapunov exponents: how fast nearby states diverge or converge."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Array, ArrayLike, PyTree, is_inexact
from jaxrnn._core.checks import check_count
from jaxrnn._core.masks import nan_unless, select, zero_unless
from jaxrnn._core.rows import flatten_rows, unflatten_rows
from jaxrnn._model import Layer
from jaxrnn._model.calls import checked_call, compiled, run_model, step_model
from jaxrnn._model.running import RunContext
from jaxrnn.analysis._forward_mode import in_forward_mode
from jaxrnn.scan import time_loop


def lyapunov_spectrum(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    num_exponents: int | None = None,
    warmup: int = 0,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    constants: PyTree = None,
    time_major: bool | None = None,
    batch_rank: int | None = None,
) -> Array:
    """The leading Lyapunov exponents along each row's trajectory, in nats per step.

    With `J[t]` the Jacobian of the whole model's new state for its old one, and any orthonormal Q:

        Q, R[t]   = qr(J[t] @ Q),    for each real step t
        exponents = mean(log(abs(diagonal(R[t]))))

    A positive exponent means chaos and exploding gradients, and a negative one a memory that fades
    in about `-1 / exponent` steps. The model must run by `step`, so it cannot read the future. For
    a system with no input, give zeros. The error falls as `1 / T` at best. The arguments not
    listed here are `apply`'s.

    Args:
        num_exponents: how many. By default there is one for each real number in a row's state.
        warmup: how many of each row's first real steps to leave out of the mean, while the state
            and Q settle.

    Returns:
        `[*batch, num_exponents]`, largest first. A row with no step left to count gives NaN.

    Examples:
        >>> model = rnn.Elman(2, bias=False, activation="none")
        >>> params = {"w_x": [[0.0, 0.0]], "w_h": [[0.5, 0.0], [1.0, 2.0]]}
        >>> exponents = rnn.analysis.lyapunov_spectrum(model, params, jnp.zeros((60, 1)), warmup=20)
        >>> jnp.exp(exponents).round(3).tolist()
        [2.0, 0.5]
    """
    check_count(num_exponents, "num_exponents", optional=True)
    check_count(warmup, "warmup", minimum=0)
    layout, call = checked_call(
        model,
        params,
        xs,
        state=state,
        lengths=lengths,
        mask=mask,
        constants=constants,
        time_major=time_major,
        batch_rank=batch_rank,
    )
    if not jax.export.is_symbolic_dim(layout.num_steps) and warmup >= layout.num_steps:
        raise ValueError(f"warmup is {warmup}, which leaves none of the {layout.num_steps} steps")
    with in_forward_mode("lyapunov_spectrum"):
        return compiled(_spectrum, model, layout, call, warmup, count=num_exponents)


def _spectrum(
    model: Layer,
    params: PyTree,
    state: PyTree,
    xs: PyTree,
    ctx: RunContext,
    warmup: int,
    count: int | None,
) -> Array:
    layout = ctx._layout
    if not any(map(is_inexact, jax.tree.leaves(state))):
        raise ValueError(f"{ctx.name_of(model)} has no state, and so no exponents")
    batch_rank, mask = len(layout.batch_shape), layout.real_steps(ctx.mask)
    *_, size = (flat := flatten_rows(state, batch_rank)).shape
    if (count := count or size) > size:
        raise ValueError(f"num_exponents is {count}, but a row's state has only {size} numbers")

    # A random basis, since one along the axes could miss the fastest direction.
    drawn = np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0]
    generic = jnp.broadcast_to(drawn.astype(flat.dtype), (*flat.shape, count))

    def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, Array]:
        (state, basis), (x, is_real) = carry, inputs

        def advance(flat: Array) -> tuple[Array, PyTree]:
            old = unflatten_rows(flat, state)
            new = step_model(model, params, old, x, ctx)[0]
            return flatten_rows(new, batch_rank), new

        _, jvp, state = jax.linearize(advance, flatten_rows(state, batch_rank), has_aux=True)
        # Add a rounding error in every direction. Otherwise a direction that a saturated gate has
        # zeroed in a diagonal system would never come back.
        moved = jax.vmap(jvp, -1, -1)(basis + jnp.finfo(basis.dtype).eps * generic)
        basis, stretch = jnp.linalg.qr(select(is_real, moved, generic))
        return (state, basis), jnp.log(abs(jnp.diagonal(stretch, axis1=-2, axis2=-1)))

    # This run only lets the layers check the caller's inputs. XLA drops it.
    run_model(model, params, state, xs, ctx)
    _, growth = time_loop(step, (state, generic), (xs, mask), mask=ctx.mask)
    is_counted = mask & (jnp.cumsum(mask.astype(jnp.int32), axis=0) > warmup)
    num_counted = is_counted.astype(growth.dtype).sum(axis=0)[..., None]
    exponents = zero_unless(is_counted, growth).sum(axis=0) / num_counted
    return nan_unless(ctx._call.is_valid, -jnp.sort(-exponents, axis=-1))
