"""Flattens a model into a list of steps, which each exporter translates."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import as_arrays, describe, name_at
from jaxrnn.activations import parse, written_out
from jaxrnn.graph._wiring import look_up, map_sources, sources_of
from jaxrnn.graph.model import Graph
from jaxrnn.interop._assemble import widened
from jaxrnn.interop._places import Classic, Place, by_layer, recurrent_cells, state_sizes
from jaxrnn.layers import verbs
from jaxrnn.layers._params import check_params
from jaxrnn.layers._running import changes_time
from jaxrnn.layers.base import Layer, Wrapper, check_is_layer
from jaxrnn.layers.context import Context
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm
from jaxrnn.layers.pooling import Pool1D
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.stochastic import Dropout, WeightDrop
from jaxrnn.layers.tied import Tied
from jaxrnn.stack import Bidirectional, Residual, Reverse, Stack
from jaxrnn.storage._fit import check_fit
from jaxrnn.summaries.rows import wiring_of

_JOINS = {graph.Concatenate: "concat", graph.Add: "sum", graph.Multiply: "mul"}
_LEAVES = LSTM, GRU, Elman, Dense, Embedding, LayerNorm, Dropout, graph.Split, graph.Identity
_CONTAINERS = Stack, Graph, Bidirectional, Reverse, Residual, Tied, WeightDrop, Wrapper


@dataclasses.dataclass(eq=False)
class Value:
    """An array `[T, B, width]`, or token ids `[T, B]`. An input's readers show which it is."""

    width: int | None = None
    is_ids: bool = False


class Step(NamedTuple):
    layer: Layer | str  # a string is a join: "concat", "sum", "mul" or "mean"
    name: str
    sources: tuple[Value, ...]
    results: tuple[Value, ...]
    params: tuple[dict[str, np.ndarray], ...] = ()  # a cell has two if it reads both ways
    reverse: bool = False
    place: Any = None  # of a classic cell's state: its layer, and its first direction


