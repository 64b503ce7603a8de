"""Transcendental functions on vectors of either float. `docs/kernel.md` gives their errors.

They all propagate NaN. Like XLA's, they rely on the processor to flush subnormal numbers to zero.
A lane's result never depends on the other lanes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from jaxrnn._kernel.builder import BOOL, DOUBLE, FLOAT, INDEX, INT, Local, Value


@dataclasses.dataclass(frozen=True)
class _Format:
    """The layout of a float, and the degrees of the polynomials that reach its precision."""

    integer: str  # the kind of the same size
    fraction_bits: int
    bias: int
    ln2_bits: int  # so few that a multiple by an exponent is exact
    exp_degree: int
    log_degree: int
    sin_degree: int

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)


_FORMATS = {
    FLOAT: _Format(INT, 23, 127, ln2_bits=9, exp_degree=4, log_degree=3, sin_degree=3),
    DOUBLE: _Format(INDEX, 52, 1023, ln2_bits=32, exp_degree=10, log_degree=6, sin_degree=6),
}
# Two series that gain a bit with each term.
_LN2 = Fraction(sum(2 ** (200 - n) // n for n in range(1, 200)), 2**200)
_HALF_PI = Fraction(
    sum(2 ** (200 + n) // ((2 * n + 1) * math.comb(2 * n, n)) for n in range(200)), 2**200
)
_TURN_BITS = 20  # an angle of up to 2**20 is reduced here, and a larger one by the C library


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """Rounds once or twice, as the processor can, so no function may count on either."""
    return a.intrinsic("fmuladd", b, c)


def _abs(x: Value) -> Value:
    return x.intrinsic("fabs")


def _bits(x: Value) -> Value:
    return x.cast("bitcast", _FORMATS[x.kind].integer)


def _and_bits(x: Value, bits: int) -> Value:
    return (_bits(x) & bits).cast("bitcast", x.kind)


def _convert(x: Value, kind: str) -> Value:
    return x if x.kind == kind else x.cast("fpext" if kind == DOUBLE else "fptrunc", kind)


def _with_sign_of_zero(x: Value, result: Value) -> Value:
    """`result`, except that an `x` of 0.0 or -0.0 is returned as it is."""
    return x.equals(0).select(x, result)


@functools.cache
def _fit(f: Callable[[float], float], low: float, high: float, degree: int) -> Sequence[float]:
    """Interpolates `f` at Chebyshev points, which is near minimax. Highest degree comes first."""
    points = low + (high - low) * (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) / 2
    # Elimination leaves a residual of one rounding, however ill-conditioned the matrix is.
    return np.linalg.solve(np.vander(points), [f(point) for point in points]).tolist()


def polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    first, *others = coefficients
    return functools.reduce(lambda total, c: _fma(total, x, c), others, x.like(first))


def _pieces(constant: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `constant`. Each but the last holds `bits` more binary places."""
    if count == 1:
        return [float(constant)]
    whole = round(constant * 2**bits)
    rest = _pieces(constant * 2**bits - whole, bits, count - 1)
    return [piece / 2**bits for piece in (whole, *rest)]


def _reduce(x: Value, n: Value, pieces: Sequence[float]) -> Value:
    """`x - n * sum(pieces)`, without the rounding of the product."""
    return functools.reduce(lambda rest, piece: _fma(n, -piece, rest), pieces, x)


def _libm(name: str, *xs: Value) -> Value:
    """Calls the C library's function of doubles for each lane, which is slow."""
    builder, doubles = xs[0].builder, [_convert(x, DOUBLE) for x in xs]
    # The library goes wrong on a subnormal number when the processor reads it as zero.
    doubles = [(_abs(x) < _FORMATS[DOUBLE].tiny).select(x * 0, x) for x in doubles]
    result = Local(doubles[0])
    with builder.loop(0, xs[0].lanes) as lane:
        scalars = [builder.emit(DOUBLE, 0, f"extractelement {x}, {lane}") for x in doubles]
        y = builder.call(name, *scalars, like=scalars[0])
        result.value = builder.emit(
            DOUBLE, xs[0].lanes, f"insertelement {result.value}, {y}, {lane}"
        )
    return _convert(result.value, xs[0].kind)


