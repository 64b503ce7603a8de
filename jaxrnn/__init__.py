"""Fast, functional recurrent networks for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrnn import activations, graph
from jaxrnn._model import (
    Cell,
    Container,
    Context,
    Ending,
    Layer,
    LinearCell,
    Node,
    Param,
    Sublayer,
    Wiring,
    sublayers,
)
from jaxrnn._model.functions import apply, init, initial_state, last_output, output_lengths, step
from jaxrnn.batching import batches
from jaxrnn.cells import basicLSTMCell, gruCell, gruCellBp, gruCellFused, gruCellFusedBp
from jaxrnn.graph.model import Graph
from jaxrnn.layers.affine import Affine
from jaxrnn.layers.conv_lstm import ConvLSTM
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm, RMSNorm
from jaxrnn.layers.masking import Masking, SkipMasked
from jaxrnn.layers.memories import MLSTM, GatedDeltaNet, Mamba2
from jaxrnn.layers.parallel import LRU, RGLRU, MinGRU, MinLSTM
from jaxrnn.layers.pooling import Pool, Pool1D, Repeat
from jaxrnn.layers.recurrent import GRU, LSTM, Elman, LSTMState
from jaxrnn.layers.slstm import SLSTM, SLSTMState
from jaxrnn.layers.stochastic import Dropout, WeightDrop, Zoneout
from jaxrnn.layers.tied import Tied
from jaxrnn.layers.wrapper import Frozen, Wrapper
from jaxrnn.linear import linear_scan
from jaxrnn.matrix import matrix_scan
from jaxrnn.padding import pad_sequences, sequence_mask
from jaxrnn.scan import gruTimeLoop, gruTimeLoopBp, time_loop
from jaxrnn.stack import Bidirectional, Residual, Reverse, Stack, multiRNNCell

# isort: split
# The tools come after the layers, since storage lists those that exist.
from jaxrnn.casting import cast
from jaxrnn.forecasting import rollout
from jaxrnn.generation import Beams, Generated, beam_search, generate
from jaxrnn.storage import load, load_metadata, save

if TYPE_CHECKING:
    from jaxrnn import analysis, interop, online, summaries, testing
    from jaxrnn.compiled import Compiled, compile
    from jaxrnn.freezing import freeze
    from jaxrnn.summaries.measure import summary
else:
    # A program that only trains or runs a model need not wait for these to be imported.
    def __getattr__(name: str) -> Any:
        if name in ("analysis", "interop", "online", "summaries", "testing"):
            return importlib.import_module(f"jaxrnn.{name}")
        modules = {"freeze": "freezing", "summary": "summaries.measure"}
        if module := (modules | dict.fromkeys(("compile", "Compiled"), "compiled")).get(name):
            return getattr(importlib.import_module(f"jaxrnn.{module}"), name)
        raise AttributeError(f"module 'jaxrnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "MLSTM",
    "RGLRU",
    "SLSTM",
    "Affine",
    "Beams",
    "Bidirectional",
    "Cell",
    "Compiled",
    "Container",
    "Context",
    "Conv1D",
    "ConvLSTM",
    "Dense",
    "Dropout",
    "Elman",
    "Embedding",
    "Ending",
    "Frozen",
    "GatedDeltaNet",
    "Generated",
    "Graph",
    "LSTMState",
    "Layer",
    "LayerNorm",
    "LinearCell",
    "Mamba2",
    "Masking",
    "MinGRU",
    "MinLSTM",
    "Node",
    "Param",
    "Pool",
    "Pool1D",
    "RMSNorm",
    "Repeat",
    "Residual",
    "Reverse",
    "SLSTMState",
    "SkipMasked",
    "Stack",
    "Sublayer",
    "Tied",
    "WeightDrop",
    "Wiring",
    "Wrapper",
    "Zoneout",
    "activations",
    "analysis",
    "apply",
    "basicLSTMCell",
    "batches",
    "beam_search",
    "cast",
    "compile",
    "freeze",
    "generate",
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
    "linear_scan",
    "load",
    "load_metadata",
    "matrix_scan",
    "multiRNNCell",
    "online",
    "output_lengths",
    "pad_sequences",
    "rollout",
    "save",
    "sequence_mask",
    "step",
    "sublayers",
    "summaries",
    "summary",
    "testing",
    "time_loop",
]
