"""Imports a Keras model by walking its config from the outputs back to the inputs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.labels import numbered
from jaxrnn._model import Layer
from jaxrnn.interop import _network
from jaxrnn.interop._assemble import Converted, batch_first, on_device
from jaxrnn.interop._network import Network, Path, Value
from jaxrnn.interop._sources import accepting, differs, is_path, naming_file
from jaxrnn.interop.keras._configs import MODELS, check_is_understood, name_of
from jaxrnn.interop.keras._layers import Reader
from jaxrnn.interop.keras._masks import GivenMasks, Masked, mask_after
from jaxrnn.interop.keras._sources import Entry, Source, from_file, from_live
from jaxrnn.stack import Stack


def from_keras(source: Any, *, accept: str | Iterable[str] = ()) -> tuple[Layer, PyTree]:
    """Converts a Keras layer, a whole model or its file to `(model, params)`.

    Keras is batch-major, so pass `time_major=False` to `apply`. If the Keras model returns one
    vector per sequence, call `last_output`. Pass an input with no time axis in `constants`.
    The masks of `mask_zero` and `Masking` become part of the model, and reach the same layers as in
    the version of Keras that saved it. `BatchNormalization` becomes an `Affine`.

    Args:
        source: a built layer or model of Keras 3, or the path of a `.keras` or `.h5` file of Keras
            2 or 3. Only a file's config and arrays are read, which needs h5py but not Keras.
        accept: the differences to allow. With "go_backwards", outputs stay in the order of the
            inputs, where Keras reverses them. With "stateful", you pass the state from call to
            call. With "mask", a mask that cannot be reproduced is left for you to give to `apply`.

    Returns:
        A model from `[B, T, I]`, or token ids `[B, T]`, to `[B, T, O]`, and its params in float32
            or wider. A chain of layers becomes a `Stack`, and anything else a `Graph`, labelled
            with the layers' names. Multiple inputs or outputs become a dict, keyed by name.

    Raises:
        ValueError: for a damaged file, and for anything that cannot be reproduced exactly, such as
            a custom class. The error names the layer.

    Examples:
        >>> import keras
        >>> layer = keras.layers.GRU(8, recurrent_initializer="he_normal")
        >>> layer.build((None, None, 3))
        >>> model, params = rnn.interop.from_keras(layer)
        >>> params["w_x"].shape
        (3, 24)
    """
    with naming_file(source), accepting(accept, ("go_backwards", "stateful", "mask")):
        read = from_file(source) if is_path(source) else from_live(source)
        converted = _convert(read)
    has_time = "Cell" not in read.entry["class_name"]
    return on_device(batch_first(converted) if has_time else converted)


class Tensor(NamedTuple):
    """One result of one call of a layer."""

    layer: str
    call: int
    position: int


def _convert(source: Source) -> Converted:
    entry = source.entry
    ends = _endpoints(entry, "input_layers") if entry["class_name"] in MODELS[1:] else {}
    inputs = _inputs(entry, ends) if len(ends) > 1 else [Network().input("input", _width(entry))]
    results = _call(source, [entry], list(map(Masked, inputs)))
    outputs = [result().value for result in results[: None if entry["class_name"] in MODELS else 1]]
    if any(output.is_reversed for output in outputs):
        differs(
            "go_backwards",
            "with go_backwards, Keras returns its outputs in reverse order, while in jaxrnn ys[t] "
            "belongs to xs[t]",
        )
    if len(outputs) > 1:
        names = _endpoints(entry, "output_layers")
        return _network.assemble(dict(zip(names, outputs, strict=True)))
    model, params = _network.assemble(outputs[0])
    if entry["class_name"] in MODELS or not isinstance(model, Stack) or len(params) != 1:
        return Converted(model, params)
    return Converted(*model.children().values(), *params.values())


def _inputs(model: Entry, ends: dict[str, Tensor]) -> list[Value]:
    """The values of a model's several inputs. One with no time axis is read from `constants`."""
    layers = {_label(layer): layer for layer in model["config"]["layers"]}
    looked_up = {
        tensor.layer
        for layer in layers.values()
        if layer["class_name"] in ("Embedding", *MODELS)
        for call in layer["inbound_nodes"]
        for tensor in _arguments(call)[0]
    }
    network, values, constants = Network(), {}, {}
    for name, end in ends.items():
        if len(shape := _shape(layers[end.layer])) == 2 and end.layer not in looked_up:
            constants[name] = shape[1]
        else:
            values[name] = network.input(name, shape[-1] if len(shape) > 2 else None)
    counts = {_shape(layers[ends[name].layer])[1] for name in values} - {None}
    if len(counts) > 1:
        raise ValueError(
            f"the inputs {list(values)} have {sorted(counts)} steps, but jaxrnn needs them all to "
            "have the same number"
        )
    for name, width in constants.items():
        if not values:
            raise ValueError(f"none of the inputs {list(ends)} has a time axis")
        values[name] = _network.constant((name,), name, next(iter(values.values())), width)
    return [values[name] for name in ends]


