"""Exports a model as a PyTorch module."""

from typing import Any

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn._model import Layer
from jaxrnn.interop._inputs import exported


def to_torch(model: Layer, params: PyTree) -> Any:
    """Exports a PyTorch module, in eval mode, that computes what `apply` does without a key.

    If a single `nn.LSTM`, `nn.GRU` or `nn.RNN` can express the model, that is what you get, and it
    takes padded batches as a `PackedSequence`. Any other model becomes a module with
    `forward(xs, state=None, lengths=None)`, which needs jaxrnn installed to run.

    Args:
        model: a stack or graph of `LSTM`, `GRU`, `Elman`, `Dense`, `Embedding`, `LayerNorm` and
            `Dropout`, with the built-in wrappers and the nodes `Split`, `Concatenate`, `Add` and
            `Multiply`.
        params: its params. The module is float32, so half-precision params are cast to float32;
            call its `bfloat16()` or `half()` to convert back. In JAX's 64-bit mode, any float64
            param makes the module float64.

    Returns:
        A module on the CPU from `xs [T, B, I]`, or token ids `[T, B]`, to `(ys, state)`, with
            `ys [T, B, O]` and the state as `state_to("torch", ...)` gives it.

    Raises:
        ValueError: for any other layer, and for options that PyTorch's cells lack, such as
            `peepholes`. The error names the layer and the setting.

    Examples:
        >>> model = rnn.Stack([rnn.Bidirectional(rnn.GRU(8))] * 2)
        >>> rnn.interop.to_torch(model, rnn.init(model, jax.random.key(0), jnp.ones((5, 3))))
        GRU(3, 8, num_layers=2, bidirectional=True)
    """
    require("torch")
    from jaxrnn.interop.torch._modules import build  # imported late, since it imports PyTorch

    return build(model, *exported(model, params)).eval()
