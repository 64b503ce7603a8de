"""Finds the input sizes at which a forward pass may take another path than on the example."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrnn.interop._network import SIZES

LARGEST = 0  # in place of a boundary that is unknown: the largest size that fits in memory
_LIBRARIES = "torch", "numpy", "jax", "jaxrnn"


class Size:
    """A number that depends on T or B. Comparing it notes the sizes at which the answer changes."""

    values: np.ndarray  # what it would be with each of `SIZES` as T, and then with each as B
    boundaries: set[tuple[int, int]]  # pairs of 0 for T or 1 for B, and a size
    plain: int | float

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __int__(self) -> int:
        return int(self._untracked())

    def __float__(self) -> float:
        return float(self._untracked())

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        self._untracked()
        return getattr(ufunc, method)(*(getattr(x, "plain", x) for x in operands), **options)

    def _untracked(self) -> int | float:
        if not _is_library(sys._getframe(2)):
            axes = np.flatnonzero(np.ptp(self.values, axis=1)).tolist()
            self.boundaries.update((axis, LARGEST) for axis in axes)
        return self.plain


def _is_library(frame: Any) -> bool:
    """What the libraries do with a size only checks or makes shapes."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


_KINDS = {kind: type("Size", (Size, kind), {}) for kind in (int, float)}


def sized(number: int | float, values: np.ndarray, boundaries: set[tuple[int, int]]) -> Any:
    size = _KINDS[int if isinstance(number, int) else float](number)
    size.plain, size.values, size.boundaries = number, values, boundaries
    return size


def _method(operation: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        others = tuple(x.item() if isinstance(x, np.number) else x for x in others)
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = operation(*(getattr(x, "plain", x) for x in operands))
        is_comparison, is_library = isinstance(result, bool), _is_library(sys._getframe(1))
        if is_comparison and is_library:
            return result
        with np.errstate(all="ignore"):
            on_arrays: Any = _ROUNDINGS.get(operation, operation)
            values = on_arrays(*(getattr(x, "values", x) for x in operands))
        has_jumps = is_comparison or operation in (*_ROUNDINGS, operator.floordiv, operator.mod)
        if has_jumps and not is_library:
            for axis, answers in enumerate(values):
                is_mod = operation is operator.mod
                jumps = answers[1:] < answers[:-1] if is_mod else answers[1:] != answers[:-1]
                for i in np.flatnonzero(jumps)[: 1 + is_comparison]:
                    self.boundaries.update((axis, int(size)) for size in SIZES[i : i + 2])
        return result if is_comparison else sized(result, values, self.boundaries)

    return method


_ROUNDINGS: dict[Any, Any] = {
    math.ceil: np.ceil,
    math.floor: np.floor,
    math.trunc: np.trunc,
    round: np.round,
}
for _rounding in _ROUNDINGS:
    setattr(Size, f"__{_rounding.__name__}__", _method(_rounding))
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod"
for _name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", *_ARITHMETIC:
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(Size, f"__r{_name}__", _method(getattr(operator, _name), is_reflected=True))
Size.__bool__ = _method(lambda size: size != 0)  # type: ignore[attr-defined]
