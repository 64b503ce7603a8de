"""Haiku's `LSTM` and `GRU`, from their params alone."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._model import Layer
from jaxrnn.interop._assemble import (
    Converted,
    cell_params,
    float_weights,
    matrix_shape,
    on_device,
    single_kernel_lstm,
)
from jaxrnn.interop._sources import pick
from jaxrnn.layers.recurrent import GRU

_DEFAULT_LSTM_NAME = re.compile(r"(.*/)?lstm(_\d+)?")


def from_haiku(params: Mapping[str, Any], *, name: str | None = None) -> tuple[Layer, PyTree]:
    """Converts the `hk.LSTM` or `hk.GRU` among a Haiku model's params to `(model, params)`.

    It converts one core, and does not need Haiku. For a `DeepRNN`, convert each core by its `name`.

    Args:
        params: what the transformed function's `init` returned.
        name: the core's module, such as `"encoder/lstm"`. It is needed if there are other modules,
            which are then left out. An LSTM's params look like a linear layer's, so it is also
            needed for an LSTM that does not have Haiku's default name.

    Returns:
        An `LSTM`, or a `GRU` with `reset_after=False`, from `[T, B, I]` to `[T, B, H]`, and its
            params. The 1 that Haiku adds to the forget gate at run time is part of `b`.

    Raises:
        ValueError: if there is no such core, or `name` is needed and not given.

    Examples:
        >>> weights = {"lstm/linear": {"w": jnp.ones((5, 8)), "b": jnp.zeros(8)}}
        >>> model, params = rnn.interop.from_haiku(weights)
        >>> params["w_x"].shape, params["w_h"].shape
        ((3, 8), (2, 8))
    """
    if not (isinstance(params, Mapping) and all(isinstance(p, Mapping) for p in params.values())):
        raise ValueError(f"params must be a dict of Haiku's modules, but is {describe(params)}")
    networks = {}
    for path, own in params.items():
        parent = path.removesuffix("/linear")
        if set(own) == {"w_i", "w_h", "b"}:
            networks[path] = functools.partial(_gru, own, path)
        elif parent != path and (parent == name or _DEFAULT_LSTM_NAME.fullmatch(parent)):
            networks[parent] = functools.partial(_lstm, params, parent)
    if name is None and networks and len(params) > 1:
        raise ValueError(
            f"the params have the modules {list(params)}, and only one core can be converted: "
            f"pick one of {list(networks)} with name=..."
        )
    hint = f"the modules are {list(params)}. For an LSTM with a name of its own, pass name=..."
    return on_device(pick(networks, name, hint))


def _lstm(params: Mapping[str, Any], path: str) -> Converted:
    own, inner = params[f"{path}/linear"], [key for key in params if key.startswith(f"{path}/")]
    if len(inner) > 1 or set(own) != {"w", "b"}:
        raise ValueError(
            f"{path!r} is not an hk.LSTM, which has only 'w' and 'b': it holds {inner}"
        )
    return single_kernel_lstm(1.0, own["w"], own["b"], f"{path}/linear/w", f"{path}/linear/b")


def _gru(own: Mapping[str, Any], path: str) -> Converted:
    (num_inputs, _), (size, _) = (matrix_shape(own[k], f"{path}/{k}") for k in ("w_i", "w_h"))
    shapes = {"w_i": (num_inputs, 3 * size), "w_h": (size, 3 * size), "b": (3 * size,)}
    # Haiku's z weights the candidate, and 1 - sigmoid(a) = sigmoid(-a).
    signs = np.repeat(np.array([-1, 1, 1], np.float32), size)
    arrays = (
        signs * float_weights(own[key], shape, f"{path}/{key}") for key, shape in shapes.items()
    )
    cell = GRU(size, reset_after=False)
    return Converted(cell, cell_params(cell, "zrn", *arrays))
