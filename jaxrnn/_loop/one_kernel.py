"""Asks XLA's CPU backend to compile a whole loop to one function, where that is safe.

XLA does this by itself for loops of a few hundred bytes, by marking a call. The same mark works for
larger loops, but the function cannot then call XLA's libraries, and compilation fails if it would.
So the mark goes only on code that is known not to, and only under the one jaxlib that it was
tested on. jaxlib 0.12 marks such loops itself.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jaxlib.version
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxrnn._loop.program import equations_in

Carry = TypeVar("Carry")

_MAX_REDUCTION = 1024  # elements; larger sums and products go to a library
_MAX_MATRIX = 2**17
_DTYPES = {"bool", "int32", "int64", "float32", "float64"}
_INLINE_NAMES = """
    abs add add_any div exp expm1 integer_pow log log1p logistic max min mul neg
    one_minus_square rsqrt sign sqrt square sub tanh
    and eq ge gt le lt ne not or select_n
    broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    pad reshape slice split squeeze transpose
    custom_jvp_call jit scan stop_gradient
"""
_INLINE = frozenset(_INLINE_NAMES.split())


def as_one_kernel(run: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Returns `run(carry)`, where `run` is a loop of at least two iterations."""
    if jaxlib.version.__version__ != "0.10.2":
        return run(carry)
    closed = jax.make_jaxpr(run)(carry)
    leaves, tree = jax.tree.flatten(carry)
    if not all(_is_inline(inner) for eqn in closed.jaxpr.eqns for inner in equations_in(eqn)):
        return jax.tree.unflatten(tree, jaxpr_as_fun(closed)(*leaves))

    # XLA aborts if the function has an argument that it does not use. The loop uses its carry, so
    # the others are returned as well; and the barrier keeps constants from being moved inside.
    def kernel(fixed: list[Any], leaves: list[Any]) -> Any:
        return jax.core.eval_jaxpr(closed.jaxpr, fixed, *leaves), fixed

    results, _ = jax.jit(kernel)(*lax.optimization_barrier((closed.consts, leaves)))
    marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(tree, marked)


def _is_inline(eqn: JaxprEqn) -> bool:
    types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(t.dtype.name in _DTYPES and t.size for t in types):
        return False
    if eqn.primitive is lax.dot_general_p:
        return _is_small_vector_product(eqn.params["dimension_numbers"], *types[:2])
    if eqn.primitive is lax.reduce_sum_p:
        return types[0].size <= _MAX_REDUCTION
    return eqn.primitive.name in _INLINE


def _is_small_vector_product(dimension_numbers: Any, left: Any, right: Any) -> bool:
    (summed_axes, _), (batch_axes, _) = dimension_numbers
    smaller, larger = sorted((left.size, right.size))
    depth = math.prod(left.shape[axis] for axis in summed_axes)
    return not batch_axes and 1 < smaller == depth <= _MAX_REDUCTION and larger <= _MAX_MATRIX
