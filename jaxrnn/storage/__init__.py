"""A model and its params in one safetensors file."""

from jaxrnn.storage.files import load, save

__all__ = ["load", "save"]
