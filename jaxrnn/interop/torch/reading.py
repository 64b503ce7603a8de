"""From a PyTorch module, a state dict or a file of one."""

import argparse
import functools
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import check_rate, describe
from jaxrnn._core.extras import require
from jaxrnn.interop._assemble import (
    Converted,
    both_ways,
    cell_params,
    finished,
    gate_order,
    in_a_row,
    matrix_shape,
    trained,
)
from jaxrnn.interop._sources import is_path, naming_file, pick, remind
from jaxrnn.interop.torch._mixers import kind_of, read_mixer
from jaxrnn.layers.base import Layer
from jaxrnn.layers.recurrent import GRU, LSTM, Elman

_ONLY_WEIGHTS = "Only tensors and plain values are read: save the state_dict() alone"
_KEY = re.compile(r"(.*?)((?:weight|bias)_(?:ih|hh|hr)(?:_l(\d+)(_reverse)?)?)", re.DOTALL)


def from_torch(
    source: Any,
    *,
    name: str | None = None,
    nonlinearity: str | None = None,
    dropout: float | None = None,
) -> tuple[Layer, PyTree]:
    """Converts the `LSTM`, `GRU` or `RNN`, or the cell, in a PyTorch model to `(model, params)`.

    It also takes the modules `Mamba2Mixer` and `Qwen3NextGatedDeltaNet` of transformers, though not
    their state dicts. The layers around it are left out. For `batch_first`, and for those two, give
    `apply` `time_major=False`.

    Args:
        source: a module; a state dict, at any depth in other dicts; or the path of a safetensors
            file or a checkpoint. That is read with `weights_only=True`, so it cannot hold modules.
        name: which network, such as `"encoder.rnn"`, if there are several. The error lists them.
        nonlinearity: `"tanh"` or `"relu"`. A plain RNN's state dict needs it, since it does not
            record it. It cannot override a module's own.
        dropout: the rate between layers, if you will train further. A state dict does not record
            it either, and by default has none. It cannot override a module's own.

    Returns:
        A model from `[T, B, I]` to `[T, B, D * H]` for D directions, and its params in float32 or
            wider. One layer becomes a cell or a `Bidirectional`, and several a `Stack` labelled
            `"0"`, `"1"`, ...

    Raises:
        ValueError: for a damaged file; if there is no network, or several and no `name`; and for
            what cannot be reproduced exactly, such as hooks or quantised weights.

    Examples:
        >>> weights = {"rnn.weight_ih_l0": jnp.ones((24, 3)), "rnn.weight_hh_l0": jnp.ones((24, 8))}
        >>> model, params = rnn.interop.from_torch(weights)
        >>> type(model).__name__, params["w_x"].shape
        ('GRU', (3, 24))
    """
    if nonlinearity not in (None, "tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
    check_rate(dropout or 0.0, "dropout")
    with naming_file(source):
        content = _read(source) if is_path(source) else source
        if isinstance(content, Mapping | list | tuple):
            networks = _in_dict(content, nonlinearity, dropout or 0.0)
        elif isinstance(content, require("torch").nn.Module):
            networks = _in_module(content, nonlinearity, dropout)
            if not networks or name is not None:
                networks |= _mixers_in(content, nonlinearity, dropout)
        else:
            raise ValueError(
                f"source must be a module, a state dict or a path, but is {describe(content)}"
            )
        hint = "no tensor is named like 'weight_ih'. Give a scripted module's state_dict()"
        if isinstance(content, Mapping) and any(str(key).endswith("A_log") for key in content):
            hint = "the weights of a matrix memory do not record its heads: give the module"
        return finished(pick(networks, name, hint))


def _read(path: Any) -> Any:
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        with safetensors.safe_open(path, "numpy") as opened:
            names = opened.keys()  # the rest of a large model need not be read
            return {n: opened.get_tensor(n) if _KEY.fullmatch(n) else np.empty(0) for n in names}
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError(f"it is TorchScript, which holds code. {_ONLY_WEIGHTS}")
            # PyTorch writes checksums unless it is told not to, but never checks them.
            has_checksums = all(info.CRC or not info.file_size for info in archive.infolist())
            if has_checksums and (bad := archive.testzip()):
                raise ValueError(f"it is damaged: the checksum of {bad!r} is wrong")
    torch = require("torch")
    # Training checkpoints often hold these plain values too, and none of them can run anything.
    numbers = [
        np.float64(0).__reduce__()[0],
        np.dtype,
        *(type(np.dtype(code)) for code in "efdil?"),
    ]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *numbers]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"it would run {found[1]}"
            if found
            else "it is damaged, or not in torch.save's usual protocol"
        )
        raise ValueError(f"{cause}. {_ONLY_WEIGHTS}") from error


def _refuse_quantised(name: str) -> Converted:
    raise ValueError(f"{name!r} is quantised, and cannot be converted")


