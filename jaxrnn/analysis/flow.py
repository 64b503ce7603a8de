"""How much one step's output depends on each step's state and input."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._core.arrays import Array, ArrayLike, PyTree, is_inexact
from jaxrnn._core.checks import as_array
from jaxrnn._core.labels import named_inputs, numbered
from jaxrnn._core.layout import Layout, local_values
from jaxrnn._core.masks import flip_time, zero_unless
from jaxrnn._core.rows import flatten_rows
from jaxrnn._model import Context, Layer
from jaxrnn._model.calls import checked_call, compiled, run_model
from jaxrnn._model.running import RunContext
from jaxrnn._model.wiring import has_state
from jaxrnn.analysis._steps import at_leaves, run_by_step, step_of

# Zeros that are added to a value at every step. Their gradient is the gradient for that value.
Perturbations: TypeAlias = dict[tuple[str, tuple[str, ...]], list[Array | None]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientFlow:
    """What `gradient_flow` returns. Each array has one number per step and row, like a mask.

    Attributes:
        inputs: by name, the norm for each step's input. A lone array is "input". Token ids have no
            gradient, so each `Embedding`'s output stands for them, under that layer's label.
        states: by the layer's label, the norm for the state that each step reads.
        lags: how many real steps lie between each step and the output. They are negative after it.
        mask: booleans that mark the real steps.
    """

    inputs: dict[str, Array]
    states: dict[str, Array]
    lags: Array
    mask: Array


def gradient_flow(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    at: ArrayLike = -1,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: PyTree = None,
    constants: PyTree = None,
    key: Array | None = None,
    time_major: bool | None = None,
    batch_rank: int | None = None,
) -> GradientFlow:
    """The Frobenius norms of the Jacobians of one step's output. For each row, and t = 0, ..., T-1:

        inputs[t] = norm(d ys[at] / d xs[t])
        states[t] = norm(d ys[at] / d state[t-1])

    Norms that fall with the lag show vanishing gradients, and rising ones exploding ones. They are
    exact, and cost one backward pass for each feature of the output. A layer with state and an
    `apply` of your own is run one step at a time, so it must not read the future. The arguments
    other than `at` are `apply`'s.

    Args:
        at: the output's step, or one for each row. A negative one counts real steps from the row's
            end, and -1 is the default. A traced one is clamped.

    Returns:
        A `GradientFlow`, whose arrays are `[T, *batch]`.

    Examples:
        >>> model = rnn.Elman(1, bias=False, activation="none")
        >>> params = {"w_x": [[1.0]], "w_h": [[0.5]]}
        >>> flow = rnn.analysis.gradient_flow(model, params, jnp.ones((3, 1)))
        >>> flow.lags.tolist(), flow.inputs["input"].tolist()
        ([2, 1, 0], [0.25, 0.5, 1.0])
    """
    layout, call = checked_call(
        model,
        params,
        xs,
        state=state,
        lengths=lengths,
        mask=mask,
        reset=reset,
        reset_state=reset_state,
        constants=constants,
        key=key,
        time_major=time_major,
        batch_rank=batch_rank,
    )
    return compiled(_gradient_flow, model, layout, call, _checked_step(at, layout))


def _checked_step(at: Any, layout: Layout) -> Any:
    at, limit = as_array(at, "at"), layout.num_steps
    if not jnp.issubdtype(at.dtype, jnp.integer) or at.shape not in ((), layout.batch_shape):
        raise ValueError(
            f"at must be one integer, or have shape {layout.batch_shape}, but has shape {at.shape} "
            f"and dtype {at.dtype}"
        )
    steps = None if jax.export.is_symbolic_dim(limit) or not limit else local_values(at)
    if steps is not None and ((steps < -limit) | (steps >= limit)).any():
        raise ValueError(f"at must be one of the {limit} steps, but is {steps}")
    return at.astype(np.int32)


def _gradient_flow(
    model: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: RunContext, at: Array
) -> GradientFlow:
    if model.changes_time:
        raise ValueError("gradient_flow counts lags in steps, but the model changes the time axis")
    layout = ctx._layout
    mask, batch_rank = layout.real_steps(ctx.mask), len(layout.batch_shape)
    steps = jnp.expand_dims(jnp.arange(layout.num_steps, dtype=jnp.int32), range(1, mask.ndim))
    so_far = jnp.cumsum(mask.astype(jnp.int32), axis=0)
    at = jnp.broadcast_to(at, layout.batch_shape)[None]
    from_end = mask & (so_far == mask.sum(axis=0, keepdims=True, dtype=jnp.int32) + at + 1)
    is_output = jnp.where(at < 0, from_end, steps == jnp.minimum(at, layout.num_steps - 1))

    def output(perturbations: Perturbations) -> Array:
        perturber = _Perturber(perturbations)
        named = named_inputs(xs)
        perturbed = {
            name: perturber.add(("inputs", (str(name),)), x, ctx) for name, x in named.items()
        }
        inputs = perturbed if isinstance(xs, Mapping) else perturbed["input"]
        intercepted = ctx.replace(_interceptor=at_leaves(perturber.apply))
        ys = run_model(model, params, state, inputs, intercepted)[1]
        return zero_unless(is_output, flatten_rows(ys, 1 + batch_rank)).sum(axis=0)

    def needed_perturbations() -> Perturbations:
        perturbations: Perturbations = {}
        output(perturbations)
        return perturbations

    shapes = jax.eval_shape(needed_perturbations)
    y, vjp = jax.vjp(output, jax.tree.map(jnp.zeros_like, shapes))

    def add_feature(norms: Any, feature: Array) -> tuple[Any, None]:
        (gradients,) = vjp(
            jnp.broadcast_to(jax.nn.one_hot(feature, y.shape[-1], dtype=y.dtype), y.shape)
        )
        own = {p: _norm(flatten_rows(gradients[p], mask.ndim)).astype(y.dtype) for p in norms}
        return jax.tree.map(lambda *both: _norm(jnp.stack(both, axis=-1)), norms, own), None

    places = {
        p: jnp.zeros(mask.shape, y.dtype) for p, leaves in shapes.items() if jax.tree.leaves(leaves)
    }
    norms = lax.scan(add_feature, places, jnp.arange(y.shape[-1]))[0]
    inputs: dict[str, Array] = {}
    states: dict[str, Array] = {}
    for (kind, path), norm in norms.items():
        named = states if kind == "states" else inputs
        named[numbered("/".join(path), named)] = norm
    lags = zero_unless(is_output, so_far).sum(axis=0, keepdims=True, dtype=jnp.int32) - so_far
    return layout.from_time_major(GradientFlow(inputs, states, lags, mask))


class _Perturber:
    """Adds its perturbations to states and embeddings. It creates the missing ones as zeros."""

    def __init__(self, perturbations: Perturbations):
        self._perturbations = perturbations

    def add(self, place: tuple[str, tuple[str, ...]], sequence: PyTree, ctx: Context) -> PyTree:
        return _plus(sequence, self._at(place, sequence, ctx))

    def _at(
        self, place: tuple[str, tuple[str, ...]], like: PyTree, ctx: Context
    ) -> list[Array | None]:
        zeros = [jnp.zeros_like(x) if is_inexact(x) else None for x in jax.tree.leaves(like)]
        perturbations = self._perturbations.setdefault(place, zeros)
        return flip_time(perturbations) if ctx._flipped else perturbations

    def apply(
        self, layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> PyTree:
        if not has_state(state):
            state, ys = layer.apply(params, state, xs, ctx)
            if layer.input_rank() == 0:  # it reads token ids
                ys = self.add(("embeddings", ctx._path), ys, ctx)
            return state, ys

        def step(state: PyTree, x: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
            return step_of(layer, params)(_plus(state, x[1]), x[0], ctx)

        over_time = jax.tree.map(lambda s: lax.broadcast(s, (ctx._layout.num_steps,)), state)
        perturbations = self._at(("states", ctx._path), over_time, ctx)
        return run_by_step(step, state, xs, perturbations, ctx)


def _plus(tree: PyTree, perturbations: list[Array | None]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, perturbations, strict=True)
    return jax.tree.unflatten(structure, [x if added is None else x + added for x, added in pairs])


def _norm(vectors: Array) -> Array:
    """Scaled first, since the square of a vanishing gradient would underflow."""
    largest = lax.stop_gradient(jnp.max(abs(vectors), axis=-1, initial=0))
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    squares = jnp.square(vectors / scale[..., None]).sum(axis=-1)
    is_zero = largest == 0  # where the square root has no derivative
    return jnp.where(is_zero, 0, scale * jnp.sqrt(jnp.where(is_zero, 1, squares)))
