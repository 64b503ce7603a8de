"""Imports an optional package when it is first needed."""

import importlib
from typing import Any

_EXTRAS = {"h5py": "keras", "llvmlite": "kernel", "matplotlib": "plot"}


def require(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = _EXTRAS.get(package, package)
        raise ImportError(
            f"this needs {package}, which failed to import ({error}). "
            f'In a clone of jaxrnn, run: pip install ".[{extra}]"'
        ) from error
