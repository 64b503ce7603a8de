"""From an ONNX model."""

import functools
import os
from typing import Any

import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn._core.labels import numbered
from jaxrnn.interop._assemble import Converted, both_ways, finished, in_a_row
from jaxrnn.interop._sources import is_path, naming_file, pick, remind
from jaxrnn.interop.onnx._networks import Stage, find_networks
from jaxrnn.interop.onnx._nodes import Recurrent
from jaxrnn.interop.onnx._values import NotConstant, Scope
from jaxrnn.layers.base import Layer
from jaxrnn.stack import Reverse


def from_onnx(source: Any, *, name: str | None = None) -> tuple[Layer, PyTree]:
    """Converts the LSTM, GRU or RNN nodes of an ONNX model to `(model, params)`.

    Nodes that feed one another through nothing but changes of layout are one network. The rest of
    the graph is left out. A node's initial states and `sequence_lens` are `apply`'s `state` and
    `lengths`, and `layout=1` is its `time_major=False`. As in onnxruntime, `clip` bounds what
    enters the gates, and not the cell state.

    Args:
        source: a `ModelProto` or a path. A model with external data needs the path, and that data
            is read only from the model's folder.
        name: which network, by its first node, if there are several. The error lists them.

    Returns:
        A model from `[T, B, I]` to `[T, B, D * H]` for D directions, and its params in float32 or
            wider. Several layers become a `Stack` labelled `"0"`, `"1"`, ...

    Raises:
        ValueError: for a damaged file; if there is no network, or several and no `name`; and for
            what cannot be reproduced exactly, such as quantised weights or a fixed initial state.

    Examples:
        >>> model = rnn.Bidirectional(rnn.LSTM(8, peepholes=True))
        >>> params = rnn.init(model, jax.random.key(0), jnp.ones((5, 3)))
        >>> rnn.interop.from_onnx(rnn.interop.to_onnx(model, params))[0] == model
        True
    """
    onnx = require("onnx")
    with naming_file(source):
        proto, folder = source, None
        if is_path(source):
            proto = onnx.load(source, format="protobuf", load_external_data=False)
            folder = os.path.dirname(os.path.abspath(source))
        if not isinstance(proto, onnx.ModelProto):
            raise ValueError(
                f"source must be a ModelProto or a path, but is a {type(proto).__name__}"
            )
        opsets = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
        if not opsets:
            raise ValueError("it is empty, truncated or no ONNX model: it imports no operators")
        if proto.functions:
            proto = require("onnx.inliner").inline_local_functions(proto)

        networks: dict[str, Any] = {}
        for stages in find_networks(Scope(proto.graph, opsets[0], folder)):
            label = numbered(stages[0].nodes[0].name, networks)
            networks[label] = functools.partial(_network, stages)
        hint = "it has no LSTM, GRU or RNN node. Some exporters write a cell out as plain operators"
        return finished(pick(networks, name, hint))


def _network(stages: list[Stage]) -> Converted:
    layers = [_layer(stage) for stage in stages]
    first, *others = (node for stage in stages for node in stage.nodes)
    for node in others:
        if not np.array_equal(_lengths(node), _lengths(first)):
            raise ValueError(f"{first} and {node} have different sequence_lens, but apply has one")
    if not isinstance(lengths := _lengths(first), str):
        remind(f"{first} has the fixed sequence_lens {lengths}: give them to apply as lengths")
    return in_a_row(layers)


def _layer(stage: Stage) -> Converted:
    cells = [cell for node in stage.nodes for cell in node.cells()]
    if (order := stage.feature_order) is not None:
        for _, params in cells:
            if len(params["w_x"]) != len(order):
                raise ValueError(
                    f"{stage.nodes[0]} gets {len(order)} features, which W does not fit"
                )
            params["w_x"] = params["w_x"][np.argsort(order)]
    layer = both_ways(cells, stage.merge)
    if stage.nodes[0].direction == "reverse":
        return Converted(Reverse(layer.model), layer.params)
    return layer


def _lengths(node: Recurrent) -> Any:
    """The values of a node's lengths, or else the name of their source."""
    name = node.inputs.get("sequence_lens", "")
    try:
        return node.scope.value(name) if name else ""
    except NotConstant:
        source = node.scope.producer(name)
        is_copy = source is not None and source.op_type in ("Cast", "Identity")
        return source.input[0] if is_copy else name
