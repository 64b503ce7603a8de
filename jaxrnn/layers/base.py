"""The classes that every layer derives from. They are the whole protocol between layers."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import jax

from jaxrnn._core.arrays import Array, DType, PyTree, at_least_float32, cast_floats
from jaxrnn._core.checks import as_key, check_flag, is_key
from jaxrnn._core.masks import flip_time
from jaxrnn.layers import _params, _running
from jaxrnn.layers._endings import Ending, derived_ending
from jaxrnn.layers._outlines import NotYetMade, children_inputs
from jaxrnn.layers._params import Param
from jaxrnn.layers._running import children_of
from jaxrnn.layers._wiring import Node, Source, Wiring  # noqa: F401 (older pickles look here)
from jaxrnn.layers.context import Context, key_for

MAX_DEPTH = 64


class Layer:
    """A function from sequences to sequences, described by settings and holding no arrays.

    Subclass it as a frozen dataclass, so that equal layers share a compilation, and define `apply`.
    `xs` is zero at masked steps and `ys` is made so. Loop with `ctx.loop`, and run other layers
    with `ctx.run`. Every other method has a default.

    Attributes:
        handles_padding: set it if `apply` is right with anything in the padding, and returns zeros
            there. That saves two passes over the data.
        keeps_features: set it if the layer takes any shape and leaves each feature in its place.
        mixes_steps: set it if the layer has no state but reads several steps, as a window does.
            `last_output` then runs it on the sequence, and not on the ending of an earlier layer.
        float32_params: the names of those of its params that `cast` must not narrow.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Scale(rnn.Layer):
        ...     def declare_params(self, num_inputs):
        ...         return {"gain": rnn.Param((num_inputs,), jax.nn.initializers.constant(2))}
        ...     def apply(self, params, state, xs, ctx):
        ...         return state, jnp.broadcast_to(params["gain"], xs.shape) * xs
        >>> xs = jnp.ones((2, 1))
        >>> rnn.apply(Scale(), rnn.init(Scale(), jax.random.key(0), xs), xs)[1].tolist()
        [[2.0], [2.0]]
    """

    handles_padding: ClassVar[Any] = False
    keeps_features: ClassVar[Any] = False
    float32_params: ClassVar[Any] = ()

    @property
    def mixes_steps(self) -> bool:
        return any(layer.mixes_steps for layer in inner_layers(self))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_static(cls)  # so that layers pass through jit as arguments
        if "children" in inspect.get_annotations(cls) and "children" not in vars(cls):
            # A field of that name must not take the method for its default.
            cls.children = dataclasses.field()  # type: ignore[method-assign]

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        """Returns `(state, ys)`. `xs` and `ys` are always time-major, `[T, *batch, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    def children(self) -> Mapping[str, "Layer"]:
        """The layers whose params and state this one keeps under labels. By default none."""
        return {}

    def declare_params(self, num_inputs: int) -> Mapping[str, Param]:
        """The layer's own params, for an input whose last axis has that length. By default none.

        Put first the one that meets the input, so that an error can tell whose fault it is.
        """
        return {}

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        """Returns new params: those declared, and the children's. `x` is zeros like one step."""
        params = self._declared(key, x, ctx)
        if children := children_of(self):
            for label, (owner, own_x) in children_inputs(self, NotYetMade(""), x, ctx).items():
                if owner not in params:
                    params[owner] = children[label].init(
                        key_for(owner, key), own_x, ctx.child(label)
                    )
        return params

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """Returns the state before a sequence: the children's, or else `()`."""
        if not (children := children_of(self)):
            return ()
        params = {label: {} for label in children} | dict(params)
        return {
            label: ctx.initial_state(children[label], params[owner], own_x, label)
            for label, (owner, own_x) in children_inputs(self, params, x, ctx).items()
        }

    def check_params(self, params: PyTree, x: PyTree, ctx: Context) -> None:
        """Holds params to what is declared. A layer with its own `init` must call it itself."""
        _params.check_params(self, params, x, ctx, list(children_of(self)))

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        """The output once the whole sequence has been read.

        By default it is that of the inner layer whose output is passed on, or else the last real
        step. Define it if you compute with the output of a layer that reads backwards.
        """
        return derived_ending(self, params, state, xs, ctx)

    def output_lengths(self, lengths: Any) -> Any:
        """How many real steps each row of the output has. Define it to change the time axis.

        `apply` then gets each row's real steps packed from the start, and must return them so.
        """
        for label, child in children_of(self).items():
            if _running.changes_time(child):
                raise ValueError(
                    f"{type(self).__name__} does not define output_lengths, so it cannot hold "
                    f"{label!r}, which changes the time axis"
                )
        return lengths

    def input_rank(self) -> int | None:
        """How many axes of the input are features, if the layer knows. 0 is for token ids."""
        return 1 if self.declare_params(1) else None

    def cast_params(self, params: PyTree, dtype: DType) -> PyTree:
        """What `cast` returns. Define it if the params hold those of a layer that is no child."""
        if not isinstance(params, Mapping):
            return cast_floats(params, dtype)
        children, wide = children_of(self), at_least_float32(dtype)
        entries = {
            name: children[name].cast_params(own, dtype)
            if name in children
            else cast_floats(own, wide if name in self.float32_params else dtype)
            for name, own in params.items()
        }
        return entries if type(params) is dict else type(params)(entries)  # type: ignore[call-arg]

    def _declared(self, key: Array, x: PyTree, ctx: Context) -> dict[str, Any]:
        if not self.declare_params(1):
            return {}
        dtype = at_least_float32(ctx.param_dtype)  # half precision has no QR decomposition
        return {
            name: initializer(key_for(name, key), shape, dtype).astype(ctx.param_dtype)
            for name, (shape, initializer) in self.declare_params(
                _params.count_inputs(self, x, ctx)
            ).items()
        }

    def _checked(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """The params, with the empty dicts that checkpoint formats drop."""
        children = children_of(self)
        is_known = self._inherits("init") and (children or self.declare_params(1))
        if not is_known or isinstance(params, NotYetMade):
            return params
        self.check_params(params, x, ctx)
        return {label: {} for label in children} | dict(params)

    def _inherits(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(Layer, method)

    @property
    def _starts_as_its_layers_do(self) -> bool:
        return type(self).initial_state in (Layer.initial_state, Wrapper.initial_state)

    @property
    def _holds_others(self) -> bool:
        return bool(children_of(self))


class Cell(Layer):
    """A layer that is written as one step, and runs on `time_loop`.

    For t = 0, ..., T-1:

        state, ys[t] = step(params, state, project(params, xs[t]), ctx)

    Define `declare_params` or `init`, `initial_state` and `step`. Padding, resets, reversal,
    checkpoints and the tuned gradient then need no code. Each leaf of the state and of the output
    is `[*batch, ...]`.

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
    _holds_others: ClassVar[bool] = False  # the tools see its steps, and not inside them

    def project(self, params: PyTree, x: PyTree) -> PyTree:
        """Optional work on a step's input that needs no state, and so may leave the loop."""
        return x

    def step(self, params: PyTree, state: PyTree, z: PyTree, ctx: Context) -> tuple[PyTree, PyTree]:
        """Returns `(state, y)`. `z` is what `project` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    @property
    def follows_step(self) -> bool:
        """Whether `apply` does just what the steps do: true unless a subclass replaces it."""
        return type(self).apply is Cell.apply

    @property
    def handles_padding(self) -> bool:
        return self.follows_step

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        num_steps = jax.tree.leaves(xs)[0].shape[0]
        keys = None if ctx.key is None else jax.random.split(as_key(ctx.key), num_steps)
        inner = ctx.replace(_reverse=False, _watch=None, _record=None)

        def step(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            x, this_step = inputs
            if is_key(ctx.sequence_key):  # every step uses it, on purpose
                this_step = this_step | {"sequence_key": jax.random.clone(ctx.sequence_key)}
            return self.step(params, state, self.project(params, x), inner._afresh(**this_step))

        steps = xs, {"key": keys, "mask": ctx.mask, "reset": ctx.reset}
        return ctx.replace(_running=(self, params, xs)).loop(step, state, steps)

    def input_rank(self) -> int | None:
        return self.feature_rank


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer):
    """A layer around one other. It adds no level to params or state: `ys = layer(xs)`.

    Override `apply`, and call `super().apply` to run the layer.

    Attributes:
        reverses: set it to run the layer from the last step to the first, as `Reverse` does.

    Examples:
        >>> class Doubled(rnn.Wrapper):
        ...     def apply(self, params, state, xs, ctx):
        ...         return super().apply(params, state, 2 * xs, ctx)
        >>> rnn.apply(Doubled(rnn.Dense(1, bias=False)), {"w": [[3.0]]}, [[1.0]])[1].tolist()
        [[6.0]]
    """

    layer: Layer
    reverses: ClassVar[bool] = False
    _holds_others: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_is_layer(self.layer, "layer")

    @property
    def _only_passes_on(self) -> bool:
        return type(self).apply is Wrapper.apply

    @property
    def handles_padding(self) -> bool:
        return self._only_passes_on

    @property
    def keeps_features(self) -> bool:
        return self._only_passes_on and not self.reverses and self.layer.keeps_features

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        if not self.reverses:
            return ctx.run(self.layer, params, state, xs)
        ctx.refuse_step(self, "reads the future")
        in_place = getattr(self.layer, "follows_step", False)
        xs, backwards = _running.going_back(xs, ctx, in_place)
        state, ys = backwards.run(self.layer, params, state, xs)
        return state, ys if in_place else flip_time(ys)

    def children(self) -> Mapping[str, Layer]:
        return children_of(self.layer)

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        return self.layer.init(key, x, ctx)

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return ctx.initial_state(self.layer, params, x)

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        if not self._only_passes_on:
            return super().last_output(params, state, xs, ctx)
        xs, ctx = _running.going_back(xs, ctx, False) if self.reverses else (xs, ctx)
        y, at_start = ctx.last_output(self.layer, params, state, xs)
        return Ending(y, 1 - at_start if self.reverses else at_start)

    def output_lengths(self, lengths: Any) -> Any:
        return self.layer.output_lengths(lengths)

    def input_rank(self) -> int | None:
        return self.layer.input_rank()

    def cast_params(self, params: PyTree, dtype: DType) -> PyTree:
        return self.layer.cast_params(params, dtype)


def inner_layers(layer: Layer) -> list[Layer]:
    return [layer.layer] if isinstance(layer, Wrapper) else list(children_of(layer).values())


def check_is_layer(layer: Any, name: str) -> None:
    if not isinstance(layer, Layer):
        raise ValueError(f"{name} must be a layer, such as LSTM(8), but is {layer!r}")
    try:
        hash(layer)
    except TypeError as error:
        raise ValueError(
            f"{name} must be hashable, but {type(layer).__name__} is not ({error}). "
            "Make it a frozen dataclass, with tuples for lists and its arrays in params."
        ) from None
    except RecursionError:
        raise _too_deep(name) from None


def check_depth(model: Layer) -> None:
    level = [model]
    for _ in range(MAX_DEPTH + 1):
        if not (level := list({id(i): i for layer in level for i in inner_layers(layer)}.values())):
            return
    raise _too_deep("model")


def _too_deep(name: str) -> ValueError:
    return ValueError(f"{name} has layers nested more than {MAX_DEPTH} deep, which is the limit")


def check_flags(layer: Any) -> None:
    """Checks the settings of a dataclass that are declared as `bool`."""
    for field in dataclasses.fields(layer):
        if field.type is bool:
            check_flag(getattr(layer, field.name), field.name)


def set_fields(layer: Layer, **values: Any) -> None:
    """Lets a frozen layer store the checked form of its settings."""
    for name, value in values.items():
        object.__setattr__(layer, name, value)
