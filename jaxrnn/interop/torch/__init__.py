"""PyTorch's recurrent modules, state dicts and checkpoints."""

from jaxrnn.interop.torch.reading import from_torch
from jaxrnn.interop.torch.writing import to_torch

__all__ = ["from_torch", "to_torch"]
