"""A mask that a model derives from its input, and that only some of its layers follow."""

import dataclasses
import numbers

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import Array, DType, PyTree, is_inexact
from jaxrnn._core.checks import describe
from jaxrnn._core.masks import select, zero_unless
from jaxrnn._model import Cell, Context, Layer
from jaxrnn.layers.pooling import Pool
from jaxrnn.layers.recurrent import GRU, LSTM, Elman


@dataclasses.dataclass(frozen=True)
class Masking(Layer):
    """Finds the steps at which every feature equals `value`, and sets them to zero.

        keep = any(x != value)
        y    = x if keep else 0

    It gives the pair `(y, keep)`, where `keep` is booleans `[T, *batch, 1]`. The input may also be
    token ids. Unlike the `mask` of `apply`, `keep` affects only the layers that are given it: see
    `SkipMasked`.

    Examples:
        >>> ys, keep = rnn.apply(rnn.Masking(-1), {}, [[-1.0, 2.0], [-1.0, -1.0]])[1]
        >>> ys.tolist(), keep.tolist()
        ([[-1.0, 2.0], [0.0, 0.0]], [[True], [False]])
    """

    value: float = 0
    mixes_steps = False

    def __post_init__(self) -> None:
        if isinstance(self.value, bool) or not isinstance(self.value, numbers.Real):
            raise ValueError(f"value must be a number, but is {self.value!r}")

    def apply(
        self, params: PyTree, state: PyTree, xs: Array, ctx: Context
    ) -> tuple[PyTree, tuple[Array, Array]]:
        if not hasattr(xs, "shape"):
            raise ValueError(f"{ctx.name_of(self)} takes one array, but got {describe(xs)}")
        compared = xs if is_inexact(xs) else xs.astype(jnp.float32)
        features = tuple(range(1 + len(ctx.batch_shape), xs.ndim))
        keep = (compared != float(self.value)).any(axis=features)
        return state, (zero_unless(keep, xs), keep[..., None])


@dataclasses.dataclass(frozen=True)
class SkipMasked(Cell):
    """Runs a cell only at the steps that its second input marks, as Keras does with a mask.

        new, y = cell.step(state, x)
        state', y' = (new, y) if keep else (state, state.h)

    Its input is the pair `(x, keep)`, with booleans `keep [T, *batch, 1]`, as `Masking` gives it.
    A skipped step repeats the previous output, and later layers read it like any other step. The
    params and the state are the cell's own.

    Args:
        cell: an `LSTM`, `GRU`, `Elman` or `Pool`, whose state holds its previous output.

    Examples:
        >>> total = rnn.Elman(1, bias=False, activation="none")
        >>> model = rnn.Stack({"mask": rnn.Masking(-1), "sum": rnn.SkipMasked(total)})
        >>> params = {"sum": {"w_x": [[1.0]], "w_h": [[1.0]]}}
        >>> rnn.apply(model, params, [[2.0], [-1.0], [3.0]])[1].tolist()
        [[2.0], [2.0], [5.0]]
    """

    cell: Cell

    def __post_init__(self) -> None:
        if type(self.cell) not in (LSTM, GRU, Elman, Pool):
            raise ValueError(f"cell must be an LSTM, GRU, Elman or Pool, but is {self.cell!r}")

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        return self.cell.init(key, self._input_of_cell(x, ctx), ctx)

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return ctx.initial_state(self.cell, params, self._input_of_cell(x, ctx))

    def project(self, params: PyTree, x: PyTree) -> PyTree:
        return self.cell.project(params, x[0]), x[1][..., 0]

    def step(self, params: PyTree, state: PyTree, z: PyTree, ctx: Context) -> tuple[PyTree, Array]:
        new_state, y = self.cell.step(params, state, z[0], ctx)
        new_state = select(z[1], new_state, state)
        return new_state, jax.tree.leaves(new_state)[0].astype(y.dtype)

    def cast_params(self, params: PyTree, dtype: DType) -> PyTree:
        return self.cell.cast_params(params, dtype)

    def _input_of_cell(self, x: PyTree, ctx: Context) -> PyTree:
        match x:
            case [first, keep] if getattr(keep, "shape", None) == (*ctx.batch_shape, 1):
                if keep.dtype == bool:
                    return first
        raise ValueError(
            f"{ctx.name_of(self)} takes a pair of an input and booleans of shape "
            f"{ctx.shape_of((*ctx.batch_shape, 1))}, but each step of it is {describe(x)}"
        )
