"""Tracks where each element of a tensor came from, however the forward pass rearranges it.

Every element of every value gets a unique id. A tensor's *provenance* is an array of those ids, and
an operation that only moves elements is run on the provenance too. So reshapes, transposes, slices
and packing need no rules: the provenance shows which features of which steps a layer receives.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxrnn.interop import _network
from jaxrnn.interop._network import SIZES, Value
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.recurrent import GRU, LSTM, Elman

_MAX_SEGMENTS = 64


class Unsupported(Exception):
    """Stands for a tensor that cannot be converted. It is fatal only if an output depends on it."""


class Rows(NamedTuple):
    """A tensor, viewed as one feature vector at each position."""

    value: Value
    positions: np.ndarray  # `t * B + b` at each index of the other axes; t is 0 for a vector
    axis: int | None  # the feature axis, or None if there is one feature and no axis for it


class ProvenanceTracker:
    def __init__(self, num_steps: int, num_rows: int):
        self.num_steps, self.num_rows = num_steps, num_rows
        self.values: list[Value] = []
        self._steps: list[int] = []
        self._first_ids = [1]  # each value's first id; id 0 stands for a constant zero
        self._segments: dict[tuple[int, str, int, int], Value] = {}

    def write(self, rows: Rows) -> np.ndarray:
        """Assigns ids to a new value, and returns the provenance of a tensor with that layout."""
        value, positions, axis = rows
        width, num_steps = value.width or 1, int(positions.max()) // self.num_rows + 1
        provenance = self._first_ids[-1] + positions[..., None] * width + np.arange(width)
        self.values.append(value)
        self._steps.append(num_steps)
        self._first_ids.append(self._first_ids[-1] + num_steps * self.num_rows * width)
        return provenance[..., 0] if axis is None else np.moveaxis(provenance, -1, axis)

    def in_order(self, num_steps: int) -> np.ndarray:
        return np.arange(num_steps * self.num_rows).reshape(num_steps, self.num_rows)

    def owners(self, provenance: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_ids, provenance, "right") - 1

    def replaced(self, provenance: np.ndarray, owner: int, value: Value) -> np.ndarray:
        """The provenance with the elements of one value taken from another of the same shape."""
        first = self.write(Rows(value, self.in_order(self._steps[owner]), -1)).flat[0]
        return provenance + (self.owners(provenance) == owner) * (first - self._first_ids[owner])

    def sizes(self, provenance: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        """The length of each axis, and its `values` as a `Size` if it spans steps or rows."""
        corner: Any = np.unravel_index(provenance.argmax(), provenance.shape)
        owner = int(self.owners(provenance[corner]))
        for axis, count in enumerate(provenance.shape):
            ids = provenance[*corner[:axis], :, *corner[axis + 1 :]]
            if owner < 0:  # it holds only zeros
                yield count, None
                continue
            value, ids = self.values[owner], ids[self.owners(ids) == owner]
            positions = (ids - self._first_ids[owner]) // (value.width or 1)
            has_steps, has_rows = (np.ptp(x) > 0 for x in np.divmod(positions, self.num_rows))
            values, now = np.full((2, len(SIZES)), count), self._steps[owner]
            if has_steps:
                values[0] += (value.lengths - now) * max(count // now, 1)
            if has_rows:
                values[1] = count * SIZES // self.num_rows
            yield count, values if has_steps or has_rows else None

    def aligned(self, parts: Sequence[tuple[Value, np.ndarray]]) -> tuple[list[Value], np.ndarray]:
        """Values at the same positions, to which static features are repeated over time."""
        lead, positions = next((part for part in parts if not part[0].is_static), parts[0])
        values = []
        for value, own in parts:
            is_repeated = value.is_static and not lead.is_vector
            if not np.array_equal(own, positions % self.num_rows if is_repeated else positions):
                raise Unsupported("combines different rows or steps")
            values.append(_network.alongside(value, lead) if value.is_static else value)
        return values, positions

    def read_any(self, provenance: np.ndarray) -> Rows:
        """Like `read`, for an operation that does not say which axis holds the features."""
        axes = [axis for axis in reversed(range(provenance.ndim)) if provenance.shape[axis] > 1]
        errors = []
        for axis in *axes, None:
            try:
                return self.read(provenance, axis)
            except Unsupported as error:
                errors.append(error)
        raise errors[0]

    def read(self, provenance: np.ndarray, axis: int | None) -> Rows:
        moved = provenance[..., None] if axis is None else np.moveaxis(provenance, axis, -1)
        ids = moved.reshape(-1, moved.shape[-1])
        if not (ids.size and ids.all()):
            raise Unsupported("gets a tensor that is empty, or has constant zeros inserted into it")
        owners = self.owners(ids)
        widths = np.array([value.width or 1 for value in self.values])[owners]
        positions, features = np.divmod(ids - np.array(self._first_ids)[owners], widths)
        steps, rows = np.divmod(positions, self.num_rows)
        if (
            (owners != owners[:1]).any()
            or (features != features[:1]).any()
            or (rows != rows[:, :1]).any()
            or (len(set(steps[0])) > 2 and np.ptp(owners[0]) == np.ptp(features[0]) == 0)
        ):
            raise Unsupported("works along an axis other than the feature axis, or mixes rows")

        is_new = (
            (np.diff(owners[0]) != 0) | (np.diff(features[0]) != 1) | np.diff(steps).any(axis=0)
        )
        edges = [0, *(1 + np.flatnonzero(is_new)).tolist(), ids.shape[1]]
        if len(edges) > _MAX_SEGMENTS:
            raise Unsupported("gets features that are shuffled, or that come from many steps")
        segments = [
            self._segment(int(owners[0, a]), positions[:, a], int(features[0, a]), b - a)
            for a, b in itertools.pairwise(edges)
        ]
        values, positions = self.aligned(segments)
        value = (
            _network.merge(("concatenate",), "concatenate", *values) if values[1:] else values[0]
        )
        return Rows(
            value,
            positions.reshape(moved.shape[:-1]),
            axis if axis is None else axis % provenance.ndim,
        )

    def _segment(
        self, owner: int, positions: np.ndarray, start: int, width: int
    ) -> tuple[Value, np.ndarray]:
        """A contiguous range of one value's features, at all of its steps or at one end."""
        value, num_steps = self.values[owner], self._steps[owner]
        first, last = int(positions.min()) // self.num_rows, int(positions.max()) // self.num_rows
        positions = positions - first * self.num_rows
        present = np.unique(positions) if value.is_static else np.sort(positions)
        if not np.array_equal(present, np.arange((last + 1 - first) * self.num_rows)):
            raise Unsupported("gets only some of the rows or steps, or gets some twice")
        if value.is_vector or (first == 0 and 0 < last == num_steps - 1):
            kind = "all"
        elif first == last and first in (0, num_steps - 1):
            kind = "last" if last == num_steps - 1 else "first"
        else:
            kind, value = f"{first}:{last}", _trimmed(value, first, num_steps - 1 - last)
        if (key := (owner, kind, start, width)) not in self._segments:
            if kind == "last" and _ends_at_the_last_step(value):
                value, kind = _network.last_of(value), "all"
            value = _network.slice_features(value, start, start + width)
            self._segments[key] = (
                _network.pool((kind,), kind, value) if kind in ("first", "last") else value
            )
        return self._segments[key], positions


def _ends_at_the_last_step(value: Value) -> bool:
    """Whether `last_output` reads its last step: true of a forward cell, and plain layers after."""
    network, label, part = value.network, value.label, value.part
    while (node := network.nodes.get(label)) and not isinstance(node.layer, LSTM | GRU | Elman):
        if len(inputs := network.inputs_of(label)) > 1 or node.layer.children() or part:
            return False
        label, part = inputs[0]
    return node is not None


def _trimmed(value: Value, before: int, after: int) -> Value:
    """Turns trimming the ends of a convolution's output into a convolution with less padding."""
    layer = value.layer
    if isinstance(layer, Conv1D) and layer.stride == 1 and isinstance(layer.padding, tuple):
        padding = layer.padding[0] - before, layer.padding[1] - after
        if min(padding) >= 0:
            label = value.network.copy(value.label, layer=replace(layer, padding=padding))
            return replace(value, label=label, lengths=(value.lengths - before - after).clip(0))
    raise Unsupported("gets a range of steps; only all steps, the first or the last are supported")
