"""A jaxpr as a flat list of operations, with everything that is constant already computed.

A constant may have symbolic axes, along which it does not vary. Its array has size 1 there.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxrnn._core import host
from jaxrnn._core.checks import is_key
from jaxrnn._inference.numpy_rules import rule_for
from jaxrnn._inference.rewriting import body_of
from jaxrnn._inference.sizes import at_one_position, is_symbolic, symbols_of, with_ones
from jaxrnn._kernel.weights import is_uniform
from jaxrnn._loop.kernel.labels import signature
from jaxrnn._loop.kernel.primitives import IDENTITIES, RULES
from jaxrnn._loop.program import Kind, Op, Var, needed_ops

LOSSLESS_SCOPE = "jaxrnn_lossless"  # around a conversion that a later one may skip
LAYER_SCOPE = "jaxrnn_layer_"  # followed by the layer's number


class Refusal(ValueError):
    """Says which layer cannot be taken, and why."""

    def by(self, tool: str) -> ValueError:
        error = ValueError(f"{tool} cannot take {self}")
        error.__cause__ = self.__cause__
        return error


class Origin(NamedTuple):
    """The layer that an operation comes from."""

    name: str
    layer: Any = None
    is_unset: bool = False  # it has no state, and does not say whether it mixes steps

    def error(self, reason: Any) -> "Refusal":
        return Refusal(f"{self.name}: {reason}")


MODEL = Origin("the model")


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Op):
    origin: Origin = MODEL

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.eqn.params) if self.eqn else {}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TimeLoop(Operation):
    """Its outputs are the last state, and then a sequence for each of `y`."""

    body: list[Operation]
    state: dict[Var, Var]  # the step's variable for each of the outer ones
    x: dict[Var, Var]
    new_state: list[Var]
    y: list[Var]
    mask: Var | None
    num_steps: Any
    reverse: bool


def new_var(array_type: Any) -> Var:
    return Var(array_type, Kind.RECURRENT)


def is_local(op: Op, counts: Callable[[Any], bool] = is_symbolic) -> bool:
    """Whether it is one of the kernel's operations, and leaves each axis that counts alone.

    By default those are all the axes of steps and of rows.
    """
    if op.name not in RULES:
        return False
    labels, shape = signature(op), op.outputs[0].type.shape
    kept = {pair for pair in zip(labels.result, shape, strict=True) if counts(pair[1])}
    read = {
        pair
        for var, own in zip(op.inputs, labels.inputs, strict=True)
        for pair in zip(own, var.type.shape, strict=False)
        if counts(pair[1])
    }
    if any(label is None for label, _ in read):  # as along the indexed axis of a scatter
        return False
    return read <= kept if op.name == "broadcast_in_dim" else read == kept


class Graph:
    """If it `is_one_step`, all of it is for one kernel, and so its loops are unrolled."""

    def __init__(self, origins: Sequence[Origin], is_one_step: bool):
        self.ops: list[Operation] = []
        self.constants: dict[Var, Any] = {}
        self._origins = origins
        self._producers: dict[Var, Operation] = {}
        self._known: dict[Any, Sequence[Var]] = {}  # so that nothing is computed twice
        self._is_in_loop = is_one_step

    def needed(self, outputs: Iterable[Var]) -> list[Any]:
        return needed_ops(self.ops, outputs, ())

    def constant(self, value: Any, array_type: Any) -> Var:
        var = new_var(array_type)
        if not is_key(value):
            value = np.asarray(value).astype(array_type.dtype, copy=False)
            if not value.ndim:
                var = self._known.setdefault((array_type, value.tobytes()), [var])[0]
            value = np.broadcast_to(value, at_one_position(array_type.shape))
        self.constants[var] = value
        return var

    def inline(self, closed: ClosedJaxpr, arguments: Sequence[Var], origin: Origin) -> list[Var]:
        jaxpr = closed.jaxpr
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            # A copy, since the layer may change an array that it has closed over.
            variables[var] = self.constant(value if is_key(value) else np.array(value), var.aval)

        def read(atom: Any) -> Var:
            is_literal = isinstance(atom, Literal)
            return self.constant(np.array(atom.val), atom.aval) if is_literal else variables[atom]

        for eqn in jaxpr.eqns:
            outputs = self._add(eqn, list(map(read, eqn.invars)), origin)
            variables.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, eqn: JaxprEqn, inputs: list[Var], origin: Origin) -> Sequence[Var]:
        if numbers := re.findall(rf"{LAYER_SCOPE}(\d+)", str(eqn.source_info.name_stack)):
            origin = self._origins[int(numbers[-1])]
        if eqn.effects:
            raise origin.error("it has a side effect, such as printing")
        if body := body_of(eqn, self._is_in_loop):
            return self.inline(body, inputs, origin)
        producer = self._producers.get(inputs[0]) if inputs else None
        if eqn.primitive.name == "convert_element_type" and producer and producer.eqn:
            is_lossless = LOSSLESS_SCOPE in str(producer.eqn.source_info.name_stack)
            inputs = list(producer.inputs) if is_lossless else inputs
        is_loop = eqn.primitive.name == "time_loop" and not self._is_in_loop
        key = self._key(eqn, inputs)
        if key not in self._known:
            outputs = [new_var(atom.aval) for atom in eqn.outvars]
            op = Operation(eqn.primitive.bind, inputs, outputs, eqn, origin)
            op = self._loop(op) if is_loop else op
            found = None if is_loop else self._folded(op) or self._simplified(op)
            if found is None:
                self.ops.append(op)
                self._producers.update(dict.fromkeys(outputs, op))
            self._known[key] = found or outputs
        return self._known[key]

    def _key(self, eqn: JaxprEqn, inputs: list[Var]) -> Any:
        params: Any = tuple(eqn.params.items())
        if eqn.primitive.name == "time_loop":
            params = eqn.params["loop"].program, eqn.params["loop"].settings._replace(name="")
        return eqn.primitive, params, *inputs

    def _folded(self, op: Operation) -> list[Var] | None:
        if not all(var in self.constants for var in op.inputs) or op.name == "dim_as_value":
            return None
        if any(symbols_of(var.type.shape) for var in (*op.inputs, *op.outputs)):
            is_iota = op.name == "iota" and not is_symbolic(
                op.params["shape"][op.params["dimension"]]
            )
            if not (is_iota or is_local(op)):
                return None
        assert op.eqn is not None
        arrays, params = [self.constants[var] for var in op.inputs], with_ones(op.params)
        if rule := rule_for(op.name, params, [var.type.dtype for var in op.inputs]):
            with np.errstate(all="ignore"):
                found = rule(*arrays, **host.relevant(params))
        else:
            with op.eqn.ctx.manager:
                found = op.run(*arrays, **op.eqn.primitive.get_bind_params(params))
        found = found if op.eqn.primitive.multiple_results else [found]
        return [self.constant(x, var.type) for x, var in zip(found, op.outputs, strict=True)]

    def _simplified(self, op: Operation) -> list[Var] | None:
        if not op.inputs:
            return None
        first, result = op.inputs[0], op.outputs[0].type
        producer, same = self._producers.get(first), None
        if op.name in (*IDENTITIES, "convert_element_type", "reshape", "broadcast_in_dim", "slice"):
            same = None if op.params.get("dimensions") else first
        elif op.name == "select_n" and first in self.constants:
            which = self.constants[first]
            same = op.inputs[1 + int(which.flat[0])] if is_uniform(which) else None
        elif (
            op.name == "rev" and producer and (producer.name, producer.params) == ("rev", op.params)
        ):
            same = producer.inputs[0]
        elif op.name == "concatenate":
            same = next((var for var in op.inputs if var.type.size != 0), None)
        elif op.name in ("real", "imag") and producer and producer.name == "complex":
            same = producer.inputs[op.name == "imag"]
        is_same = same and (same.type.shape, same.type.dtype) == (result.shape, result.dtype)
        return [same] if same and is_same else None

    def _loop(self, op: Operation) -> TimeLoop:
        loop = op.params["loop"]
        program, settings = loop.program, loop.settings
        variables, state, xs = loop.split(op.inputs)
        variables |= {var: new_var(var.type) for var in (*state, *xs)}
        mask = xs.pop(program.x[0]) if settings.masked else None
        if mask:  # the kernel skips the masked steps
            variables[program.x[0]] = self.constant(True, program.x[0].type)

        outside = self.ops, self._known
        self.ops, self._known, self._is_in_loop = [], {}, True
        for inner in program.ops:
            if inner.eqn is None:
                outputs: Any = [self.constant(inner.run()[0], inner.outputs[0].type)]
            else:
                outputs = self._add(inner.eqn, [variables[v] for v in inner.inputs], op.origin)
            variables.update(zip(inner.outputs, outputs, strict=True))
        new_state, y = ([variables[v] for v in own] for own in (program.new_state, program.y))
        body = self.needed([*new_state, *y])
        (self.ops, self._known), self._is_in_loop = outside, False

        read = {*new_state, *y, *(var for inner in body for var in inner.inputs)}
        weights = [variables[var] for var in program.weights if variables[var] in read]
        x = {variables[var]: outer for var, outer in xs.items() if variables[var] in read}
        return TimeLoop(
            op.run,
            [*weights, *state.values(), *x.values(), *([mask] if mask else [])],
            op.outputs,
            op.eqn,
            op.origin,
            body=body,
            state={variables[var]: outer for var, outer in state.items()},
            x=x,
            new_state=new_state,
            y=y,
            mask=mask,
            num_steps=settings.num_steps,
            reverse=settings.reverse,
        )

    def mask_behind(self, flags: Var) -> Var:
        """The array of booleans of which `flags` is only a broadcast along the features."""
        while (op := self._producers.get(flags)) and op.name in ("broadcast_in_dim", "reshape"):
            if not is_local(op) or symbols_of(op.inputs[0].type.shape) != symbols_of(
                flags.type.shape
            ):
                break
            flags = op.inputs[0]
        return flags

    def zeroing_mask(self, op: Operation) -> Var | None:
        """The mask of a select that gives zeros at the masked positions."""
        if op.name != "select_n" or op.inputs[0].type.dtype != bool:
            return None
        zeros, mask = self.constants.get(op.inputs[1]), self.mask_behind(op.inputs[0])
        is_zero = zeros is not None and is_uniform(zeros) and not any(zeros.flat[0].tobytes())
        is_mask = list(mask.type.shape) == symbols_of(op.outputs[0].type.shape) != []
        return mask if is_zero and is_mask and mask not in self.constants else None


def typed(shape: Sequence[Any], dtype: Any) -> Any:
    return jax.core.ShapedArray(tuple(shape), dtype)
