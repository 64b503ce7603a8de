"""Random models, masks, resets and transforms, against NumPy and the plain loop.

Set JAXRNN_PROPERTY_CASES to run more of them. A case depends only on its number.
"""

import os

import jax
import numpy as np
import pytest
from reference import numpy_apply, plain_apply
from support import TRANSFORMS, assert_close, random_params, random_state

import jaxrnn as rnn


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def coin(rng):
    return pick(rng, False, True)


def random_cell(rng, width):
    squash = pick(rng, "tanh", "soft_sign")
    size = width + 1 if (projected := coin(rng)) else width
    cell = pick(
        rng,
        rnn.LSTM(
            size,
            bias=coin(rng),
            peepholes=coin(rng),
            projection_size=width if projected else None,
            cell_clip=pick(rng, None, 0.7),
            layer_norm=size > 2 and coin(rng),
            output_activation=squash,
        ),
        rnn.GRU(width, reset_after=coin(rng), bias=coin(rng), activation=squash),
        rnn.Elman(width, bias=coin(rng), activation=squash),
        pick(rng, rnn.MinGRU, rnn.MinLSTM)(
            width, bias=coin(rng), method=pick(rng, None, "parallel")
        ),
        rnn.SLSTM(width, pick(rng, 1, width), bias=coin(rng)),
    )
    return pick(rng, cell, cell, rnn.Zoneout(cell, 0.2))


def random_model(rng, num_inputs, width, depth):
    """A model from `num_inputs` features to `width`."""

    def inner(num_inputs=num_inputs, width=width):
        return random_model(rng, num_inputs, width, depth - 1)

    match (
        pick(rng, "cell", "stack", "reverse", "both", "residual", "head", "graph", "lru")
        if depth
        else "cell"
    ):
        case "stack":
            middle = pick(rng, 1, 2, 3)
            return rnn.Stack([inner(width=middle), inner(num_inputs=middle)])
        case "reverse":
            return rnn.Reverse(inner())
        case "both" if width % 2 == 0:
            return rnn.Bidirectional(inner(width=width // 2))
        case "both":
            return rnn.Bidirectional(inner(), inner(), merge=pick(rng, "sum", "mul", "mean"))
        case "residual":
            return rnn.Stack([rnn.Dense(width), rnn.Residual(inner(num_inputs=width))])
        case "graph":
            join = pick(rng, rnn.graph.Add(), rnn.graph.Multiply())
            nodes = {"a": (inner(), "input"), "b": (inner(num_inputs=width), "a"), "c": ("b", "b")}
            return rnn.Graph(nodes | {"out": (join, "a", "c")}, output="out")
        case "lru":
            return rnn.Stack([rnn.LRU(2, method=pick(rng, None, "parallel")), inner()])
        case "head":
            return rnn.Stack([inner(width=3), rnn.LayerNorm(), rnn.Dropout(0.5), rnn.Dense(width)])
    return random_cell(rng, width)


@pytest.mark.parametrize("number", range(int(os.environ.get("JAXRNN_PROPERTY_CASES", 30))))
def test_random_case(x64, number):
    rng = np.random.default_rng(number)
    num_steps, batch, num_inputs = pick(rng, 1, 2, 5, 9), pick(rng, 1, 2, 5), pick(rng, 1, 3)
    model = random_model(rng, num_inputs, pick(rng, 2, 3, 4), depth=2)
    xs = rng.normal(size=(num_steps, batch, num_inputs))
    params = random_params(model, xs, seed=number)
    state, restart = (random_state(model, params, xs, seed) for seed in (1, 2))

    mask = rng.random((num_steps, batch)) < pick(rng, 0.6, 1)
    reset = rng.random((num_steps, batch)) < pick(rng, 0, 0.3)
    lengths = rng.integers(pick(rng, 0, num_steps), num_steps + 1, batch)
    mask[0, 0], lengths[0] = True, max(lengths[0], 1)
    is_real = mask & (np.arange(num_steps)[:, None] < lengths)
    time_major = coin(rng)
    options = {"checkpoint_every": pick(rng, None, None, 2, 4), "unroll": pick(rng, None, None, 2)}

    def laid_out(array):
        return array if time_major else array.swapaxes(0, 1)

    marks = {} if is_real.all() else {"mask": laid_out(mask), "lengths": lengths}
    marks |= {"reset": laid_out(reset)} if reset.any() else {}

    def ours(params, inputs):
        xs, state, restart = inputs
        xs = jax.numpy.where(is_real[..., None], xs, np.nan)
        given = {"state": state, "reset_state": restart, "time_major": time_major}
        state, ys = rnn.apply(model, params, laid_out(xs), **given, **marks, **options)
        return state, laid_out(ys)

    def plain(params, inputs):
        return plain_apply(model, params, *inputs, is_real, reset)

    arguments = params, (xs, state, restart)
    assert_close(ours(*arguments), numpy_apply(model, params, xs, state, restart, is_real, reset))
    transform = pick(rng, *TRANSFORMS.values())
    found, expected = (jax.jit(transform(f))(*arguments) for f in (ours, plain))
    assert_close(found, expected, 1e-8)
