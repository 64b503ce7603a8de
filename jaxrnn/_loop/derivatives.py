"""Gives the loop a tuned gradient without taking away any other derivative.

`jax.custom_vjp` would forbid forward mode. Instead, the loop's `jvp` is a forward pass that records
a tape, followed by a linear primitive:

    tangent_p   evaluated, it is the plain loop's `jvp`; transposed, it is the tuned backward pass
    pass_p      a tuned forward or backward pass; differentiated again, it is its plain twin

So a first gradient is tuned, and everything else is what JAX derives from `lax.scan`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from jaxrnn._core.arrays import Array, ArrayType, Flat, is_inexact, varying, zeros_of
from jaxrnn._core.checks import is_key
from jaxrnn._loop.backend import Target
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.lowering import late_primitive
from jaxrnn._loop.passes import run_backward, run_forward
from jaxrnn._loop.program import bind


def loop_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, loop: Loop, types: Any, **_: Any
) -> Any:
    given = _nonzero(tangents)
    active = loop.reached_by(loop.program.inputs[i] for i in given)
    tuned = loop.for_gradient(active)
    moved = [i for i, slot in enumerate(loop.program.state + loop.program.y) if slot in active]
    linear = _Linear(loop, tuned, tuple(given), tuple(moved))

    fast = functools.partial(run_forward, loop=tuned, record=True)
    results = pass_p.bind(
        *primals, fast=fast, plain=linear.values, types=(*types, *tuned.tape.values())
    )
    results, tape = results[: len(types)], results[len(types) :]
    moved_types = tuple(types[i].to_tangent_aval() for i in moved)
    # The backward pass draws again what the forward pass drew, and JAX's checker must be told so.
    again = [jax.random.clone(primal) if is_key(primal) else primal for primal in primals]
    found = tangent_p.bind(*again, *tape, *given.values(), linear=linear, types=moved_types)
    return results, _with_zeros(dict(zip(moved, found, strict=True)), types)


def loop_transpose(
    cotangents: Sequence[Any], *arguments: Any, loop: Loop, types: Any, **_: Any
) -> Any:
    """For a loop that is itself linear, as in `jax.linear_transpose`."""
    linear = [i for i, argument in enumerate(arguments) if ad.is_undefined_primal(argument)]
    examples = [zeros_of(arguments[i].aval) for i in linear]
    function: Any = varying(loop.plain, arguments, linear)
    _, pull = jax.vjp(function, *examples)
    pulled = pull(list(map(ad.instantiate_zeros, cotangents)))
    found = dict(zip(linear, pulled, strict=True))
    return [found.get(i) for i in range(len(arguments))]


@dataclasses.dataclass(frozen=True)
class _Linear:
    """The loop's linear part, or its transpose: functions of `(*primals, *tape, *derivatives)`."""

    loop: Loop
    tuned: Loop  # the same, for the tuned passes
    perturbed: tuple[int, ...]  # the loop's arguments that have a derivative
    moved: tuple[int, ...]  # the results that have one

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        num_primals = len(self.loop.program.inputs)
        num_known = num_primals + len(self.tuned.tape)
        flat = list(arguments)
        return flat[:num_primals], flat[num_primals:num_known], flat[num_known:]

    def _plain_part(self, primals: list[Array]) -> tuple[Flat, list[Array]]:
        varied = varying(self.loop.plain, primals, self.perturbed)
        inputs = [primals[i] for i in self.perturbed]
        return lambda *xs: [y for i, y in enumerate(varied(*xs)) if i in self.moved], inputs

    def values(self, *primals: Array) -> list[Array]:
        """The loop's results as its derivative computes them: by the custom rules in its step."""
        function: Any = varying(self.loop.plain, primals, self.perturbed)
        return jax.vjp(function, *(primals[i] for i in self.perturbed))[0]

    def push(self, *arguments: Array) -> list[Array]:
        primals, _, tangents = self.split(arguments)
        return jax.jvp(*self._plain_part(primals), tangents)[1]

    def pull(self, *arguments: Array) -> list[Array]:
        primals, _, cotangents = self.split(arguments)
        function, inputs = self._plain_part(primals)
        return list(jax.vjp(function, *inputs)[1](cotangents))

    def tuned_pull(self, target: Target, *arguments: Array, **_: Any) -> list[Array]:
        primals, tape, cotangents = self.split(arguments)
        perturbed = [self.loop.program.inputs[i] for i in self.perturbed]
        d_results = dict(zip(self.moved, cotangents, strict=True))
        return run_backward(
            self.tuned, target, perturbed, primals, bind(self.tuned.tape, tape), d_results
        )


