"""How one layer calls another: with the rules for masks and errors applied around it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn._checks import check_batch_axes, conform, describe
from jaxrnn._masks import as_sequence, at_last_real_step, only_step, zero_unless
from jaxrnn._types import PyTree, blank_step, result_types, zeros_of
from jaxrnn.layers.base import Ending, Layer, label_of, mixed_at_start
from jaxrnn.layers.context import Context


class Part(NamedTuple):
    """An inner layer, with what is its own."""

    label: str
    layer: Layer
    params: PyTree
    ctx: Context


def parts_of(layers: Sequence[tuple[str, Layer]], params: Any, ctx: Context) -> list[Part]:
    labels = [label for label, _ in layers]
    if not isinstance(params, Mapping) or not set(params) <= set(labels):
        raise ValueError(
            f"{ctx._name('params')} must be a dict with keys {labels}, but is {describe(params)}"
        )
    # Checkpoint formats drop the empty dict of a layer without params.
    return [Part(label, layer, params.get(label, {}), ctx.child(label)) for label, layer in layers]


def start_layer(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
    with _blaming_params(layer, params, x, ctx):
        return jax.tree.map(jax.numpy.asarray, layer.initial_state(params, x, ctx))


def run_layer(
    layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
) -> tuple[PyTree, PyTree]:
    mask = None if layer._masks_itself else ctx.mask
    with _blaming_params(layer, params, blank_step(xs), ctx), jax.named_scope(type(layer).__name__):
        apply = layer.apply if ctx._watch is None else functools.partial(ctx._watch, layer)
        result = apply(params, state, zero_unless(mask, xs), ctx)
    name = label_of(layer, ctx)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError(f"{name} must return a pair (state, ys), but returned {describe(result)}")
    if mask is not None:
        check_batch_axes(result[1], mask.shape, f"{name}: ys")
    return result[0], zero_unless(mask, result[1])


def end_layer(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
    return layer._ending(params, state, xs, ctx) or Ending(
        at_last_real_step(run_layer(layer, params, state, xs, ctx)[1], ctx.mask)
    )


def run_on_ending(part: Part, state: PyTree, ending: Ending) -> Ending:
    """Runs a layer without state on the result of a whole sequence, as if that were one step."""
    _, layer, params, ctx = part
    ctx = ctx.replace(mask=None if ctx.mask is None else ctx.mask.any(axis=0, keepdims=True))
    ys = run_layer(layer, params, state, as_sequence(ending.y), ctx)[1]
    at_start = ending.at_start if layer._keeps_shape else mixed_at_start([ending])
    return Ending(only_step(ys), at_start)


def blank_output(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
    """Zeros with the type of the layer's output for one step. Nothing is computed."""

    def one_step() -> PyTree:
        state = start_layer(layer, params, x, ctx)
        return blank_step(run_layer(layer, params, state, as_sequence(x), ctx)[1])

    return jax.tree.map(zeros_of, result_types(one_step))


@contextlib.contextmanager
def _blaming_params(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> Iterator[None]:
    """If a user's layer fails on params that its `init` would not have made, says which differ."""
    try:
        yield
    except (TypeError, KeyError) as error:
        try:
            expected = jax.eval_shape(lambda: layer.init(jax.random.key(0), x, ctx))
        except Exception:
            raise error from None
        try:
            conform(params, expected, ctx._name("params"))
        except ValueError as mismatch:
            shapes = jax.tree.map(lambda leaf: ctx._layout.shape_of(leaf.shape), x)
            raise ValueError(
                f"{label_of(layer, ctx)} cannot run on an input of shape {shapes}: {mismatch}"
            ) from error
        raise


def check_same_shapes(
    left: PyTree, right: PyTree, action: str, ctx: Context, any_width: bool = False
) -> None:
    def shapes(tree: PyTree, stop: int | None = None) -> PyTree:
        return jax.tree.map(lambda leaf: ctx._layout.shape_of(leaf.shape[1:stop]), tree)

    stop = -1 if any_width else None
    if shapes(left, stop) != shapes(right, stop):
        raise ValueError(f"{action}, but they have shapes {shapes(left)} and {shapes(right)}")
