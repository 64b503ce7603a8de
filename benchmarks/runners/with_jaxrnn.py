"""jaxrnn, with default arguments."""

import jaxrnn as rnn
from benchmarks.runners import Runner, jax_runner
from benchmarks.workloads import Workload


def build(workload: Workload) -> Runner:
    def forward(params, xs, lengths):
        return rnn.apply(workload.model, params, xs, lengths=lengths)[1]

    return jax_runner(forward, lambda params: params, workload)
