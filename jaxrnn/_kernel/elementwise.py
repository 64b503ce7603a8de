"""The IR's element-wise operations on vectors. Each gives what XLA's gives, up to rounding."""

import math
import operator
from collections.abc import Callable

from jaxrnn._kernel.builder import BOOL, BYTES, DOUBLE, FLOAT, INDEX, INT, Value
from jaxrnn._kernel.functions import FUNCTIONS, polynomial

KINDS = {"bool": BOOL, "int32": INT, "int64": INDEX, "float32": FLOAT, "float64": DOUBLE}


def _convert(x: Value, dtype: str) -> Value:
    kind = KINDS[dtype]
    zero = x.builder.constant(0, kind, x.lanes)
    if kind == BOOL:
        return ~x.equals(0)
    if x.kind == BOOL:
        return x.select(1, zero)
    if x.is_float and not zero.is_float:  # it saturates, and NaN gives 0
        return x.builder.call(f"llvm.fptosi.sat.{zero.suffix}.{x.suffix}", x, like=zero)
    if zero.is_float and not x.is_float:
        return x.cast("sitofp", kind)
    wider, narrower = ("fpext", "fptrunc") if x.is_float else ("sext", "trunc")
    return x.cast(wider if BYTES[kind] > BYTES[x.kind] else narrower, kind)


def _divide(x: Value, y: Value) -> Value:
    if x.is_float:
        return x / y
    # The processor traps on a divisor of 0, and on -1 if the result overflows.
    return y.equals(0).select(-1, y.equals(-1).select(-x, x // _safe_divisor(y)))


def _remainder(x: Value, y: Value) -> Value:
    return x % y if x.is_float else y.equals(0).select(x, x % _safe_divisor(y))


def _safe_divisor(y: Value) -> Value:
    return (y.equals(0) | y.equals(-1)).select(1, y)


def _maximum(x: Value, y: Value) -> Value:
    if x.kind == BOOL:
        return x | y
    return _extreme("maximum", x, y) if x.is_float else x.intrinsic("smax", y)


def _minimum(x: Value, y: Value) -> Value:
    if x.kind == BOOL:
        return x & y
    return _extreme("minimum", x, y) if x.is_float else x.intrinsic("smin", y)


def _extreme(name: str, x: Value, y: Value) -> Value:
    """Without vectors, LLVM may call `fmaximumf`, which few C libraries have."""
    return x.intrinsic(name, y) if x.builder.has_vectors else combine(name[:3], x, y)


def _abs(x: Value) -> Value:
    return x.intrinsic("fabs") if x.is_float else (x < 0).select(-x, x)


def _integer_pow(x: Value, exponent: int) -> Value:
    if exponent <= 0:
        return 1 / _integer_pow(x, -exponent) if exponent else x.like(1)
    if exponent == 1:
        return x
    half = _integer_pow(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _shift(instruction: str) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        last = 8 * BYTES[x.kind] - 1
        is_within = (count >= 0) & (count <= last)  # LLVM leaves any other shift undefined
        text = f"{instruction} {x}, {is_within.select(count, last).text}"
        shifted = x.builder.emit(x.kind, x.lanes, text)
        return shifted if instruction == "ashr" else is_within.select(shifted, 0)

    return shift


def _comparison(name: str) -> Callable[[Value, Value], Value]:
    compare = getattr(operator, name)
    # As a signed number of one bit, True is -1.
    return lambda x, y: compare(y, x) if x.kind == BOOL else compare(x, y)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **FUNCTIONS,
    **{name: _comparison(name) for name in ("lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    "add_any": operator.add,
    "div": _divide,
    "rem": _remainder,
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "is_finite": lambda x: _abs(x) < math.inf,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x, to_even: x.intrinsic("rint" if to_even else "round"),
    "abs": _abs,
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _integer_pow,
    "polynomial": lambda x, *coefficients: polynomial(x, coefficients[::-1]),
    "select_n": lambda condition, if_false, if_true: condition.select(if_true, if_false),
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, dtype: x.cast("bitcast", KINDS[dtype]),
}


def combine(op: str, total: Value, x: Value) -> Value:
    """One step of a reduction. A maximum or minimum is quicker if either sign of zero will do."""
    if x.is_float and op in ("max", "min"):
        return x.equals(x).select(getattr(total, op)(x), x)
    return ELEMENTWISE[op](total, x)
