"""The models of the files in `data/format_1` and `format_2`, which every later release must load.

Those files are never written again. A new cell gets an entry by itself, and any other layer needs
one here. `make pins` writes the files that are missing, with the outputs that go with them.
"""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from support import cells_missing_from, random_params

import jaxrnn as rnn
from jaxrnn import graph

FOLDER = pathlib.Path(__file__).parent / "data" / "format_1"
BUNDLE_FOLDER = FOLDER.with_name("format_2")


@dataclasses.dataclass(frozen=True)
class Leaky(rnn.Cell):
    rates: tuple[float, ...]

    def init(self, key, x, ctx):
        return {"gains": [jnp.ones(()), (jnp.ones((1, len(self.rates))),)], "nothing": None}

    def initial_state(self, params, x, ctx):
        return jnp.zeros_like(x)

    def step(self, params, h, x, ctx):
        h = jnp.array([self.rates]) * h * params["gains"][1][0] + params["gains"][0] * x
        return h, h


def cube(x):
    return x**3


FLOATS = np.sin(np.arange(24, dtype=np.float32)).reshape(4, 2, 3)
IDS = np.arange(8).reshape(4, 2) % 3
OPTIONS = {"lengths": [4, 2], "constants": {"on": True, "row": FLOATS[1]}}
CUSTOM = [Leaky, cube]
SAVED = {
    "sequential": (
        rnn.Stack(
            {
                "z/words": rnn.Embedding(3, 3),
                "a.lstm": rnn.LSTM(
                    3,
                    peepholes="all",
                    projection_size=2,
                    cell_clip=0.9,
                    layer_norm=True,
                    gate_activations=[("hard_sigmoid", 0.2, 0.5), "sigmoid", jnp.tanh, "sigmoid"],
                    output_activation=("clamp", -np.inf, 0.5),
                ),
                "both": rnn.Bidirectional(rnn.GRU(2), rnn.GRU(2, reset_after=False), merge="mean"),
                "back": rnn.Residual(rnn.Reverse(rnn.Zoneout(rnn.Elman(2, bias=False), 0.1))),
                "drop": rnn.Dropout(0.25, variational=True),
                "norm": rnn.LayerNorm(),
                "head": rnn.Dense(2, activation=jax.nn.silu),
            }
        ),
        IDS,
    ),
    "graph": (
        rnn.Graph(
            {
                "rnn": (rnn.GRU(4), "x"),
                "twin": ("rnn", "x"),
                "square": (graph.Reshape((2, 2)), "rnn"),
                "turned": (graph.Transpose((1, 0)), "square"),
                "parts": (graph.Split([1, 3]), "twin"),
                "sum": (graph.Add(), "parts[0]", "x"),
                "product": (graph.Multiply(), "parts[1]", "sum"),
                "chosen": (graph.Select(), "ids", "product", "x"),
                "taken": (graph.Gather(), "chosen", "ids"),
                "put": (graph.Scatter(mode="sum"), "x", "ids", "taken"),
                "by_row": (graph.Conditional(rnn.Elman(3), graph.Identity()), "ids", "put"),
                "by_call": (graph.Conditional(rnn.Dense(3), constant="on"), "by_row"),
                "joined": (graph.Concatenate(), "by_call", "x"),
            },
            output={"y": "joined", "others": ("turned", "taken")},
        ),
        {"x": FLOATS, "ids": IDS},
    ),
    "newer_cells": (
        rnn.Stack([rnn.MinGRU(2), rnn.MinLSTM(2, method="parallel"), rnn.LRU(2), rnn.SLSTM(4, 2)]),
        FLOATS,
    ),
    "clipped": (rnn.Elman(2, activation=rnn.activations.Clipped("tanh", 0.5)), FLOATS),
    "custom": (rnn.Stack([Leaky((0.1, 0.5, 0.9)), graph.Function(cube)]), FLOATS),
    "bfloat16": (rnn.LSTM(2), FLOATS),
    "memories": (
        rnn.Stack(
            [
                rnn.GatedDeltaNet(2, 2, 3, negative_eigenvalues=True, num_key_heads=1),
                rnn.RMSNorm(epsilon=0.1),
                rnn.Mamba2(2, 2, 3, num_groups=2, bias=True, dt_limits=(0.6, np.inf)),
                rnn.MLSTM(2, 2, 3),
                rnn.RGLRU(4, num_heads=2),
                rnn.RGLRU(4),
                rnn.Conv1D(4, 3, stride=2, groups=2, padding=(1, 2), activation="silu"),
                rnn.LayerNorm(epsilon=0.1),
                graph.Reshape((2, 2, 1)),
                rnn.ConvLSTM(1, 2),
            ]
        ),
        FLOATS,
    ),
    "language_model": (
        rnn.Tied(rnn.Embedding(3, 2), rnn.WeightDrop(rnn.GRU(2), 0.5, names=("w_h", "w_x"))),
        IDS,
    ),
    "pooling": (
        rnn.Graph(
            {
                "short": (rnn.Pool1D("max", 2, stride=1), "input"),
                "code": (rnn.Repeat(rnn.Pool("mean"), 2), "short"),
                "row": (graph.Constant("row"), "code"),
                "least": (graph.Function(jnp.minimum), "code", "row"),
                "bent": (graph.Activation(("elu", 0.5)), "least"),
            },
            output="bent",
        ),
        FLOATS,
    ),
    "masking": (
        rnn.Stack([rnn.Masking(0), rnn.SkipMasked(rnn.LSTM(2)), rnn.Affine()]),
        FLOATS * (IDS[..., None] > 0),
    ),
    "frozen": (rnn.Stack([rnn.Frozen(rnn.GRU(2)), rnn.Frozen(rnn.Dense(2), ["b"])]), FLOATS),
    "wrapper": (rnn.Wrapper(rnn.Elman(2)), FLOATS),
}
SAVED |= {name: (kind(2), FLOATS) for name, kind in cells_missing_from(SAVED).items()}


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 8


