"""onnxruntime's fused LSTM and GRU operators, on a CPU. It does not train."""

import logging
import pathlib
import tempfile

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from benchmarks.runners import Runner
from benchmarks.workloads import Workload

# The positions of ONNX's gates (i, o, f, g and z, r, n) in jaxrnn's order.
GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}


def _node_weights(kind: str, directions: list[dict]) -> list[np.ndarray]:
    def reordered(array):
        blocks = np.split(array.T, len(GATE_ORDER[kind]))
        return np.concatenate([blocks[i] for i in GATE_ORDER[kind]])

    def biases(p):
        b_n = p.get("b_n", p["b"][:0])
        return np.concatenate([reordered(p["b"]), np.pad(b_n, (len(p["b"]) - len(b_n), 0))])

    matrices = [np.stack([reordered(p[name]) for p in directions]) for name in ("w_x", "w_h")]
    return [*matrices, np.stack([biases(p) for p in directions])]


def feeds_of(workload: Workload) -> dict[str, np.ndarray]:
    return {"x0": workload.xs} | ({"lengths": workload.lengths} if workload.ragged else {})


def model_of(workload: Workload, head: dict | None = None) -> ModelProto:
    """`head` holds the params of a `Dense` after the last layer."""
    feeds = feeds_of(workload)
    settings = {"hidden_size": workload.hidden}
    settings |= {"direction": "bidirectional"} if workload.ragged else {}
    settings |= {"linear_before_reset": 1} if workload.kind == "GRU" else {}
    nodes, constants = [], {"joined": np.array([workload.num_steps, workload.batch, -1])}
    for k, directions in enumerate(workload.by_layer(workload.params)):
        names = [f"w{k}", f"r{k}", f"b{k}"]
        constants |= zip(names, _node_weights(workload.kind, directions), strict=True)
        inputs = [f"x{k}", *names, *list(feeds)[1:]]
        nodes.append(helper.make_node(workload.kind, inputs, [f"y{k}"], **settings))
        if workload.ragged:
            nodes.append(helper.make_node("Transpose", [f"y{k}"], [f"t{k}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "joined"], [f"x{k + 1}"]))
    if head:
        constants |= head
        nodes.append(helper.make_node("MatMul", [nodes[-1].output[0], "w"], ["product"]))
        nodes.append(helper.make_node("Add", ["product", "b"], ["head"]))

    graph = helper.make_graph(
        nodes,
        workload.name,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def step_model_of(workload: Workload) -> ModelProto:
    """One LSTM node, which takes and gives its state."""
    model, shape = model_of(workload), (1, workload.batch, workload.hidden)
    graph, lstm = model.graph, model.graph.node[0]
    lstm.input.extend(["", "h", "c"])
    lstm.output[:] = ["", "new_h", "new_c"]
    del graph.node[1:], graph.output[:], graph.initializer[0]
    for values, names in (graph.input, ("h", "c")), (graph.output, ("new_h", "new_c")):
        values.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names)
    return model


def quantized(model: ModelProto, per_channel: bool = False) -> ModelProto:
    """With onnxruntime's dynamic int8 LSTM."""
    logging.disable(logging.WARNING)  # it advises steps that only other operators gain from
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, path := pathlib.Path(folder, "int8.onnx"), per_channel=per_channel)
        return onnx.load(path)


def session_of(model: ModelProto, num_threads: int = 0) -> onnxruntime.InferenceSession:
    """With no `num_threads`, it uses every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads
    # Otherwise its idle threads would slow the next runner.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def build(workload: Workload) -> Runner | None:
    if jax.default_backend() != "cpu":
        return None
    session, feeds = session_of(model_of(workload)), feeds_of(workload)
    return Runner(lambda: session.run(None, feeds)[0])
