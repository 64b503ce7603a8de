"""`from_onnx` against onnxruntime, on nodes built here and on PyTorch's exports."""

import os
import pathlib
import warnings

import numpy as np
import pytest
from optional import require
from support import assert_close, assert_same_bits, normal, random_params

import jaxrnn as rnn
from jaxrnn.interop import from_onnx, from_torch, state_from, state_to

onnx, runtime = require("onnx"), require("onnxruntime")
helper, make_node = onnx.helper, onnx.helper.make_node
T, B, N, H = 5, 3, 2, 4
OLDER_FILES = pathlib.Path(__file__).parent.parent / "data" / "older_files"
XS, LENGTHS = normal(T, B, N), np.array([3, 5, 1], np.int32)
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def tensors(**arrays):
    return [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]


def graph_of(nodes, inputs, outputs, arrays):
    def typed(name):
        return helper.make_tensor_value_info(name, {"lens": 6, "flag": 9}.get(name, 1), None)

    return helper.make_graph(
        nodes, "g", [*map(typed, inputs)], [*map(typed, outputs)], tensors(**arrays)
    )


def model_of(nodes, inputs, outputs, arrays):
    graph = graph_of(nodes, inputs, outputs, arrays)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def declared(proto, *shape):
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, shape))
    return proto


def weights(kind, ways=1, width=N, tag=""):
    rows, seed = GATES[kind] * H, len(tag) + sum(map(ord, tag))
    shapes = {"W": (rows, width), "R": (rows, H), "B": (2 * rows,)}
    return {name + tag: normal(ways, *shape, seed=seed) / 2 for name, shape in shapes.items()}


def node_of(kind, x="x", tag="", more=(), outputs=None, **options):
    inputs = [x, *(name + tag for name in "WRB"), *more]
    return make_node(kind, inputs, outputs or ["y" + tag], hidden_size=H, **options)


def run(proto, **feeds):
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    return runtime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def merged(y):
    return y.swapaxes(1, 2).reshape(T, B, -1)


def check_node(kind, bias=True, peepholes=False, **options):
    ways = 2 if options.get("direction") == "bidirectional" else 1
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    arrays = weights(kind, ways) | ({"P": normal(ways, 3 * H)} if peepholes else {})
    outputs = ["y", *(f"new_{s}" for s in states)]
    node = node_of(kind, more=["lens", *states, *["P"] * peepholes], outputs=outputs, **options)
    node.input[3] = "B" if bias else ""
    proto = model_of([node], ["x", "lens", *states], outputs, arrays)
    start = {name: normal(ways, B, H, seed=i) / 2 for i, name in enumerate(states)}
    y, *end = run(proto, x=XS, lens=LENGTHS, **start)

    model, params = from_onnx(proto)
    state = state_from("onnx", model, list(start.values()))
    state, ys = rnn.apply(model, params, XS, state=state, lengths=LENGTHS)
    assert_close((ys, state_to("onnx", model, state)), (merged(y), end), 1e-5)
    return model, params


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"peepholes": True}),
        ("LSTM", {"bias": False}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {}),
    ],
    ids=str,
)
def test_every_operator_and_direction(kind, options, direction):
    check_node(kind, direction=direction, **options)


@pytest.mark.parametrize(
    ("kind", "names", "alpha", "beta"),
    [
        (
            "LSTM",
            "HardSigmoid Elu Softsign Sigmoid ScaledTanh Affine",
            [0.3, 0.7, 0.9, 0.5],
            [0.4, 0.6, 0.1],
        ),
        ("LSTM", "HardSigmoid LeakyRelu Elu Softsign Relu Tanh", None, None),
        ("GRU", "Sigmoid ThresholdedRelu Softsign LeakyRelu", [0.2, 0.3], None),
        ("RNN", "Softplus LeakyRelu", [0.3], None),
        ("RNN", "Relu HardSigmoid", None, None),
    ],
)
def test_every_activation_with_constants_given_or_not(kind, names, alpha, beta):
    options = {"activation_alpha": alpha, "activation_beta": beta, "activations": names.split()}
    check_node(kind, direction="bidirectional", **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"clip": 0.4, "peepholes": True}),
        ("LSTM", {"input_forget": 1, "peepholes": True}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("GRU", {"clip": 0.4}),
        ("RNN", {"clip": 0.4}),
    ],
    ids=str,
)
def test_clip_and_input_forget(kind, options, tmp_path):
    model, params = check_node(kind, **options)
    rnn.save(tmp_path / "ours", model, params)
    assert (
        rnn.load(tmp_path / "ours")[0] == from_onnx(rnn.interop.to_onnx(model, params))[0] == model
    )


