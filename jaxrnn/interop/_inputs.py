"""Finds the types of a model's inputs from its params, since the exporters take no example."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import as_arrays, name_at
from jaxrnn._inference.graph import typed
from jaxrnn._inference.sizes import evaluator, is_symbolic
from jaxrnn._model import Context, Layer, Node, functions
from jaxrnn._model.containers import runs_by_wiring, wiring_of
from jaxrnn._model.params import input_width
from jaxrnn._model.wiring import MERGES, context_of, edges, params_of, walk
from jaxrnn.interop._assemble import widened
from jaxrnn.storage._fit import check_fit

_IDS = "ids"


def exported(model: Layer, params: PyTree) -> tuple[PyTree, PyTree]:
    """Copies of the params in one dtype, and the type of one step of one row of the input.

    The dtype is float32, unless `apply` would compute in float64. An input is token ids, or has one
    feature axis, whose size is symbolic if nothing fixes it.
    """
    arrays = jax.tree.map_with_path(
        lambda path, leaf: widened(leaf, name_at("params", path)), as_arrays(params, "params")
    )
    dtypes = {array.dtype for array in jax.tree.leaves(arrays)}
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *dtypes))
    check_fit(model, params := jax.tree.map(lambda array: array.astype(dtype), arrays))
    return params, _Solver(_input_names(model), dtype).solve(model, params)


def check_runs(model: Layer, params: PyTree, x: PyTree) -> None:
    """Raises what `apply` would."""
    _output(model, params, x)


class _Learned(Exception):
    """Something more is known about an input, so the walk starts again."""


class _Solver:
    """Walks the graph with symbolic widths, until no layer tells it anything new."""

    def __init__(self, names: list[str], dtype: Any):
        self._names, self._dtype = names, dtype
        symbols = jax.export.symbolic_shape(", ".join(f"width_{i}_" for i in range(len(names))))
        self._symbols: dict[str, Any] = {str(symbol): symbol for symbol in symbols}
        self._widths: list[Any] = list(symbols)  # each is `_IDS`, a number, or an expression

    def solve(self, model: Layer, params: PyTree) -> PyTree:
        while True:
            scope = jax.export.SymbolicScope([f"{n} >= 1" for n in self._widths if is_symbolic(n)])
            types = [self._type(str(width), scope) for width in self._widths]
            x = types[0] if self._names == ["input"] else dict(zip(self._names, types, strict=True))
            with contextlib.suppress(_Learned):
                if any(is_symbolic(size) for one in types for size in one.shape):
                    self._visit(model, params, x, Context())
                return x

    def _type(self, width: str, scope: Any = None) -> Any:
        if width == _IDS:
            return typed((), np.dtype(np.int32))
        return typed(jax.export.symbolic_shape(width, scope=scope), self._dtype)

    def _visit(self, layer: Any, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        if not runs_by_wiring(layer):
            return self._leaf(layer, params, x, ctx.name_of(layer))
        wiring = layer.wiring()

        def visit(label: str, node: Node, x: PyTree) -> PyTree:
            own = params_of(wiring, label, params, None, ctx)
            return self._visit(node.layer, own, x, context_of(wiring, label, ctx))

        ys = walk(wiring, x, visit, ctx.name_of(layer))
        join = graph.Function(MERGES["concat"]) if wiring.merge == "concat" else graph.Add()
        return self._leaf(join, {}, ys, ctx.name_of(layer)) if wiring.merge else ys

    def _leaf(self, layer: Layer, params: PyTree, x: PyTree, name: str) -> PyTree:
        if isinstance(layer, graph.Constant):
            raise ValueError(
                f"an export takes no constants: make {layer.name!r} an input for {name}"
            )
        widths = [leaf.shape[-1] for leaf in jax.tree.leaves(x) if leaf.shape]
        unknown = next(filter(is_symbolic, widths), None)
        if unknown is not None:
            if (rank := layer.input_rank() or 0) > 1:
                raise ValueError(f"an export's input has one feature axis, but {name} takes {rank}")
            if layer.input_rank() == 0:
                self._learn(unknown, _IDS)
            elif layer.declare_params(1) and layer._declares_all_params:
                self._learn(unknown, input_width(layer.declare_params, params))
            elif isinstance(layer, graph.Split) and isinstance(layer.sections, tuple):
                self._learn(unknown, sum(layer.sections))
            elif layer.keeps_features and (others := [n for n in widths if n not in (1, unknown)]):
                self._learn(unknown, others[0])
        with contextlib.suppress(Exception) if unknown is not None else contextlib.nullcontext():
            return _output(layer, params, x)

        def fits(width: Any) -> bool:
            with contextlib.suppress(Exception):  # a user's layer may fail in any way
                given = self._type(str(width))
                _output(
                    layer, params, jax.tree.map(lambda a: given if unknown in a.shape else a, x)
                )
                return True
            return False

        sizes = sorted({size for leaf in jax.tree.leaves(params) for size in leaf.shape})
        if len(fitting := list(filter(fits, sizes)) or list(filter(fits, [_IDS]))) == 1:
            self._learn(unknown, fitting[0])
        raise ValueError(f"in an export, the width of the input of {name} is not known")

    def _learn(self, unknown: Any, width: Any) -> None:
        """Solves `unknown == width` for one symbol. It returns only if that is not possible."""
        symbol = [name for name in self._symbols if name in str(unknown)][-1]

        def with_value(size: Any, value: Any) -> Any:
            return evaluator(size)(self._symbols | {symbol: value})

        if width == _IDS:
            if str(unknown) != symbol:
                return
            self._widths = [_IDS if str(own) == symbol else own for own in self._widths]
            raise _Learned
        rest, target = with_value(unknown, 0), evaluator(width)(self._symbols)
        value = (target - rest) // (with_value(unknown, 1) - rest)
        if symbol in str(value) or (not is_symbolic(value) and value < 1):
            return
        self._widths = [with_value(own, value) for own in self._widths]
        raise _Learned


def _output(layer: Layer, params: PyTree, x: PyTree) -> PyTree:
    """The type of one step of one row of the layer's output."""
    xs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, 1, *leaf.shape), leaf.dtype), x)
    ys = jax.eval_shape(
        lambda xs: functions.apply(layer, params, xs, batch_rank=1, time_major=True)[1], xs
    )
    return jax.tree.map(lambda y: typed(y.shape[2:], y.dtype), ys)


def _input_names(model: Layer) -> list[str]:
    if not runs_by_wiring(model) or (wiring := wiring_of(model)) is None:
        return ["input"]
    names = []
    for reader, into in edges(wiring).items():
        if reader is not None and wiring.nodes[reader].sources is None:
            names += _input_names(wiring.nodes[reader].layer)
        else:
            names += [edge.source for edge in into if edge.label is None]
    if nested := [name for name in names if name.endswith("]")]:
        raise ValueError(f"an export takes one array for each input, but the graph reads {nested}")
    return list(dict.fromkeys(names))
