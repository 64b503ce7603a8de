"""What the importer knows about a value of an ONNX graph without running the graph."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

_NAMES = map("unnamed size {}".format, itertools.count())


@dataclass(eq=False)
class Axis:
    """An axis that operators may move or reverse but not look into, such as time or the rows."""

    index: int  # its position in the value that first had it
    size: int | str  # a name, if the size is known only at run time
    assumed: int | None = None  # if the file declares no shape: 0, and then a Reshape's size


@dataclass(eq=False)
class Origin:
    """An input of the graph, or the result of an `operator` that is not understood."""

    operator: str
    rank: int | None
    is_float_input: bool


@dataclass(frozen=True)
class Feature:
    """One feature of a recurrent node's output, or of the merged outputs of two directions."""

    ways: frozenset[Any]
    index: int
    kind: str = "h"  # or "c", the cell state; "half" of h; or a merge: "sum", "mul" or "mean"


@dataclass(eq=False)
class Value:
    """An arrangement of `items`, which are numbers, named sizes, features, or one origin."""

    items: np.ndarray  # of the value's shape, but of size 1 wherever `axes` has an `Axis`
    axes: tuple[Axis | None, ...]
    reversal: tuple[Any, ...] = ()  # the axis; and the lengths and rows if padding stays in place
    is_final: bool = False  # the features are those of each direction's last step
    copies: frozenset[Any] = frozenset([None])  # what every element is a copy of, None if unknown
    offsets: tuple[int, ...] = ()  # where each slice of a state began, along its first axis
    sources: frozenset[Any] = frozenset()  # the origins and nodes that affect it at run time

    @property
    def is_constant(self) -> bool:
        return self.items.dtype != object

    @property
    def shape(self) -> list[Any]:
        return [a.size if a else n for a, n in zip(self.axes, self.items.shape, strict=True)]

    @property
    def origin(self) -> Origin | None:
        return self.items.item() if self.items.size == 1 and self.holds(Origin) else None

    @property
    def features(self) -> list[Feature]:
        return list(self.items.flat) if self.holds(Feature) else []

    def holds(self, kind: Any) -> bool:
        return all(isinstance(item, kind) for item in self.items.flat)

    def free(self, axis: int) -> Axis | None:
        """The axis, unless it has size 1, so that its position makes no difference."""
        return None if self.shape[axis] == 1 else self.axes[axis]

    def transposed(self, order: Any) -> "Value":
        axes = tuple(self.axes[i] for i in order)
        return replace(self, items=self.items.transpose(order), axes=axes)

    def equals(self, other: "Value") -> bool:
        one, two = ((v.axes, v.reversal, v.is_final) for v in (self, other))
        return one == two and np.array_equal(self.items, other.items)

    def as_lengths(self, num_steps: int | str) -> Any:
        """None if no row is padded; otherwise the numbers, or where they come from."""
        found = tuple(self.items.ravel().tolist()) if self.is_constant else self.origin
        return (
            None if self.copies == {num_steps} else found if found and not self.reversal else self
        )


def are_in_order(states: list[Value]) -> bool:
    """Whether the slices of each array come in the order in which it holds them."""
    pairs = itertools.combinations(states, 2)
    return all(a.offsets <= b.offsets for a, b in pairs if a.copies & b.copies - {0})


def constant(array: np.ndarray) -> Value:
    """Numbers, or a shape that holds named sizes."""
    if array.dtype == object and all(isinstance(n, int) for n in array.flat):
        array = array.astype(np.int64)
    is_uniform = array.size and (array == array.flat[0]).all()
    copies = frozenset(array.flat[:1].tolist() if is_uniform else [None])
    return Value(array, (None,) * array.ndim, copies=copies)


def opaque(operator: str, shape: list[Any] | None = None, is_float_input: bool = False) -> Value:
    """A new origin. If its rank is unknown, it is of use only as a sequence, with three axes."""
    sizes = [""] * 3 if shape is None else shape
    sizes = [
        n if isinstance(n, int) or (n and sizes.count(n) == 1) else next(_NAMES) for n in sizes
    ]
    axes = tuple(Axis(i, n, 0 if shape is None else None) for i, n in enumerate(sizes))
    own = frozenset(
        [origin := Origin(operator, None if shape is None else len(shape), is_float_input)]
    )
    return Value(np.full((1,) * len(axes), origin), axes, copies=own, sources=own)


class Operation(NamedTuple):
    """A node of the graph, with its inputs and attributes looked up."""

    kind: str
    inputs: list[Any]  # a `Value`, or None for one that is left out
    settings: dict[str, Any]
    num_outputs: int
    opset: int

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        """A constant input, which older opsets have as the attribute `name`."""
        if index >= len(self.inputs) or self.inputs[index] is None:
            return self.settings.get(name, default)
        expect(self.inputs[index].is_constant)
        return self.inputs[index].items.tolist()


def expect(condition: Any) -> None:
    if not condition:
        raise ValueError("the operator is not used in an allowed way")
