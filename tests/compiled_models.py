"""What the tests of `compile` share."""

import dataclasses
import platform

import jax
import numpy as np
from support import random_params

import jaxrnn as rnn
from jaxrnn._kernel import machine
from jaxrnn._kernel.builder import Machine

HOST = machine.host()
NARROWER = [Machine("x86-64-v3", "", 8, 16, "vpmaddubsw"), Machine("x86-64", "", 4, 16)]
MACHINES = [HOST, *(m for m in NARROWER if platform.machine() == "x86_64" and m.lanes < HOST.lanes)]


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def compiled_with_params(model, xs, scale=1.0, **options):
    params = jax.tree.map(lambda p: np.asarray(p) * np.float32(scale), random_params(model, xs))
    return rnn.compile(model, params, xs, **options), params


def assert_matches(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is np.ndarray
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = max(np.abs(np.asarray(b), dtype=float).max(initial=0), 1)
        np.testing.assert_allclose(a, b, 0, tolerance * scale, equal_nan=False)


def by_step(compiled, xs):
    state, ys = None, []
    for t in range(len(jax.tree.leaves(xs)[0])):
        state, y = compiled.step(state, jax.tree.map(lambda x, t=t: x[t, ...], xs))
        ys.append(y)
    return jax.tree.map(lambda *y: np.stack(y), *ys)


@dataclasses.dataclass(frozen=True)
class Whole(rnn.Layer):
    """A function of the whole sequence and its mask, which declares nothing."""

    function: object

    def apply(self, params, state, xs, ctx):
        mask = jax.numpy.ones(xs.shape[:-1], bool) if ctx.mask is None else ctx.mask
        return state, self.function(xs, mask[..., None])


@dataclasses.dataclass(frozen=True)
class Stepped(rnn.Cell):
    """`h = function(w, h, x)`, with a square matrix."""

    function: object

    def declare_params(self, num_inputs):
        return {"w": rnn.Param((num_inputs, num_inputs), jax.nn.initializers.orthogonal())}

    def initial_state(self, params, x, ctx):
        return jax.numpy.full_like(x, 0.25)

    def step(self, params, h, x, ctx):
        return (self.function(params["w"], h, x),) * 2
