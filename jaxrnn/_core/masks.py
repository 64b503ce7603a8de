"""Operations on time-major masks, and on pytrees whose leaves start with a mask's axes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Array, PyTree, blank_step, distribute_like, is_inexact
from jaxrnn._core.checks import is_key


def select(flags: Array, if_set: PyTree, otherwise: PyTree) -> PyTree:
    def pick(a: Array, b: Array) -> Array:
        # A default state or a random mask is not yet sharded like the batch.
        operands = [jnp.broadcast_to(_against(flags, a), jnp.shape(a)), a, b]
        for operand_type in [jax.typeof(operand) for operand in operands]:
            operands = [distribute_like(operand, operand_type) for operand in operands]
        which, a, b = operands
        return jnp.where(which, a, b)

    return jax.tree.map(pick, if_set, otherwise)


def zero_unless(flags: Array | None, tree: PyTree) -> PyTree:
    """Selects rather than multiplies, so NaN reaches neither the result nor its gradient."""
    if flags is None:
        return tree

    def zero(leaf: Array) -> Array:
        if is_key(leaf):
            return leaf
        return jnp.where(_against(flags, leaf), leaf, jnp.zeros_like(leaf))

    return jax.tree.map(zero, tree)


def nan_unless(flags: Array | None, tree: PyTree) -> PyTree:
    """Multiplies rather than selects, so NaN reaches the gradient too. Integers are unchanged."""
    if flags is None:
        return tree

    def scale(leaf: Array) -> Array:
        if not is_inexact(leaf):
            return leaf
        return leaf * jnp.where(_against(flags, leaf), 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(scale, tree)


def nan_in_rows(is_valid: Array | None, state: PyTree, ys: PyTree) -> tuple[PyTree, PyTree]:
    """`nan_unless` for a state and a time-major sequence. `is_valid` is `[*batch]`."""
    return nan_unless(is_valid, state), nan_unless(as_sequence(is_valid), ys)


def _against(flags: Array, leaf: Array) -> Array:
    return jnp.expand_dims(flags, range(flags.ndim, jnp.ndim(leaf)))


def shard_rows_alike(tree: PyTree, num_axes: int) -> PyTree:
    """Gives all leaves one explicit sharding of their first axes, as `vmap` demands."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree)]
    sharded = next((s for s in shardings if any(s.spec[:num_axes])), None)
    if sharded is None:
        return tree
    rows = sharded.update(spec=jax.P(*sharded.spec[:num_axes]))
    return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, rows), tree)


def resets_going_back(reset: Array, mask: Array | None) -> Array:
    """Where a reversed run is reset: at each real step whose next real step starts a sequence."""
    if mask is None:
        return jnp.concatenate([reset[1:], jnp.zeros_like(reset[:1])])

    def look_back(is_due: Array, flags: tuple[Array, Array]) -> tuple[Array, Array]:
        is_real, starts = flags
        return jnp.where(is_real, starts, is_due), is_real & is_due

    return lax.scan(look_back, blank_step(mask & reset), (mask, reset), reverse=True)[1]


def postpone_resets(reset: Array, mask: Array) -> tuple[Array, Array]:
    """Moves each reset to the next real step. Also returns the rows in which none follows."""

    def look_ahead(is_due: Array, flags: tuple[Array, Array]) -> tuple[Array, Array]:
        is_real, starts = flags
        return (is_due | starts) & ~is_real, (is_due | starts) & is_real

    is_due, moved = lax.scan(look_ahead, blank_step(mask & reset), (mask, reset))
    return moved, is_due


def real_steps_first(xs: PyTree, mask: Array) -> tuple[PyTree, Array]:
    """Moves each row's real steps to its start, in order. Returns the new mask too."""
    order = jnp.argsort(~mask, axis=0, stable=True)
    return jax.tree.map(lambda x: at_steps(x, order), (xs, mask))


def at_steps(xs: Array, steps: Array) -> Array:
    """Gathers `steps [n, *batch]` from each row of `xs`. A step out of range is clamped."""
    if not xs.size:
        return jnp.zeros_like(xs, shape=(steps.shape[0], *xs.shape[1:]))
    if missing := 1 - jax.core.min_dim(xs.shape[0], 1):  # a symbolic count of steps may be zero
        xs = jnp.pad(xs, [(0, missing), *[(0, 0)] * (xs.ndim - 1)])
    steps = _against(steps.clip(0, xs.shape[0] - 1), xs)
    return jnp.take_along_axis(xs, steps, axis=0, mode="promise_in_bounds")


def at_last_real_step(ys: PyTree, mask: Array | None, reverse: bool = False) -> PyTree:
    """Each row of `ys` at its last real step, or with `reverse` its first; zeros if it has none."""
    if mask is None:
        end = slice(1) if reverse else slice(-1, None)
        return jax.tree.map(lambda y: y[end].sum(axis=0, dtype=y.dtype), ys)
    steps = jnp.expand_dims(jnp.arange(mask.shape[0]), range(1, mask.ndim))
    steps = mask.shape[0] - 1 - steps if reverse else steps
    last = jnp.max(jnp.where(mask, steps, -1), axis=0, keepdims=True, initial=-1)
    found = jax.tree.map(lambda y: at_steps(y, mask.shape[0] - 1 - last if reverse else last), ys)
    return only_step(zero_unless(last >= 0, found))


def flip_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.rev(x, (0,)), tree)


def as_sequence(step: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], step)


def only_step(sequence: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], sequence)
