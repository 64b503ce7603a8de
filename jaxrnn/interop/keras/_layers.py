"""Converts one Keras layer from its config. Nothing that a config names is imported or run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import Shape
from jaxrnn._model import Layer
from jaxrnn.activations import Activation
from jaxrnn.interop import _network
from jaxrnn.interop._assemble import (
    Converted,
    cell_params,
    combine_directions,
    float_weights,
    labelled,
    stack_layers,
)
from jaxrnn.interop._network import Path, Value
from jaxrnn.interop._sources import differs
from jaxrnn.interop.keras import _activations, _masks
from jaxrnn.interop.keras._configs import ACTIVATIONS, CELLS, MERGES, check_is_understood, name_of
from jaxrnn.interop.keras._masks import Masked
from jaxrnn.interop.keras._sources import Entry, Source
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm, RMSNorm
from jaxrnn.layers.pooling import Pool, Pool1D
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.stochastic import Dropout

_DIRECTIONS = {"concat": "concat", "sum": "sum", "mul": "mul", "ave": "mean"}
_OPERATORS = {"__operators__.add": "add", "math.multiply": "multiply", "math.subtract": "subtract"}
_PER_STEP_LAYERS = "Dense", "Dropout", "LayerNormalization", "BatchNormalization", *ACTIVATIONS


class Reader:
    """Converts the last of `entries`, consuming its weights in the order of `get_weights`."""

    def __init__(self, source: Source, entries: list[Entry], path: Path):
        self._source, self._entries, self._path = source, entries, path
        self._shared: dict[str, Any] = {"weights": tuple(map(id, entries))}  # across its calls

    @functools.cached_property
    def _weights(self) -> list[np.ndarray]:
        return self._source.weights(self._entries)

    def results(self, inputs: list[Masked]) -> list[Callable[[], Masked]]:
        """The layer's output and then any states, each as a function that builds it."""
        entry, (x, *others) = self._entries[-1], inputs
        kind, config, path = entry["class_name"], entry["config"], self._path
        states: list[Callable[[], Masked]] = []
        if kind in (*MERGES, "Average", "Dot", "TFOpLambda"):
            output = self._merge(entry, inputs)
        elif others:
            raise ValueError(f"{name_of(entry)} is given an initial state, or other inputs")
        elif kind == "Masking" and not x.value.is_vector:
            output = _masks.masking(path, x.value, config["mask_value"])
        elif kind == "Embedding" and config["mask_zero"]:
            mask = _masks.masking(_masks.beside(path, "mask"), x.value, 0).mask
            output = Masked(self._output(entry, x), mask)
        else:
            if kind in (*CELLS, "RNN", "Bidirectional"):
                value, sequence = self._recurrent(entry, x)
                states = [functools.partial(_state, entry, sequence, i) for i in range(4)]
            else:
                value = self._output(entry, x)
            mask = None if value.is_vector else x.mask
            output = Masked(value, _masks.mask_after(entry, mask, self._source.version))
        if vars(self).get("_weights"):
            raise ValueError(f"{name_of(entry)} has more weights than its config accounts for")
        return [lambda: output, *states]

    def _output(self, entry: Entry, masked: Masked) -> Value:
        check_is_understood(entry, self._source)
        kind, config, path, x = entry["class_name"], entry["config"], self._path, masked.value
        match kind:
            case "InputLayer" | "Identity" | "ActivityRegularization":
                return x
            case "TimeDistributed" if config["layer"]["class_name"] in _PER_STEP_LAYERS:
                return self._output(config["layer"], masked)
            case "LSTMCell" | "GRUCell" | "SimpleRNNCell" | "StackedRNNCells":
                return _network.add(path, *self._cell(entry), x)
            case "Embedding":
                if x.layer is not None:
                    raise ValueError(f"{name_of(entry)} reads ids that a layer has computed")
                shape = config["input_dim"], config["output_dim"]
                table = self._take(entry, shape)
                return self._add(Embedding(*shape), {"table": table}, x, shape[1])
            case "Dense":
                size, options = config["units"], self._bias_and_activation(entry)
                return self._add(Dense(size, **options), self._w_and_b(entry, -1, size), x, size)
            case "Conv1D":
                size, (steps,) = config["filters"], config["kernel_size"]
                options = self._bias_and_activation(entry) | {"groups": config.get("groups", 1)}
                options |= {"stride": config["strides"][0], "dilation": config["dilation_rate"][0]}
                layer = Conv1D(size, steps, padding=config["padding"], **options)
                params = self._w_and_b(entry, steps, -1, size)
                return _network.add_temporal(path, layer, params, x, width=size, **self._shared)
            case "MaxPooling1D" | "AveragePooling1D" if config["padding"] == "valid":
                mode, (size,) = "max" if "Max" in kind else "mean", config["pool_size"]
                return _network.add_temporal(
                    path, Pool1D(mode, size, stride=config["strides"][0]), {}, x
                )
            case "MaxPooling1D" | "AveragePooling1D":
                raise ValueError(f"{name_of(entry)} converts only with padding='valid'")
            case "GlobalAveragePooling1D" if mask := _masks.mask_of(masked, entry):
                mean = _masks.skipping(Pool("mean"))
                return _network.last_of(
                    _network.add_temporal(path, mean, {}, x, mask, width=x.width)
                )
            case "GlobalMaxPooling1D" | "GlobalAveragePooling1D":
                return _network.pool(path, "max" if "Max" in kind else "mean", x)
            case "RepeatVector" if x.is_vector:
                return _network.repeated(x, config["n"])
            case "Dropout" | "SpatialDropout1D":
                return self._add(_dropout(entry), {}, x)
            case "LayerNormalization" | "RMSNormalization" | "BatchNormalization":
                return self._norm(entry, x)
            case "Softmax" if masked.mask:
                raise ValueError(f"{name_of(entry)} would apply the mask of its steps to features")
            case _ if kind in ACTIVATIONS:
                activation = _activations.by_layer(entry, self._source, name_of(entry))
                return _network.activate(path, activation, x)
        raise ValueError(f"{name_of(entry)} has unsupported settings, or an unsupported input")

    def _add(self, layer: Layer, params: Any, x: Value, width: int | None = None) -> Value:
        return _network.add(self._path, layer, params, x, width=width, **self._shared)

    def _take(self, entry: Entry, shape: Shape) -> np.ndarray:
        """The next weight array. In `shape`, -1 stands for the input's width."""
        if not self._weights:
            raise ValueError(
                f"weights are missing for {name_of(entry)}: it is not built, or its file has only "
                "a link to them"
            )
        array = self._weights.pop(0)
        shape = tuple(
            found if n == -1 else n
            for n, found in zip(shape, (*array.shape, 0, 0, 0), strict=False)
        )
        return float_weights(array, shape, f"a weight of {name_of(entry)}")

    def _activation(self, entry: Entry, key: str) -> Activation:
        where = f"the {key} of {name_of(entry)}"
        return _activations.by_setting(entry["config"][key], self._source, where)

    def _bias_and_activation(self, entry: Entry) -> dict[str, Any]:
        activation = self._activation(entry, "activation")
        return {
            "bias": entry["config"]["use_bias"],
            "activation": None if activation == "none" else activation,
        }

    def _w_and_b(self, entry: Entry, *shape: int) -> dict[str, np.ndarray]:
        params = {"w": self._take(entry, shape)}
        return params | (
            {"b": self._take(entry, shape[-1:])} if entry["config"]["use_bias"] else {}
        )

    def _merge(self, entry: Entry, inputs: list[Masked]) -> Masked:
        kind, config = entry["class_name"], entry["config"]
        sources = [x.value for x in inputs]
        if kind == "Concatenate":
            _check_is_last_axis(entry, config["axis"], sources[0])
        if kind == "TFOpLambda" and config["function"] not in _OPERATORS:
            raise ValueError(f"{name_of(entry)} is an unsupported operation")
        if kind != "Dot":
            how = _OPERATORS.get(config.get("function"), kind.lower().replace("average", "mean"))
            return _masks.merge(self._path, entry, how, inputs, self._source.version)
        if config["normalize"] or not sources[0].is_vector:
            raise ValueError(f"{name_of(entry)} converts only between vectors, without normalize")
        total = _network.add(self._path, graph.Function(jnp.vecdot), {}, *sources)
        return Masked(_network.add(self._path, graph.Reshape([1]), {}, total, width=1))

    def _norm(self, entry: Entry, x: Value) -> Value:
        kind, config = entry["class_name"], entry["config"]
        _check_is_last_axis(entry, config["axis"], x)
        epsilon = config["epsilon"]
        if kind == "RMSNormalization":
            return self._add(RMSNorm(epsilon=epsilon), {"scale": self._take(entry, (-1,))}, x)
        if (width := self._weights[0].size if self._weights else x.width) is None:
            raise ValueError(f"{name_of(entry)} has no weights, and an input of unknown width")
        gain = self._take(entry, (width,)) if config["scale"] else np.ones(width, "f")
        offset = self._take(entry, (width,)) if config["center"] else np.zeros(width, "f")
        norm = Converted(LayerNorm(epsilon=epsilon), {"scale": gain, "offset": offset})
        if kind == "BatchNormalization":
            statistics = gain, offset, self._take(entry, (width,)), self._take(entry, (width,))
            norm = _network.batch_norm(statistics, epsilon)
        frozen = ["scale"] * (not config["scale"]) + ["offset"] * (not config["center"])
        return _network.add(self._path, *norm, x, width=width, frozen=frozen, **self._shared)

    def _recurrent(self, entry: Entry, x: Masked) -> tuple[Value, Value]:
        """The layer's output, and the sequence of its states `h`."""
        config, mask = entry["config"], _masks.mask_of(x, entry)
        if entry["class_name"] != "Bidirectional":
            (layer, params), widths = self._cell(entry), [_units(entry)]
            gives_zeros = config.get("zero_output_for_mask")
        else:
            directions = [config["layer"], config.get("backward_layer") or config["layer"]]
            if (merge := config["merge_mode"]) not in _DIRECTIONS:
                raise ValueError(f"{name_of(entry)} has merge_mode {merge}, which is not supported")
            if (config := directions[0]["config"])["go_backwards"]:
                raise ValueError(f"{name_of(entry)} has go_backwards in its forward layer")
            layer, params = combine_directions([*map(self._cell, directions)], _DIRECTIONS[merge])
            widths = list(map(_units, directions if merge == "concat" else directions[:1]))
            gives_zeros = config["return_sequences"]
            if mask and gives_zeros and self._source.version < (2, 4):
                differs(
                    "mask", f"{name_of(entry)} gives zeros at masked steps, as newer Keras does"
                )
        sources = [
            dataclasses.replace(value, is_reversed=value.is_reversed != config["go_backwards"])
            for value in filter(None, (x.value, mask))
        ]
        layer = _masks.skipping(layer) if mask else layer
        hs = _network.add_temporal(
            self._path, layer, params, *sources, width=sum(widths), **self._shared
        )
        if not (mask and gives_zeros):
            return hs if config["return_sequences"] else _network.last_of(hs), hs
        if not config["return_sequences"]:
            raise ValueError(f"{name_of(entry)} has zero_output_for_mask without return_sequences")
        return _masks.zeroed(self._path, hs, sources[1]), hs

    def _cell(self, entry: Entry) -> Converted:
        check_is_understood(entry, self._source)
        kind, config = entry["class_name"], entry["config"]
        if config.get("stateful"):
            differs(
                "stateful",
                f"{name_of(entry)} is stateful, while apply starts afresh unless you pass it the "
                "state that its previous call returned",
            )
        if kind == "RNN":
            return self._cell(config["cell"])
        if kind == "StackedRNNCells":
            return stack_layers([self._cell(cell) for cell in config["cells"]])
        if (kind := kind.removesuffix("Cell")) not in CELLS:
            raise ValueError(f"{name_of(entry)} is a kind of cell that cannot be converted")

        size, activation = config["units"], self._activation(entry, "activation")
        options = {"bias": config["use_bias"], "recurrent_dropout": config["recurrent_dropout"]}
        cell: Layer = Elman(size, activation=activation, **options)
        order, num_biases = "h", 1
        if kind == "LSTM":
            gate = self._activation(entry, "recurrent_activation")
            gates, order = (gate, gate, activation, gate), "ifgo"
            cell = LSTM(size, gate_activations=gates, output_activation=activation, **options)
        elif kind == "GRU":
            options["gate_activation"] = self._activation(entry, "recurrent_activation")
            reset_after = config.get("reset_after", False)  # added in Keras 2.1.5
            cell = GRU(size, reset_after=reset_after, activation=activation, **options)
            order, num_biases = "zrn", 1 + reset_after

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


