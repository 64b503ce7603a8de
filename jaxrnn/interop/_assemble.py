"""Puts converted cells together, so that every converter labels its model in the same way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._checks import as_array, check_shape
from jaxrnn._types import PyTree, Shape
from jaxrnn.layers.base import Layer
from jaxrnn.layers.stochastic import Dropout
from jaxrnn.stack import Bidirectional, Stack


class Converted(NamedTuple):
    model: Layer
    params: PyTree


def to_numpy(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, which may be on a GPU or have a gradient
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # which NumPy alone does not know
            return value.float().numpy().astype(jnp.bfloat16)
    return np.asarray(as_array(value, name))


def tensor(value: Any, shape: Shape, name: str) -> np.ndarray:
    """`value` as floats, after checking its shape."""
    array = to_numpy(value, name)
    check_shape(array, shape, name)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float32)


def both_ways(directions: Sequence[Converted], merge: str = "concat") -> Converted:
    """A forward layer alone, or with its backward twin."""
    if len(directions) == 1:
        return directions[0]
    forward, backward = directions
    model = Bidirectional(forward.model, backward.model, merge=merge)
    return Converted(model, {"forward": forward.params, "backward": backward.params})


def labelled(layers: dict[str, Converted]) -> Converted:
    model = Stack({label: layer.model for label, layer in layers.items()})
    return Converted(model, {label: layer.params for label, layer in layers.items()})


def in_a_row(layers: Sequence[Converted], dropout: float = 0.0) -> Converted:
    """One layer alone, or a stack labelled "0", "1", ..., with dropout between its layers."""
    entries = {}
    for number, layer in enumerate(layers):
        if number and dropout:
            entries[f"dropout_{number - 1}"] = Converted(Dropout(dropout), {})
        entries[str(number)] = layer
    return layers[0] if len(layers) == 1 else labelled(entries)


def finished(converted: Converted) -> tuple[Layer, PyTree]:
    """With copies on the device, which later training in the other framework cannot change."""
    return converted.model, jax.tree.map(jnp.array, converted.params)
