"""The tuned loop: `lax.scan`, rearranged around a step's matrix products.

Read it in this order:

    carry       trace the step, and give the state the type that the step returns
    plain       what the loop means: `lax.scan`, with optional checkpoints
    program     the step as a list of operations, of which any part can be run
    sites       where the step multiplies by its weights
    loop        a program and its settings: all that a compiled loop depends on
    strategy    every choice that affects speed and not results, each with its reason
    tiles       walking over time, a tile of steps at once
    products    one site's products, laid out for the backend
    forward     input products before a tile; keep only states and sites' results
    backward    the state's cotangent in the loop; the weights' after each tile
    primitives  how `jvp`, `vmap` and transposition see all of this
"""

from jaxrnn._loop.primitives import scan

__all__ = ["scan"]