class Program:
    """Cells are in one spelling, so that those which compute the same are equal.

    Params are copies in one `dtype`, and two steps hold the same array only if they share weights.
    """

    def __init__(self, model: Layer, params: PyTree, target: str, takes_any_step: bool = False):
        check_is_layer(model, "model")
        self.target, self._takes_any_step = target, takes_any_step
        self._check_kinds(model, Context())
        params, self.dtype = _in_one_dtype(params)
        check_fit(model, params, Context())
        self.steps: list[Step] = []
        self.layers: list[list[Place]] = by_layer(list(recurrent_cells(model, skips_others=True)))
        self._places = {
            place.path: (number, direction)
            for number, places in enumerate(self.layers)
            for direction, place in enumerate(places)
        }
        names = _input_names(model)
        self.inputs = Value() if names == ["input"] else {name: Value() for name in names}
        self.outputs = self._add(model, params, self.inputs, Context(), reverse=False)

    def _check_kinds(self, layer: Layer, ctx: Context) -> None:
        if type(layer) not in (*_LEAVES, *_CONTAINERS, *_JOINS):
            if self._takes_any_step and not layer._holds_others:
                return
            raise ValueError(f"{self.target} has nothing like {ctx.name_of(layer)}")
        if getattr(layer, "axis", -1) not in (-1, 0):
            raise ValueError(f"{ctx.name_of(layer)} has an axis that an export's features lack")
        if isinstance(layer, Wrapper):
            self._check_kinds(layer.layer, ctx)
        else:
            for label, inner in layer.children().items():
                self._check_kinds(inner, ctx.child(label))

    def _add(self, layer: Any, params: PyTree, x: Any, ctx: Context, reverse: bool) -> Any:
        def inner(label: str, layer: Layer, x: Any, owner: str | None = None) -> Any:
            own = params.get(label if owner is None else owner, {})
            return self._add(layer, own, x, ctx.child(label), reverse)

        name = ctx.name_of(layer)
        match layer if type(layer) in (*_LEAVES, *_CONTAINERS, *_JOINS) else None:
            case Stack():
                for label, part in layer.layers:
                    x = inner(label, part, x)
                return x
            case Graph():
                values = dict(x) if isinstance(x, Mapping) else {"input": x}
                layer._check_inputs(list(values), ctx)
                for label, node in layer._wired.nodes.items():
                    read = map_sources(lambda s: look_up(s, values), sources_of(layer.nodes[label]))
                    values[label] = inner(label, node.layer, read, node.owner)
                return map_sources(lambda source: look_up(source, values), layer.output)
            case Reverse():
                return self._add(layer.layer, params, x, ctx, not reverse)
            case Residual():
                return self._join("sum", name, (x, self._add(layer.layer, params, x, ctx, reverse)))
            case Wrapper():
                return self._add(layer.layer, params, x, ctx, reverse)
            case Tied(embedding, body):
                x = inner("body", body, inner("embedding", embedding, x))
                head = {"w": params["embedding"]["table"].T, "b": params["b"]}
                return self._leaf(Dense(len(head["b"])), (head,), x, ctx, reverse)
            case Bidirectional(forward, backward):
                is_one = type(forward) in (LSTM, GRU, Elman) and _plain(forward) == _plain(backward)
                if is_one and layer.merge == "concat" and not reverse:
                    both = params["forward"], params["backward"]
                    return self._leaf(forward, both, x, ctx.child("forward"), reverse)
                ways = inner("forward", forward, x), inner("backward", Reverse(backward), x)
                return self._join(layer.merge, name, ways)
            case graph.Identity():
                return x
            case graph.Concatenate() | graph.Add() | graph.Multiply():
                return self._join(_JOINS[type(layer)], name, x if isinstance(x, tuple) else (x,))
        return self._leaf(layer, (params,), x, ctx, reverse)

    def _join(self, how: str, name: str, sources: tuple[Any, ...]) -> Value:
        widths = [self._floats(source, name).width for source in sources]
        known = [width for width in widths if width is not None]
        if how != "concat" and len(set(known) - {1}) > 1:
            raise ValueError(f"{name} cannot join arrays of the widths {known}")
        result = Value((sum if how == "concat" else max)(known) if known == widths else None)
        self.steps.append(Step(how, name, sources, (result,)))
        return result

    def _floats(self, x: Any, name: str) -> Value:
        if not isinstance(x, Value) or x.is_ids:
            found = "token ids" if isinstance(x, Value) else describe(x)
            raise ValueError(f"in an export, {name} takes one array of floats, but gets {found}")
        return x

    def _leaf(
        self, layer: Any, params: tuple[Any, ...], x: Any, ctx: Context, reverse: bool
    ) -> Any:
        name = ctx.name_of(layer)
        if reverse and changes_time(layer):
            raise ValueError(f"a reversed run cannot go with {name}, which changes the time axis")
        if type(layer) not in (*_LEAVES, Conv1D, Pool1D):
            return self._any_step(layer, params[0], x, ctx, reverse)
        if isinstance(layer, Embedding):
            if not isinstance(x, Value) or any(x in s.results for s in self.steps) or x.width:
                raise ValueError(f"in an export, {name} must read token ids that are an input")
            x.is_ids = True
        elif isinstance(layer, Dense | LayerNorm | Classic | Conv1D):
            width = check_params(layer, params[0], None, ctx, [])
            if self._floats(x, name).width not in (None, width):
                raise ValueError(f"{name} expects {width} input features, but gets {x.width}")
            x.width = width

        widths: tuple[int | None, ...]
        if isinstance(layer, graph.Split):
            widths = _sections(layer, self._floats(x, name).width, name)
        elif isinstance(layer, Classic):
            widths = (len(params) * state_sizes(layer)[0],)
        elif isinstance(layer, Dense | Embedding | Conv1D):
            widths = (layer.size,)
        else:
            widths = (self._floats(x, name).width,)
        results = tuple(map(Value, widths))
        place = self._places.get(ctx._path)
        self.steps.append(Step(_plain(layer), name, (x,), results, params, reverse, place))
        return results if isinstance(layer, graph.Split) else results[0]

    def _any_step(self, layer: Layer, params: PyTree, x: Any, ctx: Context, reverse: bool) -> Value:
        """Its step shows its widths. An input's is one of the sizes in the params."""
        name = ctx.name_of(layer)
        sources = tuple(self._floats(one, name) for one in (x if isinstance(x, tuple) else (x,)))

        def output(widths: list[Any]) -> Any:
            xs = [jax.ShapeDtypeStruct((2, width), self.dtype) for width in widths]
            run = functools.partial(verbs.step, layer, params, None, batch_rank=1)
            return jax.eval_shape(run, tuple(xs) if isinstance(x, tuple) else xs[0])[1]

        def fits(width: int) -> bool:
            with contextlib.suppress(ValueError, TypeError):
                return output([width]) is not None
            return False

        if len(sources) == 1 and sources[0].width is None:
            sizes = sorted({size for leaf in jax.tree.leaves(params) for size in leaf.shape})
            fitting = list(filter(fits, sizes))
            sources[0].width = fitting[0] if len(fitting) == 1 else None
        if None in (widths := [source.width for source in sources]):
            raise ValueError(f"in an export, the width of the input of {name} is not known")
        try:
            y = output(widths)
        except ValueError as error:
            raise ValueError(f"{self.target} cannot run {name}: {error}") from None
        if getattr(y, "ndim", 0) != 2 or y.dtype != self.dtype:
            raise ValueError(f"in an export, {name} must give one feature axis of floats")
        result, place = Value(y.shape[1]), self._places.get(ctx._path)
        self.steps.append(Step(layer, name, sources, (result,), (params,), reverse, place))
        return result


