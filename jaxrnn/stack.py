"""Ways to put cells and layers together."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Array, ArrayLike, PyTree, promoted_dtype
from jaxrnn._core.checks import as_array, describe
from jaxrnn._core.masks import (
    as_sequence,
    only_step,
    where_features_end,
)
from jaxrnn.layers._endings import Ending, mixed_at_start
from jaxrnn.layers._repeats import run_in_turn
from jaxrnn.layers._running import reads_all_steps
from jaxrnn.layers.base import Layer, Wrapper, check_is_layer, set_fields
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
    handles_padding: ClassVar[bool] = True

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
            check_is_layer(layer, f"layers[{label!r}]")
        set_fields(self, layers=tuple(pairs))

    def children(self) -> dict[str, Layer]:
        return dict(self.layers)

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        return run_in_turn(self.layers, params, state, xs, ctx)

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        readers = [
            i for i, (k, layer) in enumerate(self.layers) if reads_all_steps(layer, state[k])
        ]
        if not readers:
            return super().last_output(params, state, xs, ctx)
        _, xs = run_in_turn(self.layers[: readers[-1]], params, state, xs, ctx)
        (label, layer), *later = self.layers[readers[-1] :]
        ending = ctx.last_output(layer, params.get(label, {}), state[label], xs, label)
        for label, layer in later:
            ending = ctx.run_on_ending(layer, params.get(label, {}), state[label], ending, label)
        return ending

    def output_lengths(self, lengths: Any) -> Any:
        for _, layer in self.layers:
            lengths = layer.output_lengths(lengths)
        return lengths

    def input_rank(self) -> int | None:
        return next(
            (layer.input_rank() for _, layer in self.layers if not layer.keeps_features), None
        )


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

    reverses: ClassVar[bool] = True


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
        state, ys = super().apply(params, state, xs, ctx)
        self._check(xs, ys, ctx)
        return state, _combine(operator.add, xs, ys)

    def output_lengths(self, lengths: Any) -> Any:
        if super().output_lengths(lengths) is not lengths:
            raise ValueError(
                f"Residual cannot add its input to {self.layer}, which changes the time axis"
            )
        return lengths

    def _check(self, xs: PyTree, ys: PyTree, ctx: Context) -> None:
        action = f"{ctx.name_of(self)} adds its input to its layer's output"
        check_same_shapes(xs, ys, action, ctx)

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        y, at_start = ctx.last_output(self.layer, params, state, xs)
        x = where_features_end(xs, ctx.mask, at_start)
        self._check(as_sequence(x), as_sequence(y), ctx)
        return Ending(_combine(operator.add, x, y), at_start)


class SideBySide(Layer):
    """Children that all read the same input, so that they start without being traced."""

    handles_padding: ClassVar[bool] = True

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        children = self.children().items()
        return {
            label: layer.init(key_for(label, key), x, ctx.child(label)) for label, layer in children
        }

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        self.check_params(params, x, ctx)
        children = self.children().items()
        return {k: ctx.initial_state(layer, params.get(k, {}), x, k) for k, layer in children}


def check_same_shapes(
    left: PyTree, right: PyTree, action: str, ctx: Context, any_width: bool = False
) -> None:
    def shapes(tree: PyTree, stop: int | None = None) -> PyTree:
        return jax.tree.map(lambda leaf: ctx.shape_of(leaf.shape[1:stop]), tree)

    stop = -1 if any_width else None
    if shapes(left, stop) != shapes(right, stop):
        raise ValueError(f"{action}, but they have shapes {shapes(left)} and {shapes(right)}")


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
        check_is_layer(forward, "forward")
        check_is_layer(backward, "backward")
        if not isinstance(merge, str) or merge not in _MERGES:
            raise ValueError(f"merge must be one of {list(_MERGES)}, but is {merge!r}")
        set_fields(self, forward=forward, backward=backward, merge=merge)

    def children(self) -> dict[str, Layer]:
        return {"forward": self.forward, "backward": Reverse(self.backward)}

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        ctx.refuse_step(self, "reads the future")
        new_state, ys = {}, {}
        for label, layer in self.children().items():
            new_state[label], ys[label] = ctx.run(
                layer, params.get(label, {}), state[label], xs, label
            )
        return new_state, self._merge(ys["forward"], ys["backward"], ctx)

    def _merge(self, forward: PyTree, backward: PyTree, ctx: Context) -> PyTree:
        action = f"{ctx.name_of(self)} merges its two outputs by {self.merge!r}"
        check_same_shapes(forward, backward, action, ctx, any_width=self.merge == "concat")
        return _combine(_MERGES[self.merge], forward, backward)

    def input_rank(self) -> int | None:
        return self.forward.input_rank()

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        children = self.children().items()
        ends = [ctx.last_output(layer, params.get(k, {}), state[k], xs, k) for k, layer in children]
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
