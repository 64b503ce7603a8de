"""Serializes a model and its params to JSON values, and collects the arrays that they refer to."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jaxrnn._core.checks import describe
from jaxrnn._core.labels import numbered
from jaxrnn._model.protocol import is_from_batch_first
from jaxrnn._model.snapshots import contents
from jaxrnn.storage._names import FROM_JAX, LAYERS

# Maps safetensors' dtype names to NumPy's.
DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64"},
}


class Describer:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.custom: dict[str, Any] = {}  # the objects that `load` will need in its `custom`
        self.batch_first: list[bool] = []  # for each built-in layer, after its inner ones
        self._names: dict[int, str] = {}  # the saved name of each of those objects, by `id`

    def setting(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return {"class": self._name(type(value)), "member": value.name}
        if value is None or isinstance(value, bool | np.bool_):
            return None if value is None else bool(value)
        if type(value) in (str, int) or isinstance(value, np.str_ | np.integer):
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float | np.floating):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        if type(value) is tuple:
            return [self.setting(item) for item in value]
        if isinstance(value, Mapping):
            return {"dict": [[self.setting(k), self.setting(v)] for k, v in value.items()]}
        if (known := next((k for k, v in FROM_JAX.items() if v is value), None)) is not None:
            return {"jax": known}
        is_ours = LAYERS.get(type(value).__name__) is type(value)
        fields = _fields(value)
        if fields is None or not (is_ours or _is_rebuilt_from(fields, value)):
            return {"object" if hasattr(value, "__name__") else "instance": self._name(value)}
        kind = {"layer": type(value).__name__} if is_ours else {"class": self._name(type(value))}
        settings = {name: self.setting(v) for name, v in fields.items()}
        self.batch_first += [is_from_batch_first(value)] * is_ours
        return kind | {"settings": settings}

    def params(self, value: Any, name: str = "params") -> Any:
        def inner(key: Any, item: Any) -> Any:
            part = (
                quote(key, safe="", errors="surrogatepass") if isinstance(key, str) else f"#{key}"
            )
            return self.params(item, f"{name}/{part}")

        if value is None:
            return None
        if isinstance(value, jax.Array | np.ndarray):
            self.tensors[name] = _storable(value, name)
            return {"tensor": name}
        if type(value) is dict and all(isinstance(key, str | numbers.Integral) for key in value):
            return {"dict": [[self.setting(k), inner(k, v)] for k, v in value.items()]}
        if type(value) in (tuple, list):
            items = [inner(i, item) for i, item in enumerate(value)]
            return {"list": items} if type(value) is list else items
        if isinstance(value, tuple) and (fields := _fields(value)) is not None:
            settings = {key: inner(key, item) for key, item in fields.items()}
            return {"class": self._name(type(value)), "settings": settings}
        raise ValueError(
            f"{name} must be an array, or a plain dict, tuple or list of them with strings for "
            f"keys, but is a {type(value).__name__}"
        )

    def _name(self, thing: Any) -> str:
        """The object's name, with a number added if the name is taken, as with two lambdas."""
        if id(thing) not in self._names:
            name = self._names[id(thing)] = numbered(name_of(thing), self.custom)
            self.custom[name] = thing
        return self._names[id(thing)]


def name_of(thing: Any) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _fields(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A later setting is left out while it is unset, so that earlier releases can load the file.
        return {
            f.name: getattr(value, f.name)
            for f in dataclasses.fields(value)
            if f.init and not (f.metadata.get("saved_if_set") and getattr(value, f.name) is None)
        }
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _is_rebuilt_from(fields: dict[str, Any], value: Any) -> bool:
    try:
        rebuilt = type(value)(**fields)
        # A dataclass's `==` ignores the attributes that a plain subclass adds.
        others = getattr(value, "__dict__", {}).items()
        return bool(rebuilt == value) and all(
            callable(own) or contents(getattr(rebuilt, name, None)) == contents(own)
            for name, own in others
            if name not in fields
        )
    except (TypeError, ValueError):
        return False


def _storable(array: Any, name: str) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise ValueError(f"{name} is traced: call save outside jit")
    if array.dtype.name not in DTYPES.values():
        raise ValueError(f"{name} is {describe(array)}, but a file holds {list(DTYPES.values())}")
    # safetensors copies the raw buffer and ignores strides, so the array must be contiguous.
    return np.asarray(array, array.dtype.name, order="C")
