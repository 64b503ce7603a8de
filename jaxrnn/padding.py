"""From sequences of different lengths to one batch, and from lengths to a mask."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from jaxrnn import _layout
from jaxrnn._checks import as_array, check_count, check_flag, describe, is_traced
from jaxrnn._types import Array, ArrayLike


def pad_sequences(
    sequences: Iterable[ArrayLike], num_steps: int | None = None, *, time_major: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Makes one batch of sequences: `xs[t, b] = sequences[b][t]`, and zero past each one's end.

    It runs on the host, so call it outside `jit`.

    Args:
        sequences: B arrays or lists, each `[length, ...]` with the same other axes.
        num_steps: T, by default the longest length. Fix it, so that every batch shares one
            compilation. A longer sequence raises: nothing is cut off.
        time_major: whether `xs` is `[T, B, ...]` or `[B, T, ...]`.

    Returns:
        The NumPy arrays `xs` and `lengths`, of shape `[B]`.

    Examples:
        >>> xs, lengths = rnn.pad_sequences([[5, 8, 2], [7]], time_major=False)
        >>> xs.tolist(), lengths.tolist()
        ([[5, 8, 2], [7, 0, 0]], [3, 1])
    """
    check_flag(time_major, "time_major")
    check_count(num_steps, "num_steps", minimum=0, optional=True)
    rows = _checked_rows(sequences)
    lengths = np.array([len(row) for row in rows], np.int32)
    num_steps = int(lengths.max()) if num_steps is None else num_steps
    # An empty list has neither a dtype nor feature axes of its own.
    filled = {b: row for b, row in enumerate(rows) if len(row)} or {0: rows[0]}
    first = next(iter(filled))
    features = rows[first].shape[1:]
    dtype = np.result_type(*{row.dtype for row in filled.values()})
    xs = np.zeros((num_steps, len(rows), *features), dtype)
    for b, row in filled.items():
        if row.shape[1:] != features:
            raise ValueError(
                f"sequences[{b}] must have steps of shape {features}, like sequences[{first}], "
                f"but has shape {row.shape}"
            )
        if len(row) > num_steps:
            raise ValueError(f"num_steps is {num_steps}, but sequences[{b}] has {len(row)} steps")
        xs[: len(row), b] = row
    return xs if time_major else xs.swapaxes(0, 1), lengths


def _checked_rows(sequences: Iterable[ArrayLike]) -> list[np.ndarray]:
    given = list(sequences) if np.iterable(sequences) else []
    if not given:
        raise ValueError(f"sequences must hold at least one sequence, but is {describe(sequences)}")
    rows = [as_array(sequence, f"sequences[{b}]") for b, sequence in enumerate(given)]
    for b, row in enumerate(rows):
        if is_traced(row):
            raise ValueError(f"sequences[{b}] is traced: call pad_sequences outside jit and grad")
        if row.ndim == 0:
            raise ValueError(f"sequences[{b}] must have a time axis, but is a scalar")
    return list(map(np.asarray, rows))


def sequence_mask(lengths: ArrayLike, num_steps: int, *, time_major: bool = True) -> Array:
    """Marks the real steps of padded sequences: `mask[t, b] = t < lengths[b]`.

    Args:
        lengths: integers `[*batch]`. Concrete ones outside `[0, num_steps]` raise; traced ones are
            clamped.
        num_steps: T.
        time_major: whether the result is `[T, *batch]` or `[*batch, T]`.

    Examples:
        >>> rnn.sequence_mask([3, 1], 3, time_major=False).tolist()
        [[True, True, True], [True, False, False]]
    """
    check_flag(time_major, "time_major")
    check_count(num_steps, "num_steps", minimum=0)
    lengths = _layout.as_lengths(lengths)
    _layout.check_length_range(lengths, num_steps)
    mask = _layout.lengths_to_mask(lengths, num_steps)
    return mask if time_major else jnp.moveaxis(mask, 0, -1)
