"""Gradients through all earlier steps, found one step at a time, in memory that does not grow."""

from jaxrnn.online.learning import Carry, init, step

__all__ = ["Carry", "init", "step"]
