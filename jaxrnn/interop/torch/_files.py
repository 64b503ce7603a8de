"""Reads a checkpoint or a safetensors file without running any code from it."""

import argparse
import io
import pickle
import pickletools
import re
import zipfile
from typing import Any

import numpy as np
import safetensors

from jaxrnn._core.extras import require
from jaxrnn.interop.torch._cells import KEY

_OLDEST_TORCH = 2, 13  # as in the package's requirements
_ONLY_WEIGHTS = "Only tensors and plain values can be read: save just the state_dict()"


def read_file(path: Any) -> Any:
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        with safetensors.safe_open(path, "numpy") as opened:
            names = opened.keys()  # the rest of a large model need not be read
            dtypes = {opened.get_slice(n).get_dtype() for n in names if KEY.fullmatch(n)}
            if narrow := sorted(dtypes - {"F64", "F32", "F16", "BF16"}):
                raise ValueError(
                    f"its weights are quantized to {narrow[0]}, and cannot be converted"
                )
            return {n: opened.get_tensor(n) if KEY.fullmatch(n) else np.empty(0) for n in names}
    pickled = _pickle_in_archive(path) if start.startswith(b"PK") else start
    if pickled[:2] in (b"\x80\x04", b"\x80\x05"):
        raise ValueError(
            f"it is a pickle of protocol {pickled[1]}, which PyTorch cannot read without running "
            "its code. If you trust it, load it yourself and pass the result"
        )
    torch = require("torch")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        raise ValueError(
            f"torch {torch.__version__} is too old to read it safely: a file can get around "
            "weights_only there, and run code. Install torch {}.{} or later, or use a safetensors "
            "file".format(*_OLDEST_TORCH)
        )
    # On exit, PyTorch removes all that it was given, even what the user had registered before.
    registered = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([x for x in _plain_values() if x not in registered]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            entry = _entry_that_needs(found[1], pickled)
            raise ValueError(f"it would run {found[1]}{entry}. {_ONLY_WEIGHTS}") from error
        if found := re.search(r"numpy\.dtypes\.(\w+)DType", str(error)):
            entry = _entry_that_needs({"Object": "O8"}.get(found[1], "numpy.dtype"), pickled)
            raise ValueError(
                f"it holds a NumPy {found[1]} array{entry}. {_ONLY_WEIGHTS}"
            ) from error
        raise ValueError(
            f"it is damaged, or torch.save did not write it. {_ONLY_WEIGHTS}"
        ) from error


def _pickle_in_archive(path: Any) -> bytes:
    with zipfile.ZipFile(path) as archive:
        members = {name.rpartition("/")[2]: name for name in archive.namelist()}
        if members.keys() & {"archive_format", "serialized_exported_program.json"}:
            raise ValueError(
                "it is a .pt2 program from torch.export. If you trust it, pass "
                "torch.export.load(path).state_dict"
            )
        if "constants.pkl" in members:
            raise ValueError(f"it is TorchScript, which holds code. {_ONLY_WEIGHTS}")
        # PyTorch writes checksums unless it is told not to, but never checks them.
        if not all(info.CRC or not info.file_size for info in archive.infolist()):
            return b""
        if bad := archive.testzip():
            raise ValueError(f"it is damaged: the checksum of {bad!r} is wrong")
        return archive.read(members["data.pkl"]) if "data.pkl" in members else b""


def _plain_values() -> list[Any]:
    """The types that checkpoints commonly hold besides tensors. None of them can run code."""
    codes = np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?US"
    makers: list[Any] = [value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))]
    # NumPy 1 and 2 keep those two in modules of different names.
    named = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in makers for core in ("core", "_core")
    ]
    version = require("torch.torch_version").TorchVersion
    return [
        argparse.Namespace,
        version,
        np.ndarray,
        np.dtype,
        *named,
        *{type(np.dtype(c)) for c in codes},
    ]


def _entry_that_needs(name: str, pickled: bytes) -> str:
    """Names the last dict key before `name` in the pickle, which is parsed but not executed."""
    key, follows_dtype = None, False
    try:
        for operation, argument, _ in pickletools.genops(io.BytesIO(pickled)):
            text = str(argument).replace(" ", ".").replace("__builtin__", "builtins")
            if text == name or (
                operation.name == "GLOBAL" and text.rpartition(".")[2] == name.rpartition(".")[2]
            ):
                return f", for the entry {key!r}" if key else ""
            if (
                operation.name == "BINUNICODE"
                and not follows_dtype
                and argument not in ("b", "latin1")
            ):
                key = argument
            follows_dtype = text == "numpy.dtype" or (follows_dtype and "PUT" in operation.name)
    except ValueError:
        pass
    return ""
