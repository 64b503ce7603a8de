"""Nodes without params or state. Each is a function of one row's features at one step."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._checks import check_count, describe
from jaxrnn._masks import shard_rows_alike
from jaxrnn._types import Array, PyTree, at_least_float32, common_dtype, is_inexact
from jaxrnn.layers.base import Layer, label_of, set_fields
from jaxrnn.layers.context import Context


class _OnFeatures(Layer):
    """`_compute` is mapped over time and the batch, so it cannot mix rows or steps."""

    _sources: ClassVar[tuple[str, ...] | None] = ("x",)  # None for any number of them

    def _compute(self, *features: Any) -> PyTree:
        raise NotImplementedError

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        num_axes, compute = 1 + len(ctx.batch_shape), self._compute
        for _ in range(num_axes):
            compute = jax.vmap(compute)
        sources = self._sources_in(xs, ctx)
        try:
            return state, compute(*shard_rows_alike(sources, num_axes))
        except (IndexError, TypeError, ValueError) as error:  # JAX's, for shapes that do not fit
            shapes = jax.tree.map(lambda x: x.shape[num_axes:], xs)
            raise ValueError(
                f"{label_of(self, ctx)} cannot run on features of shape {shapes}, "
                f"after the batch axes {ctx.batch_shape}: {error}"
            ) from error

    def _sources_in(self, xs: PyTree, ctx: Context) -> tuple[Any, ...]:
        sources = tuple(xs) if isinstance(xs, tuple | list) else (xs,)
        names = self._sources or sources
        if len(sources) != len(names) or not all(hasattr(x, "shape") for x in sources):
            wanted = "" if self._sources is None else f" ({', '.join(self._sources)})"
            found = " and ".join(map(describe, sources))
            raise ValueError(f"{label_of(self, ctx)} takes arrays{wanted}, but got {found}")
        return sources


@dataclasses.dataclass(frozen=True)
class Identity(Layer):
    """Passes its input on: `y = x`, for any shapes.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Identity(), {}, [[1.0], [2.0]], lengths=1)[1].tolist()
        [[1.0], [0.0]]
    """

    _keeps_shape: ClassVar[bool] = True

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        return state, xs


@dataclasses.dataclass(frozen=True)
class Split(_OnFeatures):
    """Cuts a feature axis of length n into a tuple of parts. In a `Graph`, one is `"label[0]"`.

    Args:
        sections: the parts' lengths, which must add up to n; or their count k. As in `torch.chunk`,
            each then has length `ceil(n / k)` but the last, and there may be fewer than k.
        axis: among one step's features.

    Example:
        >>> import jaxrnn as rnn
        >>> [part.tolist() for part in rnn.apply(Split(2), {}, [[1.0, 2.0, 3.0]])[1]]
        [[[1.0, 2.0]], [[3.0]]]
    """

    sections: int | Sequence[int]
    _: dataclasses.KW_ONLY
    axis: int = -1

    def __post_init__(self) -> None:
        _check_axis(self.axis)
        if isinstance(self.sections, Sequence) and self.sections:
            set_fields(self, sections=_integers(self.sections, "sections", minimum=0))
        else:
            check_count(self.sections, "sections")

    def _lengths(self, total: int) -> tuple[int, ...]:
        if not isinstance(self.sections, Sequence):
            size = max(-(-total // self.sections), 1)
            return tuple(min(size, total - start) for start in range(0, max(total, 1), size))
        if sum(self.sections) != total:
            raise ValueError(f"sections {self.sections} must add up to {total}")
        return tuple(self.sections)

    def _compute(self, x: Array) -> tuple[Array, ...]:
        axis = _axis_of(x, self.axis)
        return tuple(jax.lax.split(x, self._lengths(x.shape[axis]), axis))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concatenate(_OnFeatures):
    """Joins its sources along a feature axis. Their other axes must agree.

    A source with no feature axis, `[T, *batch]`, counts as one feature.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Concatenate(), {}, ([[1.0]], [[2.0, 3.0]]))[1].tolist()
        [[1.0, 2.0, 3.0]]
    """

    axis: int = -1
    _sources = None

    def __post_init__(self) -> None:
        _check_axis(self.axis)

    def _compute(self, *xs: Array) -> Array:
        parts = [jnp.atleast_1d(x) for x in _promoted(*xs)]
        return jnp.concatenate(parts, _axis_of(parts[0], self.axis))


@dataclasses.dataclass(frozen=True)
class Add(_OnFeatures):
    """`y = x_1 + ... + x_n`. The sources broadcast, over their feature axes only.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Add(), {}, ([[1.0, 2.0]], [[10.0]]))[1].tolist()
        [[11.0, 12.0]]
    """

    _sources = None
    _keeps_shape: ClassVar[bool] = True

    def _compute(self, *xs: Array) -> Array:
        return _reduce(operator.add, xs)


@dataclasses.dataclass(frozen=True)
class Multiply(_OnFeatures):
    """`y = x_1 * ... * x_n`. The sources broadcast, over their feature axes only.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Multiply(), {}, ([[1.0, 2.0]], [[10.0]]))[1].tolist()
        [[10.0, 20.0]]
    """

    _sources = None
    _keeps_shape: ClassVar[bool] = True

    def _compute(self, *xs: Array) -> Array:
        return _reduce(operator.mul, xs)


@dataclasses.dataclass(frozen=True)
class Select(_OnFeatures):
    """`y = where(condition, if_true, if_false)`, of three sources that broadcast as in `Add`.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Select(), {}, ([True, False], [[1.0], [2.0]], [[8.0], [9.0]]))[1].tolist()
        [[1.0], [9.0]]
    """

    _sources = "condition", "if_true", "if_false"

    def _compute(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        condition, if_true, if_false = _broadcast(condition, *_promoted(if_true, if_false))
        return jnp.where(condition.astype(bool), if_true, if_false)


@dataclasses.dataclass(frozen=True)
class Reshape(_OnFeatures):
    """Gives each step's features a new `shape`, in row-major order. One length may be -1.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Reshape((2, -1)), {}, jnp.ones((5, 4, 6)))[1].shape
        (5, 4, 2, 3)
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        shape = (self.shape,) if isinstance(self.shape, numbers.Integral) else self.shape
        set_fields(self, shape=_integers(shape, "shape", minimum=-1))
        if self.shape.count(-1) > 1:
            raise ValueError(f"shape may hold only one -1, but is {self.shape}")

    def _compute(self, x: Array) -> Array:
        if -1 in self.shape and not math.prod(self.shape):
            raise ValueError(f"the -1 in {self.shape} could be any length")
        return x.ravel().reshape(self.shape)  # explicit sharding follows only a merge or a split


