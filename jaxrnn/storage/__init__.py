"""Models, their params and their metadata in one safetensors file."""

from jaxrnn.storage._migration import open_old_pickles
from jaxrnn.storage.files import load, load_metadata, save

open_old_pickles()

__all__ = ["load", "load_metadata", "save"]
