"""Rewrites the equations that the kernel takes in another form."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxrnn import _loop
from jaxrnn._core.arrays import Array
from jaxrnn._core.masks import as_sequence, only_step
from jaxrnn._inference.sizes import is_symbolic, symbols_of
from jaxrnn._loop import complex_steps
from jaxrnn._loop.kernel import tracing
from jaxrnn._loop.options import CompileOptions
from jaxrnn._loop.program import Kind, Op, Program, Var, run_equation

OPTIONS = CompileOptions(backend="kernel")


def body_of(eqn: JaxprEqn, is_in_loop: bool) -> ClosedJaxpr | None:
    """What to inline in the equation's place, if anything. A kernel unrolls the loops inside it."""
    if not eqn.outvars:
        return None
    name, types = eqn.primitive.name, [atom.aval for atom in eqn.invars]
    if name == "time_loop":
        num_steps = eqn.params["loop"].settings.num_steps
        is_unrolled = not is_symbolic(num_steps) and (is_in_loop or num_steps == 1)
        function: Any = is_unrolled and (_one_step if num_steps == 1 else _plain)
    elif name == "scan":
        is_unrolled = is_in_loop and not is_symbolic(eqn.params["length"])
        return tracing.body_of(eqn) if is_unrolled else _traced(_as_time_loop, eqn)
    elif name == "conv_general_dilated":
        axes = eqn.params["dimension_numbers"].lhs_spec
        is_fixed = not symbols_of([types[0].shape[axis] for axis in axes[1:]])  # type: ignore[attr-defined]
        function = is_fixed and eqn.params["batch_group_count"] == 1 and _as_matmul
    elif name == "cond" and not eqn.params.get("branches_platforms"):
        function = _as_select
    elif name == "custom_vmap_call":
        return eqn.params["call"]
    elif name not in ("real", "imag", "complex") and complex_steps.can_split(_program_of(eqn)):
        function = _on_parts
    else:
        return tracing.body_of(eqn)
    return _traced(function, eqn) if function else None


def _traced(function: Any, eqn: JaxprEqn) -> ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(function, eqn))(*(atom.aval for atom in eqn.invars))


def _program_of(eqn: JaxprEqn) -> Program:
    x, y = ([Var(atom.aval, Kind.INPUT) for atom in own] for own in (eqn.invars, eqn.outvars))
    return Program([Op(functools.partial(run_equation, eqn), x, y, eqn)], [], [], x, [], y)


def _on_parts(eqn: JaxprEqn, *arguments: Array) -> list[Array]:
    """The graph then drops each pair of a `complex` and the `real` or `imag` after it."""
    parts = complex_steps.split(list(arguments))
    return complex_steps.joined(complex_steps.real_step(_program_of(eqn), [], [], parts)[1])


def _one_step(eqn: JaxprEqn, *arguments: Array) -> list[Array]:
    loop = eqn.params["loop"]
    weights, state, xs = loop.split(arguments)
    state, y = loop.step(weights, state, only_step(xs))
    return [*state.values(), *as_sequence(y)]


def _plain(eqn: JaxprEqn, *arguments: Array) -> list[Array]:
    return eqn.params["loop"].plain(*arguments)


def _as_time_loop(eqn: JaxprEqn, *arguments: Array) -> list[Array]:
    fixed, carry, xs = map(list, tracing.scan_arguments(eqn, arguments))

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(eqn.params["jaxpr"])(*fixed, *carry, *x)
        return results[: len(carry)], results[len(carry) :]

    settings = _loop.Settings(eqn.params["length"], eqn.params["reverse"], options=OPTIONS)
    return jax.tree.leaves(_loop.scan(step, carry, xs, settings))


def _as_select(eqn: JaxprEqn, index: Array, *arguments: Array) -> list[Array]:
    results = [jaxpr_as_fun(branch)(*arguments) for branch in eqn.params["branches"]]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _as_matmul(eqn: JaxprEqn, images: Array, filters: Array) -> list[Array]:
    """A convolution, as one matmul of each pixel's window."""
    params, groups = eqn.params, eqn.params["feature_group_count"]
    (rows, channels, *space), (outputs, inputs, *window), order = params["dimension_numbers"]
    images = images.transpose(rows, *space, channels)
    filters = filters.transpose(*window, inputs, outputs)
    padding = [
        (*ends, n - 1) for ends, n in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    images = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    sizes = [eqn.outvars[0].aval.shape[axis] for axis in order[2:]]  # type: ignore[attr-defined]

    def tap(offsets: tuple[int, ...]) -> Array:
        axes = zip(offsets, params["rhs_dilation"], sizes, params["window_strides"], strict=True)
        spans = [
            slice(k * gap, k * gap + (n - 1) * stride + 1, stride) for k, gap, n, stride in axes
        ]
        starts, stops, strides = zip(*((s.start, s.stop, s.step) for s in spans), strict=True)
        ends = images.shape[0], *stops, images.shape[-1]
        found = lax.slice(images, (0, *starts, 0), ends, (1, *strides, 1))
        return found.reshape(*found.shape[:-1], groups, filters.shape[-2])

    taps = map(tap, itertools.product(*map(range, filters.shape[:-2])))
    matrices = filters.reshape(-1, groups, filters.shape[-1] // groups)
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    windows = jnp.concatenate(list(taps), -1)
    found = jnp.einsum("...gi,igo->...go", windows, matrices, preferred_element_type=dtype)
    found = found.reshape(*found.shape[:-2], filters.shape[-1])
    return [jnp.moveaxis(found, range(found.ndim), (order[0], *order[2:], order[1]))]
