"""Finds what each of a container's children reads, by tracing its `apply` on one blank step.

That gives it an `init` and an `initial_state`. Each kind of layer is traced once for each type of
input, so the time is linear in the size of the model.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxrnn._core.arrays import PyTree, blank_step, types_of, zeros_of
from jaxrnn._core.masks import as_sequence
from jaxrnn.layers import _running

if TYPE_CHECKING:
    from jaxrnn.layers.base import Layer
    from jaxrnn.layers.context import Context


@dataclasses.dataclass(frozen=True)
class NotYetMade:
    """Stands for a child's params or state until it runs. To use them sooner, define `init`."""

    label: str


class Outline(NamedTuple):
    """A layer's results on one step, as `types_of` gives them."""

    params: Any
    state: Any
    ys: Any


class _AllSeen(BaseException):
    """Ends the tracing, whatever the layer's own code catches."""


def children_inputs(
    layer: Layer, params: PyTree, x: PyTree, ctx: Context
) -> dict[str, tuple[str, PyTree]]:
    """For each child, in the order of running: whose params it uses, and zeros like its input."""
    situation, notes = ("inputs", *_situation(layer, params, x, ctx)), ctx._notes.outlines

    def trace() -> None:
        # For a state, the last child need not run: it may want constants that were not given.
        with contextlib.suppress(_AllSeen):
            _from_children(layer, params, x, ctx, stops_early=not isinstance(params, NotYetMade))

    if situation not in notes:
        jax.make_jaxpr(trace)()
    if missing := [
        label for label in _running.children_of(layer) if label not in notes.get(situation, ())
    ]:
        raise ValueError(
            f"{ctx.name_of(layer)} does not call ctx.run for its children {missing}, "
            "so it must define init and initial_state"
        )
    return {label: (owner, _zeros(types)) for label, (owner, types) in notes[situation].items()}


def _situation(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> tuple[Any, ...]:
    is_new = isinstance(params, NotYetMade)
    return layer, is_new or types_of(params), types_of((x, ctx.constants)), ctx.batch_shape


def _own_apply(layer: Layer) -> Any:
    """That of the class which names the children. A subclass's may need what its `init` adds."""
    return next(kind for kind in type(layer).__mro__ if "children" in vars(kind)).apply  # type: ignore[attr-defined]


def _from_children(
    layer: Layer, params: PyTree, x: PyTree, ctx: Context, stops_early: bool = False
) -> Outline:
    situation, inputs = ("inputs", *_situation(layer, params, x, ctx)), dict[str, Any]()
    pending = {label: NotYetMade(label) for label in _running.children_of(layer)}
    if isinstance(params, NotYetMade):
        params = layer._declared(jax.random.key(0), x, ctx) | pending

    def stand_in(child: Layer, own: PyTree, state: PyTree, xs: PyTree, inner: Context) -> Any:
        assert inner._running is not None
        label, given = "/".join(inner._path[len(ctx._path) :]), inner._running[1]
        owners = [k for k in (label, *params) if k in params and params[k] is given]
        owner = given.label if isinstance(given, NotYetMade) else [*owners, label][0]
        if label in pending:
            inputs.setdefault(label, (owner, types_of(blank_step(xs))))
        if stops_early and len(inputs) == len(pending):
            ctx._notes.outlines[situation] = inputs
            raise _AllSeen
        outline = _outline(child, own, blank_step(xs), inner)
        if isinstance(given, NotYetMade):
            params[owner] = _zeros(outline.params)
        return _zeros(outline.state), _zeros(outline.ys)

    result = _own_apply(layer)(layer, params, dict(pending), as_sequence(x), _plain(ctx, stand_in))
    ctx._notes.outlines[situation] = inputs
    made = {label: own for label, own in params.items() if not isinstance(own, NotYetMade)}
    return Outline(*map(types_of, (made, *_running.as_pair(result, ctx.name_of(layer)))))


def _outline(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> Outline:
    situation, notes = _situation(layer, params, x, ctx), ctx._notes.outlines
    if situation in notes:
        return notes[situation]
    is_derived = layer._inherits("init") and layer._inherits("initial_state")
    if is_derived and layer._holds_others and type(layer).apply is _own_apply(layer):
        return notes.setdefault(situation, _from_children(layer, params, x, ctx))
    if isinstance(params, NotYetMade):
        params = layer.init(jax.random.key(0), x, _plain(ctx, None))
    state = _running.start(layer, params, x, _plain(ctx, None))
    result = layer.apply(
        params, state, as_sequence(x), _plain(ctx, _blank if layer._holds_others else None)
    )
    outline = Outline(*map(types_of, (params, *_running.as_pair(result, ctx.name_of(layer)))))
    return notes.setdefault(situation, outline)


def _blank(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Any:
    return state, _zeros(_outline(layer, params, blank_step(xs), ctx).ys)


def _plain(ctx: Context, watch: Any) -> Context:
    fields = "key", "sequence_key", "mask", "reset", "reset_state", "_record"
    return ctx._afresh(**dict.fromkeys(fields), _watch=watch)


def _zeros(types: Any) -> PyTree:
    structure, leaves = types
    return jax.tree.unflatten(structure, map(zeros_of, leaves))
