"""A base for the built-in layers, which declare their params once for `init` and for checks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxrnn._checks import check_shape, describe
from jaxrnn._layout import HOW_BATCH_AXES_ARE_FOUND
from jaxrnn._types import Array, DType, PyTree, Shape, at_least_float32, promoted_dtype
from jaxrnn.layers.base import Cell, Layer, label_of
from jaxrnn.layers.context import Context, key_for

Params: TypeAlias = dict[str, Array]
Initializer: TypeAlias = Callable[[Array, Shape, DType], Array]

glorot: Initializer = jax.nn.initializers.glorot_uniform()
zeros: Initializer = jax.nn.initializers.zeros
ones: Initializer = jax.nn.initializers.ones


def orthogonal_blocks(num_blocks: int) -> Initializer:
    def initialize(key: Array, shape: Shape, dtype: DType) -> Array:
        blocks = jax.random.orthogonal(key, shape[0], (num_blocks,), dtype, shape[1] // num_blocks)
        return jnp.concatenate(list(blocks), axis=1)

    return initialize


def block_bias(*values: float) -> Initializer:
    return lambda key, shape, dtype: jnp.repeat(jnp.array(values, dtype), shape[0] // len(values))


class Param(NamedTuple):
    shape: Shape
    initializer: Initializer


class Weighted(Layer):
    def _params(self, num_inputs: int) -> dict[str, Param]:
        """The layer's params. The first is the one that meets the input."""
        raise NotImplementedError

    def _input_rank(self) -> int | None:
        return 1

    def _num_inputs(self, x: PyTree, ctx: Context) -> int:
        if not hasattr(x, "shape"):
            raise ValueError(f"{label_of(self, ctx)} takes one array, but got {describe(x)}")
        if x.ndim <= len(ctx.batch_shape) or jnp.iscomplexobj(x):
            hint = "" if jnp.iscomplexobj(x) else ". For one feature, add an axis: xs[..., None]"
            raise ValueError(
                f"{label_of(self, ctx)} needs real features after batch axes {ctx.batch_shape}, "
                f"but {input_shape(x, ctx)} and dtype {x.dtype}{hint}"
            )
        return x.shape[-1]

    def init(self, key: Array, x: PyTree, ctx: Context) -> Params:
        dtype = at_least_float32(ctx.param_dtype)  # half precision has no QR decomposition
        return {
            name: initializer(key_for(name, key), shape, dtype).astype(ctx.param_dtype)
            for name, (shape, initializer) in self._params(self._num_inputs(x, ctx)).items()
        }

    def _check(self, params: Any, x: PyTree, ctx: Context) -> None:
        """Checks the params against the layer's settings and against `x`, one step's input."""
        num_inputs = self._num_inputs(x, ctx)
        if (expected := self._check_params(params, ctx, num_inputs)) != num_inputs:
            first = next(iter(self._params(expected)))
            raise ValueError(
                f"{ctx._name('params')}[{first!r}] expects {expected} input features, "
                f"but {input_shape(x, ctx)}"
            )

    def _check_params(self, params: Any, ctx: Context, num_inputs: int | None = None) -> int:
        """Checks the params against the layer's settings, and returns the input width they take."""
        names, root = list(self._params(1)), ctx._name("params")
        if not isinstance(params, Mapping) or set(params) != set(names):
            raise ValueError(
                f"{root} must be a dict with keys {names} for {label_of(self, ctx)}, "
                f"but is {describe(params)}"
            )
        for name in names:
            if not hasattr(given := params[name], "shape"):
                raise ValueError(f"{root}[{name!r}] must be an array, but is {describe(given)}")
        first = params[names[0]].shape
        # Params that are right for another input width put the blame on the input.
        if num_inputs is None or (first and first == self._params(first[0])[names[0]].shape):
            num_inputs = first[0] if first else 1
        for name, (shape, _) in self._params(num_inputs).items():
            check_shape(params[name], shape, f"{root}[{name!r}] of {label_of(self, ctx)}")
        return num_inputs


class WeightedCell(Weighted, Cell):
    def _zero_state(self, params: Params, x: Array, ctx: Context, size: int) -> Array:
        self._check(params, x, ctx)
        if x.ndim > len(ctx.batch_shape) + 1:
            raise ValueError(
                f"{label_of(self, ctx)} takes one feature axis, but {input_shape(x, ctx)} and the "
                f"batch axes are {ctx.batch_shape}. {HOW_BATCH_AXES_ARE_FOUND}"
            )
        dtype = at_least_float32(product_dtype(params, x))
        return jnp.zeros_like(x, dtype, (*x.shape[:-1], size))


def product_dtype(params: Params, x: Array) -> DType:
    """The dtype of a layer's products and output: that of its input and matrices, promoted."""
    return promoted_dtype(x, *(w for w in params.values() if w.ndim == 2))


def input_shape(x: Array, ctx: Context) -> str:
    name = "x" if ctx._layout.time_axis is None else "xs"
    return f"{name} has shape {ctx._layout.shape_of(x.shape)}"
