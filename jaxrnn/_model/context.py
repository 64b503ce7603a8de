"""What a `Context` holds during a call, beyond what layers may read."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxrnn._core.arrays import Array, PyTree, Shape
from jaxrnn._core.checks import conform, describe
from jaxrnn._core.layout import Layout
from jaxrnn._core.masks import as_sequence, nan_unless
from jaxrnn._model.handwritten import Scope
from jaxrnn._model.protocol import Context, Layer, params_name, why_not_step
from jaxrnn._model.sequences import TimeAxis


class Interceptor(NamedTuple):
    """How a tool sees inside a model."""

    # Called in the place of each `layer.apply`, as `(layer, params, state, xs, ctx)`.
    apply: Callable[..., tuple[PyTree, PyTree]] | None = None
    # Called after each layer has run, containers included, as `(state, ys, ctx)`.
    observe: Callable[..., None] | None = None


@dataclasses.dataclass
class Shared:
    """What all the contexts of one call share."""

    shapes: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # Checks that run once the jitted call has returned, if their values are concrete.
    input_checks: list[tuple[int, str, Callable[[np.ndarray], None]]] = dataclasses.field(
        default_factory=list
    )
    requirements: list[tuple[str, Array]] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)  # what `step` would raise
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    is_valid: Array | None = None  # `Layout.valid_rows`


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CallContext(Context):
    """`running.RunContext` adds the methods that run layers."""

    _call: Shared = dataclasses.field(default_factory=Shared)
    _time: TimeAxis = TimeAxis()  # noqa: RUF009 (it is frozen)
    _scope: Scope | None = None  # of the hand-written `apply` that is running
    _is_reset_state_given: bool = False  # by that `apply`, through `replace`
    _replay: Iterator[PyTree] | None = None  # what `run` returns while that is traced again
    _wants_ends: bool = False  # under `last_output`
    _interceptor: Interceptor | None = None
    _stand_in: Callable[..., tuple[PyTree, PyTree]] | None = None  # for `run`, in `shapes`
    _callers_layout: Layout | None = None  # in `shapes`, which runs on one step

    @property
    def is_intercepted(self) -> bool:
        return self._interceptor is not None

    def shape_of(self, step_shape: Shape) -> Shape:
        return (self._callers_layout or self._layout).shape_of(step_shape)

    def replace(self, **changes: Any) -> Self:
        if changes.keys() & {"mask", "reset"}:
            mask, reset = (changes.get(name, getattr(self, name)) for name in ("mask", "reset"))
            if "_time" not in changes:
                if mask is not None and reset is not None and jnp.shape(mask) == jnp.shape(reset):
                    changes["reset"] = reset = jnp.logical_and(reset, mask)
                changes["_time"] = TimeAxis(mask, reset, history=(object(),))
        if "reset_state" in changes:
            changes = {"_is_reset_state_given": True, "_resets_to_zeros": False} | changes
        return dataclasses.replace(self, **changes)

    def initial_state(
        self, layer: Layer, params: PyTree, x: PyTree, label: str | None = None
    ) -> PyTree:
        ctx = self if label is None else self.child(label)
        with explaining_errors(layer, params, x, ctx):
            params = checked_params(layer, params, x, ctx)
            return jax.tree.map(jnp.asarray, layer.initial_state(params, x, ctx))

    def refuse_step(self, layer: Layer, reason: str) -> None:
        super().refuse_step(layer, reason)
        self._call.refusals.append(why_not_step(self.name_of(layer), reason))

    def require(self, is_valid: Array, ys: PyTree, message: str) -> PyTree:
        is_valid = jnp.asarray(is_valid)
        if get_opaque_trace_state() == self._call.trace:  # a tracer cannot leave a loop or a cond
            self._call.requirements.append((message, is_valid))
        return nan_unless(as_sequence(is_valid), ys)


def checked_params(layer: Layer, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
    """The params, with the empty dicts that checkpoint formats drop."""
    children = layer.children()
    if not (layer._declares_all_params and (children or layer.declare_params(1))):
        return params
    layer.check_params(params, x, ctx)
    return {label: {} for label in children} | params if isinstance(params, dict) else params


def as_pair(result: Any, name: str) -> tuple[PyTree, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError(f"{name} must return a pair (state, ys), but returned {describe(result)}")
    return result


class MissingKeyError(ValueError):
    """A layer drew random numbers although the caller gave no key."""


@contextlib.contextmanager
def explaining_errors(layer: Layer, params: PyTree, x: PyTree, ctx: CallContext) -> Iterator[None]:
    """Names the cause if a user's layer fails for lack of a key, or on the wrong params."""
    try:
        yield
    except (TypeError, KeyError) as error:
        if ctx.key is None and "PRNG key" in str(error) and "NoneType" in str(error):
            raise MissingKeyError(
                f"{ctx.name_of(layer)} draws random numbers, but no key was given: pass "
                "key=jax.random.key(...), or skip the noise when ctx.key is None"
            ) from error
        try:
            plain = ctx.replace(mask=None, reset=None, _interceptor=None)
            expected = jax.eval_shape(lambda: layer.init(jax.random.key(0), x, plain))
        except Exception:
            raise error from None
        try:
            conform(params, expected, params_name(ctx))
        except ValueError as mismatch:
            shapes = jax.tree.map(lambda leaf: ctx.shape_of(leaf.shape), x)
            raise ValueError(
                f"{ctx.name_of(layer)} cannot run on an input of shape {shapes}: {mismatch}"
            ) from error
        raise
