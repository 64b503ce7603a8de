"""`weights="int8"`, with each kind of dot product that this machine can run."""

import dataclasses
import platform

import jax.numpy as jnp
import numpy as np
import pytest
from compiled_models import HOST, MACHINES, Stepped, by_step, compiled_with_params, draw
from guarded import guard_compiled_models
from support import each

import jaxrnn as rnn
from jaxrnn._kernel import machine

KINDS = {f"{m.lanes}_{m.byte_dot}": m for m in MACHINES}
if platform.machine() == "x86_64" and HOST.lanes == 16 and HOST.byte_dot == "vpdpbusd":
    KINDS["16_vpmaddubsw"] = dataclasses.replace(HOST, byte_dot="vpmaddubsw")


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def each_kind(request, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: request.param)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def products(xs, w):
    """`xs @ w` in int8, by the kernel of a plan and by the stream."""
    compiled = rnn.compile(rnn.Dense(w.shape[1], bias=False), {"w": w}, xs, weights="int8")
    return compiled.apply(xs, lengths=len(xs))[1], by_step(compiled, xs)


@pytest.mark.parametrize("shape", [(127, 67), (50, 200)])
def test_a_matmul_is_within_a_percent_or_so(shape, each_kind, monkeypatch):
    guard_compiled_models(monkeypatch, at_end=True)
    xs, w = draw(11, shape[0]), draw(*shape, seed=1)
    whole, stepped = products(xs, w)
    assert 1e-3 < error(whole, xs @ w) < 0.013
    np.testing.assert_allclose(whole, stepped, 1e-6)


def test_the_largest_bytes_do_not_saturate(each_kind):
    w = np.ones((4096, 4), "f4") * np.float32([1, -1, 1, -1])
    xs = np.float32([[1], [-1], [1e30], [1e-30], [0]]) * np.ones(4096, "f4")
    for found in products(xs, w):
        np.testing.assert_allclose(found, xs @ w, 0.01)


def test_features_and_outputs_of_very_different_sizes_all_count():
    sizes, scales = np.float32(10 ** np.linspace(-4, 4, 128)), np.float32([1e-3, 1e3] * 32)
    xs, w = draw(9, 128) * sizes, draw(128, 64, seed=1) / sizes[:, None] * scales
    w[5], w[:, 7] = 0, 0
    for found in products(xs, w):
        assert error(found / scales, xs @ w / scales) < 0.02


def test_a_large_weight_or_column_does_not_disturb_the_other_columns():
    xs, w = draw(9, 256), draw(256, 128, seed=1)
    w[3, 0], w[:, 1] = 1000, w[:, 1] * 1e4
    assert error(products(xs, w)[0][:, 2:], xs @ w[:, 2:]) < 0.015


def test_what_is_not_finite_reaches_only_its_own_step():
    xs, w = draw(4, 128), draw(128, 64, seed=1)
    xs[0, 5], xs[1, 100], xs[2, 0] = np.nan, np.inf, -np.inf
    for found in products(xs, w):
        assert not np.isfinite(found[:3]).any()
        assert error(found[3], xs[3] @ w) < 0.02


def test_small_matrices_stay_in_float32():
    xs = draw(6, 2, 16)
    exact, quantized = (
        compiled_with_params(rnn.LSTM(32), xs, weights=w)[0] for w in (None, "int8")
    )
    np.testing.assert_array_equal(quantized.apply(xs)[1], exact.apply(xs)[1])


@each(
    "model",
    {
        "gru": rnn.GRU(96),
        "lstm": rnn.Bidirectional(rnn.LSTM(70)),
        "own": Stepped(lambda w, h, x: jnp.tanh(jnp.einsum("oi,...i->...o", w, h) + x)),
        "conv": rnn.Conv1D(200, 3, groups=2),
        "memory": rnn.GatedDeltaNet(4, 24),
    },
    quick=["gru"],
)
def test_any_layers_matmuls_are_quantized(model):
    xs = draw(20, 3, 100)
    exact, quantized = (compiled_with_params(model, xs, 0.15, weights=w)[0] for w in (None, "int8"))
    ys = quantized.apply(xs)[1]
    assert 1e-3 < error(ys, exact.apply(xs)[1]) < 0.03
    assert error(quantized.apply(xs[:, 1] * 1)[1], ys[:, 1]) < 0.01
