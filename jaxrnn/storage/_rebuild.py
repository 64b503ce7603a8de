"""Deserializes JSON values into a model and its params. The JSON is treated as untrusted."""

import dataclasses
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrnn._model.protocol import from_batch_first
from jaxrnn.storage._migration import migrated
from jaxrnn.storage._names import FROM_JAX, LAYERS

MAX_NESTING = 200
TOO_DEEP = f"its description is nested more than {MAX_NESTING} deep, which is the limit"


def _parts(descriptions: list[Any]) -> Iterator[dict[str, Any]]:
    """Every JSON object in the descriptions. It rejects deep nesting, so later code can recurse."""
    level = descriptions
    for _ in range(MAX_NESTING + 1):
        objects = [value for value in level if isinstance(value, dict)]
        yield from objects
        containers = [*(o.values() for o in objects), *(v for v in level if isinstance(v, list))]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise ValueError(TOO_DEEP)


def check_custom(descriptions: list[Any], custom: Mapping[str, Any]) -> None:
    missing = {}
    for part in _parts(descriptions):
        for kind in "class", "object", "instance":
            if isinstance(name := part.get(kind), str) and name not in custom:
                is_plain = kind != "instance" and name.isidentifier()
                missing[name] = name if is_plain else f"<the {kind} that was saved>"
    if missing:
        entries = ", ".join(f"{name!r}: {what}" for name, what in list(missing.items())[:20])
        raise ValueError(
            "its model uses your own layers or functions, and loading imports nothing. "
            f"Pass them: load(path, custom={{{entries}}})"
        )


class Rebuilder:
    def __init__(self, tensors: dict[str, Any], custom: Mapping[str, Any], batch_first: str):
        self.unused, self._custom = dict(tensors), custom
        self._batch_first, self._numbers = set(batch_first.split()), itertools.count()

    def setting(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"jax": str(name)} if name in FROM_JAX:
                return FROM_JAX[name]
            case {"object": str(name)}:
                return self._custom[name]
            case {"instance": str(name)}:
                if isinstance(given := self._custom[name], type):
                    raise ValueError(
                        f"custom[{name!r}] must be the instance that was saved, and not its class: "
                        "a file can store settings only for a plain dataclass"
                    )
                return given
            case {"class": str(name), "member": str(member)}:
                if member not in (members := getattr(self._custom[name], "__members__", {})):
                    raise ValueError(f"custom[{name!r}] must be an enum with the member {member!r}")
                return members[member]
            case {"layer": str(name), "settings": dict(settings)}:
                if name not in LAYERS:
                    raise ValueError(
                        f"it has a layer {reprlib.repr(name)}, which this jaxrnn does not know. "
                        "It may need a later release."
                    )
                own = {k: self.setting(v) for k, v in settings.items()}
                layer = _build(LAYERS[name], migrated(own))
                is_marked = str(next(self._numbers)) in self._batch_first
                return from_batch_first(layer) if is_marked else layer
        return self._container(value, self.setting)

    def params(self, value: Any) -> Any:
        match value:
            case None:
                return None
            case {"tensor": str(name)}:
                if name not in self.unused:
                    raise ValueError(f"the tensor {reprlib.repr(name)} is missing, or used twice")
                return self.unused.pop(name)
            case {"list": list(items)}:
                return [self.params(item) for item in items]
        return self._container(value, self.params)

    def _container(self, value: Any, inner: Any) -> Any:
        match value:
            case list(items):
                return tuple(map(inner, items))
            case {"dict": list(pairs)} if all(map(_is_entry, pairs)):
                entries = {key: inner(item) for key, item in pairs}
                if len(entries) == len(pairs) and len(set(map(type, entries))) <= 1:
                    return entries
            case {"class": str(name), "settings": dict(settings)}:
                return _build(self._class(name), {k: inner(v) for k, v in settings.items()})
        raise ValueError(f"its description holds {reprlib.repr(value)}, which is not valid there")

    def _class(self, name: str) -> type:
        given = self._custom[name]
        kind = given if isinstance(given, type) else type(given)
        if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
            raise ValueError(f"custom[{name!r}] must be a dataclass, but is {given!r}")
        return kind


def _is_entry(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


def _build(kind: type, settings: dict[str, Any]) -> Any:
    try:
        return kind(**settings)
    except Exception as error:  # a user's class may refuse a wrong setting in any way
        raise ValueError(f"it has a {kind.__name__} with wrong settings: {error}") from error
