"""Every layer's state, gates and output at every step."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state

from jaxrnn._core.arrays import Array, ArrayLike, PyTree
from jaxrnn._core.checks import check_batch_axes
from jaxrnn._core.labels import find_label, numbered
from jaxrnn._core.masks import as_sequence, flip_time, nan_unless, select, zero_unless
from jaxrnn._model import Cell, Context, Layer
from jaxrnn._model.calls import checked_call, compiled, run_model
from jaxrnn._model.cells import runs_by_step
from jaxrnn._model.running import RunContext
from jaxrnn._model.wiring import has_state
from jaxrnn.analysis._steps import at_leaves, run_by_step, step_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerTrace:
    """One layer over time. Each array is laid out like the inputs, `[T, *batch, ...]` by default.

    Attributes:
        path: the labels that lead to the layer.
        state: the state after each step. Through masked steps it stays as it was. It is `()` for
            a layer that changes the time axis.
        gates: the values that it passed to `ctx.record`, by name. They are zero at masked steps.
        output: its `ys`.
    """

    path: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    state: PyTree
    gates: dict[str, PyTree]
    output: PyTree

    @property
    def label(self) -> str:
        return "/".join(self.path)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trace:
    """What `trace` returns. `trace["enc/forward"]` is that layer's `LayerTrace`.

    Attributes:
        layers: each layer that holds no others, in the order in which they ran. A model that is
            itself such a layer has the label "".
        state: the final state, as `apply` returns it.
        ys: the outputs, as `apply` returns them.
        mask: booleans that mark the real steps.
        time_axis: which axis of every array is time.
    """

    layers: tuple[LayerTrace, ...]
    state: PyTree
    ys: PyTree
    mask: Array
    time_axis: int = dataclasses.field(metadata={"static": True})

    def __getitem__(self, label: str | tuple[str, ...]) -> LayerTrace:
        return find_label(label, self.layers)

    def __iter__(self) -> Iterator[str]:
        return (layer.label for layer in self.layers)


def trace(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: PyTree = None,
    constants: PyTree = None,
    key: Array | None = None,
    time_major: bool | None = None,
    batch_rank: int | None = None,
) -> Trace:
    """Runs `model` as `apply` does, and keeps each layer's state, gates and output at each step.

    The built-in cells name their gates as their equations do, after activation. Your own cell names
    a value with `ctx.record`. A layer with state and an `apply` of your own is also run one step at
    a time, so it must not read the future. The arguments are `apply`'s.

    Returns:
        A `Trace`, whose arrays are `[T, *batch, ...]`. It takes more memory than training does.

    Examples:
        >>> model, xs = rnn.Stack({"rnn": rnn.LSTM(8), "head": rnn.Dense(1)}), jnp.ones((5, 2, 3))
        >>> params = rnn.init(model, jax.random.key(0), xs)
        >>> found = rnn.analysis.trace(model, params, xs, lengths=[5, 2])
        >>> sorted(found["rnn"].gates), found["rnn"].state.c.shape
        (['f', 'g', 'i', 'o'], (5, 2, 8))
    """
    layout, call = checked_call(
        model,
        params,
        xs,
        state=state,
        lengths=lengths,
        mask=mask,
        reset=reset,
        reset_state=reset_state,
        constants=constants,
        key=key,
        time_major=time_major,
        batch_rank=batch_rank,
    )
    return compiled(_trace, model, layout, call)


def _trace(model: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: RunContext) -> Trace:
    found: list[LayerTrace] = []

    def apply(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> PyTree:
        state, own = _trace_layer(layer, params, state, xs, ctx)
        found.append(flip_time(own) if ctx._flipped else own)
        return state, own.output

    layout = ctx._layout
    state, ys = run_model(model, params, state, xs, ctx.replace(_interceptor=at_leaves(apply)))
    layers = nan_unless(as_sequence(ctx._call.is_valid), tuple(found))
    layers, ys, mask = layout.from_time_major((layers, ys, layout.real_steps(ctx.mask)))
    return Trace(layers, state, ys, mask, layout.time_axis or 0)


def _trace_layer(
    layer: Layer, params: PyTree, start: PyTree, xs: PyTree, ctx: Context
) -> tuple[PyTree, LayerTrace]:
    own_step = step_of(layer, params)

    def step(state: PyTree, x: PyTree, inner: Context) -> tuple[PyTree, PyTree]:
        gates: dict[str, PyTree] = {}

        def record(path: tuple[str, ...], value: PyTree) -> None:
            name = "/".join(map(str, path[len(ctx._path) :]))
            # An inner cell may run twice in a step.
            gates[numbered(name, gates)] = jax.tree.map(jnp.asarray, value)

        state, y = own_step(state, x[0], inner.replace(_record=record))
        check_batch_axes(gates, ctx.batch_shape, f"what {ctx.name_of(layer)} records as ")
        return state, (state, gates, y)

    state, states = start, () if layer.changes_time else start
    gates: dict[str, PyTree] = {}
    if runs_by_step(layer) or has_state(states):
        state, (states, gates, ys) = run_by_step(step, start, xs, None, ctx)
        states = states if ctx.mask is None else _held(start, states, ctx)
    if not runs_by_step(layer):
        state, ys, gates = _whole(layer, params, start, xs, ctx)
    return state, LayerTrace(
        ctx._path, states, gates, ys if layer.changes_time else zero_unless(ctx.mask, ys)
    )


def _whole(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> PyTree:
    """The layer's own `apply`, and the sequences that it records outside any loop."""
    gates: dict[str, PyTree] = {}
    axes, outermost = (ctx._layout.num_steps, *ctx.batch_shape), get_opaque_trace_state()

    def record(path: tuple[str, ...], value: PyTree) -> None:
        is_sequence = all(jnp.shape(x)[: len(axes)] == axes for x in jax.tree.leaves(value))
        if is_sequence and get_opaque_trace_state() == outermost:
            name = "/".join(map(str, path[len(ctx._path) :]))
            gates[numbered(name, gates)] = zero_unless(ctx.mask, value)

    inner = ctx if isinstance(layer, Cell) else ctx.replace(_record=record)
    return *layer.apply(params, state, xs, inner), gates


def _held(start: PyTree, states: PyTree, ctx: Context) -> PyTree:
    """Fills each masked step with the state that was carried through it."""

    def hold(before: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
        is_real, after = step
        state = select(is_real, after, before)
        return state, state

    start = jax.tree.map(lambda s, all_steps: jnp.asarray(s, all_steps.dtype), start, states)
    return lax.scan(hold, start, (ctx.mask, states), reverse=ctx._reverse)[1]
