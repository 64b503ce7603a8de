"""The protocol between layers: `Layer`, and the `Context` that each of its methods receives."""

import copy
import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import (
    Array,
    ArrayLike,
    DType,
    PyTree,
    Shape,
    at_least_float32,
    cast_floats,
)
from jaxrnn._core.checks import as_key, check_shape, conform, describe
from jaxrnn._core.layout import Layout, Masks
from jaxrnn._core.random import fold_in
from jaxrnn._loop import Options
from jaxrnn._loop.carry import Step
from jaxrnn._model.params import Param, check_declared, input_width
from jaxrnn._model.snapshots import Snapshot
from jaxrnn.matrix import scan as matrix
from jaxrnn.scan import run_steps

MAX_DEPTH = 64


class Ending(NamedTuple):
    """What `Layer.last_output` returns.

    Attributes:
        y: the output for each row, `[*batch, ...]`, with the structure of `apply`'s output.
        at_start: 0 if the layer finishes at the last step, and 1 if it finishes at the first, as a
            reversed layer does. It may be an array with an entry for each feature, or a fraction
            for a mixture of the two. A skip connection reads its input there.
    """

    y: PyTree
    at_start: float | np.ndarray = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """The last argument of a layer's methods. It describes the call, and runs loops and layers.

    Attributes:
        key: a PRNG key, or None if the caller gave none. In `Cell.step` it is new at each step.
        sequence_key: a key that is the same at every step, or None.
        mask: booleans that are True at real steps, or None if there is no padding. The shape is
            `[T, *batch]` in `apply`, and `[*batch]` in `Cell.step`.
        reset: booleans that are True at real steps that start a sequence, shaped like `mask`, or
            None.
        constants: the caller's values that have no time axis.
        reset_state: what a reset sets this layer's state to.
        param_dtype: in `init`, the dtype that the caller asked for.
        options: the caller's `checkpoint_every`, `unroll`, `backend` and `truncate_every`, as
            attributes.

    Examples:
        >>> rnn.Context(constants=1.0).child("enc").constants
        1.0
    """

    key: Array | None = None
    sequence_key: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    constants: PyTree = None
    reset_state: PyTree = None
    param_dtype: DType = jnp.float32
    options: Options = Options()  # noqa: RUF009 (it is frozen)

    _path: tuple[str, ...] = ()
    _layout: Layout = Layout(1, (), 0)  # noqa: RUF009
    _name: str = "a layer"  # of the layer that is running, for errors
    _reverse: bool = False  # the loop runs from the last step to the first
    _flipped: bool = False  # the arrays themselves are reversed in time
    _resets_to_zeros: bool = False
    _record: Callable[[tuple[str, ...], PyTree], None] | None = None

    def run(
        self, layer: "Layer", params: PyTree, state: PyTree, xs: PyTree, label: str | None = None
    ) -> tuple[PyTree, PyTree]:
        """Runs an inner layer on a time-major sequence, and returns `(state, ys)`.

        `params` and `state` are that layer's own, and `label` is its key in `children`. A `state`
        of None is its initial state. `ys` is zero at masked steps.
        """
        raise _not_in_a_call()

    def last_output(
        self, layer: "Layer", params: PyTree, state: PyTree, xs: PyTree, label: str | None = None
    ) -> Ending:
        """Like `run`, but returns the inner layer's output once it has read the whole sequence."""
        raise _not_in_a_call()

    def initial_state(
        self, layer: "Layer", params: PyTree, x: PyTree, label: str | None = None
    ) -> PyTree:
        """Checks an inner layer's params, and returns its state before the first step."""
        raise _not_in_a_call()

    def require(self, is_valid: Array, ys: PyTree, message: str) -> PyTree:
        """Returns the sequence `ys`, with NaN in the rows where `is_valid [*batch]` is False.

        If the call is not traced, such a row makes it raise `ValueError(message)` instead.
        """
        raise _not_in_a_call()

    def loop(
        self, step: Step, state: PyTree, xs: PyTree, part: Any = None
    ) -> tuple[PyTree, PyTree]:
        """`time_loop` with this call's mask, resets and options, and this layer's `reset_state`.

        If the loop carries only `state[part]` of the layer's state, pass that `part`.
        """
        state = jax.tree.map(jnp.asarray, state)
        return run_steps(
            step,
            state,
            xs,
            num_steps=next((x.shape[0] for x in jax.tree.leaves(xs)), self._layout.num_steps),
            reset_state=self._reset_state_of(state, part),
            **self._loop_settings(),
        )

    def matrix_scan(
        self,
        q: Array,
        k: Array,
        v: Array,
        state: Array,
        *,
        log_decay: ArrayLike | None = None,
        erase: ArrayLike | None = None,
        write: ArrayLike | None = None,
        method: matrix.Method = None,
        chunk_size: int | None = None,
        part: Any = None,
    ) -> tuple[Array, Array]:
        """`matrix_scan` with this call's mask, resets and options. `part` is as for `loop`."""
        steps = matrix.checked_steps(q, k, v, log_decay, erase, write)
        matrix.check_method(method, chunk_size)
        layout = Layout(q.shape[0], self.batch_shape, 0)
        matrix.check_decays(steps.log_decay, layout, Masks(None, self.mask, None))
        shape = (*self.batch_shape, *k.shape[-2:], v.shape[-1])
        check_shape(steps.q, (q.shape[0], *shape[:-1]), "q", "[T, *batch, heads, K]")
        state = matrix.checked_state(state, shape, "state")
        reset_state = self._reset_state_of(state, part)
        reset_state = None if self._resets_to_zeros else reset_state  # which saves matmuls
        choice: dict[str, Any] = {"method": method, "chunk_size": chunk_size}
        return matrix.run_memory(steps, state, reset_state, **choice, **self._loop_settings())

    def refuse_step(self, layer: "Layer", reason: str) -> None:
        """Raises if the caller is `step`. `reason` completes "which ...": "reads the future"."""
        if self._layout.time_axis is None:
            raise ValueError(why_not_step(self.name_of(layer), reason))

    def record(self, name: str, value: PyTree) -> PyTree:
        """Makes a value, such as a gate, visible to `analysis.trace`, and returns it.

        The value is `[*batch, ...]` in `Cell.step`, and `[T, *batch, ...]` in another layer's
        `apply`. It must not come from inside a `cond`, an inner loop or `jax.checkpoint`.
        """
        if self._record is not None:
            self._record((*self._path, name), value)
        return value

    @property
    def batch_shape(self) -> Shape:
        """The batch axes, with which each step's input and output start."""
        return self._layout.batch_shape

    @property
    def is_intercepted(self) -> bool:
        """Whether a tool such as `trace` needs the inner layers to run outside any `cond`."""
        return False

    def name_of(self, layer: "Layer") -> str:
        """How an error should name a layer: `LSTM 'enc/forward'`."""
        name = type(layer).__name__
        return f"{name} {'/'.join(self._path)!r}" if self._path else name

    def shape_of(self, step_shape: Shape) -> Shape:
        """For errors: the shape, in the caller's layout, of a sequence with such steps."""
        return self._layout.shape_of(step_shape)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed."""
        return dataclasses.replace(self, **changes)

    def child(self, label: str) -> Self:
        """The context of the inner layer `label`, with its own keys and part of `reset_state`."""
        has_parts = isinstance(self.reset_state, Mapping)
        key, sequence_key = (
            None if key is None else fold_in(as_key(key), _number_of(label))
            for key in (self.key, self.sequence_key)
        )
        return dataclasses.replace(
            self,
            key=key,
            sequence_key=sequence_key,
            reset_state=self.reset_state.get(label) if has_parts else self.reset_state,
            _path=(*self._path, label),
        )

    def _run_wiring(
        self, container: Any, params: PyTree, state: PyTree, xs: PyTree
    ) -> tuple[PyTree, PyTree]:
        raise _not_in_a_call()

    def _output_of(self, layer: "Layer", params: PyTree, x: PyTree) -> PyTree:
        """Zeros like one step of the layer's output."""
        raise _not_in_a_call()

    def _inputs_of_children(
        self, layer: "Layer", params: PyTree, x: PyTree
    ) -> dict[str, tuple[str, PyTree]]:
        """For each child: the label of the params that it uses, and zeros like its input."""
        raise _not_in_a_call()

    def _reset_state_of(self, state: PyTree, part: Any) -> PyTree:
        if self.reset is None:
            return None
        name = f"to reset the loop of {self._name}, its reset_state"
        return conform(self.reset_state if part is None else self.reset_state[part], state, name)

    def _loop_settings(self) -> dict[str, Any]:
        return {
            "mask": self.mask,
            "reset": self.reset,
            "reverse": self._reverse,
            "flipped": self._flipped,
            "options": self.options,
            "name": f"the step of {self._name}",
        }


