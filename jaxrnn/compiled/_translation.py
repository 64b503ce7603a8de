"""Translates operations into the compiler's IR, for one position."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from jax import lax

from jaxrnn._inference.graph import Graph, Operation, TimeLoop, is_local
from jaxrnn._inference.sizes import at_one_position, is_symbolic
from jaxrnn._kernel import tensors as tn
from jaxrnn._kernel.errors import Unsupported
from jaxrnn._kernel.expressions import Buffer, Results, Role
from jaxrnn._kernel.tensors import Tensor
from jaxrnn._kernel.weights import Weights
from jaxrnn._loop.kernel.labels import signature
from jaxrnn._loop.kernel.primitives import RULES, Call
from jaxrnn._loop.kernel.rows import MatmulLayout, dtype_of, is_worth_gemm
from jaxrnn._loop.program import Var
from jaxrnn.compiled._grouping import Group


class Translator:
    """`read` gives the tensor of a value that is neither constant nor computed here."""

    def __init__(self, graph: Graph, weights: Weights, read: Callable[[Var], Tensor]):
        self.tensors: dict[Var, Tensor] = {}
        self._constants, self._weights, self._read = graph.constants, weights, read

    def tensor(self, var: Var) -> Tensor:
        if var not in self.tensors:
            dtype_of(var)
            is_constant = var in self._constants
            found = self._weights.tensor(self._constants[var]) if is_constant else self._read(var)
            self.tensors[var] = found
        return self.tensors[var]

    def add(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            try:
                found = self._applied(op)
            except Unsupported as error:
                raise op.origin.error(error) from None
            for var, tensor in zip(op.outputs, found, strict=True):
                self.tensors.setdefault(var, tensor)

    def _applied(self, op: Operation) -> list[Tensor]:
        if op.name == "iota":
            raise Unsupported("its step numbers the rows: use take_along_axis or vmap, not arange")
        if op.name not in RULES:
            raise Unsupported(f"it uses {op.name}, which the kernel does not support")
        if not is_local(op):
            raise Unsupported(f"its step mixes the rows of the batch (in {op.name})")
        result = op.outputs[0]
        shape = at_one_position(result.type.shape)
        call = Call(op.name, op.params, signature(op), shape, dtype_of(result))
        if 0 in shape and op.name not in ("split", "unstack"):
            return [Tensor(shape, ())]
        if op.name not in ("split", "concatenate", "pad") and any(
            v.type.size == 0 for v in op.inputs
        ):
            raise Unsupported(f"it uses {op.name} on an empty value")
        if isinstance(op.params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
            raise Unsupported("its matmul sets `precision` to a `DotAlgorithm`")
        if op.name == "dot_general" and (product := self._by_gemm(op, call)):
            return [product]
        found = RULES[op.name](call, *map(self.tensor, op.inputs))
        return found if isinstance(found, list) else [tn.broadcast(found, shape)]

    def _by_gemm(self, op: Operation, call: Call) -> Tensor | None:
        own = int(op.inputs[0] in self._constants)
        if (weight := self._constants.get(op.inputs[1 - own])) is None:
            return None
        operand = self.tensor(op.inputs[own])
        layout = MatmulLayout(call, own, operand.shape, weight.shape)
        if not is_worth_gemm(call, shape := layout.shape(*layout.forward)):
            return None
        order = [axis for axes in layout.matrix_order for axis in axes]
        matrices = np.moveaxis(weight, order, range(len(order))).astype(call.dtype, copy=False)
        matrices = matrices.reshape(shape.blocks, shape.depth, shape.width)
        return layout.result(self._weights.matmul(layout.lines(operand), matrices, shape))


class Binding:
    """Which array a buffer holds. The buffer has that array's axes of time and of rows first."""

    def __init__(self, var: Var, time_axis: int | None, rows_axis: int | None):
        if var.type.size == 0:
            raise Unsupported(f"it has an empty value, of shape {var.type.shape}")
        self.var, self.has_time, self.has_rows = var, time_axis is not None, rows_axis is not None
        first = [axis for axis in (time_axis, rows_axis) if axis is not None]
        features = [axis for axis in range(var.type.ndim) if axis not in first]
        self.feature_shape = tuple(int(var.type.shape[axis]) for axis in features)
        order = first + features
        self._order = None if order == sorted(order) else order
        self._inverse = np.argsort(order).tolist()

    def to_buffer(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self._order) if self._order else array

    def from_buffer(self, array: np.ndarray) -> np.ndarray:
        """A result's buffer always has rows. If the value has none, they are all the same."""
        if not self.has_rows:
            array = array[:, 0] if self.has_time else array[0, ...]
        return array.transpose(self._inverse) if self._order else array


