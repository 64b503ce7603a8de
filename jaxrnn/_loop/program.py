"""A traced step as a flat list of operations, of which any part can be run."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, primitives

from jaxrnn._core.arrays import Array, ArrayType, at_least_float32, zeros_of
from jaxrnn._loop.custom_rules import equations_in, may_bend_cotangents


class Kind(enum.IntEnum):
    """What a value depends on. An operation's results take the highest kind among its inputs."""

    LITERAL = 0  # nothing
    FIXED = 1  # what the step closes over: the same at every step
    INPUT = 2  # also x: known for every step before the loop starts
    RECURRENT = 3  # also the state


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """The name of one value of the step. Slots sort, so that a dict of them is a pytree."""

    type: ArrayType
    kind: Kind
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)

    def __lt__(self, other: "Slot") -> bool:
        return self.serial < other.serial


Values: TypeAlias = dict[Slot, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    run: Callable[..., Sequence[Array]]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    eqn: JaxprEqn | None = None

    @property
    def primitive(self) -> Primitive | None:
        return self.eqn.primitive if self.eqn else None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`(weights, state, x) -> (new_state, y)`, where the weights are all the fixed values."""

    ops: Sequence[Op]
    weights: list[Slot]
    state: list[Slot]
    x: list[Slot]
    new_state: list[Slot]
    y: list[Slot]

    @property
    def inputs(self) -> list[Slot]:
        return self.weights + self.state + self.x

    @property
    def outputs(self) -> list[Slot]:
        return self.new_state + self.y


def bind(slots: Iterable[Slot], arrays: Iterable[Array]) -> Values:
    return dict(zip(slots, arrays, strict=True))


def among(slots: Iterable[Slot], chosen: Collection[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot in chosen]


def pick(values: Values, slots: Iterable[Slot]) -> Values:
    return {slot: values[slot] for slot in slots}


def blank_sums(slots: Iterable[Slot]) -> Values:
    """Zeros to add each step's cotangents to, in at least float32."""
    return {s: zeros_of(s.type).astype(at_least_float32(s.type.dtype)) for s in slots}


def accumulate(sums: Values, addends: Values) -> Values:
    return {slot: total + addends[slot].astype(total.dtype) for slot, total in sums.items()}


def needed_ops(ops: Sequence[Op], targets: Iterable[Slot], known: Collection[Slot]) -> list[Op]:
    """The operations that lead from the `known` values to the `targets`, in order."""
    wanted, needed = set(targets), []
    for op in reversed(ops):
        if any(slot in wanted and slot not in known for slot in op.outputs):
            needed.append(op)
            wanted.update(op.inputs)
    return needed[::-1]


def slots_read(ops: Sequence[Op], targets: Sequence[Slot]) -> set[Slot]:
    """The targets, and every value that they are computed from."""
    return {*targets, *(slot for op in needed_ops(ops, targets, ()) for slot in op.inputs)}


def bytes_of(slots: Iterable[Slot]) -> int:
    return sum(slot.type.size * slot.type.dtype.itemsize for slot in slots)


def bytes_computed(ops: Sequence[Op], targets: Iterable[Slot], known: Collection[Slot]) -> int:
    """The size of every value on the way to the targets: the most that running it could hold."""
    equations = (
        e for op in needed_ops(ops, targets, known) if op.eqn for e in equations_in(op.eqn)
    )
    types: list[Any] = [var.aval for eqn in equations for var in eqn.outvars]
    return sum(t.size * t.dtype.itemsize for t in types if hasattr(t, "dtype"))


def evaluate(ops: Sequence[Op], targets: Sequence[Slot], known: Values) -> list[Array]:
    values = dict(known)
    for op in needed_ops(ops, targets, known):
        values.update(bind(op.outputs, op.run(*(values[slot] for slot in op.inputs))))
    return [values[slot] for slot in targets]


def to_program(jaxpr: ClosedJaxpr, num_state: int) -> tuple[Program, list[Array]]:
    """Converts a step's jaxpr, and returns it with its weights.

    Work that is the same at every step, such as casting a matrix or drawing a mask for the whole
    sequence, is done here, once. Its results count as weights.
    """
    state = [Slot(t, Kind.RECURRENT) for t in jaxpr.in_avals[:num_state]]
    x = [Slot(t, Kind.INPUT) for t in jaxpr.in_avals[num_state:]]
    ops: list[Op] = []
    constants: Values = {}
    outputs = append_ops(jaxpr, state + x, ops, constants, _plain_jit_body)

    in_loop = [op for op in ops if all(slot.kind != Kind.FIXED for slot in op.outputs)]
    weights = sorted(slot for slot in slots_read(in_loop, outputs) if slot.kind == Kind.FIXED)
    in_loop = needed_ops(in_loop, outputs, ())
    program = Program(in_loop, weights, state, x, outputs[:num_state], outputs[num_state:])
    return program, evaluate(ops, weights, constants)


def append_ops(
    closed: ClosedJaxpr,
    arguments: list[Slot],
    ops: list[Op],
    constants: Values,
    body_of: Callable[[JaxprEqn], ClosedJaxpr | None],
) -> list[Slot]:
    """Adds a jaxpr's operations and constants, with each call that has a `body_of` written out."""

    def constant(value: Array) -> Slot:
        slot = Slot(jax.typeof(value), Kind.FIXED)
        constants[slot] = value
        return slot

    def read(atom: Any) -> Slot:
        if not isinstance(atom, Literal):
            return slots[atom]
        if np.ndim(atom.val):
            return constant(atom.val)
        slot = Slot(atom.aval, Kind.LITERAL)
        ops.append(Op(lambda: [atom.val], (), [slot]))
        return slot

    jaxpr = closed.jaxpr
    given = [*map(constant, closed.consts), *arguments]
    slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        if body := body_of(eqn):
            outputs = append_ops(body, inputs, ops, constants, body_of)
        else:
            run = functools.partial(_run_equation, eqn)
            kind = max((slot.kind for slot in inputs), default=Kind.LITERAL)
            if kind < Kind.RECURRENT and may_bend_cotangents(eqn, run):
                kind = Kind.RECURRENT
            outputs = [Slot(var.aval, kind) for var in eqn.outvars]
            ops.append(Op(run, inputs, outputs, eqn))
        slots.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _plain_jit_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """A `jit` may hide a product, and means nothing else unless it sets a sharding."""
    if eqn.primitive is not primitives.jit_p:
        return None
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    sets_sharding = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return None if sets_sharding else eqn.params["jaxpr"]


def _run_equation(eqn: JaxprEqn, *inputs: Array) -> Sequence[Array]:
    # The step's own source lines and named scopes keep errors and profiles readable.
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
    with origin, eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]
