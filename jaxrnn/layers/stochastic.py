"""Layers that are random when `apply` is given a key, and deterministic when it is not."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import (
    Array,
    DType,
    PyTree,
    Shape,
    at_least_float32,
    is_inexact,
    promoted_dtype,
)
from jaxrnn._core.checks import as_key, check_flags, check_rate, set_fields
from jaxrnn._core.masks import select
from jaxrnn._core.random import bernoulli, fold_in
from jaxrnn._model import Cell, Context, Layer, Node, Wiring, check_is_layer
from jaxrnn.layers.wrapper import Wrapper, check_has_params


def drop(x: Array, rate: float, key: Array | None, mask_shape: Shape) -> Array:
    """Zeroes entries with probability `rate`, and scales the others to keep the expectation."""
    if key is None or rate == 0:
        return x
    dtype = promoted_dtype(x)
    is_kept = bernoulli(key, 1 - rate, mask_shape)
    return jnp.where(is_kept, x.astype(at_least_float32(dtype)) * (1 / (1 - rate)), 0).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Dropout(Layer):
    """With a key, `y = x * keep / (1 - rate)` for `keep ~ Bernoulli(1 - rate)`. Without, `y = x`.

    Args:
        rate: the probability that an entry is zeroed, in `[0, 1)`.
        variational: draw one mask for each row, and use it at all steps (Gal and Ghahramani 2016).

    Examples:
        >>> _, ys = rnn.apply(rnn.Dropout(0.5), {}, jnp.ones((9, 9)), key=jax.random.key(0))
        >>> jnp.unique(ys).tolist()
        [0.0, 2.0]
    """

    rate: float
    _: dataclasses.KW_ONLY
    variational: bool = False
    mixes_steps: ClassVar[bool] = False
    keeps_features: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_rate(self.rate, "rate")
        check_flags(self)

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        def drop_leaf(key: Array, x: Array) -> Array:
            return drop(
                x, float(self.rate), key, (1, *x.shape[1:]) if self.variational else x.shape
            )

        key = ctx.sequence_key if self.variational else ctx.key
        return state, xs if key is None else jax.tree.map(drop_leaf, _key_per_leaf(key, xs), xs)


@dataclasses.dataclass(frozen=True)
class Zoneout(Cell):
    """Keeps random units of a cell's state from one step to the next (Krueger et al. 2017).

        new, y = cell.step(state, x)
        state' = keep * state + (1 - keep) * new

    With a key, `keep ~ Bernoulli(rate)` for each unit and step; without, `keep = rate`. The output,
    the params and the shapes are the cell's own. Only the floats in the state are mixed.

    Examples:
        >>> model, xs = rnn.Zoneout(rnn.GRU(4), 0.1), jnp.ones((5, 2, 3))
        >>> sorted(rnn.init(model, jax.random.key(0), xs))
        ['b', 'b_n', 'w_h', 'w_x']
    """

    cell: Cell
    rate: float

    def __post_init__(self) -> None:
        check_is_layer(self.cell, "cell")
        if not isinstance(self.cell, Cell):
            raise ValueError(f"cell must be a Cell, such as LSTM(8), but is {self.cell!r}")
        check_rate(self.rate, "rate", allow_one=True)

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        return self.cell.init(key, x, ctx)

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return ctx.initial_state(self.cell, params, x)

    def project(self, params: PyTree, x: PyTree) -> PyTree:
        return self.cell.project(params, x)

    def step(self, params: PyTree, state: PyTree, z: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
        if not self.cell.follows_step:
            raise ValueError(
                f"{ctx.name_of(self)} runs the steps of {type(self.cell).__name__}, which has an "
                "apply of its own that would be skipped: move that work into its step"
            )
        rate = float(self.rate)

        def mix(old: Array, new: Array, key: Any = None) -> Array:
            if not is_inexact(new):
                return new
            if key is None:
                return rate * old + (1 - rate) * new
            return select(bernoulli(key, rate, new.shape), old, new)

        if ctx.key is None:
            new_state, y = self.cell.step(params, state, z, ctx)
            return jax.tree.map(mix, state, new_state), y
        cell_key, keys = _key_per_leaf(ctx.key, (0, state))
        new_state, y = self.cell.step(params, state, z, ctx.replace(key=cell_key))
        return jax.tree.map(mix, state, new_state, keys), y

    def input_rank(self) -> int | None:
        return self.cell.input_rank()

    def cast_params(self, params: PyTree, dtype: DType) -> PyTree:
        return self.cell.cast_params(params, dtype)


@dataclasses.dataclass(frozen=True)
class WeightDrop(Wrapper):
    """With a key, drops entries of a layer's weights (Merity et al. 2018).

        w' = w * keep / (1 - rate),    for keep ~ Bernoulli(1 - rate)

    All rows and steps of a call share one mask, so the loop is as fast as without it. The params
    and the state are the layer's own.

    Args:
        layer: any layer.
        rate: the probability that an entry is zeroed, in `[0, 1)`.
        names: the names of the params to drop, at any depth. Each name must occur.

    Examples:
        >>> model, xs = rnn.WeightDrop(rnn.Dense(9, bias=False), 0.5, names=["w"]), jnp.ones((2, 1))
        >>> _, ys = rnn.apply(model, {"w": jnp.ones((1, 9))}, xs, key=jax.random.key(0))
        >>> jnp.unique(ys).tolist(), bool((ys[0] == ys[1]).all())
        ([0.0, 2.0], True)
    """

    rate: float
    _: dataclasses.KW_ONLY
    names: Sequence[str] = ("w_h",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate(self.rate, "rate")
        names = self.names
        if not (
            isinstance(names, tuple | list) and names and all(isinstance(n, str) for n in names)
        ):
            raise ValueError(f"names must be a tuple of the names of params, but is {names!r}")
        set_fields(self, names=tuple(names))

    def wiring(self) -> Wiring:
        node = Node(self.layer, reverse=self.reverses, params=self._dropped)
        return Wiring({"layer": node}, "layer", nested=False)

    def _dropped(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        present = []

        def drop_leaf(path: Any, w: Array) -> Array:
            present.append(name := getattr(path[-1], "key", None) if path else None)
            if name not in self.names:
                return w
            key = ctx.child(f"weight drop {self.rate} {jax.tree_util.keystr(path)}").sequence_key
            return drop(w, float(self.rate), key, w.shape)

        dropped = jax.tree.map_with_path(drop_leaf, params)
        check_has_params(self.names, present, ctx.name_of(self))
        return dropped


def _key_per_leaf(key: Array, tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [fold_in(as_key(key), i) for i in range(len(leaves))])
