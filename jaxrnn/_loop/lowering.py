"""Makes primitives whose code is built only when the platform is known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxrnn._loop.strategy import Target
from jaxrnn._types import Array

Flat: TypeAlias = Callable[..., Sequence[Array]]


def late_primitive(name: str, run: Flat) -> Primitive:
    """A primitive that becomes `run(target, *arguments, **params)` when it is lowered.

    Tracing cannot tell where code will run: one trace may be exported for three platforms. The
    primitive takes one more param, `types`, which are those of its results.
    """

    def run_now(*arguments: Array, types: Any, **params: Any) -> Sequence[Array]:
        target = Target(jax.default_backend() == "cpu" and jax.device_count() == 1)
        return jax.jit(functools.partial(run, target, **params))(*arguments)

    def lower(on_cpu: bool, ctx: Any, *arguments: Any, types: Any, **params: Any) -> Any:
        module = ctx.module_context
        is_alone = getattr(module.axis_context, "num_devices", None) == 1
        target = Target(on_cpu and is_alone, exported=module.lowering_parameters.for_export)
        return mlir.lower_fun(functools.partial(run, target, **params))(ctx, *arguments)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(lambda *_, types, **__: types)
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cpu")
    mlir.register_lowering(primitive, functools.partial(lower, False))
    return primitive
