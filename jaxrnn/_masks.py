"""Operations on time-major masks, and on pytrees whose leaves start with a mask's axes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._checks import is_key
from jaxrnn._types import Array, PyTree


def choose(flags: Array, if_set: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(_against(flags, a), a, b), if_set, otherwise)


def zero_unless(flags: Array | None, tree: PyTree) -> PyTree:
    """Selects rather than multiplies, so NaN reaches neither the result nor its gradient."""
    if flags is None:
        return tree

    def zero(leaf: Array) -> Array:
        if is_key(leaf):
            return leaf
        return jnp.where(_against(flags, leaf), leaf, jnp.zeros_like(leaf))

    return jax.tree.map(zero, tree)


def _against(flags: Array, leaf: Array) -> Array:
    return jnp.expand_dims(flags, range(flags.ndim, jnp.ndim(leaf)))


def _step_numbers(flags: Array) -> Array:
    return jnp.expand_dims(jnp.arange(flags.shape[0], dtype=jnp.int32), range(1, flags.ndim))


def resets_going_back(reset: Array, mask: Array | None) -> Array:
    """Marks each real step whose next real step starts a sequence: there a reversed run restarts."""
    if mask is not None:
        # Give each masked step the flag of the next real one, coded beside its step number.
        coded = 2 * _step_numbers(mask) + reset.astype(jnp.int32)
        ahead = lax.cummin(jnp.where(mask, coded, 2 * mask.shape[0]), axis=0, reverse=True)
        reset = ahead % 2 == 1
    restarts = jnp.concatenate([reset[1:], jnp.zeros_like(reset[:1])])
    return restarts if mask is None else restarts & mask


def at_last_real_step(ys: PyTree, mask: Array | None) -> PyTree:
    """Each row of `ys` at its last real step, or zeros if it has none."""
    if mask is None:
        return jax.tree.map(lambda y: y[-1:].sum(axis=0, dtype=y.dtype), ys)
    steps = _step_numbers(mask)
    is_last = steps == jnp.max(jnp.where(mask, steps, -1), axis=0, keepdims=True, initial=-1)
    return jax.tree.map(lambda y: y.sum(axis=0, dtype=y.dtype), zero_unless(is_last, ys))


def flip_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[::-1], tree)