@pytest.mark.parametrize("kind", GATES)
def test_layout_1(kind):
    """Against ONNX's reference, since onnxruntime lacks this layout."""
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    node = node_of(kind, more=["", *states], outputs=["y", "new_h"], layout=1)
    proto = model_of([node], ["x", *states], ["y", "new_h"], weights(kind))
    start = {name: normal(B, 1, H, seed=i) for i, name in enumerate(states)}
    evaluator = require("onnx.reference").ReferenceEvaluator(proto)
    y, h = evaluator.run(None, {"x": XS.swapaxes(0, 1), **start})

    model, params = from_onnx(proto)
    with pytest.raises(ValueError, match="time_major"):
        rnn.apply(model, params, XS.swapaxes(0, 1))
    state = state_from("onnx_layout_1", model, list(start.values()))
    state, ys = rnn.apply(model, params, XS.swapaxes(0, 1), state=state, time_major=False)
    assert_close((ys, state_to("onnx_layout_1", model, state)[0]), (y[:, :, 0], h), 1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "export"),
    [
        ("LSTM", {"bidirectional": True}, {"dynamo": False, "do_constant_folding": False}),
        (
            "GRU",
            {"bidirectional": True, "batch_first": True},
            {"dynamo": False, "opset_version": 11},
        ),
        ("RNN", {"nonlinearity": "relu"}, {"dynamo": False, "keep_initializers_as_inputs": True}),
        ("LSTM", {"bidirectional": True}, {"dynamo": True, "verbose": False}),
    ],
    ids=["unfolded", "opset_11", "as_inputs", "dynamo"],
)
def test_pytorchs_exports_among_other_layers(tmp_path, kind, options, export):
    torch = require("torch")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = (
                torch.nn.Linear(7, N),
                getattr(torch.nn, kind)(N, H, 3, **options),
            )

        def forward(self, xs):
            return self.rnn(self.embed(xs))[0].softmax(-1)

    tagger = Tagger().eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(tagger, (torch.ones(9, 2, 7),), tmp_path / "m.onnx", **export)
    with pytest.raises(ValueError, match=r"operators \['Add', 'MatMul', 'Softmax'\]") as refusal:
        from_onnx(tmp_path / "m.onnx")
    model, params = from_onnx(tmp_path / "m.onnx", name=str(refusal.value).split("'")[-2])
    expected_model, expected = from_torch(tagger.rnn)
    assert model == expected_model
    assert_same_bits(params, expected)


