"""Recurrent networks to and from other libraries. Each is imported only when it is needed."""

from jaxrnn.interop.mlcompute import from_mlcompute
from jaxrnn.interop.states import state_from, state_to

__all__ = ["from_mlcompute", "state_from", "state_to"]
