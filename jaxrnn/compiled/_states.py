"""How a state is stored: as one record for each row, with a field for each array."""

import math
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrnn._core.arrays import Shape
from jaxrnn._core.checks import describe
from jaxrnn._kernel.weights import ALIGNMENT


class State:
    """What a compiled model remembers of its rows. No call changes it, so it can be used again."""

    __slots__ = "_owner", "_records"

    def __init__(self, owner: int, records: np.ndarray):
        self._owner, self._records = owner, records

    def __repr__(self) -> str:
        return f"<the state of a compiled model, with batch axes {self._records.shape}>"


class States:
    """The layout of one model's states. `initial` holds each array's value for one row."""

    def __init__(self, initial: Sequence[np.ndarray]):
        self.owner, self.offsets, end = uuid.uuid4().int, [], 0
        for array in initial:
            self.offsets.append(end)
            end += array.nbytes + -array.nbytes % ALIGNMENT
        self._names = [f"f{i}" for i in range(len(initial))]
        formats = [(array.dtype, array.shape) for array in initial]
        fields: Any = {"names": self._names, "formats": formats, "offsets": self.offsets}
        self.dtype = np.dtype(fields | {"itemsize": max(end, ALIGNMENT)})
        memory = bytearray(self.dtype.itemsize)
        self._fill(np.ndarray((), self.dtype, memory), initial)
        self.initial = bytes(memory)

    def records(self, state: State | None, batch: Shape) -> np.ndarray:
        """The contiguous records of a caller's state, if it is this model's and has these rows."""
        if state is None:
            return np.ndarray(batch, self.dtype, self.initial * math.prod(batch))
        if type(state) is not State:
            raise ValueError(
                "state must be None or what this compiled model has returned, "
                f"but is {describe(state)}"
            )
        if state._owner != self.owner:
            raise ValueError("state must come from this compiled model, but is that of another")
        if (shape := state._records.shape) != batch:
            raise ValueError(f"state has batch axes {shape}, but the input has {batch}")
        return state._records

    def arrays(self, records: np.ndarray) -> list[np.ndarray]:
        """Views of the fields, with one axis of rows."""
        return list(map(records.reshape(-1).__getitem__, self._names))

    def state(self, batch: Shape, arrays: Sequence[np.ndarray]) -> State:
        self._fill(records := np.zeros(batch, self.dtype), arrays)
        return State(self.owner, records)

    def _fill(self, records: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        for field, array in zip(self.arrays(records), arrays, strict=True):
            field[...] = array
