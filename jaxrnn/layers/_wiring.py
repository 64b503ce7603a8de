"""What each layer of a `Graph` reads. A pickled graph names these classes."""

from typing import Any, NamedTuple


class Source(NamedTuple):
    """The output of another layer, or the container's input."""

    text: str  # as a user writes it
    label: str | None  # None for the input


class Node(NamedTuple):
    """A layer inside another."""

    layer: Any
    sources: tuple[Source, ...] = (Source("input", None),)
    owner: str | None = None  # the label of the layer whose params it shares


class Wiring(NamedTuple):
    """The inside of a container, in an order in which it can run."""

    nodes: dict[str, Node]
    outputs: tuple[Source, ...]
