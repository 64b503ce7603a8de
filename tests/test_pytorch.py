"""Outputs, states and gradients against real PyTorch, in float64."""

import os

import jax
import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn as rnn

if os.environ.get("JAXRNN_REQUIRE_TORCH"):
    import torch
else:
    torch = pytest.importorskip("torch")

T, B, N, H = 6, 3, 4, 5


def to_params(tensors, kind, suffix):
    """One direction of one layer, from PyTorch's parameters."""
    w_x, w_h, b_x, b_h = (
        tensors[n + suffix] for n in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    params = {"w_x": w_x.T, "w_h": w_h.T, "b": b_x + b_h}
    if kind == "GRU":
        params |= {"b": b_x + b_h * np.repeat([1.0, 1.0, 0.0], H), "b_n": b_h[2 * H :]}
    if "weight_hr" + suffix in tensors:
        params["w_p"] = tensors["weight_hr" + suffix].T
    return params


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("lengths", [None, [4, 6, 1]], ids=["full", "packed"])
@pytest.mark.parametrize(("depth", "directions"), [(1, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize(
    ("kind", "options", "cell"),
    [
        ("LSTM", {}, rnn.LSTM(H)),
        ("LSTM", {"proj_size": 2}, rnn.LSTM(H, projection_size=2)),
        ("GRU", {}, rnn.GRU(H)),
        ("RNN", {"nonlinearity": "relu"}, rnn.Elman(H, activation="relu")),
    ],
    ids=["lstm", "projected", "gru", "elman"],
)
def test_matches_pytorch(kind, options, cell, depth, directions, lengths):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(N, H, depth, bidirectional=directions == 2, **options).double()
    widths = [options.get("proj_size", H), H][: 2 if kind == "LSTM" else 1]
    xs = normal(T, B, N)
    starts = [normal(depth * directions, B, width, seed=i) for i, width in enumerate(widths)]
    weights = normal(T, B, directions * widths[0], seed=5)

    their_xs, *their_starts = (torch.tensor(a, requires_grad=True) for a in (xs, *starts))
    packing = torch.nn.utils.rnn
    fed = (
        packing.pack_padded_sequence(their_xs, lengths, enforce_sorted=False)
        if lengths
        else their_xs
    )
    ys, ends = module(fed, tuple(their_starts) if kind == "LSTM" else their_starts[0])
    ys = packing.pad_packed_sequence(ys)[0] if lengths else ys
    ends = list(ends) if kind == "LSTM" else [ends]
    ((ys * torch.tensor(weights)).sum() + sum((end**2).sum() for end in ends)).backward()

    model = rnn.Stack([cell if directions == 1 else rnn.Bidirectional(cell)] * depth)

    def per_cell(make):
        if directions == 1:
            return {str(k): make(k, f"_l{k}") for k in range(depth)}
        return {
            str(k): {
                "forward": make(2 * k, f"_l{k}"),
                "backward": make(2 * k + 1, f"_l{k}_reverse"),
            }
            for k in range(depth)
        }

    def loss(tensors, xs, starts):
        params = per_cell(lambda _, suffix: to_params(tensors, kind, suffix))
        state = per_cell(lambda i, _: as_state(starts, i))
        state, ys = rnn.apply(model, params, xs, state=state, lengths=lengths)
        return (ys * weights).sum() + sum((s**2).sum() for s in jax.tree.leaves(state)), (state, ys)

    def as_state(stacked, i):
        return rnn.LSTMState(stacked[0][i], stacked[1][i]) if kind == "LSTM" else stacked[0][i]

    tensors = {name: p.detach().numpy() for name, p in module.named_parameters()}
    gradients, results = jax.grad(loss, (0, 1, 2), has_aux=True)(tensors, xs, starts)

    ends = [end.detach().numpy() for end in ends]
    assert_close(results, (per_cell(lambda i, _: as_state(ends, i)), ys.detach().numpy()))
    their_gradients = {name: p.grad.numpy() for name, p in module.named_parameters()}
    assert_close(
        gradients, (their_gradients, their_xs.grad.numpy(), [s.grad.numpy() for s in their_starts])
    )
