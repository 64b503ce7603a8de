"""The compiler: from expressions over one row of a batch to machine code for a whole loop.

It knows nothing of jaxprs or derivatives. `jaxrnn._loop.kernel` translates a step into its input.

What is computed. These files import none of the others:

    errors         how a step is rejected
    expressions    the IR: typed expressions over affine indices, and the arrays that hold them
    tensors        slices, reshapes and element-wise operations, which build the IR
    reductions     the same for reductions, running sums and matmuls
    lookups        the same for gathers and scatters

When it is computed, on any machine:

    stages         what runs before, during and after a tile's loop over time steps
    printer        the IR as text, before and after scheduling

Generating code:

    builder        writing LLVM IR with Python's operators
    machine        describing the CPU, and compiling with llvmlite
    functions      the transcendental functions on vectors
    elementwise    all the element-wise operations on vectors
    loop_nests     choosing a map's vector axis and the order of its loops
    maps           the fused loops that run at one position
    int8           quantizing a matmul's operands, and the dot products of bytes
    gemm           matrix multiplication, and packing the weights for it
    memory         which buffer holds each value
    thread_groups  sharing the work on the same rows among several threads
    tiles          running the stages on a tile
    driver         the driver loop, which assigns rows to threads and fills the tiles

Running it:

    sizing         how many threads a call gets, and when XLA would be faster
    ffi            calling generated code from XLA, on XLA's thread pool
    calls          converting JAX's arrays to and from the kernel's layout

Running it without XLA, for `jaxrnn.compiled`:

    weights        arrays that are known while compiling, which are packed or quantized once
    direct         calling a kernel on NumPy's arrays, on threads of its own
    streams        a loop over one row's steps, with no tiles or threads, for the least latency
    targets        describing another machine, and writing an object file

The terms that these files share:

    row            one sequence of the batch
    position       one row at one time step that is not masked
    tile           the positions that pass through the stages together
    job            what one thread runs in one call
    thread group   the jobs that work on the same rows; usually there is just one
    partition      the rows that one thread group takes from one row group
    row group      the rows that use the same matrices; `vmap` over weights makes several
"""
