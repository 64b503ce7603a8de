"""Layers with no state, which treat each step alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn import activations
from jaxrnn._arithmetic import add_bias, normalize, product
from jaxrnn._checks import check_count, describe
from jaxrnn._layout import local_values
from jaxrnn._types import Array, PyTree, at_least_float32, blank_step, promoted_dtype
from jaxrnn.layers._weighted import Param, Params, Weighted, glorot, ones, product_dtype, zeros
from jaxrnn.layers.base import check_flags, label_of, set_fields
from jaxrnn.layers.context import Context


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """An affine map of each step: `y = activation(x @ w + b)`, from `[..., I]` to `[..., size]`.

    Its params are `w [I, size]`, which starts Glorot-uniform, and `b [size]`, which starts at zero.

    Examples:
        >>> rnn.apply(rnn.Dense(1), {"w": [[1.0], [2.0]], "b": [0.5]}, [[1.0, 1.0]])[1].tolist()
        [[3.5]]
    """

    size: int
    _: dataclasses.KW_ONLY
    bias: bool = True
    activation: activations.Activation = None

    def __post_init__(self) -> None:
        check_count(self.size, "size")
        check_flags(self)
        set_fields(self, activation=activations.as_setting(self.activation, "activation"))

    def _params(self, num_inputs: int) -> dict[str, Param]:
        bias = {"b": Param((self.size,), zeros)} if self.bias else {}
        return {"w": Param((num_inputs, self.size), glorot)} | bias

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        self._check(params, blank_step(xs), ctx)
        dtype = product_dtype(params, xs)
        z = add_bias(product(xs, params["w"], dtype), params.get("b"))
        return state, activations.get(self.activation)(z).astype(dtype)


@dataclasses.dataclass(frozen=True)
class LayerNorm(Weighted):
    """Normalises the last axis: `y = (x - mean) / sqrt(variance + 1e-5) * scale + offset`.

    Its params are `scale` and `offset`, each `[I]`, which start at one and zero.

    Examples:
        >>> xs = jnp.array([[10.0, 30.0]])
        >>> params = rnn.init(rnn.LayerNorm(), jax.random.key(0), xs)
        >>> rnn.apply(rnn.LayerNorm(), params, xs)[1].round(3).tolist()
        [[-1.0, 1.0]]
    """

    def _params(self, num_inputs: int) -> dict[str, Param]:
        return {"scale": Param((num_inputs,), ones), "offset": Param((num_inputs,), zeros)}

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        self._check(params, blank_step(xs), ctx)
        dtype = promoted_dtype(xs, *params.values())
        ys = normalize(xs.astype(at_least_float32(dtype)), params["scale"])
        return state, add_bias(ys, params["offset"]).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Embedding(Weighted):
    """Looks up token ids: `y = table[x]`, from integers `[...]` to `[..., size]`.

    Its param is `table [vocab_size, size]`, which starts standard normal. An id outside
    `[0, vocab_size)` at a real step raises, or gives NaN if it is traced. Padding may hold any id.

    Examples:
        >>> params = {"table": [[5.0], [7.0]]}
        >>> rnn.apply(rnn.Embedding(2, 1), params, [1, 0, -1], lengths=2)[1].tolist()
        [[7.0], [5.0], [0.0]]
    """

    vocab_size: int
    size: int

    def __post_init__(self) -> None:
        check_count(self.vocab_size, "vocab_size")
        check_count(self.size, "size")

    def _params(self, num_inputs: int) -> dict[str, Param]:
        return {"table": Param((self.vocab_size, self.size), jax.random.normal)}

    def _input_rank(self) -> int | None:
        return 0

    def _num_inputs(self, x: PyTree, ctx: Context) -> int:
        if not _holds_ids(x):
            found = f"dtype {x.dtype}" if hasattr(x, "dtype") else describe(x)
            raise ValueError(f"{label_of(self, ctx)} needs integer token ids, but xs has {found}")
        return self.vocab_size

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        if not _holds_ids(xs) or (ids := local_values(xs)) is None:
            return
        is_outside = (ids < 0) | (ids >= self.vocab_size)
        if is_outside.any() and (is_real := real_steps()) is not None:
            outside = ids[is_real][is_outside[is_real]]
            if outside.size:
                raise ValueError(
                    f"{label_of(self, ctx)} needs token ids from 0 to {self.vocab_size - 1}, "
                    f"but xs holds {outside[0]} at a real step"
                )

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        self._check(params, blank_step(xs), ctx)
        dtype = promoted_dtype(params["table"])
        # The gradient adds a row up once for each use of it, which half precision cannot do.
        table = params["table"].astype(at_least_float32(dtype))
        ids = xs.astype(jnp.int32) if xs.dtype.itemsize < 4 else xs
        # Left to itself, indexing wraps an id that is negative or wider than 32 bits.
        ids = jnp.where(ids < 0, self.vocab_size, jnp.minimum(ids, self.vocab_size))
        sharding = jax.typeof(ids[..., None]).sharding
        rows = table.at[ids].get(mode="fill", out_sharding=sharding if any(sharding.spec) else None)
        return state, rows.astype(dtype)


def _holds_ids(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer)
