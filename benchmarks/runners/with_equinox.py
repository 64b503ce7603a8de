"""Equinox's cells under `vmap` and `lax.scan`. Equinox has no layer for padded sequences."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.runners import Runner, jax_runner
from benchmarks.workloads import Workload


def build(workload: Workload) -> Runner | None:
    if workload.ragged:
        return None
    is_lstm = workload.kind == "LSTM"
    cell_type = eqx.nn.LSTMCell if is_lstm else eqx.nn.GRUCell
    blank = cell_type(workload.inputs, workload.hidden, key=jax.random.key(0))

    def convert(p):
        weights = p["w_x"].T.copy(), p["w_h"].T.copy(), p["b"]
        cell = eqx.tree_at(lambda c: (c.weight_ih, c.weight_hh, c.bias), blank, weights)
        return cell if is_lstm else eqx.tree_at(lambda c: c.bias_n, cell, p["b_n"])

    def forward(cell, xs, _):
        def step(state, x):
            state = jax.vmap(cell)(x, state)
            return state, state[0] if is_lstm else state

        zeros = jnp.zeros((workload.batch, workload.hidden))
        return jax.lax.scan(step, (zeros, zeros) if is_lstm else zeros, xs)[1]

    return jax_runner(forward, convert, workload)
