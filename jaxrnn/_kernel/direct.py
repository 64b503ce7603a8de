"""Calls a kernel on NumPy's arrays, without XLA.

A call starts its own threads and joins them. So there is no pool that a fork could break, that
calls from other threads would wait for, or that could outlive the code.
"""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrnn._kernel import machine, sizing
from jaxrnn._kernel.builder import (
    BYTE,
    INDEX,
    INT,
    POINTER,
    Builder,
    Function,
    Machine,
    Pointer,
    Value,
)
from jaxrnn._kernel.driver import Driver
from jaxrnn._kernel.expressions import Buffer, Results
from jaxrnn._kernel.memory import Extra, Memory, Sizes
from jaxrnn._kernel.stages import all_of, matrix_bytes, schedule
from jaxrnn._kernel.weights import ALIGNMENT, Weights

_SIZES = struct.Struct(f"{len(Sizes._fields)}i")
_FLUSH_X86, _FLUSH_ARM = 0x8040, 1 << 24  # the bits of MXCSR and of FPCR
_HAS_PTHREADS = os.name == "posix"
# The words that describe one job to its thread.
_BODY, _BUFFERS, _JOBS, _NUMBER, _FUNCTION, _WORDS = range(6)


class DirectKernel:
    """A loop that makes the writes in `results`, for any numbers of steps and rows."""

    def __init__(
        self, results: Results, mask: Buffer | None, weights: Weights, library: machine.Library
    ):
        stages = schedule(results, ())
        memory = Memory(stages, weights.machine, mask, sizing.needs_thread_groups(stages))
        self.matrix_bytes, self._sizer = matrix_bytes(all_of(stages)), sizing.Sizer(stages, memory)
        self._weights, self._library = weights.read_by(memory), library
        self.buffers = [buffer for buffer in memory.buffers if buffer not in self._weights]
        # The code does not hold the weights' addresses, so that equal layers can share it.
        addresses = [array.ctypes.data for array in self._weights.values()]
        self._addresses = np.array(addresses, np.uintp).tobytes()
        entry = _entry(Driver(stages, memory).write(), memory, list(self._weights), self.buffers)
        types: Any = ctypes.c_char_p, ctypes.c_char_p, *[ctypes.py_object] * len(self.buffers)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int, *types)(library.address_of(entry))

    def sizes(self, num_steps: int, num_rows: int, reverse: bool) -> bytes:
        if max(num_steps, num_rows) >= 2**31:
            raise ValueError("a compiled model takes fewer than 2**31 steps and rows")
        return _SIZES.pack(*self._sizer(1, num_rows, num_steps, reverse))

    def __call__(self, sizes: bytes, arrays: Sequence[np.ndarray]) -> None:
        """Takes a contiguous array of the right size for each of `buffers`. It releases the GIL."""
        if self._entry(sizes, self._addresses, *arrays):
            raise MemoryError("there is no memory left for a compiled model's scratch")


def data_of(array: Value) -> Value:
    """The address of a NumPy array's data, which in its C API follows the object's header.

    Asking NumPy for it from Python takes longer than a small model's step.
    """
    return Pointer((Pointer(array, BYTE) + object.__basicsize__).address, POINTER).load()


@contextlib.contextmanager
def scratch_memory(builder: Builder, num_bytes: Value | int) -> Iterator[Pointer]:
    """Aligned bytes from the heap. The function returns 1 if there are none."""
    allocated = builder.call("malloc", num_bytes + ALIGNMENT, like=builder.constant(0, POINTER))
    with builder.if_(allocated.equals(0)):
        builder.terminate("ret i32 1")
    yield Pointer(allocated, BYTE) + (-allocated.cast("ptrtoint", INDEX) & (ALIGNMENT - 1))
    builder.call("free", allocated)


