"""The names by which users point at inputs, layers and results."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jaxrnn._core.arrays import PyTree


def named_inputs(xs: PyTree) -> dict[str, PyTree]:
    """A dict of inputs as it is, and anything else as the one input "input"."""
    return dict(xs) if isinstance(xs, Mapping) else {"input": xs}


def find_label(label: str | tuple[str, ...], entries: Sequence[Any]) -> Any:
    """The entry with that `path`, or with the `label` that joins its parts with slashes."""
    found = [entry for entry in entries if label in (entry.path, entry.label)]
    if len(found) != 1:
        raise KeyError(f"{label!r} must name one of the paths {[entry.path for entry in entries]}")
    return found[0]


def numbered(name: str, taken: Container[str]) -> str:
    """`name`, or the first of "name 2", "name 3", ... that is free."""
    others = (f"{name} {number}" for number in itertools.count(2))
    return next(other for other in itertools.chain([name], others) if other not in taken)
