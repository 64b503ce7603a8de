"""A layer's output once it has read a whole sequence, which is what `last_output` returns."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.masks import as_sequence, at_last_real_step, only_step, zero_unless
from jaxrnn.layers._notes import Run
from jaxrnn.layers._running import changes_time

if TYPE_CHECKING:
    from jaxrnn.layers.base import Layer
    from jaxrnn.layers.context import Context


class Ending(NamedTuple):
    """What `Layer.last_output` returns.

    Attributes:
        y: the output for each row, `[*batch, ...]`.
        at_start: 1 for a feature that ends at the first step, as a reversed layer's does, and 0 for
            one that ends at the last. A `Residual` reads its input there.
    """

    y: PyTree
    at_start: float | np.ndarray = 0.0


def mixed_at_start(endings: Iterable[Ending]) -> float:
    """`at_start` for features that are made from all those of the endings."""
    return float(np.mean([np.mean(ending.at_start) for ending in endings] or 0.0))


def ending_of(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
    ending = layer.last_output(
        params, state, xs, ctx.replace(_running=(layer, params, xs), _state=state)
    )
    if not changes_time(layer):
        return ending
    # A row may have real steps and still be too short for a window.
    is_real = jnp.ones((jax.tree.leaves(xs)[0].shape[0], *ctx.batch_shape), bool)
    lengths = (is_real if ctx.mask is None else ctx.mask).sum(axis=0, dtype=jnp.int32)
    return ending._replace(y=zero_unless(layer.output_lengths(lengths) > 0, ending.y))


def run_on_ending(
    layer: Layer, params: PyTree, state: PyTree, ending: Ending, ctx: Context
) -> Ending:
    mask = None if ctx.mask is None else ctx.mask.any(axis=0, keepdims=True)
    ys = ctx._afresh(mask=mask).run(layer, params, state, as_sequence(ending.y))[1]
    return Ending(
        only_step(ys), ending.at_start if layer.keeps_features else mixed_at_start([ending])
    )


def derived_ending(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
    """That of the inner layer whose output is passed on, or else the last real step."""
    ctx = ctx._afresh()
    ctx.run(layer, params, state, xs)
    (whole,) = ctx._runs
    chain = _leading_to(whole.returned, whole.inside)
    if chain and chain[0].reads_all_steps and chain[0].goes_back == whole.goes_back:
        first, *others = chain
        ending = first.ctx.last_output(first.layer, first.params, first.state, first.xs)
        for run in others:
            ending = run_on_ending(run.layer, run.params, run.state, ending, run.ctx)
        return ending

    if any(end.goes_back != whole.goes_back for end in _ends(whole)):
        message = (
            f"last_output cannot tell where {ctx.name_of(layer)} ends, since a part of it reads "
            "backwards: define its last_output, or return what ctx.run gives as it is"
        )
        if layer._holds_others:
            raise ValueError(message)
        warnings.warn(f"{message}. The last real step is used.", stacklevel=2)
    return Ending(at_last_real_step(whole.ys, whole.mask))


def _leading_to(ys: PyTree, runs: list[Run]) -> list[Run]:
    """The runs that handed on to one another to make `ys`, from the last that read all steps."""
    chain: list[Run] = []
    for run in reversed(runs):
        if run.made(ys):
            chain, ys = [run, *chain], run.xs
            if run.reads_all_steps:
                break
    return chain


def _ends(outer: Run) -> list[Run]:
    """The innermost runs that read all steps, less those whose output another such run reads."""
    readers = [run for run in outer.inside if run.reads_all_steps]
    read = {
        id(source) for run in readers if run.ctx for source in _leading_to(run.xs, outer.inside)
    }
    return [end for run in readers if id(run) not in read for end in _ends(run)] or [outer]
