"""The one way that a layer is run: with the rules for padding, time and errors around it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Array, PyTree, blank_step
from jaxrnn._core.checks import check_batch_axes, conform, describe
from jaxrnn._core.layout import lengths_to_mask
from jaxrnn._core.masks import flip_time, real_steps_first, resets_going_back, zero_unless
from jaxrnn.layers._notes import Run

if TYPE_CHECKING:
    from jaxrnn.layers.base import Layer
    from jaxrnn.layers.context import Context


def children_of(layer: Layer) -> Mapping[str, Layer]:
    """A layer of a user's may have a field or a method of that name with another meaning."""
    found = layer.children() if isinstance(layer.children, MethodType) else None
    return found if isinstance(found, Mapping) else {}


def changes_time(layer: Layer) -> bool:
    return layer.output_lengths(lengths := np.ones(1, np.int32)) is not lengths


def reads_all_steps(layer: Layer, state: PyTree) -> bool:
    """Any other layer is taken to treat each step alone, and so can run on an ending."""
    return bool(jax.tree.leaves(state)) or layer.mixes_steps or changes_time(layer)


def start(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
    with _blaming_params(layer, params, x, ctx):
        params = layer._checked(params, x, ctx)
        return jax.tree.map(jnp.asarray, layer.initial_state(params, x, ctx))


def run(
    layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
) -> tuple[PyTree, PyTree]:
    name, is_new_time = ctx.name_of(layer), changes_time(layer)
    # A container that handles padding leaves a change of time to the layer inside that makes it.
    hides_padding = not layer.handles_padding or (is_new_time and not layer._holds_others)
    if is_new_time and hides_padding:
        _refuse_streams(layer, ctx)
    inputs, inner = xs, ctx
    if hides_padding and ctx.mask is not None:
        if is_new_time:
            inputs, packed = real_steps_first(xs, ctx.mask)
            inner = ctx.replace(mask=packed)
        inputs = zero_unless(inner.mask, inputs)
        ctx._notes.add_copies(xs, ctx.mask, inputs, inner.mask)

    x = blank_step(xs)
    # Some characters in the name of a scope stop the compiler.
    parts = *ctx._path[-1:], type(layer).__name__
    scope = "/".join(re.sub(r"[^\w.-]", "_", part, flags=re.ASCII) or "_" for part in parts)
    with _blaming_params(layer, params, x, ctx), jax.named_scope(scope):
        own = layer._checked(params, x, ctx)
        inner = inner._afresh(_running=(layer, params, inputs), _state=state)
        apply = layer.apply if ctx._watch is None else functools.partial(ctx._watch, layer)
        new_state, returned = as_pair(apply(own, state, inputs, inner), name)

    ys, mask = returned, ctx.mask
    if is_new_time and mask is not None:
        lengths = layer.output_lengths(mask.sum(axis=0, dtype=jnp.int32))
        mask = lengths_to_mask(lengths, _num_steps(ys))
    # A cell's own apply may return what is no sequence, such as its last output alone.
    is_free = hasattr(layer, "follows_step") and mask is not None and not _are_sequences(ys, mask)
    if hides_padding and mask is not None and not is_free:
        check_batch_axes(ys, mask.shape, f"{name}: ys", "To change T, define output_lengths.")
        ctx._notes.add_copies(ys, mask, hidden := zero_unless(mask, ys), mask)
        ys = hidden
    kind = reads_all_steps(layer, state), ctx._reverse != ctx._flipped, is_new_time, inner._runs
    ctx._runs.add(Run(*kind, layer, params, state, xs, ctx, returned, ys, mask))
    return new_state, ys


def as_pair(result: Any, name: str) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError(f"{name} must return a pair (state, ys), but returned {describe(result)}")
    return result


def _refuse_streams(layer: Layer, ctx: Context) -> None:
    ctx.refuse_step(layer, "changes the time axis")
    if ctx.reset is not None or ctx._flipped:
        way = "a reversed run" if ctx._flipped else "reset"
        raise ValueError(f"{way} cannot go with {ctx.name_of(layer)}, which changes the time axis")


def following(ys: PyTree, ctx: Context) -> Context:
    """Finds a sequence's mask by the run that made it, or else by its number of steps."""
    leaves, runs = jax.tree.leaves(ys), [run for run in ctx._runs if run.ctx is not None]
    if not (leaves and any(run.changes_time for run in runs)):
        return ctx
    num_steps, first = _num_steps(ys), runs[0]
    if ctx.mask is not None and ctx.mask is not first.ctx.mask and len(ctx.mask) == num_steps:
        return ctx  # the layer has set a mask of its own
    known = [(first.xs, first.ctx.mask), *((run.ys, run.mask) for run in runs)]
    masks = [mask for tree, mask in known if any(leaves[0] is y for y in jax.tree.leaves(tree))][:1]
    masks = masks or [mask for tree, mask in known if _num_steps(tree) == num_steps]
    if len(set(map(id, masks))) != 1 and ctx.mask is not None:
        raise ValueError(
            f"it is not clear which steps are real in a sequence of {num_steps}, since an earlier "
            "layer changed the time axis: call run on ctx.following(ys), with that layer's ys"
        )
    layout = dataclasses.replace(ctx._layout, num_steps=num_steps)
    return ctx.replace(mask=masks[0] if masks else None, _layout=layout)


def going_back(xs: PyTree, ctx: Context, in_place: bool) -> tuple[PyTree, Context]:
    """The input and the context of a reversed run. A loop can go back by itself, with no copies."""
    restarts = ctx._reset_going_back
    if ctx.reset is not None and restarts is None:
        restarts = resets_going_back(ctx.reset, ctx.mask)
    if in_place:
        return xs, ctx.replace(reset=restarts, _reverse=True)
    flipped, mask, reset, again = flip_time((xs, ctx.mask, restarts, ctx.reset))
    ctx._notes.add_copies(xs, ctx.mask, flipped, mask)
    changes = {"_reset_going_back": again, "_flipped": not ctx._flipped}
    return flipped, ctx.replace(mask=mask, reset=reset, **changes)


def _are_sequences(tree: PyTree, mask: Array) -> bool:
    return all(jnp.shape(leaf)[: mask.ndim] == mask.shape for leaf in jax.tree.leaves(tree))


def _num_steps(sequence: PyTree) -> int:
    return jax.tree.leaves(sequence)[0].shape[0]


@contextlib.contextmanager
def _blaming_params(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> Iterator[None]:
    """If a user's layer fails on params that its `init` would not have made, says which differ."""
    try:
        yield
    except (TypeError, KeyError) as error:
        try:
            blank = ctx.replace(mask=None, reset=None, _watch=None)
            expected = jax.eval_shape(lambda: layer.init(jax.random.key(0), x, blank))
        except Exception:
            raise error from None
        try:
            conform(params, expected, ctx._name("params"))
        except ValueError as mismatch:
            shapes = jax.tree.map(lambda leaf: ctx.shape_of(leaf.shape), x)
            raise ValueError(
                f"{ctx.name_of(layer)} cannot run on an input of shape {shapes}: {mismatch}"
            ) from error
        raise
