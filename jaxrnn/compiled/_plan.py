"""A graph's kernels and NumPy's operations, ready to run in order.

A small model's call spends most of its time here. So whatever depends only on the numbers of steps
and rows is worked out first, and kept for the next call that has the same.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrnn._core import host
from jaxrnn._inference.graph import Graph, Operation
from jaxrnn._inference.numpy_rules import rule_for
from jaxrnn._inference.sizes import ROWS, STEPS, Values, evaluator, symbols_of
from jaxrnn._kernel.direct import DirectKernel
from jaxrnn._kernel.errors import Unsupported
from jaxrnn._kernel.expressions import Role
from jaxrnn._kernel.machine import Library
from jaxrnn._kernel.weights import Weights
from jaxrnn._loop.program import Var
from jaxrnn.compiled._grouping import Group, grouped
from jaxrnn.compiled._translation import TranslatedGroup

Arrays: TypeAlias = dict[Var, Any]
Instruction: TypeAlias = Callable[[Arrays], None]

_REMEMBERED_SIZES = 64


class Plan:
    """A function from the arrays of `inputs` to those of `outputs`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        weights: Weights,
        library: Library,
    ):
        self._inputs, self._outputs = inputs, outputs
        items = grouped(graph, outputs)
        self._parts: list[_Kernel | _InNumpy] = [
            _Kernel(graph, item, weights, library) if isinstance(item, Group) else _InNumpy(item)
            for item in items
        ]
        self.kernels = [part.kernel for part in self._parts if isinstance(part, _Kernel)]
        last_reader: dict[Var, Any] = {var: part for part in self._parts for var in part.inputs}
        last_reader |= dict.fromkeys(outputs)
        self._finished = [
            {v for v in part.inputs if last_reader[v] is part} for part in self._parts
        ]
        self._constants = {v: graph.constants[v] for v in last_reader if v in graph.constants}
        self._shapes = {
            v: evaluator(v.type.shape) for v in self._constants if symbols_of(v.type.shape)
        }
        new = [item for item in items if isinstance(item, Group) or item.name == "concatenate"]
        fresh = {var for item in new for var in item.outputs} - {
            var
            for item in items
            if item not in new
            for var in item.inputs  # type: ignore[union-attr]
        }
        # Whether each result has memory of its own, and is no view of an input or another result.
        self.is_fresh = [var in fresh and outputs.count(var) == 1 for var in outputs]
        self._prepared: dict[tuple[int, int], tuple[Arrays, list[Any]]] = {}

    def __call__(self, num_steps: int, num_rows: int, inputs: Sequence[Any]) -> list[np.ndarray]:
        constants, instructions = self._prepared.get((num_steps, num_rows)) or self._prepare(
            num_steps, num_rows
        )
        arrays = constants.copy()
        arrays.update(zip(self._inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for instruction, finished in instructions:
                instruction(arrays)
                for var in finished:
                    del arrays[var]
        return [arrays[var] for var in self._outputs]

    def _prepare(self, num_steps: int, num_rows: int) -> tuple[Arrays, list[Any]]:
        sizes = {STEPS: num_steps, ROWS: num_rows}
        constants = self._constants | {
            var: np.broadcast_to(self._constants[var], shape(sizes))
            for var, shape in self._shapes.items()
        }
        instructions = [part.instruction(sizes) for part in self._parts]
        prepared = constants, list(zip(instructions, self._finished, strict=True))
        if len(self._prepared) >= _REMEMBERED_SIZES:
            self._prepared = {}
        self._prepared[num_steps, num_rows] = prepared
        return prepared


class _InNumpy:
    def __init__(self, op: Operation):
        dtypes = [var.type.dtype for var in op.inputs]
        if not (rule := rule_for(op.name, op.params, dtypes)):
            names = " and ".join(dict.fromkeys(map(str, dtypes)))
            raise op.origin.error(f"it uses {op.name} on {names} in a way that is not supported")
        self.inputs, self._outputs = op.inputs, [(var, var.type.dtype) for var in op.outputs]
        self._rule, self._params = rule, evaluator(host.relevant(op.params))
        self._has_several = op.primitive is not None and op.primitive.multiple_results

    def instruction(self, sizes: Values) -> Instruction:
        rule, inputs = functools.partial(self._rule, **self._params(sizes)), self.inputs
        outputs, (output, dtype) = self._outputs, self._outputs[0]

        def with_one_result(arrays: Arrays) -> None:
            arrays[output] = np.asarray(rule(*map(arrays.__getitem__, inputs)), dtype)

        def with_several(arrays: Arrays) -> None:
            for (var, dtype), x in zip(
                outputs, rule(*map(arrays.__getitem__, inputs)), strict=True
            ):
                arrays[var] = np.asarray(x, dtype)

        return with_several if self._has_several else with_one_result


class _Kernel:
    def __init__(self, graph: Graph, group: Group, weights: Weights, library: Library):
        try:
            code = TranslatedGroup(graph, group, weights)
        except Unsupported as error:
            raise (group.loop or group.ops[-1]).origin.error(error) from None
        self.kernel = DirectKernel(code.results, code.mask, weights, library)
        self._counts = evaluator(tuple(1 if size is None else size for size in group.space))
        self._reverse, buffers = bool(group.loop and group.loop.reverse), self.kernel.buffers
        self._buffers = [(b, np.dtype(b.dtype), code.sources.get(b)) for b in buffers]
        self._targets = [(i, code.targets[b]) for i, b in enumerate(buffers) if b in code.targets]
        self.inputs = [code.sources[b].var for b in buffers if b in code.sources]
        bindings = *code.sources.values(), *code.targets.values()
        # With no state, the steps can count as rows, which threads then divide.
        self._is_flat = not group.loop and all(b.has_time and b.has_rows for b in bindings)

    def instruction(self, sizes: Values) -> Instruction:
        (num_steps, num_rows), kernel = self._counts(sizes), self.kernel
        counts = (1, num_steps * num_rows) if self._is_flat else (num_steps, num_rows)
        packed = kernel.sizes(counts[0], counts[1], self._reverse) if num_steps * num_rows else None
        sources = []
        for place, (buffer, dtype, source) in enumerate(self._buffers):
            binding = source or dict(self._targets)[place]
            axes = [num_steps] * binding.has_time + [num_rows] * (buffer.axes == (0,))
            is_read = buffer.role in (Role.INPUT, Role.INVARIANT)
            sources.append((source, (*axes, *binding.feature_shape), dtype, is_read))
        targets = self._targets

        def run(arrays: Arrays) -> None:
            buffers = []
            for source, shape, dtype, is_read in sources:
                x: Any = source and source.to_buffer(arrays[source.var])
                # The code gets no array but one of the very shape and dtype that it assumes.
                if not (is_read and x.shape == shape and x.dtype == dtype and x.flags.c_contiguous):
                    x, given = np.empty(shape, dtype), x
                    if source:
                        x[...] = given
                buffers.append(x)
            if packed:
                kernel(packed, buffers)
            for place, target in targets:
                arrays[target.var] = target.from_buffer(buffers[place])

        return run