def _entry(body: Function, memory: Memory, weights: list[Any], buffers: list[Buffer]) -> Function:
    """The function `(sizes, addresses of the weights, *arrays)`, which runs all the jobs."""
    builder = Builder(*[POINTER] * (2 + len(buffers)), returns=INT)
    packed, addresses, *arrays = builder.arguments
    numbers = range(len(Sizes._fields))
    sizes = Sizes(*((Pointer(packed, INT) + i).load().cast("sext", INDEX) for i in numbers))
    starts: dict[Any, Value] = dict(zip(buffers, map(data_of, arrays), strict=True))
    starts |= {key: (Pointer(addresses, POINTER) + i).load() for i, key in enumerate(weights)}
    keys, spans, end = memory.arguments + memory.results, {}, builder.index(0)
    for key in (key for key in Extra if key in keys):
        copies, height, width = memory.shape(key, sizes)
        spans[key] = end, (size := (copies * height * width * 4 + (ALIGNMENT - 1)) & -ALIGNMENT)
        end += size
    with scratch_memory(builder, end) as scratch:
        for key, (offset, size) in spans.items():
            starts[key] = (scratch + offset).address
            if key is Extra.WORK_COUNTERS:
                (scratch + offset).clear(size)
        table = Pointer(builder.allocate(f"[{1 + len(keys)} x ptr]"), POINTER)
        for place, address in enumerate([packed, *map(starts.__getitem__, keys)]):
            (table + place).store(address)
        job, run = Pointer(builder.allocate(f"[{_WORDS} x i64]"), INDEX), _run_job(memory.machine)
        words = builder.address_of(body), table.address, sizes.jobs, 0, builder.address_of(run)
        for word, value in enumerate(words):
            (job + word).store(value)
        builder.call(run, job, like=packed)
    return builder.finish("entry", memory.machine)


@contextlib.contextmanager
def flushing_subnormals(builder: Builder, target: Machine) -> Iterator[None]:
    """As XLA does. A state that decays through them would otherwise slow some processors down."""
    triple = machine.triple_of(target)
    if triple.startswith("x86_64"):
        word, bits = Pointer(builder.allocate(INT), INT), _FLUSH_X86
        builder.call("llvm.x86.sse.stmxcsr", word)
        before = word.load()

        def set_mode(mode: Any) -> None:
            word.store(mode)
            builder.call("llvm.x86.sse.ldmxcsr", word)

    elif triple.startswith(("aarch64", "arm64")):
        before, bits = builder.call("llvm.aarch64.get.fpcr", like=builder.index(0)), _FLUSH_ARM
        set_mode = functools.partial(builder.call, "llvm.aarch64.set.fpcr")
    else:
        yield
        return
    with builder.if_(is_off := ~(before & bits).equals(bits)):
        set_mode(before | bits)
    yield
    with builder.if_(is_off):
        set_mode(before)


@functools.cache
def _run_job(target: Machine) -> Function:
    """Job n starts the threads of jobs 2n + 1 and 2n + 2, or runs those itself if it cannot."""
    builder = Builder(POINTER, returns=POINTER)
    job, null = Pointer(builder.arguments[0], INDEX), builder.constant(0, POINTER)
    body, buffers, itself = (
        Pointer((job + word).address, POINTER).load() for word in (_BODY, _BUFFERS, _FUNCTION)
    )
    jobs, number, children = (job + _JOBS).load(), (job + _NUMBER).load(), []
    for side in 1, 2:
        child = Pointer(builder.allocate(f"[{_WORDS} x i64]"), INDEX)
        thread = Pointer(builder.allocate(POINTER), POINTER)
        error = Pointer(builder.allocate(INT), INT)
        with builder.if_(exists := number * 2 + side < jobs):
            child.copy_from(job, _WORDS)
            (child + _NUMBER).store(number * 2 + side)
            error.store(1)
            if _HAS_PTHREADS:
                arguments = thread, null, itself, child
                error.store(builder.call("pthread_create", *arguments, like=error.load()))
        children.append((exists, child, thread, error))
    with flushing_subnormals(builder, target):
        builder.call(body, buffers, number)
    for exists, child, thread, error in children:
        with builder.if_(exists):
            with builder.if_(~error.load().equals(0)):
                builder.call(itself, child, like=null)
            if _HAS_PTHREADS:
                with builder.if_(error.load().equals(0)):
                    builder.call("pthread_join", thread.load(), null, like=error.load())
    return builder.finish("run_job", target, is_generic=True)
