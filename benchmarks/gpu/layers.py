"""Models that together cover every built-in layer, for inputs of `WIDTH` features."""

import jax.numpy as jnp

import jaxrnn as rnn
from jaxrnn import graph

WIDTH = 128


def as_id(x):
    return x.argmax(keepdims=True)


# `tests/reference.py` has the equations of these.
WITH_EQUATIONS = {
    "LSTM": rnn.LSTM(WIDTH),
    "GRU": rnn.GRU(WIDTH),
    "LSTM, all options": rnn.LSTM(
        WIDTH, peepholes=True, projection_size=WIDTH // 2, cell_clip=3.0, layer_norm=True
    ),
    "GRU, reset before": rnn.GRU(WIDTH, reset_after=False),
    "Elman": rnn.Elman(WIDTH),
    "Zoneout": rnn.Zoneout(rnn.LSTM(WIDTH), 0.1),
    "SLSTM": rnn.SLSTM(WIDTH, num_heads=4),
    "ConvLSTM": rnn.Stack(
        [graph.Reshape((WIDTH // 8, 8)), rnn.ConvLSTM(8, (3,)), graph.Reshape((WIDTH,))]
    ),
    "MinGRU": rnn.MinGRU(WIDTH),
    "MinLSTM": rnn.MinLSTM(WIDTH),
    "LRU": rnn.LRU(WIDTH),
    "RGLRU": rnn.RGLRU(WIDTH, num_heads=4),
    "GatedDeltaNet": rnn.GatedDeltaNet(2, 64, 64),
    "Mamba2": rnn.Mamba2(2, 64, 64),
    "MLSTM": rnn.MLSTM(2, 64, 64),
    "Bidirectional": rnn.Stack(
        [rnn.Residual(rnn.Reverse(rnn.Elman(WIDTH))), rnn.Bidirectional(rnn.GRU(WIDTH))]
    ),
    "Feed-forward": rnn.Stack(
        [rnn.Conv1D(WIDTH, 4), rnn.LayerNorm(), rnn.Dropout(0.1), rnn.Dense(WIDTH), rnn.RMSNorm()]
    ),
}
_NODES = {
    "id": (graph.Function(as_id), "input"),
    "token": (graph.Reshape(()), "id"),
    "tied": (rnn.Tied(rnn.Embedding(WIDTH, WIDTH), rnn.WeightDrop(rnn.GRU(WIDTH), 0.1)), "token"),
    "picked": (graph.Gather(), "tied", "id"),
    "put": (graph.Scatter(), "input", "id", "picked"),
    "either": (graph.Conditional(rnn.Wrapper(rnn.Elman(WIDTH)), graph.Identity()), "id", "put"),
    "square": (graph.Reshape((8, WIDTH // 8)), "either"),
    "turned": (graph.Transpose((1, 0)), "square"),
    "flat": (graph.Reshape((WIDTH,)), "turned"),
    "halves": (graph.Split([WIDTH // 2] * 2), "flat"),
    "bent": (graph.Activation("silu"), "halves[0]"),
    "gated": (graph.Multiply(), "bent", "halves[1]"),
    "joined": (graph.Concatenate(), "gated", "bent"),
    "gain": (graph.Constant("gain"), "input"),
    "sum": (graph.Add(), "joined", "tied", "gain"),
    "chosen": (graph.Select(), "id", "sum", "input"),
}
MODELS = WITH_EQUATIONS | {
    "Graph nodes": rnn.Graph(_NODES, output="chosen"),
    "Own mask": rnn.Stack(
        [rnn.Masking(), rnn.SkipMasked(rnn.GRU(WIDTH)), rnn.Frozen(rnn.Affine(), ["scale"])]
    ),
    "New time axis": rnn.Stack(
        [rnn.Conv1D(WIDTH, 3, stride=2), rnn.Pool1D("mean", 2), rnn.Repeat(rnn.Pool("mean"), 4)]
    ),
}


def outputs(name, params, xs, reset=None, **options):
    """A model's outputs. One that changes the time axis cannot take resets."""
    reset = None if name == "New time axis" else reset
    constants = {"gain": jnp.ones_like(xs[0])}
    return rnn.apply(MODELS[name], params, xs, reset=reset, constants=constants, **options)[1]


def new_params(name, key, xs):
    return rnn.init(MODELS[name], key, xs, constants={"gain": jnp.ones_like(xs[0])})
