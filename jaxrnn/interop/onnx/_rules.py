"""The operators that are allowed around recurrent nodes, as maps between arrangements."""

import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrnn.interop.onnx._values import Axis, Feature, Operation, Origin, Value, constant, expect

_FLOATS, _INTEGERS = (1, 11), (6, 7)  # ONNX's codes for the dtypes of 32 and 64 bits
_ENDLESS = 2**30  # exporters write a bound beyond this to mean the end of the axis
_MERGES = {"Add": "sum", "Sum": "sum", "Mul": "mul", "Mean": "mean"}


def rearranged(op: Operation, x: Value) -> Value | list[Value]:
    """The result of `op`, whose first input is `x`. If that is unknown, raises or gives []."""
    axis = op.settings.get("axis", 0)
    has_rank = not x.origin or x.origin.rank is not None
    match op.kind:
        case "Identity":
            return x
        case "Dropout" if not op.argument(2, "") and op.settings.get("is_test", op.opset > 6):
            return x
        case "Cast" if op.settings["to"] in _FLOATS and (x.origin or x.features):
            return x
        case "Cast" if op.settings["to"] in _INTEGERS:  # of a shape or of lengths
            is_float = any(getattr(o, "is_float_input", False) for o in (x.origin, *x.copies))
            expect(x.holds(int | str | Origin) and not is_float)
            return x
        case "Transpose":
            return x.transposed(op.settings.get("perm", range(len(x.axes))[::-1]))
        case "Squeeze":
            return _without(x, op.argument(1, "axes", np.flatnonzero([n == 1 for n in x.shape])))
        case "Unsqueeze" if has_rank:
            items, old = np.expand_dims(x.items, new := op.argument(1, "axes")), iter(x.axes)
            axes = [None if i in np.mod(new, items.ndim) else next(old) for i in range(items.ndim)]
            return replace(x, items=items, axes=tuple(axes))
        case "Reshape" if has_rank and not any(op.inputs[1].axes):
            sizes = op.inputs[1].items.tolist()
            return _reshaped(x, [n or x.shape[i] for i, n in enumerate(sizes)])
        case "Gather" if isinstance(index := op.argument(1, ""), int):
            return _without(_sliced(x, axis, slice(index, index + 1 or None, 1)), [axis])
        case "Gather" | "Slice":
            for axis, index in selections(op).items():
                x = _sliced(x, axis, index)
            return x
        case "ReverseSequence":
            time, rows = op.settings.get("time_axis", 0), op.settings.get("batch_axis", 1)
            lengths = op.inputs[1].as_lengths(x.shape[time])
            return _reversed(x, time, *[lengths, x.free(rows)] if lengths else [])
        case "Split" if not x.axes[axis]:
            sizes = op.argument(1, "split")
            parts = np.split(x.items, np.cumsum(sizes)[:-1] if sizes else op.num_outputs, axis)
            return [replace(x, items=items) for items in parts]
        case "Concat" if not x.axes[axis]:
            return replace(x, items=np.concatenate(_items(op.inputs), axis))
        case "Add" | "Sum" | "Mul" | "Mean" if all(value.features for value in op.inputs):
            return replace(x, items=_merged(_MERGES[op.kind], *_items(op.inputs)))
        case "Add" | "Mul" | "Div":
            return _scaled(op.kind, *op.inputs[:: -1 if x.is_constant and op.kind != "Div" else 1])
        case "ReduceSum" | "ReduceMean" if x.features:
            (axis,) = op.argument(1, "axes", [])
            expect(x.shape[axis] in (1, 2))
            if x.shape[axis] == 2:
                merge = _MERGES[op.kind.removeprefix("Reduce")]
                x = replace(x, items=_merged(merge, *np.split(x.items, 2, axis)))
            return x if op.settings.get("keepdims", 1) else _without(x, [axis])
        case "Shape" if not x.holds(int | str):  # the length of a shape may be a guess
            start, end = op.settings.get("start"), op.settings.get("end")
            return constant(np.array(x.shape[start:end], object))
        # The rest is how an export masks. In a mask, time has the index 0 and the rows have 1.
        case "Range" if x.copies == {0} and op.inputs[1].holds(str) and op.argument(2, "") == 1:
            return Value(np.array([range]), (Axis(0, op.inputs[1].items.item()),))
        case "Less" if x.items.tolist() == [[range]] and x.axes[0] and not x.reversal:
            return _mask(op.inputs[1], x.axes[0])
        case "Greater" if op.argument(1, "") == 0:
            return _mask(x)
        case "Where":
            return _masked(*op.inputs)
    return []


def selections(op: Operation) -> dict[int, Any]:
    """The indices or the slice that a Gather or a Slice takes along each axis."""
    if op.kind == "Gather":
        return {op.settings.get("axis", 0): op.argument(1, "")}
    starts, ends = op.argument(1, "starts"), op.argument(2, "ends")
    axes, steps = op.argument(3, "axes", range(len(starts))), op.argument(4, "", [1] * len(starts))
    return {axis: slice(*bounds) for axis, *bounds in zip(axes, starts, ends, steps, strict=True)}


