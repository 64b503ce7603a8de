"""Steps as users write them, each of which meets the tuned loop's analysis in its own way."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from reference import plain_loop
from support import normal, randomized

import jaxrnn as rnn

H = 4  # the width of the state, of the input and of every weight


def gated(p, h, x):
    gate = jax.nn.sigmoid(x @ p["a"] + h @ p["b"] + p["v"][None])
    h = gate * h + (1 - gate) * jnp.tanh(x @ p["c"] + (gate * h) @ p["d"].T) * p["u"][None]
    return h, h


def tied_weights(p, h, x):
    h = jnp.tanh((h @ p["a"]) @ p["a"] + x @ p["a"] + jnp.diag(p["a"])[None] * h)
    return h, (h @ p["a"].T, x)


def product_used_twice(p, h, x):
    z, q = h @ p["a"], x @ p["b"]
    return jnp.tanh(z + q + z), (z, q + q)


def input_network(p, h, x):
    hidden = x @ p["a"]
    h = jnp.tanh(jnp.tanh(hidden) @ p["b"] + h @ p["c"]) * hidden + x
    return h, h


def weights_on_the_left(p, h, x):
    h = jax.vmap(lambda h, x: jnp.tanh(p["a"] @ h + p["b"] @ x + p["v"]))(h, x)
    return h, h


def block_diagonal(p, h, x):
    mixed = jnp.einsum("bki,kij->bkj", h.reshape(-1, 2, 2), p["a"][:2].reshape(2, 2, 2))
    h = jnp.tanh(mixed.reshape(h.shape) + x)
    return h, h


def convolution(p, h, x):
    def convolve(signal, taps):
        return lax.conv(signal[:, None], taps[None, None, :3], (1,), "SAME")[:, 0]

    h = jnp.tanh(convolve(h, p["u"]) + convolve(x, p["v"]))
    return h, h


def attention(p, h, x):
    memory = jnp.tanh(p["a"] @ p["b"])
    h = jnp.tanh(jax.nn.softmax(h @ memory.T) @ memory + x)
    return h, h


def greedy_feedback(p, h, x):
    token = jnp.argmax(h @ p["a"], axis=-1)
    return jnp.tanh(p["b"][token] + h @ p["c"] + x), (token, h)


def no_products(p, h, x):
    return jnp.sin(h * p["u"][None] + x), p["v"][None] * jnp.ones_like(h)


def ignores_the_state(p, h, x):
    return x @ p["a"], jnp.ones_like(h)


def stopped_gradient(p, h, x):
    h = jnp.tanh(lax.stop_gradient(h) @ p["a"] + x @ lax.stop_gradient(p["b"]) + h)
    return h, h


@jax.custom_vjp
def _spike(v):
    return (v > 0).astype(v.dtype)


_spike.defvjp(lambda v: ((v > 0).astype(v.dtype), v), lambda v, d: (d / (1 + v**2),))


def surrogate_gradient(p, h, x):
    return 0.9 * h + _spike(h) @ p["a"] + x @ p["b"], _spike(h)


@jax.custom_vjp
def _clip_gradient(v):
    return v


_clip_gradient.defvjp(lambda v: (v, None), lambda _, d: (jnp.clip(d, -0.1, 0.1),))


def clipped_gradients(p, h, x):
    x = _clip_gradient(x)
    h = jnp.tanh(h @ _clip_gradient(p["a"]) + x @ p["b"]) + x
    return h, h


def callback(p, h, x):
    is_high = jax.pure_callback(np.logical_not, jax.ShapeDtypeStruct(h.shape, bool), h < 0)
    h = jnp.tanh(is_high.astype(h.dtype) @ p["a"] + h + x)
    return h, h


def fast_generator(p, h, x):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), (100 * abs(p["v"][0])).astype(int))
    key = jax.random.fold_in(key, (x.sum() > 1e9).astype(int))  # always 0, but not known to be
    is_kept = jax.random.bernoulli(key, 0.5, h.shape)
    h = jnp.tanh(jnp.where(is_kept, h, 0) @ p["a"] + jnp.where(is_kept, x, 0) @ p["b"])
    return h, h


def scalar_weight(p, h, x):
    h = jnp.tanh(jnp.dot(h, p["v"][0]) + x)
    return h, h


def control_flow(p, h, x):
    h = lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ p["a"]), h)
    h = lax.cond(p["v"][0] > 0, lambda: h @ p["b"], lambda: h @ p["c"]) + x @ p["d"]
    return h, h


def jitted_and_checkpointed(p, h, x):
    layer = jax.jit(lambda w, h: jnp.tanh(h @ w))
    return jax.checkpoint(gated)(p, layer(p["a"], layer(p["b"], h)), x)


def complex_rotation(p, h, x):
    turned = lax.complex(h, x) @ lax.complex(p["a"], p["b"])
    return jnp.tanh(turned.real), turned.imag


STEPS = {
    step.__name__: step
    for step in (
        *(gated, tied_weights, product_used_twice, input_network, weights_on_the_left),
        *(block_diagonal, convolution, attention, greedy_feedback, no_products, ignores_the_state),
        *(stopped_gradient, surrogate_gradient, control_flow, jitted_and_checkpointed),
        *(complex_rotation, clipped_gradients, callback, fast_generator, scalar_weight),
    )
}


def comparable(step, *, marked=True, reverse=False, batch=3, num_steps=7, **options):
    """`time_loop` and the plain loop as functions of `(params, inputs)`, and those arguments."""
    params = randomized(dict.fromkeys("abcd", normal(H, H)) | dict.fromkeys("uv", normal(H)))
    inputs = randomized((normal(batch, H), normal(batch, H), normal(num_steps, batch, H)), seed=1)
    mask, reset = np.ones((num_steps, batch), bool), np.zeros((num_steps, batch), bool)
    if marked:
        mask, reset = normal(num_steps, batch) > -0.7, normal(num_steps, batch, seed=1) > 0.7
        mask[:2] = mask[-1:] = False  # whole steps of padding, at both ends

    def ours(params, inputs):
        state, restart, xs = inputs
        marks = {"mask": mask, "reset": reset, "reset_state": restart} if marked else {}
        bound = functools.partial(step, params)
        return rnn.time_loop(bound, state, xs, reverse=reverse, **marks, **options)

    def plain(params, inputs):
        state, restart, xs = inputs
        return plain_loop(functools.partial(step, params), state, xs, mask, reset, restart, reverse)

    return ours, plain, (params, inputs)
