"""Finds the classic cells in a model, in the order in which other libraries number them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from jaxrnn.layers.base import Cell, Layer, Wrapper, check_is_layer
from jaxrnn.layers.context import Context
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


def innermost(model: Layer, path: tuple[str, ...] = ()) -> Iterator[Place]:
    """Every layer that holds no others, whether or not it is a classic cell."""
    check_is_layer(model, "model")
    if isinstance(model, Wrapper | Zoneout):
        yield from innermost(model.cell if isinstance(model, Zoneout) else model.layer, path)
    elif model._holds_others:
        for label, inner in model.children().items():
            for place in innermost(inner, (*path, label)):
                yield place._replace(layer=path) if is_twin_pair(model) else place
    else:
        yield Place(path, model, path)  # type: ignore[arg-type]


def recurrent_cells(model: Layer, skips_others: bool = False) -> Iterator[Place]:
    for place in innermost(model):
        if isinstance(layer := place.cell, Classic):
            yield place
        elif (
            not skips_others
            and (isinstance(layer, Cell) or layer.initial_state.__func__ is not Layer.initial_state)
            and getattr(layer, "_streams", True)
        ):
            raise ValueError(f"other libraries have no state for {place.name}")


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
