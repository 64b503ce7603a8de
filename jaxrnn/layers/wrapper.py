"""The base class of the layers that go around one other, and one that stops gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import set_fields
from jaxrnn._model import Container, Context, Layer, Node, Wiring, check_is_layer


@dataclasses.dataclass(frozen=True)
class Wrapper(Container):
    """A layer around one other, `ys = layer(xs)`. Its params and its state are that layer's own.

    Override `apply`, and call `super().apply` to run the inner layer.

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

    def __post_init__(self) -> None:
        check_is_layer(self.layer, "layer")

    def wiring(self) -> Wiring:
        return Wiring({"layer": Node(self.layer, reverse=self.reverses)}, "layer", nested=False)


@dataclasses.dataclass(frozen=True)
class Frozen(Wrapper):
    """A layer whose params get no gradient: `ys = layer(stop_gradient(params), xs)`.

    Gradients still pass through it to its input. Its params and its state are the layer's own. An
    optimizer's weight decay still shrinks them, which `freeze` prevents.

    Args:
        layer: any layer.
        names: the arrays to freeze, such as "b" or "forward/w_h". By default it freezes all.

    Examples:
        >>> model = rnn.Frozen(rnn.Dense(1), ["w"])
        >>> params = {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}
        >>> gradient = jax.grad(lambda p: rnn.apply(model, p, [[3.0]])[1].sum())(params)
        >>> gradient["w"].item(), gradient["b"].item()
        (0.0, 1.0)
    """

    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (names := self.names) is not None:
            if not (isinstance(names, tuple | list) and all(isinstance(n, str) for n in names)):
                raise ValueError(f"names must be a tuple of the paths of params, but is {names!r}")
            set_fields(self, names=tuple(names))

    def wiring(self) -> Wiring:
        node = Node(self.layer, reverse=self.reverses, params=self._stopped)
        return Wiring({"layer": node}, "layer", nested=False)

    def _stopped(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        check_has_params(self.names or (), param_paths(params), ctx.name_of(self))
        return self._map_frozen(jax.lax.stop_gradient, params)

    def _map_frozen(self, function: Callable[[Any], Any], params: PyTree) -> PyTree:
        arrays, structure = jax.tree.flatten(params)
        pairs = zip(param_paths(params), arrays, strict=True)
        mapped = [function(x) if self.names is None or k in self.names else x for k, x in pairs]
        return jax.tree.unflatten(structure, mapped)


def check_has_params(names: Sequence[str], present: list[Any], wrapper: str) -> None:
    if missing := [name for name in names if name not in present]:
        raise ValueError(
            f"names of {wrapper} holds {missing[0]!r}, but its layer has only the "
            f"params {list(dict.fromkeys(present))}"
        )


def param_paths(params: PyTree) -> list[str]:
    """The path of each array, such as "forward/w_h"."""
    leaves = jax.tree.leaves_with_path(params)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
