"""The operations that NumPy runs: on constants, and between a compiled model's kernels.

Most move data along time, or compute masks and lengths. A rule is as in `jaxrnn._core.host`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxrnn._core import host
from jaxrnn._loop.kernel.labels import LookupAxes


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "fc":
        return x / y
    return np.where(y == 0, -1, (x - np.fmod(x, y)) // y)


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    return np.choose(which, cases, mode="clip")


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any) -> np.ndarray:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    x = x.reshape(sizes)
    if x.shape == shape or not (x.size and x.flags.c_contiguous):
        return x if x.shape == shape else np.broadcast_to(x, shape)
    strides = [stride * (size != 1) for stride, size in zip(x.strides, sizes, strict=True)]
    return np.ndarray(shape, x.dtype, x, 0, strides)  # several times as quick as `broadcast_to`


def _pad(x: np.ndarray, filler: np.ndarray, *, padding_config: Any) -> np.ndarray:
    if not any(map(any, padding_config)):
        return x
    padded, inside, kept = [], [], []
    for size, (low, high, interior) in zip(x.shape, padding_config, strict=True):
        start, length = max(low, 0), size + max(size - 1, 0) * interior
        padded.append(start + length + max(high, 0))
        inside.append(slice(start, start + length, interior + 1))
        kept.append(slice(start - low, start + length + high))
    result = np.full(padded, filler, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _gather(
    table: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any = None,
    **_: Any,
) -> np.ndarray:
    axes = GatherAxes.of(dimension_numbers, table.ndim, indices.ndim)
    extents = (*indices.shape[:-1], *(slice_sizes[axis] for axis in axes.sliced))
    starts = indices[(..., *[None] * len(axes.sliced), slice(None))]
    is_filled, places = mode == lax.GatherScatterMode.FILL_OR_DROP, []
    is_inside = np.ones((), bool)
    for axis, column, walked in axes.indexed:
        place: Any = 0
        if column is not None:
            last = table.shape[axis] - slice_sizes[axis]
            place = np.maximum(np.minimum(start := starts[..., column], last), 0)
            is_inside = is_inside & (start == place) if is_filled else is_inside
        if walked is not None:
            counter = np.arange(extents[walked]).reshape(-1, *[1] * (len(extents) - 1 - walked))
            place = counter if column is None else place + counter
        places.append(place)
    blocks = [slice(slice_sizes[axis]) for axis in axes.whole]
    found = table.transpose(axes.table_order)[(*places, *blocks)]
    if is_filled:
        found = np.where(is_inside[(..., *[None] * len(blocks))], found, fill_value)
    shape = (*extents, *(block.stop for block in blocks))
    return (found if found.shape == shape else np.broadcast_to(found, shape)).transpose(axes.order)


class GatherAxes(NamedTuple):
    """A gather as indexing, which gives the axes of the indices, of `sliced` and of `whole`."""

    # For each axis of the table that gets an array: its column of the indices, and the axis of
    # that array along which it counts up.
    indexed: list[tuple[int, int | None, int | None]]
    sliced: list[int]  # the table's axes with a window that starts at an index
    whole: list[int]  # those with a window that starts at 0, along which NumPy copies blocks
    table_order: list[int]
    order: list[int]  # to the gather's result

    @classmethod
    @functools.cache
    def of(cls, numbers: Any, table_rank: int, indices_rank: int) -> "GatherAxes":
        rank, params = len(numbers.offset_dims) + indices_rank - 1, {"dimension_numbers": numbers}
        of_table, of_indices, columns = LookupAxes.of(params, table_rank, rank)
        windows = [axis for axis, own in of_table.items() if own in numbers.offset_dims]
        sliced, whole = ([a for a in windows if (a in columns) == flag] for flag in (True, False))
        found = [*of_indices, *(of_table[axis] for axis in (*sliced, *whole))]
        others = [axis for axis in range(table_rank) if axis not in whole]
        indexed = [
            (
                axis,
                columns.index(axis) if axis in columns else None,
                found.index(of_table[axis]) if axis in of_table else None,
            )
            for axis in others
        ]
        return cls(indexed, sliced, whole, others + whole, np.argsort(found).tolist())


def _scatter(
    combine: np.ufunc | None,
    table: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> np.ndarray:
    """It updates the places that the matching gather would read."""
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)
    walked = LookupAxes.of({"dimension_numbers": numbers}, table.ndim, updates.ndim).of_table
    windows = {axis: own for axis, own in walked.items() if own in numbers.offset_dims}
    sizes = [updates.shape[windows[axis]] if axis in windows else 1 for axis in range(table.ndim)]
    mode = mode if mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP
    options: Any = {"dimension_numbers": numbers, "slice_sizes": sizes, "mode": mode}
    places = _gather(np.arange(table.size).reshape(table.shape), indices, fill_value=-1, **options)
    result = np.append(table, np.zeros(1, table.dtype))  # what is dropped goes to the last entry
    if combine is None:
        result[places] = updates
    else:
        combine.at(result, places, updates)
    return result[:-1].reshape(table.shape)


def _window(table: np.ndarray, starts: Any, shape: Any) -> tuple[slice, ...]:
    sizes = zip(starts, shape, table.shape, strict=True)
    firsts = [min(max(int(start), 0), whole - size) for start, size, whole in sizes]
    return tuple(slice(first, first + size) for first, size in zip(firsts, shape, strict=True))


def _dynamic_update_slice(table: np.ndarray, update: np.ndarray, *starts: Any) -> np.ndarray:
    result = table.copy()
    result[_window(table, starts, update.shape)] = update
    return result


def _sort(*arrays: np.ndarray, dimension: int, is_stable: bool, num_keys: int) -> list[np.ndarray]:
    order = np.lexsort(arrays[:num_keys][::-1], axis=dimension)
    return [np.take_along_axis(array, order, dimension) for array in arrays]


def _reduce(function: np.ufunc, x: np.ndarray, *, axes: Any) -> np.ndarray:
    if function.identity is not None:
        # NumPy adds along a major axis one by one, which loses digits in a long float32 sum.
        return function.reduce(x, tuple(axes), np.float64 if x.dtype.kind == "f" else x.dtype)
    limits: Any = (False, True) if x.dtype == bool else (-np.inf, np.inf)
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return function.reduce(x, tuple(axes), initial=limits[function is np.minimum])


def _cumulative(function: np.ufunc, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    found = function.accumulate(np.flip(x, axis) if reverse else x, axis, wide)
    return np.flip(found, axis) if reverse else found


def _dot(x: np.ndarray, y: np.ndarray, *, dimension_numbers: Any, **params: Any) -> np.ndarray:
    (summed, batched), dtype = dimension_numbers, params.get("preferred_element_type", x.dtype)
    matrices, shape = [], [x.shape[axis] for axis in batched[0]]
    for array, inner, outer in zip((x, y), summed, batched, strict=True):
        free = [axis for axis in range(array.ndim) if axis not in (*inner, *outer)]
        sizes = [int(np.prod([array.shape[a] for a in axes])) for axes in (outer, free, inner)]
        matrices.append(array.transpose(*outer, *free, *inner).reshape(sizes).astype(dtype))
        shape += [array.shape[axis] for axis in free]
    return (matrices[0] @ matrices[1].swapaxes(1, 2)).reshape(shape)


_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_UPDATES = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
RULES: dict[str, Callable[..., Any]] = host.RULES | {
    **{f"reduce_{name}": functools.partial(_reduce, f) for name, f in _COMBINERS.items()},
    **{f"cum{name}": functools.partial(_cumulative, f) for name, f in _COMBINERS.items()},
    "reduce_and": functools.partial(_reduce, np.bitwise_and),
    "reduce_or": functools.partial(_reduce, np.bitwise_or),
    "argmax": lambda x, *, axes, index_dtype: x.argmax(*axes),
    "argmin": lambda x, *, axes, index_dtype: x.argmin(*axes),
    "div": _divide,
    "rem": _remainder,
    "not": np.invert,
    "floor": np.floor,
    "ceil": np.ceil,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "integer_pow": lambda x, *, y: x**y,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": lambda x, y: np.stack(np.broadcast_arrays(x, y), -1).view(x.dtype.char.upper())[
        ..., 0
    ],
    "real": np.real,
    "imag": np.imag,
    "select_n": _select,
    "iota": lambda *, shape, dimension: _broadcast(
        np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension]
    ),
    "dim_as_value": lambda *, dim: dim,
    "broadcast_in_dim": _broadcast,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "pad": _pad,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{name}": functools.partial(_scatter, f) for name, f in _UPDATES.items()},
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "sort": _sort,
    "dot_general": _dot,
}


def rule_for(name: str, params: dict[str, Any], dtypes: list[Any]) -> Callable[..., Any] | None:
    """The rule for an equation with inputs of those dtypes. It takes `host.relevant(params)`."""
    rule, kept = RULES.get(name), host.relevant(params)
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes):
        return None
    if rule is None or not host.accepts(rule, dtypes, kept):
        return None
    if rule is host.RULES.get(name) and not kept.keys() - {"new_dtype"}:  # it may refuse a dtype
        with np.errstate(all="ignore"):
            return None if rule(*(np.ones(1, dtype) for dtype in dtypes), **kept) is None else rule
    return rule
