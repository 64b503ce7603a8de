"""What is noted while a model is traced, so that no layer has to say it."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxrnn._core.arrays import Array, PyTree

Check = Callable[[np.ndarray], None]


class Run(NamedTuple):
    """One call of `ctx.run`."""

    reads_all_steps: bool
    goes_back: bool
    changes_time: bool
    inside: list["Run"]  # what it ran in turn
    layer: Any = None
    params: PyTree = None
    state: PyTree = None
    xs: PyTree = None
    ctx: Any = None
    returned: PyTree = None  # by its `apply`
    ys: PyTree = None  # the same, with zeros at the padding
    mask: Array | None = None  # of `ys`

    def without_arrays(self) -> "Run":
        return Run(*self[:3], [run.without_arrays() for run in self.inside])

    def made(self, tree: PyTree) -> bool:
        """Whether `tree` is this run's output, untouched."""
        found: list[Any] = [jax.tree.map(id, t) for t in (tree, self.ys)]
        return type(tree) is type(self.ys) and found[0] == found[1]


class Runs(list[Run]):
    """What one layer has run so far."""

    def __init__(self) -> None:
        self._trace = get_opaque_trace_state()

    def add(self, run: Run) -> None:
        """The arrays inside a `cond`, a loop or a checkpoint must not outlive it."""
        self.append(run if get_opaque_trace_state() == self._trace else run.without_arrays())


@dataclasses.dataclass
class Notes:
    """Those of a whole call."""

    outlines: dict[Any, Any] = dataclasses.field(default_factory=dict)
    checks: list[tuple[int, Check]] = dataclasses.field(default_factory=list)
    # The arrays that still hold one of the caller's inputs, each with its mask and which input it
    # is. The references are weak, since a tracer must not outlive its trace.
    _inputs: list[tuple[Any, Any, int]] = dataclasses.field(default_factory=list)

    def add_input(self, x: Array, mask: Array | None, position: int) -> None:
        self._inputs.append((weakref.ref(x), None if mask is None else weakref.ref(mask), position))

    def add_copies(
        self, xs: PyTree, mask: Array | None, copies: PyTree, new_mask: Array | None
    ) -> None:
        """Notes arrays with the same real steps as `xs`, in any order."""
        for x, copy in zip(jax.tree.leaves(xs), jax.tree.leaves(copies), strict=True):
            for position in self._positions(x, mask):
                self.add_input(copy, new_mask, position)

    def add_check(self, x: Array, mask: Array | None, check: Check) -> None:
        self.checks += [(position, check) for position in self._positions(x, mask)]

    def _positions(self, x: Array, mask: Array | None) -> set[int]:
        same = [(own, at) for known, own, at in self._inputs if known() is x]
        return {at for own, at in same if (own is None if mask is None else own and own() is mask)}
