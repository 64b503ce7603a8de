"""Evaluates a jaxpr with NumPy, for a program that runs once and is not worth compiling.

XLA takes seconds to compile a model's initializers, and NumPy takes milliseconds to run them. An
equation that has no rule here, or that is large, is left to XLA, so any jaxpr can be evaluated.
The results are XLA's up to rounding.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrnn._core.arrays import Array, PyTree
from jaxrnn._core.checks import is_traced
from jaxrnn._core.random import is_threefry

_MAX_SIZE = 2**23  # from here on, XLA's faster code makes up for compiling it
_BLOCK = 2**14  # elements at a time, so that a long expression's temporaries stay in the cache
# Params that the types of an equation's results already show, or that do not affect its values.
_IRRELEVANT = {"dtype", "impl", "out_sharding", "sharding", "use_magma", "weak_type"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}


def can_take(arguments: PyTree) -> bool:
    """Whether JAX would run a call on these at once, and put its results on the default device."""
    if is_traced(jax.device_put(np.zeros(()))) or jax.sharding.get_abstract_mesh().axis_names:
        return False
    leaves = jax.tree.leaves(arguments)
    return not any(is_traced(x) or getattr(x, "committed", False) for x in leaves)


def evaluate(closed: Any, *arguments: Any) -> list[Array]:
    """The results of a closed jaxpr, as arrays on the default device."""
    with np.errstate(all="ignore"):
        results = _evaluate(closed, list(map(_on_host, arguments, closed.in_avals)))
    return list(map(_on_device, results, closed.out_avals))


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {v: _on_host(x, v.aval) for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if not isinstance(v, Literal)}
    last_use.update((v, None) for v in jaxpr.outvars if not isinstance(v, Literal))

    def read(atom: Any) -> Any:
        return _on_host(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _run(eqn, list(map(read, eqn.invars))), strict=True))
        for var in eqn.invars:
            if not isinstance(var, Literal) and last_use[var] is eqn:
                values.pop(var, None)
    return list(map(read, jaxpr.outvars))


def _run(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    name, found = eqn.primitive.name, None
    types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    keys = [t for t in types if _is_key(t)]
    if all(t.size < _MAX_SIZE for t in types) and all(map(is_threefry, keys)):
        if name in _CALLS:
            return _evaluate(eqn.params[_CALLS[name]], inputs)
        rule, params = (_RULES_FOR_KEYS if keys else RULES).get(name), relevant(eqn.params)
        if rule and accepts(rule, inputs, params):
            found = rule(*inputs, **params)
    if found is None:
        with eqn.ctx.manager:
            arrays = map(_on_device, inputs, types)
            found = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    results = found if isinstance(found, list | tuple) else [found]
    return list(map(_on_host, results, types[len(inputs) :]))


def relevant(params: dict[str, Any]) -> dict[str, Any]:
    """The params of an equation that its rule is given."""
    return {k: value for k, value in params.items() if value is not None and k not in _IRRELEVANT}


def accepts(rule: Callable[..., Any], inputs: list[Any], params: dict[str, Any]) -> bool:
    """A newer JAX may add a param that changes what a primitive means."""
    try:
        inspect.signature(rule).bind(*inputs, **params)
    except TypeError:
        return False
    return True


def _is_key(array_type: Any) -> bool:
    return jax.dtypes.issubdtype(array_type.dtype, jax.dtypes.prng_key)


def _on_host(x: Any, array_type: Any) -> Any:
    """A Threefry key becomes its two words, on an extra last axis."""
    if not _is_key(array_type):
        return np.asarray(x).astype(array_type.dtype, copy=False)
    return np.asarray(jax.random.key_data(x)) if is_threefry(x) else x


def _on_device(x: Any, array_type: Any) -> Array:
    x = jax.device_put(x.copy())  # on a CPU, JAX may keep the memory that it is given
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_threefry(array_type) else x


def _by_blocks(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    blocks = np.array_split(x.reshape(-1), x.size // _BLOCK + 1)
    return np.concatenate(list(map(function, blocks))).reshape(x.shape)


def _threefry(key: Any, counter: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), on pairs of uint32."""
    words = *key, key[0] ^ key[1] ^ 0x1BD11BDA
    a, b = counter[0] + key[0], counter[1] + key[1]
    for injection in range(1, 6):
        for bits in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + words[injection % 3], b + (words[(injection + 1) % 3] + injection)
    return a, b


