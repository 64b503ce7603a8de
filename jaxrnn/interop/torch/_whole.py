"""Converts a whole module by running it on an example, and then checks the result against it."""

import contextlib
import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np

from jaxrnn._core.checks import describe
from jaxrnn._model import functions
from jaxrnn.interop._assemble import Converted, batch_first, widened
from jaxrnn.interop._network import MAX_SIZE
from jaxrnn.interop._sources import differs, is_copy
from jaxrnn.interop.torch._example import Example, is_tensor, read_example
from jaxrnn.interop.torch._isolation import evaluating
from jaxrnn.interop.torch._provenance import Unsupported
from jaxrnn.interop.torch._recording import RECURRENT, Recording, leaves
from jaxrnn.interop.torch._sizes import LARGEST
from jaxrnn.interop.torch._trace import Fails, Trace, run_recorded, trace_of
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.pooling import Pool, Pool1D

_LONG_PROBE_ELEMENTS, _LARGEST_PROBE_ELEMENTS = 2**22, 2**25


def read_whole(module: Any, example: Any) -> Converted:
    """Raises `Unsupported` for the reading of the example under which the most was converted."""
    given, uses = read_example(module, example), Recording(module)
    # Find the states with the integer vectors taken for lengths, and then those that are ids.
    vectors = [key for key, x in given.arguments.items() if is_tensor(x) and x.ndim == 1]
    for roles in (dict.fromkeys(vectors, "lengths"), {})[: 1 + bool(vectors)]:
        with evaluating(module):
            run_recorded(module, dataclasses.replace(given, roles=roles), uses)
    # The possible (time, batch) axes: time-major, batch-major, or `Conv1d`'s layout.
    layouts = [(0, 1), (1, 0), (2, 0)]
    if any(key[-1] == "lengths" and key[:-1] in given.arguments for key in given.arguments):
        layouts = [(0, 1)]  # a `PackedSequence`
    elif any(getattr(part, "batch_first", False) for part in module.modules()):
        layouts = [(1, 0), (0, 1), (2, 0)]
    failures = []
    for guess in given.guesses(uses.states, uses.ids, layouts):
        recording = Recording(module, guess.shape)
        try:
            with evaluating(module):
                trace = trace_of(module, guess.resized(guess.shape), recording)
            other = _check_other_sizes(module, trace)
            if not _agrees(other, [output.array for output in other.outputs]):
                raise Unsupported("its results depend on something that tracing cannot see")
        except Unsupported as error:
            # Only the right guess gets through a layer that runs over time.
            over_time = sum(name in (*RECURRENT, "conv1d") for name in recording.converted)
            failures.append(((over_time, guess.axes != (2, 0), len(recording.converted)), error))
            continue
        _note_differences(module, trace, other)
        return batch_first(trace.converted) if guess.axes[0] else trace.converted
    if not failures:
        raise ValueError(
            f"example must hold a tensor [T, B, ...] or [B, T, ...] with at least two steps, but "
            f"is {describe(example)}"
        )
    raise max(failures, key=lambda failure: failure[0])[1]


