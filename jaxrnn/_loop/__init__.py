"""The tuned loop. It means `lax.scan` over the step, and a back end only makes that faster.

What a loop is:

    options       what the caller chose
    plain         its meaning: `lax.scan`, with optional checkpoints
    carry         tracing the step, and giving the state the type that the step returns
    program       the step as a list of operations, of which any part can be run
    custom_rules  the care that `custom_jvp` and `custom_vjp` need
    sites         where the step multiplies by its weights
    loop          a program with its settings, and what its gradient must keep

How it runs:

    backend       the interface of a back end
    passes        picking one, and checkpoints around it
    tiles         walking over time, a tile of steps at once
    xla/          the back end for every step and platform
    kernel/       the back end that generates machine code for a CPU

How JAX sees it:

    entry         one primitive, whose `vmap` maps the step
    derivatives   a tuned first gradient, and the plain loop for every other derivative
    lowering      choosing only when the platform is known
"""

from jaxrnn._loop.entry import scan
from jaxrnn._loop.options import BackendName, Options, Settings
from jaxrnn._loop.plain import untuned_scan, while_loop

__all__ = ["BackendName", "Options", "Settings", "scan", "untuned_scan", "while_loop"]
