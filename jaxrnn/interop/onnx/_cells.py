"""Exports the classic cells as ONNX's recurrent operators.

While the model is traced, such a cell is one primitive in the place of its loop.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.masks import flip_time
from jaxrnn._inference.graph import Operation, typed
from jaxrnn._loop.program import Var
from jaxrnn.activations import Clipped, parse
from jaxrnn.interop._assemble import gate_order, reordered, two_biases
from jaxrnn.interop._places import lacked_setting, normalized
from jaxrnn.interop.onnx._operators import FUNCTIONS, OPERATORS
from jaxrnn.interop.onnx._translation import Translator
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.recurrent import GRU, LSTM

_KINDS = {operator.cell: kind for kind, operator in OPERATORS.items()}

cell_p = Primitive("recurrent_cell")
cell_p.multiple_results = True
cell_p.def_abstract_eval(lambda *_, types, **__: types)


def apply(layer: Any, params: PyTree, state: PyTree, xs: Any, ctx: Any) -> PyTree:
    """What the exporter traces in the place of `layer.apply`."""
    if isinstance(layer, Conv1D):  # all its windows at once are faster than a `Scan`
        ctx = ctx.replace(options=dataclasses.replace(ctx.options, backend="xla"))
    # Lengths can stand only for the caller's mask, and the primitive has no rule for `vmap`.
    history, is_outermost = ctx._time.history, get_opaque_trace_state() == ctx._call.trace
    is_plain = is_outermost and object not in map(type, history) and getattr(xs, "ndim", 0) == 3
    if not (is_plain and _attributes(layer) and xs.dtype == params["w_x"].dtype):
        return layer.apply(params, state, xs, ctx)
    is_flipped, (states, structure) = history.count("flipped") % 2 == 1, jax.tree.flatten(state)
    sequences = jax.tree.leaves(flip_time((xs, ctx.mask)) if is_flipped else (xs, ctx.mask))
    shapes = (*xs.shape[:2], layer.hidden_size), *(leaf.shape for leaf in states)
    ys, *states = cell_p.bind(
        *states,
        *params.values(),
        *sequences,
        cell=normalized(layer),
        names=tuple(params),
        reverse=ctx._reverse != is_flipped,
        types=tuple(typed(shape, xs.dtype) for shape in shapes),
    )
    return jax.tree.unflatten(structure, states), flip_time(ys) if is_flipped else ys


def _sequences(op: Operation) -> list[Var]:
    """Its input, and its mask if it has one."""
    return list(op.inputs[len(op.outputs) - 1 + len(op.params["names"]) :])


class CellWriter:
    """`lengths` has the name of the lengths behind each mask for which that is known."""

    def __init__(self, translator: Translator, ops: list[Operation], lengths: dict[Var, str]):
        self._translator, self._op, self._lengths = translator, translator.op, lengths
        self._parts: dict[Var, tuple[str, int, int]] = {}
        self._pairs: dict[Operation, tuple[list[Operation], Operation]] = {}
        self.written: set[Operation] = set()
        cells = {op.outputs[0]: op for op in ops if op.primitive is cell_p}
        for join in (op for op in ops if op.name == "concatenate" and op.params["dimension"] == 2):
            pair = [cells[var] for var in join.inputs if var in cells]
            is_new = len(join.inputs) == 2 and self._pairs.keys().isdisjoint(pair)
            if is_new and _are_two_directions(pair, ops):
                self._pairs |= dict.fromkeys(pair, (pair, join))

    def unstack(self, name: str, states: list[Var]) -> None:
        """Makes these the parts of the array `[D, B, H]`."""
        for number, var in enumerate(states):
            self._translator.bind(var, self._op("Gather", name, np.int64(number)))
            self._parts[var] = name, number, len(states)

    def stacked(self, states: list[Var]) -> str:
        name = self._parts.get(states[0], [""])[0]
        if [*map(self._parts.get, states)] == [(name, i, len(states)) for i in range(len(states))]:
            return name
        parts = (self._op("Unsqueeze", self._translator[var], [0]) for var in states)
        return self._op("Concat", *parts, axis=0)

    def write(self, first: Operation) -> None:
        translator, op, cell = self._translator, self._op, first.params["cell"]
        kind, (directions, join) = _KINDS[type(cell)], self._pairs.get(first, ([first], first))
        x, *masks = _sequences(first)
        lengths = self._lengths_of(masks[0]) if masks else ""
        starts = [[own.inputs[i] for own in directions] for i in range(len(first.outputs) - 1)]
        is_zero = not any(
            np.any(translator.graph.constants.get(var, 1)) for own in starts for var in own
        )
        states = [""] * 2 if is_zero else [*map(self.stacked, starts), ""][:2]
        w, r, b, *peepholes = _weights(cell, list(map(self._params, directions)))
        inputs = [translator[x], w, r, b, lengths, *states, *peepholes]
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs.pop()
        attributes = _attributes(cell)
        attributes |= {k: v * len(directions) for k, v in attributes.items() if isinstance(v, list)}
        way = "reverse" if first.params["reverse"] else "forward"
        attributes["direction"] = "bidirectional" if len(directions) == 2 else way
        y, *ends = translator.builder.node(kind, inputs, len(first.outputs), **attributes)

        for number, own in enumerate(directions):
            translator.bind(own.outputs[0], op("Gather", y, np.int64(number), axis=1))
        if len(directions) == 1:
            translator.bind(first.outputs[0], op("Squeeze", y, [1]))
        else:
            both = op("Transpose", y, perm=[0, 2, 1, 3])
            translator.bind(join.outputs[0], op("Reshape", both, [0, 0, 2 * cell.hidden_size]))
        for i, (end, start) in enumerate(zip(ends, states, strict=False), 1):
            if lengths and start:  # onnxruntime would give zeros for a row with no steps
                has_steps = op("Unsqueeze", op("Greater", lengths, np.int32(0)), [0, 2])
                end = op("Where", has_steps, end, start)
            self.unstack(end, [own.outputs[i] for own in directions])
        self.written.update([*directions, join])

    def _lengths_of(self, mask: Var) -> str:
        if mask in self._lengths:
            return self._lengths[mask]
        flags = self._translator.builder.cast(self._translator[mask], np.int32)
        return self._op("ReduceSum", flags, [0], keepdims=0)

    def _params(self, op: Operation) -> dict[str, np.ndarray]:
        variables = dict(zip(op.params["names"], op.inputs[len(op.outputs) - 1 :], strict=False))
        if not set(variables.values()) <= (constants := self._translator.graph.constants).keys():
            raise op.origin.error("its weights depend on the input")
        return {name: constants[var] for name, var in variables.items()}


def _are_two_directions(pair: list[Operation], ops: list[Operation]) -> bool:
    """Whether one operator can run both, where the first of them stands."""
    if [op.params["reverse"] for op in pair] != [False, True]:
        return False
    first, second = sorted(map(ops.index, pair))
    later = {var for op in ops[first:second] for var in op.outputs}
    is_alike = len({(op.params["cell"], *_sequences(op)) for op in pair}) == 1
    return is_alike and later.isdisjoint(ops[second].inputs)


def _weights(cell: Any, params: list[dict[str, np.ndarray]]) -> list[Any]:
    def theirs(array: np.ndarray) -> np.ndarray:
        return reordered(array, gate_order(cell), OPERATORS[_KINDS[type(cell)]].order)

    w, r = (np.stack([theirs(p[key]).T for p in params]) for key in ("w_x", "w_h"))
    b = np.stack([np.hstack([*map(theirs, two_biases(p))]) for p in params]) if cell.bias else ""
    if not getattr(cell, "peepholes", False):
        return [w, r, b]
    return [w, r, b, np.stack([np.hstack([p["p_i"], p["p_o"], p["p_f"]]) for p in params])]


def _attributes(cell: Any) -> dict[str, Any]:
    """Those of the cell's operator, for one direction. There are none if no operator fits."""
    settings = {"projection_size": (None,), "cell_clip": (None,), "layer_norm": (False,)}
    if type(cell) not in _KINDS or lacked_setting(cell, peepholes=(False, True), **settings):
        return {}
    cell = normalized(cell)
    attributes: dict[str, Any] = {"hidden_size": int(cell.hidden_size)}
    chosen: list[Any] = [getattr(cell, "activation", None)]
    if isinstance(cell, LSTM):
        i, f, g, o = cell.gate_activations
        if not i == f == o:
            return {}
        chosen = [i, g]
    elif isinstance(cell, GRU):
        chosen = [cell.gate_activation, cell.activation]
        attributes["linear_before_reset"] = int(cell.reset_after)
    if all(isinstance(own, Clipped) and own.limit == chosen[0].limit for own in chosen):
        attributes["clip"], chosen = float(chosen[0].limit), [own.activation for own in chosen]
    chosen += [cell.output_activation] if isinstance(cell, LSTM) else []
    functions = list(map(_function, chosen))
    if None in functions:
        return {}
    names, constants = zip(*functions, strict=True)
    for which, name in enumerate(("activation_alpha", "activation_beta")):
        if values := [own[which] for own in constants if which < len(own)]:
            attributes[name] = values
    return attributes | {"activations": list(names)}


def _function(activation: Any) -> Any:
    if callable(activation):
        return None
    ours, constants = parse(("linear", 1, 0) if activation == "none" else activation)
    for name, function in FUNCTIONS.items():
        count = len(function.defaults)
        is_same = (ours, tuple(constants[count:])) == (function.ours, function.fixed)
        # Inside these operators, onnxruntime's Softplus overflows from 89 on.
        if is_same and name != "Softplus":
            return name, constants[:count]
    return None