def _call(source: Source, entries: list[Entry], inputs: list[Masked]) -> list[Callable[[], Masked]]:
    """The results of the last of `entries`, built lazily so that an unused one cannot raise."""
    entry = entries[-1]
    check_is_understood(entry, source)
    if entry["class_name"] not in MODELS:
        path: Path = tuple(map(_label, entries[len(entries) > 1 :]))
        return Reader(source, entries, path).results(inputs)
    if entry["class_name"] == "Sequential":
        last = inputs[0]
        for layer in entry["config"]["layers"]:
            last = _call(source, [*entries, layer], [last])[0]()
        return [lambda: last]

    layers = {_label(layer): layer for layer in entry["config"]["layers"]}
    starts = dict(zip(_endpoints(entry, "input_layers").values(), inputs, strict=True))

    @functools.cache
    def results(name: str, number: int) -> list[Callable[[], Masked]]:
        check_is_understood(layer := layers[name], source)
        calls = layer["inbound_nodes"]
        if layer["class_name"] in MODELS:  # a nested model may also count the call that built it
            number -= _first_call(entry, name)
        tensors, others = _arguments(calls[number])
        given = others.pop("mask", None)
        if unknown := [key for key, value in others.items() if value not in (None, False, [])]:
            raise ValueError(
                f"{name_of(layer)} is called with {unknown[0]}, which is not supported"
            )
        arguments = list(map(value, tensors))
        own = arguments[0].mask
        is_list = isinstance(given, list) and not isinstance(given[0], str)
        for i, mask in enumerate(given if is_list else [given]):
            if mask is not None:
                arguments[i] = masks.attach(mask, arguments[i], layer)
        first, *rest = map(functools.cache, _call(source, [*entries, layer], arguments))
        if given and layer["class_name"] not in MODELS and (3,) <= source.version < (3, 11):
            # These versions pass on the input's own mask, and not the one that was given.
            output = first().value
            mask = mask_after(layer, None if output.is_vector else own, source.version)
            return [lambda: Masked(output, mask), *rest]
        return [first, *rest]

    def value(tensor: Tensor) -> Masked:
        if tensor in starts:
            return starts[tensor]
        return results(tensor.layer, tensor.call)[tensor.position]()

    masks = GivenMasks(layers, lambda history: value(Tensor(*history)).value)
    return [functools.partial(value, end) for end in _endpoints(entry, "output_layers").values()]


def _label(entry: Entry) -> str:
    return entry.get("name") or entry["config"]["name"]  # an operation's config may have none


def _first_call(model: Entry, name: str) -> int:
    config = model["config"]
    calls = [call for layer in config["layers"] for call in layer["inbound_nodes"]]
    tensors = [
        *_endpoints(model, "output_layers").values(),
        *(t for c in calls for t in _arguments(c)[0]),
    ]
    count = next(len(layer["inbound_nodes"]) for layer in config["layers"] if layer["name"] == name)
    numbers = {tensor.call for tensor in tensors if tensor.layer == name}
    if len(numbers) != count:
        raise ValueError(f"it is not clear which call of the inner model {name!r} is which")
    return min(numbers)


def _arguments(call: Any) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors that a layer is called on, and its other arguments."""
    tensors: list[Tensor] = []
    others: dict[str, Any] = {}

    def visit(argument: Any) -> None:
        match argument:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
                tensors.append(Tensor(*history))
            case [str(name), int(number), int(index), *keywords]:  # as Keras 2 writes one
                tensors.append(Tensor(name, number, index))
                others.update(*keywords)
                visit(others.pop("y", []))  # the other operand of `x + y`
            case {"args": positional, "kwargs": keywords}:
                visit(positional)
                others.update(keywords)
            case list():
                for item in argument:
                    visit(item)
            case _:
                others[f"the argument {argument!r}"] = True

    visit(call)
    return tensors, others


def _endpoints(model: Entry, key: str) -> dict[str, Tensor]:
    """A functional model's inputs or outputs, by name."""
    ends = model["config"][key]
    if isinstance(ends, dict):  # in the order in which Keras flattens them
        return {name: Tensor(*ends[name]) for name in sorted(ends)}
    named: dict[str, Tensor] = {}
    for tensor in _arguments(ends)[0]:
        named[numbered(tensor.layer, named)] = tensor
    return named


def _shape(entry: Entry) -> list[Any]:
    config = entry["config"]
    known = config.get("batch_shape") or config.get("batch_input_shape")
    return known or (entry.get("build_config") or {}).get("input_shape") or []


def _width(entry: Entry) -> int | None:
    """The width of the model's only input, if the config records it."""
    shape = _shape((entry["config"].get("layers") or [entry])[0])
    return shape[-1] if len(shape) > 2 and isinstance(shape[-1], int) else None