def _exp_remainder(r: float) -> float:
    return math.fsum(r**n / math.factorial(n + 2) for n in range(16))


def _estrin(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """`polynomial`, by pairs of terms, so that half as many operations wait for each other."""
    start = len(coefficients) % 2
    pairs = [_fma(x, a, b) for a, b in zip(*[iter(coefficients[start:])] * 2, strict=True)]
    return polynomial(square, [*coefficients[:start], *pairs])


def _nearest_power(x: Value, log2_of_base: float) -> tuple[Value, Value]:
    """Returns the integer `n` that is nearest to `x * log2_of_base`, and `2**n`.

    `2**n` is 0 for the n just below the normal range, and inf for the n just above it.
    """
    form = _FORMATS[x.kind]
    # Adding this rounds to an integer n, and leaves n + bias in the low bits.
    rounder = 1.5 * 2**form.fraction_bits + form.bias
    rounded = _fma(x, log2_of_base, rounder)
    return rounded - rounder, (_bits(rounded) << form.fraction_bits).cast("bitcast", x.kind)


def _exp_series(r: Value, factor: float = 1, degree: int | None = None) -> tuple[Value, Value]:
    """Returns `r**2` and `q`, where `exp(factor * r) = 1 + factor * (r + q * r**2)`."""
    series = _fit(_exp_remainder, -0.35, 0.35, degree or _FORMATS[r.kind].exp_degree)
    scaled = [c * factor ** (len(series) - i) for i, c in enumerate(series)]
    return (square := r * r), _estrin(r, square, scaled)


def _split_exp(x: Value, base: float = math.e, degree: int | None = None) -> tuple[Value, Value]:
    """Returns `2**n` and `p`, where `base**x = 2**n * (1 + p)`. The base is e or 2."""
    n, scale = _nearest_power(x, math.log2(base))
    pieces = _pieces(_LN2, _FORMATS[x.kind].ln2_bits, 2)
    r = (x - n) * math.log(2) if base == 2 else _reduce(x, n, pieces)
    return scale, _fma(*_exp_series(r, degree=degree), r)


def _underflow(x: Value, base: float = math.e) -> int:
    """`_split_exp` gives a `2**n` of 0 at minus this, and of inf at one more than this."""
    return int(_FORMATS[x.kind].bias / math.log2(base))


def _split_any_exp(x: Value, base: float = math.e) -> tuple[Value, Value, Value]:
    """Like `_split_exp`, with a third factor that is 2 where `2**n` alone would overflow."""
    limit, largest = _underflow(x, base), 2.0 ** _FORMATS[x.kind].bias
    scale, p = _split_exp(x.max(-limit).min(limit + 1), base)
    overflows = scale > largest
    return scale.min(largest), p, overflows.select(2.0, x.like(1.0))


def exp(x: Value, base: float = math.e) -> Value:
    scale, p, last = _split_any_exp(x, base)
    return (p + 1) * scale * last


def expm1(x: Value) -> Value:
    scale, p, last = _split_any_exp(x)
    return _with_sign_of_zero(x, _fma(scale, p, scale - 1) * last)


def tanh(x: Value) -> Value:
    """Each step of most cells waits for this and for `logistic`, so both have short chains."""
    size = _abs(x).min(20.0)
    n, scale = _nearest_power(size, 2 / math.log(2))
    r = _fma(n, -math.log(2) / 2, size)  # where this rounds much, tanh is flat
    half = _fma(*_exp_series(r, 2), r)  # exp(2 size) = scale * (1 + 2 half)
    below, above = (_fma(scale + scale, half, scale + sign) for sign in (-1, 1))
    return (below / above).intrinsic("copysign", x)


def logistic(x: Value) -> Value:
    x = x.min(80.0).max(-_underflow(x) - 1)
    n, scale = _nearest_power(x, -1 / math.log(2))
    r = _reduce(x, n, _pieces(-_LN2, _FORMATS[x.kind].ln2_bits, 2))
    square, series = _exp_series(r, -1)
    return 1 / _fma(scale, _fma(-square, series, 1 - r), 1.0)


def _log_remainder(square: float) -> float:
    return math.fsum(2 * square**n / (2 * n + 3) for n in range(16))


def _split_log(x: Value) -> tuple[Value, Value]:
    """Returns `n` and `f`, where `x = 2**n * (1 + f)` and `sqrt(1 / 2) <= 1 + f < sqrt(2)`."""
    bits, fraction_bits = _bits(x), _FORMATS[x.kind].fraction_bits
    n = (bits - _bits(x.like(0.5**0.5))) >> fraction_bits
    return n.cast("sitofp", x.kind), (bits - (n << fraction_bits)).cast("bitcast", x.kind) - 1


def _with_limits_of_log(x: Value, result: Value) -> Value:
    """`result`, except where the logarithm of `x` is not finite."""
    tiny = _FORMATS[x.kind].tiny
    special = (_abs(x) < tiny).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x >= tiny) & (x < math.inf)).select(result, special)


