"""Turns the caller's metadata into JSON text, and refuses what would come back changed."""

import json
import math
import re
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn._core.checks import is_key, is_traced
from jaxrnn.storage._rebuild import MAX_NESTING

# JSON keeps a lone surrogate as an escape, but reads these two in a row as one character.
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
_TOO_LARGE = 10**sys.int_info.default_max_str_digits

Place = tuple[str | int, ...]


def encode(metadata: Any) -> bytes:
    text = json.dumps(_plain(metadata, ()), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def decode(content: bytes) -> Any:
    try:
        return json.loads(content.decode())
    except ValueError as error:
        raise ValueError(f"its metadata is not JSON: {error}") from None


def _plain(value: Any, place: Place) -> Any:
    if len(place) > MAX_NESTING:
        raise _refusal(place[:3], f"contains itself, or is nested more than {MAX_NESTING} deep")
    match value:
        case str() if _SURROGATE_PAIR.search(value):
            raise _refusal(place, "has a pair of surrogates, which JSON would join")
        case float() if not math.isfinite(value):
            raise _refusal(place, f"is {value}, which JSON lacks: use None, or put it in params")
        case int() if abs(value) >= _TOO_LARGE:
            raise _refusal(place, "has more digits than Python reads from JSON")
        case None | str() | int() | float():
            return value
        case list() | tuple():
            return [_plain(item, (*place, i)) for i, item in enumerate(value)]
        case Mapping():
            return {_key(key, place): _plain(item, (*place, key)) for key, item in value.items()}
        case _ if is_traced(value):
            raise _refusal(place, "is traced: call save outside jit")
        case np.ndarray() | np.generic() | jax.Array():
            # `tolist` turns some dates into bare integers, and leaves a long double as it is.
            if is_key(value) or value.dtype.kind in "mM" or value.dtype.char in "gG":
                raise _refusal(place, f"has the dtype {value.dtype}, which JSON lacks")
            return _plain(value.tolist(), place)
    raise _refusal(
        place,
        "must be None, a boolean, a real number, a string, or a list or dict of them, "
        f"but is a {type(value).__name__}",
    )


def _key(key: Any, place: Place) -> Any:
    if not isinstance(key, str):
        raise _refusal(
            place,
            f"has the key {reprlib.repr(key)}, but JSON's keys are strings: "
            "save a list of the values, or of the pairs",
        )
    return _plain(key, (*place, key))


def _refusal(place: Place, cause: str) -> ValueError:
    return ValueError(f"metadata{''.join(f'[{reprlib.repr(key)}]' for key in place)} {cause}")
