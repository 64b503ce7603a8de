"""Writes and reads model files, with their headers, size limits and checksum."""

import contextlib
import json
import os
import pathlib
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import as_arrays
from jaxrnn.storage._bundle import Models, check_bundle, check_models
from jaxrnn.storage._describe import DTYPES, Describer, name_of
from jaxrnn.storage._metadata import decode, encode
from jaxrnn.storage._rebuild import TOO_DEEP, Rebuilder, check_custom

FORMAT_VERSIONS = "1", "2"
MAX_HEADER_BYTES = 8 * 2**20
_PARTS = "model", "params"
# The caller's metadata is a tensor of bytes, since a large vocabulary would not fit in the header.
_METADATA = "metadata"


def save(
    path: str | os.PathLike[str], model: Models, params: PyTree, *, metadata: Any = None
) -> None:
    """Writes `model` and its `params` to one safetensors file, which `load` reads back exactly.

    Use it for a finished model. To resume training, with an optimizer's state, use orbax.

    Args:
        path: the file, in a folder that exists. It is written atomically, so a save that fails or
            is killed leaves an earlier file intact.
        model: any layer, or a dict of layers and of further such dicts, with strings for keys. For
            your own layers the file stores the class name and the settings, and for your own
            functions only the name. It never stores code.
        params: plain dicts, tuples and lists of arrays of any shape, not traced. For a dict of
            models, it has each model's params under the same key, and any other arrays under other
            keys. One model's params may have arrays beside a container's own entries, or dicts
            beside a plain layer's.
        metadata: anything that JSON holds, such as a vocabulary, for `load_metadata`. Tuples and
            arrays are stored as lists, and NumPy scalars as Python's.

    Raises:
        ValueError: for anything that `load` would reject, such as params whose shapes contradict a
            layer's settings, and for metadata that JSON lacks, such as NaN or an integer key.
        OSError: if the file cannot be written.

    Examples:
        >>> import tempfile
        >>> model = rnn.GRU(8)
        >>> params = rnn.init(model, jax.random.key(0), jnp.ones((5, 3)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rnn.save(f"{folder}/gru.safetensors", model, params)
        ...     rnn.load(f"{folder}/gru.safetensors")[0] == model
        True

        A model with a name, and an array beside it:

        >>> whole = {"network": params, "transitions": jnp.zeros((8, 8))}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rnn.save(f"{folder}/crf.safetensors", {"network": model}, whole)
        ...     models, loaded = rnn.load(f"{folder}/crf.safetensors")
        >>> list(models), list(loaded)
        (['network'], ['network', 'transitions'])
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"save takes (path, model, params), but path is a {type(path).__name__}")
    with _naming_file("save", path):
        check_models(model, "model")
        params, describer = as_arrays(params, "params"), Describer()
        is_bundle = check_bundle(model, params)
        descriptions = describer.setting(model), describer.params(params)
        texts = [json.dumps(description, separators=(",", ":")) for description in descriptions]
        try:
            _rebuild(texts, describer.tensors, describer.custom)
        except ValueError as error:
            raise ValueError(f"it would not load again, because {error}") from error
        # The lowest version that holds everything, so that earlier releases read what they can.
        version = "2" if is_bundle or metadata is not None else "1"
        header, tensors = {"format": "jaxrnn", "format_version": version}, describer.tensors
        header |= dict(zip(_PARTS, texts, strict=True))
        if any(describer.batch_first):
            header["batch_first"] = " ".join(map(str, np.flatnonzero(describer.batch_first)))
        if metadata is not None:
            tensors[_METADATA] = np.frombuffer(encode(metadata), np.uint8)
            header["metadata_crc32"] = _checksum([], {_METADATA: tensors[_METADATA]})
        header["crc32"] = _checksum(texts, tensors)
        content = safetensors.numpy.save(tensors, header)
        _check_header_size(content)
    _replace(pathlib.Path(path).resolve(), content)


def load(
    path: str | os.PathLike[str], *, custom: Mapping[str, Any] | Iterable[Any] = ()
) -> tuple[Any, PyTree]:
    """Reads the `(model, params)` that `save` wrote. It never runs or imports what a file names.

    Args:
        path: the file. For another library's weights, see `jaxrnn.interop`.
        custom: a list of your own layer classes and functions that the model uses. If one has been
            renamed or is a `lambda`, pass a dict keyed by the saved names instead. The error for a
            missing object lists those names.

    Returns:
        An equal model or dict of models, and the whole params, with the same tree, shapes, dtypes
            and bits. They are JAX arrays on the default device, except that 64-bit ones stay NumPy
            arrays outside JAX's 64-bit mode.

    Raises:
        ValueError: if the file is damaged, was not written by jaxrnn or has a newer format, or if
            it needs something that is not in `custom`.
        OSError: if the file cannot be read.

    Examples:
        >>> import tempfile
        >>> def double(x):
        ...     return 2 * x
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rnn.save(f"{folder}/f.safetensors", rnn.graph.Function(double), {})
        ...     rnn.load(f"{folder}/f.safetensors", custom=[double])[0].function(4)
        8
    """
    custom = _by_name(custom)
    with _naming_file("load", path):
        header, tensors = _read(path)
        texts = [header.get(part, "") for part in _PARTS]
        arrays = {name: _on_device(t) for name, t in tensors.items() if name != _METADATA}
        loaded = _rebuild(texts, arrays, custom, header.get("batch_first", ""))
        # Checked last, so that a more specific error takes precedence.
        _check_checksum(header.get("crc32"), texts, tensors)
    return loaded


def load_metadata(path: str | os.PathLike[str]) -> Any:
    """Reads the `metadata` that `save` was given, or None if the file has none.

    It reads neither the model nor the params, so it is quick and needs none of your own layers.

    Raises:
        ValueError: if the file is truncated, was not written by jaxrnn or has a newer format, or if
            its metadata is damaged.
        OSError: if the file cannot be read.

    Examples:
        >>> import tempfile
        >>> model = rnn.Embedding(2, 8)
        >>> params = rnn.init(model, jax.random.key(0), jnp.array([0, 1]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rnn.save(f"{folder}/e.safetensors", model, params, metadata={"words": ["a", "b"]})
        ...     rnn.load_metadata(f"{folder}/e.safetensors")
        {'words': ['a', 'b']}
    """
    with _naming_file("load", path):
        header, tensors = _read(path, only=_METADATA)
        _check_checksum(header.get("metadata_crc32"), [], tensors)
        return decode(tensors[_METADATA].tobytes()) if tensors else None


@contextlib.contextmanager
def _naming_file(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise ValueError(f"cannot {verb} {os.fspath(path)}: {cause}") from error


def _by_name(custom: Any) -> Mapping[str, Any]:
    if isinstance(custom, Mapping):
        return custom
    named: dict[str, Any] = {}
    for thing in custom if isinstance(custom, Iterable) and not callable(custom) else [custom]:
        if named.setdefault(name := name_of(thing), thing) is not thing:
            raise ValueError(
                f"custom has two objects named {name!r}: pass a dict keyed by the saved names"
            )
    return named


def _read(
    path: str | os.PathLike[str], only: str | None = None
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The entries of the header, and the tensors: all of them, or `only` one if it is there."""
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        raise ValueError("it is not a safetensors file" if start else "it is empty")
    _check_header_size(start)
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            header, stored = opened.metadata() or {}, opened.keys()
            _check_format(header)
            names = [name for name in stored if only in (None, name)]
            for name in names:
                if (dtype := opened.get_slice(name).get_dtype()) not in DTYPES:
                    raise ValueError(f"the tensor {name!r} has the unsupported dtype {dtype}")
            return header, {name: opened.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OverflowError) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from error


def _check_header_size(content: bytes) -> None:
    if (size := int.from_bytes(content[:8], "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"its description takes {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")


def _check_format(header: dict[str, str]) -> None:
    if header.get("format") != "jaxrnn":
        raise ValueError(
            "it is a safetensors file, but jaxrnn did not save it. "
            "For another framework's weights, see jaxrnn.interop."
        )
    if (version := header.get("format_version")) not in FORMAT_VERSIONS:
        raise ValueError(
            f"its format version is {version!r}, but this jaxrnn reads only versions up to "
            f"{FORMAT_VERSIONS[-1]}. A later version needs a later release."
        )


def _rebuild(
    texts: list[str], tensors: dict[str, Any], custom: Mapping[str, Any], batch_first: str = ""
) -> tuple[Models, PyTree]:
    descriptions = []
    for part, text in zip(_PARTS, texts, strict=True):
        try:
            descriptions.append(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"its description of the {part} is not JSON: {error}") from None
    check_custom(descriptions, custom)

    rebuilder = Rebuilder(tensors, custom, batch_first)
    model, params = rebuilder.setting(descriptions[0]), rebuilder.params(descriptions[1])
    check_models(model, "its model")
    if rebuilder.unused:
        raise ValueError(f"its params do not use the tensor {min(rebuilder.unused)!r}")
    check_bundle(model, params)
    return model, params


def _on_device(tensor: np.ndarray) -> Any:
    keeps_bits = jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype
    return jnp.asarray(tensor) if keeps_bits else tensor


def _checksum(texts: list[str], tensors: dict[str, np.ndarray]) -> str:
    total = zlib.crc32("".join(texts).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.tobytes(), total)
    return f"{total:08x}"


def _check_checksum(stored: str | None, texts: list[str], tensors: dict[str, np.ndarray]) -> None:
    if stored is not None and stored != _checksum(texts, tensors):
        raise ValueError("its checksum is wrong: it was damaged or edited after it was saved")


def _replace(path: pathlib.Path, content: bytes) -> None:
    partial = path.with_name(f".jaxrnn-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the content
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
