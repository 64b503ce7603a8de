"""Checks that params fit a model, as far as that shows without an input and without running it."""

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn.graph.model import Graph
from jaxrnn.layers._running import children_of
from jaxrnn.layers.base import Layer, Wrapper
from jaxrnn.layers.context import Context
from jaxrnn.layers.stochastic import Zoneout
from jaxrnn.storage._names import LAYERS


def check_fit(layer: Layer, params: PyTree, ctx: Context) -> None:
    is_ours = type(layer) in LAYERS.values()
    if is_ours and isinstance(layer, Wrapper | Zoneout):
        check_fit(layer.cell if isinstance(layer, Zoneout) else layer.layer, params, ctx)
    elif not (is_ours or layer._inherits("init")):
        return  # only its own code knows
    elif children_of(layer) or layer.declare_params(1):
        layer.check_params(params, None, ctx)
        for label, inner in children_of(layer).items():
            is_shared = isinstance(layer, Graph) and isinstance(layer.nodes[label][0], str)
            if (is_ours or label in params) and not is_shared:
                check_fit(inner, params.get(label, {}), ctx.child(label))
    elif is_ours and jax.tree.leaves(params):
        raise ValueError(
            f"{ctx._name('params')} must be empty for {ctx.name_of(layer)}, "
            f"but is {describe(params)}"
        )
