"""`compile` gives what `apply` gives, for the built-in layers and for users' own."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_models import Stepped, Whole, assert_matches, by_step, compiled_with_params, draw
from jax import lax
from support import CAUSAL, MODELS, WIDTH, each

import jaxrnn as rnn
from jaxrnn._kernel import machine
from jaxrnn.graph import Conditional, Function

XS = draw(9, 3, WIDTH)
FLAGS = {"lengths": np.array([9, 0, 7]), "mask": draw(9, 3, seed=1) < 0.6}
RESET = draw(9, 3, seed=2) > 0.5


def chosen_by_sign(if_true, if_false):
    nodes = {"sign": (Function(lambda x: x[0] > 0), "input")}
    return rnn.Graph(nodes | {"y": (Conditional(if_true, if_false), "sign", "input")}, output="y")


def attention(xs, mask):
    scores = jnp.where(mask[None, ..., 0], jnp.einsum("tbf,sbf->tsb", xs, xs), -1e9)
    return jnp.einsum("tsb,sbf->tbf", jax.nn.softmax(scores, axis=1), xs)


def own_scan(xs, mask):
    def step(carry, x):
        h, count = carry
        return (jnp.tanh(h + x), count + 1), h * count

    return lax.scan(step, (jnp.zeros_like(xs[0]), 0.0), xs, reverse=True)[1]


def own_time_loop(xs, mask):
    def step(h, x):
        return ((h + x) / jnp.linalg.norm(h + x, axis=-1, keepdims=True),) * 2

    return rnn.time_loop(step, jnp.zeros_like(xs[0]), xs, mask=mask[..., 0])[1]


def substeps(w, h, x):
    return lax.fori_loop(0, 3, lambda _, h: h + 0.3 * jnp.tanh(h @ w + x), h)


def image_filter(x):
    filters, axes = draw(3, 1, 4), ("NWC", "WIO", "NWC")
    images = jnp.stack([x, x * x], -1)[None]
    return lax.conv_general_dilated(images, filters, (2,), [(2, 1)], (2,), (2,), axes, 2).ravel()


OTHERS = {
    "same": rnn.Stack([rnn.Conv1D(4, 4, padding="same", activation="relu"), rnn.Pool("mean")]),
    "strided": rnn.Stack(
        [rnn.Conv1D(4, 3, stride=2), rnn.Bidirectional(rnn.GRU(2)), rnn.Pool1D("max", 2)]
    ),
    "pooled_two_way": rnn.Stack([rnn.Pool1D("max", 2), rnn.Bidirectional(rnn.GRU(2))]),
    "dilated": rnn.Conv1D(2, 2, dilation=9),
    "valid_twice": rnn.Stack([rnn.Conv1D(4, 3, padding="valid")] * 2),
    "repeat": rnn.Stack([rnn.Repeat(rnn.GRU(4), 3), rnn.LSTM(4), rnn.Dense(2)]),
    "reversed_memory": rnn.Reverse(rnn.Mamba2(2, 2, 3)),
    "conditional": chosen_by_sign(rnn.GRU(3), rnn.LSTM(3, layer_norm=True)),
    "two_way_conditional": chosen_by_sign(rnn.Bidirectional(rnn.GRU(3), merge="sum"), rnn.GRU(3)),
    "deep": rnn.Stack([rnn.Residual(rnn.Elman(WIDTH))] * 9),
    "two_outputs": rnn.Graph(
        {"h": (rnn.GRU(4), "input"), "best": (Function(jnp.argmax), "h")},
        output={"h": "h", "best": "best"},
    ),
    "attention": rnn.Stack([rnn.GRU(4), Whole(attention)]),
    "centred": Whole(
        lambda xs, mask: xs - xs.sum(0)[None] / jnp.maximum(mask.sum(0)[None], 1).astype("f4")
    ),
    "reads_padding": Whole(lambda xs, mask: jnp.cumsum(jnp.tanh(xs @ draw(WIDTH, 40) + 1), 0)),
    "positions": Whole(
        lambda xs, _: xs + jnp.sin(jnp.arange(xs.shape[0], dtype="f4"))[:, None, None]
    ),
    "merged_axes": Whole(
        lambda xs, _: (xs.reshape(-1, WIDTH) @ draw(WIDTH, 20)).reshape(*xs.shape[:2], 20)
    ),
    "batch_statistics": Whole(lambda xs, _: xs - xs.mean(1, keepdims=True)),
    "complex": Function(lambda x: abs(jnp.exp(lax.complex(x, x * x)) + 1j)),
    "own_scan": Whole(own_scan),
    "own_time_loop": Whole(own_time_loop),
    "inner_loop": Stepped(substeps),
    "cond": Stepped(
        lambda w, h, x: jax.vmap(lambda h, x: lax.cond(x[0] > 0, lambda: h @ w, lambda: x))(h, x)
    ),
    "convolution": Function(image_filter),
}
STREAMED = [
    *CAUSAL.values(),
    *map(OTHERS.get, ["conditional", "deep", "two_outputs", "inner_loop"]),
]
STREAMED += map(
    OTHERS.get, ["dilated", "complex", "cond", "convolution", "merged_axes", "batch_statistics"]
)


@each("model", MODELS | OTHERS, quick=["lstm", "lru", "mamba2", "strided", "own_scan"])
def test_it_gives_what_apply_gives(model):
    compiled, params = compiled_with_params(model, XS[:2, :2])
    flags = FLAGS | ({} if model.changes_time else {"reset": RESET})
    xs = np.where(FLAGS["mask"][..., None], XS, np.nan)

    @jax.jit
    def expected(params):
        plain, masked = rnn.apply(model, params, XS)[1], rnn.apply(model, params, xs, **flags)[1]
        return plain, masked, rnn.last_output(model, params, xs, **FLAGS)

    plain, masked, last = expected(params)
    assert_matches(compiled.apply(XS)[1], plain)
    assert_matches(compiled.apply(xs, **flags)[1], masked)
    assert_matches(compiled.last_output(xs, **FLAGS), last)
    if model not in STREAMED:
        with pytest.raises(ValueError, match="step cannot run"):
            compiled.step(None, XS[0])
        return
    assert_matches(by_step(compiled, XS), plain)
    state = compiled.step(compiled.apply(XS[:4])[0], XS[4])[0]
    assert_matches(compiled.apply(XS[5:], state=state)[1], jax.tree.map(lambda y: y[5:], plain))
    assert_matches(compiled.last_output(XS[5:], state=state), jax.tree.map(lambda y: y[-1], plain))


def test_a_masked_row_keeps_its_state_and_a_state_can_be_used_again():
    compiled, _ = compiled_with_params(rnn.Stack([rnn.Conv1D(4, 3), rnn.LSTM(4)]), XS)
    state = compiled.apply(XS[:4], lengths=[4, 0, 2])[0]
    for _ in range(2):
        ys = compiled.apply(XS[4:], state=state)[1]
        for row, length in enumerate([4, 0, 2]):
            alone = compiled.apply(np.concatenate([XS[:length, row], XS[4:, row]]))[1]
            assert_matches(ys[:, row], alone[length:])


def test_a_strided_layer_continues_exactly_or_refuses():
    compiled, _ = compiled_with_params(rnn.Conv1D(2, 3, stride=2), XS)
    state, early = compiled.apply(XS[:4])
    assert_matches(
        np.concatenate([early, compiled.apply(XS[4:], state=state)[1]]), compiled.apply(XS)[1]
    )
    with pytest.raises(ValueError, match="multiple of 2 real steps"):
        compiled.apply(XS[3:], state=compiled.apply(XS[:3])[0])
    with pytest.raises(ValueError, match="reset cannot go with Conv1D"):
        compiled.apply(XS, reset=RESET)


def test_it_takes_any_batch_axes_and_either_order():
    model, xs = rnn.Bidirectional(rnn.GRU(2)), draw(2, 3, 5, WIDTH)
    compiled, params = compiled_with_params(model, xs[0], time_major=False)
    flags = {"lengths": [[5, 1, 0], [2, 3, 4]], "reset": xs[..., 0] > 0.5}
    expected = rnn.apply(model, params, xs, time_major=False, **flags)[1]
    assert_matches(ys := compiled.apply(xs, **flags)[1], expected)
    assert ys.flags.c_contiguous
    assert_matches(compiled.apply(xs[0, 0], reset=flags["reset"][0, 0])[1], expected[0, 0])


def test_a_language_model_takes_ids_of_any_kind():
    model, ids = rnn.Tied(rnn.Embedding(200, 6), rnn.GRU(6)), np.array([199, 0, 7, 130])
    compiled, params = compiled_with_params(model, ids.astype("u1"))
    expected = rnn.apply(model, params, ids)[1]
    for given in ids, ids.astype("u1"), ids.astype("u8"), ids.tolist(), jnp.asarray(ids):
        assert_matches(compiled.apply(given)[1], expected)
    assert_matches(by_step(compiled, ids), expected)
    assert_matches(compiled.step(None, 199)[1], expected[0])
    assert_matches(compiled.apply([199, 2**40], lengths=1)[1][0], expected[0])


def test_a_layer_sees_the_examples_own_integers():
    model = Function(lambda x: (x + x).astype("f4") / jnp.iinfo(x.dtype).max)
    samples = np.int16([100, 20000, -32768])
    compiled = rnn.compile(model, {}, samples)
    assert_matches(by_step(compiled, samples), rnn.apply(model, {}, samples)[1])
    with pytest.raises(ValueError, match="holds 40000, which does not fit in int16"):
        compiled.apply([40000])


def test_half_precision_is_widened():
    model = rnn.GRU(4)
    params = rnn.cast(model, compiled_with_params(model, XS)[1], jnp.bfloat16)
    compiled, xs = rnn.compile(model, params, XS.astype("f2")), XS.astype(jnp.bfloat16)
    expected = rnn.apply(model, rnn.cast(model, params, jnp.float32), xs.astype("f4"))[1]
    assert_matches(compiled.apply(xs)[1], expected)


def test_it_keeps_its_own_copy_of_the_params_and_returns_its_own_arrays():
    compiled, params = compiled_with_params(rnn.Stack([rnn.Dense(40), rnn.GRU(4)]), XS)
    before = compiled.apply(XS)[1]
    for array in jax.tree.leaves(params):
        array[...] = np.nan
    np.testing.assert_array_equal(compiled.apply(XS)[1], before)
    identity = rnn.compile(rnn.graph.Identity(), {}, XS)
    for y in identity.apply(XS)[1], identity.last_output(XS), identity.step(None, XS[0])[1]:
        assert y.flags.writeable and not np.shares_memory(y, XS)


def test_no_call_compiles(monkeypatch, caplog):
    causal, two_way = (compiled_with_params(m, XS)[0] for m in (rnn.GRU(2), OTHERS["same"]))
    monkeypatch.setattr(machine.Library, "address_of", None)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for steps, rows in (1, 1), (1, 700), (300, 1), (7, 13):
            xs = draw(steps, rows, WIDTH)
            for compiled in causal, two_way:
                compiled.apply(xs, reset=xs[..., 0] > 0)
                compiled.last_output(xs, lengths=np.ones(rows, int))
            causal.step(None, xs[0])
    assert caplog.messages == []


def test_subnormal_numbers_are_flushed_only_during_a_call():
    compiled, _ = compiled_with_params(Stepped(lambda w, h, x: h * 0.1), XS)
    for xs in draw(42, WIDTH), draw(42, 2, WIDTH):
        assert not compiled.apply(xs)[1][-1].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def looping_in_python(xs, mask):
    return jnp.stack([x * t for t, x in enumerate(xs)])


def printing(w, h, x):
    jax.debug.print("{}", h)
    return h + x


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Stepped(lambda w, h, x: jnp.sort(h + x)), "Stepped 'mine': it uses sort"),
        (Stepped(lambda w, h, x: h + x.sum(0, keepdims=True)), "Stepped 'mine': .* mixes the rows"),
        (Stepped(lambda w, h, x: h.at[0].set(0) + x), "Stepped 'mine': .* mixes the rows"),
        (Stepped(printing), "Stepped 'mine': it has a side effect"),
        (Whole(looping_in_python), "Whole 'mine': it fails when it is traced for any number"),
        (
            Whole(lambda xs, _: xs if xs.shape[0] != 1 else -xs),
            "Whole 'mine': .* tests num_steps == 1",
        ),
        (
            Stepped(lambda w, h, x: x if x.shape[:1] == (2,) else -x),
            "Stepped 'mine': .* num_rows == 2",
        ),
        (Whole(lambda xs, _: jnp.fft.fft(xs, axis=0).real), "Whole 'mine': it uses fft"),
    ],
)
def test_what_it_cannot_take_names_the_layer(layer, message):
    with pytest.raises(ValueError, match=f"^compile cannot take {message}"):
        compiled_with_params(rnn.Stack({"first": rnn.Dense(3), "mine": layer}), XS)


def test_an_ambiguous_last_output_is_refused_as_in_jax():
    compiled, _ = compiled_with_params(rnn.Stack([rnn.Reverse(rnn.GRU(2)), Whole(attention)]), XS)
    with pytest.raises(ValueError, match="does not set mixes_steps"):
        compiled.last_output(XS)


@dataclasses.dataclass(frozen=True)
class Positive(rnn.Layer):
    mixes_steps = False

    def apply(self, params, state, xs, ctx):
        return state, ctx.require((xs >= 0).all(axis=(0, -1)), xs, "it needs positive inputs")


def test_a_layers_own_requirement_raises():
    compiled = rnn.compile(Positive(), {}, XS)
    state = compiled.step(None, abs(XS[0]))[0]
    for call in lambda: compiled.apply(XS), lambda: compiled.step(state, XS[0]):
        with pytest.raises(ValueError, match="it needs positive inputs"):
            call()


def test_bad_arguments_of_compile_raise():
    model, params = rnn.GRU(4), rnn.init(rnn.GRU(4), jax.random.key(0), XS)
    with pytest.raises(ValueError, match="weights must be 'int8' or None"):
        rnn.compile(model, params, XS, weights="int4")
    with pytest.raises(ValueError, match="expects 3 input features"):
        rnn.compile(model, params, XS[..., :2])
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda params: rnn.compile(model, params, XS))(params)
    with pytest.raises(ValueError, match=r"Constant needs constants\['speaker'\]"):
        rnn.compile(rnn.graph.Constant("speaker"), {}, XS)
