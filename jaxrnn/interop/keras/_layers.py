"""From Keras's configs to our layers. Nothing that a config names is imported or run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Shape
from jaxrnn.activations import Activation, written_out
from jaxrnn.interop._assemble import Converted, both_ways, cell_params, in_a_row, labelled, trained
from jaxrnn.interop._sources import remind
from jaxrnn.layers.base import Layer
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.stochastic import Dropout
from jaxrnn.stack import Reverse

Entry: TypeAlias = dict[str, Any]  # a serialised object: its "class_name" and its "config"

_SAME_NAMES = "sigmoid tanh relu elu selu celu gelu softplus softsign log_sigmoid tanh_shrink"
_ACTIVATIONS: dict[str, Activation] = {name: name for name in _SAME_NAMES.split()} | {
    "linear": None,
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
    "sparse_sigmoid": ("hard_sigmoid", 0.5, 0.5),
    "hard_tanh": ("clamp", -1, 1),
    "hard_shrink": ("hard_shrink", 0.5),
    "soft_shrink": ("soft_shrink", 0.5),
    "leaky_relu": ("relu", 0.2),
    "relu6": ("relun", 0, 6),
    "exponential": jnp.exp,
    **dict.fromkeys(("hard_silu", "hard_swish"), "hard_swish"),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    **{name: getattr(jax.nn, name) for name in ("softmax", "log_softmax", "mish")},
}
_ACTIVATION_LAYERS = "Activation", "ReLU", "LeakyReLU", "ELU", "Softmax"
_MERGES = {"concat": "concat", "sum": "sum", "mul": "mul", "ave": "mean"}
_MASKS = "It reaches every layer, even those before which Keras warns that it loses its own."
_CELLS = "LSTM", "GRU", "SimpleRNN"


class Converter:
    """Takes the weights one by one, in the order of `get_weights`."""

    def __init__(self, weights: Iterator[np.ndarray]):
        self._weights = weights
        self._is_flipped = False  # Keras hands on a backward layer's outputs last step first
        self._has_time = True

    def convert(self, entry: Entry) -> Converted:
        kind, config = _checked(entry)
        match kind:
            case "Sequential" | "Functional":
                return self._in_a_row(entry)
            case "TimeDistributed" if config["layer"]["class_name"] in ("Dense", "Dropout"):
                return self.convert(config["layer"])
            case "Bidirectional":
                return self._bidirectional(entry)
            case "RNN" | "LSTM" | "GRU" | "SimpleRNN":
                self._is_flipped ^= config["go_backwards"]
                self._has_time = config["return_sequences"]
                return self._in_direction(self._cell(entry))
            case "LSTMCell" | "GRUCell" | "SimpleRNNCell" | "StackedRNNCells":
                return self._cell(entry)
            case "Embedding":
                if config["mask_zero"]:
                    remind(f"{_name(entry)} has mask_zero: give apply mask=(ids != 0). {_MASKS}")
                shape = config["input_dim"], config["output_dim"]
                return Converted(Embedding(*shape), {"table": self._take(entry, shape)})
            case "Dense":
                size, bias = config["units"], config["use_bias"]
                params = {"w": self._take(entry, (-1, size))}
                params |= {"b": self._take(entry, (size,))} if bias else {}
                activation = _activation(entry, "activation")
                activation = None if activation == "none" else activation
                return Converted(Dense(size, bias=bias, activation=activation), params)
            case "Dropout" | "SpatialDropout1D":
                return Converted(_dropout(entry), {})
            case "LayerNormalization":
                return self._layer_norm(entry)
        raise ValueError(f"{_name(entry)} is a kind of layer that cannot be converted")

    def finish(self) -> None:
        if next(self._weights, None) is not None:
            raise ValueError("the model has more weights than its config accounts for")
        if self._is_flipped and self._has_time:
            remind(
                "go_backwards gives Keras's outputs last step first; here ys[t] belongs to xs[t]"
            )

    def _take(self, entry: Entry, shape: Shape) -> np.ndarray:
        """The next array. A first length of -1 is the input's width."""
        if (array := next(self._weights, None)) is None:
            raise ValueError(f"weights are missing for {_name(entry)}, as before it is built")
        shape = (*array.shape[:1], *shape[1:]) if shape[0] == -1 else shape
        return trained(array, shape, f"a weight of {_name(entry)}")

    def _in_direction(self, layer: Converted) -> Converted:
        return Converted(Reverse(layer.model), layer.params) if self._is_flipped else layer

    def _in_a_row(self, model: Entry) -> Converted:
        if model["class_name"] == "Functional":
            _check_is_a_row(model)
        layers: dict[str, Converted] = {}
        for entry in model["config"]["layers"]:
            kind, config = _checked(entry)
            if kind == "Masking":
                remind(f"{_name(entry)} makes a mask: give apply the same one. {_MASKS}")
            elif kind in _ACTIVATION_LAYERS:
                label, (dense, params) = layers.popitem() if layers else ("", (None, None))
                if not (isinstance(dense, Dense) and dense.activation is None):
                    raise ValueError(f"{_name(entry)} must follow a Dense without an activation")
                activation = _activation_layer(entry, _name(entry))
                layers[label] = Converted(dataclasses.replace(dense, activation=activation), params)
            elif kind != "InputLayer":
                layers[config["name"]] = self.convert(entry)
        return labelled(layers)

    def _bidirectional(self, entry: Entry) -> Converted:
        config = entry["config"]
        if config["merge_mode"] not in _MERGES:
            raise ValueError(
                f"{_name(entry)} has merge_mode {config['merge_mode']}, as ours cannot"
            )
        forward = config["layer"]
        if forward["config"]["go_backwards"]:
            raise ValueError(
                f"{_name(entry)} has go_backwards in its forward layer, as ours cannot"
            )
        self._has_time = forward["config"]["return_sequences"]
        directions = [self._cell(forward), self._cell(config.get("backward_layer") or forward)]
        return self._in_direction(both_ways(directions, _MERGES[config["merge_mode"]]))

    def _cell(self, entry: Entry) -> Converted:
        kind, config = _checked(entry)
        if config.get("stateful"):
            remind(f"{_name(entry)} is stateful: give apply its states, and hand them on")
        if kind == "RNN":
            return self._cell(config["cell"])
        if kind == "StackedRNNCells":
            return in_a_row([self._cell(cell) for cell in config["cells"]])
        if (kind := kind.removesuffix("Cell")) not in _CELLS:
            raise ValueError(f"{_name(entry)} is a kind of cell that cannot be converted")

        size, activation = config["units"], _activation(entry, "activation")
        options = {"bias": config["use_bias"], "recurrent_dropout": config["recurrent_dropout"]}
        cell: Layer = Elman(size, activation=activation, **options)
        order, num_biases = "h", 1
        if kind == "LSTM":
            gate = _activation(entry, "recurrent_activation")
            gates, order = (gate, gate, activation, gate), "ifgo"
            cell = LSTM(size, gate_activations=gates, output_activation=activation, **options)
        elif kind == "GRU":
            options["gate_activation"] = _activation(entry, "recurrent_activation")
            cell = GRU(size, reset_after=config["reset_after"], activation=activation, **options)
            order, num_biases = "zrn", 1 + config["reset_after"]

        width = len(order) * size
        arrays = [self._take(entry, (-1, width)), self._take(entry, (size, width))]
        if config["use_bias"]:
            bias = self._take(entry, (width,) if num_biases == 1 else (2, width))
            arrays += list(bias.reshape(num_biases, width))
        converted = Converted(cell, cell_params(cell, order, *arrays))
        if not config["dropout"]:
            return converted
        dropout = Converted(Dropout(config["dropout"], variational=True), {})
        return labelled({"dropout": dropout, "cell": converted})

    def _layer_norm(self, entry: Entry) -> Converted:
        config = entry["config"]
        ours: dict[str, list[Any]] = {"epsilon": [1e-5], "center": [True], "scale": [True]}
        ours |= {"rms_scaling": [False], "axis": [-1, [-1]]}
        match entry:
            case {"build_config": {"input_shape": [*leading, _]}}:
                ours["axis"] += [len(leading), [len(leading)]]
        for name, allowed in ours.items():
            if config.get(name, allowed[0]) not in allowed:
                raise ValueError(f"{_name(entry)} has {name}={config[name]}; ours is {allowed[0]}")
        scale = self._take(entry, (-1,))
        return Converted(LayerNorm(), {"scale": scale, "offset": self._take(entry, scale.shape)})