def _check_is_last_axis(entry: Entry, axis: Any, x: Value) -> None:
    rank = 2 if x.is_vector else 3
    match entry:
        case {"build_config": {"input_shape": [[*shape], *_] | [*shape]}}:
            rank = len(shape)
    if axis not in (-1, [-1], rank - 1, [rank - 1]):
        raise ValueError(f"{name_of(entry)} has axis={axis}, but only the last axis is supported")


def _units(entry: Entry) -> int:
    config = entry["config"]
    return config.get("units") or _units(config.get("cell") or config["cells"][-1])


def _state(entry: Entry, output: Value, index: int) -> Masked:
    """One of the states that `return_state` adds. Only `h` converts, as the `last_output`."""
    config = entry["config"]
    if entry["class_name"] in CELLS and index == 0:
        return Masked(_network.last_of(output))
    if config.get("merge_mode") == "concat" and (kind := config["layer"]["class_name"]) in CELLS:
        size, backward = _units(config["layer"]), 2 if kind == "LSTM" else 1
        if index in (0, backward) and output.width:
            ends = (size, output.width) if index else (0, size)
            return Masked(_network.slice_features(_network.last_of(output), *ends))
    raise ValueError(f"a state of {name_of(entry)} other than h is used, which is not supported")


def _dropout(entry: Entry) -> Dropout:
    rate, noise_shape = entry["config"]["rate"], entry["config"].get("noise_shape")
    if entry["class_name"] == "SpatialDropout1D" or noise_shape is None:
        return Dropout(rate, variational=entry["class_name"] == "SpatialDropout1D")
    if len(noise_shape) == 3 and [length == 1 for length in noise_shape] == [False, True, False]:
        return Dropout(rate, variational=True)
    raise ValueError(f"{name_of(entry)} has noise_shape {noise_shape}, which is not supported")
