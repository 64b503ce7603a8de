"""One forward pass over an ONNX graph, which finds what is known about each of its values."""

import collections
import contextlib
import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrnn._core.extras import require
from jaxrnn.interop.onnx._nodes import Recurrent
from jaxrnn.interop.onnx._operators import OPERATORS
from jaxrnn.interop.onnx._rules import rearranged, selections
from jaxrnn.interop.onnx._values import Operation, Origin, Value, are_in_order, constant, opaque

_LAYOUT = "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Concat"
_COPYING = *_LAYOUT, "Cast", "CastLike", "Slice", "Gather", "Split", "Expand", "Tile"
_BROADCASTING = "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Neg", "Equal"
_FOLDED = *_COPYING, *_BROADCASTING, "ReduceSum", "ReduceMean"
_COMPUTED = frozenset([Origin("a computation", None, False)])


class Interpreter:
    """With `joins_copies`, nodes that compute the same, as in two branches, count as one."""

    def __init__(self, model: Any, folder: str | None, joins_copies: bool):
        self._onnx, self._folder, self._joins_copies = require("onnx"), folder, joins_copies
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # All work is paid for, in elements, so that a small file cannot exhaust the memory.
        parts = *model.graph.initializer, *model.graph.node, *model.functions
        self._spent, self._sizes = 0, {"": sum(part.ByteSize() for part in parts)}
        self.nodes: list[Recurrent] = []
        self.exits: list[Value] = []  # the values at which a network may end
        if (opset := _opset(model, 0)) == 0:
            raise ValueError("it is empty, truncated or not an ONNX model: it imports no operators")
        inputs = [
            opaque("", _shape(i), i.type.tensor_type.elem_type not in (6, 7))
            for i in model.graph.input
        ]
        self.outputs = self._graph(model.graph, inputs, {}, opset, {}, 0)

    def _graph(self, graph: Any, inputs: list[Value], outer: Any, *context: Any) -> list[Value]:
        names = {given.name: value for given, value in zip(graph.input, inputs, strict=False)}
        names |= {tensor.name: constant(self._array(tensor)) for tensor in graph.initializer}
        names |= {s.values.name: opaque("a sparse tensor") for s in graph.sparse_initializer}
        self._run(graph, scope := collections.ChainMap(names, outer), *context)
        self.exits += (results := [_look_up(scope, output.name) for output in graph.output])
        return results

    def _run(self, body: Any, names: Any, opset: int, given: dict[str, Any], depth: int) -> None:
        """Adds to `names` the values of a graph, or of a function that is `given` attributes."""
        if depth > 64:
            raise ValueError("its functions call one another more than 64 deep")
        shapes = {info.name: _shape(info) for info in body.value_info}
        for node in body.node:
            settings = self._settings(node.attribute, given)
            inputs = [_look_up(names, name) if name else None for name in node.input]
            kind = (
                node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
            )
            op = Operation(kind, inputs, settings, len(node.output), opset)
            self._spend(2**12 + 8 * sum(len(v.sources) + 8 for v in inputs if v))
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                own = dict.fromkeys(function.input) | dict(
                    zip(function.input, inputs, strict=False)
                )
                settings = self._settings(function.attribute_proto, {}) | settings
                self._run(function, own, _opset(function, opset), settings, depth + 1)
                results = [_look_up(own, name) for name in function.output]
            elif node.op_type in (*OPERATORS, "DynamicQuantizeLSTM", "AttnLSTM"):
                self._spend(8 * sum(value.items.size for value in inputs if value))
                results = self._recurrent(Recurrent(node, op))
            elif bodies := {k: s for k, s in settings.items() if hasattr(s, "node")}:
                results = self._control_flow(op, bodies, names, opset, given, depth + 1)
            else:
                results = self._operator(op, [shapes.get(name) for name in node.output])
            names.update(zip(node.output, results, strict=False))

    def _recurrent(self, node: Recurrent) -> list[Value]:
        self._spend(2**8 * (node.size + len(self.nodes)))
        self.exits.append(node.inputs["X"])
        same = next(filter(node.equals, self.nodes), None) if self._joins_copies else None
        self.nodes += [] if same else [node]
        return (same or node).outputs()

    def _control_flow(self, op: Operation, bodies: dict[str, Any], *context: Any) -> list[Value]:
        if op.kind == "If" and op.inputs[0].is_constant:
            taken = "then_branch" if op.inputs[0].items.all() else "else_branch"
            return self._graph(bodies[taken], [], *context)
        runs = []
        for body in bodies.values():  # a loop's last inputs are those of its first iteration
            first = ([None] * len(body.input) + op.inputs)[len(op.inputs) :]
            inputs = [
                _after(opaque(op.kind), [v], v.copies, v.offsets) if v else opaque(op.kind)
                for v in first
            ]
            runs.append(self._graph(body, inputs, *context))
        read = [*filter(None, op.inputs), *(value for run in runs for value in run)]
        if op.kind != "If":
            return [_after(opaque(op.kind), read) for _ in range(op.num_outputs)]
        pairs = zip(*runs, strict=True)
        return [
            a if a.equals(b) else _after(opaque("If"), read, _shared(a, b), a.offsets)
            for a, b in pairs
        ]

    def _operator(self, op: Operation, shapes: list[Any]) -> list[Value]:
        if op.kind == "Constant":
            ((key, value),) = op.settings.items()
            is_number = "string" not in key and "sparse" not in key
            return [
                constant(np.asarray(value, "f" if "float" in key else None))
                if is_number
                else opaque(op.kind)
            ]
        if op.kind == "ConstantOfShape":
            value = constant(op.settings.get("value", np.float32(0)).reshape(()))
            op = op._replace(kind="Expand", inputs=[value, *op.inputs], settings={})
        read, found = [*filter(None, op.inputs)], list[Value]()
        is_folded = op.kind in _FOLDED and all(value.is_constant for value in read)
        is_folded &= op.settings.get("to") != self._onnx.TensorProto.STRING
        size = _size_bound(op, [value.items for value in read], is_folded)
        self._spend(size if is_folded else 0)
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            if is_folded or size < 2**20 or op.kind == "Shape":
                result = self._folded(op) if is_folded else rearranged(op, read[0])
                found = result if isinstance(result, list) else [result]
        self._spend(32 * sum(value.items.size for value in found if not value.is_constant))
        self.exits += read if op.kind == "Concat" or not found else []
        return [
            constant(v.items)
            if v.is_constant or v.holds(int | str)
            else _after(v, read, *_copies(op, read, i, bool(found)))
            for i, v in enumerate((*found, *(opaque(op.kind, n) for n in shapes[len(found) :])))
        ]

    def _folded(self, op: Operation) -> list[Value]:
        helper, outputs = self._onnx.helper, [f"y{i}" for i in range(op.num_outputs)]
        names = [f"x{i}" if value else "" for i, value in enumerate(op.inputs)]
        feeds = {name: value.items for name, value in zip(names, op.inputs, strict=True) if name}
        ends = ([*map(helper.make_empty_tensor_value_info, side)] for side in (feeds, outputs))
        graph = helper.make_graph(
            [helper.make_node(op.kind, names, outputs, **op.settings)], "", *ends
        )
        evaluator = require("onnx.reference").ReferenceEvaluator(graph, opsets={"": op.opset})
        with np.errstate(all="ignore"):
            return [constant(np.asarray(array)) for array in evaluator.run(None, feeds)]

    def _settings(self, attributes: Any, given: dict[str, Any]) -> dict[str, Any]:
        settings = {a.name: given[a.ref_attr_name] for a in attributes if a.ref_attr_name in given}
        for a in (a for a in attributes if not a.ref_attr_name):
            self._spend(0 if a.type == a.GRAPH else a.ByteSize())
            value = self._onnx.helper.get_attribute_value(a)
            settings[a.name] = self._array(value) if a.type == a.TENSOR else value
        return settings

    def _array(self, tensor: Any) -> np.ndarray:
        is_external = self._onnx.external_data_helper.uses_external_data(tensor)
        if is_external and self._folder is None:
            raise ValueError(f"{tensor.name!r} is in another file: pass the model's path")
        try:  # ONNX itself refuses a location outside the folder
            array = self._onnx.numpy_helper.to_array(tensor, self._folder or "")
        except self._onnx.checker.ValidationError as error:
            raise ValueError(
                f"the external data of {tensor.name!r} cannot be read: {error}"
            ) from None
        if is_external:
            location = self._onnx.external_data_helper.ExternalDataInfo(tensor).location
            path = os.path.realpath(os.path.join(self._folder or "", location))
            self._sizes[path] = os.path.getsize(path)
        self._spend(array.size)
        return array

    def _spend(self, cost: int) -> None:
        self._spent += max(cost, 0)
        if self._spent > (limit := 2**27 + 32 * sum(self._sizes.values())):
            raise ValueError(f"unfolded, the graph would have more than {limit:,} elements")


