"""Checks that params fit a model, as far as that shows without an input and without running it."""

from collections.abc import Mapping

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._model import Container, Context, Layer, sublayers
from jaxrnn._model.protocol import params_name
from jaxrnn.layers.masking import SkipMasked
from jaxrnn.layers.stochastic import Zoneout
from jaxrnn.storage._names import LAYERS


def check_fit(model: Layer, params: PyTree, root: tuple[str, ...] = ()) -> None:
    unknown: list[tuple[str, ...]] = []  # where only a user's own code knows what the params are
    for sub in sublayers(model):
        layer, path, is_built_in = sub.layer, sub.params_path, type(sub.layer) in LAYERS.values()
        if path is None or any(path[: len(outer)] == outer for outer in unknown):
            continue
        own, ctx = params, Context(_path=(*root, *path))
        for label in path:
            own = own.get(label, {}) if isinstance(own, Mapping) else own
        if type(layer) is Zoneout or type(layer) is SkipMasked:
            check_fit(layer.cell, own, ctx._path)
        elif not (is_built_in or layer._declares_all_params):
            unknown.append(path)
        elif layer.children() or layer.declare_params(1):
            layer.check_params(own, None, ctx)
            if not isinstance(layer, Container):  # a child with no entry may share another's params
                unknown += [(*path, label) for label in layer.children() if label not in own]
        elif is_built_in and sub.is_leaf and jax.tree.leaves(own):
            raise ValueError(
                f"{params_name(ctx)} must be empty for {ctx.name_of(layer)}, but is {describe(own)}"
            )
