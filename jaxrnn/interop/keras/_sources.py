"""Reads the config and each layer's weights from a live model, or from a file without Keras."""

import collections
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.extras import require
from jaxrnn.interop.keras import _hdf5

Entry: TypeAlias = dict[str, Any]  # a serialized object: its "class_name" and its "config"
Version: TypeAlias = tuple[int, ...]

_MAX_CONFIG_BYTES, _MAX_EXPANSION = 2**24, 100
_ROLES = "kernel", "recurrent_kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance"
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


class Source(NamedTuple):
    """`weights` takes the path of entries from the model to a layer, and is like `get_weights`."""

    entry: Entry
    weights: Callable[[list[Entry]], list[np.ndarray]]
    version: Version
    names_modules: bool = True  # older files may have only the names of classes


def from_live(model: Any) -> Source:
    keras = require("keras")
    if not isinstance(model, keras.Layer):
        raise ValueError(f"source must be a Keras layer or a path, but is a {type(model).__name__}")
    if not model.built:
        raise ValueError(f"{model.name!r} has no weights yet: build it, or call it once")
    _check_uses(model, keras)

    def weights(entries: list[Entry]) -> list[np.ndarray]:
        layer = model
        for entry in entries[1:]:
            layer = layer.get_layer(entry["config"]["name"])
        return layer.get_weights()

    try:
        entry = _plain(keras.saving.serialize_keras_object(model))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"{model.name!r} has a setting that Keras cannot serialize: {error}"
        ) from error
    return Source(entry, weights, _version(keras.__version__))


def _check_uses(layer: Any, keras: Any) -> None:
    """Rejects a layer added twice to a `Sequential`, which runs it twice but lists it once."""
    if isinstance(layer, keras.Sequential):
        for name, count in collections.Counter(inner.name for inner in layer._layers).items():
            if count > 1:
                raise ValueError(
                    f"{layer.name!r} uses {name!r} {count} times: use a separate layer each time"
                )
    for inner in layer.layers if isinstance(layer, keras.Model) else ():
        _check_uses(inner, keras)


def from_file(path: Any) -> Source:
    require("h5py")
    with open(path, "rb") as file:
        if (start := file.read(len(_hdf5.SIGNATURE))) == _hdf5.SIGNATURE:
            return _from_h5(_hdf5.read(start + file.read()))
    if not zipfile.is_zipfile(path):
        raise ValueError("it is neither a complete .keras file (a zip archive) nor an .h5 file")
    with zipfile.ZipFile(path) as archive:

        def read(member: str, expansion: int = 0) -> bytes:
            info = archive.getinfo(member)
            if info.file_size > max(_MAX_CONFIG_BYTES, expansion * info.compress_size):
                raise ValueError(f"its {member} would unpack to {info.file_size:,} bytes")
            return archive.read(info)

        version = _version(json.loads(read("metadata.json"))["keras_version"])
        entry = _plain(json.loads(read("config.json")))
        contents = _hdf5.read(read("model.weights.h5", _MAX_EXPANSION))
    # Keras 2.13 has a longer name for "layers", and on Windows it writes backslashes.
    arrays = {
        path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers"): (
            array.view(jnp.bfloat16)
            if contents.attributes[path].get("dtype") == "bfloat16"
            else array
        )
        for path, array in contents.arrays.items()
    }

    def weights(entries: list[Entry]) -> list[np.ndarray]:
        folder = "".join(map(_folder, entries, entries[1:]))
        return list(_under(folder, entries[-1], arrays))

    return Source(entry, weights, version, names_modules=version >= (3,))


def _folder(model: Entry, layer: Entry, key: str = "layers") -> str:
    """A `.keras` file names a layer by its class, and its index among the layers of that class."""
    same = [other for other in model["config"][key] if other["class_name"] == layer["class_name"]]
    number = next(i for i, other in enumerate(same) if other is layer)
    return (
        f"{key}/{_WORD_START.sub('_', layer['class_name']).lower()}{f'_{number}' * bool(number)}/"
    )


def _under(folder: str, entry: Entry, arrays: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
    config, kind = entry["config"], entry["class_name"]
    count = 0
    while (array := arrays.get(f"{folder}vars/{count}")) is not None:
        yield array
        count += 1
    if kind == "Bidirectional":
        for key, name in ("layer", "forward_layer"), ("backward_layer", "backward_layer"):
            yield from _under(f"{folder}{name}/", config.get(key) or config["layer"], arrays)
    elif kind == "TimeDistributed":
        yield from _under(f"{folder}layer/", config["layer"], arrays)
    elif kind in ("RNN", "LSTM", "GRU", "SimpleRNN"):
        yield from _under(
            f"{folder}cell/", config.get("cell", {"class_name": "", "config": {}}), arrays
        )
    for cell in config.get("cells", ()):
        yield from _under(folder + _folder(entry, cell, "cells"), cell, arrays)


def _from_h5(contents: _hdf5.Contents) -> Source:
    root = contents.attributes[""]
    if "model_config" not in root:
        version = root.get("keras_version", "of the version that wrote them")
        raise ValueError(
            f"it holds only weights: load them into their model in Keras {version}, and save the "
            "whole model there. Another version may build a different model from the same code, "
            "since the default recurrent_activation, reset_after and hard_sigmoid have changed"
        )

    def weights(entries: list[Entry]) -> list[np.ndarray]:
        outer, *inner = (entry["config"]["name"] for entry in entries[1:])
        group = contents.attributes.get(folder := f"model_weights/{outer}", {})
        # A long list is split across numbered attributes.
        keys = sorted((k for k in group if k.startswith("weight_names")), key=lambda k: (len(k), k))
        names = [name for key in keys for name in group[key]]
        if inner:  # all the weights of a nested model are stored in one group
            names = [name for name in names if inner[-1] in name.split("/")[:-1]]
        names.sort(key=lambda name: _sort_key(name.partition(":")[0].split("/"), entries[-1]))
        if missing := [name for name in names if f"{folder}/{name}" not in contents.arrays]:
            raise ValueError(f"it has no weights {missing[0]}, or only an external link to them")
        return [contents.arrays[f"{folder}/{name}"] for name in names]

    entry = _plain(json.loads(root["model_config"]))
    return Source(entry, weights, _version(root.get("keras_version", "1")), names_modules=False)


def _sort_key(path: list[str], entry: Entry) -> tuple[bool, int, int]:
    """Sorts weights by direction, cell and role, since an `.h5` file lists frozen weights last."""
    config, is_backward = entry["config"], False
    if entry["class_name"] == "Bidirectional":
        directions = [
            way["config"] for way in (config["layer"], config.get("backward_layer")) if way
        ]
        names = {way["name"] for way in directions[1:]} - {directions[0]["name"]}
        is_backward = any(part.startswith("backward_") or part in names for part in path[-4:-1])
        config = directions[-1 if is_backward else 0]
    cells = config.get("cell", {"config": config})["config"].get("cells", ())
    cell = next((i for i, cell in enumerate(cells) if cell["config"].get("name") in path), 0)
    return is_backward, cell, _ROLES.index(path[-1]) if path[-1] in _ROLES else 0


def _version(version: str) -> Version:
    if not version.startswith(("2.", "3.")):
        raise ValueError(f"Keras {version} saved it, and only files of Keras 2 and 3 are supported")
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _plain(value: Any) -> Any:
    """Replaces tuples with lists, since Keras serializes tuples in several ways."""
    match value:
        case {"class_name": "__tuple__", "config": {"value": items}} | {
            "class_name": "__tuple__",
            "items": items,
        }:
            return _plain(items)
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return value
