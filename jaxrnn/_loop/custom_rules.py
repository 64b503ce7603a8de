"""What it takes to rearrange a step that has `custom_jvp` or `custom_vjp` rules, and stay right.

JAX trusts a rule entirely. Under differentiation the rule gives the value too, and it need not be
linear in the cotangent.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives

from jaxrnn._core.arrays import Array, ArrayType, Flat, is_inexact, varying

_OWN_TRANSPOSE = {"custom_vjp_call", "custom_lin", "linear_call", "custom_transpose_call"}
_ORDERS_SEARCHED = 3  # a rule may call its own function, so the search needs an end


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and all those inside it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from equations_in(inner)


def has_rule(eqn: JaxprEqn) -> bool:
    calls = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p
    return any(inner.primitive in calls for inner in equations_in(eqn))


def may_bend_cotangents(eqn: JaxprEqn, run: Flat) -> bool:
    """Whether a derivative of the equation reaches a transpose that a user wrote.

    That may be nonlinear, like clipping, so it must see each step's cotangent and not their sum.
    """
    if any(inner.primitive.name in _OWN_TRANSPOSE for inner in equations_in(eqn)):
        return True
    types = [atom.aval for atom in eqn.invars]
    return has_rule(eqn) and _derivative_bends(run, types, _ORDERS_SEARCHED)


def _derivative_bends(function: Flat, types: Sequence[ArrayType], orders: int) -> bool:
    floats = [i for i, array_type in enumerate(types) if is_inexact(array_type)]

    def derivative(*inputs: Array) -> list[Array]:
        point = [inputs[i] for i in floats]
        results = jax.jvp(varying(function, inputs, floats), point, point)
        return [leaf for leaf in jax.tree.leaves(results) if is_inexact(leaf)]

    try:
        jaxpr = jax.make_jaxpr(derivative)(*types)
    except Exception:  # a rule may refuse to run, which matters only once it is needed
        return orders == _ORDERS_SEARCHED
    if any(e.primitive.name in _OWN_TRANSPOSE for eqn in jaxpr.eqns for e in equations_in(eqn)):
        return True
    has_more = orders > 1 and any(map(has_rule, jaxpr.eqns))
    return has_more and _derivative_bends(derivative, types, orders - 1)


def valued_by_rule(function: Flat, moved: Sequence[int]) -> Flat:
    """`function` as it is while the inputs at `moved` are differentiated, wherever it is run."""

    @jax.custom_jvp
    def by_rule(*inputs: Array) -> list[Array]:
        part: Any = varying(function, inputs, moved)
        return list(jax.vjp(part, *(inputs[i] for i in moved))[0])

    @by_rule.defjvp
    def by_rule_jvp(inputs: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        at, along = ([values[i] for i in moved] for values in (inputs, tangents))
        results, found = jax.jvp(varying(function, inputs, moved), at, along)
        return list(results), list(found)

    return by_rule
