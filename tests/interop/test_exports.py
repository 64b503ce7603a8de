"""`to_onnx` in onnxruntime and `to_torch` in PyTorch, against `apply`."""

import io
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import require
from support import (
    MEMORIES,
    assert_close,
    assert_same_bits,
    each,
    normal,
    random_params,
    randomized,
)

import jaxrnn as rnn
from jaxrnn import graph
from jaxrnn.interop import from_onnx, from_torch, state_from, state_to, to_onnx, to_torch

onnx, runtime, torch = map(require, ("onnx", "onnxruntime", "torch"))
T, B, N = 5, 3, 3
XS, IDS = normal(T, B, N), np.arange(T * B).reshape(T, B) % 7
BOTH = rnn.Bidirectional

NATIVE = {
    "lstm": rnn.LSTM(4),
    "gru": rnn.Stack([BOTH(rnn.GRU(4))] * 2),
    "elman": rnn.Stack([rnn.Elman(4, bias=False, activation="relu")] * 2),
}
RECURRENT = NATIVE | {
    "mixed": rnn.Stack([BOTH(rnn.LSTM(2), rnn.GRU(3)), rnn.Reverse(rnn.Elman(3)), rnn.GRU(2)]),
    "merges": rnn.Stack([BOTH(rnn.GRU(2), merge=merge) for merge in ("sum", "mul", "mean")]),
}
ONLY_ONNX = {
    "options": rnn.Stack(
        [
            BOTH(rnn.LSTM(3, peepholes=True), rnn.LSTM(3, output_activation=("tanh", 1.7, 0.6))),
            rnn.GRU(
                2,
                reset_after=False,
                gate_activation=("hard_sigmoid", 0.2, 0.5),
                activation="soft_sign",
            ),
            BOTH(rnn.Elman(2, activation=("relu", 0.1))),
        ]
    ),
}
INNER = rnn.Stack([rnn.Residual(rnn.GRU(4)), rnn.Dropout(0.5, variational=True), rnn.LayerNorm()])
WHOLE = {
    "tagger": (
        rnn.Stack(
            [
                rnn.Embedding(7, 4),
                BOTH(INNER),
                rnn.Reverse(BOTH(rnn.LSTM(2))),
                rnn.Dense(2, bias=False),
            ]
        ),
        IDS,
    ),
    "named_both_ways": (BOTH(rnn.Graph({"a": (rnn.GRU(2), "u")}, "a")), {"u": XS}),
    "graph": (
        rnn.Graph(
            {
                "words": (rnn.Embedding(7, 1), "ids"),
                "joined": (graph.Concatenate(), "words", "sound"),
                "a": (rnn.LSTM(4), "joined"),
                "b": ("a", "a"),
                "parts": (graph.Split(2), "b"),
                "gated": (graph.Multiply(), "parts[0]", "parts[1]", "words"),
                "sum": (graph.Add(), "gated", "words"),
            },
            output={"y": "sum", "code": "a"},
        ),
        {"ids": IDS, "sound": XS},
    ),
}


def cases(models):
    return {name: (model, XS) for name, model in models.items()} | WHOLE


def prepared(model, xs, lengths):
    """Params, a state, the inputs with rubbish in their padding, and what `apply` gives."""
    params = random_params(model, xs)
    state = randomized(jax.eval_shape(rnn.apply, model, params, xs)[0])
    state = jax.tree.map(lambda s: s if s.ndim > 1 else 0 * s, state)  # no steps are pending
    mask = np.arange(T)[:, None] < lengths
    padded = jax.tree.map(
        lambda x: (
            np.where(mask, x, -99)
            if x.ndim == 2
            else np.where(mask[..., None], x, np.float32("nan"))
        ),
        xs,
    )
    return params, state, padded, rnn.apply(model, params, padded, state=state, lengths=lengths)


