"""The forward pass: input products before each tile, and a tape of states and sites' results."""

from typing import NamedTuple

import jax

from jaxrnn._loop import products, strategy
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.program import Kind, Op, Slot, Values, bind, evaluate
from jaxrnn._loop.sites import Site, Term, replace_sites
from jaxrnn._loop.tiles import Index, Tile, Walk, read, write
from jaxrnn._types import Array, zeros_of


class Progress(NamedTuple):
    """The state so far, and the buffers being filled. An empty one is not wanted."""

    state: Values
    ys: list[Array]
    tape: Values


def run_forward(
    loop: Loop, target: strategy.Target, *arguments: Array, record: bool
) -> list[Array]:
    """Returns `(*state, *ys)`, followed by the tape if `record` is set."""
    weights, state, xs = loop.split(arguments)
    forward = Forward(loop, target, weights, xs)

    def run_tile(tile: Tile, progress: Progress) -> Progress:
        if not (record and loop.checkpoint_every):
            return forward.run_tile(tile, progress, tape_start=tile.start)
        checkpoints = write(progress.tape, tile.number, progress.state)
        return forward.run_tile(tile, progress._replace(tape={}))._replace(tape=checkpoints)

    ys = [zeros_of(ys_type) for ys_type in loop.result_types[len(state) :]]
    tape = {slot: zeros_of(tape_type) for slot, tape_type in loop.tape.items()} if record else {}
    state, ys, tape = forward.walk.over_tiles(run_tile, Progress(state, ys, tape), xs)
    return [*state.values(), *ys, *(tape[slot] for slot in loop.tape if record)]


class Forward:
    def __init__(self, loop: Loop, target: strategy.Target, weights: Values, xs: Values):
        self.program, self.weights, self.xs = loop.program, weights, xs
        self.walk = Walk(loop, target, loop.reverse)
        self.early_terms: dict[Slot, Term] = {}
        self.ops = replace_sites(loop.program.ops, [self._arrange(s, target) for s in loop.sites])

    def _arrange(self, site: Site, target: strategy.Target) -> Op:
        """Decides which of the site's products run before the loop, and computes it from those."""
        weights = self.weights
        if strategy.joins_products(site, target):
            product = products.joined(site.terms, weights)
            operands = [term.operand for term in site.terms]
            return Op(lambda *xs: [site.total([product(*xs)], weights)], operands, [site.result])

        late = [term for term in site.terms if term.is_recurrent]
        early = {Slot(site.result.type, Kind.INPUT): t for t in site.terms if not t.is_recurrent}
        self.early_terms |= early

        def total(*inputs: Array) -> list[Array]:
            computed = [
                term(h, weights[term.weight]) for term, h in zip(late, inputs, strict=False)
            ]
            return [site.total([*computed, *inputs[len(late) :]], weights)]

        return Op(total, [*(term.operand for term in late), *early], [site.result])

    def _early_products(self, x: Values) -> Values:
        results = [term.op.outputs[0] for term in self.early_terms.values()]
        return bind(self.early_terms, evaluate(self.program.ops, results, self.weights | x))

    def run_tile(self, tile: Tile, progress: Progress, tape_start: Index = 0) -> Progress:
        early = jax.vmap(self._early_products, axis_size=tile.size)(tile.of(self.xs))
        slots = [*self.program.outputs, *progress.tape]

        def step(offset: Array, progress: Progress) -> Progress:
            state, ys, tape = progress
            t = tile.start + offset
            known = self.weights | state | read(self.xs, t) | read(early, offset)
            values = bind(slots, evaluate(self.ops, slots, known))
            return Progress(
                bind(state, (values[slot] for slot in self.program.new_state)),
                write(ys, t, [values[slot] for slot in self.program.y]) if ys else [],
                write(tape, tape_start + offset, {slot: values[slot] for slot in tape}),
            )

        return self.walk.over_steps(step, progress, tile)
