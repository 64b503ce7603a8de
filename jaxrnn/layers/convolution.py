"""The convolution over time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn import activations
from jaxrnn._core.arithmetic import add_bias, matmul, per_feature
from jaxrnn._core.arrays import Array, DType, PyTree, at_least_float32, blank_step, regroup
from jaxrnn._core.checks import check_count, check_divides, check_flags, set_fields
from jaxrnn._core.masks import at_steps, shard_rows_alike
from jaxrnn._model import Context, Layer, Param
from jaxrnn.layers._params import Params, glorot, matmul_dtype, zero_state, zeros
from jaxrnn.layers._windows import check_chunk, count_real_steps, no_steps_pending, pad_time, slide


@dataclasses.dataclass(frozen=True)
class Conv1D(Layer):
    """A convolution over time, from `[T, ..., I]` to `[T', ..., size]`.

        y[t] = activation(sum over j of x[t * stride + j * dilation - before] @ w[j] + b)

    t counts a row's real steps, so a window skips masked ones. It never crosses a reset, and reads
    zeros outside its sequence. Its params are `w [kernel_size, I / groups, size]` and `b [size]`.

    Let R be `dilation * (kernel_size - 1)`. With stride 1 and R zeros of padding in all, `ys[t]`
    belongs to `xs[t]`. With a stride, or other padding, the layer changes the time axis.

    A causal layer with stride 1 runs by `step`, and its state is its last inputs, `[*batch, R, I]`.
    With a stride, a sequence may be run in chunks whose lengths are multiples of it. The state is
    then a dict: "inputs" holds the last inputs, and "pending", `[*batch]`, counts the steps that
    are left over. Continuing from any other state is refused, as it is for overlapping windows
    with "valid" padding. Padding after the sequence reads the future, so that layer has no state.

    Args:
        size: the output's width.
        kernel_size: how many steps a window holds.
        stride: the steps from one window to the next.
        dilation: the steps from one input of a window to the next.
        groups: the inputs and the outputs are each split into so many blocks, which do not mix.
        padding: the counts of zeros `(before, after)`; or "causal" for `(R, 0)`, "valid" for
            `(0, 0)`, or "same", which gives `ceil(length / stride)` steps as `lax.conv` does.
        bias: whether there is a `b`.
        activation: by default none.

    Examples:
        >>> params, xs = {"w": [[[10.0]], [[1.0]]]}, [[1.0], [2.0], [3.0], [4.0]]
        >>> rnn.apply(rnn.Conv1D(1, 2, bias=False), params, xs, mask=[1, 0, 1, 1])[1].tolist()
        [[1.0], [0.0], [13.0], [34.0]]
        >>> rnn.output_lengths(rnn.Conv1D(1, 3, stride=2), [5, 2]).tolist()
        [3, 1]
    """

    size: int
    kernel_size: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: str | tuple[int, int] = "causal"
    bias: bool = True
    activation: activations.Activation = None

    def __post_init__(self) -> None:
        for name in "size", "kernel_size", "stride", "dilation", "groups":
            check_count(getattr(self, name), name)
        check_flags(self)
        set_fields(self, activation=activations.as_setting(self.activation, "activation"))
        check_divides(self.groups, "groups", self.size, "size")
        if isinstance(self.padding, tuple | list) and len(self.padding) == 2:
            for count in self.padding:
                check_count(count, "each count of padding", minimum=0)
            set_fields(self, padding=tuple(map(int, self.padding)))
        elif not isinstance(self.padding, str) or self.padding not in ("causal", "same", "valid"):
            raise ValueError(
                "padding must be 'causal', 'same', 'valid' or a pair of counts, "
                f"but is {self.padding!r}"
            )

    @property
    def _reach(self) -> int:
        return int(self.dilation * (self.kernel_size - 1))

    @property
    def _zeros(self) -> tuple[int, int]:
        reach = self._reach
        named = {"causal": (reach, 0), "same": (reach // 2, reach - reach // 2), "valid": (0, 0)}
        return named[self.padding] if isinstance(self.padding, str) else self.padding

    @property
    def _keeps_time(self) -> bool:
        return self.stride == 1 and sum(self._zeros) == self._reach

    @property
    def _streams(self) -> bool:
        return self._keeps_time and self._zeros[0] == self._reach > 0

    @property
    def _has_pending(self) -> bool:
        """Whether it changes the time axis without reading the future."""
        return not (self._keeps_time or self._zeros[1])

    @property
    def _period(self) -> int | None:
        """The multiple of steps after which another chunk can follow."""
        return int(self.stride) if 0 <= self._reach - self._zeros[0] < self.stride else None

    @property
    def _num_past(self) -> int:
        """How many of the last inputs the next chunk needs."""
        return self._zeros[0] if self._streams or (self._has_pending and self._period) else 0

    @property
    def changes_time(self) -> bool:
        return not self._keeps_time

    @property
    def mixes_steps(self) -> bool:
        return self.kernel_size > 1 or not self._keeps_time

    def declare_params(self, num_inputs: int) -> dict[str, Param]:
        bias = {"b": Param((self.size,), zeros)} if self.bias else {}
        return {"w": Param((self.kernel_size, num_inputs // self.groups, self.size), glorot)} | bias

    def init(self, key: Array, x: PyTree, ctx: Context) -> Params:
        self._check_groups(x, ctx)
        return super().init(key, x, ctx)

    def check_params(self, params: PyTree, x: PyTree, ctx: Context) -> None:
        self._check_groups(x, ctx)
        super().check_params(params, x, ctx)

    def _check_groups(self, x: PyTree, ctx: Context) -> None:
        if getattr(x, "ndim", 0) > len(ctx.batch_shape) and x.shape[-1] % self.groups:
            raise ValueError(
                f"groups of {ctx.name_of(self)} must divide its {x.shape[-1]} input features, "
                f"but is {self.groups}"
            )

    def initial_state(self, params: Params, x: Array, ctx: Context) -> PyTree:
        self.check_params(params, x, ctx)
        past = (
            zero_state(self, params, x, ctx, self._num_past, x.shape[-1]) if self._num_past else ()
        )
        return {"inputs": past, "pending": no_steps_pending(x, ctx)} if self._has_pending else past

    def output_lengths(self, lengths: Any) -> Any:
        if self._keeps_time:
            return lengths
        return self._count_windows(lengths).clip(0) * lengths.clip(0, 1)

    def _count_windows(self, length: Any) -> Any:
        return (length + sum(self._zeros) - self._reach - 1) // int(self.stride) + 1

    def apply(self, params: Params, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        dtype = matmul_dtype(params, xs)
        mix = functools.partial(self._mix, params, dtype)
        xs = xs.astype(dtype)
        if self._has_pending:
            return self._next_chunk(mix, state, xs, ctx)
        if not self._keeps_time:
            return state, mix(self._strided_taps(pad_time(xs, *self._zeros), xs, ctx))
        before, after = self._zeros
        offsets = range(-before, after + 1, self.dilation)
        if self._streams:
            return self._stream(mix, offsets, state, xs, ctx)
        if after:
            ctx.refuse_step(self, "reads the future")
        masks = (ctx.mask, ctx.reset) if self._reach and xs.shape[0] != 0 else (None, None)
        blank = pad_time(jnp.zeros_like(xs[:0]), before, 0)
        return state, slide(mix, offsets, blank, xs, blank, *masks)[1]

    def _stream(
        self, mix: Any, offsets: range, state: Array, xs: Array, ctx: Context
    ) -> tuple[Array, Array]:
        def step(past: Array, x: Array) -> tuple[Array, Array]:
            past, x = shard_rows_alike((past, x[..., None, :].astype(past.dtype)), x.ndim - 1)
            window = jnp.concatenate([past, x], axis=-2)
            return window[..., 1:, :], mix(jnp.unstack(window[..., :: self.dilation, :], axis=-2))

        # Under `compile` a loop is one call to the kernel, but each step copies the whole past.
        is_compiled = ctx.options.backend == "kernel" and jax.export.is_symbolic_dim(xs.shape[0])
        is_compiled &= self._reach <= 4 * self.kernel_size
        if xs.shape[0] in (0, 1) or ctx.options.truncate_every is not None or is_compiled:
            on_xla = dataclasses.replace(ctx.options, backend="xla")
            return ctx.replace(options=on_xla).loop(step, state, xs)
        at_reset = state if ctx.reset is None else ctx.reset_state
        rows = shard_rows_alike((state, at_reset, blank_step(xs)), len(ctx.batch_shape))
        past, at_reset = (jnp.moveaxis(inputs, -2, 0) for inputs in rows[:2])
        past, ys = slide(mix, offsets, past, xs.astype(past.dtype), at_reset, ctx.mask, ctx.reset)
        return jnp.moveaxis(past, 0, -2), ys

    def _next_chunk(self, mix: Any, state: PyTree, xs: Array, ctx: Context) -> tuple[PyTree, Array]:
        past, padded = state["inputs"], pad_time(xs, *self._zeros)
        if self._num_past:
            past = shard_rows_alike((past, blank_step(xs)), len(ctx.batch_shape))[0]
            padded = jnp.concatenate([jnp.moveaxis(past, -2, 0), xs.astype(past.dtype)])
            lengths = count_real_steps(xs, ctx)[None]
            steps = jnp.expand_dims(
                jnp.arange(self._num_past, dtype="int32"), range(1, lengths.ndim)
            )
            past = jnp.moveaxis(at_steps(padded, lengths + steps), 0, -2)
        ys = mix(self._strided_taps(padded, xs, ctx))
        pending, ys = check_chunk(self, self._period, state["pending"], xs, ys, ctx)
        return {"inputs": past, "pending": pending}, ys

    def _strided_taps(self, padded: Array, xs: Array, ctx: Context) -> list[Array]:
        """Each window's inputs. The real steps of `xs` come first here, and there are no resets."""
        num_steps, stride = xs.shape[0], int(self.stride)
        count = jax.core.max_dim(self._count_windows(num_steps), 0) * jax.core.min_dim(num_steps, 1)
        starts = jnp.expand_dims(jnp.arange(count, dtype="int32") * stride, range(1, xs.ndim))
        if self.padding == "same":
            # As in `lax.conv`, the padding before a row depends on that row's length.
            lengths = count_real_steps(xs, ctx)
            needed = (self._reach - (lengths - 1) % stride).clip(0)
            unneeded = self._zeros[0] - needed // 2
            starts += lax.expand_dims(unneeded, [0, *range(1 + lengths.ndim, xs.ndim)])
        return [at_steps(padded, starts + j) for j in range(0, self._reach + 1, self.dilation)]

    def _mix(self, params: Params, dtype: DType, taps: list[Array]) -> Array:
        w = params["w"].astype(dtype)
        if self.groups == 1:
            z = matmul(jnp.concatenate(taps, axis=-1), w.reshape(-1, self.size), dtype)
        elif w.shape[1] == 1 and self.groups == self.size:  # each feature on its own
            wide = [tap.astype(dtype).astype(at_least_float32(dtype)) for tap in taps]
            terms = (x * per_feature(own[0], x) for x, own in zip(wide, w, strict=True))
            z = functools.reduce(jnp.add, terms)
        else:
            windows = jnp.stack(taps, axis=-2).astype(dtype)
            windows = regroup(windows, windows.ndim - 1, windows.ndim, (self.groups, w.shape[1]))
            w = regroup(w, 2, 3, (self.groups, self.size // self.groups))
            wide_dtype = at_least_float32(dtype)
            z = jnp.einsum("...kgi,kigo->...go", windows, w, preferred_element_type=wide_dtype)
            z = regroup(z, z.ndim - 2, z.ndim, (self.size,))
        return activations.get(self.activation)(add_bias(z, params.get("b"))).astype(dtype)
