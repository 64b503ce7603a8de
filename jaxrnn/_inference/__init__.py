"""A model with fixed weights as a flat graph of operations, for `compile` and `to_onnx`.

The model is traced by the code that runs it in `apply`, with symbols for the numbers of steps and
rows. No file here knows how a layer computes. Each imports only from those above it:

    sizes        symbolic sizes, and their values in a call
    numpy_rules  operations in NumPy: for constants, and for moving data along time
    rewriting    operations that are taken in another form, such as a convolution
    graph        a jaxpr as a flat list of operations, with everything constant computed
    tracing      the graphs of a model: over sequences, and for one step of one row
"""
