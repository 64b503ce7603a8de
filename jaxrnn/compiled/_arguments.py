"""Checks a call's arrays, and brings them into the one layout that the code was compiled for."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree, Shape
from jaxrnn._core.checks import as_array, as_arrays, describe, is_traced, name_at
from jaxrnn._core.layout import Masks, as_masks, find_layout

_AS_IN_EXAMPLE = "as in the example that compile was given"
_CONVERTIBLE = {
    "b": "biu",
    "i": "biu",
    "u": "biu",
    "f": "biuf",
    "c": "biufc",
}  # to each kind of dtype


class Axes(NamedTuple):
    """The caller's axes before the features."""

    shape: Shape
    batch: Shape
    time_axis: int | None

    def as_rows(self, x: np.ndarray) -> np.ndarray:
        """To `[T, rows, ...]`."""
        if self.time_axis == 0 and len(self.batch) == 1:
            return x
        num_steps = 1 if self.time_axis is None else self.shape[self.time_axis]
        features, num_rows = x.shape[len(self.shape) :], math.prod(self.batch)
        if self.time_axis:
            return x.reshape(num_rows, num_steps, *features).swapaxes(0, 1)
        return x.reshape(num_steps, num_rows, *features)

    def from_rows(self, y: np.ndarray) -> np.ndarray:
        """From `[T, rows, ...]`, to a contiguous array."""
        steps = () if self.time_axis is None else y.shape[:1]
        if self.time_axis:
            return np.ascontiguousarray(y.swapaxes(0, 1)).reshape(self.batch + steps + y.shape[2:])
        return np.ascontiguousarray(y).reshape(steps + self.batch + y.shape[2:])


class Arguments(NamedTuple):
    """The arrays are `[T, rows, ...]`. The mask includes the lengths, and covers the resets."""

    axes: Axes
    xs: list[np.ndarray]
    mask: np.ndarray | None
    reset: np.ndarray | None


