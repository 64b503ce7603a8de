"""Groups recurrent nodes into networks, and finds how a graph returns a network's output."""

from typing import NamedTuple

from jaxrnn._core.labels import numbered
from jaxrnn.interop.onnx._nodes import Recurrent, Way
from jaxrnn.interop.onnx._values import Feature, Value


class Form(NamedTuple):
    """How a value holds the whole output of a layer, which has one direction or two."""

    ways: tuple[Way, ...]
    merge: str = "concat"
    is_reversed: bool = False
    order: tuple[int, ...] = ()  # the permutation of the features, if there is one


Network = list[Form]  # a chain of layers, each in the form in which the next one reads it


def nodes_of(network: Network) -> list[Recurrent]:
    return list(dict.fromkeys(way.node for form in network for way in form.ways))


def find_networks(nodes: list[Recurrent], exits: list[Value]) -> dict[str, Network]:
    pairs: dict[Recurrent, tuple[Way, ...]] = {}
    for form in filter(None, map(_form, exits)):  # two nodes are one layer if a value joins them
        if len(form.ways) == 2 and not any(way.node in pairs for way in form.ways):
            pairs |= {way.node: form.ways for way in form.ways}
    inputs = {pairs.get(node, node.ways): _form(node.x) for node in nodes}
    networks: dict[str, Network] = {}
    ends: dict[tuple[Way, ...], Network] = {}
    for ways, below in inputs.items():  # a graph lists each node after those that it reads
        network = ends.get(below.ways, []) if below else []
        readers = [form for form in inputs.values() if form and below and form.ways == below.ways]
        states = [way.node.inputs.get(f"initial_{kind}") for way in ways for kind in "hc"]
        is_decoder = any(s and s.sources.intersection(nodes_of(network)) for s in states)
        if network and len(readers) == 1 and not is_decoder:
            network[-1] = readers[0]
        else:
            networks[numbered(ways[0].node.name, networks)] = network = []
        network.append(Form(ways, is_reversed=all(way.node.x.reversal for way in ways)))
        ends[ways] = network
    return networks


def _form(value: Value) -> Form | None:
    found = {way for feature in value.features for way in feature.ways}
    nodes = {way.node for way in found}
    ways = tuple(sorted(found, key=lambda way: way.goes_back if len(nodes) > 1 else way.number))
    if (
        len(ways) != sum(len(node.ways) for node in nodes)
        or len(ways) != len({way.goes_back for way in ways})
        or len({(node.time, node.rows, *node.x.items.flat) for node in nodes}) != 1
        or value.reversal not in ((), ways[0].node.reversal)
        or (kind := value.features[0].kind) in ("c", "half")
    ):
        return None
    parts = [(frozenset([way]), kind) for way in ways] if kind == "h" else [(frozenset(ways), kind)]
    places = {feature: place for place, feature in enumerate(_in_order(parts))}
    order, plain = [places.get(feature, -1) for feature in value.features], [*places.values()]
    merge, shuffle = "concat" if kind == "h" else kind, () if order == plain else tuple(order)
    return Form(ways, merge, bool(value.reversal), shuffle) if sorted(order) == plain else None


def _in_order(parts: list[tuple[frozenset[Way], str]]) -> list[Feature]:
    """All the features of each part."""
    sizes = {ways: max(way.node.size for way in ways) for ways, _ in parts}
    return [Feature(ways, i, kind) for ways, kind in parts for i in range(sizes[ways])]


def output_forms(network: Network, values: list[Value]) -> set[Form]:
    """The forms of the last layer's outputs among the values, or else those of its final h."""
    forms: dict[bool, set[Form]] = {False: set(), True: set()}
    for value in values:
        if (form := _form(value)) and form.ways == network[-1].ways:
            count, size = len(form.order), form.ways[0].node.size
            if form.merge == "concat" and form.order == (*range(size, count), *range(size)):
                form = form._replace(ways=form.ways[::-1], order=())
            forms[value.is_final] |= set() if form.order else {form}
    return forms[False] or forms[True]


def misfit(network: Network, outputs: list[Value]) -> str:
    """Says how the graph differs from `apply` on the network, if it does."""
    first, forms = network[0].ways[0].node, output_forms(network, outputs)
    origin, features = first.x.origin, first.x.axes[2]
    if not origin or origin.operator or not all(value.features for value in outputs):
        return "its input or an output is not the network's"
    rank, time = origin.rank or 3, first.x.axes[first.is_batch_major]
    if rank > 3 or not time or (features and features.index != rank - 1):
        return "its input is not [T, B, I], [B, T, I] or [T, I]"
    if len(forms) > 1:
        return "it returns the output in several forms"
    merged = [(frozenset(form.ways), form.merge) for form in forms]
    axes = [first.rows, first.time] if first.is_batch_first else [first.time, first.rows]
    for value in outputs:
        parts = list(dict.fromkeys((feature.ways, feature.kind) for feature in value.features))
        is_state = value.is_final and all(p[1] in ("h", "c") or p in merged for p in parts)
        is_state &= not value.reversal
        if value.features != _in_order(parts) or not (is_state or output_forms(network, [value])):
            return "an output scales, mixes, selects or reorders features, or is an inner layer's"
        size = min(way.node.size for ways, _ in parts for way in ways)
        ends_with_features = not any(value.axes[-1:]) and [1, *value.shape][-1] % size == 0
        is_in_order = is_state or [*filter(None, value.axes)] == [*filter(None, axes)]
        if not (ends_with_features and is_in_order):
            return "an output has its axes in another order than the input"
    returned = {way for v in outputs for f in v.features if f.kind != "c" for way in f.ways}
    return "" if returned >= {*network[-1].ways} else "it returns only a part of the final state"
