"""What a file may name without the caller's help. Entries may be added, but never changed."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn import activations, graph, stack
from jaxrnn.graph.model import Graph
from jaxrnn.layers import feedforward, parallel, recurrent, slstm, stochastic

LAYERS: dict[str, type] = {
    layer.__name__: layer
    for layer in (
        *(recurrent.LSTM, recurrent.GRU, recurrent.Elman),
        *(parallel.MinGRU, parallel.MinLSTM, parallel.LRU, slstm.SLSTM),
        *(feedforward.Dense, feedforward.Embedding, feedforward.LayerNorm),
        *(stochastic.Dropout, stochastic.Zoneout),
        *(stack.Stack, stack.Reverse, stack.Residual, stack.Bidirectional, Graph),
        activations.Clipped,  # no layer, but described as one is
        *(getattr(graph, name) for name in graph.__all__),
    )
}

_FROM_NN = (
    *("celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_swish", "hard_tanh", "leaky_relu"),
    *("log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("soft_sign", "softmax", "softplus"),
)
_FROM_NUMPY = "abs", "exp", "sin", "tanh", "bfloat16", "float16", "float32", "float64"
FROM_JAX: dict[str, Any] = {f"jax.nn.{name}": getattr(jax.nn, name) for name in _FROM_NN} | {
    f"jax.numpy.{name}": getattr(jnp, name) for name in _FROM_NUMPY
}
