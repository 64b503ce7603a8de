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
from jax.extend.core import Jaxpr, jaxpr_as_fun, jaxprs_in_params

Carry = TypeVar("Carry")

_MAX_REDUCTION = 1024  # elements; larger sums and products go to a library
_MAX_MATRIX = 2**17
_DTYPES = {"bool", "int32", "int64", "float32", "float64"}
_INLINE = frozenset(
    [
        "abs",
        "add",
        "add_any",
        "and",
        "broadcast_in_dim",
        "concatenate",
        "convert_element_type",
        "copy",
        "custom_jvp_call",
        "div",
        "dynamic_slice",
        "dynamic_update_slice",
        "eq",
        "exp",
        "expm1",
        "ge",
        "gt",
        "integer_pow",
        "jit",
        "le",
        "log",
        "log1p",
        "logistic",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "neg",
        "not",
        "one_minus_square",
        "or",
        "pad",
        "reshape",
        "rsqrt",
        "scan",
        "select_n",
        "sign",
        "slice",
        "split",
        "sqrt",
        "square",
        "squeeze",
        "stop_gradient",
        "sub",
        "tanh",
        "transpose",
    ]
)


def as_one_kernel(run: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Returns `run(carry)`, where `run` is a loop of at least two iterations."""
    if jaxlib.version.__version__ != "0.10.2":
        return run(carry)
    closed = jax.make_jaxpr(run)(carry)
    leaves, tree = jax.tree.flatten(carry)
    if not _is_inline(closed.jaxpr):
        return jax.tree.unflatten(tree, jaxpr_as_fun(closed)(*leaves))

    # XLA aborts if the function has an argument that it does not use. The loop uses its carry, so
    # the others are returned as well; and the barrier keeps constants from being moved inside.
    def kernel(fixed: list[Any], leaves: list[Any]) -> Any:
        return jax.core.eval_jaxpr(closed.jaxpr, fixed, *leaves), fixed

    results, _ = jax.jit(kernel)(*lax.optimization_barrier((closed.consts, leaves)))
    marked = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(tree, marked)


def _is_inline(jaxpr: Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name == "dot_general":
            allowed = _is_small_vector_product(eqn.params["dimension_numbers"], *types[:2])
        elif eqn.primitive.name == "reduce_sum":
            allowed = types[0].size <= _MAX_REDUCTION
        else:
            allowed = eqn.primitive.name in _INLINE
        is_ordinary = all(t.dtype.name in _DTYPES and t.size for t in types)
        if not (allowed and is_ordinary and all(map(_is_inline, jaxprs_in_params(eqn.params)))):
            return False
    return True


def _is_small_vector_product(dimension_numbers: Any, left: Any, right: Any) -> bool:
    (summed_axes, _), (batch_axes, _) = dimension_numbers
    smaller, larger = sorted((left.size, right.size))
    depth = math.prod(left.shape[axis] for axis in summed_axes)
    return not batch_axes and 1 < smaller == depth <= _MAX_REDUCTION and larger <= _MAX_MATRIX
