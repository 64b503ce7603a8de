"""A layer made of other layers, wired in any way that has no cycle."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxrnn._labels import named_inputs
from jaxrnn._masks import where_features_end, zero_unless
from jaxrnn._types import Array, PyTree
from jaxrnn.graph._wiring import (
    Sources,
    checked_entries,
    checked_sources,
    look_up,
    map_sources,
    sources_of,
    split_source,
    wire,
)
from jaxrnn.layers._calls import (
    Part,
    blank_output,
    end_layer,
    parts_of,
    run_layer,
    run_on_ending,
    start_layer,
)
from jaxrnn.layers.base import Ending, Layer, Source, Wiring, label_of, mixed_at_start, set_fields
from jaxrnn.layers.context import Context, key_for


@dataclasses.dataclass(frozen=True, init=False)
class Graph(Layer):
    """Layers that read one another by label: `value[label] = layer(*(value[s] for s in sources))`.

    Its params and its state are dicts with one entry per label. Masks and resets reach every node.

    Args:
        nodes: entries `label: (layer, *sources)`, in any order. A source is a label or an input: a
            lone array is the input "input", and a dict of arrays gives named inputs. `"parts[0]"`
            is one of a node's several results. A layer gets several sources as a tuple, and a dict
            of sources as a dict. A label in place of the layer shares that node's weights: the new
            node has its own state, and no entry in the params.
        output: a source, or a tuple or dict of sources, which `ys` then follows.

    Examples:
        >>> model = rnn.Graph(
        ...     {
        ...         "a": (rnn.LSTM(8), "left"),
        ...         "b": ("a", "right"),
        ...         "both": (rnn.graph.Concatenate(), "a", "b"),
        ...     },
        ...     output="both",
        ... )
        >>> xs = {"left": jnp.ones((5, 2, 3)), "right": jnp.zeros((5, 2, 3))}
        >>> params = rnn.init(model, jax.random.key(0), xs)
        >>> state, ys = rnn.apply(model, params, xs, lengths=[5, 2])
        >>> sorted(params), sorted(state), ys.shape
        (['a', 'both'], ['a', 'b', 'both'], (5, 2, 16))
    """

    nodes: Mapping[str, tuple[Any, ...]]
    output: Sources
    _wired: Wiring = dataclasses.field(init=False, repr=False, compare=False)
    _masks_itself: ClassVar[bool] = True

    def __init__(self, nodes: Mapping[str, Sequence[Any]], output: Sources | list[str]):
        entries, output = checked_entries(nodes), checked_sources(output, "output")
        set_fields(self, nodes=entries, output=output, _wired=wire(entries, output))

    def init(self, key: Array, x: PyTree, ctx: Context) -> PyTree:
        params: dict[str, PyTree] = {}

        def visit(part: Part, x: PyTree) -> PyTree:
            owner = self._owner(part.label)
            if owner not in params:  # a node may run before the one whose weights it shares
                params[owner] = part.layer.init(key_for(owner, key), x, part.ctx)
            return blank_output(part.layer, params[owner], x, part.ctx)

        self._read(self.output, self._walk(visit, {}, x, ctx))
        return params

    def initial_state(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        state = {}

        def visit(part: Part, x: PyTree) -> PyTree:
            state[part.label] = start_layer(part.layer, part.params, x, part.ctx)
            return blank_output(part.layer, part.params, x, part.ctx)

        self._walk(visit, params, x, ctx)
        return state

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        new_state, values = self._run(params, state, xs, ctx)
        return new_state, self._read(self.output, values | zero_unless(ctx.mask, named_inputs(xs)))

    def _run(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, dict[str, PyTree]]:
        new_state = {}

        def visit(part: Part, xs: PyTree) -> PyTree:
            label, layer, own, inner = part
            new_state[label], ys = run_layer(layer, own, state[label], xs, inner)
            return ys

        return new_state, self._walk(visit, params, xs, ctx)

    def _walk(
        self, visit: Callable[[Part, PyTree], PyTree], params: PyTree, xs: PyTree, ctx: Context
    ) -> dict[str, PyTree]:
        """Visits each node with what it reads, and returns the inputs and all that they gave."""
        values = named_inputs(xs)
        self._check_inputs(list(values), ctx)
        for part in self._parts(params, ctx):
            with self._naming_sources(part.label), jax.named_scope(part.ctx._scope):
                values[part.label] = visit(part, self._read_for(part.label, values))
        return values

    def _parts(self, params: PyTree, ctx: Context) -> list[Part]:
        layers = self._wired.layers()
        owners = [(label, layer) for label, layer in layers if self._owner(label) == label]
        own = {part.label: part.params for part in parts_of(owners, params, ctx)}
        return [Part(k, layer, own[self._owner(k)], ctx.child(k)) for k, layer in layers]

    def _owner(self, label: str) -> str:
        owner = self._wired.nodes[label].owner
        return label if owner is None else owner

    def _read(self, sources: Sources, values: dict[str, PyTree]) -> PyTree:
        return map_sources(lambda text: look_up(text, values), sources)

    def _read_for(self, label: str, values: dict[str, PyTree]) -> PyTree:
        return self._read(sources_of(self.nodes[label]), values)

    def _check_inputs(self, names: list[str], ctx: Context) -> None:
        if both := [name for name in names if name in self.nodes]:
            raise ValueError(f"{label_of(self, ctx)} has both a node and an input named {both}")
        readers = [(f"node {k!r}", node.sources) for k, node in self._wired.nodes.items()]
        for reader, sources in [*readers, ("the output", self._wired.outputs)]:
            for text, label in sources:
                if label is None and split_source(text, names)[0] is None:
                    raise ValueError(
                        f"{reader} of {label_of(self, ctx)} reads the unknown source {text!r}: "
                        f"the inputs are {names}, and the nodes are {list(self.nodes)}"
                    )

    @contextlib.contextmanager
    def _naming_sources(self, label: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            _, sources, owner = self._wired.nodes[label]
            texts = ", ".join(repr(source.text) for source in sources)
            weights = "" if owner is None else f" with the weights of {owner!r}"
            raise ValueError(f"{error} (node {label!r} reads {texts}{weights})") from error

    def _wiring(self) -> Wiring:
        return self._wired

    def _readers_of_inputs(self) -> list[tuple[str, Layer]]:
        nodes = self._wired.nodes.items()
        return [(k, n.layer) for k, n in nodes if all(s.label is None for s in n.sources)]

    def _input_rank(self) -> int | None:
        ranks: dict[Sources, int | None] = {}
        for label, layer in self._readers_of_inputs():
            if ranks.get(sources := sources_of(self.nodes[label])) is None:
                ranks[sources] = layer._input_rank()
        known = [rank for rank in ranks.values() if rank is not None]
        return min(known) if known and len(known) == len(ranks) else None

    def _check_values(self, xs: Any, real_steps: Callable[[], Any], ctx: Context) -> None:
        inputs = named_inputs(xs)
        self._check_inputs(list(inputs), ctx)
        for label, layer in self._readers_of_inputs():
            layer._check_values(self._read_for(label, inputs), real_steps, ctx.child(label))

    def _ending(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        sequences = self._run(params, state, xs, ctx)[1]  # XLA drops those that no ending needs
        endings: dict[str | None, Ending] = {}  # of each node that has state, or follows one

        def ending_of(sources: Sources, wired: tuple[Source, ...], is_in_place: bool) -> Ending:
            """What has no ending of its own is read where the features that it meets do end."""
            at_start = _at_start([s for s in wired if s.label in endings], endings, is_in_place)

            def read(text: str) -> PyTree:
                if (label := split_source(text, self.nodes)[0]) in endings:
                    return look_up(text, {str(label): endings[label].y})
                sequence = look_up(text, sequences)
                return where_features_end(sequence, ctx.mask, at_start if is_in_place else 0.0)

            return Ending(map_sources(read, sources), at_start)

        for part in self._parts(params, ctx):
            label, layer, own, inner = part
            wired = self._wired.nodes[label].sources
            if jax.tree.leaves(state[label]):
                inputs = self._read_for(label, sequences)
                endings[label] = end_layer(layer, own, state[label], inputs, inner)
            elif any(source.label in endings for source in wired):
                ending = ending_of(sources_of(self.nodes[label]), wired, layer._keeps_shape)
                endings[label] = run_on_ending(part, state[label], ending)
        return ending_of(self.output, self._wired.outputs, isinstance(self.output, str))


def _at_start(
    sources: list[Source], endings: dict[str | None, Ending], is_in_place: bool
) -> float | np.ndarray:
    """Each feature keeps its own end only if it keeps its place, and all the sources agree."""
    ends = [endings[source.label] for source in sources]
    is_whole = all(source.text == source.label for source in sources)
    agree = all(np.array_equal(end.at_start, ends[0].at_start) for end in ends)
    return ends[0].at_start if ends and is_in_place and is_whole and agree else mixed_at_start(ends)
