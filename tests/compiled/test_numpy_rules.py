"""The operations that NumPy runs between kernels give what XLA's give."""

import jax
import jax.numpy as jnp
import pytest
from compiled_models import Whole, assert_matches, draw
from jax import lax

import jaxrnn as rnn

XS = draw(6, 2, 4)


def indices(xs):
    return (xs[..., 0] * 4).astype("i4")


def windows(mode):
    numbers = lax.GatherDimensionNumbers((2, 3), (), (0, 2), (1,), (1,))

    def function(xs):
        starts = jnp.stack([indices(xs), indices(-xs)], -1)
        padded = jnp.pad(xs, [(1, 0), (0, 0), (0, 0)])
        return lax.gather(padded, starts, numbers, (2, 1, 3), mode=mode, fill_value=7)

    return function


def over_time(reduce):
    return lambda xs: jnp.broadcast_to(reduce(xs, axis=0), xs.shape)


FUNCTIONS = {
    "gather_clip": windows("clip"),
    "gather_fill": windows("fill"),
    "take": lambda xs: jnp.take(xs, indices(xs)[:, 0], axis=0, mode="fill", fill_value=7),
    "pad": lambda xs: lax.pad(xs, 2.0, [(-1, 2, 1), (0, 0, 0), (1, -2, 2)])[: xs.shape[0]],
    "roll": lambda xs: jnp.roll(xs, 2, axis=0),
    "sort": lambda xs: jnp.argsort(xs.round(), axis=0, descending=True),
    "cummax": lambda xs: lax.cummax(xs, 0, reverse=True) + lax.cumprod(xs, 0),
    "reductions": lambda xs: [
        over_time(f)(x)
        for f in (jnp.max, jnp.min, jnp.sum, jnp.prod, jnp.any, jnp.all, jnp.argmax)
        for x in (xs, (xs * 3).astype("i4"), xs > 0)
    ],
    "integers": lambda xs: [f(indices(xs), indices(xs[..., 1:])) for f in (lax.div, lax.rem)],
    "update": lambda xs: lax.dynamic_update_slice_in_dim(xs, xs[:1] * 2, indices(xs)[0, 0], 0),
    "slice": lambda xs: xs + lax.dynamic_slice_in_dim(xs, indices(xs)[0, 0] + 9, 1),
    "set": lambda xs: jnp.roll(xs, 1, 0).at[0].set(0).at[:, -1, 1:].set(2),
    "constant_set": lambda xs: xs * jnp.ones_like(xs).at[-1].multiply(3),
    "scatter": lambda xs: (
        xs.at[indices(xs)[:, 0]].add(xs).at[indices(xs)[:, 0]].max(xs, mode="clip")
    ),
    "length": lambda xs: xs / jnp.asarray(xs.shape[0] ** 2 // 3, "f4"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rule(name):
    function = FUNCTIONS[name]
    model = Whole(lambda xs, _: function(xs))
    assert_matches(rnn.compile(model, {}, XS).apply(XS)[1], jax.jit(function)(XS))