def _without(x: Value, axes: Any) -> Value:
    expect(all(x.shape[axis] == 1 for axis in axes))
    kept = np.delete(np.array(x.axes), axes)
    return replace(x, items=x.items.squeeze(tuple(axes)), axes=tuple(kept))


def _reshaped(x: Value, sizes: list[Any]) -> Value | list[Value]:
    """Only the items may be regrouped: time and the rows each keep an axis of their own."""
    free = {i: axis for i in range(len(x.axes)) if (axis := x.free(i))}
    for places in itertools.combinations(range(min(len(sizes), 8)), len(free)):
        with contextlib.suppress(TypeError, ValueError):
            items = x.items.reshape([1 if i in places else n for i, n in enumerate(sizes)])
            for old, new in zip(free, places, strict=True):
                expect(math.prod(x.items.shape[:old]) == math.prod(items.shape[:new]))
            moved = dict(zip(places, free.values(), strict=True))
            fixed = {a: sizes[i] for i, a in moved.items() if sizes[i] not in (-1, a.size)}
            expect(all(isinstance(n, int) and a.assumed in (0, n) for a, n in fixed.items()))
            for axis, size in fixed.items():
                axis.assumed = size
            return replace(x, items=items, axes=tuple(map(moved.get, range(len(sizes)))))
    return []


def _sliced(x: Value, axis: int, index: Any) -> Value:
    if not (time := x.axes[axis]):
        items = x.items[(slice(None),) * (axis % len(x.axes)) + (index,)]
        expect(items.size and items.ndim == x.items.ndim)
        return replace(x, items=items)
    expect(isinstance(index, slice))
    steps = range(time.size if isinstance(time.size, int) else _ENDLESS)
    if steps[index] in (steps, steps[::-1]):
        return x if steps[index] == steps else _reversed(x, axis)
    # One step is a final state if every direction ends there.
    expect(x.features and abs(index.step) == 1 and steps[index] in (steps[:1], steps[-1:]))
    is_first = (steps[index] == steps[:1]) != bool(x.reversal)
    for way in {way for feature in x.features for way in feature.ways}:
        expect(way.node.time is time and not way.node.lengths and way.goes_back == is_first)
    expect(x.reversal in ((), (time,)))
    axes = tuple(None if other is time else other for other in x.axes)
    return replace(x, axes=axes, reversal=(), is_final=True)


def _reversed(x: Value, axis: int, *padding: Any) -> Value:
    reversal = x.axes[axis], *padding
    expect(x.shape[axis] == 1 or (x.axes[axis] and x.reversal in ((), reversal)))
    return x if x.shape[axis] == 1 else replace(x, reversal=() if x.reversal else reversal)


def _items(values: list[Value]) -> list[np.ndarray]:
    expect(len({(x.axes, x.reversal, x.is_final) for x in values}) == 1)
    return [x.items.astype(object) for x in values]


def _merged(kind: str, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    def merge(a: Feature, b: Feature) -> Feature:
        expect(a.kind == b.kind and a.index == b.index and a.ways != b.ways)
        return Feature(
            a.ways | b.ways, a.index, {("h", kind): kind, ("half", "sum"): "mean"}[a.kind, kind]
        )

    expect(one.shape == other.shape)
    return np.vectorize(merge)(one, other)


def _scaled(kind: str, x: Value, by: Value) -> Value:
    """The mean of two directions is half of their sum, or the sum of their halves."""
    expect(x.features and by.is_constant and len(by.axes) <= len(x.axes))
    if (kind, by.items.item()) in (("Add", 0), ("Mul", 1), ("Div", 1)):
        return x
    expect((kind, by.items.item()) in (("Mul", 0.5), ("Div", 2)))
    halved = {"sum": "mean", "h": "half"}
    return replace(x, items=np.vectorize(lambda f: replace(f, kind=halved[f.kind]))(x.items))


def _mask(lengths: Value, *time: Axis) -> Value:
    """`steps[:, None] < lengths`, or without a time axis `lengths > 0`."""
    expect(lengths.origin and len(lengths.axes) == 1 and not lengths.reversal)
    axes = *time, Axis(1, lengths.shape[0])
    return Value(np.full((1,) * len(axes), frozenset([lengths.origin])), axes)


def _masked(mask: Value, x: Value, other: Value) -> Value:
    """Zeroes padded steps, or keeps the state of a row of length 0, as `apply` does itself."""
    expect(x.features and not mask.reversal and not x.reversal)
    expect(x.is_final or (other.copies == {0} and other.shape in ([], [1], [1] * len(x.axes))))
    axes = (None,) * (len(x.axes) - len(mask.axes)) + mask.axes
    for node, kind in {(way.node, f.kind) for f in x.features for way in f.ways}:
        expect(mask.items.item() == {node.lengths})
        expect(not x.is_final or other.copies == node.start(kind))
        for given, axis in zip(axes, x.axes, strict=True):
            expect((given and given.index) == (axis and int(axis is node.rows)))
            expect(not (given and axis) or given.index or given.size == axis.size)
    return x
