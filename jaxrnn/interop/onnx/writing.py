"""To an ONNX model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn.interop._places import Classic, state_sizes
from jaxrnn.interop._program import Program, Step, Value, dense_activation
from jaxrnn.interop.onnx._builder import Builder
from jaxrnn.interop.onnx._cells import write_cell
from jaxrnn.layers.base import Layer
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm

# Each takes `op`, which adds a node and makes constants of numbers; then x, and its own constants.
_ACTIVATIONS: dict[str, Callable[..., str]] = {
    "none": lambda op, x: x,
    "relu": lambda op, x, a: op("LeakyRelu", x, alpha=a) if a else op("Relu", x),
    "linear": lambda op, x, a, b: op("Add", op("Mul", x, a), b),
    "sigmoid": lambda op, x: op("Sigmoid", x),
    "hard_sigmoid": lambda op, x, a, b: op("HardSigmoid", x, alpha=a, beta=b),
    "tanh": lambda op, x, a, b: op("Mul", op("Tanh", op("Mul", x, b)), a),
    "absolute": lambda op, x: op("Abs", x),
    "soft_plus": lambda op, x, a, b: op("Mul", op("Softplus", op("Mul", x, b)), a),
    "soft_sign": lambda op, x: op("Softsign", x),
    "elu": lambda op, x, a: op("Elu", x, alpha=a),
    "relun": lambda op, x, a, b: op("Min", op("LeakyRelu", x, alpha=a), b),
    "log_sigmoid": lambda op, x: op("Neg", op("Softplus", op("Neg", x))),
    "selu": lambda op, x: op("Selu", x),
    "celu": lambda op, x, a: op("Celu", x, alpha=a),
    "hard_shrink": lambda op, x, a: op("Shrink", x, lambd=a),
    "soft_shrink": lambda op, x, a: op("Shrink", x, lambd=a, bias=a),
    "tanh_shrink": lambda op, x: op("Sub", x, op("Tanh", x)),
    "threshold": lambda op, x, a, b: op("Where", op("Greater", x, a), x, b),
    "gelu": lambda op, x: op(
        "Mul", op("Mul", x, 0.5), op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)
    ),
    "hard_swish": lambda op, x: op("HardSwish", x),
    "clamp": lambda op, x, a, b: op("Clip", x, a, b),
    "softmax": lambda op, x: op("Softmax", x, axis=-1),
    "log_softmax": lambda op, x: op("LogSoftmax", x, axis=-1),
    "silu": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "mish": lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
    "exp": lambda op, x: op("Exp", x),
}


def to_onnx(model: Layer, params: PyTree, *, lengths: bool = False, state: bool = False) -> Any:
    """Exports an ONNX model, of opset 17, that computes what `apply` does without a key.

    Args:
        model: a stack or graph of `LSTM`, `GRU`, `Elman`, `Bidirectional`, `Reverse`, `Residual`,
            `Dense`, `Embedding`, `LayerNorm` and `Dropout`, joined by `Split`, `Concatenate`, `Add`
            and `Multiply`.
        params: its params. The export is float32, so for half precision it matches `apply` on the
            params cast to float32. In JAX's 64-bit mode, any float64 param makes it float64, which
            onnxruntime's LSTM cannot run.
        lengths: add the int32 input `lengths [B]`, for padded batches. A mask with holes and
            `reset` cannot be exported.
        state: add the inputs `h_0`, `c_0`, `h_1`, ... and the outputs `new_h_0`, `new_c_0`, ...,
            for streaming. Each is `[D, B, H]`, as `state_to("onnx", ...)` gives them. Without
            them, every call starts from zeros.

    Returns:
        An `onnx.ModelProto` from `xs [T, B, I]`, or int64 token ids `[T, B]`, to `ys [T, B, O]`,
            with T and B dynamic. A graph's named inputs and outputs keep their names, and a tuple
            of outputs is `ys_0`, `ys_1`, ...

    Raises:
        ValueError: for any other layer, and for what ONNX's recurrent operators lack, such as
            `projection_size`. It names the layer and the setting.

    Examples:
        >>> params = rnn.init(rnn.LSTM(8), jax.random.key(0), jnp.ones((5, 3)))
        >>> exported = rnn.interop.to_onnx(rnn.LSTM(8), params, state=True)
        >>> [given.name for given in exported.graph.input]
        ['xs', 'h_0', 'c_0']
    """
    require("onnx")
    for name, flag in ("lengths", lengths), ("state", state):
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be True or False: the exported model takes the values")
    return _Writer(Program(model, params, "ONNX"), lengths, state).finish()


class _Writer:
    def __init__(self, program: Program, has_lengths: bool, has_state: bool):
        self.builder = Builder(program.dtype)
        self.op, self.program = self.builder.op, program
        inputs = _named(program.inputs, "xs")
        self.names = {value: self.builder.input(name, *self._type(value)) for name, value in inputs}
        self.lengths = self.builder.input("lengths", np.int32, ["B"]) if has_lengths else ""
        self.states = [
            [
                (f"{part}_{number}", [len(places), "B", size])
                for part, size in zip("hc", state_sizes(places[0].cell), strict=False)
            ]
            for number, places in enumerate(program.layers if has_state else [])
        ]
        for name, shape in (entry for layer in self.states for entry in layer):
            self.builder.input(name, self.builder.dtype, shape)
        self.ends: list[list[list[str]]] = [[] for _ in program.layers]

    def finish(self) -> Any:
        for step in self.program.steps:
            results = self._write(step, *(self.names[source] for source in step.sources))
            self.names |= zip(
                step.results, [results] if isinstance(results, str) else results, strict=True
            )
        for name, value in _named(self.program.outputs, "ys"):
            self.builder.output(name, self._masked(self.names[value], value), *self._type(value))
        for entries, ends in zip(self.states, self.ends, strict=False):
            for (name, shape), parts in zip(entries, zip(*ends, strict=True), strict=True):
                end = self.op("Concat", *parts, axis=0)
                if self.lengths:  # onnxruntime would give zeros for a row with no steps
                    has_steps = self.op("Greater", self.lengths, np.int32(0))
                    end = self.op("Where", self.op("Unsqueeze", has_steps, [0, 2]), end, name)
                self.builder.output(f"new_{name}", end, self.builder.dtype, shape)
        return self.builder.model()

    def _type(self, value: Value) -> tuple[Any, list[Any]]:
        if value.is_ids:
            return np.int64, ["T", "B"]
        return self.builder.dtype, ["T", "B", value.width]

    @functools.cached_property
    def _mask(self) -> str:
        op, first = self.op, next(iter(self.names.values()))
        steps = op("Range", np.int64(0), op("Gather", op("Shape", first), np.int64(0)), np.int64(1))
        return op(
            "Less",
            op("Unsqueeze", steps, [1]),
            op("Cast", self.lengths, to=require("onnx").TensorProto.INT64),
        )

    def _masked(self, name: str, value: Value) -> str:
        if not self.lengths:
            return name
        if value.is_ids:
            return self.op("Where", self._mask, name, np.int64(0))
        return self.op("Where", self.op("Unsqueeze", self._mask, [2]), name, 0.0)

    def _write(self, step: Step, x: str, *others: str) -> str | list[str]:
        op, params = self.op, step.params[0] if step.params else {}
        match step.layer:
            case "concat":
                return op("Concat", x, *others, axis=-1)
            case "mul":
                return functools.reduce(functools.partial(op, "Mul"), others, x)
            case "sum" | "mean" as how:
                return op(how.title(), x, *others)
            case graph.Split():
                widths = [result.width for result in step.results]
                return self.builder.node("Split", [x, widths], len(widths), axis=-1)
            case Dense():
                y = op("MatMul", x, params["w"])
                name, constants = dense_activation(step, "ONNX")
                return _ACTIVATIONS[name](
                    op, op("Add", y, params["b"]) if "b" in params else y, *constants
                )
            case Embedding(vocab_size):
                ids = self._masked(x, step.sources[0])
                # Gather would wrap a negative id, but it refuses one that is too large.
                ids = op("Where", op("Less", ids, np.int64(0)), np.int64(vocab_size), ids)
                return op("Gather", params["table"], ids)
            case LayerNorm(epsilon=epsilon):
                weights = params["scale"], params["offset"]
                return op("LayerNormalization", x, *weights, epsilon=float(epsilon))
            case cell if isinstance(cell, Classic):
                y, *end = write_cell(self.builder, step, x, self.lengths, self._start(step))
                self.ends[step.place[0]].append(end)
                return y
        return x  # Dropout

    def _start(self, step: Step) -> list[str]:
        number, first = step.place
        names = [name for name, _ in self.states[number]] if self.states else []
        if len(step.params) == len(self.program.layers[number]):
            return names
        return [self.op("Gather", name, [first]) for name in names]


def _named(tree: Any, default: str) -> list[tuple[str, Value]]:
    named = []
    for path, value in jax.tree.leaves_with_path(tree):
        parts = [str(getattr(key, "key", getattr(key, "idx", ""))) for key in path]
        named.append(("_".join(parts if isinstance(tree, Mapping) else [default, *parts]), value))
    return named
