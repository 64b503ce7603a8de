"""The back end that takes every loop: `lax.scan`, rearranged around a step's matrix products.

forward_pass    input products before a tile of steps, and the tape
backward_pass   the state's cotangent in the loop; the weights' after each tile
strategy        every choice that affects speed and not results, each with its reason
steps           walking over the steps of a tile
products        laying out a site's products for the platform
"""

from jaxrnn._loop.xla.backward_pass import backward
from jaxrnn._loop.xla.forward_pass import forward

__all__ = ["backward", "forward"]
