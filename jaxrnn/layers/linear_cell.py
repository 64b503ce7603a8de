"""The base of the cells that can run in parallel over time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import (
    Array,
    PyTree,
    result_types,
    zeros_of,
)
from jaxrnn._core.masks import zero_unless
from jaxrnn.layers.base import Cell
from jaxrnn.layers.context import Context
from jaxrnn.linear import Method, by_method, check_method, in_parallel


class LinearCell(Cell):
    """A cell whose state follows a linear recurrence, so that it can run in parallel over time.

        a, b = coefficients(params, x)
        h'   = a * h + b
        y    = output(params, h', x)

    Define `coefficients`, and `declare_params` or `init`. `b` is `[*batch, ...]` and `a` broadcasts
    against it. The state starts as zeros like `b`.

    Attributes:
        method: as for `linear_scan`. Checkpoints and truncation always run in sequence.

    Examples:
        >>> class Halving(rnn.LinearCell):
        ...     def coefficients(self, params, x):
        ...         return 0.5, x
        >>> rnn.apply(Halving(), {}, jnp.ones((3, 1)))[1].tolist()
        [[1.0], [1.5], [1.75]]
    """

    method: Method = None

    def coefficients(self, params: PyTree, x: PyTree) -> tuple[Array, Array]:
        """Returns `(a, b)` for one step."""
        raise NotImplementedError(f"{type(self).__name__} must define coefficients")

    def output(self, params: PyTree, h: Array, x: PyTree) -> PyTree:
        """Returns the step's output, by default the new state `h`."""
        return h

    def gates(self, params: PyTree, x: PyTree) -> dict[str, Array]:
        """Values for `analysis.trace` to show, by name. By default none."""
        return {}

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> Array:
        return zeros_of(result_types(lambda: self.coefficients(params, self.project(params, x))[1]))

    def step(self, params: PyTree, h: Array, x: PyTree, ctx: Context) -> tuple[Array, PyTree]:
        for name, gate in self.gates(params, x).items():
            ctx.record(name, gate)
        a, b = self.coefficients(params, x)
        h = a * h + b
        return h, self.output(params, h, x)

    @property
    def follows_step(self) -> bool:
        return type(self).apply is LinearCell.apply

    def apply(self, params: PyTree, state: Array, xs: PyTree, ctx: Context) -> tuple[Array, PyTree]:
        def terms(x: PyTree) -> tuple[Array, Array]:
            a, b = self.coefficients(params, x)
            return lax.broadcast_to_rank(jnp.asarray(a, state.dtype), b.ndim), b.astype(state.dtype)

        def at_once(state: Array, xs: PyTree) -> tuple[Array, PyTree]:
            restart = state if ctx.reset is None else ctx.restart_state(self, params, xs)
            zs = jax.vmap(functools.partial(self.project, params))(zero_unless(ctx.mask, xs))
            order: dict[str, Any] = {"mask": ctx.mask, "reset": ctx.reset, "reverse": ctx._reverse}
            state, hs = in_parallel(*jax.vmap(terms)(zs), state, restart, **order)
            return state, zero_unless(
                ctx.mask, jax.vmap(functools.partial(self.output, params))(hs, zs)
            )

        check_method(self.method)
        by_step = functools.partial(super().apply, params, ctx=ctx)
        if type(self).step is not LinearCell.step or not ctx._options.are_within(
            "unroll", "backend"
        ):
            return by_step(state, xs)
        shape = jax.tree.leaves(xs)[0].shape[0], *state.shape
        return by_method(self.method, shape, by_step, at_once, state, xs)
