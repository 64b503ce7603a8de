"""Fast, functional recurrent networks for JAX."""

from jaxrnn import activations, graph, interop
from jaxrnn.cells import basicLSTMCell, gruCell, gruCellBp, gruCellFused, gruCellFusedBp
from jaxrnn.freezing import freeze
from jaxrnn.graph import Graph
from jaxrnn.layers.base import Cell, Layer
from jaxrnn.layers.context import Context
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm
from jaxrnn.layers.recurrent import GRU, LSTM, Elman, LSTMState
from jaxrnn.layers.stochastic import Dropout, Zoneout
from jaxrnn.layers.verbs import apply, init, initial_state, last_output, step
from jaxrnn.scan import gruTimeLoop, gruTimeLoopBp, sequence_mask, time_loop
from jaxrnn.stack import Bidirectional, Residual, Reverse, Stack, multiRNNCell
from jaxrnn.storage import load, save
from jaxrnn.summaries import summary

__all__ = [
    "GRU",
    "LSTM",
    "Bidirectional",
    "Cell",
    "Context",
    "Dense",
    "Dropout",
    "Elman",
    "Embedding",
    "Graph",
    "LSTMState",
    "Layer",
    "LayerNorm",
    "Residual",
    "Reverse",
    "Stack",
    "Zoneout",
    "activations",
    "apply",
    "basicLSTMCell",
    "freeze",
    "graph",
    "gruCell",
    "gruCellBp",
    "gruCellFused",
    "gruCellFusedBp",
    "gruTimeLoop",
    "gruTimeLoopBp",
    "init",
    "initial_state",
    "interop",
    "last_output",
    "load",
    "multiRNNCell",
    "save",
    "sequence_mask",
    "step",
    "summary",
    "time_loop",
]
