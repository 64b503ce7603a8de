"""Converts a whole module by running it on an example, and then checks the result against it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._core.extras import require
from jaxrnn.interop import _network
from jaxrnn.interop._assemble import Converted, widened
from jaxrnn.interop._sources import remind
from jaxrnn.interop.torch._operations import State
from jaxrnn.interop.torch._recording import Recording, leaves
from jaxrnn.interop.torch._shadows import Rows, Unsupported
from jaxrnn.layers import verbs

# Where time and the batch may be in an input: first, second, or as `Conv1d` has them.
_AXES = (0, 1), (1, 0), (2, 0)


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        with require("torch").no_grad():
            module.eval()
            yield
    finally:
        for part, is_training in modes.items():
            part.training = is_training


@dataclasses.dataclass(frozen=True)
class Example:
    """The arguments of `forward`, by position or keyword, with a guess at their axes."""

    arguments: dict[Any, Any]
    axes: tuple[int, int]
    packed: frozenset[Any]  # those that the module takes as a `PackedSequence`

    @property
    def shape(self) -> tuple[int, ...]:
        """T and B, by the first tensor with two axes or more."""
        first = next(x for x in self.arguments.values() if getattr(x, "ndim", 0) > 1)
        return tuple(first.shape[axis] for axis in self.axes)

    @property
    def sequences(self) -> dict[Any, Any]:
        def is_sequence(x: Any) -> bool:
            rank = getattr(x, "ndim", 0)
            return max(self.axes) < rank <= 3 and tuple(x.shape[a] for a in self.axes) == self.shape

        return {key: x for key, x in self.arguments.items() if is_sequence(x)}

    @property
    def lengths(self) -> dict[Any, np.ndarray]:
        torch, found = require("torch"), {}
        for key, x in self.arguments.items():
            numbers = x.tolist() if isinstance(x, torch.Tensor) and x.ndim == 1 else x
            is_list = isinstance(numbers, list) and len(numbers) == self.shape[1]
            if is_list and all(type(n) is int and 0 < n <= self.shape[0] for n in numbers):
                found[key] = np.array(numbers)
        return found

    def unpadded(self, more: int = 0) -> "Example":
        """With every step real, and a blank state. With `more` steps, it has other values too."""
        torch, changed = require("torch"), {}
        rng, num_steps = np.random.default_rng(0), self.shape[0] + more
        for key, x in self.arguments.items():
            if key in self.lengths:
                x = [num_steps] * len(x) if isinstance(x, list) else torch.full_like(x, num_steps)
            elif key not in self.sequences:
                x = jax.tree.map(lambda t: 0 * t if _is_state(t) else t, x)
            elif more:
                x = x.index_select(
                    self.axes[0], torch.arange(num_steps, device=x.device) % self.shape[0]
                )
                if x.is_floating_point():
                    x = x + x.new_tensor(rng.normal(0, 0.5, x.shape))
                else:
                    x = x.new_tensor(rng.integers(0, int(x.max()) + 1, x.shape))
            changed[key] = x
        return dataclasses.replace(self, arguments=changed)

    def source_of(self, key: Any) -> str:
        keys = list(self.sequences)
        return (
            "input"
            if len(keys) == 1
            else key
            if isinstance(key, str)
            else f"input[{keys.index(key)}]"
        )

    def for_apply(self) -> PyTree:
        arrays = {
            key: np.moveaxis(
                widened(x, "example") if x.is_floating_point() else x.cpu().numpy(),
                self.axes,
                (0, 1),
            )
            for key, x in self.sequences.items()
        }
        if len(arrays) == 1:
            return next(iter(arrays.values()))
        return arrays if isinstance(next(iter(arrays)), str) else tuple(arrays.values())

    def run(self, module: Any) -> PyTree:
        packing, arguments = require("torch").nn.utils.rnn, dict(self.arguments)
        for key in self.packed:
            arguments[key] = packing.pack_padded_sequence(
                arguments[key], arguments.pop((key, "lengths")), enforce_sorted=False
            )
        is_named = any(isinstance(key, str) for key in arguments)
        outputs = module(**arguments) if is_named else module(*arguments.values())
        return _unpacked(outputs, self.axes)


class Output(NamedTuple):
    rows: Rows
    position: int  # among the leaves of what the module returns
    array: np.ndarray
    tolerance: float


def read_whole(module: Any, example: Any) -> Converted:
    failures = []
    with evaluating(module):
        for axes in _AXES:
            if (given := _guess(example, axes)) is None:
                continue
            recording = Recording(module, given.shape[1])
            try:
                outputs = _follow(module, given.unpadded(), recording)
                converted = _network.assemble(
                    jax.tree.map(lambda o: o.rows.value, outputs, is_leaf=_is_output)
                )
            except Unsupported as error:
                # A wrong guess soon meets an operation along the wrong axis.
                failures.append((("axis" not in str(error), len(recording.shadows.values)), error))
                continue
            _check(converted, module, given, outputs)
            return converted
    if not failures:
        raise ValueError(
            f"example must hold a tensor [T, B, ...] or [B, T, ...] with at least two steps, but "
            f"is {describe(example)}"
        )
    cause = max(failures, key=lambda failure: failure[0])[1]
    raise ValueError(f"cannot convert the forward pass of {type(module).__name__}: {cause}")


def _guess(example: Any, axes: tuple[int, int]) -> Example | None:
    torch = require("torch")
    is_one = not isinstance(example, tuple | Mapping) or _is_packed(example)
    given = (
        {0: example}
        if is_one
        else dict(example if isinstance(example, Mapping) else enumerate(example))
    )
    arguments, packed = {}, frozenset(key for key, x in given.items() if _is_packed(x))
    for key, x in given.items():
        arguments[key] = torch.tensor(np.asarray(x)) if isinstance(x, np.ndarray | jax.Array) else x
        if key in packed:
            arguments[key], arguments[key, "lengths"] = torch.nn.utils.rnn.pad_packed_sequence(x)
    ranks = [x.ndim for x in arguments.values() if getattr(x, "ndim", 0) > 1]
    if not ranks or not max(axes) < ranks[0] <= 3 or (packed and axes != (0, 1)):
        return None
    guess = Example(arguments, axes, packed)
    return guess if guess.shape[0] > 1 else None


def _follow(module: Any, example: Example, recording: Recording) -> PyTree:
    """What the module returns, with an `Output` for each tensor but its recurrent states."""
    shadows, sequences = recording.shadows, example.sequences
    for key, x in example.arguments.items():
        if key in sequences:
            if x.is_floating_point() != (x.ndim == 3):
                raise Unsupported("an input must be floats with a batch and a feature axis, or ids")
            width = x.numel() // int(np.prod(example.shape)) if x.ndim == 3 else None
            value = _network.given(example.source_of(key), width)
            shadow = shadows.write(Rows(value, shadows.in_order(example.shape[0]), width and -1))
            recording.note(x, np.moveaxis(shadow, (0, 1), example.axes))
        elif key not in example.lengths:
            for tensor in filter(lambda t: hasattr(t, "is_cuda"), leaves(x)):
                recording.note(
                    tensor, State(f"its argument {key!r} is no sequence, lengths or state")
                )
    with recording.watching():
        returned = example.run(module)

    def is_wanted(tensor: Any) -> bool:
        if not isinstance(shadow := recording.shadow_of(tensor), np.ndarray | Unsupported):
            return False  # such as the lengths
        if isinstance(shadow, Unsupported):
            return not isinstance(shadow, State)
        return (
            shadow.ndim != 3
            or not set(np.unique(shadows.owners(shadow))) <= recording.operations.states
        )

    def output(position: int, tensor: Any) -> Output:
        if isinstance(shadow := recording.shadow_of(tensor), Unsupported):
            raise shadow
        if not isinstance(shadow, np.ndarray):
            raise Unsupported("its result does not depend on its input")
        try:
            return Output(
                shadows.read_any(shadow),
                position,
                widened(tensor, "an output"),
                1e-3 if tensor.element_size() > 2 else 0.05,
            )
        except Unsupported as error:
            raise Unsupported(f"its caller {error}") from None

    tensors = leaves(returned)
    wanted = [i for i, tensor in enumerate(tensors) if is_wanted(tensor)] or [0]
    if len(wanted) == 1:
        return output(wanted[0], tensors[wanted[0]])
    if isinstance(returned, dict) and len(returned) == len(tensors):
        return {list(returned)[i]: output(i, tensors[i]) for i in wanted}
    return tuple(output(i, tensors[i]) for i in wanted)


def _check(converted: Converted, module: Any, example: Example, outputs: PyTree) -> None:
    """A size that the module reads off its input is a constant here, so try another length."""
    name, found = type(module).__name__, jax.tree.leaves(outputs, _is_output)
    try:
        (other := example.unpadded(more=1)).run(module)
    except Exception:  # it takes one length only
        other = example.unpadded()
    try:
        expected = jax.tree.leaves(
            _follow(module, other, Recording(module, other.shape[1])), _is_output
        )
    except Unsupported as error:
        raise ValueError(
            f"cannot convert the forward pass of {name}: with one more step, {error}"
        ) from None
    if not _agrees(converted, other, expected, None):
        raise ValueError(
            f"cannot convert the forward pass of {name}: on an input of {other.shape[0]} steps it "
            "differs from what was read, so it depends on the length or on something unseen"
        )

    for lengths in example.lengths.values():
        theirs = [widened(leaves(example.run(module))[o.position], "an output") for o in found]
        padded = [
            o._replace(array=a)
            for o, a in zip(found, theirs, strict=True)
            if a.shape == o.array.shape
        ]
        if (
            (lengths < example.shape[0]).any()
            and len(padded) == len(found)
            and not _agrees(converted, example, padded, lengths)
        ):
            remind(
                f"{name} lets padding reach its results. Here each row gives what it gives alone"
            )
    if example.axes == (2, 0):
        remind(f"{name} takes [B, features, T]: give [B, T, features], with time_major=False")
    for rows, _, array, _ in found:
        order: Any = np.arange(rows.places.size)
        if not rows.value.is_vector:
            order = order.reshape(-1, example.shape[1])
            order = order if example.axes[0] == 0 else order.T
        if rows.axis not in (None, array.ndim - 1) or not np.array_equal(
            rows.places.squeeze(), order.squeeze()
        ):
            remind(f"{name} lays out a result as {array.shape}. Here it is laid out like the input")


def _agrees(converted: Converted, example: Example, outputs: list[Output], lengths: Any) -> bool:
    arguments = *converted, example.for_apply()
    options: dict[str, Any] = {"lengths": lengths, "batch_rank": 1}
    kinds = {output.rows.value.is_vector for output in outputs}
    with jax.default_matmul_precision("highest"):
        ours = {
            is_vector: jax.tree.leaves(
                verbs.last_output(*arguments, **options)
                if is_vector
                else verbs.apply(*arguments, **options)[1]
            )
            for is_vector in kinds
        }
    for i, (rows, _, array, tolerance) in enumerate(outputs):
        theirs = array[..., None] if rows.axis is None else np.moveaxis(array, rows.axis, -1)
        found = np.asarray(ours[rows.value.is_vector][i])
        if found.size != theirs.size:
            return False
        found = found.reshape(-1, theirs.shape[-1])[rows.places]
        is_real = found.any(axis=-1) | (lengths is None)
        if not np.allclose(
            found[is_real], theirs[is_real], tolerance, tolerance * abs(theirs).max()
        ):
            return False
    return True


def _unpacked(tree: Any, axes: tuple[int, int]) -> Any:
    if _is_packed(tree):
        return require("torch").nn.utils.rnn.pad_packed_sequence(tree, batch_first=axes[0] != 0)[0]
    if isinstance(tree, Mapping):
        return {key: _unpacked(value, axes) for key, value in tree.items()}
    return [_unpacked(part, axes) for part in tree] if isinstance(tree, list | tuple) else tree


def _is_packed(value: Any) -> bool:
    return isinstance(value, require("torch").nn.utils.rnn.PackedSequence)


def _is_state(value: Any) -> bool:
    return hasattr(value, "is_cuda") and value.is_floating_point()


def _is_output(value: Any) -> bool:
    return isinstance(value, Output)
