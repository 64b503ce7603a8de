"""JAX's element-wise primitives as ONNX's operators.

onnxruntime lacks many operators for booleans, and approximates some functions only in absolute
terms. So those are written out in operators that are right on the whole range.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxrnn._kernel.functions import erfc_coefficients
from jaxrnn.interop.onnx._builder import Builder

_SAME = (
    *("add", "sub", "mul", "neg", "max", "min", "abs", "sign", "floor", "ceil", "exp", "log"),
    *("tanh", "sqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh"),
    *("acosh", "atanh"),
)
_COMPARISONS = {"lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"}
_OF_NUMBERS = (
    {name: name.title() for name in _SAME} | _COMPARISONS | {"add_any": "Add", "eq": "Equal"}
)
_OF_BOOLEANS = {"and": "And", "mul": "And", "min": "And", "or": "Or", "add": "Or", "max": "Or"}
_OF_BOOLEANS |= {"xor": "Xor", "ne": "Xor", "not": "Not", "eq": "Equal"}


def select(builder: Builder, dtype: Any, which: Any, if_true: Any, if_false: Any) -> str:
    op = builder.op
    if dtype.kind != "b":
        return op("Where", which, if_true, if_false)
    return op("Or", op("And", which, if_true), op("And", op("Not", which), if_false))


def elementwise(builder: Builder, name: str, params: Any, dtypes: list[Any], xs: list[Any]) -> Any:
    """The result, with broadcasting, or None if there is no rule. `dtypes` ends with its own."""
    (dtype, *_, result), x = dtypes, xs[0]

    def op(kind: str, *inputs: Any, **attributes: Any) -> str:
        typed = (np.array(i, dtype) if isinstance(i, int | float) else i for i in inputs)
        return builder.op(kind, *typed, **attributes)

    if name == "select_n":
        flags = (
            [x]
            if dtype.kind == "b"
            else [op("GreaterOrEqual", x, n) for n in range(1, len(xs) - 1)]
        )
        cases = zip(flags, xs[2:], strict=True)
        return functools.reduce(lambda y, c: select(builder, result, c[0], c[1], y), cases, xs[1])
    if name == "convert_element_type":
        if (dtype.kind, result.kind) != ("f", "i"):
            return builder.cast(x, result)
        low, high = np.iinfo(result).min, np.iinfo(result).max  # JAX saturates, and NaN gives 0
        inside = builder.cast(op("Where", op("IsNaN", x), 0, op("Max", x, low)), result)
        return op("Where", op("GreaterOrEqual", x, high), np.array(high, result), inside)
    if dtype.kind == "b" and name in _COMPARISONS:
        return op(_COMPARISONS[name], *(builder.cast(x, np.int32) for x in xs))
    if name in (table := _OF_BOOLEANS if dtype.kind == "b" else _OF_NUMBERS):
        return op(table[name], *xs)
    if name == "pow":
        return op("Pow", x, builder.cast(xs[1], dtype))
    if name == "integer_pow":
        power = functools.reduce(lambda y, _: op("Mul", y, x), range(1, abs(params["y"])), x)
        return (
            op("Pow", x, 0)
            if params["y"] == 0
            else power
            if params["y"] > 0
            else op("Reciprocal", power)
        )
    if name == "round" and params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        is_half = op("Equal", op("Sub", x, op("Floor", x)), 0.5)
        return op("Where", is_half, op("Add", x, op("Mul", op("Sign", x), 0.5)), op("Round", x))
    # Inside a `Scan`, onnxruntime's fusion of `1 / x * y` breaks the graph.
    if name == "div" and dtype.kind == "f" and not isinstance(x, str) and (x == 1).all():
        return op("Reciprocal", xs[1])
    if name in ("div", "rem") and dtype.kind == "i":  # a divisor of zero would stop onnxruntime
        is_zero = op("Equal", xs[1], 0)
        quotient = op("Where", is_zero, -1, op("Div", x, op("Where", is_zero, 1, xs[1])))
        return quotient if name == "div" else op("Sub", x, op("Mul", quotient, xs[1]))
    return _FORMULAS[name](op, *xs) if name in _FORMULAS and dtype.kind != "b" else None


def _log1p(op: Callable[..., str], x: Any) -> str:
    rounded = op("Add", x, 1)
    ratio = op("Div", op("Log", rounded), op("Sub", rounded, 1))
    is_itself = op("Or", op("Equal", rounded, 1), op("Equal", x, math.inf))
    return op("Where", is_itself, x, op("Mul", x, ratio))


def _erfc(op: Callable[..., Any], x: Any) -> Any:
    size = op("Min", op("Abs", x), 10)
    u, (first, *others) = op("Div", op("Sub", size, 2), op("Add", size, 2)), erfc_coefficients()
    series: Any = functools.reduce(lambda y, c: op("Add", op("Mul", u, y), c), others, first)
    gaussian = op("Exp", op("Neg", op("Mul", x, x)))
    tail = op("Mul", op("Div", series, op("Add", size, 0.5)), gaussian)
    return op("Where", op("Less", x, 0), op("Sub", 2, tail), tail)


_FORMULAS: dict[str, Callable[..., str]] = {
    "div": lambda op, x, y: op("Div", x, y),
    "rem": lambda op, x, y: op("Mod", x, y, fmod=1),
    "ne": lambda op, x, y: op("Not", op("Equal", x, y)),
    "round": lambda op, x: op("Round", x),
    "square": lambda op, x: op("Mul", x, x),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "exp2": lambda op, x: op("Pow", 2, x),
    "clamp": lambda op, low, x, high: op("Min", op("Max", x, low), high),
    "is_finite": lambda op, x: op("Less", op("Abs", x), math.inf),
    "logistic": lambda op, x: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1)),
    "expm1": lambda op, x: op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1)),
    "log1p": _log1p,
    "erfc": _erfc,
}