def _name(entry: Entry) -> str:
    return f"{entry['class_name']} {entry['config'].get('name')!r}"


def _checked(entry: Entry) -> tuple[str, dict[str, Any]]:
    config = entry["config"]
    if str(entry.get("module")).partition(".")[0] != "keras":
        raise ValueError(f"{_name(entry)} is not Keras's own class, and so could compute anything")
    policy = config.get("dtype")
    if isinstance(policy, dict) and policy["class_name"] not in ("DTypePolicy", "FloatDTypePolicy"):
        raise ValueError(f"{_name(entry)} is quantised ({policy['class_name']}), as ours cannot be")
    if config.get("lora_rank"):
        raise ValueError(f"{_name(entry)} has lora_rank set: merge its weights first")
    return entry["class_name"], config


def _check_is_a_row(model: Entry) -> None:
    """That each layer of a functional model reads only the output of the one before."""
    config = model["config"]
    names = [layer["config"]["name"] for layer in config["layers"]]
    for before, layer in zip(names, config["layers"][1:], strict=False):
        match layer["inbound_nodes"]:
            case [{"args": [{"config": {"keras_history": [source, _, 0]}}], "kwargs": others}]:
                if source == before and not any(others.values()):
                    continue
        raise ValueError(
            f"{_name(layer)} reads more than the layer before it: convert layer by layer"
        )
    if config["output_layers"] not in ([names[-1], 0, 0], [[names[-1], 0, 0]]):
        raise ValueError(f"{_name(model)} has other outputs than its last layer's")


