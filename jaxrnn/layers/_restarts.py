"""Hands what a layer restarts from to the layers that it runs, however it keeps their states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import PyTree

if TYPE_CHECKING:
    from jaxrnn.layers.base import Layer
    from jaxrnn.layers.context import Context


def inner_restart(
    layer: Layer, state: PyTree, label: str | None, outer: Context, inner: Context
) -> PyTree:
    """The `reset_state` of a layer that is about to run on `state`."""
    if outer.reset is None or outer._running is None or not jax.tree.leaves(state):
        return inner.reset_state
    holder = outer._running[0]
    if holder is layer or (outer.reset_state is None and holder._starts_as_its_layers_do):
        return inner.reset_state
    whole = outer.restart_state(*outer._running)
    if not jax.tree.leaves(whole):
        return None

    if _are_alike(whole, outer._state):
        twins = dict(
            zip(map(id, jax.tree.leaves(outer._state)), jax.tree.leaves(whole), strict=True)
        )
        if all(id(leaf) in twins for leaf in jax.tree.leaves(state)):
            return jax.tree.map(lambda leaf: twins[id(leaf)], state)
    part = whole.get(label) if label is not None and isinstance(whole, Mapping) else whole
    if _are_alike(part, state):
        return part
    raise ValueError(
        f"{outer.name_of(holder)} runs {inner.name_of(layer)} on a state that is no part of its "
        "own, so it is not clear what a reset restarts that from: keep it under the layer's label, "
        "or call run on ctx.child(label).replace(reset_state=...)"
    )


def _are_alike(first: PyTree, second: PyTree) -> bool:
    shapes: list[Any] = [
        (jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree))))
        for tree in (first, second)
    ]
    return shapes[0] == shapes[1]
