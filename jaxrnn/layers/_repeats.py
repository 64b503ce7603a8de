"""Runs equal layers in a row as one loop, so that a deep stack compiles as a shallow one does."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import PyTree, result_types, types_of
from jaxrnn.layers._running import changes_time
from jaxrnn.layers.base import Layer
from jaxrnn.layers.context import Context

# Such a loop copies each layer's weights and tape in and out, which a shallow stack is spared.
MIN_REPEATS = 8


def run_in_turn(
    layers: Sequence[tuple[str, Layer]], params: PyTree, state: PyTree, xs: PyTree, ctx: Context
) -> tuple[dict[str, PyTree], PyTree]:
    """Runs each layer on the output of the one before. Returns their states and the last output."""
    new_state: dict[str, PyTree] = {}

    def own(label: str) -> tuple[PyTree, PyTree]:
        return params.get(label, {}), state[label]

    def kind(entry: tuple[str, Layer]) -> object:
        return entry if ctx.is_watched else (entry[1], types_of(own(entry[0])))

    for _, group in itertools.groupby(layers, kind):
        equal = dict(group)
        for label, layer in list(equal.items()):
            if len(equal) >= MIN_REPEATS and _keeps_type(
                layer, *own(label), xs, ctx.following(xs).child(label)
            ):
                found, xs = _run_as_loop(layer, {k: own(k) for k in equal}, xs, ctx.following(xs))
                new_state |= found
                break
            new_state[label], xs = ctx.run(equal.pop(label), *own(label), xs, label)
    return new_state, xs


def _keeps_type(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> bool:
    leaves, structure = jax.tree.flatten(result_types(lambda: ctx.run(layer, params, state, xs)[1]))
    return (structure, tuple(leaves)) == types_of(xs) and not changes_time(layer)


def _run_as_loop(
    layer: Layer, own: dict[str, tuple[PyTree, PyTree]], xs: PyTree, ctx: Context
) -> tuple[dict[str, PyTree], PyTree]:
    inner = [ctx.child(label) for label in own]

    def one_layer(xs: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
        (params, state), fields = given
        return inner[0].replace(**fields).run(layer, params, state, xs)[::-1]

    fields = [{f: getattr(c, f) for f in ("key", "sequence_key", "reset_state")} for c in inner]
    together = jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *zip(own.values(), fields, strict=True)
    )
    ys, stacked = lax.scan(one_layer, xs, together, length=len(own))
    leaves, tree = jax.tree.flatten(stacked)
    leaves = [jnp.unstack(leaf) for leaf in leaves]
    return {k: jax.tree.unflatten(tree, [s[i] for s in leaves]) for i, k in enumerate(own)}, ys
