"""Translates the operations of a traced model into ONNX's operators."""

import ast
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxrnn._core.arrays import Shape
from jaxrnn._inference.graph import Graph, Operation, TimeLoop
from jaxrnn._inference.numpy_rules import GatherAxes
from jaxrnn._inference.sizes import as_python, symbols_of
from jaxrnn._kernel.expressions import ITEM_SIZES
from jaxrnn._kernel.weights import without_broadcast
from jaxrnn._loop.kernel.labels import signature
from jaxrnn._loop.program import Var
from jaxrnn.interop.onnx._builder import Builder
from jaxrnn.interop.onnx._elementwise import elementwise, select
from jaxrnn.layers.feedforward import Embedding

_REDUCTIONS = {"max": "Max", "or": "Max", "min": "Min", "and": "Min", "prod": "Prod"}
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class Translator:
    """A value is a name or a NumPy array. A broadcast is left out until some operator needs it."""

    def __init__(self, builder: Builder, graph: Graph):
        self.builder, self.op, self.graph = builder, builder.op, graph
        self.symbols: dict[str, str] = {}  # each as an array of one int64
        self._values: dict[Var, tuple[Any, Shape]] = {}

    def bind(self, var: Var, value: Any, shape: Shape | None = None) -> None:
        self._values[var] = value, var.type.shape if shape is None else shape

    def _unexpanded(self, var: Var) -> Any:
        """The value, and its shape."""
        if (array := self.graph.constants.get(var)) is None:
            return self._values[var]
        array = without_broadcast(array)
        return array, array.shape

    def __getitem__(self, var: Var) -> Any:
        value, shape = self._unexpanded(var)
        return (
            value
            if shape == var.type.shape
            else self.op("Expand", value, self.sizes(var.type.shape))
        )

    def sizes(self, sizes: Sequence[Any]) -> Any:
        if not symbols_of(sizes):
            return list(map(int, sizes))
        parts = (self._size(ast.parse(as_python(size), mode="eval").body) for size in sizes)
        return self.op("Concat", *parts, axis=0)

    def _size(self, node: Any) -> Any:
        op = self.op
        match node:
            case ast.Name(name):
                return self.symbols[name]
            case ast.UnaryOp(_, operand):
                return op("Neg", self._size(operand))
            case ast.BinOp(left, operator, right):
                return op(_ARITHMETIC[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), arguments):
                a, b = map(self._size, arguments)
                return op("Div", op("Sub", a, op("Mod", a, b)), b)
            case ast.Call(ast.Name(name), arguments):
                return op(name.title(), *map(self._size, arguments))
        return [node.value]

    def add(self, op: Operation) -> None:
        dtypes = [var.type.dtype for var in (*op.inputs, *op.outputs)]
        if others := [dtype for dtype in dtypes if str(dtype) not in ITEM_SIZES]:
            raise op.origin.error(f"it computes in {others[0]}")
        values, shapes = ([self._unexpanded(var)[i] for var in op.inputs] for i in range(2))
        if op.name == "broadcast_in_dim":
            own = dict(zip(op.params["broadcast_dimensions"], shapes[0], strict=True))
            axes = range(op.outputs[0].type.ndim)
            added = [axis for axis in axes if axis not in own]
            value = self.op("Unsqueeze", values[0], added) if added else values[0]
            return self.bind(op.outputs[0], value, tuple(own.get(axis, 1) for axis in axes))
        if values and (y := elementwise(self.builder, op.name, op.params, dtypes, values)):
            by_axis = zip(*filter(None, shapes), strict=True)
            shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in by_axis)
            return self.bind(op.outputs[0], y, shape)
        found = self._loop(op) if isinstance(op, TimeLoop) else self._rearranged(op)
        if found is None:
            raise op.origin.error(f"it uses {op.name}, in a way that has no translation")
        found = found if op.primitive and op.primitive.multiple_results else [found]
        for var, value in zip(op.outputs, found, strict=True):
            self.bind(var, value)

    def _rearranged(self, operation: Operation) -> Any:
        op, params, cast = self.op, operation.params, self.builder.cast
        inputs, made = [self[var] for var in operation.inputs], operation.outputs[0].type
        x, axes = next(iter(inputs), None), list(range(made.ndim))
        match name := operation.name:
            case "dim_as_value":
                return cast(self._scalar(params["dim"]), made.dtype)
            case "iota":
                counts = cast(self._range(made.shape[axis := params["dimension"]]), made.dtype)
                placed = op("Reshape", counts, [-1 if a == axis else 1 for a in axes])
                return op("Expand", placed, self.sizes(made.shape))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return self._reshaped(x, made.shape)
            case "transpose":
                return op("Transpose", x, perm=list(params["permutation"]))
            case "concatenate":
                return op("Concat", *inputs, axis=params["dimension"])
            case "stack":
                parts = (op("Unsqueeze", x, [params["axis"]]) for x in inputs)
                return op("Concat", *parts, axis=params["axis"])
            case "unstack":
                count = len(operation.outputs)
                return [op("Gather", x, np.int64(i), axis=params["axis"]) for i in range(count)]
            case "split":
                sizes = params["sizes"]
                return self.builder.node(
                    "Split", [x, self.sizes(sizes)], len(sizes), axis=params["axis"]
                )
            case "tile":
                return op("Tile", x, self.sizes(params["reps"]))
            case "slice":
                starts, ends = (self.sizes(params[f"{end}_indices"]) for end in ("start", "limit"))
                return op(
                    "Slice", x, starts, ends, axes, list(params["strides"] or [1] * made.ndim)
                )
            case "dynamic_slice":
                starts = op(
                    "Concat", *(op("Unsqueeze", cast(i, np.int64), [0]) for i in inputs[1:]), axis=0
                )
                last = op("Sub", op("Shape", x), sizes := self.sizes(made.shape))
                starts = op("Max", op("Min", starts, last), [0])
                return op("Slice", x, starts, op("Add", starts, sizes))
            case "rev":
                count = len(axes := list(params["dimensions"]))
                return op("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count)
            case "pad" if not any(inner for *_, inner in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return op("Pad", x, self.sizes([*before, *after]), inputs[1])
            case "reduce_sum":
                return op("ReduceSum", x, list(params["axes"]), keepdims=0, noop_with_empty_axes=1)
            case _ if name.removeprefix("reduce_") in _REDUCTIONS and params.get("axes"):
                kind = f"Reduce{_REDUCTIONS[name[7:]]}"
                options = {"axes": params["axes"], "keepdims": 0}
                if made.dtype == bool:
                    return cast(op(kind, cast(x, np.int32), **options), bool)
                return None if name[7:] in ("or", "and") else op(kind, x, **options)
            case "argmax" | "argmin":
                x = cast(x, np.int32) if operation.inputs[0].type.dtype == bool else x
                return cast(
                    op(f"Arg{name[3:].title()}", x, axis=params["axes"][0], keepdims=0), made.dtype
                )
            case "cumsum":
                return op("CumSum", x, np.int64(params["axis"]), reverse=int(params["reverse"]))
            case "sort" if params["num_keys"] == 1 and made.dtype.kind in "bi":
                axis = params["dimension"]
                keys = [cast(x, np.int64), self.sizes([made.shape[axis]])]
                order = self.builder.node("TopK", keys, 2, axis=axis, largest=0)[1]
                return [op("GatherElements", x, order, axis=axis) for x in inputs]
            case "dot_general" if made.dtype != bool:
                return self._dot(operation, inputs)
            case "gather" if type(operation.origin.layer) is Embedding:
                return op("Gather", x, op("Squeeze", inputs[1], [-1]))  # it refuses a bad id
            case "gather":
                return self._gather(operation, *inputs)
        return None

    def _reshaped(self, x: Any, shape: Sequence[Any]) -> str:
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def _scalar(self, size: Any) -> str:
        return self.op("Squeeze", self.sizes([size]))

    def _range(self, size: Any) -> str:
        return self.op("Range", np.int64(0), self._scalar(size), np.int64(1))

    def _dot(self, operation: Operation, inputs: list[Any]) -> str:
        dtype, (left, right) = operation.outputs[0].type.dtype, (v.type for v in operation.inputs)
        a, b = (
            x if t.dtype == dtype else self.builder.cast(x, dtype)
            for x, t in zip(inputs, (left, right), strict=True)
        )
        summed, batched = operation.params["dimension_numbers"]
        if right.ndim == 2 and not batched[0] and [*summed[0], *summed[1]] == [left.ndim - 1, 0]:
            return self.op("MatMul", a, b)
        labels: Any = [*signature(operation).inputs, signature(operation).result]
        letters = ("".join(string.ascii_lowercase[n] for n in own) for own in labels)
        return self.op("Einsum", a, b, equation="{},{}->{}".format(*letters))

    def _gather(self, operation: Operation, table: Any, indices: Any) -> Any:
        """As one `Gather` of blocks, from a table whose indexed axes are merged."""
        op, params, (whole, starts) = self.op, operation.params, (v.type for v in operation.inputs)
        axes = GatherAxes.of(params["dimension_numbers"], whole.ndim, starts.ndim)
        sizes, is_inside = params["slice_sizes"], op("Not", np.False_)
        extents = (*starts.shape[:-1], *(sizes[axis] for axis in axes.sliced))
        shape = [*starts.shape[:-1], *[1] * len(axes.sliced), starts.shape[-1]]
        indices = self._reshaped(self.builder.cast(indices, np.int64), shape)
        place = op("Expand", np.int64(0), self.sizes(extents))
        for axis, column, walked in axes.indexed:
            place = op("Mul", place, self._scalar(whole.shape[axis]))
            if column is not None:
                start = op("Gather", indices, np.int64(column), axis=-1)
                last = self._scalar(whole.shape[axis] - sizes[axis])
                place = op("Add", place, clamped := op("Clip", start, np.int64(0), last))
                is_inside = op("And", is_inside, op("Equal", start, clamped))
            if walked is not None:
                shape = [extents[walked], *[1] * (len(extents) - 1 - walked)]
                place = op("Add", place, self._reshaped(self._range(extents[walked]), shape))
        blocks = [sizes[axis] for axis in axes.whole]
        rows = [math.prod(whole.shape[axis] for axis, *_ in axes.indexed)]
        table = op("Transpose", table, perm=axes.table_order)
        table = self._reshaped(table, rows + [whole.shape[axis] for axis in axes.whole])
        if any(sizes[axis] != whole.shape[axis] for axis in axes.whole):
            table = op("Slice", table, [0] * (1 + len(blocks)), self.sizes(rows + blocks))
        found = op("Gather", table, place)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            is_inside = op("Expand", is_inside, self.sizes(extents))
            is_inside = self._reshaped(is_inside, [*extents, *[1] * len(blocks)])
            filler = np.array(params["fill_value"], whole.dtype)
            found = select(self.builder, whole.dtype, is_inside, found, filler)
        return op("Transpose", found, perm=axes.order) if axes.order else found

    def _loop(self, loop: TimeLoop) -> list[str]:
        # Without a mask it scans over the steps' numbers, since it needs at least one input.
        steps = self[loop.mask] if loop.mask else self._range(loop.num_steps)
        inputs = [*map(self.__getitem__, (*loop.state.values(), *loop.x.values())), steps]
        given, results = [*loop.state, *loop.x], [*loop.new_state, *loop.y]
        dtypes = [*(var.type.dtype for var in given), bool if loop.mask else np.int64]
        with self.builder.body(dtypes, [var.type.dtype for var in results]) as body:
            *names, is_real = body.inputs
            for var, name in zip(given, names, strict=True):
                self.bind(var, name)
            for op in loop.body:
                self.add(op)
            held = [*names[: len(loop.state)], *(np.zeros((), y.type.dtype) for y in loop.y)]
            for var, otherwise in zip(results, held, strict=True):
                value = self[var]
                if loop.mask:
                    rows = loop.mask.type.shape[1:]
                    flags = self._reshaped(is_real, (*rows, *[1] * (var.type.ndim - len(rows))))
                    value = select(self.builder, var.type.dtype, flags, value, otherwise)
                body.outputs.append(value)
        count = len(inputs) - len(loop.state)
        directions = {"scan_input_directions": [int(loop.reverse)] * count}
        directions |= (
            {"scan_output_directions": [int(loop.reverse)] * len(loop.y)} if loop.y else {}
        )
        return self.builder.node(
            "Scan", inputs, len(results), body=body.graph, num_scan_inputs=count, **directions
        )
