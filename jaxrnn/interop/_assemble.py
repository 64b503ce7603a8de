"""Helpers that the converters share, for reading weights and for stacking and labelling cells."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree, Shape
from jaxrnn._core.checks import as_array, check_shape
from jaxrnn._model import Layer
from jaxrnn._model.protocol import from_batch_first
from jaxrnn.layers.recurrent import GRU, LSTM
from jaxrnn.layers.stochastic import Dropout
from jaxrnn.layers.wrapper import Frozen, param_paths
from jaxrnn.stack import Bidirectional, Stack


class Converted(NamedTuple):
    model: Layer
    params: PyTree


def to_numpy(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, which may be on a GPU or have a gradient
        if value.is_meta:
            raise ValueError(f"{name} is on the meta device, and so has no values")
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # which `.numpy()` does not support
            return value.float().numpy().astype(jnp.bfloat16)
    return np.asarray(as_array(value, name))


def widened(value: Any, name: str) -> np.ndarray:
    """`value` as float32 or wider, which every library supports and which keeps bias sums exact."""
    array = to_numpy(value, name)
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, but has dtype {array.dtype}")
    return array if array.dtype == np.float64 else array.astype(np.float32)


def tensor(value: Any, shape: Shape, name: str) -> np.ndarray:
    """Like `widened`, but also checks the shape."""
    check_shape(array := widened(value, name), shape, name)
    return array


def float_weights(value: Any, shape: Shape, name: str) -> np.ndarray:
    """Like `tensor`, but rejects integers, which in a framework's weights mean quantization."""
    if not jnp.issubdtype((array := to_numpy(value, name)).dtype, jnp.inexact):
        raise ValueError(f"{name} has dtype {array.dtype}: quantized weights cannot be converted")
    return tensor(array, shape, name)


def matrix_shape(value: Any, name: str) -> tuple[int, int]:
    if len(shape := to_numpy(value, name).shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must be a matrix, but has shape {shape}")
    return shape[0], shape[1]


def reordered(array: np.ndarray, given: str, wanted: str) -> np.ndarray:
    """Reorders the gate blocks along the last axis, for example from "iofg" to "ifgo"."""
    blocks = dict(zip(given, np.split(array, len(given), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in wanted], axis=-1)


def gate_order(cell: Layer) -> str:
    return "ifgo" if isinstance(cell, LSTM) else "rzn" if isinstance(cell, GRU) else "h"


def cell_params(
    cell: Layer, order: str, w_x: np.ndarray, w_h: np.ndarray, *biases: np.ndarray
) -> dict[str, np.ndarray]:
    """jaxrnn's params from `[I, GH]`, `[H, GH]` and up to two biases `[GH]`, with gates in `order`.

    The second bias belongs to the recurrent matmul, which a GRU may multiply by its reset gate.
    """
    w_x, w_h, *own = (reordered(a, order, gate_order(cell)) for a in (w_x, w_h, *biases))
    params = {"w_x": w_x, "w_h": w_h}
    if not own:
        return params
    b_x, b_h = own[0], own[1] if len(own) == 2 else np.zeros_like(own[0])
    if isinstance(cell, GRU) and cell.reset_after:
        b_rz, params["b_n"] = np.split(b_h, [2 * cell.hidden_size])
        b_h = np.pad(b_rz, (0, cell.hidden_size))
    return params | {"b": b_x + b_h}


def two_biases(params: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `cell_params`: the bias of the input matmul, and that of the recurrent one."""
    b, b_n = params["b"], params.get("b_n", params["b"][:0])
    return b, np.pad(b_n, (len(b) - len(b_n), 0))


def single_kernel_lstm(
    forget_bias: Any, kernel: Any, bias: Any, kernel_name: str, bias_name: str
) -> Converted:
    """The LSTM of TensorFlow.js and Haiku: one matrix, and a forget bias added at run time."""
    rows, columns = shape = matrix_shape(kernel, kernel_name)
    size = columns // 4
    if columns % 4 or rows <= size:
        raise ValueError(f"{kernel_name} must have shape [I+H, 4H], but has shape {shape}")
    w_x, w_h = np.split(tensor(kernel, shape, kernel_name), [rows - size])
    b = tensor(bias, (columns,), bias_name)
    extra = np.repeat([0, 0, tensor(forget_bias, (), "forgetBias"), 0], size).astype(b.dtype)
    return Converted(LSTM(size), cell_params(LSTM(size), "igfo", w_x, w_h, b, extra))


def combine_directions(directions: Sequence[Converted], merge: str = "concat") -> Converted:
    """A `Bidirectional` of a forward and a backward layer, or the only layer if there is one."""
    if len(directions) == 1:
        return directions[0]
    forward, backward = directions
    model = Bidirectional(forward.model, backward.model, merge=merge)
    return Converted(model, {"forward": forward.params, "backward": backward.params})


def labelled(layers: dict[str, Converted]) -> Converted:
    model = Stack({label: layer.model for label, layer in layers.items()})
    return Converted(model, {label: layer.params for label, layer in layers.items()})


def stack_layers(layers: Sequence[Converted], dropout: float = 0.0) -> Converted:
    """One layer alone, or a stack labelled "0", "1", ..., with dropout between its layers."""
    entries = {}
    for number, layer in enumerate(layers):
        if number and dropout:
            entries[f"dropout_{number - 1}"] = Converted(Dropout(dropout), {})
        entries[str(number)] = layer
    return layers[0] if len(layers) == 1 else labelled(entries)


def with_frozen(converted: Converted, paths: Collection[str]) -> Converted:
    """Stops the gradients of those of its params that have one of the paths."""
    own = param_paths(converted.params)
    if not (frozen := [path for path in own if path in paths]):
        return converted
    return Converted(Frozen(converted.model, None if frozen == own else frozen), converted.params)


def batch_first(converted: Converted) -> Converted:
    """For a source that takes `[B, T, ...]`: `apply` then asks for `time_major`."""
    return Converted(from_batch_first(converted.model), converted.params)


def on_device(converted: Converted) -> tuple[Layer, PyTree]:
    """Copies the params to the device, so that training the source model cannot change them."""
    return converted.model, jax.tree.map(jnp.array, converted.params)
