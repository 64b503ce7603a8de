"""A whole model's step as one function, for the calls that are too short to be worth a plan."""

import math

import jax
import numpy as np

from jaxrnn._core.arrays import Shape
from jaxrnn._inference.graph import MODEL
from jaxrnn._inference.tracing import Traced, Tracer
from jaxrnn._kernel import sizing
from jaxrnn._kernel import tensors as tn
from jaxrnn._kernel.errors import Unsupported
from jaxrnn._kernel.expressions import Buffer, Results, Role
from jaxrnn._kernel.machine import Library
from jaxrnn._kernel.streams import Stream
from jaxrnn._kernel.weights import Weights
from jaxrnn._loop.kernel.rows import dtype_of
from jaxrnn._loop.program import Var
from jaxrnn.compiled._arguments import Arguments
from jaxrnn.compiled._sequences import Sequences
from jaxrnn.compiled._states import State, States
from jaxrnn.compiled._translation import Translator

_MAX_MATRIX_BYTES = 2**22  # reading more takes far longer than calling the kernels one by one
_MAX_KERNELS = 16  # each layer has its own code here, so a deeper model takes long to compile
_KERNEL_CALL = 2**18  # multiplications that take as long as calling a kernel
_LEVEL_1_BYTES = 2**15  # matrices that fit in this cache gain nothing from a tile of steps


def stream_of(traced: Traced, states: States, weights: Weights) -> Stream:
    """The code of what `Tracer.step` gives."""
    (x, *old_state), (new_state, y, *_) = traced.inputs, traced.outputs

    def buffer(var: Var, role: Role) -> Buffer:
        return Buffer(var, (), role, math.prod(var.type.shape), dtype_of(var))

    def read(var: Var) -> tn.Tensor:
        tensor = tn.read(buffer(var, Role.INPUT if var is x else Role.STATE), var.type.shape)
        return tensor if var is x or not tensor.size else tn.stored(tensor)

    translator = Translator(traced.graph, weights, read)
    try:
        translator.add(traced.graph.needed([*new_state, y]))
        results: Results = {buffer(y, Role.OUTPUT): tn.writes_of(translator.tensor(y))}
        for old, new in zip(old_state, new_state, strict=True):
            if new is not old and new.type.size:
                results[buffer(old, Role.STATE)] = tn.writes_of(translator.tensor(new))
        offsets = {buffer(v, Role.STATE): n for v, n in zip(old_state, states.offsets, strict=True)}
    except Unsupported as error:
        raise MODEL.error(error) from None
    return Stream(results, offsets, states.dtype.itemsize, weights)


def suits(tracer: Tracer, sequences: Sequences) -> bool:
    """Whether `Steps` could run the model, and would save enough."""
    types = jax.tree.leaves(tracer.x) + sequences.y_types
    if sequences.why_no_step or sequences.has_requirements or len(types) != 2:
        return False
    is_small = (
        sequences.matrix_bytes <= _MAX_MATRIX_BYTES and len(sequences.kernels) <= _MAX_KERNELS
    )
    return is_small and all(array_type.size != 0 for array_type in types)


class Steps:
    """Runs a few steps of one row, or one step of a few rows."""

    def __init__(
        self,
        tracer: Tracer,
        sequences: Sequences,
        states: States,
        weights: Weights,
        library: Library,
    ):
        (x,), structure = jax.tree.flatten(tracer.x)
        traced = tracer.step(
            x, lambda x: jax.tree.unflatten(structure, [x]), lambda y: jax.tree.leaves(y)[0]
        )
        stream = stream_of(traced, states, weights)
        self.function, self._needed = stream.for_numpy(library), (library, stream.weights)
        self._states, y = states, traced.outputs.ys.type
        self._y_shape, self._y_dtype = y.shape, y.dtype
        self._most_rows = self._most_steps = 1
        if sequences.is_per_position:
            saved = _KERNEL_CALL * (1 + len(sequences.kernels))
            self._most_rows = max(saved // sizing.work_per_position(stream.stages), 1)
            is_cached = sequences.matrix_bytes <= _LEVEL_1_BYTES
            self._most_steps = 2**63 if is_cached else self._most_rows

    def takes(self, call: Arguments) -> bool:
        num_steps, num_rows = call.xs[0].shape[:2]
        if call.mask is not None or call.reset is not None:
            return False
        if num_rows == 1:
            return 0 < num_steps <= self._most_steps
        return num_steps == 1 and 0 < num_rows <= self._most_rows

    def __call__(
        self, call: Arguments, records: np.ndarray, batch: Shape
    ) -> tuple[State, np.ndarray]:
        xs, new = np.ascontiguousarray(call.xs[0]), np.empty(batch, self._states.dtype)
        ys = np.empty((*xs.shape[:2], *self._y_shape), self._y_dtype)
        if self.function(records, new, xs, ys, xs.shape[1], len(xs)):
            raise MemoryError
        return State(self._states.owner, new), ys
