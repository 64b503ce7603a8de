"""Runs `apply` and `last_output` on any number of steps and rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._inference.graph import Operation, TimeLoop, is_local
from jaxrnn._inference.sizes import STEPS, is_symbolic, symbols_of
from jaxrnn._inference.tracing import Traced, Tracer
from jaxrnn._kernel.machine import Library
from jaxrnn._kernel.weights import Weights
from jaxrnn._model.protocol import why_not_step
from jaxrnn.compiled._arguments import Arguments
from jaxrnn.compiled._plan import Plan

_PLAIN, _MASK, _RESET = range(3)  # how many arrays of flags a plan takes


class _Variant(NamedTuple):
    plan: Plan
    num_flags: int
    messages: list[str]  # for the requirements, which are the plan's first results


class Sequences:
    """The plans of a model, and what its graph shows about it."""

    def __init__(self, tracer: Tracer, weights: Weights, library: Library):
        self.why_no_reset: str | None = None
        try:
            traces = {_RESET: tracer.sequences(_RESET)}
            applies = {_RESET: _variant(traces[_RESET], _RESET, False, weights, library)}
        except ValueError as error:
            self.why_no_reset, traces, applies = str(error), {_MASK: tracer.sequences(_MASK)}, {}
        (traced,) = traces.values()
        self.structure: Any
        ys, self.structure = jax.tree.flatten(traced.outputs.ys)
        ops = traced.graph.needed([*traced.outputs.state, *ys])
        # Masks and resets cost a kernel next to nothing, so one plan usually serves every call.
        # But windows over each row's real steps take gathers, which a call without them is spared.
        if any(op.name == "gather" and not is_local(op) for op in ops):
            traces |= {n: tracer.sequences(n) for n in (_PLAIN, _MASK) if n not in traces}
        applies |= {
            n: _variant(own, n, False, weights, library)
            for n, own in traces.items()
            if n not in applies
        }
        self._applies = _by_need(applies)
        self.why_no_last_output = traced.why_no_last_output
        if not self.why_no_last_output:
            wanted = {min(n for n in traces if n >= need) for need in (_PLAIN, _MASK)}
            self._lasts = _by_need(
                {n: _variant(traces[n], n, True, weights, library) for n in wanted}
            )

        self.y_types, self.input_checks = [y.type for y in ys], traced.input_checks
        self.kernels, self.has_requirements = self._applies[0].plan.kernels, bool(traced.messages)
        self.matrix_bytes = sum(kernel.matrix_bytes for kernel in self.kernels)
        self.is_per_position = not any(map(_mixes_positions, ops))
        reason = "reads other steps and has no state to remember them"
        unset = [op.origin.name for op in ops if op.origin.is_unset and _mixes_steps(op)]
        refusals = *traced.refusals, *(why_not_step(name, reason) for name in unset)
        self.why_no_step = next(iter(refusals), None)

    def apply(self, call: Arguments, state: list[np.ndarray]) -> tuple[list[Any], list[Any]]:
        """The arrays of the new state, and those of the outputs."""
        need = _RESET if call.reset is not None else int(call.mask is not None)
        if need >= len(self._applies):
            raise ValueError(self.why_no_reset)
        found, count = _run(self._applies, need, call, state, len(self.y_types)), len(self.y_types)
        ys, state = found[:count], found[count:]
        if not call.xs[0].shape[1]:
            ys, state = [y[:, :0] for y in ys], [x[:0] for x in state]
        if not len(call.xs[0]):
            pairs = zip(ys, self.y_types, strict=True)
            ys = [y[:0] if is_symbolic(y_type.shape[0]) else y for y, y_type in pairs]
        return state, ys

    def last_output(self, call: Arguments, state: list[np.ndarray]) -> list[np.ndarray]:
        if self.why_no_last_output:
            raise ValueError(self.why_no_last_output)
        found = _run(self._lasts, int(call.mask is not None), call, state, len(self.y_types))
        return found if call.xs[0].shape[1] else [y[:0] for y in found]


def _variant(
    traced: Traced, num_flags: int, is_last: bool, weights: Weights, library: Library
) -> _Variant:
    state, ys, last, requirements = traced.outputs
    outputs = jax.tree.leaves((requirements, last) if is_last else (requirements, ys, state))
    plan = Plan(traced.graph, traced.inputs, outputs, weights, library)
    return _Variant(plan, num_flags, traced.messages)


def _by_need(variants: dict[int, _Variant]) -> list[_Variant]:
    """For each number of flags that a call may have, the simplest variant that takes them."""
    return [variants[min(n for n in variants if n >= need)] for need in range(max(variants) + 1)]


def _run(
    variants: Sequence[_Variant], need: int, call: Arguments, state: list[np.ndarray], num_ys: int
) -> list[np.ndarray]:
    _, xs, mask, reset = call
    shape = xs[0].shape[:2]
    if 0 in shape:  # JAX has assumed at least one step and one row, so they are added, and masked
        shape, need = (max(shape[0], 1), max(shape[1], 1)), _MASK
        xs, mask, reset = [_zeros(shape, x, 2) for x in xs], np.zeros(shape, bool), None
        state = [x if len(x) else _zeros(shape[1:], x, 1) for x in state]
    plan, num_flags, messages = variants[need]
    flags = []
    if num_flags >= _MASK:
        flags.append(~np.zeros(shape, bool) if mask is None else mask)
    if num_flags >= _RESET:
        flags.append(np.zeros(shape, bool) if reset is None else reset)
    found, first = plan(shape[0], shape[1], [*xs, *state, *flags]), len(messages)
    for message, is_met in zip(messages, found, strict=False):
        if not is_met.all() and call.xs[0].shape[1]:
            raise ValueError(message)
    for i in range(first, first + num_ys):
        found[i] = found[i] if plan.is_fresh[i] else found[i].copy()
    return found[first:]


def _zeros(shape: tuple[int, ...], like: np.ndarray, rank: int) -> np.ndarray:
    return np.zeros((*shape, *like.shape[rank:]), like.dtype)


def _mixes_positions(op: Operation) -> bool:
    """Whether anything but a state carries a value from one step or row to another."""
    if isinstance(op, TimeLoop):
        return op.reverse
    return op.name == "dim_as_value" or (bool(_symbols_in(op)) and not is_local(op))


def _mixes_steps(op: Operation) -> bool:
    """Whether its result at a step depends on other steps, or on their number."""
    if isinstance(op, TimeLoop):
        return bool(op.state)
    if op.name == "iota":
        return _counts_steps(op.params["shape"][op.params["dimension"]])
    has_time = any(map(_counts_steps, [*_symbols_in(op), op.params.get("dim")]))
    return has_time and op.name != "reshape" and not is_local(op, _counts_steps)


def _counts_steps(size: Any) -> bool:
    return STEPS in str(size)


def _symbols_in(op: Operation) -> list[Any]:
    return [size for var in (*op.inputs, *op.outputs) for size in symbols_of(var.type.shape)]
