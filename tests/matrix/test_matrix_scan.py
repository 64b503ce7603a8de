"""Both forms of `matrix_scan`, against a NumPy loop and against each other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sharded import WAYS, check, total
from support import TRANSFORMS, assert_close, assert_finite, each, normal, score, with_gradient

import jaxrnn as rnn

T, B, HEADS, K, V = 13, 4, 2, 3, 5
MASK, RESET = normal(T, B) > -0.6, normal(T, B, seed=1) > 0.8
MASK[:, 0], MASK[:, 3], RESET[[0, 4, 5], 0] = True, False, True
CHUNKED, SEQUENTIAL = {"method": "chunked", "chunk_size": 5}, {"method": "sequential"}


def draw(decay="scalar", erases=True, num_steps=T):
    heads = num_steps, B, HEADS
    k = normal(*heads, K, seed=1)
    arguments = {
        "q": normal(*heads, K),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": normal(*heads, V),
        "log_decay": -abs(normal(*heads, *[K] * (decay == "vector"), seed=2)),
        "write": normal(*heads, seed=3),
        "state": normal(B, HEADS, K, V),
        "reset_state": normal(B, HEADS, K, V, seed=1),
    }
    return arguments | ({"erase": 1 + np.tanh(normal(*heads, seed=4))} if erases else {})


def by_loop(given, mask=None, reset=None, reverse=False):
    """One row and one head at a time, with the transition as a matrix."""
    given = jax.tree.map(lambda x: np.asarray(x, np.float64), given)
    q, k, v, state = (given[name] for name in ("q", "k", "v", "state"))
    ends, ys = state.copy(), np.zeros_like(v)
    for row, head in np.ndindex(B, HEADS):
        real = np.arange(len(q)) if mask is None else np.flatnonzero(mask[:, row])
        episodes = 0 * real if reset is None else reset[real, row].cumsum()
        current = episodes[-1] if reverse and real.size else 0
        for t, episode in list(zip(real, episodes, strict=True))[:: -1 if reverse else 1]:
            at = t, row, head
            s = ends[row, head] if episode == current else given["reset_state"][row, head]
            erased = given["erase"][at] * np.outer(k[at], k[at]) if "erase" in given else 0
            transition = (np.eye(K) - erased) @ np.diag(np.exp(given["log_decay"][at]) * np.ones(K))
            ends[row, head] = transition @ s + given["write"][at] * np.outer(k[at], v[at])
            ys[at], current = ends[row, head].T @ q[at], episode
    return ends, ys


def with_nan_padding(given):
    def padded(x):
        is_real = MASK.reshape(MASK.shape + (1,) * (x.ndim - 2))
        return jnp.where(is_real, x, np.nan) if len(x) == T else x

    return jax.tree.map(padded, given)


@pytest.mark.parametrize(
    ("decay", "erases", "reverse"),
    [
        ("scalar", True, False),
        ("vector", True, True),
        ("scalar", False, True),
        ("vector", False, False),
    ],
)
def test_chunks_equal_steps_with_holes_resets_and_nan_padding(x64, decay, erases, reverse):
    given, masks = draw(decay, erases), {"mask": MASK, "reset": RESET, "reverse": reverse}

    def run(method, given):
        return rnn.matrix_scan(**with_nan_padding(given), **masks, **method)

    chunks, steps = (with_gradient(functools.partial(run, m), given) for m in (CHUNKED, SEQUENTIAL))
    assert_close(steps[0], by_loop(given, **masks))
    assert_close(chunks, steps)


@pytest.mark.parametrize("chunk_size", [1, 4, 100, None])
def test_any_chunk_size(x64, chunk_size):
    given = draw("vector", num_steps=37)
    assert_close(rnn.matrix_scan(**given, chunk_size=chunk_size), by_loop(given))


@pytest.mark.parametrize("decay", ["scalar", "vector"])
def test_extreme_decays_and_repeated_keys_in_float32(decay, optimized):
    def run(method, given):
        # The outputs reach 50, where a nonlinear score would magnify their rounding errors.
        results, vjp = jax.vjp(lambda given: rnn.matrix_scan(**given, **method), given)
        return results, vjp(jax.tree.map(lambda y: normal(*y.shape, seed=5), results))

    both = jax.jit(
        lambda given: [run(method, given) for method in ({"chunk_size": 64}, SEQUENTIAL)]
    )

    plain = draw(decay, num_steps=70)
    shape, rng = plain["log_decay"].shape, np.random.default_rng(0)
    mixed = rng.choice(np.float32([-np.inf, -100, 0, -0.01]), shape, p=[0.1, 0.3, 0.3, 0.3])
    cases = [{"log_decay": np.full(shape, g, np.float32)} for g in (-np.inf, -100, 0)]
    # Each step reflects the state in one plane, which a power series cannot invert.
    reflections = {"k": np.repeat(plain["k"][:1], 70, 0), "erase": 0 * plain["erase"] + 2}
    for change in *cases, {"log_decay": mixed}, cases[2] | reflections:
        chunks, steps = both(plain | change)
        assert_close(chunks[0], by_loop(plain | change), 1e-4)
        for found, expected in zip(*map(jax.tree.leaves, (chunks, steps)), strict=True):
            scale = max(abs(expected).max(), 1)
            assert_close(found / scale, expected / scale, 1e-4)


def test_bfloat16_inputs_keep_a_float32_state():
    given = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), draw())
    chunks, steps = (
        with_gradient(lambda g, m=m: rnn.matrix_scan(**g, **m), given)
        for m in (CHUNKED, SEQUENTIAL)
    )
    assert [x.dtype for x in chunks[0]] == [jnp.float32, jnp.bfloat16]
    assert_close(chunks[0][0], by_loop(given)[0])
    assert_close(chunks, steps, 2**-6)
    ones = jnp.ones((1000, 1, 1), jnp.bfloat16)
    assert rnn.matrix_scan(ones, ones, ones)[0] == 1000


def test_nan_reaches_only_what_it_does_by_steps():
    clean = draw()
    run = jax.jit(lambda given: rnn.matrix_scan(**given, mask=MASK, reset=RESET, **CHUNKED))
    for name in clean:
        given = jax.tree.map(np.copy, clean)
        given[name][(2, slice(None), 0) if len(given[name]) == T else (slice(None), 0)] = np.nan
        for found, expected in zip(run(given), by_loop(given, MASK, RESET), strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-4, equal_nan=True, err_msg=name)

    def after_the_reset(given):
        return rnn.matrix_scan(**given, reset=RESET, **CHUNKED)[1][4:, 0]

    clean["v"][2], clean["q"][1] = np.inf, np.nan
    assert_finite(with_gradient(after_the_reset, clean))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loss_that_reads_nan_has_a_nan_gradient_wherever_steps_give_one(reverse):
    @jax.jit
    def both(given, weights):
        def loss(given, method):
            state, ys = rnn.matrix_scan(**given, mask=MASK, reset=reset, reverse=reverse, **method)
            # These cotangents are finite, and add up to zero.
            return weights[0] * (ys[..., 0] - ys[..., 1]).sum() + weights[1] * state.sum()

        return [jax.grad(loss)(given, method) for method in (CHUNKED, SEQUENTIAL)]

    clean, row, t = draw(), 0, 0 if reverse else T - 1  # a step that the final state depends on
    reset = RESET.copy()
    reset[0] = False  # so that the incoming state is read
    for name in clean:
        for value, weights in (np.nan, (1.0, 0.0)), (np.inf, (1e-20, 1.0)):
            given = jax.tree.map(np.copy, clean)
            given[name][(t, row, 0) if len(given[name]) == T else (row, 0)] = value
            chunks, steps = both(given, weights)
            assert np.isnan(chunks[name]).any(), name
            for key, found in chunks.items():
                is_clean = np.isfinite(found)
                assert is_clean[np.s_[:, :, 1] if len(found) == T else np.s_[:, 1]].all()
                assert is_clean[np.s_[:, 2] if len(found) == T else 2].all()
                # Steps also give `0 * NaN` for what the loss does not read.
                if weights[0] == 1:
                    assert_close(
                        np.asarray(found)[is_clean], np.asarray(steps[key])[is_clean], 1e-4
                    )


@pytest.mark.parametrize("part", [0, 1], ids=["state", "ys"])
def test_nan_in_a_value_stops_the_update_and_reaches_tangents(part):
    given = draw()
    given["v"][7, 0, 0, 0] = np.nan

    def loss(q_and_k):
        return rnn.matrix_scan(**given | q_and_k, **CHUNKED)[part].sum()

    params = {"q": given["q"], "k": given["k"]}
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)
    assert not optimizer.update(jax.jit(jax.grad(loss))(params), optimizer.init(params))[
        1
    ].last_finite
    assert np.isnan(jax.jvp(loss, (params,), (params,))[1])


def test_nan_leaves_the_gradient_after_a_reset_exact():
    @jax.jit
    @jax.grad
    def gradient(given):
        return score(rnn.matrix_scan(**given, reset=RESET, **CHUNKED))

    given = draw()
    expected = gradient(given)
    given["k"][2, 0] = np.nan  # in the chunk that holds the reset at step 3
    found = gradient(given)
    assert np.isnan(found["v"][:3, 0]).all()
    for name in "q", "k", "v", "log_decay", "erase", "write":
        assert_close(found[name][3:], expected[name][3:])


@each("method", {"chunked": CHUNKED, "sequential": SEQUENTIAL})
def test_a_traced_positive_decay_gives_nan(method):
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def run(log_decay):
        ys = rnn.matrix_scan(**given | {"log_decay": log_decay}, mask=MASK, reset=RESET, **method)[
            1
        ]
        return ys.sum(), ys

    given = draw("vector")
    expected = by_loop(given, MASK, RESET)[1]
    log_decay = np.where(MASK[..., None, None], given["log_decay"], np.float32(7))
    assert_close(run(log_decay)[1], expected)
    log_decay[1, 0, 1, 0], expected[1:3, 0, 1] = 1e-6, np.nan  # up to the next reset
    gradient, ys = run(log_decay)
    np.testing.assert_allclose(ys, expected, 1e-4, 1e-4, equal_nan=True)
    assert np.isnan(gradient[1, 0, 1, 0])
    assert np.isnan(jax.jit(lambda g: rnn.matrix_scan(**given | {"log_decay": g}))(0.9)[1]).all()


@each("method", {"chunked": CHUNKED, "sequential": SEQUENTIAL})
def test_loop_options_and_truncation_equal_two_calls(x64, method):
    def in_two_calls(given):
        early, late = (
            {name: x[part] if len(x) == T else x for name, x in given.items()}
            for part in (slice(7), slice(7, None))
        )
        state, first = rnn.matrix_scan(**early, **SEQUENTIAL)
        state, second = rnn.matrix_scan(
            **late | {"state": jax.lax.stop_gradient(state)}, **SEQUENTIAL
        )
        return state, jnp.concatenate([first, second])

    options = {"truncate_every": 7, "checkpoint_every": 6, "unroll": 2, "backend": "xla"}
    found = with_gradient(lambda given: rnn.matrix_scan(**given, **method, **options), draw())
    assert_close(found, with_gradient(in_two_calls, draw()))


def test_layouts_defaults_and_empty_inputs():
    given = draw()
    q, k, v = given["q"], given["k"], given["v"]
    state, ys = rnn.matrix_scan(q, k, v, lengths=[T, 2, 0, 5])
    assert_close(state[1], np.einsum("thk,thv->hkv", k[:2, 1], v[:2, 1]))
    swapped = (x.swapaxes(0, 1).reshape(2, 2, T, HEADS, -1) for x in (q, k, v))
    found = rnn.matrix_scan(*swapped, lengths=[[T, 2], [0, 5]], time_major=False, write=2)[1]
    assert_close(found.reshape(B, T, HEADS, V).swapaxes(0, 1), 2 * ys)
    assert_close(rnn.matrix_scan(q[:, 0].tolist(), k[:, 0], v[:, 0])[1], ys[:, 0])
    restart = given["reset_state"]
    assert_close(rnn.matrix_scan(q[:0], k[:0], v[:0], reset_state=restart), (restart, v[:0]))
    assert rnn.matrix_scan(q[:, :0], k[:, :0], v[:, :0])[1].shape == (T, 0, HEADS, V)


@each("transform", {n: TRANSFORMS[n] for n in ("grad(vmap_inputs)", "hessian", "export(grad)")})
def test_transforms(x64, transform):
    def run(method):
        def scan(state, given):
            steps = given | {"log_decay": -(given["log_decay"] ** 2)}
            return rnn.matrix_scan(**steps | {"state": state}, reset=RESET, **method)

        return jax.jit(transform(scan))(normal(B, HEADS, K, V), draw())

    assert_close(run({"chunk_size": 3}), run(SEQUENTIAL))


@pytest.mark.slow
def test_a_sharded_batch(x64):
    def loss(w, xs, lengths, reset):
        xs = jnp.tile(xs, (4, 1, 1, 1))
        options = {"lengths": 4 * lengths, "reset": jnp.tile(reset, (4, 1)), "reverse": True}
        gates = {"log_decay": -(xs**2), "erase": 0.1, "write": xs[..., 0]}
        return total(rnn.matrix_scan(xs, jnp.tanh(xs @ w), xs, **gates, **options))

    check(WAYS, loss, normal(K, K), normal(5, 8, HEADS, K))


def gradient_for(num_steps, **options):
    x = jax.ShapeDtypeStruct((num_steps, 8, 64), jnp.float32)

    def loss(q, k, v):
        gates = {"log_decay": -(q[..., 0] ** 2), "erase": k[..., 0], "write": v[..., 0]}
        return (rnn.matrix_scan(q, k, v, **gates, **options)[1] ** 2).sum()

    return jax.jit(jax.grad(loss, (0, 1, 2))), x, x, x


def test_by_default_the_gradient_keeps_no_state_for_each_step():
    gradient, *arguments = gradient_for(512)
    memory = gradient.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512 * 8 * 64 * 64 * 4 / 5


def test_checkpoints_save_memory_and_unroll_reaches_the_loop():
    def temporary_bytes(**options):
        gradient, *arguments = gradient_for(256, **SEQUENTIAL, **options)
        return gradient.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(checkpoint_every=16) < temporary_bytes() / 4
    assert "unroll=3" in str(jax.make_jaxpr(lambda: rnn.matrix_scan(**draw(), unroll=3))())


def test_an_accelerator_gets_longer_chunks():
    gradient, *arguments = gradient_for(640)
    program = jax.export.export(gradient, platforms=["cuda"])(*arguments).mlir_module()
    assert "tensor<10x64x8x64xf32>" in program


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"q": normal(T, K)}, "q must have axes for time, heads and K"),
        ({"k": normal(T, B, 1, K)}, "k must have shape"),
        ({"k": normal(T, B, HEADS, K) * 1j}, "k must be real"),
        ({"v": normal(T, B, 1, V)}, "v must have shape"),
        ({"v": None}, "v must be an array"),
        ({"erase": normal(T, B, HEADS, K)}, "erase must have shape"),
        ({"write": normal(T, B)}, "write must have shape"),
        ({"log_decay": -np.ones((T, B, HEADS, V))}, "log_decay must have shape"),
        ({"log_decay": np.full((T, B, HEADS), 0.5)}, "log_decay must be at most 0.*0.5"),
        ({"log_decay": 0.9}, "log_decay must be at most 0"),
        ({"state": normal(B, HEADS, V, K)}, "state must have shape"),
        ({"reset_state": normal(HEADS, K, V)}, "reset_state must have shape"),
        ({"lengths": [1, 2]}, "lengths must have shape.*since q has shape"),
        ({"batch_rank": 2}, "batch_rank is 2"),
        ({"method": "parallel"}, "method must be"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"checkpoint_every": 0}, "checkpoint_every must be"),
        ({"truncate_every": 1.5}, "truncate_every must be"),
        ({"unroll": -1}, "unroll must be"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_arguments_raise(change, cause):
    with pytest.raises(ValueError, match=cause):
        rnn.matrix_scan(**draw() | change)


def test_padding_may_hold_a_positive_decay():
    given = draw()
    expected = rnn.matrix_scan(**given, mask=MASK)
    given["log_decay"][~MASK] = 7
    assert_close(rnn.matrix_scan(**given, mask=MASK), expected)
