"""`to_onnx` writes whatever `apply` traces to, and is right on the whole range of each function."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_models import Stepped, Whole, draw
from jax import lax
from optional import require
from support import assert_close, each, random_params

import jaxrnn as rnn
from jaxrnn import graph
from jaxrnn.interop import to_onnx

runtime = require("onnxruntime")
XS, LENGTHS, BOTH = draw(7, 3, 4), np.int32([7, 3, 0]), rnn.Bidirectional


def run(proto, xs, **others):
    session = runtime.InferenceSession(proto.SerializeToString())
    return session.run(None, (xs if isinstance(xs, dict) else {"xs": xs}) | others)


def kinds(proto):
    return [node.op_type for node in proto.graph.node]


@dataclasses.dataclass(frozen=True)
class Highway(rnn.Layer):
    """A container with an `apply` of its own."""

    body: rnn.Layer

    def children(self):
        return {"body": self.body, "gate": rnn.Dense(4, activation="sigmoid")}

    def apply(self, params, state, xs, ctx):
        pairs = {k: ctx.run(v, params[k], state[k], xs, k) for k, v in self.children().items()}
        (_, body), (_, gate) = pairs.values()
        return {k: pair[0] for k, pair in pairs.items()}, gate * body + (1 - gate) * xs


def attention(xs, mask):
    scores = jnp.where(mask[None, ..., 0], jnp.einsum("tbf,sbf->tsb", xs, xs), -1e9)
    return jnp.einsum("tsb,sbf->tbf", jax.nn.softmax(scores, axis=1), xs)


MODELS = {
    "classifier": rnn.Stack([BOTH(rnn.LSTM(3)), BOTH(rnn.GRU(2)), rnn.LayerNorm(), rnn.Dense(2)]),
    "skip": rnn.Stack([rnn.Dense(4), rnn.Residual(BOTH(rnn.GRU(2)))]),
    "reversed": rnn.Reverse(rnn.Stack([rnn.GRU(3), BOTH(rnn.LSTM(2)), rnn.Conv1D(2, 2)])),
    "windows": rnn.Stack([rnn.Conv1D(3, 2, stride=2), BOTH(rnn.GRU(2)), rnn.Pool1D("max", 2)]),
    "own_container": Highway(rnn.LSTM(4)),
    "repeat": rnn.Stack([rnn.Repeat(BOTH(rnn.GRU(2)), 3), rnn.LSTM(2)]),
    "attention": rnn.Stack([rnn.GRU(3), Whole(attention)]),
    "images": rnn.Stack([rnn.Dense(6), graph.Reshape((3, 2, 1)), rnn.ConvLSTM(2, 2)]),
    "conditional": rnn.Graph(
        {
            "x": (rnn.Dense(4), "input"),
            "sign": (graph.Function(lambda x: x[0] > 0), "x"),
            "y": (graph.Conditional(rnn.GRU(4)), "sign", "x"),
        },
        output="y",
    ),
    "lookup": Stepped(lambda w, h, x: jnp.tanh(h + w[x.argmax(-1)] + x[..., ::-1])),
}


@each("model", MODELS, quick=["classifier", "own_container", "windows"])
def test_apply_and_last_output(model):
    params = random_params(model, XS)
    padded = np.where(np.arange(7)[:, None, None] < LENGTHS[:, None], XS, np.float32("nan"))
    ys = rnn.apply(model, params, padded, lengths=LENGTHS)[1]
    assert_close(run(to_onnx(model, params, lengths=True), padded, lengths=LENGTHS), [ys], 1e-5)
    last = rnn.last_output(model, params, padded, lengths=LENGTHS)
    proto = to_onnx(model, params, lengths=True, last_output=True)
    assert [output.name for output in proto.graph.output] == ["y"]
    assert_close(run(proto, padded, lengths=LENGTHS), [last], 1e-5)
    assert_close(run(to_onnx(model, params, last_output=True), XS[:, :1])[0], last[:1], 1e-5)


def test_the_classic_cells_are_onnxs_own_operators():
    for name, expected in ("classifier", ["LSTM", "GRU"]), ("own_container", ["LSTM"]):
        proto = to_onnx(MODELS[name], random_params(MODELS[name], XS), lengths=True)
        assert [kind for kind in kinds(proto) if kind in ("LSTM", "GRU", "Scan")] == expected
    proto = to_onnx(model := BOTH(rnn.LSTM(2)), random_params(model, XS), lengths=True)
    assert kinds(proto) == ["LSTM", "Transpose", "Reshape", "Identity"]


def test_an_ambiguous_last_output_is_refused():
    model = rnn.Stack([BOTH(rnn.GRU(2)), Whole(attention)])
    with pytest.raises(ValueError, match="does not set mixes_steps"):
        to_onnx(model, random_params(model, XS), last_output=True)


def test_widths_that_the_params_do_not_fix_stay_dynamic():
    nodes = {"ab": (graph.Concatenate(), "a", "b"), "h": (rnn.GRU(4), "ab")}
    model = rnn.Graph(nodes | {"y": (graph.Add(), "c", "h")}, output="y")
    params = random_params(model, {"a": XS, "b": XS[..., :1], "c": XS})
    proto = to_onnx(model, params, lengths=True)
    for cut in 1, 3:
        xs = {"a": XS[..., :cut], "b": draw(7, 3, 5 - cut), "c": XS}
        expected = rnn.apply(model, params, xs, lengths=LENGTHS)[1]
        assert_close(run(proto, xs, lengths=LENGTHS), [expected], 1e-5)
    assert_close(run(to_onnx(rnn.Dropout(0.5), {}), XS), [XS])


def test_a_softplus_cell_does_not_overflow():
    model = rnn.Elman(1, bias=False, activation="soft_plus")
    params, xs = {"w_x": [[1.0]], "w_h": [[0.5]]}, np.float32([89, 200, -300, 1e4])[:, None, None]
    assert_close(run(to_onnx(model, params), xs), [rnn.apply(model, params, xs)[1]], 1e-5)


def as_int(x):
    return (x * 3).astype("i4")


FUNCTIONS = {
    "log_sigmoid": lambda x: jnp.log(jax.nn.sigmoid(x)),
    "log_erfc": lambda x: jnp.log(lax.erfc(jnp.clip(x, -8, 8) + 0.3)),
    "gelu": rnn.activations.get("gelu"),
    "round_away": lax.round,
    "powers": lambda x: jnp.stack([x**-2, x**0, x**3, abs(x) ** 0.3, 1 / x * 3]),
    "float_remainder": lambda x: x % 1.5,
    "to_int": as_int,
    "integers": lambda x: jnp.stack(
        [
            (i := as_int(x.clip(-99, 99))) // 4,
            i % -3,
            i**2,
            lax.div(i, i - 1),
            lax.rem(i, i - 1),
            abs(i),
            jnp.sign(i),
        ]
    ),
    "booleans": lambda x: jnp.stack(
        [jnp.where(a := x > 0, b := x > 1, ~b), a < b, a != b, jnp.maximum(a, b), a * b]
    ),
    "reductions": lambda x: jnp.stack(
        [(x > 0).any(), (x > 0).all(), (x > 0).max(), (x > 0).argmax() > 0]
    ),
    "int_reductions": lambda x: jnp.stack(
        [(i := as_int(x.clip(-9, 9))).max(), i.sum(), i.prod(), i.cumsum()[0], i @ i]
    ),
    "pad_booleans": lambda x: jnp.pad(x > 0, 1),
    "several_cases": lambda x: lax.select_n(as_int(x).clip(0, 2), x, -x, x * x),
    "take": lambda x: jnp.take(draw(5, 2), as_int(x.clip(-9, 9)), axis=0, mode="fill"),
}
FUNCTIONS |= {
    f.__name__: f
    for f in [
        *(jnp.expm1, jnp.log1p, jnp.exp, jnp.exp2, jnp.tanh, jnp.sinh, jnp.arctan, jnp.arcsinh),
        *(jnp.isfinite, jnp.isnan, jnp.round, jnp.floor, lax.rsqrt, lax.erf, jax.nn.sigmoid),
        *(jax.nn.softplus, jax.nn.log_sigmoid, jax.nn.silu, jax.nn.mish, jax.nn.elu, jax.nn.celu),
    ]
}


def test_each_function_on_its_whole_range():
    sizes = np.float32([0, 1e-20, 1e-6, 0.01, 0.5, 1, 1.5, 2.5, 7, 30, 80, 89, 200, 1e10, 1e30])
    xs = np.concatenate([sizes, -sizes[1:], [np.inf]], dtype="f4")[:, None, None]
    nodes = {name: (graph.Function(f), "x") for name, f in FUNCTIONS.items()}
    model = rnn.Graph(
        {"x": (graph.Split([1]), "input")} | {k: (v[0], "x[0]") for k, v in nodes.items()},
        {name: name for name in nodes},
    )
    expected = rnn.apply(model, {}, xs)[1]
    for name, found in zip(sorted(expected), run(to_onnx(model, {}), xs), strict=True):
        assert found.dtype == expected[name].dtype
        np.testing.assert_allclose(found, expected[name], 2e-5, 1e-7, err_msg=name)
