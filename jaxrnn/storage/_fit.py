"""Checks that params fit a model, as far as that shows without an input and without running it."""

import jax

from jaxrnn._checks import describe
from jaxrnn._types import PyTree
from jaxrnn.layers._calls import parts_of
from jaxrnn.layers._weighted import Weighted
from jaxrnn.layers.base import Layer, label_of
from jaxrnn.layers.context import Context
from jaxrnn.layers.stochastic import Zoneout
from jaxrnn.stack import Wrapper
from jaxrnn.storage._names import LAYERS


def check_fit(layer: Layer, params: PyTree, ctx: Context) -> None:
    if type(layer) not in LAYERS.values():
        return  # only its own code knows
    if isinstance(layer, Wrapper | Zoneout):
        check_fit(layer.cell if isinstance(layer, Zoneout) else layer.layer, params, ctx)
    elif isinstance(layer, Weighted):
        layer._check_params(params, ctx)
    elif (wiring := layer._wiring()) is not None:
        owners = [(label, node.layer) for label, node in wiring.nodes.items() if node.owner is None]
        for _, inner, own, inner_ctx in parts_of(owners, params, ctx):
            check_fit(inner, own, inner_ctx)
    elif jax.tree.leaves(params):
        raise ValueError(
            f"{ctx._name('params')} must be empty for {label_of(layer, ctx)}, "
            f"but is {describe(params)}"
        )
