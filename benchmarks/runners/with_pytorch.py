"""`torch.nn.LSTM` and `GRU`: oneDNN on a CPU, cuDNN on a GPU, and packed sequences if ragged."""

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.runners import Runner
from benchmarks.workloads import Workload


def build(workload: Workload) -> Runner | None:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    torch.backends.cudnn.allow_tf32 = False  # full float32, as JAX is set to
    sizes = workload.inputs, workload.hidden, 1 + workload.ragged
    module = getattr(torch.nn, workload.kind)(*sizes, bidirectional=workload.ragged)

    def convert(params):
        tensors = {}
        for k, directions in enumerate(workload.by_layer(params)):
            for suffix, p in zip((f"_l{k}", f"_l{k}_reverse"), directions, strict=False):
                b_n = p.get("b_n", p["b"][:0])
                tensors["weight_ih" + suffix], tensors["weight_hh" + suffix] = (
                    p["w_x"].T,
                    p["w_h"].T,
                )
                tensors["bias_ih" + suffix] = p["b"]
                tensors["bias_hh" + suffix] = np.pad(b_n, (len(p["b"]) - len(b_n), 0))
        return tensors

    module.load_state_dict({k: torch.tensor(v) for k, v in convert(workload.params).items()})
    module.to(device, getattr(torch, workload.dtype))
    xs, weights = torch.tensor(workload.xs, device=device), dict(module.named_parameters())

    def forward():
        if workload.lengths is None:
            return module(xs)[0]
        return module(pack_padded_sequence(xs, workload.lengths, enforce_sorted=False))[0]

    def finished(result):
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    @torch.inference_mode()
    def infer():
        ys = forward()
        return finished(pad_packed_sequence(ys, total_length=len(xs))[0] if workload.ragged else ys)

    def train():
        ys = forward().data if workload.ragged else forward()
        gradients = torch.autograd.grad((ys**2).sum(), list(weights.values()))
        return finished(dict(zip(weights, gradients, strict=True)))

    return Runner(infer, train, convert)