def why_not_step(name: str, reason: str) -> str:
    advice = "only apply and last_output can, on whole sequences"
    return f"step cannot run {name}, which {reason}: {advice}"


def _not_in_a_call() -> ValueError:
    return ValueError("a Context that you made cannot run layers: call rnn.init or rnn.apply")


class Layer:
    """A function from sequences to sequences. It holds settings, and no arrays.

    Subclass it as a frozen dataclass and define `apply`. Every other method has a default. A
    subclass that replaces another layer's `apply` does not inherit its `mixes_steps`,
    `keeps_features`, `check_input` or `last_output`, since those describe the replaced `apply`.

    Attributes:
        mixes_steps: False if the layer treats each step alone, and True if it reads other steps,
            as attention does. A layer with state need not set it. If it is unset, `last_output`
            gives the layer the whole sequence, and raises after a layer that reads backwards.
        keeps_features: set it if the layer takes any shape and leaves each feature in its place.
        float32_params: the names of the params that `cast` and `init` keep in at least float32.
        check_input: an optional method that takes the real steps of the input, as one NumPy array,
            and raises `ValueError` if they are bad. The layer's name is put before the message. It
            is called if the layer reads the caller's own array, and that is not traced.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Scale(rnn.Layer):
        ...     mixes_steps = False
        ...     def declare_params(self, num_inputs):
        ...         return {"gain": rnn.Param((num_inputs,), jax.nn.initializers.constant(2))}
        ...     def apply(self, params, state, xs, ctx):
        ...         return state, jnp.broadcast_to(params["gain"], xs.shape) * xs
        >>> xs = jnp.ones((2, 1))
        >>> rnn.apply(Scale(), rnn.init(Scale(), jax.random.key(0), xs), xs)[1].tolist()
        [[2.0], [2.0]]
    """

    mixes_steps: ClassVar[Any] = None
    keeps_features: ClassVar[Any] = False
    float32_params: ClassVar[Any] = ()
    check_input: ClassVar[Any] = None
    _declares_all_params: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A layer passes through jit as a pytree with no leaves.
        jax.tree_util.register_pytree_node(
            cls, lambda layer: ((), Snapshot(layer)), lambda snapshot, _: snapshot.layer
        )
        for name in _FUNCTIONS.keys() & vars(cls).keys():
            if inspect.isfunction(method := vars(cls)[name]):
                setattr(cls, name, _pointing_to_function(method, name))
        _drop_outdated_declarations(cls)

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        """Returns `(state, ys)`. Both `xs` and `ys` are time-major, `[T, *batch, ...]`.

        `xs` is zero at masked steps, and `ys` may hold anything there. Loop with `ctx.loop`, and
        run other layers with `ctx.run`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    def children(self) -> Mapping[str, "Layer"]:
        """The inner layers, by the keys of their params and states. By default there are none."""
        return {}

    def declare_params(self, num_inputs: int) -> Mapping[str, Param]:
        """The layer's own params, for an input with so many features. By default there are none.

        List first the one that multiplies the input: an error for a wrong width names it.
        """
        return {}

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        """Returns new params: those declared, and the children's. `x` is zeros like one step."""
        params = init_declared(self, key, x, ctx)
        if children := self.children():
            for label, (owner, own_x) in ctx._inputs_of_children(self, None, x).items():
                if owner not in params:
                    inner = ctx.child(label)
                    params[owner] = children[label].init(key_for(owner, key), own_x, inner)
        return params

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """Returns the state before the first step: a dict of the children's, or else `()`."""
        if not (children := self.children()):
            return ()
        params = {label: {} for label in children} | dict(params)
        return {
            label: ctx.initial_state(children[label], params[owner], own_x, label)
            for label, (owner, own_x) in ctx._inputs_of_children(self, params, x).items()
        }

    def check_params(self, params: PyTree, x: PyTree, ctx: Context) -> None:
        """Raises unless the params have the declared names and shapes. `x` is a step, or None.

        It is called for you, unless the layer defines its own `init`.
        """
        is_known = x is not None and self.declare_params(1)
        num_inputs = _count_features(self, x, ctx) if is_known else None
        width = input_width(self.declare_params, params, num_inputs)
        declared, root = self.declare_params(width), params_name(ctx)
        check_declared(declared, list(self.children()), params, root, ctx.name_of(self))
        if num_inputs not in (None, width):
            raise ValueError(
                f"{root}[{next(iter(declared))!r}] expects {width} input features, "
                f"but {_input_shape(x, ctx)}"
            )

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending | None:
        """The output once the whole sequence has been read, or None to derive it from `apply`.

        Define it if `apply` computes with the output of a layer that reads backwards.
        """
        return None

    def output_lengths(self, lengths: Any) -> Any:
        """How many real steps each row of the output has. Define it to change the time axis.

        `apply` then gets each row's real steps packed from the start, and must return them so.
        """
        for label, child in self.children().items():
            if child.changes_time:
                raise ValueError(
                    f"{type(self).__name__} does not define output_lengths, so it cannot hold "
                    f"{label!r}, which changes the time axis"
                )
        return lengths

    @property
    def changes_time(self) -> bool:
        """Whether the output has a time axis of its own. It follows from `output_lengths`."""
        return any(child.changes_time for child in self.children().values())

    def input_rank(self) -> int | None:
        """How many axes of the input are features, if the layer knows. Token ids have 0."""
        return 1 if self.declare_params(1) else None

    def cast_params(self, params: PyTree, dtype: DType) -> PyTree:
        """What `cast` returns. Define it if the params hold those of a layer that is no child."""
        if not isinstance(params, Mapping):
            return cast_floats(params, dtype)
        children = self.children()
        entries = {
            name: children[name].cast_params(own, dtype)
            if name in children
            else cast_floats(own, _dtype_of(self, name, dtype))
            for name, own in params.items()
        }
        return entries if type(params) is dict else type(params)(entries)  # type: ignore[call-arg]


