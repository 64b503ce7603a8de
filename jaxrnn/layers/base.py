"""The two classes that every layer derives from."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._checks import check_flag
from jaxrnn._loop import Options
from jaxrnn._types import Array, PyTree, blank_step
from jaxrnn.layers.context import Context
from jaxrnn.scan import run_steps


class Ending(NamedTuple):
    """A layer's output once it has read a whole sequence."""

    y: PyTree
    at_start: float | np.ndarray = 0.0  # 1 for a feature that ends at the first step, 0 at the last


def mixed_at_start(endings: Iterable[Ending]) -> float:
    """`at_start` for features that are made from all those of the endings."""
    return float(np.mean([np.mean(ending.at_start) for ending in endings] or 0.0))


class Source(NamedTuple):
    """What an inner layer reads: the output of another, or its container's input."""

    text: str  # as a user writes it
    label: str | None  # None for the input


class Node(NamedTuple):
    """A layer inside another."""

    layer: "Layer"
    sources: tuple[Source, ...] = (Source("input", None),)
    owner: str | None = None  # the label of the layer whose params it shares


class Wiring(NamedTuple):
    """The inside of a container, in an order in which it can run."""

    nodes: dict[str, Node]
    outputs: tuple[Source, ...]

    @classmethod
    def side_by_side(cls, layers: Mapping[str, "Layer"]) -> "Wiring":
        nodes = {label: Node(layer) for label, layer in layers.items()}
        return cls(nodes, tuple(Source(label, label) for label in nodes))

    def layers(self) -> list[tuple[str, "Layer"]]:
        return [(label, node.layer) for label, node in self.nodes.items()]


class Layer:
    """A function from sequences to sequences, described by settings and holding no arrays.

    Subclass it as a frozen dataclass, so that equal layers share a compilation. For a layer that
    works step by step, subclass `Cell` instead. `xs` is zero at masked steps and `ys` is made so; a
    layer with state must itself follow `ctx.mask` and `ctx.reset`, as `time_loop` does.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Scale(rnn.Layer):
        ...     def init(self, key, x, ctx):
        ...         return {"gain": jnp.full((), 2.0)}
        ...     def apply(self, params, state, xs, ctx):
        ...         return state, params["gain"] * xs
        >>> xs = jnp.ones((2, 1))
        >>> rnn.apply(Scale(), rnn.init(Scale(), jax.random.key(0), xs), xs)[1].tolist()
        [[2.0], [2.0]]
    """

    # True for a layer whose `apply` already hides masked steps, coming in and going out.
    _masks_itself: ClassVar[bool] = False
    # True for a layer that takes any shape and leaves each feature in its place.
    _keeps_shape: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_static(cls)  # so that layers pass through jit as arguments

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        """Returns new params, by default none. `x` is zeros like one step, `[*batch, ...]`."""
        return {}

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """Returns the state before a sequence, by default empty. `x` is as in `init`."""
        return ()

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        """Returns `(state, ys)`. `xs` and `ys` are always time-major, `[T, *batch, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    def _restart(self, params: PyTree, xs: PyTree, ctx: Context) -> PyTree:
        """What the state becomes at a reset."""
        if ctx.reset_state is not None:
            return ctx.reset_state
        ctx = ctx.replace(mask=None, reset=None, _watch=None)
        return jax.tree.map(jnp.asarray, self.initial_state(params, blank_step(xs), ctx))

    def _input_rank(self) -> int | None:
        """How many feature axes the input has, if the layer knows."""
        return None

    def _wiring(self) -> Wiring | None:
        """The layers whose params and state this one keeps under their labels, if there are any."""
        return None

    def _can_reverse(self) -> bool:
        """Whether `apply` obeys `ctx._reverse`, which saves flipping its input and output."""
        return False

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        """Checks the caller's own `xs`, before `jit` hides their values."""

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending | None:
        """What `last_output` returns, if it is not the output at the last real step."""
        return None


class Cell(Layer):
    """A layer that is written as one step, and runs on `time_loop`.

    For t = 0, ..., T-1:

        state, ys[t] = step(params, state, project(params, xs[t]), ctx)

    Define `init`, `initial_state` and `step`. Padding, resets, reversal, checkpoints and the tuned
    gradient then need no code. Each leaf of the state and of the output is `[*batch, ...]`.

    Attributes:
        feature_rank: how many axes of the input are neither time nor batch: 3 for images, 0 for
            token ids. It is needed only when no mask, lengths or `batch_rank` shows the batch axes.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Sum(rnn.Cell):
        ...     def initial_state(self, params, x, ctx):
        ...         return jnp.zeros_like(x)
        ...     def step(self, params, total, x, ctx):
        ...         return total + x, total + x
        >>> rnn.apply(Sum(), {}, jnp.ones((3, 1)), reset=[0, 0, 1])[1].tolist()
        [[1.0], [2.0], [1.0]]
    """

    feature_rank: ClassVar[int] = 1
    _masks_itself: ClassVar[bool] = True

    def project(self, params: PyTree, x: PyTree) -> PyTree:
        """Optional work on a step's input that needs no state, and so may leave the loop."""
        return x

    def step(self, params: PyTree, state: PyTree, z: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
        """Returns `(state, y)`. `z` is what `project` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        num_steps = jax.tree.leaves(xs)[0].shape[0]
        keys = None if ctx.key is None else jax.random.split(ctx.key, num_steps)
        inner = ctx.replace(_reverse=False, _watch=None, _record=None)

        def step(state: PyTree, x: PyTree, this_step: dict[str, Any]) -> tuple[PyTree, PyTree]:
            return self.step(params, state, self.project(params, x), inner.replace(**this_step))

        return run_steps(
            step,
            jax.tree.map(jnp.asarray, state),
            xs,
            {"key": keys, "mask": ctx.mask, "reset": ctx.reset},
            num_steps=num_steps,
            mask=ctx.mask,
            reset=ctx.reset,
            reset_state=None if ctx.reset is None else self._restart(params, xs, ctx),
            reverse=ctx._reverse,
            options=Options(ctx.checkpoint_every, ctx.unroll, ctx.backend),
            name=f"the step of {label_of(self, ctx)}",
        )

    def _input_rank(self) -> int | None:
        return self.feature_rank

    def _can_reverse(self) -> bool:
        return type(self).apply is Cell.apply


def label_of(layer: Layer, ctx: Context) -> str:
    """How an error names a layer: `LSTM 'enc/forward'`."""
    name = type(layer).__name__
    return f"{name} {'/'.join(ctx._path)!r}" if ctx._path else name


def check_layer(layer: Any, name: str) -> None:
    if not isinstance(layer, Layer):
        raise ValueError(f"{name} must be a layer, such as LSTM(8), but is {layer!r}")
    try:
        hash(layer)
    except TypeError as error:
        raise ValueError(
            f"{name} must be hashable, but {type(layer).__name__} is not ({error}). "
            "Make it a frozen dataclass, with tuples for lists and its arrays in params."
        ) from None


def check_flags(layer: Any) -> None:
    """Checks the settings of a dataclass that are declared as `bool`."""
    for field in dataclasses.fields(layer):
        if field.type is bool:
            check_flag(getattr(layer, field.name), field.name)


def set_fields(layer: Layer, **values: Any) -> None:
    """Lets a frozen layer store the checked form of its settings."""
    for name, value in values.items():
        object.__setattr__(layer, name, value)