# Format 2 adds no layer, so its files are compared with these models, params and metadata.
DENSE = {"w": counting(3, 2), "b": counting(2)}
BUNDLES = {
    "models": (
        {"head": rnn.Dense(2), "parts": {"own": graph.Function(cube), "a/b": rnn.Dense(2)}},
        {
            "head": DENSE,
            "parts": {"own": {}, "a/b": DENSE, "ids": IDS.astype(np.int32)},
            "crf": {"transitions": counting(3, 3)},
        },
        {"words": ["the", "名", "\udc80"], "scaler": {"mean": 0.1, "n": 2**70}, "on": [True, None]},
    ),
    "beside_a_container": (rnn.Stack([rnn.Dense(2)]), {"0": DENSE, "h0": counting(2)}, None),
    "beside_a_layer": (rnn.Dense(2), DENSE | {"scaler": {"mean": counting(3)}}, None),
    "only_metadata": (rnn.Dense(2), DENSE, "a note"),
}


def outputs(model, params, xs):
    state, ys = rnn.apply(model, params, xs, **OPTIONS)
    if model == SAVED["pooling"][0]:  # its stored outputs have no count of pending steps
        del state["short"]
    results = jax.tree.leaves((state, ys))
    return [np.asarray(y.real, float) for y in results]


if __name__ == "__main__":
    for name, (model, xs) in SAVED.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            dtype = jnp.bfloat16 if name == "bfloat16" else jnp.float32
            params = random_params(model, xs, dtype=dtype, constants=OPTIONS["constants"])
            rnn.save(path, model, params)
            values = np.concatenate([y.ravel() for y in outputs(model, params, xs)])
            np.savetxt(path.with_suffix(".txt"), values[None], "%.7g")
    for name, (model, params, metadata) in BUNDLES.items():
        if not (path := BUNDLE_FOLDER / f"{name}.safetensors").exists():
            rnn.save(path, model, params, metadata=metadata)
