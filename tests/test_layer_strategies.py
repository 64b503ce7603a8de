"""Rows run in pairs, and equal layers run as one loop, against the plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import plain_apply
from sharded import WAYS, check, total
from support import (
    KEY,
    TRANSFORMS,
    assert_close,
    each,
    normal,
    random_params,
    random_state,
    with_gradient,
)

import jaxrnn as rnn
from jaxrnn._loop import strategy
from jaxrnn.layers import _repeats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

DEEP = rnn.Stack([rnn.GRU(2)] * (_repeats.MIN_REPEATS + 1))  # the first has another input width


@pytest.fixture
def patch(monkeypatch):
    """Like `monkeypatch.setattr`, for choices that `apply`'s cache would otherwise remember."""

    def patch(*arguments):
        monkeypatch.setattr(*arguments)
        jax.clear_caches()

    yield patch
    jax.clear_caches()


@pytest.fixture
def paired(patch):
    patch(strategy, "pairs_rows", lambda *_: True)
    patch(strategy, "tile_size", lambda *_: 4)


def comparable(model, mask, reset=None):
    xs = normal(*mask.shape, 3)
    params = random_params(model, xs)
    resets = np.zeros_like(mask) if reset is None else reset

    def ours(params, inputs):
        xs, state, restart = inputs
        xs = jnp.where(mask[..., None], xs, np.nan)
        return rnn.apply(
            model, params, xs, state=state, mask=mask, reset=reset, reset_state=restart
        )

    def plain(params, inputs):
        return plain_apply(model, params, *inputs, mask, resets)

    states = (random_state(model, params, xs, seed) for seed in (1, 2))
    return ours, plain, (params, (xs, *states))


def holes(num_rows):
    mask = normal(7, num_rows) > -0.3
    mask[:, 0], mask[:, 1] = False, True
    return mask


MASKS = {
    "odd_batch": holes(5),
    "even_batch": holes(6),
    "no_padding": np.ones((7, 4), bool),
    "only_padding": np.zeros((7, 4), bool),
}


@pytest.mark.usefixtures("paired")
@each("mask", MASKS)
@pytest.mark.parametrize(
    "model",
    [rnn.Bidirectional(rnn.LSTM(3, projection_size=2)), rnn.Reverse(rnn.GRU(2)), rnn.Elman(2)],
)
def test_pairs(model, mask):
    ours, plain, arguments = comparable(model, mask)
    assert "sort" in str(jax.make_jaxpr(ours)(*arguments))
    assert_close(with_gradient(ours, *arguments), with_gradient(plain, *arguments))


@pytest.mark.usefixtures("paired")
@each("transform", TRANSFORMS)
def test_pairs_under_every_transform(transform):
    ours, plain, arguments = comparable(rnn.Elman(2), holes(5))
    assert_close(jax.jit(transform(ours))(*arguments), jax.jit(transform(plain))(*arguments))


@pytest.mark.usefixtures("paired")
def test_rows_that_can_be_told_apart_are_not_paired():
    model, xs = rnn.GRU(2, recurrent_dropout=0.5), normal(7, 5, 3)
    params = random_params(model, xs)

    def is_paired(**options):
        run = jax.jit(lambda: rnn.apply(model, params, xs, mask=holes(5), **options))
        return "sort" in run.lower().as_text()

    assert is_paired()
    assert not (is_paired(key=KEY) or is_paired(reset=holes(5)) or is_paired(checkpoint_every=2))


def test_only_large_batches_on_a_lone_cpu_are_paired(patch):
    def is_paired(batch, hidden, platform="cpu"):
        model, xs = rnn.LSTM(hidden), jax.ShapeDtypeStruct((100, batch, 3), jnp.float32)
        run = jax.jit(lambda p, xs: rnn.apply(model, p, xs, lengths=np.arange(batch)))
        exported = jax.export.export(run, platforms=[platform])
        return "sort" in exported(jax.eval_shape(rnn.init, model, KEY, xs), xs).mlir_module()

    assert not is_paired(32, 128)  # the tests have four devices
    patch(strategy, "has_one_cpu_device", lambda: True)
    assert is_paired(32, 128)
    assert not (is_paired(32, 128, "cuda") or is_paired(8, 128) or is_paired(32, 16))


@each("transform", TRANSFORMS)
def test_repeats_under_every_transform(patch, transform):
    patch(_repeats, "MIN_REPEATS", 2)
    ours, plain, arguments = comparable(rnn.Stack([rnn.Elman(3)] * 2), holes(3), normal(7, 3) > 0.5)
    assert_close(jax.jit(transform(ours))(*arguments), jax.jit(transform(plain))(*arguments))


def test_repeats_on_several_devices():
    def loss(params, xs, lengths, reset):
        return total(rnn.apply(DEEP, params, xs, lengths=lengths, reset=reset))

    xs = normal(5, 8, 3)
    check(WAYS, loss, random_params(DEEP, xs), xs)


def test_repeats_draw_the_masks_that_separate_layers_would(patch):
    block = rnn.Residual(rnn.Stack([rnn.GRU(3, recurrent_dropout=0.3), rnn.Dropout(0.3)]))
    model, xs = rnn.Stack([block] * _repeats.MIN_REPEATS), normal(4, 2, 3)
    params = random_params(model, xs)
    looped = rnn.apply(model, params, xs, key=KEY)
    patch(_repeats, "MIN_REPEATS", 100)
    assert_close(looped, rnn.apply(model, params, xs, key=KEY))


def test_a_deep_stack_compiles_few_loops():
    xs = normal(4, 2, 3)
    program = jax.jit(rnn.apply).lower(DEEP, random_params(DEEP, xs), xs).as_text()
    assert program.count("stablehlo.while") == 3  # the first layer; the others; their steps


def test_repeats_with_neither_params_nor_state():
    xs = normal(4, 2, 3)
    assert_close(rnn.apply(rnn.Stack([rnn.Dropout(0.1)] * _repeats.MIN_REPEATS), {}, xs)[1], xs)


def test_a_large_batch_on_a_mesh_of_one_device(patch):
    patch(strategy, "has_one_cpu_device", lambda: True)
    model, xs, lengths = rnn.GRU(128), normal(34, 64, 3), np.arange(64) // 2
    params = rnn.init(model, KEY, xs, dtype=jnp.float64)
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))
    placed = jax.device_put(xs, jax.NamedSharding(mesh, jax.P(None, "rows")))
    found = jax.device_get(rnn.apply(model, params, placed, lengths=lengths))
    assert_close(found, rnn.apply(model, params, xs, lengths=lengths))
