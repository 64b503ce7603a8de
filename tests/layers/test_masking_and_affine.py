"""`Masking`, `SkipMasked` and `Affine`. The Keras converter's tests compare them with Keras."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import require
from support import assert_close, normal, random_params

import jaxrnn as rnn

KEEP = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]], bool)
XS = np.where(KEEP[..., None], normal(4, 3, 2), -np.inf)


def skipping(cell):
    return rnn.Stack({"mask": rnn.Masking(-np.inf), "cell": rnn.SkipMasked(cell)})


@pytest.mark.parametrize("cell", [rnn.LSTM(3, projection_size=2), rnn.GRU(3), rnn.Pool("mean")])
def test_a_skipped_step_keeps_the_state_and_repeats_the_output(cell):
    params = random_params(model := skipping(cell), XS)
    state, ys = rnn.apply(model, params, XS)
    expected_state, expected = jax.tree.map(
        np.array, rnn.apply(cell, params["cell"], XS, mask=KEEP)
    )
    for t in range(1, len(XS)):
        expected[t, ~KEEP[t]] = expected[t - 1, ~KEEP[t]]
    assert_close((state["cell"], ys), (expected_state, expected))


@pytest.mark.slow
def test_they_compile():
    require("llvmlite")
    model = rnn.Stack([skipping(rnn.LSTM(3)), rnn.Affine()])
    params = random_params(model, XS)
    compiled, ys = rnn.compile(model, params, XS), rnn.apply(model, params, XS)[1]
    state, first = compiled.step(None, XS[0])
    found = compiled.apply(XS)[1], compiled.last_output(XS), first, compiled.step(state, XS[1])[1]
    assert_close(found, (ys, ys[-1], ys[0], ys[1]), 2e-5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rnn.Masking("0"), "value must be a number"),
        (lambda: rnn.apply(rnn.Masking(), {}, (XS, XS)), "takes one array"),
        (lambda: rnn.SkipMasked(rnn.MinGRU(2)), "must be an LSTM, GRU, Elman or Pool"),
        (lambda: rnn.apply(rnn.SkipMasked(rnn.Pool()), {}, XS), "takes a pair"),
        (lambda: rnn.apply(rnn.SkipMasked(rnn.Pool()), {}, (XS, XS[..., :1])), "and booleans"),
    ],
)
def test_bad_arguments_raise(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_an_affine_rounds_only_its_output(dtype):
    xs = (1013 + 6 * normal(50, 1)).astype(dtype)
    params = {"scale": np.float32([1 / 6]), "offset": np.float32([-1013 / 6])}
    ys = rnn.apply(rnn.Affine(), rnn.cast(rnn.Affine(), params, dtype), xs)[1]
    assert ys.dtype == dtype
    assert_close(ys, (np.asarray(xs, float) - 1013) / 6, float(jnp.finfo(dtype).eps))