def _random_bits(
    key: np.ndarray, *, bit_width: int, shape: Any, num_streams: int = 1
) -> np.ndarray | None:
    def bits(counter: np.ndarray) -> np.ndarray:
        high, low = _threefry(key, (np.uint32(0), counter))
        return high.astype(np.uint64) << 32 | low if bit_width == 64 else high ^ low

    if key.ndim > 1 or num_streams != 1 or not jax.config.values["jax_threefry_partitionable"]:
        return None
    return _by_blocks(bits, np.arange(math.prod(shape), dtype=np.uint32)).reshape(shape)


def _random_fold_in(key: np.ndarray, number: Any) -> np.ndarray:
    counter = np.uint32(0), np.asarray(number).astype(np.uint32)
    return np.stack(_threefry(np.moveaxis(key, -1, 0), counter), axis=-1)


def _random_split(key: np.ndarray, *, shape: Any) -> np.ndarray | None:
    if key.ndim > 1 or not jax.config.values["jax_threefry_partitionable"]:
        return None
    return _random_fold_in(key, np.arange(math.prod(shape)).reshape(shape))


# The polynomials of Giles (2010), which XLA uses for float32. The highest degree comes first.
_ERFINV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERFINV_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _erf_inv(x: np.ndarray) -> np.ndarray | None:
    def of_block(x: np.ndarray) -> np.ndarray:
        # Squaring loses digits in the tails. From jax 0.12 on, XLA does not lose them.
        is_accurate = jax.config.values.get("jax_accurate_erf_inv")
        w = -np.log1p(-x) - np.log1p(x) if is_accurate else -np.log1p(-x * x)
        ratio, in_tails = np.polyval(np.array(_ERFINV_CENTRE, x.dtype), w - 2.5), w >= 5
        ratio[in_tails] = np.polyval(np.array(_ERFINV_TAILS, x.dtype), np.sqrt(w[in_tails]) - 3)
        return np.where(abs(x) == 1, np.inf, ratio) * x

    return _by_blocks(of_block, x) if x.dtype == np.float32 else None


def _broadcast_in_dim(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    words = x.shape[len(broadcast_dimensions) :]  # of a key
    return np.broadcast_to(np.expand_dims(x, added), (*shape, *words))


def _slice(
    x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any = None
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _for_numbers(kinds: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule for the kinds of dtype on which NumPy's function means what XLA's does."""
    return lambda *xs: function(*xs) if xs[0].dtype.kind in kinds else None


def _convert(x: np.ndarray, *, new_dtype: Any) -> np.ndarray | None:
    is_lossy = x.dtype.kind == "c" or (x.dtype.kind not in "biu" and new_dtype.kind in "iu")
    return None if is_lossy else x


# A rule takes the inputs and the params of an equation. It returns None to leave it to XLA.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
}
RULES: dict[str, Callable[..., Any]] = _MOVES | {
    **{
        name: _for_numbers("f", getattr(np, name))
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "nextafter")
    },
    **{name: _for_numbers("fiu", getattr(np, name)) for name in ("abs", "sign", "square")},
    **{
        name: _for_numbers("fiub", function)
        for name, function in {
            **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
            **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
            **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
            **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
        }.items()
    },
    "div": _for_numbers("f", np.divide),
    "pow": _for_numbers("f", np.power),
    "erf": _for_numbers("f", np.vectorize(math.erf, otypes=[float])),
    "erf_inv": _erf_inv,
    "shift_left": _for_numbers("u", np.left_shift),
    "shift_right_logical": _for_numbers("u", np.right_shift),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "stop_gradient": lambda x: x,
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, *, new_dtype: (
        x.view(new_dtype) if x.itemsize == new_dtype.itemsize else None
    ),
    "iota": lambda *, shape, dimension: (
        np.indices(shape, sparse=True)[dimension] + np.zeros(shape, int)
    ),
    "reshape": lambda x, *, new_sizes: x.reshape(new_sizes),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "reduce_sum": lambda x, *, axes: x.sum(tuple(axes)) if x.dtype.kind == "f" else None,
    "qr": lambda x, *, full_matrices, pivoting: (
        None if pivoting else np.linalg.qr(x, "complete" if full_matrices else "reduced")
    ),
}
_RULES_FOR_KEYS: dict[str, Callable[..., Any]] = _MOVES | {
    "random_wrap": lambda words: words,
    "random_unwrap": lambda key: key,
    "random_bits": _random_bits,
    "random_fold_in": _random_fold_in,
    "random_split": _random_split,
}
