"""Ways to put cells and layers together."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._checks import as_array, describe
from jaxrnn._masks import (
    as_sequence,
    flip_time,
    only_step,
    resets_going_back,
    where_features_end,
)
from jaxrnn._types import Array, ArrayLike, PyTree, promoted_dtype
from jaxrnn.layers._calls import (
    Part,
    blank_output,
    check_same_shapes,
    end_layer,
    parts_of,
    run_layer,
    run_on_ending,
    start_layer,
)
from jaxrnn.layers._repeats import run_in_turn, start_in_turn
from jaxrnn.layers.base import (
    Ending,
    Layer,
    Node,
    Source,
    Wiring,
    check_layer,
    label_of,
    mixed_at_start,
    set_fields,
)
from jaxrnn.layers.context import Context, key_for


def multiRNNCell(
    lstmCells: Sequence[Callable[[Array, Array, Array], tuple[Array, Array]]],
    data: ArrayLike,
    c: Sequence[ArrayLike],
    h: Sequence[ArrayLike],
) -> tuple[list[Array], list[Array]]:
    """One time step of a stack of LSTM cells, as TensorFlow.js computes it.

        newC[k], newH[k] = lstmCells[k](newH[k-1], c[k], h[k]),  with newH[-1] = data

    Args:
        lstmCells: functions `(input, c, h) -> (newC, newH)`. Their widths may differ.
        data: `[B, I]`.
        c: one array `[B, H_k]` for each cell.
        h: likewise.

    Returns:
        The list of `newC` and the list of `newH`.

    Examples:
        >>> cell = lambda x, c, h: (c + x, 2 * x)
        >>> new_c, new_h = rnn.multiRNNCell([cell, cell], [[1.0]], [[[0.0]]] * 2, [[[0.0]]] * 2)
        >>> [h.item() for h in new_h]
        [2.0, 4.0]
    """
    if not isinstance(lstmCells, Sequence) or not all(map(callable, lstmCells)):
        raise ValueError(f"lstmCells must be a list of functions, but is {describe(lstmCells)}")
    for name, states in (("c", c), ("h", h)):
        is_list = isinstance(states, Sequence) or np.ndim(states) == 3
        if not is_list or len(states) != len(lstmCells):
            raise ValueError(
                f"{name} must hold one state for each of the {len(lstmCells)} cells, "
                f"but is {describe(states)}"
            )

    x, new_c, new_h = jnp.asarray(as_array(data, "data")), [], []
    for k, cell in enumerate(lstmCells):
        c_k, h_k = (jnp.asarray(as_array(s[k], f"{name}[{k}]")) for name, s in (("c", c), ("h", h)))
        try:
            c_k, x = cell(x, c_k, h_k)
        except ValueError as error:
            raise ValueError(f"lstmCells[{k}]: {error}") from error
        new_c.append(c_k)
        new_h.append(x)
    return new_c, new_h


@dataclasses.dataclass(frozen=True, init=False)
class Stack(Layer):
    """Layers in a row, each reading the whole output of the one before: `ys = f_n(... f_1(xs))`.

    Its params and its state are dicts with one entry per label.

    Args:
        layers: a dict from labels to layers, in order; or a list, whose labels are "0", "1", ...

    Attributes:
        layers: the `(label, layer)` pairs.

    Examples:
        >>> model, xs = rnn.Stack({"rnn": rnn.GRU(8), "head": rnn.Dense(2)}), jnp.ones((5, 4, 3))
        >>> state, ys = rnn.apply(model, rnn.init(model, jax.random.key(0), xs), xs)
        >>> state["rnn"].shape, ys.shape
        ((4, 8), (5, 4, 2))
    """

    layers: tuple[tuple[str, Layer], ...]
    _masks_itself: ClassVar[bool] = True

    def __init__(self, layers: Mapping[str, Layer] | Sequence[Layer] | Sequence[tuple[str, Layer]]):
        if not isinstance(layers, Mapping | list | tuple) or not layers:
            raise ValueError(f"layers must be a dict or list of layers, but is {describe(layers)}")
        entries: Any = layers.items() if isinstance(layers, Mapping) else layers
        pairs = [
            e if isinstance(e, tuple) and len(e) == 2 else (str(i), e)
            for i, e in enumerate(entries)
        ]
        labels = [label for label, _ in pairs]
        if not all(isinstance(label, str) for label in labels) or len(set(labels)) < len(labels):
            raise ValueError(f"the labels of layers must be distinct strings, but are {labels}")
        for label, layer in pairs:
            check_layer(layer, f"layers[{label!r}]")
        set_fields(self, layers=tuple(pairs))

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        params = {}
        for label, layer, _, inner in parts_of(self.layers, {}, ctx):
            params[label] = layer.init(key_for(label, key), x, inner)
            x = blank_output(layer, params[label], x, inner)
        return params

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return start_in_turn(parts_of(self.layers, params, ctx), x)

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        return run_in_turn(parts_of(self.layers, params, ctx), state, xs)

    def _wiring(self) -> Wiring:
        nodes, source = {}, Source("input", None)
        for label, layer in self.layers:
            nodes[label], source = Node(layer, (source,)), Source(label, label)
        return Wiring(nodes, (source,))

    def _input_rank(self) -> int | None:
        ranks = (layer._input_rank() for _, layer in self.layers if not layer._keeps_shape)
        return next(ranks, None)

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        label, first = self.layers[0]
        first._check_values(xs, real_steps, ctx.child(label))

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending | None:
        parts = parts_of(self.layers, params, ctx)
        stateful = [i for i, (label, *_) in enumerate(parts) if jax.tree.leaves(state[label])]
        if not stateful:
            return None
        _, xs = run_in_turn(parts[: stateful[-1]], state, xs)
        label, layer, own, inner = parts[stateful[-1]]
        ending = end_layer(layer, own, state[label], xs, inner)
        for part in parts[stateful[-1] + 1 :]:
            ending = run_on_ending(part, state[part.label], ending)
        return ending


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer):
    """A layer around one other, which adds no level to params or state."""

    layer: Layer

    def __post_init__(self) -> None:
        check_layer(self.layer, "layer")

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        return self.layer.init(key, x, ctx)

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return self.layer.initial_state(params, x, ctx)

    def _wiring(self) -> Wiring | None:
        return self.layer._wiring()

    def _input_rank(self) -> int | None:
        return self.layer._input_rank()

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        self.layer._check_values(xs, real_steps, ctx)


@dataclasses.dataclass(frozen=True)
class Reverse(Wrapper):
    """Runs a layer from the last step to the first: `ys = flip(layer(flip(xs)))`.

    `ys[t]` still belongs to `xs[t]`. Padding is skipped, and no state crosses a reset. Its params,
    state and shapes are the layer's own. It reads the future, so `step` refuses it.

    Examples:
        >>> model = rnn.Reverse(rnn.Elman(1, bias=False, activation="none"))
        >>> params = {"w_x": [[1.0]], "w_h": [[1.0]]}
        >>> rnn.apply(model, params, jnp.ones((3, 1)), lengths=2)[1].tolist()
        [[2.0], [1.0], [0.0]]
    """

    _masks_itself: ClassVar[bool] = True

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        _refuse_single_step(self, ctx)
        if not self._flips_inputs():
            backwards = ctx.replace(reset=_restarts(ctx), _reverse=True)
            return run_layer(self.layer, params, state, xs, backwards)
        state, ys = run_layer(self.layer, params, state, flip_time(xs), _flipped(ctx))
        return state, flip_time(ys)

    def _flips_inputs(self) -> bool:
        return not self.layer._can_reverse()

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        y, at_start = end_layer(self.layer, params, state, flip_time(xs), _flipped(ctx))
        return Ending(y, 1 - at_start)


def _restarts(ctx: Context) -> Array | None:
    if ctx.reset is None or ctx._reset_going_back is not None:
        return ctx._reset_going_back
    return resets_going_back(ctx.reset, ctx.mask)


def _flipped(ctx: Context) -> Context:
    mask, reset, going_back = flip_time((ctx.mask, _restarts(ctx), ctx.reset))
    return ctx.replace(mask=mask, reset=reset, _reset_going_back=going_back)


def _refuse_single_step(layer: Layer, ctx: Context) -> None:
    if ctx._layout.time_axis is None:
        raise ValueError(
            f"step cannot run {label_of(layer, ctx)}, which reads the future: only apply and "
            "last_output can, on whole sequences"
        )


@dataclasses.dataclass(frozen=True)
class Residual(Wrapper):
    """Adds a layer's input to its output, `ys = xs + layer(xs)`, so the two must have one shape.

    Its params and state are the layer's own.

    Examples:
        >>> rnn.apply(rnn.Residual(rnn.Dense(1, bias=False)), {"w": [[2.0]]}, [[5.0]])[1].tolist()
        [[15.0]]
    """

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        state, ys = run_layer(self.layer, params, state, xs, ctx)
        self._check(xs, ys, ctx)
        return state, _combine(operator.add, xs, ys)

    def _check(self, xs: PyTree, ys: PyTree, ctx: Context) -> None:
        action = f"{label_of(self, ctx)} adds its input to its layer's output"
        check_same_shapes(xs, ys, action, ctx)

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        y, at_start = end_layer(self.layer, params, state, xs, ctx)
        x = where_features_end(xs, ctx.mask, at_start)
        self._check(as_sequence(x), as_sequence(y), ctx)
        return Ending(_combine(operator.add, x, y), at_start)


class SideBySide(Layer):
    """Layers that read the same input, and keep their params and state under their labels."""

    _masks_itself: ClassVar[bool] = True

    def _wiring(self) -> Wiring:
        raise NotImplementedError

    def _parts(self, params: Any, ctx: Context) -> list[Part]:
        return parts_of(self._wiring().layers(), params, ctx)

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        parts = self._parts({}, ctx)
        return {
            label: layer.init(key_for(label, key), x, inner) for label, layer, _, inner in parts
        }

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        parts = self._parts(params, ctx)
        return {label: start_layer(layer, own, x, inner) for label, layer, own, inner in parts}


_MERGES: dict[str, Callable[[Array, Array], Array]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], axis=-1),
    "sum": operator.add,
    "mul": operator.mul,
    "mean": lambda a, b: a / 2 + b / 2,
}


@dataclasses.dataclass(frozen=True, init=False)
class Bidirectional(SideBySide):
    """Reads a sequence both ways: `ys = merge(forward(xs), Reverse(backward)(xs))`.

    Its params and its state are dicts with the keys "forward" and "backward". It reads the future,
    so `step` refuses it.

    Args:
        forward: any layer.
        backward: by default a layer like `forward`, with weights of its own.
        merge: "concat", which puts the forward features first; or "sum", "mul" or "mean", for which
            the two outputs must have one shape.

    Examples:
        >>> model, xs = rnn.Bidirectional(rnn.LSTM(8), rnn.GRU(4)), jnp.ones((5, 2, 3))
        >>> state, ys = rnn.apply(model, rnn.init(model, jax.random.key(0), xs), xs)
        >>> state["backward"].shape, ys.shape
        ((2, 4), (5, 2, 12))
    """

    forward: Layer
    backward: Layer
    merge: str = dataclasses.field(default="concat", kw_only=True)

    def __init__(self, forward: Layer, backward: Layer | None = None, *, merge: str = "concat"):
        backward = forward if backward is None else backward
        check_layer(forward, "forward")
        check_layer(backward, "backward")
        if not isinstance(merge, str) or merge not in _MERGES:
            raise ValueError(f"merge must be one of {list(_MERGES)}, but is {merge!r}")
        set_fields(self, forward=forward, backward=backward, merge=merge)

    def _wiring(self) -> Wiring:
        return Wiring.side_by_side({"forward": self.forward, "backward": Reverse(self.backward)})

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        _refuse_single_step(self, ctx)
        new_state, ys = {}, {}
        for label, layer, own, inner in self._parts(params, ctx):
            new_state[label], ys[label] = run_layer(layer, own, state[label], xs, inner)
        return new_state, self._merge(ys["forward"], ys["backward"], ctx)

    def _merge(self, forward: PyTree, backward: PyTree, ctx: Context) -> PyTree:
        action = f"{label_of(self, ctx)} merges its two outputs by {self.merge!r}"
        check_same_shapes(forward, backward, action, ctx, any_width=self.merge == "concat")
        return _combine(_MERGES[self.merge], forward, backward)

    def _input_rank(self) -> int | None:
        return self.forward._input_rank()

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        for _, layer, _, inner in self._parts({}, ctx):
            layer._check_values(xs, real_steps, inner)

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        parts = self._parts(params, ctx)
        ends = [
            end_layer(layer, own, state[label], xs, inner) for label, layer, own, inner in parts
        ]
        ys = self._merge(as_sequence(ends[0].y), as_sequence(ends[1].y), ctx)
        y = only_step(ys)
        if self.merge == "concat" and isinstance(y, jax.Array):
            shares = [np.broadcast_to(end.at_start, end.y.shape[-1:]) for end in ends]
            return Ending(y, np.concatenate(shares))
        return Ending(y, mixed_at_start(ends))


def _combine(function: Callable[[Array, Array], Array], left: PyTree, right: PyTree) -> PyTree:
    def promote_and_call(a: Array, b: Array) -> Array:
        dtype = a.dtype if a.dtype == b.dtype else promoted_dtype(a, b)
        return function(a.astype(dtype), b.astype(dtype))

    return jax.tree.map(promote_and_call, left, right)