def _activation(entry: Entry, key: str) -> Activation:
    given, where = entry["config"][key] or "linear", f"the {key} of {_name(entry)}"
    if isinstance(given, dict) and given["class_name"] in _ACTIVATION_LAYERS:
        return _activation_layer(given, where)
    if not isinstance(given, str) or given not in _ACTIVATIONS:
        what = given if isinstance(given, str) else given["class_name"]
        raise ValueError(f"{where} is {what!r}, which is not one of {list(_ACTIVATIONS)}")
    return written_out(_ACTIVATIONS[given])


def _activation_layer(entry: Entry, where: str) -> Activation:
    match _checked(entry):
        case "Activation", _:
            return _activation(entry, "activation")
        case ("ReLU", {"threshold": 0, "max_value": None, "negative_slope": slope}) | (
            "LeakyReLU",
            {"negative_slope": slope},
        ):
            return written_out(("relu", slope))
        case "ELU", {"alpha": alpha}:
            return "elu", alpha
        case "Softmax", {"axis": -1}:
            return jax.nn.softmax
    raise ValueError(f"{where} has a max_value, a threshold or an axis that cannot be converted")


def _dropout(entry: Entry) -> Dropout:
    rate, noise_shape = entry["config"]["rate"], entry["config"].get("noise_shape")
    if isinstance(noise_shape, dict):
        noise_shape = noise_shape["config"]["value"]
    if entry["class_name"] == "SpatialDropout1D" or noise_shape is None:
        return Dropout(rate, variational=entry["class_name"] == "SpatialDropout1D")
    if len(noise_shape) == 3 and [length == 1 for length in noise_shape] == [False, True, False]:
        return Dropout(rate, variational=True)
    raise ValueError(f"{_name(entry)} has noise_shape {noise_shape}, as ours cannot")
