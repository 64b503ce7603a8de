"""How JAX's transformations see the tuned loop.

`jax.custom_vjp` would forbid forward mode, so the loop is three small primitives instead:

    loop_p      the loop. Under `vmap` it maps its step. Its derivative is a recording forward
                pass and a `tangent_p`.
    tangent_p   the loop's linear part. Evaluated, it is the plain loop's `jvp`; transposed, it
                is the tuned backward pass.
    pass_p      a tuned forward or backward pass. Differentiated again, it is its plain twin.

So a first gradient is tuned, and everything else is what JAX derives from `lax.scan`. Each pass is
built only when it is lowered, for the platform that it is lowered for.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxrnn._loop.backward import run_backward
from jaxrnn._loop.carry import Step, trace_step
from jaxrnn._loop.forward import run_forward
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.plain import plain_scan
from jaxrnn._loop.program import bind, to_program
from jaxrnn._loop.strategy import Target
from jaxrnn._types import Array, ArrayType, PyTree, blank_step, is_inexact, over_time, zeros_of

Flat = Callable[..., Sequence[Array]]


def scan(
    step: Step,
    state: PyTree,
    xs: PyTree,
    *,
    num_steps: int,
    reverse: bool = False,
    checkpoint_every: int | None = None,
    unroll: int | None = None,
    masked: bool = False,
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, tuned. With `masked`, the first leaf of `xs` is a mask that `step` obeys."""
    settings: dict[str, Any] = dict(
        num_steps=num_steps, reverse=reverse, checkpoint_every=checkpoint_every, unroll=unroll
    )
    if jax.config.jax_disable_jit and num_steps != 0:  # someone wants to see the step's values
        return plain_scan(step, state, xs, **settings | {"checkpoint_every": None})

    jaxpr, state, result_tree = trace_step(step, state, blank_step(xs))
    xs = jax.tree.leaves(xs)

    def traced_step(state: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(jaxpr)(*state, *x)
        return results[: len(state)], results[len(state) :]

    if num_steps == 0:
        ys = [zeros_of(over_time(y_type, 0)) for y_type in jaxpr.out_avals[len(state) :]]
    elif num_steps == 1:
        state, y = traced_step(state, [x[0] for x in xs])
        ys = [jnp.expand_dims(leaf, 0) for leaf in y]
    elif jaxpr.effects or _has_symbolic_shapes(num_steps, *state, *xs, *jaxpr.consts):
        # Effects must happen once and in order, and a strategy needs sizes.
        state, ys = plain_scan(traced_step, state, xs, **settings)
    else:
        program, weights = to_program(jaxpr, len(state))
        loop = Loop(program, masked=masked, **settings)
        results = loop_p.bind(*weights, *state, *xs, loop=loop, types=loop.result_types)
        state, ys = results[: len(state)], results[len(state) :]
    return result_tree.unflatten([*state, *ys])


def _has_symbolic_shapes(num_steps: int, *arrays: Array) -> bool:
    sizes = [num_steps, *(size for array in arrays for size in jax.typeof(array).shape)]
    return any(map(jax.export.is_symbolic_dim, sizes))


def _primitive(name: str, run: Flat) -> Primitive:
    """A primitive that becomes `run(target, *arguments, **params)` once its target is known."""

    def run_now(*arguments: Array, types: Any, **params: Any) -> Sequence[Array]:
        target = Target(jax.default_backend() == "cpu" and jax.device_count() == 1)
        return jax.jit(functools.partial(run, target, **params))(*arguments)

    def lower(on_cpu: bool, ctx: Any, *arguments: Any, types: Any, **params: Any) -> Any:
        alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
        built = functools.partial(run, Target(on_cpu and alone), **params)
        return mlir.lower_fun(built)(ctx, *arguments)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(lambda *_, types, **__: types)
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cpu")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive


def _varying(function: Flat, arguments: Sequence[Array], positions: Sequence[int]) -> Flat:
    """`function` of the arguments at `positions`, with the others held at their values."""

    def of_positions(*values: Array) -> Sequence[Array]:
        replaced = dict(zip(positions, values, strict=True))
        return function(*(replaced.get(i, argument) for i, argument in enumerate(arguments)))

    return of_positions


def _nonzero(derivatives: Sequence[Any]) -> dict[int, Array]:
    return {i: d for i, d in enumerate(derivatives) if not isinstance(d, ad.Zero)}


def _plain_jvp(function: Flat, primals: Sequence[Array], tangents: dict[int, Array]) -> Any:
    varied = _varying(function, primals, list(tangents))
    return jax.jvp(varied, [primals[i] for i in tangents], list(tangents.values()))


def _with_zeros(tangents: dict[int, Array], types: Sequence[ArrayType]) -> list[Any]:
    return [
        tangents[i] if i in tangents and is_inexact(t) else ad.Zero(t.to_tangent_aval())
        for i, t in enumerate(types)
    ]


# The loop.

loop_p = _primitive(
    "time_loop",
    lambda target, *arguments, loop: run_forward(loop, target, *arguments, record=False),
)


def _loop_batch(arguments: Sequence[Array], axes: Sequence[Any], *, loop: Loop, types: Any) -> Any:
    """Maps the step, so that a mapped batch gets the same products as one written out."""
    weights, state, xs = loop.split(arguments)
    weight_axes, state_axes, xs_axes = loop.split(axes)
    xs = {s: x if xs_axes[s] is None else jnp.moveaxis(x, xs_axes[s], 1) for s, x in xs.items()}
    x_axes = {slot: None if axis is None else 0 for slot, axis in xs_axes.items()}
    state = jax.vmap(lambda state, _: state, (state_axes, list(axes)))(state, list(arguments))
    step = functools.partial(jax.vmap(loop.step, (weight_axes, 0, x_axes)), weights)
    settings = {f.name: getattr(loop, f.name) for f in dataclasses.fields(loop)[1:]}
    state, ys = scan(step, state, xs, **settings)
    return [*state.values(), *ys], [0] * len(state) + [1] * len(ys)


def _loop_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, loop: Loop, types: Any) -> Any:
    fast = functools.partial(run_forward, loop, record=True)
    results = pass_p.bind(
        *primals, fast=fast, plain=loop.plain, types=(*types, *loop.tape.values())
    )
    results, tape = results[: len(types)], results[len(types) :]

    given = _nonzero(tangents)
    active = loop.reached_by(loop.program.inputs[i] for i in given)
    moved = [i for i, slot in enumerate(loop.program.state + loop.program.y) if slot in active]
    linear = _Linear(loop, tuple(given), tuple(moved))
    moved_types = tuple(types[i].to_tangent_aval() for i in moved)
    found = tangent_p.bind(*primals, *tape, *given.values(), linear=linear, types=moved_types)
    return results, _with_zeros(dict(zip(moved, found, strict=True)), types)