def _opset(owner: Any, default: int) -> int:
    return next((o.version for o in owner.opset_import if o.domain in ("", "ai.onnx")), default)


def _shape(info: Any) -> list[Any] | None:
    shape = [
        d.dim_value if d.dim_value > 0 else d.dim_param for d in info.type.tensor_type.shape.dim
    ]
    return shape if info.type.tensor_type.HasField("shape") else None


def _look_up(names: Any, name: str) -> Value:
    if name not in names:
        raise ValueError(f"the graph reads {name!r} before any node writes it")
    return names[name]


def _after(value: Value, read: list[Value], copies: Any = None, offsets: Any = ()) -> Value:
    sources = frozenset().union(*(v.sources for v in read))
    sources |= value.sources if sources else frozenset()  # a result of constants has none
    return replace(value, sources=sources, copies=copies or _COMPUTED, offsets=offsets)


def _shared(one: Value, other: Value) -> Any:
    return one.copies if (one.copies, one.offsets) == (other.copies, other.offsets) else None


def _copies(op: Operation, read: list[Value], output: int, is_understood: bool) -> tuple[Any, ...]:
    """Its `copies` and `offsets`, if it only repeats a number or takes a state apart in order."""
    if op.kind not in _COPYING:
        return ()
    x, axis = read[0], op.settings.get("axis", 0)
    copies = frozenset().union(*(v.copies for v in (read if op.kind == "Concat" else read[:1])))
    if not any(isinstance(part, Origin | Recurrent) for part in copies):
        keeps_numbers = "Cast" not in op.kind or is_understood or copies == {0}
        return (copies,) if keeps_numbers and None not in copies else ()
    start: Any = None
    match op.kind:
        case "Identity" | "Squeeze" | "Unsqueeze":
            return copies, x.offsets
        case "Cast" | "Reshape" if is_understood:
            return copies, x.offsets
        case "Transpose" if op.settings.get("perm") == [1, 0, 2]:  # between the two layouts
            return copies, x.offsets
        case "Concat" if axis == 0 and 0 not in copies and are_in_order(read):
            return copies, x.offsets
        case "Split" if axis == 0:
            start = output
        case "Slice" | "Gather":
            with contextlib.suppress(ValueError, TypeError):
                match [*selections(op).items()]:
                    case [(0, slice(start=first, step=1) | int(first) | [int(first)])]:
                        start = first % 2**31  # one that counts from the end comes later
    return () if start is None else (copies, (*x.offsets, start))


def _size_bound(op: Operation, inputs: list[np.ndarray], is_folded: bool) -> int:
    """An upper bound on the size of the result, before it is computed."""
    if op.kind == "Gather":
        data, indices = inputs
        return data.size // max(min(data.shape, default=1), 1) * indices.size
    if is_folded and op.kind in ("Expand", "Tile"):
        counts = [max(int(n), 1) for n in inputs[-1].flat[:64]]
        is_tiled = op.kind == "Tile"
        shape = (
            [inputs[0].size, *counts] if is_tiled else np.broadcast_shapes(inputs[0].shape, counts)
        )
        return math.prod(shape)
    if is_folded and op.kind in _BROADCASTING:
        return math.prod(np.broadcast_shapes(*(array.shape for array in inputs)))
    return sum(array.size for array in inputs)
