"""Imports the recurrent network of an ONNX model."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn._model import Layer
from jaxrnn.interop import _assemble
from jaxrnn.interop._sources import accepting, differs, is_path, naming_file
from jaxrnn.interop.onnx._interpreter import Interpreter
from jaxrnn.interop.onnx._networks import Network, find_networks, misfit, nodes_of, output_forms
from jaxrnn.interop.onnx._nodes import Recurrent
from jaxrnn.interop.onnx._values import Origin, are_in_order
from jaxrnn.stack import Reverse


def from_onnx(
    source: Any, *, name: str | None = None, accept: str | Iterable[str] = ()
) -> tuple[Layer, PyTree]:
    """Converts the LSTM, GRU or RNN nodes of an ONNX model to `(model, params)`.

    Recurrent nodes count as one network if the only operators between them change the layout,
    reverse time or merge two directions. A graph with any other operator is refused, unless `name`
    asks for the network alone. Pass the graph's initial states and `sequence_lens` to `apply` as
    `state` and `lengths`. If the graph is batch-first, `apply` asks for `time_major`. As in
    onnxruntime, `clip` bounds the gates' pre-activations, not the cell state.

    Args:
        source: a `ModelProto` or a path. A model with external data needs the path, and that data
            is read only from the model's folder.
        name: the name of a network's first node, to convert that network without the rest of the
            graph. The error lists the names.
        accept: the differences from the graph that you will make up for yourself:
            `"initial_state"` if it computes the first state, `"sequence_lens"` if it fixes or
            computes the lengths, and `"reversed_outputs"` if it returns the steps in reverse order.

    Returns:
        A model from `[T, B, I]` to `[T, B, D * H]` for D directions, and its params in float32 or
            wider. Several layers become a `Stack` labelled `"0"`, `"1"`, ...

    Raises:
        ValueError: for a damaged file; if the graph is not exactly one network and there is no
            `name`; for a difference that `accept` does not name; and for anything that cannot be
            reproduced, such as quantized weights or a constant, nonzero initial state.

    Examples:
        >>> model = rnn.Bidirectional(rnn.LSTM(8, peepholes=True))
        >>> params = rnn.init(model, jax.random.key(0), jnp.ones((5, 3)))
        >>> rnn.interop.from_onnx(rnn.interop.to_onnx(model, params))[0] == model
        True
    """
    onnx = require("onnx")
    known = "initial_state", "reversed_outputs", "sequence_lens"
    with naming_file(source), accepting(accept, known):
        proto, folder = source, None
        if is_path(source):
            proto = onnx.load(source, format="protobuf", load_external_data=False)
            folder = os.path.dirname(os.path.abspath(source))
        if not isinstance(proto, onnx.ModelProto):
            raise ValueError(
                f"source must be a ModelProto or a path, but is a {type(proto).__name__}"
            )
        graph = Interpreter(proto, folder, joins_copies=name is None)
        if not (networks := find_networks(graph.nodes, graph.exits)):
            raise ValueError(
                "there is no recurrent network in it: it has no LSTM, GRU or RNN node. Some "
                "exporters write cells as elementary operators"
            )
        if name is not None and name not in networks:
            raise ValueError(f"name must be one of {list(networks)}, but is {name!r}")
        network = _whole(graph, networks) if name is None else networks[name]
        forms = output_forms(network, graph.outputs if name is None else graph.exits)
        if len({(form.ways, form.merge) for form in forms}) > 1:
            raise ValueError(f"the graph merges the directions of {name!r} in several ways")
        last = network[-1]._replace(is_reversed=network[-1].is_reversed and name is not None)
        last = max(forms, key=lambda form: form.is_reversed, default=last)
        return _assemble.on_device(_converted([*network[:-1], last]))


def _whole(graph: Interpreter, networks: dict[str, Network]) -> Network:
    """The only network. Raises if the graph computes anything else."""
    for node in graph.nodes:  # no name would help if the nodes themselves cannot be converted
        if len(networks) == 1 or not node.is_standard:
            node.cells()
    sources = {source for value in graph.outputs for source in value.sources}
    unknown = sorted({source.operator for source in sources if isinstance(source, Origin)} - {""})
    around = f"the operators {unknown} cannot be converted" if unknown else ""
    (name, network), *others = networks.items()
    if others:
        raise ValueError(
            f"there are {len(networks)} recurrent networks in it{around and ', and '}{around}: "
            f"pick one of {list(networks)} with name=..."
        )
    if cause := misfit(network, graph.outputs):
        raise ValueError(
            f"the graph is more than its recurrent network: {around or cause}. To convert the "
            f"network alone, pass name={name!r}"
        )
    return network


def _converted(network: Network) -> _assemble.Converted:
    first, last = network[0].ways[0].node, network[-1].ways[0].node
    cells = {node: node.cells() for node in nodes_of(network)}
    for node in cells:
        _check_arguments(node, first)
    for role in "initial_h", "initial_c":
        if not are_in_order([node.inputs[role] for node in cells if role in node.inputs]):
            differs("initial_state", f"the graph reorders the layers of {role}: pass it as state")
    if network[-1].is_reversed:
        message = f"the graph returns the outputs of {last} in reverse order, and jaxrnn does not"
        differs("reversed_outputs", f"{message}: reverse each row's real steps")
    layers, order = [], tuple[int, ...]()
    for form in network:
        directions = [cells[way.node][way.number] for way in form.ways]
        for _, params in directions if order else ():
            if len(params["w_x"]) != len(order):
                raise ValueError(f"W of {form.ways[0].node} does not fit {len(order)} features")
            params["w_x"] = params["w_x"][np.argsort(order)]
        (model, params), order = _assemble.combine_directions(directions, form.merge), form.order
        layers.append(
            _assemble.Converted(Reverse(model) if form.ways[0].goes_back else model, params)
        )
    converted = _assemble.stack_layers(layers)
    return _assemble.batch_first(converted) if first.is_batch_first else converted


def _check_arguments(node: Recurrent, first: Recurrent) -> None:
    """Checks that `lengths` and `state` in `apply` can stand for the node's other inputs."""
    if node.lengths != first.lengths:
        raise ValueError(
            f"{first} and {node} have different sequence_lens, but apply uses the same lengths for "
            "every layer"
        )
    if node is first and node.lengths and getattr(node.lengths, "operator", True):
        how = (
            f"fixed sequence_lens {list(node.lengths)}"
            if isinstance(node.lengths, tuple)
            else "computed sequence_lens"
        )
        differs("sequence_lens", f"{node} has {how}: pass them to apply as lengths")
    for role in sorted(node.inputs.keys() & {"initial_h", "initial_c"}):
        parts = node.inputs[role].copies - {0}
        is_given = node.inputs[role].sources and all(
            isinstance(p, Origin | Recurrent) for p in parts
        )
        if parts and not is_given:
            raise ValueError(
                f"{node} has a fixed {role} that is not zero, which params cannot store. Make it "
                "an input of the graph, and pass it to apply as state"
            )
        if any(getattr(part, "operator", True) or part is first.x.origin for part in parts):
            differs("initial_state", f"the graph computes the {role} of {node}: pass it as state")
