"""Runs equal layers in a row as one loop, so that a deep stack compiles as a shallow one does."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import PyTree, result_types
from jaxrnn.layers._calls import Part, blank_output, run_layer, start_layer

# Such a loop copies each layer's weights and tape in and out, which a shallow stack is spared.
MIN_REPEATS = 8


def start_in_turn(parts: Sequence[Part], x: PyTree) -> dict[str, PyTree]:
    """The initial states of parts that each read the output of the one before."""
    states, outputs = {}, {}
    for label, layer, params, ctx in parts:
        states[label] = start_layer(layer, params, x, ctx)
        if len(states) < len(parts):
            situation = layer, _types((params, x))
            if situation not in outputs:
                outputs[situation] = blank_output(layer, params, x, ctx)
            x = outputs[situation]
    return states


def run_in_turn(
    parts: Sequence[Part], states: PyTree, xs: PyTree
) -> tuple[dict[str, PyTree], PyTree]:
    """Runs each part on the output of the one before. Returns their states and the last output."""
    new_states: dict[str, PyTree] = {}
    for _, group in itertools.groupby(
        parts, lambda p: (p.layer, _types((p.params, states[p.label])))
    ):
        equal = list(group)
        while equal:
            if _can_loop(equal, states, xs):
                found, xs = _run_as_loop(equal, states, xs)
                new_states |= found
                break
            label, layer, params, ctx = equal.pop(0)
            with jax.named_scope(ctx._scope):
                new_states[label], xs = run_layer(layer, params, states[label], xs, ctx)
    return new_states, xs


def _can_loop(parts: list[Part], states: PyTree, xs: PyTree) -> bool:
    label, layer, params, ctx = parts[0]
    if len(parts) < MIN_REPEATS or ctx._watch is not None:  # a watcher must see each layer
        return False
    ys = result_types(lambda: run_layer(layer, params, states[label], xs, ctx)[1])
    return (jax.tree.structure(ys), tuple(jax.tree.leaves(ys))) == _types(xs)


def _run_as_loop(parts: list[Part], states: PyTree, xs: PyTree) -> tuple[dict[str, PyTree], PyTree]:
    def one_layer(xs: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
        params, state, fields = own
        state, ys = run_layer(parts[0].layer, params, state, xs, parts[0].ctx.replace(**fields))
        return ys, state

    own_fields = "key", "sequence_key", "reset_state"
    each = [(p.params, states[p.label], {f: getattr(p.ctx, f) for f in own_fields}) for p in parts]
    together = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    ys, stacked = lax.scan(one_layer, xs, together, length=len(parts))
    leaves, tree = jax.tree.flatten(stacked)
    leaves = [jnp.unstack(leaf) for leaf in leaves]
    return {
        p.label: jax.tree.unflatten(tree, [s[i] for s in leaves]) for i, p in enumerate(parts)
    }, ys


def _types(tree: PyTree) -> Any:
    return jax.tree.structure(tree), tuple(map(jax.typeof, jax.tree.leaves(tree)))
