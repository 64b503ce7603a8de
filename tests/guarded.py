"""Runs a kernel outside XLA, with a guard page on one side of each buffer."""

import concurrent.futures
import contextlib
import ctypes
import functools
import mmap

import jax
import numpy as np

from jaxrnn._kernel import direct, machine, streams, weights
from jaxrnn._kernel.builder import BYTE, POINTER, Pointer

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_GUARD = 2**20  # far more than any stride here, so that no access can jump over it


def guarded_copy(array, at_end, is_writable):
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD), np.uint8)
    start = _GUARD + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    assert _protect(memory.ctypes.data, len(memory), 0) == 0
    rights = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
    assert _protect(memory.ctypes.data + _GUARD, size, rights) == 0
    return copy


def poison(result):
    value = {"f": np.nan, "i": -(2**30), "b": True}[result.dtype.kind]
    return np.full(result.shape, value, result.dtype)


def guarded_call(body, sizes, arguments, results, aliases, is_long=False):
    """Stands in for `ffi.call`. Arguments are read-only, and results start as NaN.

    It runs twice: with the guard before each buffer and the jobs one by one from the last, as on a
    busy pool; and with the guard after each and all jobs at once. The two must agree to the bit.
    """
    job = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(machine.address_of(body))
    starts = {result: argument for argument, result in aliases.items()}

    def run(arrays, at_end):
        read = [guarded_copy(a, at_end, False) for a in (np.array(sizes, np.int32), *arrays)]
        written = [
            guarded_copy(arrays[starts[i]] if i in starts else poison(result), at_end, True)
            for i, result in enumerate(results)
        ]
        table = guarded_copy(np.array([a.ctypes.data for a in read + written]), at_end, False)
        with concurrent.futures.ThreadPoolExecutor(sizes[0] if at_end else 1) as pool:
            list(pool.map(functools.partial(job, table.ctypes.data), range(sizes[0])[::-1]))
        return [array.copy() for array in written]

    def run_twice(*arrays):
        first, second = (run(list(map(np.asarray, arrays)), at_end) for at_end in (False, True))
        assert [a.tobytes() for a in first] == [a.tobytes() for a in second]
        return first

    # A callback would narrow 64-bit arrays on a thread that has not enabled them.
    def run_on_words(*words):
        arrays = [np.asarray(w).view(a.dtype) for w, a in zip(words, arguments, strict=True)]
        return [a.view("i4") if a.itemsize == 8 else a for a in run_twice(*arrays)]

    def as_words(array):
        return array.view("i4") if array.dtype.itemsize == 8 else array

    types = jax.eval_shape(lambda arrays: list(map(as_words, arrays)), list(results))
    found = jax.pure_callback(
        run_on_words, types, *map(as_words, arguments), vmap_method="sequential"
    )
    return [words.view(result.dtype) for words, result in zip(found, results, strict=True)]


def guard_compiled_models(monkeypatch, at_end):
    """Gives the code that `compile` makes from now on a guard page beside everything it touches."""
    scratches = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
    def allocate(num_bytes):
        scratches.append(guarded_copy(np.full(num_bytes, 255, np.uint8), at_end, True))  # NaN
        return scratches[-1].ctypes.data

    @contextlib.contextmanager
    def scratch_memory(builder, num_bytes):
        address = builder.index(ctypes.cast(allocate, ctypes.c_void_p).value)
        callee, null = address.cast("inttoptr", POINTER), builder.constant(0, POINTER)
        yield Pointer(builder.call(callee, num_bytes, like=null), BYTE)

    def between_guards(function, arrays, is_written):
        copies = [guarded_copy(a, at_end, own) for a, own in zip(arrays, is_written, strict=True)]
        result = function(copies)
        for array, copy, own in zip(arrays, copies, is_written, strict=True):
            if own:
                array[...] = copy
        scratches.clear()
        return result

    call, read_by, for_numpy = (
        direct.DirectKernel.__call__,
        weights.Weights.read_by,
        streams.Stream.for_numpy,
    )

    def call_kernel(self, sizes, arrays):
        roles = [buffer.role.name for buffer in self.buffers]
        for array, role in zip(arrays, roles, strict=True):
            if role == "OUTPUT":
                array[...] = poison(array)
        is_written = [role in ("OUTPUT", "STATE") for role in roles]
        between_guards(functools.partial(call, self, sizes), arrays, is_written)

    def guarded_weights(self, memory):
        return {key: guarded_copy(a, at_end, False) for key, a in read_by(self, memory).items()}

    def guarded_stream(self, library):
        function = for_numpy(self, library)
        return lambda *arguments: between_guards(
            lambda copies: function(*copies, *arguments[4:]), arguments[:4], [False, True] * 2
        )

    for module in direct, streams:
        monkeypatch.setattr(module, "scratch_memory", scratch_memory)
    monkeypatch.setattr(direct.DirectKernel, "__call__", call_kernel)
    monkeypatch.setattr(weights.Weights, "read_by", guarded_weights)
    monkeypatch.setattr(streams.Stream, "for_numpy", guarded_stream)
