"""Reads a graph's entries: who reads whom, and in which order they can run."""

import graphlib
import heapq
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeAlias

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn.layers._wiring import Node, Source, Wiring
from jaxrnn.layers.base import check_is_layer

# A source, or a tuple or dict of them.
Sources: TypeAlias = str | tuple[Any, ...] | Mapping[str, Any]

_MAX_INDICES = 8  # so that a name full of brackets, in a damaged file, takes no quadratic time


class FrozenDict(Mapping[str, Any]):
    """A dict that a layer can hold, since it hashes and cannot change."""

    def __init__(self, entries: Mapping[str, Any]):
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def checked_sources(sources: Any, name: str) -> Sources:
    if isinstance(sources, str):
        return sources
    if isinstance(sources, tuple | list) and sources:
        return tuple(checked_sources(source, name) for source in sources)
    if isinstance(sources, Mapping) and sources and all(isinstance(key, str) for key in sources):
        return FrozenDict({key: checked_sources(source, name) for key, source in sources.items()})
    raise ValueError(f"{name} must be a label, or a tuple or dict of labels, but is {sources!r}")


def checked_entries(nodes: Any) -> FrozenDict:
    if not isinstance(nodes, Mapping) or not nodes:
        raise ValueError(
            f"nodes must be a dict from labels to (layer, *sources), but is {describe(nodes)}"
        )
    for label, entry in nodes.items():
        if not isinstance(label, str):
            raise ValueError(f"the labels of nodes must be strings, but one is {label!r}")
        if not isinstance(entry, tuple | list) or len(entry) < 2:
            raise ValueError(
                f"nodes[{label!r}] must be (layer, *sources), such as (LSTM(8), 'input'), "
                f"but is {entry!r}"
            )
    for label, (layer, *_) in nodes.items():
        if not isinstance(layer, str):
            check_is_layer(layer, f"nodes[{label!r}][0]")
        elif layer not in nodes or isinstance(nodes[layer][0], str):
            raise ValueError(
                f"node {label!r} shares the weights of {layer!r}, "
                "which must be the label of a node with a layer of its own"
            )
    return FrozenDict(
        {
            label: (layer, *(checked_sources(s, f"a source of {label!r}") for s in sources))
            for label, (layer, *sources) in nodes.items()
        }
    )


def sources_of(entry: tuple[Any, ...]) -> Sources:
    """What a node's layer is given: a lone source as it is, and several as a tuple."""
    return entry[1] if len(entry) == 2 else entry[1:]


def map_sources(function: Callable[[str], Any], sources: Sources) -> PyTree:
    if isinstance(sources, str):
        return function(sources)
    if isinstance(sources, tuple):
        return tuple(map_sources(function, source) for source in sources)
    return {key: map_sources(function, source) for key, source in sources.items()}


def split_source(text: str, names: Container[str]) -> tuple[str | None, list[str]]:
    """Splits `parts[0]` into a name and its indices. A name that itself has brackets wins."""
    indices: list[str] = []
    while text not in names:
        if not (text.endswith("]") and "[" in text) or len(indices) == _MAX_INDICES:
            return None, []
        text, _, index = text[:-1].rpartition("[")
        indices.insert(0, index)
    return text, indices


def look_up(text: str, values: Mapping[str, PyTree]) -> PyTree:
    name, indices = split_source(text, values)
    assert name is not None
    value = values[name]
    for index in indices:
        results = value if isinstance(value, Mapping) else {}
        if isinstance(value, tuple | list):
            results = {str(i): result for i, result in enumerate(value)}
        if index not in results:
            raise ValueError(f"there is no source {text!r}, since {name!r} gives {describe(value)}")
        value = results[index]
    return value


def wire(entries: FrozenDict, output: Sources) -> Wiring:
    def resolved(sources: Sources) -> tuple[Source, ...]:
        found: list[Source] = []
        map_sources(
            lambda text: found.append(Source(text, split_source(text, entries)[0])), sources
        )
        return tuple(found)

    nodes = {}
    for label, entry in entries.items():
        owner = entry[0] if isinstance(entry[0], str) else None
        layer = entry[0] if owner is None else entries[owner][0]
        nodes[label] = Node(layer, resolved(sources_of(entry)), owner)
    wiring = Wiring({label: nodes[label] for label in _in_order(nodes)}, resolved(output))

    sources = [*(source for node in nodes.values() for source in node.sources), *wiring.outputs]
    used = {source.label for source in sources}
    if unused := [label for label in nodes if label not in used]:
        inputs = sorted({source.text for source in sources if source.label is None})
        raise ValueError(
            f"nothing uses the nodes {unused}: make each a source or an output. "
            f"The sources {inputs} name no node, and are taken for inputs."
        )
    return wiring


def _in_order(nodes: dict[str, Node]) -> list[str]:
    """Each label after those that it reads, and otherwise as written."""
    labels = list(nodes)
    places = {label: place for place, label in enumerate(labels)}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for label, node in nodes.items():
        sorter.add(places[label], *(places[s.label] for s in node.sources if s.label is not None))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(labels[place]) for place in error.args[1])
        raise ValueError(f"the nodes form a cycle: {cycle}") from None
    order: list[str] = []
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        order.append(labels[place])
    return order
