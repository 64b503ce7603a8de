"""The tuned loop: `lax.scan`, rearranged around a step's matrix products.

What a loop is:

    plain        its meaning: `lax.scan`, with optional checkpoints
    carry        tracing the step, and giving the state the type that the step returns
    program      the step as a list of operations, of which any part can be run
    sites        where the step multiplies by its weights
    loop         a program with its settings

How it runs:

    forward      input products before a tile of steps; a tape of states and sites' results
    backward     the state's cotangent in the loop; the weights' after each tile
    strategy     every choice that affects speed and not results, each with its reason
    tiles        walking over time, reading and writing buffers in place
    products     laying out a site's products for the backend
    one_kernel   compiling a tiny loop to one function

How JAX sees it:

    entry        one primitive, whose `vmap` maps the step
    derivatives  a tuned first gradient, and the plain loop for every other derivative
    lowering     choosing strategies only when the platform is known
"""

from jaxrnn._loop.entry import scan
from jaxrnn._loop.plain import Settings

__all__ = ["Settings", "scan"]
