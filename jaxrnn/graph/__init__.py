"""Models with any wiring: `Graph`, and the nodes that join and reshape its values."""

from jaxrnn.graph.conditional import Conditional
from jaxrnn.graph.indexing import Gather, Scatter
from jaxrnn.graph.model import Graph
from jaxrnn.graph.nodes import (
    Add,
    Concatenate,
    Function,
    Identity,
    Multiply,
    Reshape,
    Select,
    Split,
    Transpose,
)

__all__ = [
    "Add",
    "Concatenate",
    "Conditional",
    "Function",
    "Gather",
    "Graph",
    "Identity",
    "Multiply",
    "Reshape",
    "Scatter",
    "Select",
    "Split",
    "Transpose",
]
