"""One module per library. Each has `build(workload) -> Runner | None`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Runner(NamedTuple):
    infer: Callable[[], Any]  # all outputs, zero in the padding
    train: Callable[[], Any] | None = None  # the weights' gradient of the outputs' squared sum
    convert: Callable[[Any], Any] | None = None  # jaxrnn's params, laid out like that gradient


def jax_runner(forward: Callable[..., Any], convert: Callable[[Any], Any], workload: Any) -> Runner:
    """For `forward(params, xs, lengths)`, whose arguments are all traced."""
    arguments = jax.device_put((convert(workload.params), workload.xs, workload.lengths))
    infer = jax.jit(forward)
    train = jax.jit(jax.grad(lambda *arguments: (forward(*arguments) ** 2).sum()))
    return Runner(
        lambda: jax.block_until_ready(infer(*arguments)),
        lambda: jax.block_until_ready(train(*arguments)),
        convert,
    )
