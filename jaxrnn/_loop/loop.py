"""A program and its settings: all that a compiled loop depends on."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrnn._loop.plain import Settings, plain_scan
from jaxrnn._loop.program import Program, Slot, Values, bind, evaluate
from jaxrnn._loop.sites import Site, find_sites
from jaxrnn._types import Array, ArrayType, is_inexact, over_time


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A function from the flat `(*weights, *state, *xs)` to the flat `(*state, *ys)`."""

    program: Program
    settings: Settings

    def __repr__(self) -> str:
        return f"Loop({len(self.program.ops)} operations, {self.settings})"

    @functools.cached_property
    def sites(self) -> list[Site]:
        return find_sites(self.program)

    @property
    def result_types(self) -> tuple[ArrayType, ...]:
        ys = (over_time(slot.type, self.settings.num_steps) for slot in self.program.y)
        return (*(slot.type for slot in self.program.state), *ys)

    @property
    def recorded(self) -> list[Slot]:
        """What the backward pass needs of a step, beside its input."""
        return self.program.state + [site.result for site in self.sites]

    @property
    def tape(self) -> dict[Slot, ArrayType]:
        """What the forward pass hands to the backward pass."""
        if self.settings.checkpoint_every is None:
            return {slot: over_time(slot.type, self.settings.num_steps) for slot in self.recorded}
        num_checkpoints = -(-self.settings.num_steps // self.settings.checkpoint_every)
        return {slot: over_time(slot.type, num_checkpoints) for slot in self.program.state}

    def split(self, arguments: Sequence[Any]) -> tuple[dict[Slot, Any], ...]:
        """The weights, the state and the inputs, or anything that there is one of for each."""
        values = bind(self.program.inputs, arguments)
        weights, state, xs = (
            {slot: values[slot] for slot in group}
            for group in (self.program.weights, self.program.state, self.program.x)
        )
        return weights, state, xs

    def step(self, weights: Values, state: Values, x: Values) -> tuple[Values, list[Array]]:
        results = evaluate(self.program.ops, self.program.outputs, weights | state | x)
        return bind(self.program.state, results[: len(state)]), results[len(state) :]

    def plain(self, *arguments: Array) -> list[Array]:
        weights, state, xs = self.split(arguments)
        state, ys = plain_scan(functools.partial(self.step, weights), state, xs, self.settings)
        return [*state.values(), *ys]

    def reached_by(self, perturbed: Iterable[Slot]) -> set[Slot]:
        """The values that a derivative with respect to some inputs passes through, at any step."""
        reached, size = set(perturbed), -1
        while size != len(reached):
            size = len(reached)
            for op in self.program.ops:
                if reached.intersection(op.inputs):
                    reached.update(slot for slot in op.outputs if is_inexact(slot.type))
            carried = zip(self.program.state, self.program.new_state, strict=True)
            reached.update([slot for slot, new in carried if new in reached])
        return reached