def _loop_transpose(cotangents: Sequence[Any], *arguments: Any, loop: Loop, types: Any) -> Any:
    linear = [i for i, argument in enumerate(arguments) if ad.is_undefined_primal(argument)]
    examples = [zeros_of(arguments[i].aval) for i in linear]
    pull = jax.vjp(_varying(loop.plain, arguments, linear), *examples)[1]
    found = dict(zip(linear, pull(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(i) for i in range(len(arguments))]


batching.primitive_batchers[loop_p] = _loop_batch
ad.primitive_jvps[loop_p] = _loop_jvp
ad.primitive_transposes[loop_p] = _loop_transpose


# Its linear part, a function of `(*primals, *tape, *tangents)`.


@dataclasses.dataclass(frozen=True)
class _Linear:
    loop: Loop
    perturbed: tuple[int, ...]  # the loop's arguments that have a tangent
    moved: tuple[int, ...]  # the results that have one

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        num_primals = len(self.loop.program.inputs)
        num_known = num_primals + len(self.loop.tape)
        flat = list(arguments)
        return flat[:num_primals], flat[num_primals:num_known], flat[num_known:]

    def push(self, *arguments: Array) -> list[Array]:
        primals, _, tangents = self.split(arguments)
        given = dict(zip(self.perturbed, tangents, strict=True))
        found = _plain_jvp(self.loop.plain, primals, given)[1]
        return [found[i] for i in self.moved]


tangent_p = _primitive("time_loop_tangent", lambda _, *arguments, linear: linear.push(*arguments))


def _tangent_batch(arguments: Any, axes: Any, *, linear: _Linear, types: Any) -> Any:
    return jax.vmap(linear.push, tuple(axes))(*arguments), [0] * len(types)


def _tangent_jvp(primals: Any, tangents: Any, *, linear: _Linear, types: Any) -> Any:
    return _plain_jvp(linear.push, primals, _nonzero(tangents))


def _tangent_transpose(cotangents: Any, *arguments: Any, linear: _Linear, types: Any) -> Any:
    loop = linear.loop
    primals, tape, tangents = linear.split(arguments)
    given = {linear.moved[i]: d for i, d in _nonzero(cotangents).items()}

    def fast(target: Target, *flat: Array) -> list[Array]:
        primals, tape, d_results = linear.split(flat)
        perturbed = [loop.program.inputs[i] for i in linear.perturbed]
        by_result = dict(zip(results, d_results, strict=True))
        return run_backward(loop, target, perturbed, primals, bind(loop.tape, tape), by_result)

    def plain(*flat: Array) -> list[Array]:
        primals, _, d_results = linear.split(flat)
        varied = _varying(loop.plain, primals, linear.perturbed)
        inputs = [primals[i] for i in linear.perturbed]
        pull = jax.vjp(lambda *xs: [y for i, y in enumerate(varied(*xs)) if i in results], *inputs)[
            1
        ]
        return list(pull(d_results))

    results = tuple(given)
    d_types = tuple(jax.typeof(primals[i]).to_tangent_aval() for i in linear.perturbed)
    found = pass_p.bind(*primals, *tape, *given.values(), fast=fast, plain=plain, types=d_types)
    wanted = [
        d if ad.is_undefined_primal(t) else None for d, t in zip(found, tangents, strict=True)
    ]
    return [None] * (len(primals) + len(tape)) + wanted


batching.primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose


# A tuned pass. `plain` gives the same results as `fast`, less the tape, which has no derivative.

pass_p = _primitive(
    "time_loop_pass", lambda target, *arguments, fast, plain: fast(target, *arguments)
)


def _pass_batch(arguments: Any, axes: Any, *, fast: Flat, plain: Flat, types: Any) -> Any:
    def mapped(target: Target, *arguments: Array) -> Sequence[Array]:
        target = dataclasses.replace(target, vmapped=True)
        return jax.vmap(functools.partial(fast, target), tuple(axes))(*arguments)

    blank = jax.vmap(lambda *_: [zeros_of(t) for t in types], tuple(axes))
    types = tuple(jax.make_jaxpr(blank)(*arguments).out_avals)
    results = pass_p.bind(*arguments, fast=mapped, plain=jax.vmap(plain, tuple(axes)), types=types)
    return results, [0] * len(types)


def _pass_jvp(primals: Any, tangents: Any, *, fast: Flat, plain: Flat, types: Any) -> Any:
    results, found = _plain_jvp(plain, primals, _nonzero(tangents))
    tape = pass_p.bind(*primals, fast=fast, plain=plain, types=types)[len(results) :]
    return [*results, *tape], _with_zeros(dict(enumerate(found)), types)


batching.primitive_batchers[pass_p] = _pass_batch
ad.primitive_jvps[pass_p] = _pass_jvp