def _in_module(
    root: Any, nonlinearity: str | None, dropout: float | None
) -> dict[str, Callable[[], Converted]]:
    nn = require("torch").nn

    def convert(name: str, module: Any) -> Converted:
        where = f"{type(module).__name__} {name!r}" if name else type(module).__name__
        own = nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell
        if type(module).forward not in [kind.forward for kind in own] or "forward" in vars(module):
            raise ValueError(f"{where} has a forward of its own, which could compute anything")
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(f"{where} has hooks, which could change its weights or its results")
        for argument, given in ("nonlinearity", nonlinearity), ("dropout", dropout):
            if given not in (None, getattr(module, argument, None)):
                raise ValueError(f"{argument} is {given!r}, but {where} itself says otherwise")
        # By attribute, so that a parametrization, such as weight norm, gives its result.
        tensors = {key: getattr(module, key) for key in dir(module) if _is_weight(key)}
        tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        rate = getattr(module, "dropout", 0.0)
        return _network(
            tensors, f"{name}." if name else "", getattr(module, "nonlinearity", None), rate
        )

    networks: dict[str, Callable[[], Converted]] = {}
    for name, module in root.named_modules():
        if type(module).__module__.startswith("torch.ao.") and hasattr(module, "hidden_size"):
            networks[name] = functools.partial(_refuse_quantised, name)
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            networks[name] = functools.partial(convert, name, module)
    return networks


def _mixers_in(
    root: Any, nonlinearity: str | None, dropout: float | None
) -> dict[str, Callable[[], Converted]]:
    def convert(name: str, module: Any) -> Converted:
        where = f"{type(module).__name__} {name!r}" if name else type(module).__name__
        if nonlinearity or dropout:
            raise ValueError(f"{where} has no nonlinearity and no dropout to set")
        return read_mixer(module, where)

    return {n: functools.partial(convert, n, m) for n, m in root.named_modules() if kind_of(m)}


def _is_weight(key: str) -> bool:
    return (match := _KEY.fullmatch(key)) is not None and not match[1]


def _in_dict(
    content: Any, nonlinearity: str | None, dropout: float
) -> dict[str, Callable[[], Converted]]:
    def convert(tensors: dict[str, Any], outer: str, prefix: str) -> Converted:
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        if others := [prefix + key for key in own if not _KEY.fullmatch(key)]:
            problem = f"{others[:5]} lie beside the weights, as in a custom or reparametrised cell"
            is_cell = "weight_hh" in own  # which is what people write by hand
            if is_cell or prefix.endswith(".") or any(_KEY.match(key) for key in others):
                raise ValueError(f"{problem}. If they do not matter, give the weights alone")
            remind(f"{problem}; they are left out")
        weights = {key: tensor for key, tensor in own.items() if _is_weight(key)}
        return _network(weights, outer + prefix, nonlinearity, dropout)

    networks: dict[str, Callable[[], Converted]] = {}
    for outer, tensors in _dicts_of_tensors(content, "", set()):
        for prefix in dict.fromkeys(m[1] for key in tensors if (m := _KEY.fullmatch(key))):
            networks[(outer + prefix).rstrip(".")] = functools.partial(
                convert, tensors, outer, prefix
            )
        for key in tensors:
            if (name := key.partition("_all_weight_values.")[0]) != key:
                name = (outer + name).rstrip(".")
                networks[name] = functools.partial(_refuse_quantised, name)
    return networks


def _dicts_of_tensors(
    content: Any, path: str, seen: set[int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    if id(content) in seen:  # a pickle may hold a container many times, or inside itself
        return
    seen.add(id(content))
    entries = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    packed = {str(key): None for key, _ in entries if "_all_weight_values." in str(key)}
    yield path, packed | {str(key): value for key, value in entries if getattr(value, "shape", ())}
    for key, value in entries:
        if isinstance(value, Mapping | list | tuple):
            yield from _dicts_of_tensors(value, f"{path}{key}.", seen)


def _network(
    tensors: dict[str, Any], prefix: str, nonlinearity: str | None, dropout: float
) -> Converted:
    unused = dict(tensors)

    def take(key: str, *shape: int) -> Any:
        if key not in unused:
            raise ValueError(f"{prefix}{key} is missing")
        return trained(unused.pop(key), shape, prefix + key) if shape else tensors[key]

    matches = [match for key in tensors if (match := _KEY.fullmatch(key))]
    depth = max((int(match[3]) + 1 for match in matches if match[3]), default=0)
    ways = ["", "_reverse"] if any(match[4] for match in matches) else [""]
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
        suffixes = [f"_l{number}{way}" for way in ways] if depth else [""]
        layers.append(both_ways([direction(suffix, width) for suffix in suffixes]))
        width = len(ways) * outputs
    if unused:
        raise ValueError(f"{prefix}{min(unused)} belongs to no layer of that network")
    return in_a_row(layers, dropout)


def _cell(
    rows: int, outputs: int, bias: bool, is_projected: bool, nonlinearity: str | None, name: str
) -> Layer:
    if rows == outputs and not is_projected:
        if nonlinearity is None:
            raise ValueError(
                f"{name} is a plain RNN's, and its nonlinearity is not recorded: "
                "give nonlinearity='tanh' (PyTorch's default) or 'relu'"
            )
        return Elman(outputs, bias=bias, activation=nonlinearity)
    if nonlinearity is not None:
        raise ValueError(f"nonlinearity is only for a plain RNN, which {name} does not belong to")
    if is_projected and rows % 4 == 0:
        return LSTM(rows // 4, bias=bias, projection_size=outputs)
    if rows not in (3 * outputs, 4 * outputs):
        raise ValueError(f"{name} has shape {(rows, outputs)}, which is no LSTM's, GRU's or RNN's")
    return GRU(outputs, bias=bias) if rows == 3 * outputs else LSTM(outputs, bias=bias)
