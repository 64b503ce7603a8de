"""Recurrent states in other libraries' layouts, so that a stream can change library midway."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._core.extras import require
from jaxrnn._model import Layer
from jaxrnn.interop._assemble import widened
from jaxrnn.interop._places import (
    Place,
    by_layer,
    is_uniform,
    other_states,
    recurrent_cells,
    state_at,
    state_sizes,
)
from jaxrnn.layers.recurrent import LSTM, LSTMState

# How each library groups the cells: all in one array, one array for each layer, or each alone.
_STACKED, _BY_LAYER = ("mlcompute", "torch"), ("onnx", "onnx_layout_1")
_ALONE = "torch_cell", "keras", "flax", "haiku", "equinox", "tfjs", "libnd4j"
_C_FIRST = "flax", "tfjs"


def state_from(framework: str, model: Layer, state: Any) -> PyTree:
    """Converts another library's recurrent state to the `state` that `apply` and `step` take.

    With L layers, D directions and B rows, the layouts are these. A GRU or a plain RNN has no `c`.

    | `framework` | State |
    |---|---|
    | `"torch"` | `(h, c)`, each `[L * D, B, H]`; or as for ONNX, if the layers differ |
    | `"onnx"` | `[h, c, h, c, ...]`, layer by layer, each `[D, B, H]` |
    | `"onnx_layout_1"` | the same, each `[B, D, H]` |
    | `"keras"` | `[h, c, h, c, ...]`, cell by cell, each `[B, H]` |
    | `"torch_cell"`, `"equinox"`, `"haiku"` | `(h, c)`, each `[B, H]` |
    | `"flax"` | `(c, h)`, each `[B, H]`; or a pair of those for two directions |
    | `"tfjs"` | `(c, h)`, each `[B, H]`, or each a list for several cells |
    | `"libnd4j"` | `h [B, H]` |
    | `"mlcompute"` | `(h, c)`, each `[L, D, B, H]` |

    Args:
        framework: a name from the table.
        model: the model that will take the state. Only its `LSTM`, `GRU` and `Elman` cells may
            have state.
        state: the other library's arrays or tensors. They pass through NumPy, so they cannot be
            traced by `jit` or `grad`.

    Returns:
        The state of `model`, with arrays `[B, H]` in float32 or wider.

    Raises:
        ValueError: if the number of arrays or a shape does not fit `model`.

    Examples:
        >>> model = rnn.Stack([rnn.GRU(4), rnn.GRU(4)])
        >>> jax.tree.map(jnp.shape, rnn.interop.state_from("torch", model, jnp.zeros((2, 8, 4))))
        {'0': (8, 4), '1': (8, 4)}
    """
    places = _places(framework, model)
    rank = 2 if framework in _ALONE else 4 if framework == "mlcompute" else 3
    arrays = [widened(leaf, "state") for leaf in _leaves(state, rank)]
    groups = _groups(framework, places)
    if len(arrays) != (count := sum(len(state_sizes(group[0].cell)) for group in groups)):
        raise ValueError(
            f"the {framework} state of this model has {count} arrays, but state has {len(arrays)}"
        )
    if framework == "tfjs":
        arrays = [
            a for pair in zip(arrays[: count // 2], arrays[count // 2 :], strict=True) for a in pair
        ]

    found, remaining = {}, iter(arrays)
    for group in groups:
        sizes = state_sizes(group[0].cell)
        parts = list(itertools.islice(remaining, len(sizes)))[:: -1 if framework in _C_FIRST else 1]
        parts = [_by_cell(framework, a, group, size) for a, size in zip(parts, sizes, strict=True)]
        for place, *own in zip(group, *parts, strict=True):
            own = [jnp.array(part) for part in own]
            found[place.path] = LSTMState(*own) if len(own) == 2 else own[0]
    return _nested(model, found, ())


def state_to(framework: str, model: Layer, state: PyTree) -> Any:
    """Converts the state that `apply` or `step` returned to another library's layout.

    Args:
        framework: a name from the table of `state_from`, which also gives the shapes.
        model: the model that the state belongs to.
        state: its state, with arrays `[B, H]`. They pass through NumPy, so they cannot be traced
            by `jit` or `grad`.

    Returns:
        Tensors on the CPU for PyTorch, and NumPy arrays otherwise, in float32 or wider. For "onnx",
            those of layers that are no `LSTM`, `GRU` or `Elman` follow, as `to_onnx` takes them.

    Raises:
        ValueError: if `state` does not fit `model`, or the library has no layout for it.

    Examples:
        >>> state = rnn.LSTMState(h=jnp.ones((8, 4)), c=jnp.zeros((8, 4)))
        >>> [array.shape for array in rnn.interop.state_to("mlcompute", rnn.LSTM(4), state)]
        [(1, 1, 8, 4), (1, 1, 8, 4)]
    """
    entries, others = [], _other_states(model, state) if framework == "onnx" else []
    places = list(recurrent_cells(model, True)) if others else _places(framework, model)
    for group in _groups(framework, places):
        parts = zip(*(_own_state(place, state) for place in group), strict=True)
        arrays = [_together(framework, np.stack(part), group) for part in parts]
        entries.append(arrays[:: -1 if framework in _C_FIRST else 1])

    if framework.startswith("torch"):
        entries = jax.tree.map(require("torch").tensor, entries)
    if framework in ("keras", *_BY_LAYER) or (framework == "torch" and len(entries) > 1):
        return [array for entry in entries for array in entry] + others
    if framework == "tfjs" and len(entries) > 1:
        return tuple(map(list, zip(*entries, strict=True)))
    pair = require("haiku").LSTMState if framework == "haiku" else lambda *both: both
    states = tuple(pair(*entry) if len(entry) == 2 else entry[0] for entry in entries)
    return states[0] if len(states) == 1 else states


def _places(framework: str, model: Layer) -> list[Place]:
    if framework not in (names := (*_STACKED, *_BY_LAYER, *_ALONE)):
        raise ValueError(f"framework must be one of {names}, but is {framework!r}")
    places = list(recurrent_cells(model))
    if not places:
        raise ValueError(f"{type(model).__name__} has no LSTM, GRU or Elman, and so no state")
    if framework == "tfjs" and (others := [p.name for p in places if not isinstance(p.cell, LSTM)]):
        raise ValueError(f"the tfjs state is an LSTM's, but the model has {others[0]}")
    return places


def _groups(framework: str, places: list[Place]) -> list[list[Place]]:
    if framework in _ALONE:
        return [[place] for place in places]
    groups = by_layer(places)
    if framework in _STACKED and is_uniform(places):
        return [places]
    if framework == "mlcompute":
        raise ValueError("ML Compute needs one kind, size and number of cells in every layer")
    return groups


def _leading_axes(framework: str, group: list[Place]) -> tuple[int, ...]:
    if framework != "mlcompute":
        return () if framework in _ALONE else (len(group),)
    depth = len({place.layer for place in group})
    return depth, len(group) // depth


def _by_cell(framework: str, array: np.ndarray, group: list[Place], size: int) -> np.ndarray:
    """`[cells, *batch, size]`."""
    leading, given = _leading_axes(framework, group), array.shape
    if framework == "onnx_layout_1" and array.ndim == 3:
        array = array.swapaxes(0, 1)
    if array.shape[: len(leading)] != leading or array.shape[len(leading) :][-1:] != (size,):
        axes = ["B", *leading, size] if framework == "onnx_layout_1" else [*leading, "B", size]
        hint = ". For the state of a cell, name the framework 'torch_cell'"
        raise ValueError(
            f"the {framework} state of {group[0].name} must have shape "
            f"[{', '.join(map(str, axes))}], but has shape {given}"
            + (hint if framework == "torch" else "")
        )
    return array.reshape(len(group), *array.shape[len(leading) :])


def _together(framework: str, array: np.ndarray, group: list[Place]) -> np.ndarray:
    array = array.reshape(*_leading_axes(framework, group), *array.shape[1:])
    return np.ascontiguousarray(array.swapaxes(0, 1)) if framework == "onnx_layout_1" else array


def _other_states(model: Layer, state: PyTree) -> list[np.ndarray]:
    """As `to_onnx` takes them."""
    leaves = map(np.asarray, other_states(model, state))
    return [
        np.array(part)
        for x in leaves
        for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))
    ]


def _own_state(place: Place, state: PyTree) -> list[np.ndarray]:
    state = state_at(place, state)
    arrays = [widened(leaf, "state") for leaf in _leaves(state)]
    if tuple(a.shape[-1] for a in arrays if a.ndim) != state_sizes(place.cell):
        raise ValueError(f"state does not fit {place.name}, for which it has {describe(state)}")
    return arrays


def _leaves(state: Any, rank: int = 2) -> Iterator[Any]:
    """In the order as written. A list of numbers, nested up to `rank` deep, is one array."""
    first, depth = state, 0
    while isinstance(first, list) and first:
        first, depth = first[0], depth + 1
    if isinstance(state, tuple | list) and not (isinstance(first, int | float) and depth <= rank):
        for part in state:
            yield from _leaves(part, rank)
    elif state is not None:
        yield state


def _nested(layer: Layer, found: dict[tuple[str, ...], PyTree], path: tuple[str, ...]) -> PyTree:
    if not (children := layer.children()):
        return found.get(path, ())
    return {label: _nested(inner, found, (*path, label)) for label, inner in children.items()}