@dataclasses.dataclass(frozen=True)
class Transpose(_OnFeatures):
    """Permutes each step's feature axes: axis i of the result is axis `axes[i]` of the source.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Transpose((1, 0)), {}, jnp.ones((5, 4, 2, 3)))[1].shape
        (5, 4, 3, 2)
    """

    axes: Sequence[int]

    def __post_init__(self) -> None:
        rank = len(self.axes) if isinstance(self.axes, Sequence) else 0
        set_fields(self, axes=_integers(self.axes, "axes", minimum=-rank))
        if sorted(axis + rank * (axis < 0) for axis in self.axes) != list(range(rank)):
            raise ValueError(f"axes must name each feature axis once, but is {self.axes}")

    def _input_rank(self) -> int | None:
        return len(self.axes)

    def _compute(self, x: Array) -> Array:
        if x.ndim != len(self.axes):
            raise ValueError(f"axes {self.axes} are for {len(self.axes)} feature axes")
        return x.transpose(self.axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gather(_OnFeatures):
    """`y[i] = x[indices[i]]` along a feature axis, as in `take_along_axis`.

    Its sources are `x` and the integers `indices`; one index per row and step needs no feature
    axis. An index outside `[0, n)` never wraps: it gives NaN, or -1 if `x` holds integers.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Gather(), {}, ([[5.0, 6.0, 7.0]], [[2, 0]]), batch_rank=0)[1].tolist()
        [[7.0, 5.0]]
    """

    axis: int = -1
    _sources = "x", "indices"

    def __post_init__(self) -> None:
        _check_axis(self.axis)

    def _compute(self, x: Array, indices: Array) -> Array:
        axis = _axis_of(x, self.axis)
        indices, is_inside = _checked_indices(indices, x, axis)
        return jnp.where(is_inside, _take(x, indices, axis), _invalid(x))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scatter(_OnFeatures):
    """A copy of `x` with `y[indices[i]] = updates[i]` along a feature axis, or `+=` for a sum.

    Its sources are `x`, the integers `indices`, and `updates` in the shape of `indices`. An index
    outside `[0, n)` never wraps: it makes that step's result NaN, or -1 if that holds integers.

    Args:
        axis: among one step's features.
        mode: "replace", in which the last of equal indices wins, or "sum".

    Example:
        >>> import jaxrnn as rnn
        >>> sources = [[1.0, 1.0, 1.0]], [[2, 2]], [[5.0, 7.0]]
        >>> rnn.apply(Scatter(mode="sum"), {}, sources, batch_rank=0)[1].tolist()
        [[1.0, 1.0, 13.0]]
    """

    axis: int = -1
    mode: str = "replace"
    _sources = "x", "indices", "updates"

    def __post_init__(self) -> None:
        _check_axis(self.axis)
        if self.mode not in ("replace", "sum"):
            raise ValueError(f"mode must be 'replace' or 'sum', but is {self.mode!r}")

    def _compute(self, x: Array, indices: Array, updates: Array) -> Array:
        axis = _axis_of(x, self.axis)
        if jnp.atleast_1d(updates).shape != jnp.atleast_1d(indices).shape:
            raise ValueError("updates must have the shape of indices")
        indices, is_inside = _checked_indices(indices, x, axis)
        x, updates = _promoted(x, jnp.broadcast_to(updates, indices.shape))
        grid = np.indices(indices.shape, np.int32, sparse=True)
        places = (*grid[:axis], indices, *grid[axis + 1 :])
        if self.mode == "sum":
            y = _widened(x).at[places].add(_widened(updates)).astype(x.dtype)
        else:  # XLA leaves open which of equal indices wins
            turns = jnp.broadcast_to(grid[axis], indices.shape)
            winners = jnp.full_like(x, -1, jnp.int32).at[places].max(turns)
            y = jnp.where(winners < 0, x, _take(updates, winners, axis))
        return jnp.where(is_inside.all(), y, _invalid(y))


@dataclasses.dataclass(frozen=True)
class Function(_OnFeatures):
    """`y = function(*sources)`, called on one row's features at one step, as under `vmap`.

    The function may return an array, or a tuple or dict of them. Give one that is defined once: a
    `lambda` that is written again makes an unequal layer. For weights or state, subclass `Layer`.

    Example:
        >>> import jaxrnn as rnn
        >>> rnn.apply(Function(jnp.dot), {}, ([[1.0, 2.0]], [[3.0, 4.0]]))[1].tolist()
        [11.0]
    """

    function: Callable[..., PyTree]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"function must be callable, but is {self.function!r}")

    def _sources_in(self, xs: PyTree, ctx: Context) -> tuple[Any, ...]:
        return tuple(xs) if isinstance(xs, tuple | list) else (xs,)

    def _compute(self, *sources: PyTree) -> PyTree:
        return self.function(*sources)