def _computes_lengths(layer: Layer) -> bool:
    jaxpr = jax.make_jaxpr(lambda n: layer.output_lengths(n))(np.ones(1, np.int32)).jaxpr
    return list(jaxpr.outvars) != list(jaxpr.invars)


# The declarations that describe each method, and the safe value of each.
_DECLARATIONS: dict[str, dict[str, Any]] = {
    "apply": {
        "mixes_steps": None,
        "keeps_features": False,
        "check_input": None,
        "last_output": Layer.last_output,
        "follows_step": False,
        "follows_wiring": False,
    },
    "init": {"_declares_all_params": False},
    "output_lengths": {"changes_time": property(_computes_lengths)},
    "step": {"_follows_coefficients": False},
}


def _drop_outdated_declarations(cls: type) -> None:
    """As Python drops an inherited `__hash__` when a class defines `__eq__`."""
    for method, declarations in _DECLARATIONS.items():
        for name, safe_value in declarations.items():
            owner = next((kind for kind in cls.__mro__ if name in vars(kind)), cls)
            if getattr(owner, method, None) not in (None, Layer.apply, getattr(cls, method, None)):
                setattr(cls, name, safe_value)


_FUNCTIONS = {
    "apply": "rnn.apply(model, params, xs)",
    "init": "rnn.init(model, key, xs)",
    "initial_state": "rnn.initial_state(model, params, x)",
    "last_output": "rnn.last_output(model, params, xs)",
    "step": "rnn.step(model, params, state, x)",
}


