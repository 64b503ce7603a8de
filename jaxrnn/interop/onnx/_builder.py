"""Collects the nodes, constants, inputs and outputs of an ONNX graph."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrnn._core.extras import require

_OPSET, _IR_VERSION = 17, 8  # old enough for old runtimes
_MAX_BYTES = 2**31 - 2**20


@dataclasses.dataclass
class Body:
    inputs: list[str]
    outputs: list[Any] = dataclasses.field(default_factory=list)
    graph: Any = None


class Builder:
    def __init__(self) -> None:
        self._onnx, self._numbers = require("onnx"), itertools.count()
        # The nodes of the graph and of the open subgraph, by what they compute.
        self._scopes: list[dict[Any, Any]] = [{}]
        self._constants: dict[tuple[Any, ...], Any] = {}  # by content: shared weights are kept once
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: Any, shape: list[Any]) -> str:
        self._inputs.append(self._declared(name, dtype, shape))
        return name

    def output(self, name: str, source: Any, dtype: Any, shape: list[Any]) -> None:
        self._outputs.append(self._declared(name, dtype, shape))
        self._scopes[0][name] = self._onnx.helper.make_node(
            "Identity", [self._name(source)], [name]
        )

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.node(kind, list(inputs), 1, **attributes)[0]

    def cast(self, x: Any, dtype: Any) -> str:
        return self.op("Cast", x, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def node(self, kind: str, inputs: list[Any], num_outputs: int, **attributes: Any) -> list[str]:
        """An input is a name, or else a constant: a NumPy array, or a list of int64."""
        sources, name = list(map(self._name, inputs)), f"/{kind}_{next(self._numbers)}"
        key = name if "body" in attributes else (kind, *sources, repr(attributes))
        if (node := next((own[key] for own in self._scopes if key in own), None)) is None:
            outputs = [f"{name}:{number}" for number in range(num_outputs)]
            node = self._onnx.helper.make_node(kind, sources, outputs, name, **attributes)
            self._scopes[-1][key] = node
        return list(node.output)

    @contextlib.contextmanager
    def body(self, input_dtypes: list[Any], output_dtypes: list[Any]) -> Iterator[Body]:
        """Collects the nodes added in this context into a subgraph, which can read outer values."""
        helper = self._onnx.helper

        def declared(names: list[str], dtypes: list[Any]) -> list[Any]:
            kinds = [helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in dtypes]
            return list(map(helper.make_tensor_value_info, names, kinds, [None] * len(names)))

        self._scopes.append({})
        yield (body := Body([f"/given_{next(self._numbers)}" for _ in input_dtypes]))
        names = [f"/result_{next(self._numbers)}" for _ in body.outputs]
        copies = zip(map(self._name, body.outputs), names, strict=True)
        nodes = [
            *self._scopes.pop().values(),
            *(helper.make_node("Identity", [x], [y]) for x, y in copies),
        ]
        inputs, outputs = declared(body.inputs, input_dtypes), declared(names, output_dtypes)
        body.graph = helper.make_graph(_needed(nodes, set(names)), "step", inputs, outputs)

    def model(self) -> Any:
        helper, used = self._onnx.helper, {output.name for output in self._outputs}
        nodes = _needed(list(self._scopes[0].values()), used)
        constants = [constant for constant in self._constants.values() if constant.name in used]
        if (size := sum(len(constant.raw_data) for constant in constants)) > _MAX_BYTES:
            raise ValueError(
                f"the weights take {size:,} bytes, and an ONNX model holds at most 2 GB"
            )
        model = helper.make_model(
            helper.make_graph(nodes, "jaxrnn", self._inputs, self._outputs, constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jaxrnn",
        )
        try:
            self._onnx.checker.check_model(model, full_check=True)
        except (
            self._onnx.checker.ValidationError,
            self._onnx.shape_inference.InferenceError,
        ) as error:
            raise ValueError(f"the export would not be a valid ONNX model: {error}") from None
        return model

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            name = f"/constant_{len(self._constants)}"
            self._constants[key] = self._onnx.numpy_helper.from_array(array, name)
        return str(self._constants[key].name)

    def _declared(self, name: str, dtype: Any, shape: list[Any]) -> Any:
        taken = [value.name for value in self._inputs + self._outputs]
        if not name or name.startswith("/") or name in taken:
            raise ValueError(f"ONNX needs another name for the input or output {name!r}")
        helper = self._onnx.helper
        sizes = [n if n is None or isinstance(n, str) else int(n) for n in shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
        )


def _needed(nodes: list[Any], used: set[str]) -> list[Any]:
    """The nodes that the `used` values depend on. It adds what they read to that set."""
    needed = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            needed.append(node)
            inner = (inner for attribute in node.attribute for inner in attribute.g.node)
            used.update(*(reader.input for reader in (node, *inner)))
    return needed[::-1]
