"""Imports a PyTorch module, a state dict or a checkpoint file."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import check_rate, describe
from jaxrnn._core.extras import require
from jaxrnn._model import Layer
from jaxrnn.interop._assemble import Converted, batch_first, on_device, with_frozen
from jaxrnn.interop._sources import accepting, is_path, naming_file, pick
from jaxrnn.interop.torch._cells import KEY, frozen_params, read_cells
from jaxrnn.interop.torch._example import is_tensor
from jaxrnn.interop.torch._files import read_file
from jaxrnn.interop.torch._isolation import evaluating, runs_as
from jaxrnn.interop.torch._mixers import kind_of, read_mixer
from jaxrnn.interop.torch._provenance import Unsupported
from jaxrnn.interop.torch._weights import Weights
from jaxrnn.interop.torch._whole import read_whole

Networks = dict[str, Callable[[], Converted]]
_OF_A_LAYER = re.compile(r"(^|[._])(weight|bias|mean|std|var|scale)_?$")


def from_torch(
    source: Any,
    example: Any = None,
    *,
    name: str | None = None,
    nonlinearity: str | None = None,
    dropout: float | None = None,
    accept: str | Iterable[str] = (),
) -> tuple[Layer, PyTree]:
    """Converts a PyTorch model, or the recurrent network in it, to `(model, params)`.

    With `example`, it traces the module's whole forward pass in eval mode. Without one, it converts
    an `LSTM`, `GRU` or `RNN`, a cell, or transformers' `Mamba2Mixer` or `Qwen3NextGatedDeltaNet`;
    if the source holds more than that, `name` must pick it. If the module is batch-first, `apply`
    asks for `time_major`. The module is left as it was.

    Args:
        source: a module; a state dict, which may be nested in other dicts; or the path of a
            safetensors file or a checkpoint. A checkpoint is read with `weights_only=True`, so it
            cannot hold pickled modules.
        example: the module's input, with a batch axis and at least two steps; or a tuple or dict of
            its arguments, which may be nested in dicts and dataclasses. If these include lengths or
            an initial state, pass those to `apply`. Static features `[B, F]` become `constants`,
            under the name of their argument, key or field.
        name: the network to take out of a larger model, such as `"encoder.rnn"`. The error lists
            the choices.
        nonlinearity: `"tanh"` or `"relu"`. Required for a plain RNN's state dict, which does not
            record it. It cannot override a module's own setting.
        dropout: the rate between layers, for further training. A state dict does not record it
            either, so the default is no dropout. It cannot override a module's own setting.
        accept: the differences from the module to allow, which the error explains: `"padding"`,
            `"layout"`, `"stateful"` or `"gradients"`.

    Returns:
        A model from `[T, B, I]` to `[T, B, D * H]` for D directions, and its params in float32 or
            wider. One layer becomes a cell or a `Bidirectional`, and several a `Stack` labelled
            `"0"`, `"1"`, ... A whole model is a `Stack` or a `Graph`; if the module returns one
            vector per sequence, run it with `last_output`.

    Raises:
        ValueError: for a damaged file; if there is no network, or anything beside it and no
            `name`; and for anything that cannot be reproduced exactly, such as quantized weights
            or an unsupported operation, which the error names.

    Examples:
        >>> weights = {"rnn.weight_ih_l0": jnp.ones((24, 3)), "rnn.weight_hh_l0": jnp.ones((24, 8))}
        >>> model, params = rnn.interop.from_torch(weights)
        >>> type(model).__name__, params["w_x"].shape
        ('GRU', (3, 24))
    """
    if nonlinearity not in (None, "tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
    check_rate(dropout or 0.0, "dropout")
    with accepting(accept, ("gradients", "layout", "padding", "stateful")), naming_file(source):
        if example is not None:
            if (name, nonlinearity, dropout) != (None, None, None):
                raise ValueError("name, nonlinearity and dropout cannot be combined with example")
            converted = _from_example(source, example)
        elif isinstance(
            content := read_file(source) if is_path(source) else source, Mapping | list | tuple
        ):
            converted = _from_dict(content, name, nonlinearity, dropout or 0.0)
        elif isinstance(content, require("torch").nn.Module):
            converted = _from_module(content, name, nonlinearity, dropout)
        else:
            raise ValueError(
                f"source must be a module, a state dict or a path, but is {describe(content)}"
            )
    return on_device(converted)


def _from_example(module: Any, example: Any) -> Converted:
    if not isinstance(module, require("torch").nn.Module):
        raise ValueError(f"example needs a module to run, but source is {describe(module)}")
    try:
        return read_whole(module, example)
    except Unsupported as error:
        message = f"cannot convert the forward pass of {type(module).__name__}: {error}"
        if names := list(_in_module(module, None, None)):
            message += (
                ". To convert a recurrent layer alone, pass no example, and pick one of "
                f"{names} with name=..."
            )
        raise ValueError(message) from error.__cause__


def _from_module(
    root: Any, name: str | None, nonlinearity: str | None, dropout: float | None
) -> Converted:
    nn, networks = require("torch").nn, _in_module(root, nonlinearity, dropout)
    hint = "no layer is an LSTM, GRU or RNN. For a scripted module, pass its state_dict()"
    converted = _pick(networks, name, hint)
    if name is not None:
        return converted
    network = next(iter(networks))
    containers = nn.Module, nn.ModuleDict, nn.ModuleList, nn.Sequential, nn.DataParallel
    inside, others = f"{network}." if network else "", []
    for path, part in root.named_modules(remove_duplicate=False):
        if not f"{path}.".startswith(inside):
            if not runs_as(part, *containers):
                others.append(path or f"{type(part).__name__}.forward")
            others += [key for key, _ in part.named_buffers(path, recurse=False)]
            others += [key for key, _ in part.named_parameters(path, recurse=False)]
    _refuse_others(others, network)
    return converted


def _from_dict(
    content: Any, name: str | None, nonlinearity: str | None, dropout: float
) -> Converted:
    dicts = dict(_dicts_of_tensors(content, "", set()))
    keys = [key for tensors in dicts.values() for key in tensors]
    hint = "no tensor is named like 'weight_ih'"
    if any(key.endswith("A_log") for key in keys):
        hint = "a matrix memory's weights do not record its heads, so pass the module"
    elif any("igates." in key for key in keys):
        hint = "its LSTM is quantized, and cannot be converted"
    converted = _pick(networks := _in_dict(dicts, nonlinearity, dropout), name, hint)
    if name is not None:
        return converted
    others, kinds = [], set()
    for path, tensors in dicts.items():  # a checkpoint may hold copies of the state dict
        if matches := [match for key in tensors if (match := KEY.fullmatch(key))]:
            own = {match[0] for match in matches if match[1] == matches[0][1]}
            others += [path + key for key in tensors if key not in own]
            kinds.add(is_tensor(tensors[matches[0][0]]))
    # Beside a state dict, scalars, integers and NumPy's arrays are a training run's records, unless
    # they are named like a layer's weights or a scaler's.
    for path, tensors in dicts.items():
        if not any(map(KEY.fullmatch, tensors)):
            others += [
                path + key
                for key, x in tensors.items()
                if "float" in str(x.dtype)
                and ((is_tensor(x) in kinds and x.shape) or _OF_A_LAYER.search(key))
            ]
    _refuse_others(others, next(iter(networks)))
    return converted


def _pick(networks: Networks, name: str | None, hint: str) -> Converted:
    if name is None and {getattr(f, "func", f) for f in networks.values()} == {_refuse_quantized}:
        name = next(iter(networks))  # there is no use in offering a choice
    return pick(networks, name, hint)


def _refuse_others(others: list[str], network: str) -> None:
    if others:
        raise ValueError(
            f"there is more in it than the recurrent network: {others[:8]}. For the whole model, "
            "pass the module and an input: from_torch(module, example). For the network alone, "
            f"pass name={network!r}"
        )


def _refuse_quantized(name: str) -> Converted:
    raise ValueError(f"{name!r} is quantized, and cannot be converted")


def _in_module(root: Any, nonlinearity: str | None, dropout: float | None) -> Networks:
    nn = require("torch").nn

    def convert(name: str, module: Any) -> Converted:
        where = f"{type(module).__name__} {name!r}" if name else type(module).__name__
        if kind_of(module):
            if nonlinearity or dropout:
                raise ValueError(f"{where} has no nonlinearity and no dropout to set")
            with evaluating(module):
                return batch_first(read_mixer(module, where))
        if not runs_as(module, type(module)):
            raise ValueError(f"{where} has hooks or a patched call, which could change its results")
        if not runs_as(module, nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell):
            raise ValueError(f"{where} has a custom forward, which may compute something else")
        # An `nn.RNN` runs by its mode, whatever its `nonlinearity` was set to later.
        modes, rate = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}, getattr(module, "dropout", 0.0)
        function = modes.get(getattr(module, "mode", ""), getattr(module, "nonlinearity", None))
        for argument, given, own in (
            ("nonlinearity", nonlinearity, function),
            ("dropout", dropout, rate),
        ):
            if given not in (None, own):
                raise ValueError(f"{argument} is {given!r}, which contradicts {where} itself")
        # Read attributes, not parameters, so that a parametrization such as weight norm is applied.
        with evaluating(module):  # in training, reading a spectral norm's weight changes it
            tensors = {key: getattr(module, key) for key in dir(module) if _is_weight(key)}
            tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
            weights = Weights(module)
            frozen = [key for key, tensor in tensors.items() if weights.is_frozen(tensor)]
        converted = read_cells(tensors, f"{name}." if name else "", function, rate)
        converted = with_frozen(converted, frozen_params(converted.params, frozen))
        return batch_first(converted) if getattr(module, "batch_first", False) else converted

    networks: Networks = {}
    for name, module in root.named_modules():
        if any(name.startswith(f"{outer}." if outer else "") for outer in networks):
            continue  # a quantized stack has a module for each layer and cell
        if type(module).__module__.startswith("torch.ao.") and hasattr(module, "hidden_size"):
            networks[name] = functools.partial(_refuse_quantized, name)
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase) or kind_of(module):
            networks[name] = functools.partial(convert, name, module)
    return networks


def _is_weight(key: str) -> bool:
    return (match := KEY.fullmatch(key)) is not None and not match[1]


def _in_dict(
    dicts: dict[str, dict[str, Any]], nonlinearity: str | None, dropout: float
) -> Networks:
    def convert(tensors: dict[str, Any], outer: str, prefix: str) -> Converted:
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        if others := [prefix + key for key in own if not KEY.fullmatch(key)]:
            problem = (
                f"{others[:5]} are stored with the weights, as in a custom or reparametrized cell"
            )
            is_cell = "weight_hh" in own  # the name that hand-written cells use
            if is_cell or prefix.endswith(".") or any(KEY.match(key) for key in others):
                raise ValueError(
                    f"{problem}. Pass the module, or if they do not matter, only the weights"
                )
        weights = {key: tensor for key, tensor in own.items() if _is_weight(key)}
        return read_cells(weights, outer + prefix, nonlinearity, dropout)

    networks: Networks = {}
    for outer, tensors in dicts.items():
        for prefix in dict.fromkeys(m[1] for key in tensors if (m := KEY.fullmatch(key))):
            networks[(outer + prefix).rstrip(".")] = functools.partial(
                convert, tensors, outer, prefix
            )
        for key in tensors:
            if (name := key.partition("_all_weight_values.")[0]) != key:
                name = (outer + name).rstrip(".")
                networks[name] = functools.partial(_refuse_quantized, name)
    return networks


def _dicts_of_tensors(
    content: Any, path: str, seen: set[int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    if id(content) in seen:  # a pickle may hold a container many times, or inside itself
        return
    if isinstance(content, Mapping) and "param_groups" in content:  # an optimizer's state
        return
    seen.add(id(content))
    entries = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    packed = {str(key): None for key, _ in entries if "_all_weight_values." in str(key)}
    arrays = {str(key): x for key, x in entries if hasattr(x, "shape")}
    yield path, packed | {key: x for key, x in arrays.items() if not isinstance(x, np.generic)}
    for key, value in entries:
        if isinstance(value, Mapping | list | tuple):
            yield from _dicts_of_tensors(value, f"{path}{key}.", seen)
