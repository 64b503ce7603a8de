"""To a PyTorch module."""

from typing import Any

from jaxrnn._extras import require
from jaxrnn._types import PyTree
from jaxrnn.interop._program import Program
from jaxrnn.layers.base import Layer


def to_torch(model: Layer, params: PyTree) -> Any:
    """Returns a PyTorch module, in eval mode, that computes what `apply` does without a key.

    A model that one `nn.LSTM`, `nn.GRU` or `nn.RNN` can express becomes that. Any other that
    `to_onnx` covers becomes a module with `forward(xs, state=None, lengths=None)`. Either takes
    time-major `xs` and returns `(ys, state)`, with the state as `state_to("torch", ...)` gives it.
    What PyTorch's cells lack, such as `peepholes`, raises `ValueError`.

    Example:
        >>> import jaxrnn as rnn
        >>> model = rnn.Stack([rnn.Bidirectional(rnn.GRU(8))] * 2)
        >>> to_torch(model, rnn.init(model, jax.random.key(0), jnp.ones((5, 3))))
        GRU(3, 8, num_layers=2, bidirectional=True)
    """
    require("torch")
    from jaxrnn.interop.torch._modules import build  # not sooner, since it imports PyTorch

    return build(Program(model, params, "PyTorch")).eval()
