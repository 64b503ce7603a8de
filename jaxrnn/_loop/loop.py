"""A program and its settings: all that a compiled loop depends on."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxrnn._loop.plain import Settings, plain_scan
from jaxrnn._loop.program import Program, Slot, Values, bind, evaluate
from jaxrnn._loop.sites import Site, find_sites
from jaxrnn._types import Array, ArrayType, is_inexact, over_time, zeros_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A function from the flat `(*weights, *state, *xs)` to the flat `(*state, *ys)`."""

    program: Program
    settings: Settings
    unread_state: frozenset[Slot] = frozenset()  # what the gradient can do without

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
        state = [slot for slot in self.program.state if slot not in self.unread_state]
        return state + [site.result for site in self.sites]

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
        """The values that tangents of some inputs pass through, at any step."""
        return _closure(perturbed, self._links)

    def reaching(self, results: Iterable[Slot]) -> set[Slot]:
        """The values that cotangents of some results pass through, at any step."""
        return _closure(results, [(ends, starts) for starts, ends in reversed(self._links)])

    @functools.cached_property
    def _links(self) -> list[tuple[Sequence[Slot], Sequence[Slot]]]:
        """Where a derivative can go: through each operation, and on to the next step."""
        program = self.program
        ops = [
            op for op in program.ops if not (op.primitive and op.primitive.name == "stop_gradient")
        ]
        carried = zip(program.new_state, program.state, strict=True)
        return [*((op.inputs, op.outputs) for op in ops), *(([new], [old]) for new, old in carried)]

    def for_gradient(self, active: set[Slot]) -> "Loop":
        """Notes the state that no derivative reads, such as a buffer that each step writes to.

        Keeping a copy of such a buffer for every step would take memory in the square of T.
        """
        program = self.program
        outputs = [slot for slot in program.outputs if slot in active]

        def pull_back(state: Values, others: Values) -> Any:
            known = state | others
            varied = {slot: known[slot] for slot in program.inputs if slot in active}
            _, pull = jax.vjp(lambda v: evaluate(program.ops, outputs, known | v), varied)
            return pull([zeros_of(slot.type) for slot in outputs])

        groups = program.state, program.weights + program.x
        jaxpr = jax.make_jaxpr(pull_back)(*({s: zeros_of(s.type) for s in g} for g in groups)).jaxpr
        _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        unread = (
            slot for slot, read in zip(sorted(program.state), is_read, strict=False) if not read
        )
        return dataclasses.replace(self, unread_state=frozenset(unread))


def _closure(
    seeds: Iterable[Slot], links: list[tuple[Sequence[Slot], Sequence[Slot]]]
) -> set[Slot]:
    found, size = set(seeds), -1
    while size != len(found):
        size = len(found)
        for starts, ends in links:
            if found.intersection(starts):
                found.update(slot for slot in ends if is_inexact(slot.type))
    return found
