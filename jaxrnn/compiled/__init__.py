"""`compile`: a model with fixed weights as machine code, which runs without JAX.

It starts from the graphs of `jaxrnn._inference`. Each file imports only from those above it:

    _grouping     dividing a graph into kernels, and operations that are left to NumPy
    _translation  a group of operations in the compiler's IR
    _plan         the kernels and NumPy's operations, ready to run in order
    _states       how a state is stored
    _arguments    checking a call's arrays
    _sequences    running `apply` and `last_output` by plans
    _steps        the whole step as one function, for short calls
    _export       the header and the object file
    model         `compile`, and what it returns
"""

from jaxrnn.compiled.model import Compiled, compile

__all__ = ["Compiled", "compile"]
