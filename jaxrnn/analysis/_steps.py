"""Runs a layer with state on the plain `Cell` loop, so that a tool can reach each of its steps."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.masks import as_sequence, only_step
from jaxrnn.layers.base import Cell, Layer
from jaxrnn.layers.context import Context

Step: TypeAlias = Callable[[PyTree, PyTree, Context], tuple[PyTree, PyTree]]


def has_step(layer: Layer) -> bool:
    return isinstance(layer, Cell) and layer.follows_step


def step_of(layer: Layer, params: PyTree) -> Step:
    """`(state, x, ctx) -> (state, y)`. Any other layer gets sequences of one step."""

    def step(state: PyTree, x: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
        if isinstance(layer, Cell) and has_step(layer):
            return layer.step(params, state, layer.project(params, x), ctx)
        layout = dataclasses.replace(ctx._layout, num_steps=1, time_axis=None)
        ctx = ctx._afresh(mask=None, reset=None, _record=None, _layout=layout)
        state, ys = layer.apply(params, state, as_sequence(x), ctx)
        return state, only_step(ys)

    return step


def run_by_step(
    step: Step, layer: Layer, params: PyTree, state: PyTree, xs: PyTree, extra: PyTree, ctx: Context
) -> tuple[PyTree, PyTree]:
    """Runs `step` in place of the layer's own. Its `x` is a pair, from `xs` and from `extra`."""
    if ctx.reset is not None:
        ctx = ctx.replace(reset_state=ctx.restart_state(layer, params, xs))
    return _Loop(step).apply({}, state, (xs, extra), ctx)


@dataclasses.dataclass(frozen=True)
class _Loop(Cell):
    function: Step

    def step(self, params: PyTree, state: PyTree, z: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
        return self.function(state, z, ctx)


def has_state(state: PyTree) -> bool:
    return bool(jax.tree.leaves(state))
