"""The backward pass: the state's cotangent in the loop, and the weights' after each tile.

Only the state's cotangent has to go step by step. The loop computes it, and notes the cotangent of
each site on the way. One large product per tile then gives what `lax.scan` would add up from a
small product per step. Both parts are `jax.vjp` of a piece of the step.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial

from jaxrnn._loop import products, strategy
from jaxrnn._loop.forward import Forward, Progress
from jaxrnn._loop.loop import Loop
from jaxrnn._loop.program import Op, Slot, Values, bind, evaluate, slots_read
from jaxrnn._loop.sites import Site, replace_sites
from jaxrnn._loop.tiles import Index, Tile, Walk, read, write
from jaxrnn._types import Array, at_least_float32, over_time, zeros_of


class Cotangents(NamedTuple):
    weights: Values  # running sums, in at least float32
    state: Values
    xs: Values
    sites: Values  # of the current tile's steps


def run_backward(
    loop: Loop,
    target: strategy.Target,
    perturbed: list[Slot],
    arguments: list[Array],
    tape: Values,
    d_results: dict[int, Array],
) -> list[Array]:
    """The cotangents of the `perturbed` inputs. `d_results` leaves out those that are zero."""
    program = loop.program
    # What leads to no cotangent is left out, not given zeros: those would turn its inf into NaN.
    active = loop.reached_by(perturbed) & loop.reaching(
        (program.state + program.y)[i] for i in d_results
    )
    weights, state, xs = loop.split(arguments)
    d_ys = {i - len(state): d for i, d in d_results.items() if i >= len(state)}
    backward = Backward(loop, target, active, weights, xs, d_ys)
    forward = Forward(loop, target, weights, xs, True) if loop.settings.checkpoint_every else None

    def run_tile(tile: Tile, d: Cotangents) -> Cotangents:
        if forward is None:
            return backward.run_tile(tile, d, tape, tape_start=tile.start)
        blank = _buffers(loop.recorded, tile.size)
        replayed = forward.run_tile(tile, Progress(read(tape, tile.number), {}, blank))
        return backward.run_tile(tile, d, replayed.tape)

    d_weights = {slot: zeros_of(slot.type) for slot in _among(weights, active)}
    d = Cotangents(
        {slot: d.astype(at_least_float32(d.dtype)) for slot, d in d_weights.items()},
        {s: d_results.get(i, zeros_of(s.type)) for i, s in enumerate(state) if s in active},
        _buffers(_among(program.x, active), loop.settings.num_steps),
        _buffers([site.result for site in backward.sites], strategy.tile_size(loop, target)),
    )
    d = backward.walk.over_tiles(run_tile, d, xs)
    found, given = d.weights | d.state | d.xs, weights | state | xs
    types = [jax.typeof(given[slot]) for slot in perturbed]
    return [
        found.get(s, zeros_of(t)).astype(t.dtype) for s, t in zip(perturbed, types, strict=True)
    ]


class Backward:
    def __init__(
        self,
        loop: Loop,
        target: strategy.Target,
        active: set[Slot],
        weights: Values,
        xs: Values,
        d_ys: dict[int, Array],
    ):
        self.program, self.weights, self.xs, self.d_ys = loop.program, weights, xs, d_ys
        # Only dead code reads these, so any value will do.
        self.unread = {slot: zeros_of(slot.type) for slot in loop.unread_state}
        self.walk = Walk(loop, target, not loop.settings.reverse)
        self.sites = [site for site in loop.sites if site.result in active]
        # A taped result enters the step under a name of its own, which receives its cotangent.
        self.taped = {s.result: Slot(s.result.type, s.result.kind) for s in loop.sites}
        replays = [self._replay(site, target, active) for site in loop.sites]
        self.ops = replace_sites(self.program.ops, replays)
        # What the step uses outside any site, such as a peephole, gets its cotangent in the loop.
        in_loop = slots_read(self.ops, self.program.outputs) & active
        self.loop_weights, self.loop_xs = _among(weights, in_loop), _among(xs, in_loop)

    def _replay(self, site: Site, target: strategy.Target, active: set[Slot]) -> Op:
        terms = [term for term in site.recurrent_terms if term.operand in active]
        linear = [products.for_transposing(term, self.weights, target) for term in terms]
        inputs = [self.taped[site.result], *(term.operand for term in terms)]
        return Op(lambda taped, *hs: [_as_if_computed(linear, taped, hs)], inputs, [site.result])

    def run_tile(
        self, tile: Tile, d: Cotangents, tape: Values, tape_start: Index = 0
    ) -> Cotangents:
        def step(offset: Array, d: Cotangents) -> Cotangents:
            recorded = self.walk.read(tape, tape_start + offset)
            return self._step(tile.start + offset, offset, recorded, d)

        d_weights, d_xs = _pick(d.weights, self.loop_weights), _pick(d.xs, self.loop_xs)
        in_loop = d._replace(weights=d_weights, xs=d_xs)
        in_loop = self.walk.over_steps(step, in_loop, tile)
        d = in_loop._replace(weights=d.weights | in_loop.weights, xs=d.xs | in_loop.xs)
        return self._after_tile(tile, Tile(0, tape_start, tile.size).of(tape), d)

    def _step(self, t: Index, offset: Array, recorded: Values, d: Cotangents) -> Cotangents:
        known = self.weights | self.unread | self.walk.read(self.xs, t)
        known |= {self.taped.get(slot, slot): value for slot, value in recorded.items()}
        new_state = dict(zip(self.program.state, self.program.new_state, strict=True))
        outputs = [*(new_state[slot] for slot in d.state), *(self.program.y[i] for i in self.d_ys)]
        varied = [*d.weights, *d.state, *d.xs, *(self.taped[slot] for slot in d.sites)]

        _, pull = jax.vjp(lambda v: evaluate(self.ops, outputs, known | v), _pick(known, varied))
        (found,) = pull([*d.state.values(), *(read(dy, t) for dy in self.d_ys.values())])
        return Cotangents(
            _accumulate(d.weights, found),
            _pick(found, d.state),
            write(d.xs, t, _pick(found, d.xs)),
            write(d.sites, offset, {slot: found[self.taped[slot]] for slot in d.sites}),
        )

    def _after_tile(self, tile: Tile, recorded: Values, d: Cotangents) -> Cotangents:
        """Adds what reaches the weights and the inputs through the sites."""
        late = [term.operand for site in self.sites for term in site.recurrent_terms]
        early = [term.operand for site in self.sites for term in site.input_terms]
        xs = tile.of(self.xs)

        def each_step(slots: list[Slot], fixed: Values, inputs: Values) -> Values:
            def one_step(values: Values) -> list[Array]:
                return evaluate(self.program.ops, slots, fixed | values)

            return bind(slots, jax.vmap(one_step, axis_size=tile.size)(inputs))

        # The loop has dealt with all that lies behind a recurrent operand, so those hold still.
        held = each_step(late, self.weights | self.unread, xs | recorded)

        def over_tile(varied_weights: Values, varied_xs: Values) -> Values:
            weights = self.weights | varied_weights
            operands = held | each_step(early, weights, xs | varied_xs)
            return {
                s.result: products.site_over_tile(s, operands, weights, self.walk.target)
                for s in self.sites
            }

        _, pull = jax.vjp(over_tile, _pick(self.weights, d.weights), _pick(xs, d.xs))
        d_weights, d_xs = pull(Tile(0, 0, tile.size).of(d.sites))
        d_xs |= _accumulate(tile.of(_pick(d.xs, self.loop_xs)), d_xs)
        return d._replace(weights=_accumulate(d.weights, d_weights), xs=tile.write(d.xs, d_xs))


@jax.custom_jvp
def _as_if_computed(linear: list[Partial], taped: Array, operands: tuple[Array, ...]) -> Array:
    """A site's result as read from the tape, but varying with the operands as if computed again."""
    return taped


@_as_if_computed.defjvp
def _as_if_computed_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (linear, taped, operands), (_, tangent, operand_tangents) = primals, tangents
    for product, operand, operand_tangent in zip(linear, operands, operand_tangents, strict=True):
        tangent += jax.jvp(product, (operand,), (operand_tangent,))[1]
    return taped, tangent


def _among(slots: Iterable[Slot], chosen: Collection[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot in chosen]


def _pick(values: Values, slots: Iterable[Slot]) -> Values:
    return {slot: values[slot] for slot in slots}


def _buffers(slots: Iterable[Slot], num_steps: int) -> Values:
    return {slot: zeros_of(over_time(slot.type, num_steps)) for slot in slots}


def _accumulate(sums: Values, addends: Values) -> Values:
    return {slot: total + addends[slot].astype(total.dtype) for slot, total in sums.items()}
