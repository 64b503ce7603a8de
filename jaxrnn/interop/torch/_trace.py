"""Runs a module once under a `Recording`, and assembles the model that gives its results."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn.interop import _network
from jaxrnn.interop._assemble import Converted, widened
from jaxrnn.interop._network import Network
from jaxrnn.interop.torch._example import Example, is_tensor
from jaxrnn.interop.torch._operations import State
from jaxrnn.interop.torch._provenance import ProvenanceTracker, Rows, Unsupported
from jaxrnn.interop.torch._recording import Recording, leaves


class Fails(Unsupported):
    """The module itself raises on this input."""


class Output(NamedTuple):
    rows: Rows
    position: int  # among the leaves of what the module returns
    array: np.ndarray
    tolerance: float


class Trace(NamedTuple):
    example: Example
    recording: Recording
    converted: Converted
    outputs: list[Output]


def run_recorded(module: Any, example: Example, recording: Recording) -> PyTree:
    count = 1
    for key, x in example.arguments.items():
        role = example.roles.get(key)
        if role == "lengths":
            recording.sized.add(id(x))
        elif is_tensor(x) and role not in ("sequence", "constant"):
            problem = "must be a sequence, static features [B, F], or only an unchanged state"
            ids, count = count + np.arange(x.numel()).reshape(x.shape), count + x.numel()
            message = f"its argument {example.name_of(key)!r} {problem}"
            recording.record(x, State(message, key, ids=ids))
    try:
        with recording.intercepting():
            return example.run(module)
    except Exception as error:
        raise Fails(
            f"it fails on the example, with other values in it ({type(error).__name__}: {error})"
        ) from error


def _record_inputs(example: Example, recording: Recording) -> None:
    network, tracker, (num_steps, num_rows) = Network(), recording.tracker, example.shape
    for key, source in example.sources().items():
        x = example.arguments[key]
        if x.ndim == 3 and not x.is_floating_point():
            raise Unsupported("an input of ids must have a time and a batch axis, and no other")
        width = x.numel() // (num_steps * num_rows) if x.is_floating_point() else None
        value = network.input(source, width)
        ids = tracker.write(Rows(value, tracker.in_order(num_steps), -1 if x.ndim == 3 else None))
        recording.record(x, np.moveaxis(ids, (0, 1), example.axes))
    for key, x in example.having("constant").items():
        name, width = example.name_of(key), x[0].numel() if x.is_floating_point() else None
        value = _network.constant((f"{name}_repeated",), name, tracker.values[0], width)
        recording.record(x, tracker.write(Rows(value, np.arange(num_rows), x.ndim - 1 or None)))


def trace_of(module: Any, example: Example, recording: Recording | None = None) -> Trace:
    """Traces the module. Each of its results is an `Output`, except for recurrent states."""
    recording = recording or Recording(module, example.shape)
    _record_inputs(example, recording)
    returned, tracker = run_recorded(module, example, recording), recording.tracker
    if recording.faults:
        raise Unsupported(recording.faults[0])
    tensors = leaves(returned)
    # A forward pass that is wholly under `no_grad` is for inference, and freezes nothing.
    is_differentiated = any(is_tensor(tensor) and tensor.requires_grad for tensor in tensors)
    provenances = [recording.provenance_of(tensor, is_differentiated) for tensor in tensors]

    tolerance = 1e-3 if min(dtype.itemsize for dtype in recording.floats) > 2 else 0.05

    def is_wanted(provenance: Any) -> bool:
        if not isinstance(provenance, np.ndarray):  # a constant, such as the lengths, is left out
            return isinstance(provenance, Unsupported) and not isinstance(provenance, State)
        sizes = {recording.operations.states.get(i) for i in np.unique(tracker.owners(provenance))}
        return provenance.ndim != 3 or sizes != {provenance.shape[-1]}

    def output(position: int) -> Output:
        if isinstance(provenance := provenances[position], Unsupported):
            raise provenance
        if not is_tensor(tensor := tensors[position]) or not isinstance(provenance, np.ndarray):
            raise Unsupported("its result does not depend on its input")
        rows, array = _as_result(provenance, tracker), widened(tensor, "an output")
        if rows.positions.ndim < array.ndim - 1:
            array = array.reshape(*rows.positions.shape, -1)
        return Output(rows, position, array, tolerance)

    wanted = [i for i, provenance in enumerate(provenances) if is_wanted(provenance)] or [0]
    outputs: PyTree = tuple(map(output, wanted)) if wanted[1:] else output(wanted[0])
    if wanted[1:] and isinstance(returned, dict) and len(returned) == len(tensors):
        outputs = {list(returned)[o.position]: o for o in outputs}
    found, structure = jax.tree.flatten(outputs, lambda x: isinstance(x, Output))
    converted = _network.assemble(jax.tree.unflatten(structure, [o.rows.value for o in found]))
    return Trace(example, recording, converted, found)


def _as_result(provenance: np.ndarray, tracker: ProvenanceTracker) -> Rows:
    try:
        return tracker.read_any(provenance)
    except Unsupported as error:
        cause = error
    if provenance.ndim > 2:  # the features may span two axes, as in a multi-step forecast
        with contextlib.suppress(Unsupported):
            rows = tracker.read(provenance.reshape(*provenance.shape[:-2], -1), -1)
            shaped = _network.add(
                ("reshape",), graph.Reshape(provenance.shape[-2:]), {}, rows.value
            )
            return rows._replace(value=shaped)
    raise Unsupported(f"its output cannot be converted: reading it {cause}")