def exported(forward, path, *more, options=(), **export):
    """`forward(lstm, xs)` as PyTorch exports it, for an input of shape [9, 2, N]."""
    torch = require("torch")
    torch.manual_seed(0)
    module = type("Net", (torch.nn.Module,), {"forward": lambda m, *a: forward(m.lstm, *a)})()
    module.lstm = torch.nn.LSTM(N, H, **dict(options))
    with warnings.catch_warnings(action="ignore"):
        example = torch.ones(9, 2, N), *map(torch.tensor, more)
        torch.onnx.export(
            module, example, path, dynamo=False, input_names=["x", "lens"][: len(example)], **export
        )
    return onnx.load(path)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda lstm, xs: lstm(xs)[1][0][-1].tanh(), "'Tanh'"),
        (lambda lstm, xs: lstm(xs)[1][1][-1], "only a part of the final state"),
        (lambda lstm, xs: ((found := lstm(xs))[0], found[1][0].exp()), "'Exp'"),
        (lambda lstm, xs: ((found := lstm(xs))[0], found[1][0][..., 1:]), "selects"),
        (lambda lstm, xs: lstm(xs.long().float())[0], "'Cast'"),
        (lambda lstm, xs: lstm(xs.reshape(2, 9, N))[0], "'Reshape'"),
        (lambda lstm, xs: lstm(xs)[0].reshape(2, 9, H), "'Reshape'"),
        (lambda lstm, xs: lstm(xs)[0][0], "'Gather'"),
        (lambda lstm, xs: lstm(xs)[0].flip(2), "reorders features"),
        (lambda lstm, xs: lstm(xs)[0].transpose(0, 1), "axes in another order"),
        (lambda lstm, xs: lstm(xs.permute(0, 2, 1))[0], r"input is not \[T, B, I\]"),
        (lambda lstm, xs: lstm(xs.flip(1))[0], "a reordering"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_work_on_the_final_state_or_disguised_as_layout_is_refused(forward, cause, tmp_path):
    proto = exported(forward, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match=f"{cause}.* pass name='/lstm/LSTM'"):
        from_onnx(proto)
    assert from_onnx(proto, name="/lstm/LSTM")[0] == rnn.LSTM(H)


def packed(lstm, xs, lengths):
    utils = require("torch").nn.utils.rnn
    ys, _ = lstm(utils.pack_padded_sequence(xs, lengths, batch_first=True))
    return utils.pad_packed_sequence(ys, batch_first=True)[0]


@pytest.mark.parametrize(
    ("forward", "is_two_way"),
    [
        (lambda lstm, xs: lstm(xs), True),
        (lambda lstm, xs: (ys := lstm(xs)[0])[..., :H] + ys[..., H:], True),
        (lambda lstm, xs: require("torch").cat(lstm(xs)[1][0][-2:].unbind(), 1), True),
        (lambda lstm, xs: lstm(xs)[0][:, -1], False),
        (packed, True),
    ],
    ids=["plain", "summed", "final_states", "last_step", "packed"],
)
def test_a_batch_first_export_asks_for_time_major(forward, is_two_way, tmp_path):
    options = {"num_layers": 2, "batch_first": True, "bidirectional": is_two_way}
    more, axes = [[2] * 9] * (forward is packed), {"x": {0: "B", 1: "T"}, "lens": {0: "B"}}
    proto = exported(forward, tmp_path / "m.onnx", *more, options=options, dynamic_axes=axes)
    xs, lengths = XS.swapaxes(0, 1), np.array([5, 3, 1]) if more else None
    expected = run(proto, x=xs, **{"lens": lengths} if more else {})[0]
    arguments, given = (*from_onnx(proto), xs), {"lengths": lengths, "time_major": False}
    with pytest.raises(ValueError, match="time_major"):
        rnn.apply(*arguments)
    if expected.ndim == 3:
        assert_close(rnn.apply(*arguments, **given)[1], expected, 1e-5)
    else:
        assert_close(rnn.last_output(*arguments, **given), expected, 1e-5)


def two_layers(*between, lower=None, upper=None, **arrays):
    """A bidirectional GRU that gives "y", the nodes that make "x2" of it, and an LSTM."""
    nodes = [node_of("GRU", **{"direction": "bidirectional", "name": "low"} | (lower or {}))]
    nodes += [*between, node_of("LSTM", "x2", "2", name="high", **upper or {})]
    arrays = weights("GRU", 2) | weights("LSTM", 1, 2 * H, "2") | arrays
    return model_of(nodes, ["x", "lens"], ["y2"], arrays)


def relaid(perm, result="x2"):
    return make_node("Transpose", ["y"], ["t"], perm=perm), make_node(
        "Reshape", ["t", "shape"], [result]
    )


@pytest.mark.parametrize("perm", [(0, 2, 1, 3), (0, 2, 3, 1)], ids=["joined", "interleaved"])
@pytest.mark.parametrize("shape", [[0, 0, -1], [T, B, 2 * H], [-1, B, 2 * H]], ids=str)
def test_nodes_joined_by_changes_of_layout_are_one_network(perm, shape):
    proto = two_layers(*relaid(perm), shape=shape)
    model, params = from_onnx(proto)
    assert_close(rnn.apply(model, params, XS)[1], merged(run(proto, x=XS, lens=LENGTHS)[0]), 1e-5)


APART = {
    "relu": two_layers(
        *relaid((0, 2, 1, 3), "r"), make_node("Relu", ["r"], ["x2"]), shape=[0, 0, -1]
    ),
    "time_and_batch_swapped": two_layers(*relaid((2, 0, 1, 3)), shape=[0, 0, -1]),
    "rows_mixed": two_layers(*relaid((0, 1, 2, 3)), shape=[T, B, -1]),
    "decoder": two_layers(
        *relaid((0, 2, 1, 3)),
        make_node("Gather", ["end", "first"], ["h"]),
        lower={"outputs": ["y", "end"]},
        upper={"more": ["", "h"]},
        shape=[0, 0, -1],
        first=[0],
    ),
}


@pytest.mark.parametrize("name", APART)
def test_other_nodes_are_separate_networks(name):
    with pytest.raises(ValueError, match=r"pick one of \['low', 'high'\]"):
        from_onnx(APART[name])
    assert from_onnx(APART[name], name="high", accept="initial_state")[0] == rnn.LSTM(H)


def test_unnamed_nodes_in_branches_with_constant_nodes_around_them():
    arrays = weights("GRU")
    constants = [make_node("Constant", [], [t.name], value=t) for t in tensors(**arrays)]

    def branch(output, **options):
        return graph_of([node_of("GRU", outputs=[output], **options)], [], [output], {})

    def proto(**options):
        choice = make_node(
            "If", ["flag"], ["y"], then_branch=branch("a"), else_branch=branch("b", **options)
        )
        return model_of([*constants, choice], ["x", "flag"], ["y"], {})

    expected = merged(run(proto(), x=XS, flag=np.array(True))[0])
    assert_close(rnn.apply(*from_onnx(proto()), XS)[1], expected, 1e-5)
    assert from_onnx(proto(direction="reverse"), name="b")[0] == rnn.Reverse(
        rnn.GRU(H, reset_after=False)
    )


def one_node(kind="LSTM", before=(), inputs=("x",), arrays=(), **options):
    return model_of(
        [*before, node_of(kind, name="n", **options)], inputs, ["y"], weights(kind) | dict(arrays)
    )


def expanded_state(value):
    before = make_node("Shape", ["x"], ["shape"]), make_node("Expand", ["h0", "shape"], ["h"])
    return one_node(before=before, more=["", "h"], arrays={"h0": np.full((1, 1, H), value, "f")})


def test_a_zero_state_is_no_reason_to_refuse():
    assert from_onnx(expanded_state(0))[0] == rnn.LSTM(H)


def test_a_large_zero_state_is_within_the_limit_on_memory():
    before = [make_node("Expand", ["h0", "shape"], ["h"])]
    arrays = {"h0": np.zeros((1, 9000, H), "f"), "shape": [1, 9000, H]}
    assert from_onnx(one_node(before=before, more=["", "h"], arrays=arrays))[0] == rnn.LSTM(H)


def started(*before):
    arrays = {"zero": [0], "one": [1], "last": [-1], "far": [-(2**62)], "two": [2]}
    arrays |= {"swap": [1, 0], "zeros": np.zeros((1, B, H), "f")}
    return one_node(before=before, inputs=["x", "s"], more=["", "h"], arrays=arrays)


def branches(*names):
    return {
        f"{way}_branch": onnx.helper.make_graph(
            [make_node("Identity", [name], [way])], way, [], [onnx.ValueInfoProto(name=way)]
        )
        for way, name in zip(("then", "else"), names, strict=True)
    }


def test_a_state_may_be_split_among_layers_only_in_order():
    def two(first, second):
        nodes = [
            make_node("Split", ["s"], ["a", "b"]),
            make_node("RNN", ["x", "W", "R", "", "", first], ["low"], hidden_size=H),
            make_node("Squeeze", ["low", "one"], ["between"]),
            make_node("RNN", ["between", "R", "R", "", "", second], ["y"], hidden_size=H),
        ]
        return model_of(
            nodes, ["x", "s"], ["y"], {"W": normal(1, H, N), "R": normal(1, H, H), "one": [1]}
        )

    assert len(from_onnx(two("a", "b"))[1]) == 2
    with pytest.raises(ValueError, match=r"reorders the layers.*accept=\['initial_state'\]"):
        from_onnx(two("b", "a"))


DIFFERENT = [
    ("sequence_lens", one_node(more=["fixed"], arrays={"fixed": LENGTHS})),
    ("sequence_lens", one_node(more=["fixed"], arrays={"fixed": np.int32([4, 4, 4])})),
    (
        "sequence_lens",
        one_node(before=[make_node("Abs", ["lens"], ["n"])], inputs=["x", "lens"], more=["n"]),
    ),
    ("initial_state", started(make_node("Tanh", ["s"], ["h"]))),
    ("initial_state", started(make_node("Slice", ["x", "zero", "one", "zero"], ["h"]))),
    ("initial_state", started(make_node("Slice", ["s", "last", "far", "two", "last"], ["h"]))),
    ("initial_state", started(make_node("Slice", ["s", "last", "far", "zero", "last"], ["h"]))),
    ("initial_state", started(make_node("Gather", ["s", "swap"], ["h"]))),
    ("initial_state", started(make_node("Gather", ["swap", "s"], ["h"]))),
    ("initial_state", started(make_node("Transpose", ["s"], ["h"], perm=[0, 2, 1]))),
    ("initial_state", started(make_node("Concat", ["s", "zeros"], ["h"], axis=0))),
    (
        "initial_state",
        started(
            make_node("Split", ["s"], ["a", "b"]), make_node("Concat", ["b", "a"], ["h"], axis=0)
        ),
    ),
    ("initial_state", started(make_node("If", ["s"], ["h"], **branches("s", "zeros")))),
    (
        "initial_state",
        started(
            make_node("Gather", ["s", "zero"], ["a"]),
            make_node("Cast", ["a"], ["b"], to=6),
            make_node("Cast", ["b"], ["h"], to=1),
        ),
    ),
]


@pytest.mark.parametrize(
    ("difference", "proto"), DIFFERENT, ids=lambda v: v if isinstance(v, str) else ""
)
def test_a_difference_is_refused_until_it_is_accepted(difference, proto):
    for options in {}, {"name": "n"}, {"accept": "reversed_outputs"}:
        with pytest.raises(ValueError, match=rf"LSTM 'n'.* accept=\['{difference}'\]"):
            from_onnx(proto, **options)
    assert from_onnx(proto, accept=[difference])[0] == rnn.LSTM(H)


def test_fixed_lengths_that_pad_no_row_make_no_difference():
    proto = declared(one_node(more=["fixed"], arrays={"fixed": np.int32([T] * B)}), T, B, N)
    assert_close(rnn.apply(*from_onnx(proto), XS)[1], merged(run(proto, x=XS)[0]), 1e-5)


def run_time_weights():
    proto = one_node(inputs=["x", "W"])
    del proto.graph.initializer[0]
    return proto


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (expanded_state(1), "LSTM 'n' has a fixed initial_h"),
        (one_node(more=["", "", "c"], arrays={"c": normal(1, B, H)}), "fixed initial_c"),
        (run_time_weights(), "LSTM 'n' needs a constant W"),
        (one_node(arrays={"B": normal(1, 7)}), r"B of LSTM 'n' must have shape \(1, 32\)"),
        (one_node(direction="bidirectional"), r"W of LSTM 'n' must have shape \(2,"),
        (one_node("RNN", activations=["Swish"]), "unknown activation 'Swish'"),
        (one_node("RNN", activations=["Affine"]), "no alpha or beta for its activation Affine"),
        (one_node(input_forget=1, activations=["Relu"] * 3), "input_forget"),
        (one_node(surprise=1), r"unknown attributes \['surprise'\]"),
        (one_node("GRU", input_forget=1), r"unknown attributes \['input_forget'\]"),
        (one_node("GRU", more=["", "", "", "B"]), r"\['P'\], which only an LSTM takes"),
        (
            two_layers(*relaid((0, 2, 1, 3)), upper={"more": ["lens"]}, shape=[0, 0, -1]),
            "GRU 'low' and LSTM 'high' have different sequence_lens",
        ),
        (
            one_node(
                before=[make_node("ConstantOfShape", ["s"], ["P"])],
                more=["", "", "", "P"],
                arrays={"s": [2**40]},
            ),
            "would have more than",
        ),
        (model_of([make_node("Relu", ["x"], ["y"])], ["x"], ["y"], {}), "no recurrent network"),
        ({}, "must be a ModelProto or a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_reproduced_raises(proto, cause):
    with pytest.raises(ValueError, match=cause):
        from_onnx(proto)


@pytest.mark.parametrize("name", ["back", "bisum", "bi2"])
def test_what_tf2onnx_writes(name):
    path, is_back = OLDER_FILES / f"keras2_{name}.onnx", name == "back"
    if is_back:
        with pytest.raises(ValueError, match=r"in reverse order.*accept=\['reversed_outputs'\]"):
            from_onnx(path)
    model, params = from_onnx(path, accept=["reversed_outputs"] * is_back)
    ys = rnn.apply(model, params, np.load(OLDER_FILES / "xs.npy"), time_major=False)[1]
    assert_close(ys[:, :: -1 if is_back else 1], np.load(OLDER_FILES / f"keras2_{name}.npy"), 1e-5)


def test_an_export_that_masks_its_output_with_where():
    proto = onnx.load(OLDER_FILES / "jaxrnn_streaming.onnx")
    model, params = from_onnx(proto)
    shapes = {i.name: i.type.tensor_type.shape.dim for i in proto.graph.input[2:]}
    start = {name: normal(d[0].dim_value, B, d[2].dim_value) for name, d in shapes.items()}
    state, lengths = state_from("onnx", model, list(start.values())), np.int32([3, 5, 0])
    state, ys = rnn.apply(model, params, XS, state=state, lengths=lengths)
    expected = run(proto, xs=XS, lengths=lengths, **start)
    assert_close([ys, *state_to("onnx", model, state)], expected, 1e-5)

    (less,) = (node for node in proto.graph.node if node.op_type == "Less")
    less.op_type = "LessOrEqual"
    with pytest.raises(ValueError, match="'Where'"):
        from_onnx(proto)


def flipped(source, result):
    return make_node("Slice", [source, "minus_one", "far_back", "zero", "minus_one"], [result])


def around(*nodes, **arrays):
    """The nodes give "out" of a bidirectional GRU's halves "f" and "b", or of others."""
    halves = [
        make_node("Gather", ["y", way], [name], axis=1)
        for way, name in (("first", "f"), ("second", "b"))
    ]
    own = (
        []
        if any(node.op_type == "GRU" for node in nodes)
        else [node_of("GRU", direction="bidirectional", outputs=["y", "h"]), *halves]
    )
    numbers = {
        "zero": [0],
        "one": [1],
        "minus_one": [-1],
        "far_back": [-(2**62)],
        "first": 0,
        "second": 1,
        "two": np.float32(2),
    }
    return model_of([*own, *nodes], ["x"], ["out"], (arrays or weights("GRU", 2)) | numbers)


def squeezed(source, result):
    return make_node("Squeeze", [source, "one"], [result])


UNDERSTOOD = {
    "product": around(make_node("Mul", ["b", "f"], ["out"])),
    "average": around(make_node("Add", ["f", "b"], ["s"]), make_node("Div", ["s", "two"], ["out"])),
    "halves": around(
        *(make_node("Div", [way, "two"], [way + "2"]) for way in "fb"),
        make_node("Add", ["f2", "b2"], ["out"]),
    ),
    "reduced": around(make_node("ReduceSum", ["y", "one"], ["out"], keepdims=0)),
    "backward_first": around(make_node("Concat", ["b", "f"], ["out"], axis=2)),
    "ends_summed": around(make_node("ReduceSum", ["h", "zero"], ["out"], keepdims=0)),
    "turned_twice": around(
        flipped("x", "r"),
        node_of("GRU", "r"),
        squeezed("y", "s"),
        flipped("s", "out"),
        **weights("GRU"),
    ),
    "two_forward_nodes": around(
        *(node_of("GRU"), flipped("x", "r"), node_of("GRU", "r", "2"), flipped("y2", "z")),
        *(make_node("Add", ["y", "z"], ["s"]), squeezed("s", "out")),
        **weights("GRU") | weights("GRU", tag="2"),
    ),
    "turned_between": around(
        *(node_of("GRU"), squeezed("y", "s"), flipped("s", "r"), node_of("GRU", "r", "2")),
        *(squeezed("y2", "z"), flipped("z", "out")),
        **weights("GRU") | weights("GRU", 1, H, "2"),
    ),
}


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_reversals_and_merges_around_the_nodes_are_converted(name):
    (expected,) = run(UNDERSTOOD[name], x=XS)
    arguments = *from_onnx(UNDERSTOOD[name]), XS
    found = rnn.apply(*arguments)[1] if expected.ndim == 3 else rnn.last_output(*arguments)
    assert_close(found, expected, 1e-5)


def test_directions_that_are_merged_in_another_way_are_refused():
    proto = around(make_node("Sub", ["f", "b"], ["out"]))
    with pytest.raises(ValueError, match=r"operators \['Sub'\]"):
        from_onnx(proto)
    nodes = [make_node(kind, ["f", "b"], [kind]) for kind in ("Add", "Mul")]
    with pytest.raises(ValueError, match="merges the directions of 'y' in several ways"):
        from_onnx(around(*nodes, make_node("Max", ["Add", "Mul"], ["out"])), name="y")


@pytest.mark.parametrize("axis", [0, 2], ids=["instance_norm", "layer_norm"])
def test_a_norm_after_two_directions_is_no_merge(axis):
    proto = around(
        make_node("Concat", ["f", "b"], ["both"], axis=2),
        make_node("ReduceMean", ["both"], ["mean"], axes=[axis]),
        make_node("Sub", ["both", "mean"], ["out"]),
    )
    assert from_onnx(proto, name="y")[0] == rnn.Bidirectional(rnn.GRU(H, reset_after=False))


def test_an_exported_residual_is_refused_unless_its_cell_is_named():
    model = rnn.Residual(rnn.GRU(N))
    proto = rnn.interop.to_onnx(model, random_params(model, XS))
    with pytest.raises(ValueError, match=r"operators \['(Add|Sum)'\]") as refusal:
        from_onnx(proto)
    assert from_onnx(proto, name=str(refusal.value).split("'")[-2])[0] == rnn.GRU(N)


@pytest.mark.parametrize("place", ["inside", "inside_one", "after"])
def test_a_head_inside_or_after_a_branch_is_refused(place):
    def branch(tag, has_head):
        head = make_node("Relu" if has_head else "Identity", [tag], [tag + "2"])
        return graph_of([node_of("GRU", outputs=[tag]), head], [], [tag + "2"], {})

    branches = branch("a", place != "after"), branch("b", place == "inside")
    choice = make_node("If", ["flag"], ["y"], then_branch=branches[0], else_branch=branches[1])
    head = make_node("Relu" if place == "after" else "Identity", ["y"], ["out"])
    proto = model_of([choice, head], ["x", "flag"], ["out"], weights("GRU"))
    with pytest.raises(ValueError, match="'Relu'"):
        from_onnx(proto)
    assert from_onnx(proto, name="a")[0] == rnn.GRU(H, reset_after=False)


class Chain:
    """A graph from x [T, B, N], built one operator at a time."""

    def __init__(self):
        self.nodes, self.arrays, self.last, self.width = [], {}, "x", N

    def op(self, kind, *inputs, **options):
        """An input is a name, or else a constant."""
        name, names = f"v{len(self.nodes)}", []
        for number, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{name}_{number}")
            if not isinstance(given, str):
                self.arrays[names[-1]] = np.float32(given) if isinstance(given, float) else given
        self.nodes.append(make_node(kind, names, [name], **options))
        return name

    def then(self, change):
        self.last = change(self.op, self.last)
        return self

    def layer(self, kind="GRU", direction="forward"):
        ways = 1 + (direction == "bidirectional")
        arrays = weights(kind, ways, self.width, "w" * len(self.nodes)).values()
        y = self.op(kind, self.last, *arrays, hidden_size=H, direction=direction)
        self.last = self.op("Reshape", self.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
        self.width = ways * H
        return self

    def model(self):
        proto = declared(model_of(self.nodes, ["x"], [], self.arrays), "T", "B", N)
        proto.graph.output.append(onnx.ValueInfoProto(name=self.last))
        return proto


def size_of(op, x, axis):
    return op("Gather", op("Shape", x), [axis])


def in_a_branch(op, x):
    def branch(kind):
        return graph_of([make_node(kind, [x], [x + kind])], [], [x + kind], {})

    is_long = op("Greater", size_of(op, x, 0), [100])
    return op("If", is_long, then_branch=branch("Neg"), else_branch=branch("Identity"))


def in_a_scan(op, x):
    body = graph_of([make_node("Relu", [x + "t"], [x + "u"])], [x + "t"], [x + "u"], {})
    return op("Scan", x, body=body, num_scan_inputs=1)


def turned(op, x, axis=0):
    return op("Slice", x, [-1], [-(2**62)], [axis], [-1])


def rows_for_steps(op, x):
    return op("Reshape", x, op("Gather", op("Shape", x), [1, 0, 2]))


ALLOWED = {
    "wider": lambda op, x: op("Cast", op("Cast", x, to=11), to=1),
    "dropout": lambda op, x: op("Dropout", x),
    "all_steps": lambda op, x: op("Slice", x, [0], [2**62], [0]),
    "own_shape": lambda op, x: op("Reshape", x, op("Shape", x)),
    "new_axis": lambda op, x: op("Squeeze", op("Unsqueeze", x, [-2]), [2]),
    "turned": turned,
    "turned_by_lengths": lambda op, x: op(
        "ReverseSequence", x, op("Expand", size_of(op, x, 0), size_of(op, x, 1))
    ),
}
# Most of these change nothing in a sequence that is short, small or positive.
UNSUPPORTED = {
    "leaky": lambda op, x: op("Max", x, op("Mul", x, 0.1)),
    "floor": lambda op, x: op("Max", x, 0.0),
    "ceiling": lambda op, x: op("Min", x, 0.9),
    "clip": lambda op, x: op("Clip", x, -50.0, 50.0),
    "tiny_offset": lambda op, x: op("Add", x, 1e-4),
    "halved": lambda op, x: op("Mul", x, 0.5),
    "doubled": lambda op, x: op("Add", x, x),
    "first_steps": lambda op, x: op("Slice", x, [0], [100], [0]),
    "last_steps": lambda op, x: op("Slice", x, [-100], [2**62], [0]),
    "last_steps_turned": lambda op, x: op("Slice", x, [-1], [-100], [0], [-1]),
    "first_rows": lambda op, x: op("Slice", x, [0], [8], [1]),
    "partly_turned": lambda op, x: op("ReverseSequence", x, op("Expand", [5], size_of(op, x, 1))),
    "rows_turned": lambda op, x: turned(op, x, 1),
    "rows_for_steps": rows_for_steps,
    "fixed_rows": lambda op, x: op("Reshape", x, [-1, 3, 0]),
    "integers": lambda op, x: op("Cast", op("Cast", x, to=6), to=1),
    "halves": lambda op, x: op("Cast", op("Cast", x, to=10), to=1),
    "masked": lambda op, x: op("Where", op("Greater", x, 0.0), x, 0.0),
    "training": lambda op, x: op("Dropout", x, 0.5, np.array(True)),
    "branch": in_a_branch,
    "scan": in_a_scan,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_operator_is_refused_before_between_and_after(name):
    change = UNSUPPORTED[name]
    for chain in (
        Chain().then(change).layer(),
        Chain().layer().then(change).layer(),
        Chain().layer().then(change),
    ):
        with pytest.raises(ValueError, match="name="):
            from_onnx(chain.model())


@pytest.mark.parametrize("to", [6, 7, 9, 10, 16], ids=onnx.TensorProto.DataType.Name)
def test_a_final_cast_that_loses_digits_is_refused(to):
    with pytest.raises(ValueError, match=r"operators \['Cast'\]"):
        from_onnx(Chain().layer().then(lambda op, x: op("Cast", x, to=to)).model())


def test_random_models_match_or_are_refused():
    swap = {"swap": lambda op, x: op("Transpose", x, perm=[1, 0, 2])}
    harmless = [*(ALLOWED | swap).values(), lambda op, x: turned(op, x, 2)]
    xs, converted = normal(130, 12, N) * np.float32([1, 100]), 0
    for seed in range(count := int(os.environ.get("JAXRNN_RANDOM_MODELS", 30))):
        rng, chain = np.random.default_rng(seed), Chain()
        for has_layer in [True] * rng.integers(1, 3) + [False]:
            for _ in range(rng.integers(3)):
                chain.then(rng.choice(harmless if rng.random() < 0.85 else [*UNSUPPORTED.values()]))
            if has_layer:
                chain.layer(
                    rng.choice([*GATES]), rng.choice(["forward", "reverse", "bidirectional"])
                )
        try:
            model, params = from_onnx(proto := chain.model())
        except ValueError as error:
            assert "name=" in str(error) or "accept=" in str(error), seed
            continue
        try:
            _, found = rnn.apply(model, params, xs)
        except ValueError as error:
            assert "time_major" in str(error), seed
            _, found = rnn.apply(model, params, xs, time_major=False)
        assert_close(found, run(proto, x=xs)[0], 1e-5)
        converted += 1
    assert converted >= count // 5


@pytest.mark.parametrize("opset", [17, 11])
def test_functions_keep_their_defaults_and_their_opsets(opset):
    def function(name, nodes, version, **options):
        opsets = [helper.make_opsetid("", version), helper.make_opsetid("own", 1)]
        return helper.make_function("own", name, ["x", *"WRB"], ["out"], nodes, opsets, **options)

    def passing_on(node, name):
        node.attribute.append(helper.make_attribute_ref(name, onnx.AttributeProto.INT))
        node.attribute[-1].ref_attr_name = "after"
        return node

    # Opset 11 has the axes as an attribute, and 17 as an input.
    axes = [make_node("Constant", [], ["zero"], value_ints=[0])] * (opset == 17)
    widen = make_node(
        "Unsqueeze", ["W", *["zero"] * len(axes)], ["W1"], **{} if axes else {"axes": [0]}
    )
    gru = passing_on(
        make_node("GRU", ["x", "W1", "R", "B"], ["out"], hidden_size=H), "linear_before_reset"
    )
    inner = function(
        "Inner", [*axes, widen, gru], opset, attribute_protos=[helper.make_attribute("after", 1)]
    )
    call = passing_on(make_node("Inner", ["x", *"WRB"], ["out"], domain="own"), "after")
    arrays = weights("GRU")
    proto = model_of(
        [make_node("Outer", ["x", *"WRB"], ["y"], domain="own")],
        ["x"],
        ["y"],
        arrays | {"W": arrays["W"][0]},
    )
    proto.functions.extend([inner, function("Outer", [call], 17, attributes=["after"])])
    proto.opset_import.append(helper.make_opsetid("own", 1))
    expected = run(one_node("GRU", linear_before_reset=1), x=XS)[0]
    assert_close(rnn.apply(*from_onnx(proto), XS)[1], merged(expected), 1e-5)


@pytest.mark.parametrize("kind", ["Scan", "Loop"])
def test_a_fixed_state_that_enters_through_a_loop_is_refused(kind):
    def proto(value):
        cell = node_of("GRU", more=["", "h"], outputs=["y", "new_h"], name="n")
        inputs = (
            (["h", "x"], ["h0", "xs"]) if kind == "Scan" else (["i", "flag", "h"], ["", "", "h0"])
        )
        loop = make_node(
            kind, inputs[1], ["end", "ys"], body=graph_of([cell], inputs[0], ["new_h", "y"], {})
        )
        return model_of(
            [loop], ["xs", "x"], ["ys"], weights("GRU") | {"h0": np.full((1, B, H), value, "f")}
        )

    with pytest.raises(ValueError, match=rf"operators \['{kind}'\]"):
        from_onnx(proto(0))
    assert from_onnx(proto(0), name="n")[0] == rnn.GRU(H, reset_after=False)
    with pytest.raises(ValueError, match="GRU 'n' has a fixed initial_h"):
        from_onnx(proto(1), name="n")


@pytest.mark.parametrize("depth", [1, 3])
def test_a_quantised_model_is_refused(depth, tmp_path):
    chain = Chain()
    for _ in range(depth):
        chain.layer("LSTM")
    require("onnxruntime.quantization").quantize_dynamic(chain.model(), tmp_path / "q.onnx")
    with pytest.raises(ValueError, match=r"q\.onnx: DynamicQuantizeLSTM .* is quantized"):
        from_onnx(tmp_path / "q.onnx")


def test_a_small_file_cannot_unfold_without_limit():
    doubling = Chain().layer()
    for _ in range(40):
        doubling.then(lambda op, x: op("Concat", x, x, axis=2))
    with pytest.raises(ValueError, match="'Concat'"):
        from_onnx(doubling.model())

    def calling(*names):
        calls = [make_node(name, ["x"], [f"y{i}"], domain="own") for i, name in enumerate(names)]
        return [*calls, make_node("Neg", ["x"], ["y"])]

    for inner, cause in (
        (lambda n: [f"f{n + 1}"] * 2, "would have more than"),
        (lambda n: ["f0"], "deep"),
    ):
        proto = model_of(calling("f0"), ["x"], ["y"], {})
        for n in range(40):
            proto.functions.append(
                helper.make_function("own", f"f{n}", ["x"], ["y"], calling(*inner(n)), [])
            )
        with pytest.raises(ValueError, match=cause):
            from_onnx(proto)


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, expected = folder / "m.onnx", from_onnx(one_node())[1]
    onnx.save(one_node(), path, save_as_external_data=True, location="data", size_threshold=0)
    assert_same_bits(from_onnx(path)[1], expected)

    proto = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="in another file: pass the model's path"):
        from_onnx(proto)
    (folder / "data").rename(tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    for location in "data", "../outside", str(tmp_path / "outside"), "link":
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match=r"m\.onnx: the external data of"):
            from_onnx(path)


def test_a_damaged_file_is_named(tmp_path):
    whole = two_layers(*relaid((0, 2, 1, 3)), shape=[0, 0, -1]).SerializeToString()
    path, rng, refused = tmp_path / "m.onnx", np.random.default_rng(0), 0
    contents = [b"", b"text", whole[:-9], whole[:100]]
    for place in rng.integers(0, 300, 200):
        contents.append(whole[:place] + rng.bytes(1) + whole[place + 1 :])
    for number, content in enumerate(contents):
        path.write_bytes(content)
        try:
            from_onnx(path)
            assert number > 3  # a changed name does no harm, and ONNX has no checksum
        except ValueError as error:
            refused += str(error).startswith(f"cannot convert {path}") or -1000
    assert refused > 100
