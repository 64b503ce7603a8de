"""Builds cells from the named tensors of PyTorch's recurrent modules."""

import re
from collections.abc import Collection
from typing import Any

from jaxrnn._core.arrays import PyTree
from jaxrnn._model import Layer
from jaxrnn.interop._assemble import (
    Converted,
    cell_params,
    combine_directions,
    float_weights,
    gate_order,
    matrix_shape,
    stack_layers,
)
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.wrapper import param_paths

KEY = re.compile(r"(.*?)((?:weight|bias)_(?:ih|hh|hr)(?:_l(\d+)(_reverse)?)?)", re.DOTALL)
_SOURCES = {"w_x": "weight_ih", "w_h": "weight_hh", "w_p": "weight_hr"}
_SOURCES |= {"b": "bias_ih bias_hh", "b_n": "bias_hh"}


def read_cells(
    tensors: dict[str, Any], prefix: str, nonlinearity: str | None, dropout: float
) -> Converted:
    unused = dict(tensors)

    def take(key: str, *shape: int) -> Any:
        if key not in unused:
            raise ValueError(f"{prefix}{key} is missing")
        return float_weights(unused.pop(key), shape, prefix + key) if shape else tensors[key]

    matches = [match for key in tensors if (match := KEY.fullmatch(key))]
    depth = max((int(match[3]) + 1 for match in matches if match[3]), default=0)
    directions = ["", "_reverse"] if any(match[4] for match in matches) else [""]
    first = "_l0" if depth else ""
    rows, outputs = matrix_shape(take(f"weight_hh{first}"), f"{prefix}weight_hh{first}")
    width = matrix_shape(take(f"weight_ih{first}"), f"{prefix}weight_ih{first}")[1]
    has_bias, is_projected = (any(k.startswith(p) for k in tensors) for p in ("bias", "weight_hr"))
    cell = _cell(rows, outputs, has_bias, is_projected, nonlinearity, f"{prefix}weight_hh{first}")

    def direction(suffix: str, width: int) -> Converted:
        w_x = take(f"weight_ih{suffix}", rows, width)
        w_h = take(f"weight_hh{suffix}", rows, outputs)
        biases = [take(f"bias_{side}{suffix}", rows) for side in ("ih", "hh") if has_bias]
        params = cell_params(cell, gate_order(cell), w_x.T, w_h.T, *biases)
        if is_projected:
            params["w_p"] = take(f"weight_hr{suffix}", outputs, rows // 4).T
        return Converted(cell, params)

    layers = []
    for number in range(max(depth, 1)):
        suffixes = [f"_l{number}{way}" for way in directions] if depth else [""]
        layers.append(combine_directions([direction(suffix, width) for suffix in suffixes]))
        width = len(directions) * outputs
    if unused:
        raise ValueError(f"{prefix}{min(unused)} does not belong to any layer of that network")
    return stack_layers(layers, dropout)


def frozen_params(params: PyTree, frozen: Collection[str]) -> list[str]:
    """The paths of the params from `read_cells` that are made from only those tensors."""
    found = []
    for path in param_paths(params):
        *outer, name = path.split("/")
        suffix = f"_l{next(filter(str.isdigit, outer), 0)}{'_reverse' * ('backward' in outer)}"
        if all(key in frozen or key + suffix in frozen for key in _SOURCES[name].split()):
            found.append(path)
    return found


def _cell(
    rows: int, outputs: int, bias: bool, is_projected: bool, nonlinearity: str | None, name: str
) -> Layer:
    if rows == outputs and not is_projected:
        if nonlinearity is None:
            raise ValueError(
                f"{name} belongs to a plain RNN, whose nonlinearity is not recorded: "
                "pass nonlinearity='tanh' (PyTorch's default) or 'relu'"
            )
        return Elman(outputs, bias=bias, activation=nonlinearity)
    if nonlinearity is not None:
        raise ValueError(
            f"nonlinearity is only for a plain RNN, but {name} belongs to another cell"
        )
    if is_projected and rows % 4 == 0:
        return LSTM(rows // 4, bias=bias, projection_size=outputs)
    if rows not in (3 * outputs, 4 * outputs):
        raise ValueError(f"{name} has shape {(rows, outputs)}, which fits no LSTM, GRU or RNN")
    return GRU(outputs, bias=bias) if rows == 3 * outputs else LSTM(outputs, bias=bias)
