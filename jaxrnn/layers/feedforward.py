"""Layers with no state, which treat each step alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import activations
from jaxrnn._core.arithmetic import add_bias, matmul, normalize, normalize_rms
from jaxrnn._core.arrays import Array, PyTree, at_least_float32, promoted_dtype
from jaxrnn._core.checks import check_count, check_flags, check_positive, describe, set_fields
from jaxrnn._model import Context, Layer, Param
from jaxrnn.layers._params import Params, glorot, matmul_dtype, ones, zeros


@dataclasses.dataclass(frozen=True)
class Dense(Layer):
    """An affine map of each step: `y = activation(x @ w + b)`, from `[..., I]` to `[..., size]`.

    Its params are `w [I, size]`, initialized Glorot-uniform, and `b [size]`, initialized to zero.

    Examples:
        >>> rnn.apply(rnn.Dense(1), {"w": [[1.0], [2.0]], "b": [0.5]}, [[1.0, 1.0]])[1].tolist()
        [[3.5]]
    """

    size: int
    _: dataclasses.KW_ONLY
    bias: bool = True
    activation: activations.Activation = None
    mixes_steps = False

    def __post_init__(self) -> None:
        check_count(self.size, "size")
        check_flags(self)
        set_fields(self, activation=activations.as_setting(self.activation, "activation"))

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        bias = {"b": Param((self.size,), zeros)} if self.bias else {}
        return {"w": Param((num_inputs, self.size), glorot)} | bias

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        dtype = matmul_dtype(params, xs)
        # For the gradient of a product with more than two axes, XLA copies the transposed
        # cotangent. But merged axes would hide the sharding of the rows, and the masked steps.
        is_merged = ctx.mask is None and xs.shape[0] != 1 and jax.device_count() == 1
        rows = jax.lax.collapse(xs, 0, -1) if is_merged else xs
        z = add_bias(matmul(rows, params["w"], dtype), params.get("b"))
        ys = z.reshape(*xs.shape[:-1], self.size)
        return state, activations.get(self.activation)(ys).astype(dtype)


@dataclasses.dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalizes the last axis: `y = (x - mean) / sqrt(variance + epsilon) * scale + offset`.

    Its params are `scale` and `offset`, each `[I]`, initialized to one and zero.

    Examples:
        >>> xs = jnp.array([[10.0, 30.0]])
        >>> params = rnn.init(rnn.LayerNorm(), jax.random.key(0), xs)
        >>> rnn.apply(rnn.LayerNorm(), params, xs)[1].round(3).tolist()
        [[-1.0, 1.0]]
    """

    _: dataclasses.KW_ONLY
    epsilon: float = 1e-5
    mixes_steps = False

    def __post_init__(self) -> None:
        check_positive(self.epsilon, "epsilon")

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        return {"scale": Param((num_inputs,), ones), "offset": Param((num_inputs,), zeros)}

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        dtype = promoted_dtype(xs, *params.values())
        ys = normalize(xs.astype(at_least_float32(dtype)), params["scale"], self.epsilon)
        return state, add_bias(ys, params["offset"]).astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSNorm(Layer):
    """Scales the last axis by its root mean square: `y = x / sqrt(mean(x**2) + epsilon) * scale`.

    From Zhang and Sennrich 2019. Its param is `scale [I]`, initialized to one.

    Examples:
        >>> rnn.apply(rnn.RMSNorm(), {"scale": [1.0, 2.0]}, [[3.0, -3.0]])[1].round(3).tolist()
        [[1.0, -2.0]]
    """

    epsilon: float = 1e-6
    mixes_steps = False

    def __post_init__(self) -> None:
        check_positive(self.epsilon, "epsilon")

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        return {"scale": Param((num_inputs,), ones)}

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        dtype = promoted_dtype(xs, params["scale"])
        ys = normalize_rms(xs.astype(at_least_float32(dtype)), params["scale"], self.epsilon)
        return state, ys.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Embedding(Layer):
    """Looks up token ids: `y = table[x]`, from integers `[...]` to `[..., size]`.

    Its param is `table [vocab_size, size]`, initialized standard normal. An id outside
    `[0, vocab_size)` at a real step raises, or gives NaN if it is traced. Padding may hold any id.

    Args:
        vocab_size: the number of ids.
        size: the number of features.
        padding_id: an id whose lookups give its row no gradient, like PyTorch's `padding_idx`. The
            row is initialized to zero. Its steps are not masked.

    Examples:
        >>> params = {"table": [[5.0], [7.0]]}
        >>> rnn.apply(rnn.Embedding(2, 1), params, [1, 0, -1], lengths=2)[1].tolist()
        [[7.0], [5.0], [0.0]]
    """

    vocab_size: int
    size: int
    _: dataclasses.KW_ONLY
    padding_id: int | None = dataclasses.field(default=None, metadata={"saved_if_set": True})
    mixes_steps = False

    def __post_init__(self) -> None:
        check_count(self.vocab_size, "vocab_size")
        check_count(self.size, "size")
        if self.padding_id is not None:
            check_count(self.padding_id, "padding_id", minimum=0)
            if self.padding_id >= self.vocab_size:
                raise ValueError(
                    f"padding_id must be less than {self.vocab_size}, but is {self.padding_id}"
                )

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        return {"table": Param((self.vocab_size, self.size), jax.random.normal)}

    def input_rank(self) -> int | None:
        return 0

    def init(self, key: Array, x: PyTree, ctx: Context) -> Params:
        self._check_are_ids(x, ctx)
        params = super().init(key, x, ctx)
        if self.padding_id is None:
            return params
        is_padding = np.arange(self.vocab_size)[:, None] == self.padding_id
        return {"table": jnp.where(is_padding, 0.0, params["table"])}

    def _check_are_ids(self, x: PyTree, ctx: Context) -> None:
        if not (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer)):
            found = f"dtype {x.dtype}" if hasattr(x, "dtype") else describe(x)
            raise ValueError(f"{ctx.name_of(self)} needs integer token ids, but xs has {found}")

    def check_input(self, ids: np.ndarray) -> None:
        if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise ValueError(
                f"needs token ids from 0 to {self.vocab_size - 1}, "
                f"but xs holds {outside[0]} at a real step"
            )

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        self._check_are_ids(xs, ctx)
        self.check_params(params, None, ctx)
        dtype = promoted_dtype(params["table"])
        # The gradient of a row is a sum over all its uses, which needs more than half precision.
        table = params["table"].astype(at_least_float32(dtype))
        ids = xs.astype(jnp.int32) if xs.dtype.itemsize < 4 else xs
        # Plain indexing would wrap an id that is negative or wider than 32 bits.
        ids = jnp.where(ids < 0, self.vocab_size, jnp.minimum(ids, self.vocab_size))
        message = f"{ctx.name_of(self)} needs token ids from 0 to {self.vocab_size - 1}"
        ctx.require((ids < self.vocab_size).all(axis=0), (), message)  # for ids that were computed
        sharding = jax.typeof(ids[..., None]).sharding
        rows = table.at[ids].get(mode="fill", out_sharding=sharding if any(sharding.spec) else None)
        if self.padding_id is not None:
            rows = jnp.where((ids == self.padding_id)[..., None], jax.lax.stop_gradient(rows), rows)
        return state, rows.astype(dtype)
