"""Exports a model to ONNX, from the jaxpr of `apply`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn._inference.graph import Refusal
from jaxrnn._inference.sizes import ROWS, STEPS, is_symbolic
from jaxrnn._inference.tracing import Tracer
from jaxrnn._loop.program import Var
from jaxrnn._model import Layer
from jaxrnn.interop._inputs import check_runs, exported
from jaxrnn.interop._places import by_layer, other_states, recurrent_cells, state_at
from jaxrnn.interop.onnx import _cells
from jaxrnn.interop.onnx._builder import Builder
from jaxrnn.interop.onnx._translation import Translator


def to_onnx(
    model: Layer,
    params: PyTree,
    *,
    lengths: bool = False,
    state: bool = False,
    last_output: bool = False,
) -> Any:
    """Exports an ONNX model, of opset 17, that computes what `apply` does without a key.

    Args:
        model: any layer whose inputs are token ids or have one feature axis. An `LSTM`, `GRU` or
            `Elman` becomes ONNX's own operator where that fits, and any other loop a `Scan`.
        params: its params. The export is float32, so for half precision it matches `apply` on the
            params cast to float32. In JAX's 64-bit mode, any float64 param makes it float64, which
            onnxruntime's LSTM cannot run.
        lengths: add the int32 input `lengths [B]`, for padded batches. A mask with gaps and
            `reset` cannot be exported.
        state: add the inputs `h_0`, `c_0`, `h_1`, ... and the outputs `new_h_0`, `new_c_0`, ...,
            for streaming, each `[D, B, H]`. After them come `state_0`, ... and `new_state_0`, ...,
            each `[B, ...]`, for layers that are no `LSTM`, `GRU` or `Elman`.
            `state_to("onnx", ...)` gives them all. Without them, every call starts afresh. A row
            gives NaN if a strided `Conv1D` or a `Pool1D` cannot continue from its state.
        last_output: give `y [B, O]`, as `last_output` does, in the place of `ys`.

    Returns:
        An `onnx.ModelProto` from `xs [T, B, I]`, or int64 token ids `[T, B]`, to `ys [T, B, O]`,
            with T and B dynamic. A graph's named inputs and outputs keep their names, and a tuple
            of outputs is `ys_0`, `ys_1`, ...

    Raises:
        ValueError: for an operation that cannot be written, and for weights of more than 2 GB. It
            names the layer and the cause.

    Examples:
        >>> params = rnn.init(rnn.LSTM(8), jax.random.key(0), jnp.ones((5, 3)))
        >>> exported = rnn.interop.to_onnx(rnn.LSTM(8), params, state=True)
        >>> [given.name for given in exported.graph.input]
        ['xs', 'h_0', 'c_0']
    """
    require("onnx")
    for name, flag in ("lengths", lengths), ("state", state), ("last_output", last_output):
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be True or False: the exported model takes the values")
    params, x = exported(model, params)
    try:
        return _Writer(Tracer(model, params, x, _cells.apply), lengths, state).model(last_output)
    except Refusal as error:
        refusal = error.by("to_onnx")
    check_runs(model, params, x)
    raise refusal


class _Writer:
    def __init__(self, tracer: Tracer, has_lengths: bool, has_state: bool):
        self._traced = traced = tracer.sequences(
            int(has_lengths), is_exported=True, has_state=has_state
        )
        self._builder = builder = Builder()
        self._translator = translator = Translator(builder, traced.graph)
        inputs, op = iter(traced.inputs), builder.op
        xs = jax.tree.map(lambda _: next(inputs), tracer.x)
        for name, var in _named(xs, "xs"):
            is_ids = var.type.dtype.kind == "i"
            builder.input(name, np.int64 if is_ids else var.type.dtype, _declared(var))
            clamped = op("Clip", name, *(np.int64(n) for n in (-(2**31), 2**31 - 1)))
            translator.bind(var, builder.cast(clamped, var.type.dtype) if is_ids else name)
            for axis, size in enumerate(var.type.shape):
                translator.symbols.setdefault(
                    str(size), op("Shape", name, start=axis, end=axis + 1)
                )
        self._lengths: dict[Var, str] = {}
        if has_lengths:
            lengths = self._lengths[traced.inputs[-1]] = builder.input("lengths", np.int32, ["B"])
            count = op("Squeeze", translator.symbols[STEPS])
            steps = op("Unsqueeze", op("Range", np.int64(0), count, np.int64(1)), [1])
            translator.bind(traced.inputs[-1], op("Less", steps, builder.cast(lengths, np.int64)))
        self._old_states, self._new_states = [], []
        if has_state:
            structure = jax.tree.structure(tracer.initial_state)
            old = jax.tree.map(lambda _: next(inputs), tracer.initial_state)
            new = jax.tree.unflatten(structure, traced.outputs.state)
            self._old_states, self._new_states = (_grouped(tracer.model, own) for own in (old, new))

    def model(self, last_output: bool) -> Any:
        builder, translator, traced = self._builder, self._translator, self._traced
        if last_output and traced.why_no_last_output:
            raise ValueError(traced.why_no_last_output)
        outputs = (
            _named(traced.outputs.last, "y") if last_output else _named(traced.outputs.ys, "ys")
        )
        ops = traced.graph.needed(
            jax.tree.leaves(([var for _, var in outputs], [v for _, v in self._new_states]))
        )
        cells = _cells.CellWriter(translator, ops, self._lengths)
        for name, own in self._old_states:
            builder.input(name, *_state_type(own))
            cells.unstack(name, own) if isinstance(own, list) else translator.bind(own, name)
        for op in ops:
            if op not in cells.written:
                cells.write(op) if op.primitive is _cells.cell_p else translator.add(op)
        for name, var in outputs:
            builder.output(name, translator[var], var.type.dtype, _declared(var))
        for name, own in self._new_states:
            value = cells.stacked(own) if isinstance(own, list) else translator[own]
            builder.output(f"new_{name}", value, *_state_type(own))
        return builder.model()


def _grouped(model: Layer, state: PyTree) -> list[tuple[str, Any]]:
    """The state's variables by name, in the order of `state_to`. A cell has a list of them."""
    named: list[tuple[str, Any]] = []
    for number, places in enumerate(by_layer(list(recurrent_cells(model, skips_others=True)))):
        parts = zip(*(jax.tree.leaves(state_at(place, state)) for place in places), strict=True)
        named += [(f"{part}_{number}", list(own)) for part, own in zip("hc", parts, strict=False)]
    others = other_states(model, state)
    if len(jax.tree.leaves(([own for _, own in named], others))) != len(jax.tree.leaves(state)):
        raise ValueError(
            "with state=True, a container must keep its state under its layers' labels"
        )
    return named + [(f"state_{number}", var) for number, var in enumerate(others)]


def _state_type(own: Any) -> tuple[Any, list[Any]]:
    if isinstance(own, list):
        return own[0].type.dtype, [len(own), *_declared(own[0])]
    return own.type.dtype, _declared(own)


def _declared(var: Var) -> list[Any]:
    return [{STEPS: "T", ROWS: "B"}.get(str(n)) if is_symbolic(n) else n for n in var.type.shape]


def _named(tree: Any, default: str) -> list[tuple[str, Var]]:
    named = []
    for path, value in jax.tree.leaves_with_path(tree):
        parts = [str(getattr(key, "key", getattr(key, "idx", ""))) for key in path]
        named.append(("_".join(parts if isinstance(tree, Mapping) else [default, *parts]), value))
    return named
