"""The compiler's IR: what one row of the batch computes in one time step.

A `Node` is a typed element-wise expression over the coordinates of a loop nest. Its leaves read a
*source*, which is a flat array in memory, at an affine function of those coordinates. A `Write`
stores a node for all coordinates, and a `Temporary` is the source that some writes fill. Nodes are
hash-consed, so equal expressions are one object and are computed once.
"""

import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from jaxrnn._core.arrays import ArrayType, Shape

Item = TypeVar("Item")
# The index of each batch axis in an array's shape, or None if the array is broadcast along it.
Axes: TypeAlias = tuple[int | None, ...]

ITEM_SIZES = {"bool": 1, "int32": 4, "int64": 8, "float32": 4, "float64": 8}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
# The element-wise operations have the names and the meanings of JAX's primitives.
COSTLY = {
    *("div", "rem", "sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p"),
    *("tanh", "logistic", "erf", "erfc", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
}
OPERATIONS = {
    *COSTLY,
    *COMPARISONS,
    *("add", "add_any", "sub", "mul", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("floor", "ceil", "round", "square", "one_minus_square", "integer_pow", "polynomial"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("and", "or", "xor", "not", "convert_element_type", "bitcast_convert_type"),
}
ROW_ALIGNMENT = 16  # elements; a whole number of vectors on any machine


class ArrayRef(Protocol):
    """The caller's name for one of its arrays. The compiler only hashes it and reads its type."""

    @property
    def type(self) -> ArrayType: ...


class Access(NamedTuple):
    """The element of `source` at `offset + sum(strides * coordinates)`."""

    source: Any  # None stands for the array 0, 1, 2, ...
    offset: int
    strides: Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    op: str  # "constant", "iota", "read", or one of `OPERATIONS`
    dtype: str
    inputs: tuple["Node", ...]  # a read may have one, which is added to its offset
    attribute: Any  # the constant, the `Access`, or the operation's parameter


class Write(NamedTuple):
    """Stores `value` at `offset + sum(strides * coordinates) + lookup`, for all coordinates."""

    shape: Shape  # no axis has size 1
    offset: int
    strides: Shape
    value: Node
    combine: str | None = None  # the operation that reduces all the values for one address
    lookup: Node | None = None

    @property
    def roots(self) -> tuple[Node, ...]:
        return (self.value,) if self.lookup is None else (self.value, self.lookup)


class Role(enum.Enum):
    INVARIANT = "is read, and is the same at every time step"
    INPUT = "is read, and has a time axis"
    STATE = "is read and replaced"
    OUTPUT = "is written at every time step, with zeros at masked ones"
    RESIDUAL = "is written at unmasked steps, and left uninitialized at masked ones"
    SUM = "is added to at every unmasked step, for each row"
    TOTAL = "is added to at every unmasked step, by all the rows of a row group"
    TABLE = "is the same, but each step adds to only a few of its entries"


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array that XLA owns. Its layout is `[T, rows, size]`, without the axes that it lacks."""

    var: ArrayRef
    axes: Axes
    role: Role
    size: int
    dtype: str

    @property
    def has_time_axis(self) -> bool:
        return self.role in (Role.INPUT, Role.OUTPUT, Role.RESIDUAL)


@dataclasses.dataclass(frozen=True)
class Temporary:
    """An array in scratch memory. A write that combines starts from its operation's identity."""

    writes: tuple[Write, ...]
    size: int
    dtype: str


@dataclasses.dataclass(frozen=True)
class Cumulative:
    """The running sum, product, maximum or minimum along the middle axis of `shape`."""

    op: str
    operand: Temporary
    shape: tuple[int, int, int]
    reverse: bool

    @property
    def size(self) -> int:
        return self.operand.size

    @property
    def dtype(self) -> str:
        return self.operand.dtype


class MatmulShape(NamedTuple):
    """The sizes of `[blocks, height, depth] @ [blocks, depth, width]`, at one position."""

    blocks: int
    height: int
    depth: int
    width: int

    @property
    def num_lines(self) -> int:
        return self.blocks * self.height

    @property
    def matrix_size(self) -> int:
        return self.blocks * self.depth * self.width


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A loop-invariant `[blocks, depth, width]`. Under `vmap`, each row group may have its own."""

    var: ArrayRef
    axes: Axes
    order: tuple[Shape, Shape, Shape]  # the array's axes that make up the blocks, depth and width


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`operand @ matrix`. Each line of the result is padded to `pitch` elements."""

    operand: Temporary
    matrix: Matrix
    shape: MatmulShape

    @property
    def pitch(self) -> int:
        return self.shape.width + -self.shape.width % ROW_ALIGNMENT

    @property
    def size(self) -> int:
        return self.shape.num_lines * self.pitch

    @property
    def dtype(self) -> str:
        return self.operand.dtype


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """The GEMM `left.T @ right`, which contracts over all time steps and a row group's rows."""

    left: Temporary
    right: Temporary
    shape: MatmulShape
    axes: Axes
    order: Shape  # the result's axes that make up the blocks, depth and width

    @property
    def dtype(self) -> str:
        return self.left.dtype


Source: TypeAlias = Buffer | Temporary | Cumulative | Matmul
Results: TypeAlias = dict[Buffer, tuple[Write, ...]]

_NODES: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def _node(op: str, dtype: str, inputs: tuple[Node, ...] = (), attribute: Any = None) -> Node:
    # `repr` tells 0.0 and -0.0 apart, which compare equal.
    key = op, dtype, inputs, repr(attribute) if op == "constant" else attribute
    return _NODES.setdefault(key, Node(op, dtype, inputs, attribute))


def constant(value: float, dtype: str) -> Node:
    kind = bool if dtype == "bool" else float if dtype.startswith("float") else int
    return _node("constant", dtype, attribute=kind(value))


def iota(strides: Shape) -> Node:
    return _node("iota", "int32", attribute=Access(None, 0, strides))


def read(access: Access, *index: Node) -> Node:
    return _node("read", access.source.dtype, index, access)


def operation(op: str, *inputs: Node, attribute: Any = None) -> Node:
    """Makes a node, folding the trivial selects and additions that masks and `jax.vjp` produce.

    The attribute of a conversion or a bitcast is the new dtype.
    """
    dtype = "bool" if op in COMPARISONS else attribute if "convert" in op else inputs[-1].dtype
    if op == "select_n" and inputs[0].op == "constant":
        return inputs[1 + inputs[0].attribute]
    if op == "select_n" and inputs[1] is inputs[2]:
        return inputs[1]
    if op in ("add", "add_any") and (zero := constant(0, dtype)) in inputs:
        return inputs[inputs[0] is zero]
    if "convert" in op and inputs[0].dtype == dtype:
        return inputs[0]
    return _node(op, dtype, inputs, attribute)


def identity(op: str, dtype: str) -> Node:
    """The value that leaves a reduction by "add", "mul", "max" or "min" unchanged."""
    if op in ("add", "mul") or dtype == "bool":
        return constant(op in ("mul", "min"), dtype)
    limit = float("inf") if dtype.startswith("float") else 2 ** (8 * ITEM_SIZES[dtype] - 1)
    return constant(-limit if op == "max" else limit - 1, dtype)


def topological_order(
    roots: Iterable[Item], inputs: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    """The roots and their dependencies, each after its inputs.

    It keeps its own stack, because a long step would exceed Python's recursion limit.
    """
    done: dict[Item, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            done[item] = None
        elif item not in done:
            stack += [(item, True), *((i, False) for i in reversed(list(inputs(item))))]
    return list(done)


def nodes_of(roots: Iterable[Node]) -> list[Node]:
    return topological_order(roots, lambda node: node.inputs)


def roots_of(writes: Iterable[Write]) -> list[Node]:
    return [root for write in writes for root in write.roots]


def accesses_of(nodes: Iterable[Node]) -> list[Access]:
    return [node.attribute for node in nodes if isinstance(node.attribute, Access)]


def sources_of(writes: Iterable[Write]) -> list[Source]:
    """The sources that the writes read."""
    accesses = accesses_of(nodes_of(roots_of(writes)))
    return list(dict.fromkeys(a.source for a in accesses if a.source is not None))


def inputs_of(source: Source) -> list[Source]:
    if isinstance(source, Temporary):
        return sources_of(source.writes)
    return [] if isinstance(source, Buffer) else [source.operand]


def rewritten(roots: Sequence[Node], replace: Callable[[Node], Node | None]) -> list[Node]:
    """Rewrites the roots top-down with `replace`, without visiting a replaced node's inputs."""
    new: dict[Node, Node | None] = {}

    def remaining_inputs(node: Node) -> tuple[Node, ...]:
        new[node] = replace(node)
        return () if new[node] else node.inputs

    done: dict[Node, Node] = {}
    for node in topological_order(roots, remaining_inputs):
        inputs = (done[i] for i in node.inputs)
        done[node] = new[node] or _node(node.op, node.dtype, tuple(inputs), node.attribute)
    return [done[root] for root in roots]


def with_accesses(root: Node, change: Callable[[Access], Access]) -> Node:
    done: dict[Node, Node] = {}
    for node in nodes_of([root]):
        attribute = change(node.attribute) if isinstance(node.attribute, Access) else node.attribute
        done[node] = _node(node.op, node.dtype, tuple(done[i] for i in node.inputs), attribute)
    return done[root]