class TranslatedGroup:
    """The writes of a group's kernel, and the arrays that its buffers come from and go to."""

    def __init__(self, graph: Graph, group: Group, weights: Weights):
        self._space = group.space
        self.results: Results = {}
        self.sources: dict[Buffer, Binding] = {}
        self.targets: dict[Buffer, Binding] = {}
        self.mask: Buffer | None = None
        translator = Translator(graph, weights, lambda var: self._read(self._binding(var)))
        if mask := group.mask:
            self.mask = self._source(self._binding(mask, 0 if group.loop else None))
            translator.tensors[mask] = tn.full(at_one_position(mask.type.shape), True, "bool")
        translator.add(group.ops)
        if group.loop:
            self._add_loop(group.loop, group.outputs, translator)
            return
        for var in group.outputs:
            self._write(self._binding(var), translator.tensor(var))

    def _add_loop(self, loop: TimeLoop, used: list[Var], translator: Translator) -> None:
        states = []
        for old, first in loop.state.items():
            shape = at_one_position(old.type.shape)
            states.append(buffer := Buffer(old, (0,), Role.STATE, math.prod(shape), dtype_of(old)))
            self.sources[buffer] = self._binding(first)
            translator.tensors[old] = tn.stored(tn.read(buffer, shape))  # the step overwrites it
        for x, xs in loop.x.items():
            shape = at_one_position(x.type.shape)
            if is_symbolic(loop.num_steps):
                translator.tensors[x] = tn.reshape(translator.tensor(xs), shape)
            else:  # to the operations before the loop, a fixed number of steps are features
                translator.tensors[x] = tn.read(self._source(self._binding(xs, 0)), shape)
        translator.add(loop.body)
        for buffer, new, last in zip(states, loop.new_state, loop.outputs, strict=False):
            self.results[buffer] = tn.writes_of(translator.tensor(new))
            self.targets[buffer] = self._binding(last)
        for y, ys in zip(loop.y, loop.outputs[len(states) :], strict=True):
            if ys in used:
                self._write(self._binding(ys, 0), translator.tensor(y))

    def _binding(self, var: Var, time_axis: int | None = None) -> Binding:
        shape = var.type.shape
        steps, rows = (
            shape.index(n) if is_symbolic(n) and n in shape else None for n in self._space
        )
        return Binding(var, steps if time_axis is None else time_axis, rows)

    def _source(self, binding: Binding) -> Buffer:
        role = Role.INPUT if binding.has_time else Role.INVARIANT
        size = math.prod(binding.feature_shape)
        axes = (0,) if binding.has_rows else (None,)
        self.sources[buffer := Buffer(binding.var, axes, role, size, dtype_of(binding.var))] = (
            binding
        )
        return buffer

    def _read(self, binding: Binding) -> Tensor:
        return tn.read(self._source(binding), at_one_position(binding.var.type.shape))

    def _write(self, binding: Binding, tensor: Tensor) -> None:
        buffer = Buffer(binding.var, (0,), Role.OUTPUT, tensor.size, dtype_of(binding.var))
        self.results[buffer], self.targets[buffer] = tn.writes_of(tensor), binding
