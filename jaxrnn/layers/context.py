"""What a layer may need to know about the call that it is part of."""

import dataclasses
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._layout import Layout
from jaxrnn._loop import BackendName
from jaxrnn._types import Array, DType, PyTree, Shape


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """The last argument of every method of a `Layer`. It may gain fields.

    Attributes:
        key: a PRNG key, or None if nothing should be random. In `Cell.step` it is fresh each step.
        sequence_key: a key that is the same at every step, or None.
        mask: booleans that mark real steps, or None if all are. It is `[T, *batch]` in `apply`, and
            `[*batch]` in `Cell.step`.
        reset: booleans that mark real steps that start a sequence, shaped like `mask`, or None.
        constants: the caller's values that have no time axis.
        reset_state: what this layer restarts from, or None for its `initial_state`.
        checkpoint_every: the caller's setting, for `time_loop`.
        unroll: the caller's setting, for `time_loop`.
        backend: the caller's setting, for `time_loop`.
        param_dtype: in `init`, the dtype that was asked for. Elsewhere, look at the arrays.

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
    checkpoint_every: int | None = None
    unroll: int | None = None
    param_dtype: DType = jnp.float32
    backend: BackendName = None
    _reverse: bool = False  # set by Reverse for a Cell, whose loop can run backwards by itself
    # Inside a Reverse, the resets for turning round again. The first step's is not in `reset`.
    _reset_going_back: Array | None = None
    _path: tuple[str, ...] = ()  # only for errors: equal layers may share one trace
    _layout: Layout = dataclasses.field(default_factory=lambda: Layout(1, (), 0))
    # Stands in for each layer's `apply`, for the tools that look inside a model.
    _watch: Callable[..., tuple[PyTree, PyTree]] | None = None
    _record: Callable[[tuple[str, ...], PyTree], None] | None = None

    @property
    def batch_shape(self) -> Shape:
        """The batch axes, with which each step's input and output start."""
        return self._layout.batch_shape

    @property
    def _scope(self) -> str:
        """The layer's label in profiles, where some characters would stop the compiler."""
        return re.sub(r"[^\w.-]", "_", self._path[-1], flags=re.ASCII) or "_"

    def record(self, name: str, value: PyTree) -> PyTree:
        """Names a value in `Cell.step`, such as a gate, for `analysis.trace`, and returns it.

        The value must start with the batch axes, and not come from inside a `cond`, an inner loop
        or `jax.checkpoint`. In any other call this does nothing.
        """
        if self._record is not None:
            self._record((*self._path, name), value)
        return value

    def replace(self, **changes: Any) -> "Context":
        """A copy with some fields changed."""
        if changes.keys() & {"mask", "reset"}:
            changes.setdefault("_reset_going_back", None)
        return dataclasses.replace(self, **changes)

    def child(self, label: str) -> "Context":
        """The context for an inner layer, whose params and state are kept under `label`.

        It has keys of its own, and its own part of `reset_state`.
        """
        has_parts = isinstance(self.reset_state, Mapping)
        return self.replace(
            key=key_for(label, self.key),
            sequence_key=key_for(label, self.sequence_key),
            reset_state=self.reset_state.get(label) if has_parts else self.reset_state,
            _path=(*self._path, label),
        )

    def _name(self, root: str) -> str:
        """How the caller would write this layer's part of an argument: `params['enc']`."""
        return root + "".join(f"[{label!r}]" for label in self._path)


def key_for(label: str, key: Any) -> Any:
    """A key that follows the label, not the position, so a new layer changes no other's."""
    number = zlib.crc32(label.encode(errors="surrogatepass"))
    return None if key is None else jax.random.fold_in(key, jnp.uint32(number))
