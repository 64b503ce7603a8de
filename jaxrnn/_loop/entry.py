"""The entry point: decides whether a loop can be tuned, and binds it as one primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching

from jaxrnn._core.arrays import Array, PyTree, blank_step, over_time, zeros_of
from jaxrnn._loop import complex_steps, kernel
from jaxrnn._loop.carry import Step, trace_step
from jaxrnn._loop.custom_rules import equations_in
from jaxrnn._loop.derivatives import loop_jvp, loop_transpose, mapped_size
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.lowering import deferred_primitive
from jaxrnn._loop.options import CompileOptions, Options, Settings
from jaxrnn._loop.padding import detached_if_all_masked, is_finite_on_zeros
from jaxrnn._loop.passes import run_forward, unsupported_error
from jaxrnn._loop.plain import plain_scan, show_to_checkify
from jaxrnn._loop.program import Values, among, bind, evaluate, to_program


def scan(
    step: Step,
    state: PyTree,
    xs: PyTree,
    settings: Settings,
    with_stand_ins: Callable[[], Step] | None = None,
) -> tuple[PyTree, PyTree]:
    """Computes what `lax.scan` does, on the fastest back end that supports the step.

    `with_stand_ins` gives the step to run instead if this one may not be finite at masked steps.
    """
    if jax.config.values["jax_disable_jit"] and settings.num_steps != 0:
        # Under `disable_jit` the user expects concrete values in the step, so do not trace it.
        step = with_stand_ins() if with_stand_ins else step
        return plain_scan(step, state, xs, settings._replace(options=Options()))

    jaxpr, leaves, result_tree = trace_step(step, state, blank_step(xs))
    is_compiled = isinstance(settings.options, CompileOptions)  # and so never differentiated
    if (
        with_stand_ins
        and settings.num_steps != 0
        and not (is_compiled or is_finite_on_zeros(jaxpr))
    ):
        return scan(with_stand_ins(), state, xs, settings._replace(has_stand_ins=True))
    state, xs = leaves, jax.tree.leaves(xs)
    pairs = zip(state, jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars, strict=False)
    unchanged = {i: leaf for i, (leaf, old, new) in enumerate(pairs) if new is old}

    if settings.num_steps == 0:
        ys = [zeros_of(over_time(y_type, 0)) for y_type in jaxpr.out_avals[len(state) :]]
    elif settings.num_steps == 1 and settings.options.backend != "kernel" and not settings.is_map:
        state, y = _untuned_step(jaxpr, xs, settings)(state, [x[0] for x in xs])
        ys = [jnp.expand_dims(leaf, 0) for leaf in y]
    elif unchanged:  # these become weights, so that no step copies or saves them
        changing = {i: leaf for i, leaf in enumerate(state) if i not in unchanged}
        changing, ys = scan(functools.partial(_holding, jaxpr, unchanged), changing, xs, settings)
        state = jax.tree.leaves(changing | unchanged)
    elif not (tuned := _tuned_form(jaxpr, state, xs, settings)):
        state, ys = plain_scan(_untuned_step(jaxpr, xs, settings), state, xs, settings)
    elif complex_steps.can_split(tuned[0].program) and kernel.is_allowed(settings):
        parts = complex_steps.split((tuned[1], state, xs))
        step = functools.partial(complex_steps.real_step, tuned[0].program, parts[0])
        state, ys = complex_steps.joined(scan(step, parts[1], parts[2], settings))
    else:
        loop, weights = tuned
        results = loop_p.bind(*weights, *state, *xs, loop=loop, types=loop.result_types)
        # A map's function is traced on whole arrays anyway.
        if not (settings.is_map or is_compiled):
            plain = functools.partial(_plain, jaxpr, settings)
            show_to_checkify(plain, results, list(jaxpr.consts), state, xs)
        state, ys = results[: len(state)], results[len(state) :]
    return jax.tree.unflatten(result_tree, [*state, *ys])


def _holding(jaxpr: ClosedJaxpr, held: dict[int, Array], state: Any, x: list[Array]) -> PyTree:
    """The step, as a function of the leaves of the state that are not `held`."""
    results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(state | held), *x)
    return {i: results[i] for i in state}, results[len(state) + len(held) :]


def _untuned_step(jaxpr: ClosedJaxpr, xs: list[Array], settings: Settings) -> Step:
    """The traced step, as a function of lists."""
    num_state, run = len(jaxpr.in_avals) - len(xs), jaxpr_as_fun(jaxpr)
    if settings.has_stand_ins and jaxpr.effects:
        run = jaxpr_as_fun(ClosedJaxpr(jaxpr.jaxpr, detached_if_all_masked(jaxpr.consts, xs[0])))
    elif settings.has_stand_ins:  # inside `shard_map`, only hoisted weights vary as the mask does
        program, weights = to_program(jaxpr, num_state)
        weights = detached_if_all_masked(weights, xs[0])

        def run(*inputs: Array) -> list[Array]:
            return evaluate(program.ops, program.outputs, bind(program.inputs, [*weights, *inputs]))

    def step(state: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(*state, *x)
        return results[:num_state], results[num_state:]

    return step


def _plain(jaxpr: ClosedJaxpr, settings: Settings, constants: Any, state: Any, xs: Any) -> Any:
    settings = Settings(settings.num_steps, settings.reverse)
    step = _untuned_step(ClosedJaxpr(jaxpr.jaxpr, constants), xs, settings)
    return plain_scan(step, state, xs, settings)


def _tuned_form(
    jaxpr: ClosedJaxpr, state: list[Array], xs: list[Array], settings: Settings
) -> tuple[Loop, list[Array]] | None:
    """The loop and its weights, or None if rearranging the step could change its results."""
    if isinstance(settings.options, CompileOptions) and not jaxpr.effects:
        program, weights = to_program(jaxpr, len(state))
        return Loop(program, settings), weights
    sizes = [size for array in (*state, *xs, *jaxpr.consts) for size in jax.typeof(array).shape]
    if any(map(jax.export.is_symbolic_dim, [settings.num_steps, *sizes])):
        return None  # the back ends need concrete sizes
    if jaxpr.effects:
        reason = why_untuned(jaxpr.eqns)
    else:
        program, weights = to_program(jaxpr, len(state))
        if not (reason := why_untuned([op.eqn for op in program.ops if op.eqn])):
            return Loop(program, settings), weights
    if reason and settings.options.backend == "kernel":
        raise unsupported_error(settings.name, reason)
    return None


def why_untuned(equations: Sequence[JaxprEqn]) -> str | None:
    """Why a step cannot be rearranged, if so. Side effects must happen once and in order."""
    nested = [inner for eqn in equations for inner in equations_in(eqn)]
    obstacles = [eqn for eqn in nested if eqn.effects] or [
        e for e in nested if not _maps_over_time(e)
    ]
    return f"{obstacles[-1].primitive} must run step by step, in order" if obstacles else None


def _maps_over_time(eqn: JaxprEqn) -> bool:
    """Whether `vmap` over a tile of steps computes what the steps would, one by one."""
    name = eqn.primitive.name
    if name.startswith("random_"):  # only threefry draws the same bits under vmap
        dtypes = (str(atom.aval.dtype) for atom in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
        return all(dtype == "key<fry>" for dtype in dtypes if dtype.startswith("key"))
    if name == "conv_general_dilated":  # vmap would merge time into a sharded batch axis
        return not any(any(atom.aval.sharding.spec) for atom in eqn.invars)  # type: ignore[attr-defined]
    if name in ("rng_bit_generator", "rng_uniform", "pure_callback", "ffi_call"):
        return False
    if name in ("iota", "platform_index"):  # it has no input to map, and so no rule
        return True
    return eqn.primitive in batching.fancy_primitive_batchers or any(jaxprs_in_params(eqn.params))


def _loop_batch(
    arguments: Sequence[Array], axes: Sequence[Any], *, loop: Loop, types: Any, **_: Any
) -> Any:
    """The `vmap` rule. It maps the step, so that the matmuls are those of an explicit batch."""
    weights, state, xs = loop.split(arguments)
    weight_axes, state_axes, xs_axes = loop.split(axes)

    def mapped(arrays: PyTree, own_axes: PyTree, to_axis: int) -> PyTree:
        return jax.vmap(lambda a, _: a, (own_axes, list(axes)), to_axis)(arrays, list(arguments))

    state = mapped(state, state_axes, 0)  # any mapped argument may reach the state at some step
    xs = {
        var: x if xs_axes[var] is None else jnp.moveaxis(x, xs_axes[var], 1)
        for var, x in xs.items()
    }
    shared = [var for var, axis in xs_axes.items() if axis is None]
    masks = among(loop.program.x[: loop.settings.masked], shared)
    xs |= {var: xs[var][:, None] for var in masks}  # a mask has an axis for each batch axis
    # The kernel needs each row to have its own inputs. It reads a broadcast one in place.
    broadcast = shared if kernel.is_expected(loop) else []
    size = mapped_size(arguments, axes)

    def step(state: Values, x: Values) -> tuple[Values, list[Array]]:
        x = x | {var: x[var][0] for var in masks}
        x |= {var: lax.broadcast(x[var], (size,)) for var in broadcast}
        x_axes = {var: None if var in shared and var not in broadcast else 0 for var in x}
        return jax.vmap(loop.step, (weight_axes, 0, x_axes))(weights, state, x)

    state, ys = scan(step, state, xs, loop.settings)
    return [*state.values(), *ys], [0] * len(state) + [1] * len(ys)


loop_p = deferred_primitive("time_loop", functools.partial(run_forward, save_residuals=False))
batching.primitive_batchers[loop_p] = _loop_batch
ad.primitive_jvps[loop_p] = loop_jvp
ad.primitive_transposes[loop_p] = loop_transpose
