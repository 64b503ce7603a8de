"""Traces a model into graphs: over whole sequences, and for one step of one row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Array, PyTree, Shape, blank_step
from jaxrnn._core.checks import name_at
from jaxrnn._core.layout import Layout
from jaxrnn._core.masks import nan_unless
from jaxrnn._inference.graph import (
    LAYER_SCOPE,
    LOSSLESS_SCOPE,
    MODEL,
    Graph,
    Origin,
    Refusal,
    new_var,
    typed,
)
from jaxrnn._inference.rewriting import OPTIONS
from jaxrnn._inference.sizes import ROWS, STEPS, refusing_comparisons, symbols_of
from jaxrnn._loop import complex_steps
from jaxrnn._loop.program import Var
from jaxrnn._model import Layer, running
from jaxrnn._model.calls import as_inputs
from jaxrnn._model.context import Interceptor, Shared
from jaxrnn._model.endings import read_ending
from jaxrnn._model.running import RunContext
from jaxrnn._model.sequences import Sequence, TimeAxis, values, zeroed
from jaxrnn._model.wiring import has_state
from jaxrnn.layers.feedforward import Embedding

_NOT_TRACEABLE = "it fails when it is traced for any number of steps and rows"
Apply: TypeAlias = Callable[..., tuple[PyTree, PyTree]]


def _own_apply(layer: Layer, *arguments: Any) -> tuple[PyTree, PyTree]:
    return layer.apply(*arguments)


class Outputs(NamedTuple):
    state: list[Any]
    ys: PyTree
    last: PyTree = None  # what `last_output` returns
    requirements: Any = ()


class Traced(NamedTuple):
    graph: Graph
    inputs: list[Var]
    outputs: Any  # a pytree of `Var`s
    input_checks: list[tuple[int, str, Callable[[np.ndarray], None]]]
    messages: list[str]  # for the requirements
    refusals: list[str]  # of `step`
    why_no_last_output: str | None = None


class Tracer:
    """A model with its params, and the type of one step of one row of its input.

    `apply(layer, params, state, xs, ctx)` is traced in the place of each layer's own.
    """

    def __init__(self, model: Layer, params: PyTree, x: PyTree, apply: Apply = _own_apply):
        self.model, self.params, self.x, self._apply = model, params, x, apply
        widths = symbols_of([size for leaf in jax.tree.leaves(x) for size in leaf.shape])
        scope = widths[0].scope if widths else None
        self._sizes: Any = jax.export.symbolic_shape(f"{STEPS}, {ROWS}", scope=scope)
        self._shapes: dict[Any, Any] = {}
        self.initial_state = self._initial_state()

    def _initial_state(self) -> PyTree:
        """For one row, with each complex array split in two."""

        def function(ctx: RunContext, params: PyTree, xs: PyTree) -> PyTree:
            return complex_steps.split(ctx.initial_state(self.model, params, blank_step(xs)))

        def one_row(path: Any, var: Var) -> np.ndarray:
            shape, name = var.type.shape, name_at("state", path)
            if symbols_of(shape[1:]):
                raise MODEL.error(f"the size of its initial {name} is not known from its params")
            if var not in traced.graph.constants or not symbols_of(shape) == list(shape[:1]) != []:
                raise MODEL.error(f"its initial {name} does not have the same value for each row")
            return np.array(traced.graph.constants[var][0])

        layout = Layout(1, self._sizes[1:], 0)
        traced = self._trace(function, layout, self._input_types(layout))
        return jax.tree.map_with_path(one_row, traced.outputs)

    def _input_types(self, layout: Layout) -> PyTree:
        axes = layout.num_steps, *layout.batch_shape
        return jax.tree.map(lambda x: typed((*axes, *x.shape), x.dtype), self.x)

    def _state_types(self, batch: Shape) -> list[Any]:
        return [typed((*batch, *x.shape), x.dtype) for x in jax.tree.leaves(self.initial_state)]

    def sequences(
        self, num_flags: int, is_exported: bool = False, has_state: bool = True
    ) -> Traced:
        """`apply` and `last_output` together. The flags are the mask, and then the resets.

        An export's mask comes from lengths. It cannot raise, so a requirement gives NaN.
        """
        layout, errors = Layout(self._sizes[0], self._sizes[1:], 0), list[str]()

        def function(
            ctx: RunContext, params: PyTree, xs: PyTree, state: Any, flags: Any
        ) -> Outputs:
            mask, reset = [*flags, None, None][:2]
            time = TimeAxis(mask, reset, is_packed=mask is None or is_exported)
            ctx = ctx.replace(mask=mask, reset=reset, _time=time, _wants_ends=True)
            state, ys = self._run(ctx, params, xs, state)
            try:
                last = read_ending(ys).y
            except ValueError as error:
                last, errors[:] = None, [str(error)]
            requirements = [is_met for _, is_met in ctx._call.requirements]
            # Another runtime's recurrent operators may drop the NaN that the layer has added.
            for is_met in requirements if is_exported else ():
                ys = jax.tree.map(functools.partial(_nan_unless, is_met), ys)
                last = nan_unless(is_met, last)
            return Outputs(state, values(zeroed(ys)), last, requirements)

        types = (
            self._input_types(layout),
            self._state_types(layout.batch_shape) if has_state else None,
        )
        traced = self._trace(function, layout, *types, [typed(self._sizes, bool)] * num_flags)
        return traced._replace(why_no_last_output=next(iter(errors), None))

    def step(
        self, x_type: Any, unpack: Callable[[Array], PyTree], pack: Callable[[PyTree], Array]
    ) -> Traced:
        """One step of one row, whose input and output are each one array."""

        def function(ctx: RunContext, params: PyTree, x: Array, state: Any) -> Outputs:
            xs = jax.tree.map(lambda leaf: leaf[None, None], unpack(x))
            with jax.named_scope(LOSSLESS_SCOPE):  # the kernel has no narrow integers
                xs = jax.tree.map(lambda leaf, own: leaf.astype(own.dtype), xs, self.x)
            state, ys = self._run(ctx, params, xs, state)
            return Outputs(state, pack(jax.tree.map(lambda y: y[0, 0], values(ys))))

        return self._trace(function, Layout(1, (1,), None), x_type, self._state_types((1,)))

    def _run(self, ctx: RunContext, params: PyTree, xs: PyTree, leaves: Any) -> PyTree:
        structure: Any = jax.tree.structure(self.initial_state)
        initial = jax.tree.map(lambda x: jax.lax.broadcast(x, ctx.batch_shape), self.initial_state)
        leaves = jax.tree.leaves(initial) if leaves is None else leaves
        state = complex_steps.joined(structure.unflatten(leaves))
        ctx = ctx.replace(reset_state=complex_steps.joined(initial), _is_reset_state_given=False)
        state, ys = running.run(self.model, params, state, as_inputs(xs, ctx), ctx)
        found, own = jax.tree.flatten(complex_steps.split(state))
        if structure != own or list(map(jnp.shape, found)) != [x.shape for x in leaves]:
            raise MODEL.error("it returns a state whose shapes are not those of its initial state")
        return [jnp.asarray(x, old.dtype) for x, old in zip(found, leaves, strict=True)], ys

    @jax.disable_jit(False)
    def _trace(self, function: Callable[..., PyTree], layout: Layout, *types: PyTree) -> Traced:
        namer, contexts = _Namer(self._apply), []

        def with_context(*arguments: PyTree) -> PyTree:
            hooks: Any = {"_call": Shared(shapes=self._shapes), "_interceptor": Interceptor(namer)}
            contexts.append(RunContext(options=OPTIONS, _layout=layout, **hooks))
            try:
                return function(contexts[0], *arguments)
            except jax.errors.InconclusiveDimensionOperation as error:  # outside any layer
                raise MODEL.error(f"{_NOT_TRACEABLE}: {error}") from error

        jaxpr, shapes = jax.make_jaxpr(with_context, return_shape=True)(self.params, *types)
        graph, shared = Graph(namer.origins, layout.time_axis is None), contexts.pop()._call
        params = list(map(graph.constant, jax.tree.leaves(self.params), jaxpr.in_avals))
        inputs = list(map(new_var, jaxpr.in_avals[len(params) :]))
        outputs = jax.tree.unflatten(
            jax.tree.structure(shapes), graph.inline(jaxpr, params + inputs, MODEL)
        )
        messages = [message for message, _ in shared.requirements]
        return Traced(graph, inputs, outputs, shared.input_checks, messages, shared.refusals)


def _nan_unless(is_met: Array, y: Sequence) -> Sequence:
    return Sequence(nan_unless(is_met[None], y.values), y.time)


class _Namer:
    """Runs in the place of each layer's `apply`, so that its operations and errors name it."""

    def __init__(self, apply: Apply):
        self.origins: list[Origin] = []
        self._apply, self._num_checks = apply, 0

    def __call__(self, layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Any) -> PyTree:
        checks, requirements = ctx._call.input_checks, ctx._call.requirements
        has_check, self._num_checks = len(checks) > self._num_checks, len(checks)
        origin = Origin(
            ctx.name_of(layer), layer, layer.mixes_steps is None and not has_state(state)
        )
        num_requirements, scope = len(requirements), f"{LAYER_SCOPE}{len(self.origins)}"
        self.origins.append(origin)
        try:
            with jax.named_scope(scope), refusing_comparisons(layer):
                result = self._apply(layer, params, state, xs, ctx)
        except Refusal:
            raise
        except Exception as error:
            raise origin.error(f"{_NOT_TRACEABLE}: {error}") from error
        if has_check and isinstance(layer, Embedding):  # its ids are checked before the call
            del requirements[num_requirements:]
        return result
