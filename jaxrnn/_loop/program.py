"""A traced step as a flat list of operations, any part of which can be evaluated."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, primitives

from jaxrnn._core.arrays import Array, ArrayType, at_least_float32, zeros_of
from jaxrnn._loop.custom_rules import equations_in, has_custom_rule, may_have_nonlinear_vjp


class Kind(enum.IntEnum):
    """What a value depends on. An operation's results take the highest kind among its inputs."""

    LITERAL = 0  # nothing
    INVARIANT = 1  # values that the step closes over, which are the same at every step
    INPUT = 2  # also x, so it is known for every step before the loop starts
    RECURRENT = 3  # also the state


@dataclasses.dataclass(frozen=True, eq=False)
class Var:
    """A variable of the step. Variables can be sorted, so that a dict keyed by them is a pytree."""

    type: ArrayType
    kind: Kind
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)

    def __lt__(self, other: "Var") -> bool:
        return self.serial < other.serial


Values: TypeAlias = dict[Var, Array]
Analysis = TypeVar("Analysis", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    run: Callable[..., Sequence[Array]]
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    eqn: JaxprEqn | None = None

    @property
    def primitive(self) -> Primitive | None:
        return self.eqn.primitive if self.eqn else None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`(weights, state, x) -> (new_state, y)`. Every loop-invariant value counts as a weight."""

    ops: Sequence[Op]
    weights: list[Var]
    state: list[Var]
    x: list[Var]
    new_state: list[Var]
    y: list[Var]

    @property
    def inputs(self) -> list[Var]:
        return self.weights + self.state + self.x

    @property
    def outputs(self) -> list[Var]:
        return self.new_state + self.y

    @functools.cached_property
    def analyses(self) -> dict[Any, Any]:
        """What `once_per_program` has found."""
        return {}


def once_per_program(analyse: Analysis) -> Analysis:
    """Caches a function of a program and hashable arguments, for as long as the program lives."""

    @functools.wraps(analyse, updated=())
    def cached(program: Program, *arguments: Any) -> Any:
        if (key := (analyse, arguments)) not in program.analyses:
            program.analyses[key] = analyse(program, *arguments)
        return program.analyses[key]

    return cast(Analysis, cached)


def bind(variables: Iterable[Var], arrays: Iterable[Array]) -> Values:
    return dict(zip(variables, arrays, strict=True))


def among(variables: Iterable[Var], chosen: Collection[Var]) -> list[Var]:
    return [var for var in variables if var in chosen]


def pick(values: Values, variables: Iterable[Var]) -> Values:
    return {var: values[var] for var in variables}


def zero_accumulators(variables: Iterable[Var]) -> Values:
    """Zeros to add each step's cotangents to, in at least float32."""
    return {var: zeros_of(var.type).astype(at_least_float32(var.type.dtype)) for var in variables}


def accumulate(accumulators: Values, addends: Values) -> Values:
    return {var: total + addends[var].astype(total.dtype) for var, total in accumulators.items()}


def needed_ops(ops: Sequence[Op], targets: Iterable[Var], known: Collection[Var]) -> list[Op]:
    """The operations that lead from the `known` values to the `targets`, in order."""
    wanted, needed = set(targets), []
    for op in reversed(ops):
        if any(var in wanted and var not in known for var in op.outputs):
            needed.append(op)
            wanted.update(op.inputs)
    return needed[::-1]


def vars_read(ops: Sequence[Op], targets: Sequence[Var]) -> set[Var]:
    """The targets, and every value that they are computed from."""
    return {*targets, *(var for op in needed_ops(ops, targets, ()) for var in op.inputs)}


def bytes_of(variables: Iterable[Var]) -> int:
    return sum(var.type.size * var.type.dtype.itemsize for var in variables)


def bytes_computed(ops: Sequence[Op], targets: Iterable[Var], known: Collection[Var]) -> int:
    """The total size of the values computed to get the targets, which bounds the memory used."""
    equations = (
        e for op in needed_ops(ops, targets, known) if op.eqn for e in equations_in(op.eqn)
    )
    types: list[Any] = [var.aval for eqn in equations for var in eqn.outvars]
    return sum(t.size * t.dtype.itemsize for t in types if hasattr(t, "dtype"))


def evaluate(ops: Sequence[Op], targets: Sequence[Var], known: Values) -> list[Array]:
    values = dict(known)
    for op in needed_ops(ops, targets, known):
        results = op.run(*(values[var] for var in op.inputs))
        for var, result in zip(op.outputs, results, strict=True):
            values.setdefault(var, result)  # one of several results may be known
    return [values[var] for var in targets]


def to_program(jaxpr: ClosedJaxpr, num_state: int) -> tuple[Program, list[Array]]:
    """Converts a step's jaxpr to a `Program`, and returns it with the values of its weights.

    Loop-invariant work, such as casting a matrix or drawing one dropout mask for the whole
    sequence, is hoisted out of the loop and done here. Its results count as weights. So do most
    Python floats, so that a sweep over one of them needs only one kernel.
    """
    state = [Var(t, Kind.RECURRENT) for t in jaxpr.in_avals[:num_state]]
    x = [Var(t, Kind.INPUT) for t in jaxpr.in_avals[num_state:]]
    ops: list[Op] = []
    constants: Values = {}
    outputs = append_ops(jaxpr, state + x, ops, constants, plain_jit_body, is_setting)

    in_loop = [op for op in ops if all(var.kind != Kind.INVARIANT for var in op.outputs)]
    weights = sorted(var for var in vars_read(in_loop, outputs) if var.kind == Kind.INVARIANT)
    in_loop = needed_ops(in_loop, outputs, ())
    program = Program(in_loop, weights, state, x, outputs[:num_state], outputs[num_state:])
    return _shared(program), evaluate(ops, weights, constants)


def _shared(program: Program) -> Program:
    """A recent program with the same operations, if there is one, so that its analyses are reused.

    The two directions of a layer have the same step, and so do two lengths of sequence.
    """
    if any(op.eqn and has_custom_rule(op.eqn) for op in program.ops):
        return program  # a rule may close over tracers, which must not be kept
    variables = [*program.inputs, *(var for op in program.ops for var in op.outputs)]
    numbers = {var: number for number, var in enumerate(variables)}

    def described(op: Op) -> Any:
        if op.eqn is None:
            return np.asarray(op.run()[0]).tobytes()
        context = op.eqn.ctx, str(op.eqn.source_info.name_stack)
        return op.primitive, *op.eqn.params.items(), *context, *map(numbers.get, op.inputs)

    key = (
        tuple((var.type, var.kind) for var in variables),
        tuple(map(described, program.ops)),
        tuple(tuple(map(numbers.get, group)) for group in (program.new_state, program.y)),
        jax.config.values["jax_enable_x64"],
    )
    return _programs_like(key).setdefault(None, program)


@functools.lru_cache(maxsize=64)
def _programs_like(key: Any) -> dict[None, Program]:
    return {}


def append_ops(
    closed: ClosedJaxpr,
    arguments: list[Var],
    ops: list[Op],
    constants: Values,
    body_of: Callable[[JaxprEqn], ClosedJaxpr | None],
    is_weight: Callable[[Literal], bool] = lambda _: False,
) -> list[Var]:
    """Appends a jaxpr's operations and constants, inlining each call that `body_of` opens."""

    def constant(value: Array) -> Var:
        var = Var(jax.typeof(value), Kind.INVARIANT)
        constants[var] = value
        return var

    def read(atom: Any) -> Var:
        if not isinstance(atom, Literal):
            return variables[atom]
        if np.ndim(atom.val):
            return constant(atom.val)
        if is_weight(atom):
            constants[var := Var(atom.aval, Kind.INVARIANT)] = atom.val
            return var
        var = Var(atom.aval, Kind.LITERAL)
        ops.append(Op(lambda: [atom.val], (), [var]))
        return var

    jaxpr = closed.jaxpr
    given = [*map(constant, closed.consts), *arguments]
    variables = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        if body := body_of(eqn):
            outputs = append_ops(body, inputs, ops, constants, body_of, is_weight)
        else:
            run = functools.partial(run_equation, eqn)
            kind = max((var.kind for var in inputs), default=Kind.LITERAL)
            if kind < Kind.RECURRENT and may_have_nonlinear_vjp(eqn, run):
                kind = Kind.RECURRENT
            outputs = [Var(atom.aval, kind) for atom in eqn.outvars]
            ops.append(Op(run, inputs, outputs, eqn))
        variables.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def is_setting(literal: Any) -> bool:
    """Whether a scalar is a float that a sweep may vary.

    Zero, infinities, NaN and powers of two do not count: they are few, and a compiler folds them.
    """
    if not jnp.issubdtype(literal.aval.dtype, jnp.floating):
        return False
    mantissa = abs(math.frexp(float(literal.val))[0])
    return 0.5 < mantissa < 1


def plain_jit_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a `jit`, which may hold a matmul. A `jit` that sets a sharding is not inlined."""
    if eqn.primitive is not primitives.jit_p:
        return None
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    sets_sharding = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return None if sets_sharding else eqn.params["jaxpr"]


def run_equation(eqn: JaxprEqn, *inputs: Array) -> Sequence[Array]:
    # The step's own source lines and named scopes keep errors and profiles readable.
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
    with origin, eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]