def _in_one_dtype(params: PyTree) -> tuple[PyTree, np.dtype]:
    """float32, unless `apply` would compute in float64: NumPy's float64 alone does not make it."""
    arrays = jax.tree.map_with_path(
        lambda path, leaf: widened(leaf, name_at("params", path)), as_arrays(params, "params")
    )
    dtypes = {array.dtype for array in jax.tree.leaves(arrays)}
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *dtypes))
    return jax.tree.map(lambda array: array.astype(dtype), arrays), dtype


def _plain(layer: Any) -> Any:
    names = "activation", "gate_activation", "output_activation"
    changes: dict[str, Any] = {
        n: written_out(getattr(layer, n)) for n in names if hasattr(layer, n)
    }
    if isinstance(layer, LSTM):
        changes |= {"gate_activations": tuple(map(written_out, layer.gate_activations))}
        changes |= {"forget_bias": 1.0}
    return dataclasses.replace(layer, **changes) if changes else layer


def _sections(split: graph.Split, width: int | None, name: str) -> tuple[int, ...]:
    if width is not None:
        return split._lengths(width)
    if not isinstance(split.sections, tuple):
        raise ValueError(f"{name} cuts an input of unknown width: give its sections as lengths")
    return split.sections


def _input_names(model: Layer) -> list[str]:
    if (wiring := wiring_of(model)) is None:
        return ["input"]
    if isinstance(model, Wrapper):
        return _input_names(model.layer)
    readers = [node for node in wiring.nodes.values() if node.sources[0].label is None]
    if not isinstance(model, Graph):
        return list(dict.fromkeys(name for node in readers for name in _input_names(node.layer)))
    sources = [*(s for node in wiring.nodes.values() for s in node.sources), *wiring.outputs]
    names = list(dict.fromkeys(source.text for source in sources if source.label is None))
    if nested := [name for name in names if name.endswith("]")]:
        raise ValueError(f"an export takes one array for each input, but the graph reads {nested}")
    return names


def require_settings(step: Step, target: str, **settings: tuple[Any, ...]) -> None:
    """Each keyword is an argument of the layer, with the values that `target` has."""
    for argument, allowed in settings.items():
        if (value := getattr(step.layer, argument, allowed[0])) not in allowed:
            raise ValueError(f"{target} cannot run {step.name}, which has {argument}={value!r}")


def has_activation(layer: Any) -> bool:
    """Whether the exporters know a layer's activation by name."""
    known = [getattr(jax.nn, name) for name in ("softmax", "log_softmax", "mish")]
    return not callable(layer.activation) or layer.activation in (*known, jax.numpy.exp)


def dense_activation(step: Step, target: str) -> tuple[str, list[float]]:
    """The name and the constants of what follows a step: its layer's activation, or "none"."""
    if not isinstance(step.layer, Dense | Conv1D):
        return parse(None)
    if not has_activation(step.layer):
        raise ValueError(
            f"{target} cannot run {step.name}, which has activation={step.layer.activation!r}"
        )
    activation = step.layer.activation
    return (activation.__name__, []) if callable(activation) else parse(activation)