def log(x: Value) -> Value:
    form, (n, f) = _FORMATS[x.kind], _split_log(x)
    ln2_high, ln2_low = _pieces(_LN2, form.ln2_bits, 2)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s)
    tail = _fma(s * s, polynomial(s * s, _fit(_log_remainder, 0.0, 0.03, form.log_degree)), -f)
    return _with_limits_of_log(x, _fma(n, ln2_high, f + _fma(s, tail, n * ln2_low)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    matters = (rounded > 0) & (x < 2.0 ** (_FORMATS[x.kind].fraction_bits + 1))
    return _with_sign_of_zero(x, log(rounded) + matters.select(lost, 0.0))


def _log2_ratio(square: float) -> float:
    return (2 + square * _log_remainder(square)) / math.log(2)


def _pow_of_magnitude(x: Value, y: Value) -> Value:
    # The exponential magnifies the error of its argument up to 89 times. So this works in doubles,
    # with polynomials that are only as long as a float32 result needs.
    n, f = _split_log(x)
    n, f = _convert(_with_limits_of_log(x, n), DOUBLE), _convert(f, DOUBLE)
    s = f / (f + 2)
    log2 = _fma(s, polynomial(s * s, _fit(_log2_ratio, 0.0, 0.03, 4)), n)
    scale, p = _split_exp((_convert(y, DOUBLE) * log2).max(-200.0).min(200.0), base=2, degree=5)
    return _convert(_fma(scale, p, scale), FLOAT)


def _pow32(x: Value, y: Value) -> Value:
    magnitude = _pow_of_magnitude(_abs(x), y)
    # Every float from 2**24 up is even, and C treats inf so too.
    count = (_abs(y) < 2.0**24).select(_abs(y), 2.0**24)
    whole = count.cast("fptosi", INT)
    of_whole = (_bits(magnitude) | (_bits(x) & (whole << 31))).cast("bitcast", FLOAT)
    of_fraction = ((x <= -_FORMATS[FLOAT].tiny) & (x > -math.inf)).select(math.nan, magnitude)
    result = whole.cast("sitofp", FLOAT).equals(count).select(of_whole, of_fraction)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & _abs(y).equals(math.inf))
    return is_one.select(1.0, result)


def _sin_remainder(square: float) -> float:
    return -math.fsum((-square) ** n / math.factorial(2 * n + 3) for n in range(12))


def _cos_remainder(square: float) -> float:
    return -math.fsum((-square) ** n / math.factorial(2 * n + 2) for n in range(12))


def _trigonometric(name: str, x: Value) -> Value:
    """sin, cos or tan. It works in doubles, because x = n pi / 2 + r cancels most of x's bits."""
    wide, degree = _convert(x, DOUBLE), _FORMATS[x.kind].sin_degree
    rounder = 1.5 * 2**52  # adding this rounds to an integer n, and leaves n in the low bits
    rounded = _fma(wide, 2 / math.pi, rounder)
    pieces = _pieces(_HALF_PI, 52 - _TURN_BITS, 2 if x.kind == FLOAT else 4)
    r = _reduce(wide, rounded - rounder, pieces)
    square = r * r
    sin_r = _fma(polynomial(square, _fit(_sin_remainder, 0.0, 0.62, degree)), square * r, r)
    cos_r = _fma(polynomial(square, _fit(_cos_remainder, 0.0, 0.62, degree)), square, 1.0)

    def sin_after(n: Value) -> Value:
        unsigned = (n & 1).equals(0).select(sin_r, cos_r)
        return (_bits(unsigned) ^ ((n & 2) << 62)).cast("bitcast", DOUBLE)

    sin, cos = sin_after(_bits(rounded)), sin_after(_bits(rounded) + 1)
    near = _convert({"sin": sin, "cos": cos, "tan": sin / cos}[name], x.kind)
    result = Local(near if name == "cos" else _with_sign_of_zero(x, near))
    is_huge = _abs(x) > 2.0**_TURN_BITS
    any_lane = f"llvm.vector.reduce.or.{is_huge.suffix}"
    with x.builder.if_(x.builder.call(any_lane, is_huge, like=x.builder.constant(False, BOOL))):
        result.value = is_huge.select(_libm(name, x), result.value)
    return result.value


def _atan_ratio(square: float) -> float:
    return math.atan(square**0.5) / square**0.5


def _atan2_32(y: Value, x: Value) -> Value:
    # Doubles keep the roundings of the ratio and of pi out of the result.
    is_steep = _abs(y) > _abs(x)
    small, large = is_steep.select(_abs(x), _abs(y)), is_steep.select(_abs(y), _abs(x))
    # C takes inf / inf for 1 here, and 0 / 0 for 0.
    is_tie = small.equals(large)
    small = is_tie.select((small > 0).select(1.0, small), small)
    ratio = _convert(small, DOUBLE) / _convert(is_tie.select(1.0, large), DOUBLE)
    angle = ratio * polynomial(ratio * ratio, _fit(_atan_ratio, 0.0, 1.0, 10))
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (_bits(x) < 0).select(math.pi - angle, angle)
    return _convert(angle, FLOAT).intrinsic("copysign", y)


def _scaled_erfc(u: float) -> float:
    x = 2 * (1 + u) / (1 - u)
    return math.erfc(x) * math.exp(x * x) * (x + 0.5)


def erfc_coefficients() -> Sequence[float]:
    """Those of `erfc(x) * exp(x * x) * (x + 0.5)` in `(x - 2) / (x + 2)`, for x up to 10."""
    return _fit(_scaled_erfc, -1.0, 2 / 3, 11)


def _erfc_of_magnitude(magnitude: Value) -> Value:
    x = magnitude.min(10.0)
    # The square of the high bits is exact, so the rounding of x * x does not reach the exponential.
    high = _and_bits(x, -(2**12))
    gaussian = exp(-high * high) * exp((high - x) * (high + x))
    return polynomial((x - 2) / (x + 2), erfc_coefficients()) / (x + 0.5) * gaussian


def _erfc32(x: Value) -> Value:
    tail = _erfc_of_magnitude(_abs(x))
    return (x < 0).select(2 - tail, tail)


def _erf_ratio(square: float) -> float:
    return math.erf(square**0.5) / square**0.5 - 1


def _erf32(x: Value) -> Value:
    excess = polynomial(x * x, _fit(_erf_ratio, 0.0, 1.0, 6))
    near_zero = (_abs(x) < 2**-100).select(x * (2 / math.pi**0.5), _fma(x, excess, x))
    return (_abs(x) < 1).select(
        near_zero, (1 - _erfc_of_magnitude(_abs(x))).intrinsic("copysign", x)
    )


def _or_libm(name: str, of_float32: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: of_float32(*xs) if xs[0].kind == FLOAT else _libm(name, *xs)


_ONLY_FLOAT32: dict[str, Callable[..., Value]] = {
    "erf": _erf32,
    "erfc": _erfc32,
    "pow": _pow32,
    "atan": lambda x: _atan2_32(x, x.like(1.0)),
    "atan2": _atan2_32,
}
_RARE = "cbrt", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"
# By the name of JAX's primitive.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (exp, expm1, tanh, logistic, log, log1p)},
    **{name: functools.partial(_trigonometric, name) for name in ("sin", "cos", "tan")},
    **{name: _or_libm(name, f) for name, f in _ONLY_FLOAT32.items()},
    **{name: functools.partial(_libm, name) for name in _RARE},
    "exp2": lambda x: exp(x, base=2),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
}
