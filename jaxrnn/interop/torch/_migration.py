"""Opens the modules of `to_torch` that earlier releases pickled, which hold a list of steps."""

from typing import Any

import jax

from jaxrnn import graph
from jaxrnn._model import Layer
from jaxrnn.graph.model import Graph
from jaxrnn.stack import Bidirectional, Reverse


class Mean(graph.Add):
    """A `Bidirectional`'s merge, which the steps record apart from its directions."""

    def _compute(self, *xs: Any) -> Any:
        return super()._compute(*xs) / len(xs)


JOINS = {graph.Concatenate: "concat", graph.Add: "sum", graph.Multiply: "mul", Mean: "mean"}


def model_of_steps(state: dict[str, Any]) -> Layer:
    """A graph with a node for each step, in the same order."""
    inputs, modules = state["_inputs"], state["_modules"]["layers"]
    named = inputs if isinstance(inputs, dict) else {"input": inputs}
    sources, nodes = {value: name for name, value in named.items()}, {}
    for i, (step, number) in enumerate(zip(state["_steps"], state["_modules_of"], strict=True)):
        layer, _, read, results, _, reverse, _ = step
        if isinstance(layer, str):
            layer = next(kind for kind, name in JOINS.items() if name == layer)()
        elif number is not None and getattr(modules[number], "bidirectional", False):
            layer = Bidirectional(layer)
        nodes[label := f"step {i}"] = Reverse(layer) if reverse else layer, *map(sources.get, read)
        has_parts = isinstance(layer, graph.Split)
        sources |= {y: f"{label}[{j}]" if has_parts else label for j, y in enumerate(results)}
    return Graph(nodes, jax.tree.map(sources.get, state["_outputs"])) if nodes else graph.Identity()
