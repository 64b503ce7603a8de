"""What a file may name without the caller's help. Entries may be added, but never changed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn import activations
from jaxrnn._model import Layer


def _built_in(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        is_ours = subclass.__module__.startswith("jaxrnn.") and not subclass.__name__.startswith(
            "_"
        )
        if is_ours and dataclasses.is_dataclass(subclass):
            yield subclass
        yield from _built_in(subclass)


# The package imports all its layers before this. `Clipped` is no layer, but is described as one is.
LAYERS: dict[str, type] = {kind.__name__: kind for kind in (*_built_in(Layer), activations.Clipped)}

_FROM_NN = (
    *("celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_swish", "hard_tanh", "leaky_relu"),
    *("log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("soft_sign", "softmax", "softplus"),
)
_FROM_NUMPY = (
    *("abs", "exp", "sin", "tanh", "maximum", "minimum", "subtract", "vecdot"),
    *("bfloat16", "float16", "float32", "float64"),
)
FROM_JAX: dict[str, Any] = {f"jax.nn.{name}": getattr(jax.nn, name) for name in _FROM_NN} | {
    f"jax.numpy.{name}": getattr(jnp, name) for name in _FROM_NUMPY
}
FROM_JAX["jax.lax.stop_gradient"] = jax.lax.stop_gradient
