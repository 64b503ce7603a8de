"""Finds the classic cells in a model, in the order in which other libraries number them."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxrnn._core.arrays import PyTree
from jaxrnn._model import Cell, Context, Layer, sublayers
from jaxrnn.activations import written_out
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.masking import SkipMasked
from jaxrnn.layers.pooling import Pool1D
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.stochastic import Zoneout
from jaxrnn.stack import Bidirectional

Classic: TypeAlias = LSTM | GRU | Elman


class Place(NamedTuple):
    path: tuple[str, ...]
    cell: Classic
    layer: tuple[str, ...]  # the same for the two directions of one bidirectional layer

    @property
    def name(self) -> str:
        return Context(_path=self.path).name_of(self.cell)


def innermost(model: Layer) -> Iterator[Place]:
    """Every layer that holds no others, whether or not it is a classic cell."""
    pairs = set()
    for sub in sublayers(model):
        layer: Any = sub.layer
        if is_twin_pair(layer):
            pairs.add(sub.path)
        while isinstance(layer, Zoneout | SkipMasked):
            layer = layer.cell
        if sub.is_leaf:
            yield Place(sub.path, layer, sub.path[:-1] if sub.path[:-1] in pairs else sub.path)


def recurrent_cells(model: Layer, skips_others: bool = False) -> Iterator[Place]:
    for place in innermost(model):
        if isinstance(place.cell, Classic):
            yield place
        elif not skips_others and _has_other_state(place.cell):
            raise ValueError(f"other libraries have no state for {place.name}")


def _has_other_state(layer: Any) -> bool:
    """A layer that changes the time axis starts afresh, as it does in other libraries."""
    if isinstance(layer, Conv1D | Pool1D):
        return isinstance(layer, Conv1D) and layer._streams
    return isinstance(layer, Cell) or type(layer).initial_state is not Layer.initial_state


def by_layer(places: list[Place]) -> list[list[Place]]:
    return [list(group) for _, group in itertools.groupby(places, lambda place: place.layer)]


def is_uniform(places: list[Place]) -> bool:
    """Whether the states of all the layers stack into one array."""
    return len({(len(g), state_sizes(place.cell)) for g in by_layer(places) for place in g}) == 1


def is_twin_pair(model: Layer) -> bool:
    """Whether other libraries can see it as one layer with two directions."""
    if not (isinstance(model, Bidirectional) and isinstance(model.forward, Classic)):
        return False
    return type(model.backward) is type(model.forward) and all(
        getattr(model.forward, name, None) == getattr(model.backward, name, None)
        for name in ("hidden_size", "projection_size", "reset_after")
    )


def state_sizes(cell: Classic) -> tuple[int, ...]:
    """The widths of `h`, and of `c` if there is one."""
    if isinstance(cell, LSTM):
        return cell.projection_size or cell.hidden_size, cell.hidden_size
    return (cell.hidden_size,)


def state_at(place: Place, state: PyTree) -> PyTree:
    for label in place.path:
        state = state.get(label) if isinstance(state, dict) else None
    return state


def other_states(model: Layer, state: PyTree) -> list[Any]:
    """The arrays in the states of the layers that are no classic cells."""
    places = (place for place in innermost(model) if not isinstance(place.cell, Classic))
    return jax.tree.leaves([state_at(place, state) for place in places])


def normalized(layer: Any) -> Any:
    """Layers that compute the same become equal."""
    names = "activation", "gate_activation", "output_activation"
    changes: dict[str, Any] = {
        n: written_out(getattr(layer, n)) for n in names if hasattr(layer, n)
    }
    if isinstance(layer, LSTM):
        changes |= {"gate_activations": tuple(map(written_out, layer.gate_activations))}
        changes |= {"forget_bias": 1.0}
    return dataclasses.replace(layer, **changes) if changes else layer


def lacked_setting(layer: Any, **settings: tuple[Any, ...]) -> str | None:
    """The first of the layer's settings that is not among the values given for its name."""
    values = {name: getattr(layer, name, allowed[0]) for name, allowed in settings.items()}
    return next((f"{k}={value!r}" for k, value in values.items() if value not in settings[k]), None)
