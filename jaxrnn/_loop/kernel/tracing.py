"""Traces a step into a flat list of operations, with calls inlined and inner loops unrolled."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from jaxrnn._core.arrays import Array, Flat
from jaxrnn._kernel.errors import MAX_OPERATIONS, Unsupported
from jaxrnn._kernel.expressions import ITEM_SIZES
from jaxrnn._loop.kernel.primitives import IDENTITIES
from jaxrnn._loop.program import Kind, Op, Program, Values, Var, append_ops, is_setting, vars_read

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_KEEP_SCALARS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", *IDENTITIES}


class Trace(NamedTuple):
    ops: list[Op]
    constants: Values
    outputs: list[Var]


def trace(function: Flat, inputs: list[Var]) -> Trace:
    jaxpr = jax.make_jaxpr(function)(*(var.type for var in inputs))
    if jaxpr.effects:
        raise Unsupported("its derivative has a side effect or communicates between devices")
    ops: list[Op] = []
    constants: Values = {}
    return Trace(ops, constants, append_ops(jaxpr, inputs, ops, constants, body_of, is_setting))


def body_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a call to inline. A custom rule is just a call once derivatives are taken."""
    if eqn.primitive.name == "scan" and 0 < unrolled_size(eqn) <= MAX_OPERATIONS:
        return jax.make_jaxpr(functools.partial(_unrolled, eqn))(*(v.aval for v in eqn.invars))
    if platforms := eqn.params.get("branches_platforms"):  # as in `jnp.diag`
        branches = zip(eqn.params["branches"], platforms, strict=True)
        own = next((body for body, names in branches if names is None or "cpu" in names), None)
        types = (atom.aval for atom in eqn.invars)
        return own and jax.make_jaxpr(lambda _, *inputs: jaxpr_as_fun(own)(*inputs))(*types)
    if eqn.primitive.name not in _CALLS:
        return None
    body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return body if hasattr(body, "consts") else ClosedJaxpr(body, ())


def unrolled_size(eqn: JaxprEqn) -> int:
    """The number of operations that an equation becomes."""
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return (eqn.params["length"] if eqn.primitive.name == "scan" else 1) * max(
        sum(map(unrolled_size, inner)), 1
    )


def scan_arguments(eqn: JaxprEqn, arguments: Sequence[Array]) -> tuple[Sequence[Array], ...]:
    """Divides a scan's arguments into those that are fixed, carried and scanned over."""
    body = eqn.params["jaxpr"]
    # What is scanned over has one more axis outside than in the body, and comes last.
    num_xs = sum(a.ndim > t.ndim for a, t in zip(arguments, body.in_avals, strict=True))
    outputs: list[Any] = [var.aval for var in eqn.outvars]
    num_carried = sum(a.ndim == t.ndim for a, t in zip(outputs, body.out_avals, strict=True))
    first_x = len(arguments) - num_xs
    first_carried = first_x - num_carried
    return arguments[:first_carried], arguments[first_carried:first_x], arguments[first_x:]


def _unrolled(eqn: JaxprEqn, *arguments: Array) -> list[Array]:
    fixed, carry, sequences = scan_arguments(eqn, arguments)
    run, ys, num_carried = jax.jit(jaxpr_as_fun(eqn.params["jaxpr"])), {}, len(carry)
    for i in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        x = [lax.index_in_dim(xs, i, keepdims=False) for xs in sequences]
        results = run(*fixed, *carry, *x)
        carry, ys[i] = results[:num_carried], results[num_carried:]
    return [*carry, *map(jnp.stack, zip(*(ys[i] for i in sorted(ys)), strict=True))]


def at_real_steps(program: Program, masked: bool) -> Sequence[Op]:
    """The step's operations, without the selects that replace a weight in the masked rows.

    Such a weight is a part of the state that never changes. It can then be read in place.
    """
    if not masked:
        return program.ops
    scalars, selects = {program.x[0]: np.True_}, []
    for op in program.ops:
        if op.eqn and (scalar := scalar_of(op, scalars)) is not None:
            scalars[op.outputs[0]] = scalar
        elif op.name == "select_n" and op.inputs[0] in scalars:
            selects.append(op)
    # The last selects zero the outputs, which XLA may compute for the masked rows too.
    earlier = vars_read(program.ops, [op.inputs[2] for op in selects])
    dropped = {op for op in selects if op.outputs[0] in earlier and op.inputs[2].kind < Kind.INPUT}
    return [
        dataclasses.replace(op, run=lambda *inputs: inputs[2:]) if op in dropped else op
        for op in program.ops
    ]


def scalar_of(op: Op, scalars: dict[Var, Any]) -> Any:
    """The constant that fills the operation's result, or None."""
    dtype = op.outputs[0].type.dtype
    if str(dtype) not in ITEM_SIZES:
        return None
    if op.eqn is None:
        value = op.run()[0]
    elif op.name in _KEEP_SCALARS and op.inputs[0] in scalars:
        value = scalars[op.inputs[0]]
    else:
        return None
    if (np.asarray(value).dtype.kind, dtype.kind) == ("f", "i"):  # XLA saturates, and NumPy not
        return None
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype)
