"""Rewrites a step over a batch as expressions over one row, or says why that is impossible.

A value is *per-row* if it has the batch axes, and each row of it depends only on the same row of
the state and the input. Any other value that does not depend on the state, such as a bias or a
dropout mask, is computed by XLA and passed to the kernel as an input.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxrnn._core.arrays import Shape, is_inexact
from jaxrnn._kernel import expressions as ex
from jaxrnn._kernel import reductions
from jaxrnn._kernel import tensors as tn
from jaxrnn._kernel.errors import MAX_OPERATIONS, Unsupported, check_size
from jaxrnn._kernel.expressions import Axes, Buffer, MatmulShape, Role
from jaxrnn._kernel.tensors import Tensor
from jaxrnn._loop.kernel.labels import Labels, signature
from jaxrnn._loop.kernel.primitives import IDENTITIES, RULES, Call, is_faster_in_place
from jaxrnn._loop.kernel.tracing import Trace, scalar_of
from jaxrnn._loop.program import Kind, Op, Var, needed_ops

# These only move or select values, so XLA and the kernel agree on them bit for bit.
_EXACT = {"broadcast_in_dim", "concatenate", "convert_element_type", "pad", "select_n", "slice"}
_EXACT |= {"split", "transpose", "reshape", "squeeze", "rev", "stack", "unstack", *IDENTITIES}
_EXACT |= {"gather", "dynamic_slice", "tile"}
_MIXES_ROWS = "it mixes rows of the batch"
_SMALL_MATRIX = 32  # elements; up to this size, calling the GEMM costs more than the arithmetic


class Row(NamedTuple):
    axes: Axes
    tensor: Tensor  # it has the value's axes, with size 1 for those of the batch


class Operands(NamedTuple):
    """An operation, with the batch axes of each of its arrays."""

    call: Call
    inputs: list[tuple[Var, Axes]]
    axes: Axes  # None for a batch axis that the operation sums over


class RowAnalysis:
    """Finds the per-row values of a traced step. Batch axes of size 1 are ignored."""

    def __init__(self, trace: Trace, batch: Shape):
        self.ops, self.constants, self.outputs = trace
        self.batch = tuple(size for size in batch if size != 1)
        self.producers = {var: op for op in self.ops for var in op.outputs}
        self.rows: dict[Var, Row] = {}
        self.scalars: dict[Var, Any] = {}  # the values that are a broadcast constant
        self.why_slower: str | None = None  # why XLA is the better default
        self._reasons: dict[Var, str] = {}  # why a value is not per-row
        self._shares_matrix_apart = False  # only rows that are not neighbours share some matrix

    def leading_axes(self, var: Var) -> Axes | None:
        """Where the batch axes are, if the value starts with them."""
        shape = var.type.shape
        leading = tn.squeezed(range(len(shape)), shape)[: len(self.batch)]
        return leading if tuple(shape[axis] for axis in leading) == self.batch else None

    def buffer(self, var: Var, role: Role, axes: Axes | None = None) -> Buffer:
        """The buffer that holds a value. By default, its leading axes are the batch axes."""
        if axes is None and (axes := self.leading_axes(var)) is None:
            raise Unsupported(
                f"it has a value of shape {var.type.shape}, which does not start with the batch "
                f"axes {self.batch}"
            )
        _check_not_empty(var)
        return Buffer(var, axes, role, math.prod(row_shape(var, axes)), dtype_of(var))

    def analyse(self) -> None:
        """Propagates from the values in `rows`, adding every value that is per-row."""
        size = 0
        for op in needed_ops(self.ops, self.outputs, self.rows):
            if (scalar := scalar_of(op, self.scalars)) is not None:
                self.scalars[op.outputs[0]] = scalar
            elif op.outputs[0].kind > Kind.INVARIANT:
                try:
                    found = self._rows_of(op)
                except Unsupported as error:
                    self._reasons.update(dict.fromkeys(op.outputs, str(error)))
                    continue
                self.rows.update(zip(op.outputs, found, strict=True))
                size += sum(len(row.tensor.segments) for row in found)
                # An early exit. Most of these only rearrange, and `Kernel` counts the real work.
                check_size(size // 4)

    def check_computed_once(self, by_xla: Iterable[Var]) -> None:
        """Rejects a step in which both XLA and the kernel would compute the same float value.

        They may round it differently, which would break an exact comparison like `z == z.max(0)`.
        """

        def inputs_in_kernel(var: Var) -> Sequence[Var]:
            is_computed = var in self.producers and not self.is_left_to_xla(var)
            return self.producers[var].inputs if is_computed else ()

        in_kernel = self.rows.keys() & ex.topological_order(self.outputs, inputs_in_kernel)
        for op in needed_ops(self.ops, by_xla, ()):
            if op.name not in _EXACT and any(
                var in in_kernel and is_inexact(var.type) for var in op.outputs
            ):
                raise Unsupported(
                    f"{self.first_obstacle}; XLA could run that part, but it needs a value that "
                    "the kernel also computes, and the two might round it differently"
                )

    @property
    def first_obstacle(self) -> str:
        return next(iter(self._reasons.values()), _MIXES_ROWS)

    @property
    def prefers_fewer_batch_axes(self) -> bool:
        """Whether the step treats its last batch axis as features, as the heads of a layer."""
        mixes_rows = any(_MIXES_ROWS in reason for reason in self._reasons.values())
        return len(self.batch) > 1 and (mixes_rows or self._shares_matrix_apart)

    def is_left_to_xla(self, var: Var) -> bool:
        return var not in self.rows and var.kind < Kind.RECURRENT

    def row(self, var: Var) -> Row:
        if var in self.rows:
            return self.rows[var]
        self.check_computable(var)
        axes = self.buffer(var, Role.INPUT).axes
        return Row(axes, self.tensor(var, axes))

    def tensor(self, var: Var, axes: Axes) -> Tensor:
        """A value that is used with its batch axes at `axes`."""
        if var in self.rows:
            if self.rows[var].axes != axes:
                raise Unsupported(_MIXES_ROWS)
            return self.rows[var].tensor
        self.check_computable(var)
        shape, op = row_shape(var, axes), self.producers.get(var)
        if var in self.scalars or not var.type.size:
            return tn.full(shape, self.scalars.get(var, 0), dtype_of(var))
        if op and op.eqn and op.name == "iota" and op.eqn.params["dimension"] not in axes:
            return tn.convert(tn.iota(shape, op.eqn.params["dimension"]), dtype_of(var))
        if op and op.name == "broadcast_in_dim" and op.inputs[0] not in self.rows:
            return self._broadcast_in_place(op, axes)
        return self._in_place(var, axes)

    def _in_place(self, var: Var, axes: Axes) -> Tensor:
        own = tuple(None if a is None or var.type.shape[a] == 1 else a for a in axes)
        buffer = self.buffer(var, Role.INPUT if var.kind == Kind.INPUT else Role.INVARIANT, own)
        return tn.read(buffer, row_shape(var, axes))

    def _broadcast_in_place(self, op: Op, axes: Axes) -> Tensor:
        """Reads a broadcast's operand, so that XLA does not copy it."""
        (places,), operand = signature(op).inputs, op.inputs[0]
        read = self.tensor if operand in self.producers else self._in_place
        tensor = read(operand, _axes_of(axes, places))
        return tn.broadcast(tensor, row_shape(op.outputs[0], axes), places)  # type: ignore[arg-type]

    def check_computable(self, var: Var) -> None:
        if var not in self.rows and var.kind == Kind.RECURRENT:
            unsaved = "it reads a part of the state that the forward pass did not save"
            raise Unsupported(self._reasons.get(var, unsaved))

    def operands(self, op: Op) -> Operands:
        assert op.eqn is not None
        for var in op.inputs:
            self.check_computable(var)
        if op.name == "scan":
            raise Unsupported(
                f"it has an inner loop of no steps, or of over {MAX_OPERATIONS} operations"
            )
        if op.name not in RULES:
            raise Unsupported(f"it uses {op.name}, which the kernel does not support")
        for var in (*op.inputs, *op.outputs):
            dtype_of(var)
            if op.name not in ("split", "concatenate", "pad") and op.outputs[0].type.size:
                _check_not_empty(var)
        if isinstance(op.eqn.params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
            raise Unsupported(
                "its matmul sets `precision` to a `DotAlgorithm`, which the kernel does not support"
            )
        labels = signature(op)
        labelled = list(zip(op.inputs, labels.inputs, strict=True))
        first = next(((var, own) for var, own in labelled if var in self.rows), None)
        if first is None:
            raise Unsupported(f"it uses {op.name} on values that do not have the batch axes")
        batch = [first[1][axis] for axis in self.rows[first[0]].axes]  # type: ignore[index]
        inputs = [(var, _axes_of(batch, own)) for var, own in labelled]
        if None in batch or any(self.rows[v].axes != axes for v, axes in inputs if v in self.rows):
            is_lookup = op.name.startswith(("gather", "scatter"))
            advice = "; to index each row, use take_along_axis or vmap, not arange" * is_lookup
            raise Unsupported(f"{_MIXES_ROWS} (in {op.name}){advice}")
        axes, result = _axes_of(batch, labels.result), op.outputs[0]
        call = Call(op.name, op.eqn.params, labels, row_shape(result, axes), dtype_of(result))
        return Operands(call, inputs, axes)

    def applied(self, operands: Operands) -> list[Tensor]:
        call = operands.call
        if 0 in call.shape and call.name not in ("split", "unstack"):  # as in a roll by 0
            return [Tensor(call.shape, ())]
        if call.name == "dot_general" and (by_gemm := self._gemm(operands)):
            return [by_gemm]
        try:
            tensors = [self.tensor(*operand) for operand in operands.inputs]
            found = RULES[call.name](call, *tensors)
        except Unsupported as error:
            raise Unsupported(f"{error} (in {call.name})") from None
        if is_faster_in_place(call, *tensors):
            self.why_slower = "it updates a small part of a large array, which XLA does in place"
        return found if isinstance(found, list) else [tn.broadcast(found, call.shape)]

    def _rows_of(self, op: Op) -> list[Row]:
        if op.name == "broadcast_in_dim" and (row := self._shared_input(op)):
            return [row]
        operands = self.operands(op)
        if None in operands.axes:
            raise Unsupported(f"{_MIXES_ROWS} (in {op.name})")
        return [Row(operands.axes, tensor) for tensor in self.applied(operands)]

    def _shared_input(self, op: Op) -> Row | None:
        """The broadcast of an input to the rows that share it, as under `vmap`."""
        (operand,), axes = op.inputs, self.leading_axes(op.outputs[0])
        if axes is None or operand.kind != Kind.INPUT or operand in self.producers:
            return None
        return Row(axes, self._broadcast_in_place(op, axes))

    def _gemm(self, operands: Operands) -> Tensor | None:
        """A matmul with a loop-invariant matrix that many rows share, if it is large enough."""
        call, inputs, _ = operands
        own, other = (0, 1) if inputs[0][0] in self.rows else (1, 0)
        weight, axes = inputs[other]
        if weight.kind > Kind.INVARIANT or None in operands.axes:
            return None
        if is_per_row(axes):
            self._shares_matrix_apart |= None in axes
            return None
        operand = self.tensor(*inputs[own])
        layout = MatmulLayout(call, own, operand.shape, row_shape(weight, axes))
        if dtype_of(weight) != call.dtype or not is_worth_gemm(call, layout.shape(*layout.forward)):
            return None
        matrix = ex.Matrix(weight, axes, layout.matrix_order)
        shape = layout.shape(*layout.forward)
        return layout.result(reductions.matmul(layout.lines(operand), matrix, shape))


class MatmulLayout:
    """The labels of a `dot_general`'s axes, by their part in it. Those of size 1 are left out."""

    def __init__(self, call: Call, own: int, own_shape: Shape, other_shape: Shape):
        self.call, self.own, self.labels = call, own, call.signature.inputs
        first, second = (
            {label: size for label, size in zip(self.labels[i], shape, strict=True) if size != 1}
            for i, shape in ((own, own_shape), (1 - own, other_shape))
        )
        self.sizes = first | second
        both = [label for label in first if label in second]
        batched = [label for label in both if label in call.signature.result]
        summed = [label for label in both if label not in call.signature.result]
        own_free, other_free = ([n for n in labels if n not in both] for labels in (first, second))
        # As blocks, height, depth and width: of `own @ other`, and of the weight gradient.
        self.forward = batched, own_free, summed, other_free
        self.gradient = batched, summed, own_free, other_free

    def shape(self, *groups: list[Hashable]) -> MatmulShape:
        return MatmulShape(*(math.prod(map(self.sizes.__getitem__, group)) for group in groups))

    def axes(self, operand: int, labels: Iterable[Hashable]) -> Shape:
        return tuple(map(self.labels[operand].index, labels))

    def arranged(self, operand: int, tensor: Tensor, labels: Iterable[Hashable]) -> Tensor:
        order = self.axes(operand, labels)
        units = (axis for axis in range(len(tensor.shape)) if axis not in order)
        return tn.transpose(tensor, [*order, *units])

    @property
    def matrix_order(self) -> Any:
        """The axes of the other operand that make up the blocks, the depth and the width."""
        blocks, _, depth, width = self.forward
        return tuple(self.axes(1 - self.own, group) for group in (blocks, depth, width))

    def lines(self, operand: Tensor) -> Tensor:
        """The own operand, with its axes in the order of the blocks, the height and the depth."""
        blocks, height, depth, _ = self.forward
        operand = tn.convert(operand, self.call.dtype)
        return self.arranged(self.own, operand, [*blocks, *height, *depth])

    def result(self, product: Tensor) -> Tensor:
        """From `[blocks, height, width]` to the axes of the `dot_general`'s result."""
        blocks, height, _, width = self.forward
        labels = [*blocks, *height, *width]
        product = tn.reshape(product, tuple(self.sizes[label] for label in labels))
        return tn.broadcast(product, self.call.shape, labels)  # type: ignore[arg-type]


def is_worth_gemm(call: Call, shape: MatmulShape) -> bool:
    is_matrix = min(shape.depth, shape.width) > 1 and shape.depth * shape.width > _SMALL_MATRIX
    return is_matrix and call.dtype.startswith("float")


def is_per_row(axes: Axes) -> bool:
    """Whether an array differs between neighbouring rows."""
    return bool(axes) and axes[-1] is not None


def row_shape(var: Var, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else int(size) for axis, size in enumerate(var.type.shape))


def dtype_of(var: Var) -> str:
    if (dtype := str(var.type.dtype)) not in ex.ITEM_SIZES:
        raise Unsupported(
            f"it computes in {dtype}, but the kernel supports only {', '.join(ex.ITEM_SIZES)}"
        )
    return dtype


def _check_not_empty(var: Var) -> None:
    if not var.type.size:
        raise Unsupported(f"it has an empty value, of shape {var.type.shape}")


def _axes_of(batch: Iterable[Hashable], labels: Labels) -> Axes:
    """Where the labels of the batch axes are among `labels`."""
    return tuple(labels.index(n) if n is not None and n in labels else None for n in batch)
