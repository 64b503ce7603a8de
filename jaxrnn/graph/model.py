"""A layer made of other layers, wired in any way that has no cycle."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import describe
from jaxrnn._core.labels import named_inputs
from jaxrnn._core.masks import where_features_end, zero_unless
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
from jaxrnn.layers._endings import Ending, mixed_at_start
from jaxrnn.layers._running import reads_all_steps
from jaxrnn.layers._wiring import Source, Wiring
from jaxrnn.layers.base import Layer, set_fields
from jaxrnn.layers.context import Context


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
    handles_padding: ClassVar[bool] = True

    def __init__(self, nodes: Mapping[str, Sequence[Any]], output: Sources | list[str]):
        entries, output = checked_entries(nodes), checked_sources(output, "output")
        set_fields(self, nodes=entries, output=output, _wired=wire(entries, output))

    def children(self) -> dict[str, Layer]:
        return {label: node.layer for label, node in self._wired.nodes.items()}

    def check_params(self, params: PyTree, x: PyTree, ctx: Context) -> None:
        owners = [label for label, node in self._wired.nodes.items() if node.owner is None]
        is_dict = isinstance(params, Mapping)
        if not is_dict or any(
            k not in owners and (k not in self.nodes or params[k]) for k in params
        ):
            raise ValueError(
                f"the params of {ctx.name_of(self)} must be a dict with keys {owners}, "
                f"but are {describe(params)}"
            )

    def apply(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, PyTree]:
        new_state, values = self._run(params, state, xs, ctx)
        return new_state, self._read(self.output, values | zero_unless(ctx.mask, named_inputs(xs)))

    def _run(
        self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """The new state; and the inputs, with all that the nodes gave."""
        new_state, values = {}, named_inputs(xs)
        self._check_inputs(list(values), ctx)
        for label, layer in self.children().items():
            with self._naming_sources(label):
                own, inputs = self._params_of(label, params), self._read_for(label, values)
                new_state[label], values[label] = ctx.run(layer, own, state[label], inputs, label)
        return new_state, values

    def _params_of(self, label: str, params: PyTree) -> PyTree:
        owner = self._wired.nodes[label].owner
        return params.get(label if owner is None else owner, {})

    def _read(self, sources: Sources, values: dict[str, PyTree]) -> PyTree:
        return map_sources(lambda text: look_up(text, values), sources)

    def _read_for(self, label: str, values: dict[str, PyTree]) -> PyTree:
        return self._read(sources_of(self.nodes[label]), values)

    def _check_inputs(self, names: list[str], ctx: Context) -> None:
        if both := [name for name in names if name in self.nodes]:
            raise ValueError(f"{ctx.name_of(self)} has both a node and an input named {both}")
        readers = [(f"node {k!r}", node.sources) for k, node in self._wired.nodes.items()]
        for reader, sources in [*readers, ("the output", self._wired.outputs)]:
            for text, label in sources:
                if label is None and split_source(text, names)[0] is None:
                    raise ValueError(
                        f"{reader} of {ctx.name_of(self)} reads the unknown source {text!r}: "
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

    def output_lengths(self, lengths: Any) -> Any:
        found: dict[str | None, Any] = {None: lengths}
        for label, (layer, sources, _) in self._wired.nodes.items():
            found[label] = layer.output_lengths(found[sources[0].label])
        first, *others = (found[source.label] for source in self._wired.outputs)
        if any(other is not first for other in others):
            raise ValueError(f"the outputs {self.output} of a Graph must share one time axis")
        return first

    def input_rank(self) -> int | None:
        ranks: dict[Sources, int | None] = {}
        for label, (layer, wired, _) in self._wired.nodes.items():
            sources = sources_of(self.nodes[label])
            if all(source.label is None for source in wired) and ranks.get(sources) is None:
                ranks[sources] = layer.input_rank()
        known = [rank for rank in ranks.values() if rank is not None]
        return min(known) if known and len(known) == len(ranks) else None

    def last_output(self, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> Ending:
        sequences = self._run(params, state, xs, ctx)[1]  # XLA drops those that no ending needs
        endings: dict[str | None, Ending] = {}  # of each node that has state, or follows one

        def ending_of(sources: Sources, wired: tuple[Source, ...], is_in_place: bool) -> Ending:
            """What has no ending of its own is read where the features that it meets do end."""
            at_start = _at_start([s for s in wired if s.label in endings], endings, is_in_place)

            def read(text: str) -> PyTree:
                if (label := split_source(text, self.nodes)[0]) in endings:
                    return look_up(text, {str(label): endings[label].y})
                sequence = look_up(text, sequences)
                return where_features_end(
                    sequence, ctx.following(sequence).mask, at_start if is_in_place else 0.0
                )

            return Ending(map_sources(read, sources), at_start)

        for label, (layer, wired, _) in self._wired.nodes.items():
            own = layer, self._params_of(label, params), state[label]
            if reads_all_steps(layer, state[label]):
                endings[label] = ctx.last_output(*own, self._read_for(label, sequences), label)
            elif any(source.label in endings for source in wired):
                ending = ending_of(sources_of(self.nodes[label]), wired, layer.keeps_features)
                endings[label] = ctx.run_on_ending(*own, ending, label)
        return ending_of(self.output, self._wired.outputs, isinstance(self.output, str))


def _at_start(
    sources: list[Source], endings: dict[str | None, Ending], is_in_place: bool
) -> float | np.ndarray:
    """Each feature keeps its own end only if it keeps its place, and all the sources agree."""
    ends = [endings[source.label] for source in sources]
    is_whole = all(source.text == source.label for source in sources)
    agree = all(np.array_equal(end.at_start, ends[0].at_start) for end in ends)
    return ends[0].at_start if ends and is_in_place and is_whole and agree else mixed_at_start(ends)