def _tangent_batch(arguments: Any, axes: Any, *, linear: _Linear, types: Any, **_: Any) -> Any:
    return jax.vmap(linear.push, tuple(axes))(*arguments), [0] * len(types)


def _tangent_jvp(primals: Any, tangents: Any, *, linear: _Linear, types: Any, **_: Any) -> Any:
    return _jvp(linear.push, primals, _nonzero(tangents))


def _tangent_transpose(
    cotangents: Any, *arguments: Any, linear: _Linear, types: Any, **_: Any
) -> Any:
    primals, tape, tangents = linear.split(arguments)
    given = _nonzero(cotangents)
    linear = dataclasses.replace(linear, moved=tuple(linear.moved[i] for i in given))
    found = pass_p.bind(
        *(*primals, *tape, *given.values()),
        fast=linear.tuned_pull,
        plain=linear.pull,
        types=tuple(jax.typeof(primals[i]).to_tangent_aval() for i in linear.perturbed),
    )
    wanted = [
        d if ad.is_undefined_primal(t) else None for d, t in zip(found, tangents, strict=True)
    ]
    return [None] * (len(primals) + len(tape)) + wanted


tangent_p = late_primitive(
    "time_loop_tangent", lambda _, *arguments, linear, unused: linear.push(*arguments)
)
batching.primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose


def _pass_batch(arguments: Any, axes: Any, *, fast: Flat, plain: Flat, types: Any, **_: Any) -> Any:
    size = next(a.shape[axis] for a, axis in zip(arguments, axes, strict=True) if axis is not None)

    def mapped(target: Target, *arguments: Array, unused: Any) -> Sequence[Array]:
        target = dataclasses.replace(target, members=target.members * size)
        return jax.vmap(functools.partial(fast, target, unused=unused), tuple(axes))(*arguments)

    blank = jax.vmap(lambda *_: [zeros_of(t) for t in types], tuple(axes))
    types = tuple(jax.make_jaxpr(blank)(*arguments).out_avals)
    results = pass_p.bind(*arguments, fast=mapped, plain=jax.vmap(plain, tuple(axes)), types=types)
    return results, [0] * len(types)


def _pass_jvp(primals: Any, tangents: Any, *, fast: Flat, plain: Flat, types: Any, **_: Any) -> Any:
    # `plain` gives the results of `fast` less the tape, a mere cache with no derivative.
    results, found = _jvp(plain, primals, _nonzero(tangents))
    tape = pass_p.bind(*primals, fast=fast, plain=plain, types=types)[len(results) :]
    return [*results, *tape], _with_zeros(dict(enumerate(found)), types)


pass_p = late_primitive(
    "time_loop_pass",
    lambda target, *arguments, fast, plain, unused: fast(target, *arguments, unused=unused),
)
batching.primitive_batchers[pass_p] = _pass_batch
ad.primitive_jvps[pass_p] = _pass_jvp


def _jvp(function: Flat, primals: Sequence[Array], tangents: dict[int, Array]) -> Any:
    varied = varying(function, primals, list(tangents))
    return jax.jvp(varied, [primals[i] for i in tangents], list(tangents.values()))


def _nonzero(derivatives: Sequence[Any]) -> dict[int, Array]:
    return {i: d for i, d in enumerate(derivatives) if not isinstance(d, ad.Zero)}


def _with_zeros(tangents: dict[int, Array], types: Sequence[ArrayType]) -> list[Any]:
    return [
        tangents[i] if i in tangents and is_inexact(t) else ad.Zero(t.to_tangent_aval())
        for i, t in enumerate(types)
    ]