def _pointing_to_function(method: Callable[..., Any], name: str) -> Any:
    """Explains the `TypeError` of `model.apply(params, xs)`, which Flax's users try first."""

    @functools.wraps(method)
    def explained(self: Layer, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            is_from_the_call = error.__traceback__ and error.__traceback__.tb_next is None
            if is_from_the_call and not any(isinstance(a, Context) for a in args):
                raise TypeError(f"{error}. To use a model, call {_FUNCTIONS[name]}") from None
            raise

    return explained


for _name in "init", "initial_state", "last_output":
    setattr(Layer, _name, _pointing_to_function(getattr(Layer, _name), _name))


def check_is_layer(layer: Any, name: str) -> None:
    if not isinstance(layer, Layer):
        hint = ""
        if isinstance(layer, type):
            hint = f". Create an instance: {layer.__name__}(...)"
        elif callable(layer) or isinstance(layer, str):
            hint = ". Wrap an activation in graph.Activation, and any function in graph.Function"
        raise ValueError(f"{name} must be a layer, such as LSTM(8), but is {layer!r}{hint}")
    if not callable(layer.children):
        raise ValueError(f"{type(layer).__name__} must not hide the method children: rename it")
    try:
        hash(layer)
    except TypeError as error:
        raise ValueError(
            f"{name} must be hashable, but {type(layer).__name__} is not ({error}). "
            "Make it a frozen dataclass, with tuples for lists and its arrays in params."
        ) from None
    except RecursionError:
        raise too_deep(name) from None


def from_batch_first(layer: Layer) -> Layer:
    """An equal layer that remembers the layout of the model from which it was converted.

    Its source's input has the right shape for time-major data too, so a call must say which it is.
    """
    object.__setattr__(marked := copy.copy(layer), "_is_from_batch_first", True)
    return marked


def is_from_batch_first(layer: Any) -> bool:
    return getattr(layer, "_is_from_batch_first", False)


def too_deep(name: str) -> ValueError:
    return ValueError(f"{name} has layers nested more than {MAX_DEPTH} deep, which is the limit")


def key_for(label: str, key: Any) -> Any:
    """The key depends on the label and not the position, so adding a layer changes no other's."""
    return jax.random.fold_in(key, np.uint32(_number_of(label)))


def _number_of(label: str) -> int:
    return zlib.crc32(label.encode(errors="surrogatepass"))


def init_declared(layer: Layer, key: Array, x: PyTree, ctx: Context) -> dict[str, Any]:
    if not layer.declare_params(1):
        return {}
    wide = at_least_float32(ctx.param_dtype)  # half precision has no QR decomposition
    return {
        name: initializer(key_for(name, key), shape, wide).astype(
            _dtype_of(layer, name, ctx.param_dtype)
        )
        for name, (shape, initializer) in layer.declare_params(
            _count_features(layer, x, ctx)
        ).items()
    }


def params_name(ctx: Context) -> str:
    """How the caller would write this layer's params: `params['enc']`."""
    return "params" + "".join(f"[{label!r}]" for label in ctx._path)


def _dtype_of(layer: Layer, name: str, dtype: DType) -> DType:
    return at_least_float32(dtype) if name in layer.float32_params else dtype


def _count_features(layer: Layer, x: PyTree, ctx: Context) -> int:
    """The length of the input's last axis, or 1 for token ids."""
    if layer.input_rank() == 0:
        return 1
    if not hasattr(x, "shape"):
        raise ValueError(f"{ctx.name_of(layer)} takes one array, but got {describe(x)}")
    if x.ndim <= len(ctx.batch_shape) or jnp.iscomplexobj(x):
        hint = "" if jnp.iscomplexobj(x) else ". For one feature, add an axis: xs[..., None]"
        raise ValueError(
            f"{ctx.name_of(layer)} needs real features after batch axes {ctx.batch_shape}, "
            f"but {_input_shape(x, ctx)} and dtype {x.dtype}{hint}"
        )
    return x.shape[-1]


def _input_shape(x: Array, ctx: Context) -> str:
    return f"{'x' if ctx._layout.time_axis is None else 'xs'} has shape {ctx.shape_of(x.shape)}"