def run(proto, xs, *others):
    onnx.checker.check_model(proto, full_check=True)
    session = runtime.InferenceSession(proto.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return session.run(None, dict(zip(names, [*jax.tree.leaves(xs), *others], strict=True)))


@each("case", cases(RECURRENT | ONLY_ONNX))
def test_onnx_with_lengths_and_state(case):
    (model, xs), lengths = case, np.array([5, 2, 0], np.int32)
    params, state, padded, (end, ys) = prepared(model, xs, lengths)
    proto = to_onnx(model, params, lengths=True, state=True)
    found = run(proto, padded, lengths, *state_to("onnx", model, state))
    assert_close(found, [*jax.tree.leaves(ys), *state_to("onnx", model, end)], 1e-5)


class Leaky(rnn.Elman):
    def step(self, params, h, x, ctx):
        return (h := 0.5 * h + jnp.sin(super().step(params, h, x, ctx)[0]) ** 3), h


BY_STEP = {
    "lstms": rnn.Stack(
        [
            BOTH(rnn.LSTM(4, projection_size=2, layer_norm=True, cell_clip=0.7, peepholes="all")),
            rnn.Zoneout(rnn.GRU(2, activation="gelu"), 0.2),
            Leaky(2),
        ]
    ),
    "linear": rnn.Stack(
        [
            rnn.RGLRU(4, num_heads=2),
            BOTH(rnn.LRU(2), rnn.MinGRU(2)),
            rnn.MinLSTM(2),
            rnn.SLSTM(4, 2),
            rnn.Pool("max"),
        ]
    ),
    "memories": rnn.Stack([*MEMORIES.values(), rnn.RMSNorm(), rnn.Dense(2, activation=jnp.sin)]),
    "windows": rnn.Stack(
        [
            BOTH(rnn.Conv1D(2, 2, dilation=2), rnn.Conv1D(2, 2, padding="same", activation="silu")),
            rnn.Conv1D(4, 3, stride=2, groups=2, padding="same"),
            rnn.Conv1D(3, 2, padding=(2, 1), bias=False),
            rnn.Pool1D("mean", 2, stride=1),
            rnn.GRU(2),
        ]
    ),
    "tied": rnn.Tied(
        rnn.Embedding(7, 2, padding_id=1),
        rnn.WeightDrop(rnn.Stack([rnn.Conv1D(2, 2), rnn.GRU(2)]), 0.1),
    ),
    "converted": rnn.Stack(
        [
            rnn.Frozen(rnn.Affine(standardize=True), ["scale"]),
            rnn.Frozen(rnn.GRU(2)),
            rnn.Dense(1, activation="relu"),  # its zeros are then masked
            graph.Function(jax.lax.stop_gradient),
            rnn.Masking(),
            rnn.SkipMasked(rnn.LSTM(2)),
        ]
    ),
}


@pytest.mark.parametrize("name", BY_STEP)
def test_onnx_writes_other_layers_from_their_steps(name):
    model, xs = BY_STEP[name], IDS if name == "tied" else XS
    params, state, padded, (end, ys) = prepared(model, xs, lengths := np.array([5, 2, 0], np.int32))
    proto = to_onnx(model, params, lengths=True, state=True)
    found = run(proto, padded, lengths, *state_to("onnx", model, state))
    assert_close(found, [ys, *state_to("onnx", model, end)], 1e-5)
    row = xs[:4, :1]
    assert_close(run(to_onnx(model, params), row)[0], rnn.apply(model, params, row)[1], 1e-5)


def test_onnx_names_and_dynamic_axes():
    model = rnn.Stack([rnn.LSTM(4, recurrent_dropout=0.5), rnn.Dense(2)])
    params = random_params(model, XS, dtype=jnp.bfloat16)
    proto = to_onnx(model, params)
    assert [v.name for v in (*proto.graph.input, *proto.graph.output)] == ["xs", "ys"]
    assert "LSTM" in [node.op_type for node in proto.graph.node]
    for xs in XS, normal(9, 1, N):
        assert_close(run(proto, xs)[0], rnn.apply(model, params, xs)[1], 1e-5)
    named = to_onnx(model := WHOLE["graph"][0], random_params(model, WHOLE["graph"][1])).graph
    assert [v.name for v in (*named.input, *named.output)] == ["ids", "sound", "code", "y"]


def test_onnx_does_not_wrap_a_negative_id():
    proto = to_onnx(rnn.Embedding(7, 2), {"table": normal(7, 2)})
    with pytest.raises(Exception, match="out of data bounds"):
        run(proto, IDS - 1)


@each("model", RECURRENT | ONLY_ONNX)
@pytest.mark.parametrize(
    "options", [{}, {"lengths": True, "state": True}], ids=["bare", "streaming"]
)
def test_onnx_round_trip(model, options):
    params = random_params(model, XS)
    found, found_params = from_onnx(to_onnx(model, params, **options))
    assert found == model
    assert_close(found_params, params, 1e-12)


@each("case", cases(RECURRENT))
def test_torch_with_lengths_and_state(case):
    model, xs = case
    lengths = np.array([5, 2, int(model in NATIVE.values())])  # PyTorch's own refuse an empty row
    params, state, padded, (end, ys) = prepared(model, xs, lengths)
    module, start = to_torch(model, params), state_to("torch", model, state)
    inputs, packing = jax.tree.map(torch.tensor, padded), torch.nn.utils.rnn
    if model in NATIVE.values():
        assert isinstance(module, torch.nn.RNNBase)
        found, found_end = module(packing.pack_padded_sequence(inputs, lengths), start)
        found = packing.pad_packed_sequence(found)[0]
    else:
        found, found_end = module(inputs, start, lengths)
    as_numpy = jax.tree.map(lambda y: y.detach().numpy(), found)
    assert_close((state_from("torch", model, found_end), as_numpy), (end, ys), 1e-5)


@pytest.mark.parametrize("name", ["tagger", "graph", "merges", "tied"])
def test_a_torch_network_that_a_release_pickled_runs_as_it_did(name):
    path = pathlib.Path(__file__).parent.parent / "data" / "release_2_torch.pickle"
    module, arguments, expected = pickle.loads(path.read_bytes())[name]
    for opened in module, pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(opened(*arguments), expected)


def test_a_torch_network_trains_shares_weights_and_pickles():
    model, xs = WHOLE["graph"]
    params = random_params(model, xs)
    torch.save(to_torch(model, params), buffer := io.BytesIO())
    module = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    module(jax.tree.map(torch.tensor, xs))[0]["y"].sum().backward()
    expected = jax.grad(lambda p: rnn.apply(model, p, xs)[1]["y"].sum())(params)
    embedding, lstm = module.layers
    found = embedding.weight.grad.numpy(), lstm.weight_hh_l0.grad.numpy().T
    assert_close(found, (expected["words"]["table"], expected["a"]["w_h"]), 1e-5)


def test_a_torch_network_checks_its_arguments_and_tells_equal_weights_apart():
    nodes = {"a": (rnn.Elman(2), "x"), "b": (rnn.Elman(2, activation="relu"), "x")}
    model = rnn.Graph(nodes, ("a", "b"))
    params = dict.fromkeys(nodes, jax.device_get(random_params(rnn.Elman(2), XS)))
    module, xs = to_torch(model, params), torch.tensor(XS)
    found = tuple(y.detach().numpy() for y in module({"x": xs})[0])
    assert_close(found, rnn.apply(model, params, {"x": XS})[1], 1e-5)
    with pytest.raises(ValueError, match=r"xs must hold \['x'\]"):
        module({"y": xs})
    with pytest.raises(ValueError, match="lengths must lie between"):
        module({"x": xs}, lengths=[1, 2, -1])
    with pytest.raises(ValueError, match=r"lengths must have shape \[B\] = \(3,\)"):
        module({"x": xs}, lengths=[1])
    with pytest.raises(ValueError, match=r"xs must hold \[T, B, features\]"):
        module({"x": xs[:, 0]})
    with pytest.raises(ValueError, match=r"state must hold tensors of the shapes \[\(2, 3, 2\)\]"):
        module({"x": xs}, torch.ones(3, B, 2))


TAGGER = rnn.Stack([rnn.Embedding(7, 3), rnn.LSTM(4), rnn.GRU(4), rnn.Dense(2)])


@pytest.mark.parametrize(
    ("table", "others"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float64", "float32")]
)
def test_any_precision_is_exported_as_float32(table, others):
    params = random_params(TAGGER, IDS, dtype=jnp.dtype(others))
    params["0"]["table"] = normal(7, 3).astype(jnp.dtype(table))
    in_float32 = jax.tree.map(lambda array: np.asarray(array, np.float32), params)
    expected = rnn.apply(TAGGER, in_float32, IDS)[1]
    by_torch = to_torch(TAGGER, params)(torch.tensor(IDS))[0].detach().numpy()
    for found in run(to_onnx(TAGGER, params), IDS)[0], by_torch:
        assert found.dtype == np.float32
        assert_close(found, expected, 1e-5)


@pytest.mark.usefixtures("x64")
def test_in_64_bit_mode_one_float64_array_makes_the_whole_export_float64():
    params = random_params(TAGGER, IDS, dtype=jnp.float32) | {"0": {"table": normal(7, 3)}}
    found = to_torch(TAGGER, params)(torch.tensor(IDS))[0].detach().numpy()
    assert_close(found, rnn.apply(TAGGER, jax.tree.map(np.float64, params), IDS)[1])
    assert (
        to_onnx(TAGGER, params).graph.output[0].type.tensor_type.elem_type
        == onnx.TensorProto.DOUBLE
    )


def test_a_state_in_half_precision_becomes_float32_either_way():
    model, theirs = rnn.GRU(2), torch.tensor(normal(1, B, 2)).bfloat16()
    state = state_from("torch", model, theirs)
    assert_same_bits(state, theirs[0].float().numpy())
    assert torch.equal(state_to("torch", model, state.astype(jnp.bfloat16)), theirs.float())


def test_torch_round_trip_with_dropout_and_a_projection():
    cell = BOTH(rnn.LSTM(4, projection_size=2))
    model = rnn.Stack({"0": cell, "dropout_0": rnn.Dropout(0.25), "1": cell})
    params = random_params(model, XS)
    found, found_params = from_torch(to_torch(model, params))
    assert found == model
    assert_same_bits(found_params, params)


def test_every_activation_of_a_dense():
    named = [(name, *[0.3, 0.8][: len(constants(name))]) for name in rnn.activations.NAMES]
    known = [
        jax.nn.softmax,
        jax.nn.log_softmax,
        jax.nn.silu,
        jax.nn.mish,
        jnp.exp,
        jnp.tanh,
        jax.nn.relu,
    ]
    nodes = {str(i): (rnn.Dense(9, activation=a), "input") for i, a in enumerate([*named, *known])}
    model = rnn.Graph(nodes, tuple(nodes))
    params = random_params(model, XS)
    expected = list(rnn.apply(model, params, 2 * XS)[1])
    assert_close(run(to_onnx(model, params), 2 * XS), expected, 1e-5)
    found = to_torch(model, params)(torch.tensor(2 * XS))[0]
    assert_close([y.detach().numpy() for y in found], expected, 1e-5)


def constants(name):
    for given in [], [1], [1, 1]:
        try:
            return rnn.activations.parse((name, *given))[1]
        except ValueError:
            continue


@pytest.mark.parametrize(
    ("exporters", "layer", "cause"),
    [
        ([to_torch], rnn.LSTM(2, peepholes=True), "peepholes=True"),
        ([to_torch], rnn.GRU(2, reset_after=False), "reset_after=False"),
        ([to_torch], rnn.GRU(2, activation="relu"), "activation='relu'"),
        ([to_torch], rnn.GRU(2, recurrent_dropout=0.1), "recurrent_dropout=0.1"),
        ([to_torch], rnn.LSTM(2, projection_size=2), "projection_size=2"),
        ([to_onnx], rnn.Elman(2, activation=jax.scipy.special.gammaln), "uses lgamma"),
        ([to_torch], rnn.Repeat(rnn.GRU(2), 2), ""),
        ([to_torch], graph.Reshape([1, 2]), ""),
        ([to_torch], rnn.LSTM(2, peepholes="all"), "peepholes='all'"),
        ([to_torch], rnn.LSTM(2, cell_clip=1.0), "cell_clip=1.0"),
        ([to_torch], rnn.LSTM(2, layer_norm=True), "layer_norm=True"),
        (
            [to_torch],
            rnn.LSTM(2, gate_activations=["sigmoid", "tanh"] * 2),
            "gate_activations",
        ),
        ([to_torch], rnn.LSTM(2, output_activation="gelu"), "output_activation"),
        ([to_torch], rnn.Dense(2, activation=jnp.sin), "activation="),
        ([to_torch], rnn.Zoneout(rnn.GRU(2), 0.1), ""),
    ],
)
def test_what_the_target_lacks_is_named(exporters, layer, cause):
    model = rnn.Stack({"low": rnn.GRU(2), "odd": layer})
    for export in exporters:
        with pytest.raises(ValueError, match=f"{type(layer).__name__} 'odd'.*{cause}"):
            export(model, random_params(model, XS))


def test_params_that_do_not_fit_are_refused():
    model = rnn.Stack([rnn.GRU(2), rnn.GRU(2)])
    with pytest.raises(ValueError, match=r"params\['1'\]\['w_x'\] expects 3 input features"):
        to_onnx(model, dict.fromkeys("01", random_params(rnn.GRU(2), XS)))
    with pytest.raises(ValueError, match=r"params\['w'\] must be real"):
        to_torch(rnn.Dense(1, bias=False), {"w": [[1j]]})
