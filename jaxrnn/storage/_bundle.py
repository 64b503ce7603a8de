"""Checks a dict of models, and tells a model's own params from the arrays saved beside them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._model import Context, Layer, check_is_layer, sublayers
from jaxrnn._model.protocol import params_name
from jaxrnn.layers.masking import SkipMasked
from jaxrnn.layers.stochastic import Zoneout
from jaxrnn.storage._fit import check_fit

Models: TypeAlias = Layer | Mapping[str, "Models"]


def check_models(models: Any, name: str) -> None:
    if not isinstance(models, Mapping):
        check_is_layer(models, name)
        return
    if not (models and all(isinstance(key, str) for key in models)):
        raise ValueError(
            f"{name} must be a layer, or a dict of one or more with strings for keys, "
            f"but is {describe(models)}"
        )
    for key, model in models.items():
        check_models(model, f"{name}[{key!r}]")


def check_bundle(models: Models, params: PyTree) -> bool:
    """Raises unless each model's params fit it. Returns whether there is more than one model's."""
    if isinstance(models, Mapping):
        _check_named(models, params, ())
        return True
    try:
        check_fit(models, params)
    except ValueError as error:
        check_fit(models, _own_params(models, params, error))
        return True
    return False


def _check_named(models: Models, params: PyTree, path: tuple[str, ...]) -> None:
    if not isinstance(models, Mapping):
        check_fit(models, params, path)
        return
    if not (isinstance(params, Mapping) and set(models) <= set(params)):
        raise ValueError(
            f"{params_name(Context(_path=path))} must be a dict with an entry for each "
            f"of the models {list(models)}, but is {describe(params)}"
        )
    for key, model in models.items():
        _check_named(model, params[key], (*path, key))


def _own_params(model: Layer, params: PyTree, misfit: ValueError) -> PyTree:
    """The params without the other entries, if none could be a typo or part of a similar model.

    A container's own entries are dicts and a plain layer's are arrays, so the other kind is safe.
    """
    names, labels = _own_keys(model)
    given = params if isinstance(params, Mapping) else {}
    own = {key: entry for key, entry in given.items() if key in names | labels}
    if not jax.tree.leaves(own):
        raise misfit
    for key, entry in given.items():
        is_safe = (hasattr(entry, "shape") and not names) or (type(entry) is dict and not labels)
        if not (key in own or is_safe):
            raise ValueError(
                f"{misfit}. To save {key!r} beside the model, give the model a name: "
                f"save(path, {{'model': model}}, {{'model': params, {key!r}: ...}})"
            )
    return own


def _own_keys(model: Layer) -> tuple[set[str], set[str]]:
    """The names of the arrays, and the labels of the inner layers, at the top of the params."""
    layers = list(sublayers(model))
    *_, owner = (sub.layer for sub in layers if sub.params_path == ())  # inside any wrappers
    if type(owner) is Zoneout or type(owner) is SkipMasked:
        return _own_keys(owner.cell)
    return set(owner.declare_params(1)), {sub.path[0] for sub in layers if sub.path}