def _integers(values: Any, name: str, minimum: int) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise ValueError(f"{name} must be a tuple of integers, but is {values!r}")
    for value in values:
        check_count(value, f"each of {name}", minimum=minimum)
    return tuple(map(int, values))


def _check_axis(axis: Any) -> None:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ValueError(f"axis must be an integer, but is {axis!r}")


def _axis_of(x: Array, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is not one of their axes")
    return axis % x.ndim


def _promoted(*xs: Array) -> list[Array]:
    return [x.astype(common_dtype(*xs)) for x in xs]


def _widened(x: Array) -> Array:
    return x.astype(at_least_float32(x.dtype)) if is_inexact(x) else x


def _broadcast(*xs: Array) -> list[Array]:
    return [jnp.broadcast_to(x, np.broadcast_shapes(*(x.shape for x in xs))) for x in xs]


def _reduce(operation: Callable[[Array, Array], Array], xs: Sequence[Array]) -> Array:
    terms = _broadcast(*_promoted(*xs))
    return functools.reduce(operation, map(_widened, terms)).astype(terms[0].dtype)


def _checked_indices(indices: Array, x: Array, axis: int) -> tuple[Array, Array]:
    """The indices, shaped like `x` on every other axis and clipped; and which were in range."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(f"indices must be integers, but have dtype {indices.dtype}")
    if indices.ndim not in (0, x.ndim):
        raise ValueError("indices must have as many feature axes as x, or none")
    count = indices.shape[axis] if indices.ndim else 1
    indices = jnp.broadcast_to(indices, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    clipped = jnp.clip(indices, 0, x.shape[axis] - 1)
    return clipped.astype(jnp.int32), clipped == indices


def _take(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, indices, axis, mode="clip")


def _invalid(like: Array) -> np.ndarray:
    return np.array(np.nan if is_inexact(like) else -1).astype(like.dtype)
