"""`check_layer` passes every built-in layer, and names the rule that a faulty one breaks."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import MODELS, WIDTH, each, normal

import jaxrnn as rnn
from jaxrnn import graph
from jaxrnn.storage._names import LAYERS

XS = normal(6, 3, WIDTH)
IDS = np.arange(18).reshape(6, 3, 1) % WIDTH
NODES = rnn.Graph(
    {
        "parts": (graph.Split([1, 2]), "x"),
        "square": (graph.Reshape((1, 2)), "parts[1]"),
        "turned": (graph.Transpose((1, 0)), "square"),
        "sum": (graph.Function(jnp.sum), "turned"),
        "picked": (graph.Gather(), "x", "ids"),
        "put": (graph.Scatter(), "x", "ids", "picked"),
        "chosen": (graph.Select(), "ids", "put", "x"),
        "added": (graph.Add(), "chosen", "sum"),
        "either": (graph.Conditional(rnn.GRU(WIDTH), graph.Identity()), "ids", "added"),
        "bent": (graph.Activation("silu"), "either"),
    },
    output="bent",
)
SHIFT = rnn.Graph(
    {"by": (graph.Constant("by"), "input"), "sum": (graph.Add(), "by", "input")}, "sum"
)
REPEATS = "gru_reset_before", "lstm_options"  # tests/rules has them, and their classes are here
CASES = {name: (model, XS) for name, model in MODELS.items() if name not in REPEATS} | {
    "nodes": (NODES, {"x": XS, "ids": IDS}),
    "centred": (rnn.Stack([rnn.GRU(2), rnn.Conv1D(2, 3, padding="same")]), XS),
    "strided": (rnn.Conv1D(2, 2, stride=2, padding="same"), XS),
    "tied": (rnn.Tied(rnn.Embedding(WIDTH, 2), rnn.WeightDrop(rnn.GRU(2), 0.5)), IDS[..., 0]),
    "frozen": (rnn.Frozen(rnn.Affine(standardize=True), ["offset"]), XS),
    "pooled": (rnn.Stack([rnn.Pool1D("max", 2, stride=1), rnn.Repeat(rnn.Pool("mean"), 2)]), XS),
    "masking": (
        rnn.Stack([rnn.Masking(), rnn.SkipMasked(rnn.LSTM(2)), rnn.Affine()]),
        XS * (normal(6, 3, 1, seed=1) > -0.5),
    ),
    "embedding": (rnn.Wrapper(rnn.Embedding(WIDTH, 2)), IDS[..., 0]),
}


@pytest.mark.slow
@each("case", CASES)
def test_the_built_in_layers(case):
    rnn.testing.check_layer(*case)


def test_every_built_in_layer_is_among_those():
    described = repr((CASES, SHIFT))
    assert [name for name in LAYERS if f"{name}(" not in described] == ["Clipped"]


class Normalized(rnn.Elman):
    def step(self, params, h, x, ctx):
        return super().step(params, h, x / jnp.linalg.norm(x, axis=-1, keepdims=True), ctx)


class Unit(rnn.Dense):
    def apply(self, params, state, xs, ctx):
        state, ys = super().apply(params, state, xs, ctx)
        return state, ys / jnp.linalg.norm(ys - params["b"][None, None], axis=-1, keepdims=True)


def test_a_cell_need_not_be_finite_on_zeros():
    rnn.testing.check_layer(Normalized(2), XS)


@dataclasses.dataclass(frozen=True)
class Stateless(rnn.Layer):
    function: object

    def apply(self, params, state, xs, ctx):
        return state, self.function(xs)


class Summing(rnn.Layer):
    """Loops by hand, and passes on only some of the context."""

    fields = ()

    def initial_state(self, params, x, ctx):
        return jnp.ones_like(x)

    def apply(self, params, state, xs, ctx):
        options = {name: getattr(ctx, name) for name in self.fields}
        if "reset" in options and options.get("reset_state") is None:
            options["reset_state"] = jnp.ones_like(state)
        return rnn.time_loop(lambda h, x: (h / 2 + x,) * 2, state, xs, **options)


def summing(*fields):
    return type("Summing", (Summing,), {"fields": fields})()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            Unit(2),
            "Unit breaks rule 2, a masked step affects no gradient.*finite on zeros",
        ),
        (
            Stateless(lambda xs: xs + jnp.pad(xs, [(1, 0), (0, 0), (0, 0)])[:-1]),
            "rule 6.*last inputs",
        ),
        (Stateless(lambda xs: xs - xs.mean(axis=1, keepdims=True)), "rule 1, rows are independent"),
        (Stateless(lambda xs: xs if xs.sum() > 0 else -xs), "it must run"),
        (summing(), "rule 2, a masked step is as if it were not there.*ctx.loop"),
        (summing("mask"), "rule 4, a reset starts a new"),
        (summing("mask", "reset"), "rule 4, a reset starts from reset_state"),
        (summing("mask", "reset", "reset_state"), "the caller's options"),
    ],
)
def test_a_faulty_layer(layer, message):
    with pytest.raises(AssertionError, match=message):
        rnn.testing.check_layer(layer, XS)


class Attention(rnn.Layer):
    """Right in every way, except that it does not say that it mixes steps."""

    def apply(self, params, state, xs, ctx):
        ctx.refuse_step(self, "reads the future")
        if ctx.reset is not None:
            raise ValueError("Attention does not support reset")
        scores = xs[..., 0] if ctx.mask is None else jnp.where(ctx.mask, xs[..., 0], -1e9)
        return state, xs + (jax.nn.softmax(scores, axis=0)[..., None] * xs).sum(0, keepdims=True)


class Squared(rnn.Layer):
    def apply(self, params, state, xs, ctx):
        return state, xs * xs


@pytest.mark.parametrize(("kind", "flag"), [(Attention, None), (Attention, False), (Squared, None)])
def test_the_advice_on_mixes_steps_mends_the_fault(kind, flag):
    with pytest.raises(AssertionError, match="breaks rule 5") as failure:
        rnn.testing.check_layer(type("Mine", (kind,), {"mixes_steps": flag})(), XS)
    advised = re.search(r"so set mixes_steps = (\w+)", str(failure.value))[1] == "True"
    assert advised == (kind is Attention)
    rnn.testing.check_layer(type("Mine", (kind,), {"mixes_steps": advised})(), XS)


def test_constants_and_no_batch_axis():
    class Shifted(rnn.Wrapper):
        def apply(self, params, state, xs, ctx):
            return super().apply(params, state, xs + ctx.constants, ctx)

    rnn.testing.check_layer(Shifted(rnn.Elman(2)), XS[:, 0], constants=jax.numpy.float32(1))
    rnn.testing.check_layer(SHIFT, XS, constants={"by": XS[0]})
    with pytest.raises(ValueError, match="at least 4 steps"):
        rnn.testing.check_layer(rnn.Elman(2), XS[:3])
