"""Symbolic sizes, and their values in a call."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxrnn._core.arrays import Shape

STEPS, ROWS = "num_steps", "num_rows"
Values: TypeAlias = dict[str, int]  # of those two
is_symbolic = jax.export.is_symbolic_dim
# Their special cases, such as broadcasting, give what their general ones do.
_LIBRARIES = {"jaxrnn", "jax", "numpy", "optax", "chex", "flax", "equinox", "haiku", "einops"}
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}


class Space(NamedTuple):
    """The sizes that a kernel loops over, or None where it has no such loop."""

    steps: Any
    rows: Any

    @classmethod
    def of(cls, shape: Shape) -> "Space | None":
        """None unless the symbolic sizes are steps and rows, or there is at most one."""
        sizes = sorted(symbols_of(shape), key=lambda size: str(size) == ROWS)
        if len(sizes) < 2:
            return cls(None, next(iter(sizes), None))
        return cls(*sizes) if [str(size) == ROWS for size in sizes] == [False, True] else None

    def holds(self, shape: Shape) -> bool:
        sizes = symbols_of(shape)
        return len(set(sizes)) == len(sizes) and set(sizes) <= set(self)


@contextlib.contextmanager
def refusing_comparisons(layer: object) -> Iterator[None]:
    """Raises if a user's layer tests a symbolic size as in `T == 1`.

    JAX answers False without a word, and the special case would be lost. It has no hook for this,
    so the calls are watched as a debugger watches them.
    """
    debugger, numbers = sys.gettrace(), []

    def watch(frame: Any, event: Any, argument: Any) -> Any:
        if (code := frame.f_code).co_name in ("__eq__", "__ne__") and code.co_argcount == 2:
            size, other = map(frame.f_locals.get, code.co_varnames[:2])
            caller = frame.f_back.f_globals.get("__name__", "").partition(".")[0]
            is_special_case = is_symbolic(size) and type(other) is int and other > 0
            if is_special_case and caller not in _LIBRARIES:
                numbers.append(f"{size} == {other}")
        return debugger and debugger(frame, event, argument)

    if type(layer).__module__.startswith("jaxrnn."):
        yield
        return
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(debugger)
    if numbers:
        raise ValueError(
            f"it tests {numbers[0]}. If its general case is right there too, first test "
            "jax.export.is_symbolic_dim"
        )


def symbols_of(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if is_symbolic(size)]


def at_one_position(shape: Shape) -> Shape:
    return tuple(1 if is_symbolic(size) else int(size) for size in shape)


def with_ones(tree: Any) -> Any:
    """An equation's params, with 1 for each symbolic size."""
    return _mapped(lambda _: 1, tree)


def as_python(size: Any) -> str:
    """JAX prints a size in the syntax that `symbolic_shape` parses, which is nearly Python's."""
    return str(size).replace("^", "**")


def evaluator(tree: Any) -> Callable[[Values], Any]:
    """A function that replaces the symbolic sizes in nested tuples and dicts by their values."""
    symbols: list[Any] = []
    _mapped(symbols.append, tree)
    if not symbols:
        return lambda _: tree
    if is_symbolic(tree):
        code = compile(as_python(tree), "<size>", "eval")
        return functools.partial(eval, code, dict(_FUNCTIONS))
    if isinstance(tree, dict):
        entries = {key: evaluator(value) for key, value in tree.items()}
        return lambda values: {key: entry(values) for key, entry in entries.items()}
    items = list(map(evaluator, tree))
    return lambda values: tuple([item(values) for item in items])


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(function, value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return tuple(_mapped(function, item) for item in tree)
    return function(tree) if is_symbolic(tree) else tree