def _check_other_sizes(module: Any, trace: Trace) -> Trace:
    """Tracing turns sizes into constants, so every other size must give the same model.

    Returns a trace with several rows, if the module takes one.
    """
    num_steps, num_rows = trace.example.shape
    near = itertools.product((num_steps + 1, num_steps), (2 + (num_rows == 2), num_rows))
    other = next(filter(None, (_retraced(module, trace, shape) for shape in near)), trace)

    width = sum(value.width or 1 for value in other.recording.tracker.values)

    def moved(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
        if size > MAX_SIZE:
            raise Unsupported(f"it compares a size with a number above {MAX_SIZE}")
        if size == LARGEST:
            size = min(_LARGEST_PROBE_ELEMENTS // (width * shape[1 - axis]) + 2, MAX_SIZE)
        return (shape[0], size) if axis else (size, shape[1])

    # A stride depends on the length's remainder, and a size's origin may be hidden.
    start = num_steps, other.example.shape[1]
    longest = min(_LONG_PROBE_ELEMENTS // (width * start[1]) + 2, 1031)
    known = trace.recording.boundaries | other.recording.boundaries
    counts = {(0, count) for count in (2, num_steps + 2, num_steps + 3, longest)}
    waiting = [moved(start, *boundary) for boundary in sorted(known | counts)]
    corner = tuple(max([start[i], *(size for axis, size in known if axis == i)]) for i in (0, 1))
    if math.prod(corner) * width <= _LARGEST_PROBE_ELEMENTS:
        waiting.append(corner)
    done = {trace.example.shape, other.example.shape}
    for _ in range(2):  # another path may make comparisons of its own
        shapes, waiting = [shape for shape in dict.fromkeys(waiting) if shape not in done], []
        done.update(shapes)
        for shape in shapes:
            if probe := _retraced(module, trace, shape):
                new = probe.recording.boundaries - known
                waiting += [moved(shape, *boundary) for boundary in sorted(new)]
                known |= new
    return other


def _retraced(module: Any, trace: Trace, shape: tuple[int, ...]) -> Trace | None:
    """The trace at another T and B, or None if the module does not take that shape."""
    example, recording = trace.example.resized(shape), Recording(module, shape)
    problem = "it differs from the converted model, so it depends on the length or the batch size"
    try:
        with evaluating(module):
            found = trace_of(module, example, recording)
        if _is_same(found, trace):
            return found
    except Fails:
        return None
    except Unsupported as error:
        problem = str(error)
    # In a short input the last step may also be the first, or a window the whole sequence.
    if shape[0] < trace.example.shape[0] and recording.called == trace.recording.called:
        ours = _ours(trace._replace(example=example))
        pairs = zip(ours, _results(module, example, trace), trace.outputs, strict=True)
        if all(_is_close(np.sort(a, None), np.sort(b, None), o.tolerance) for a, b, o in pairs):
            return None
    raise Unsupported(f"with T, B = {shape}, {problem}")


def _is_same(one: Trace, other: Trace) -> bool:
    kinds = [[output.rows.value.is_vector for output in trace.outputs] for trace in (one, other)]
    return kinds[0] == kinds[1] and is_copy(one.converted, other.converted)


def _note_differences(module: Any, trace: Trace, other: Trace) -> None:
    example, name = other.example, type(module).__name__
    for cause in sorted(trace.recording.operations.weights.other_gradients):
        differs("gradients", f"training gives other gradients than in {name}, since {cause}")
    if _keeps_state(module, trace):
        advice = "pass the state that apply returns to the next call"
        differs("stateful", f"{name} keeps a state from one call to the next: {advice}")
    if example.having("lengths") and _reads_padding(module, other):
        ours = "in jaxrnn, a padded sequence gives the same result as it would without padding"
        cause = f"padding, or the order of the lengths, affects the results of {name}"
        differs("padding", f"{cause}, but {ours}, and rows keep their order")
    if len(used := _lengths_in_use(module, other)) > 1:
        differs("padding", f"{name} takes the lengths {used}, but apply takes one for all inputs")
    if any(x.ndim == 2 and x.is_floating_point() for x in example.having("sequence").values()):
        differs("layout", f"{name} takes floats with no feature axis: add one of length 1")
    if other.recording.has_other_state_layout:
        ours = "give state_from the pair (h, c), each [layers, B, H], with the first layer first"
        differs("layout", f"{name} takes its initial state in another order: {ours}")
    if example.axes == (2, 0):
        differs("layout", f"{name} takes [B, features, T]: pass [B, T, features]")
    for rows, _, array, _ in other.outputs:  # merging axes is harmless, as it keeps the order
        order = np.arange(rows.positions.size).reshape(-1, example.shape[1])
        is_in_order = np.array_equal(
            rows.positions.ravel(), order.ravel("F" if example.axes[0] else "C")
        )
        if not is_in_order or (
            rows.axis is not None and math.prod(array.shape[rows.axis + 1 :]) > 1
        ):
            ours = "jaxrnn keeps the input's order, with the features last"
            differs("layout", f"{name} orders a result's axes or steps unlike its input's: {ours}")


def _keeps_state(module: Any, trace: Trace) -> bool:
    with evaluating(module):
        trace.example.run(module)
        try:
            return not _is_same(trace_of(module, trace.example), trace)
        except Unsupported:
            return True


def _reads_padding(module: Any, trace: Trace) -> bool:
    """Whether rows of any length, with noise after their ends, give other results than ours.

    It uses random weights, since the module's own could hide padding: behind a large bias, a unit
    that is shut, or a head that is still zero.
    """
    example, rng = trace.example, np.random.default_rng(0)
    # The padding must be long enough for every window to read some.
    layers = [value.layer for value in trace.recording.tracker.values]
    windows = [layer for layer in layers if isinstance(layer, Conv1D | Pool1D)]
    reach = sum(w.kernel_size * w.dilation for w in windows if isinstance(w, Conv1D))
    longer = example.shape[0] + reach * math.prod(w.stride or w.size for w in windows)
    shapes = itertools.product((longer, example.shape[0]), (8, example.shape[1]))
    for shape in dict.fromkeys(shapes):
        with contextlib.suppress(Unsupported), evaluating(module):
            for weight in module.parameters():
                values = rng.uniform(-1, 1, weight.shape) / math.sqrt(math.prod(weight.shape[1:]))
                weight.data = weight.new_tensor(values)
            with evaluating(module):
                random = trace_of(module, example.resized(shape))
            return _differs_when_padded(module, random)
    return _differs_when_padded(module, trace)  # as for a learned initial state, which must be zero


def _lengths_in_use(module: Any, trace: Trace) -> list[str]:
    """Labels look like lengths too, but change no result."""
    example, (num_steps, num_rows), used = trace.example, trace.example.shape, []
    keys, short = example.having("lengths"), [num_steps] * (num_rows - 1) + [(num_steps + 1) // 2]
    for key in keys if len(keys) > 1 else ():
        with contextlib.suppress(Fails):
            results = _results(module, example.with_lengths(short, key), trace)
            if all(map(np.array_equal, results, _results(module, example, trace))):
                continue
        used.append(example.name_of(key))
    return used


def _differs_when_padded(module: Any, trace: Trace) -> bool:
    num_steps, num_rows = trace.example.shape
    # Whether padding wins a maximum depends on the values, unless it is filled with a large number.
    layers = [value.layer for value in trace.recording.tracker.values]
    if Pool("max") in layers and not trace.recording.has_large_number:
        return True
    # The module may not take unsorted rows, or short ones.
    for shift, shortest in itertools.product((3, 0), (1, num_steps // 2, num_steps - 1)):
        lengths = np.roll(np.linspace(num_steps, shortest, num_rows).astype(int), shift)
        with contextlib.suppress(Fails):
            theirs = _results(module, trace.example.with_lengths(lengths.tolist()), trace)
            return not _agrees(trace, theirs, lengths)
    return False


def _results(module: Any, example: Example, trace: Trace) -> list[np.ndarray]:
    try:
        with evaluating(module):
            tensors = leaves(example.run(module))
    except Exception as error:
        raise Fails(str(error)) from error
    return [widened(tensors[output.position], "an output") for output in trace.outputs]


def _ours(trace: Trace, lengths: Any = None) -> list[np.ndarray]:
    xs, constants = trace.example.for_apply()
    options: dict[str, Any] = {"lengths": lengths, "constants": constants, "batch_rank": 1}
    kinds = [output.rows.value.is_vector for output in trace.outputs]
    with jax.default_matmul_precision("highest"):
        ours = {
            is_vector: jax.tree.leaves(
                functions.last_output(*trace.converted, xs, **options)
                if is_vector
                else functions.apply(*trace.converted, xs, **options)[1]
            )
            for is_vector in set(kinds)
        }
    return [np.asarray(ours[is_vector][i]) for i, is_vector in enumerate(kinds)]


def _agrees(trace: Trace, results: list[np.ndarray], lengths: Any = None) -> bool:
    for found, theirs, output in zip(_ours(trace, lengths), results, trace.outputs, strict=True):
        if not found.size == theirs.size == output.array.size:
            return False
        rows, theirs = output.rows, theirs.reshape(output.array.shape)
        theirs = theirs[..., None] if rows.axis is None else np.moveaxis(theirs, rows.axis, -1)
        found = found.reshape(-1, theirs.shape[-1])[rows.positions]
        is_real = found.any(axis=-1) | (lengths is None)
        if not _is_close(found[is_real], theirs[is_real], output.tolerance):
            return False
    return True


def _is_close(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    """Each feature has its own scale, so that a large one cannot hide an error in another."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (np.where(np.isfinite(theirs), x, 0) for x in (ours, theirs))  # as from 0 / 0
    scale = abs(theirs).max(axis=0, initial=min(abs(theirs).max(initial=0), 1))
    return np.allclose(ours, theirs, tolerance, tolerance * scale)