def compiled_dtype(dtype: Any) -> np.dtype:
    """Half precision is widened, since the kernel has none."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


class _Leaf(NamedTuple):
    path: str
    shape: Shape
    dtype: np.dtype
    checks: list[tuple[str, Callable[[np.ndarray], None]]]  # of the layers that read it


class Inputs:
    """`x` has the type of one step of one row."""

    def __init__(self, x: PyTree, time_major: bool, checks: Sequence[tuple[int, str, Any]]):
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(x)
        self._time_major = time_major
        self._is_array = jax.tree_util.treedef_is_leaf(self._structure)
        self._leaves = [
            _Leaf(
                name_at("", path),
                x.shape,
                x.dtype,
                [c[1:] for c in dict.fromkeys(checks) if c[0] == i],
            )
            for i, (path, x) in enumerate(leaves)
        ]

    def checked(
        self, xs: PyTree, has_time: bool, lengths: Any = None, mask: Any = None, reset: Any = None
    ) -> Arguments:
        root = "xs" if has_time else "x"
        arrays = [xs] if self._is_array and type(xs) is np.ndarray else self._arrays(xs, root)
        shape = arrays[0].shape[: max(arrays[0].ndim - len(self._leaves[0].shape), 0)]
        for x, leaf in zip(arrays, self._leaves, strict=True):
            if x.shape != shape + leaf.shape or len(shape) < has_time:
                raise self._shape_error(root, leaf, x, shape, has_time)
        if not has_time:
            axes = Axes(shape, shape, None)
        elif self._time_major:
            axes = Axes(shape, shape[1:], 0)
        else:
            axes = Axes(shape, shape[:-1], len(shape) - 1)
        if lengths is not None or mask is not None or reset is not None:
            mask, reset = self._flags(arrays[0], axes, as_masks(lengths, mask, reset))
        arrays = list(map(axes.as_rows, arrays))
        for i, leaf in enumerate(self._leaves):
            if leaf.checks or arrays[i].dtype != leaf.dtype:
                arrays[i] = _converted(arrays[i], leaf, mask, root + leaf.path)
        return Arguments(axes, arrays, mask, reset)

    def _arrays(self, xs: PyTree, root: str) -> list[np.ndarray]:
        if self._is_array and not isinstance(xs, dict | tuple):
            return [_on_host(xs if isinstance(xs, int | float) else as_array(xs, root), root)]
        leaves, structure = jax.tree.flatten(as_arrays(xs, root, keep=(jax.Array, int, float)))
        if self._structure != structure:
            expected = "one array" if self._is_array else f"a {self._structure}"
            raise ValueError(f"{root} must be {expected}, {_AS_IN_EXAMPLE}, but is {describe(xs)}")
        return [_on_host(x, root) for x in leaves]

    def _shape_error(
        self, root: str, leaf: _Leaf, x: np.ndarray, leading: Shape, has_time: bool
    ) -> ValueError:
        axes = ["T", "*batch"][:: 1 if self._time_major else -1] if has_time else ["*batch"]
        expected = f"[{', '.join([*axes, *map(str, leaf.shape)])}], {_AS_IN_EXAMPLE}"
        if leaf is not self._leaves[0]:
            expected += f", and start with {leading} like {root}{self._leaves[0].path}"
        return ValueError(f"{root}{leaf.path} must have shape {expected}, but has shape {x.shape}")

    def _flags(self, x: np.ndarray, axes: Axes, masks: Masks) -> tuple[Any, Any]:
        lengths, mask, reset = map(_on_host, masks, masks._fields)
        num_steps = axes.shape[axes.time_axis or 0]
        is_right = all(flags is None or flags.shape == axes.shape for flags in (mask, reset))
        if lengths is not None and is_right:
            is_right = (
                lengths.shape == axes.batch and not ((lengths < 0) | (lengths > num_steps)).any()
            )
        if not is_right:
            find_layout(x, masks, len(axes.batch), time_major=self._time_major)
            raise AssertionError("find_layout says what is wrong")
        mask, reset = (
            flags if flags is None else axes.as_rows(flags != 0) for flags in (mask, reset)
        )
        if lengths is not None:
            within = np.arange(num_steps)[:, None] < lengths.reshape(-1)
            mask = within if mask is None else mask & within
        return mask, reset if mask is None or reset is None else reset & mask


def _on_host(x: Any, name: str) -> Any:
    if is_traced(x):
        raise ValueError(
            f"{name} is traced, but a compiled model runs outside JAX: under jit, use rnn.apply"
        )
    return None if x is None else np.asarray(x)


def _converted(x: np.ndarray, leaf: _Leaf, mask: np.ndarray | None, name: str) -> np.ndarray:
    kind = "f" if x.dtype.kind == "V" and jnp.issubdtype(x.dtype, jnp.floating) else x.dtype.kind
    is_id = kind == "b" and leaf.dtype.kind in "iu" and leaf.checks
    if (kind not in _CONVERTIBLE[leaf.dtype.kind] or is_id) and x.size:
        raise ValueError(
            f"{name} must have a dtype like {leaf.dtype}, {_AS_IN_EXAMPLE}, but has {x.dtype}"
        )
    if not leaf.checks and leaf.dtype.kind in "fc":
        return x.astype(leaf.dtype)
    real = x.reshape(len(x) * x.shape[1], *leaf.shape) if mask is None else x[mask]
    for layer, check in leaf.checks:
        try:
            check(real)
        except ValueError as error:
            raise ValueError(f"{layer} {error}") from None
    may_wrap = x.dtype != leaf.dtype and leaf.dtype.kind in "biu"
    if may_wrap and (changed := real[real.astype(leaf.dtype) != real]).size:
        raise ValueError(f"{name} holds {changed[0]}, which does not fit in {leaf.dtype}")
    return x.astype(leaf.dtype, copy=False)
