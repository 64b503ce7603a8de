"""Frozen params stay, and the others train as if they were alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, normal, random_params

import jaxrnn as rnn

XS = normal(4, 2, 3)
MODEL = rnn.Stack(
    {"enc": rnn.Bidirectional(rnn.GRU(2)), "drop": rnn.Dropout(0.1), "encore": rnn.Dense(2)}
)
ADAMW = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.5))


def trained(optimizer, params, gradients):
    @jax.jit
    def update(params, opt_state):
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    with jax.numpy_dtype_promotion("standard"):
        return update(*update(params, optimizer.init(params)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_frozen_params_keep_their_bits_and_have_no_optimizer_state(dtype):
    params, gradients = (random_params(MODEL, XS, seed, dtype) for seed in (0, 1))
    params["enc"]["forward"]["b"] = jnp.array([-0.0, 0.0, jnp.inf, 1, 2, 3], dtype)
    gradients["enc"] = jax.tree.map(lambda g: jnp.full_like(g, np.nan), gradients["enc"])
    found, opt_state = trained(rnn.freeze(ADAMW, "enc", "drop"), params, gradients)
    alone, own_state = trained(ADAMW, params["encore"], gradients["encore"])
    assert_same_bits(found["enc"], params["enc"])
    assert_close(found["encore"], alone)
    assert_close(jax.tree.leaves(opt_state), jax.tree.leaves(own_state))


@pytest.mark.parametrize("label", ["enc/forward", ("enc", "forward")])
def test_nested_labels(label):
    params = random_params(MODEL, XS)
    found, _ = trained(rnn.freeze(optax.sgd(1.0), label, "encore/b"), params, params)
    expected = jax.tree.map(jnp.negative, params)
    expected["enc"]["forward"], expected["encore"]["b"] = (
        params["enc"]["forward"],
        params["encore"]["b"],
    )
    assert_close(found, expected)


def test_accumulated_gradients():
    params = random_params(MODEL, XS)
    found, _ = trained(rnn.freeze(optax.MultiSteps(optax.sgd(2.0), 2), "enc"), params, params)
    assert_close(found, params | {"encore": jax.tree.map(jnp.negative, params["encore"])})


def test_labels_with_slashes():
    params = {"a/b": {"w": jnp.ones(1)}, "a": {"b": {"w": jnp.ones(1)}}, "c/d": {"w": jnp.ones(1)}}
    found, _ = trained(rnn.freeze(optax.sgd(1.0), ("a/b",), "c/d"), params, params)
    assert [leaf.item() for leaf in jax.tree.leaves(found)] == [-1, 1, 1]
    with pytest.raises(ValueError, match="'a/b', which is ambiguous"):
        rnn.freeze(optax.sgd(1.0), "a/b").init(params)


@pytest.mark.parametrize("label", ["en", "forward", "enc/up", ("enc", "up"), 0, ["enc"], ()])
def test_an_unknown_label_raises(label):
    with pytest.raises(ValueError, match=r"not in the params.*'enc/forward'|must be a string"):
        rnn.freeze(ADAMW, label).init(random_params(MODEL, XS))


@pytest.mark.parametrize("names", [None, ["forward/w_h", "backward/b"]])
def test_a_frozen_layer_stops_only_the_gradients_of_its_params(names):
    params = random_params(layer := rnn.Bidirectional(rnn.GRU(2)), XS)

    def gradients(model):
        return jax.grad(lambda *a: (rnn.apply(model, *a)[1] ** 2).sum(), (0, 1))(params, XS)

    expected, of_xs = gradients(layer)
    for way, own in expected.items():
        own |= {k: 0 * g for k, g in own.items() if names is None or f"{way}/{k}" in names}
    assert_close(gradients(rnn.Frozen(layer, names)), (expected, of_xs), 1e-6)


def test_a_frozen_layer_checks_its_names():
    with pytest.raises(ValueError, match="names must be a tuple"):
        rnn.Frozen(rnn.Dense(2), "w")
    with pytest.raises(ValueError, match=r"holds 'w_x', .* only the params \['b', 'w'\]"):
        rnn.init(rnn.Frozen(rnn.Dense(2), ["w_x"]), jax.random.key(0), XS)
