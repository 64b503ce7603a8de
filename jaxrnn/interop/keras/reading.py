"""Gets a config and a flat list of weights from a live model, or from a file without Keras."""

import collections
import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn.interop._assemble import finished
from jaxrnn.interop._sources import is_path, naming_file
from jaxrnn.interop.keras._layers import Converter
from jaxrnn.layers.base import Layer

_MAX_CONFIG_BYTES, _MAX_EXPANSION = 2**24, 100
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


def from_keras(source: Any) -> tuple[Layer, PyTree]:
    """Converts a Keras 3 layer, a model of layers in a row, or its file to `(model, params)`.

    Keras is batch-major, so give `apply` `time_major=False`. Where it has `return_sequences=False`,
    call `last_output`. What Keras does by itself gives a warning: give `apply` its `mask`, and the
    `state` of a stateful layer.

    Args:
        source: a built layer or model, or the path of a `.keras` file. Of a file, only the config
            and the arrays are read: that needs h5py, and does not run Keras. Keras 2, `.h5` and
            sharded files cannot be read.

    Returns:
        A model from `[B, T, I]`, or token ids `[B, T]`, to `[B, T, O]`, and its params in float32
            or wider. A Keras model becomes a `Stack` labelled with its layers' names.

    Raises:
        ValueError: for a damaged file, and for what cannot be reproduced exactly, such as a class
            of your own, a branch, or a layer that is used twice. It names the layer.

    Examples:
        >>> import keras
        >>> layer = keras.layers.GRU(8, recurrent_initializer="he_normal")
        >>> layer.build((None, None, 3))
        >>> model, params = rnn.interop.from_keras(layer)
        >>> params["w_x"].shape
        (3, 24)
    """
    with naming_file(source):
        config, weights = _read_file(source) if is_path(source) else _read_live(source)
        converter = Converter(weights)
        converted = converter.convert(config)
        converter.finish()
    return finished(converted)


def _read_live(layer: Any) -> tuple[dict[str, Any], Iterator[np.ndarray]]:
    keras = require("keras")
    if not isinstance(layer, keras.Layer):
        raise ValueError(f"source must be a Keras layer or a path, but is a {type(layer).__name__}")
    if not layer.built:
        raise ValueError(f"{layer.name!r} has no weights yet: build it, or call it once")
    _check_uses(layer, keras)
    try:
        return keras.saving.serialize_keras_object(layer), iter(layer.get_weights())
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"{layer.name!r} has a setting that Keras cannot describe: {error}"
        ) from error


def _check_uses(layer: Any, keras: Any) -> None:
    """A `Sequential` runs a layer as often as it was added, but lists it once, in a config too."""
    if isinstance(layer, keras.Sequential):
        for name, count in collections.Counter(inner.name for inner in layer._layers).items():
            if count > 1:
                raise ValueError(f"{layer.name!r} uses {name!r} {count} times: give each a layer")
    for inner in layer.layers if isinstance(layer, keras.Model) else ():
        _check_uses(inner, keras)


def _read_file(path: Any) -> tuple[dict[str, Any], Iterator[np.ndarray]]:
    h5py = require("h5py")
    if not zipfile.is_zipfile(path):
        raise ValueError(
            "it is not a whole .keras file, which is a zip. Keras can resave an .h5 file"
        )
    with zipfile.ZipFile(path) as archive:

        def read(member: str, expansion: int = 0) -> bytes:
            info = archive.getinfo(member)
            if info.file_size > max(_MAX_CONFIG_BYTES, expansion * info.compress_size):
                raise ValueError(f"its {member} would unpack to {info.file_size:,} bytes")
            return archive.read(info)

        version = json.loads(read("metadata.json"))["keras_version"]
        if not version.startswith("3."):  # Keras 2 has another hard_sigmoid, and other paths
            raise ValueError(f"Keras {version} saved it: load and save it again with Keras 3")
        config, content = json.loads(read("config.json")), read("model.weights.h5", _MAX_EXPANSION)
    return config, _weights(config, h5py.File(io.BytesIO(content), "r"), len(content))


def _weights(entry: dict[str, Any], group: Any, limit: int) -> Iterator[np.ndarray]:
    """In the order of `get_weights`. HDF5 lists names alphabetically, so the config must lead."""
    config, kind = entry["config"], entry["class_name"]
    if "vars" in group:
        own = _member(group, "vars")
        yield from (_array(_member(own, str(i)), limit) for i in range(len(own)))
    if kind == "Bidirectional":
        for key, name in ("layer", "forward_layer"), ("backward_layer", "backward_layer"):
            yield from _weights(config.get(key) or config["layer"], _member(group, name), limit)
    elif kind == "TimeDistributed":
        yield from _weights(config["layer"], _member(group, "layer"), limit)
    elif kind in ("RNN", "LSTM", "GRU", "SimpleRNN"):
        cell = config.get("cell", {"class_name": "", "config": {}})
        yield from _weights(cell, _member(group, "cell"), limit)
    for key in "layers", "cells":
        counts: collections.Counter[str] = collections.Counter()
        for inner in config.get(key, ()):
            name = _WORD_START.sub("_", inner["class_name"]).lower()
            numbered = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1
            if numbered in (members := _member(group, key)):
                yield from _weights(inner, _member(members, numbered), limit)


def _member(group: Any, name: str) -> Any:
    if not isinstance(group.get(name, getlink=True), require("h5py").HardLink):
        raise ValueError(f"its weights have no {group.name}/{name}, or only a link to elsewhere")
    return group[name]


def _array(dataset: Any, limit: int) -> np.ndarray:
    if dataset.external or dataset.is_virtual or dataset.nbytes > limit:
        raise ValueError(f"the weights {dataset.name} are not stored in the file itself")
    array = np.asarray(dataset)
    return array.view(jnp.bfloat16) if dataset.attrs.get("dtype") == "bfloat16" else array
