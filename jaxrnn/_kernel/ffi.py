"""Calls a generated function from XLA, as a number of jobs on XLA's thread pool.

The structs are those of `xla/ffi/api/c_api.h`, which jaxlib ships. No thread waits for another
here: each takes jobs until none is left, and the one that finishes the last job completes a future.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn._core.arrays import Array
from jaxrnn._kernel import machine
from jaxrnn._kernel.builder import (
    BYTE,
    INDEX,
    INT,
    POINTER,
    Builder,
    Function,
    Local,
    Machine,
    Pointer,
    Value,
)

VERSION = 0, 3
# The byte offset of each field that is used here.
OFFSETS = {
    "CallFrame": {
        **{"struct_size": 0, "extension_start": 8, "api": 16, "ctx": 24, "args.size": 56},
        **{"args.args": 72, "rets.size": 96, "rets.rets": 112, "attrs": 120, "future": 168},
    },
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {
        **{"api_version.struct_size": 8, "api_version.extension_start": 16},
        **{"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
    },
    "Buffer": {"data": 24, "rank": 32, "dims": 40},
    "Api": {
        **{"struct_size": 0, "api_version.major_version": 32, "XLA_FFI_Error_Create": 48},
        **{"XLA_FFI_Error_Destroy": 64, "XLA_FFI_ThreadPool_Schedule": 136},
        **{"XLA_FFI_ThreadPool_NumThreads": 144},
        **{"XLA_FFI_Future_Create": 152, "XLA_FFI_Future_SetAvailable": 160},
    },
}
_METADATA_EXTENSION, _RESOURCE_EXHAUSTED, _FAILED_PRECONDITION = 1, 8, 9
_ASYNCHRONOUS_OPERATIONS = 2048
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
# The word offsets in the struct that a call's threads share. The buffers' addresses come last.
_NEXT_JOB, _UNFINISHED, _REFCOUNT, _JOBS, _API, _FUTURE, _BODY, _BUFFERS = range(8)
_REGISTERED: set[str] = set()


class Job(Builder):
    """Builds the function `(buffers, job_number)` that runs a job. The sizes are in buffer -1."""

    def __init__(self, *more: str, **options: Any):
        super().__init__(POINTER, INDEX, *more, **options)
        self.number = self.arguments[1]

    def buffer(self, position: int, kind: str = "float") -> Pointer:
        """The call's buffer at `position`, counting the arguments first and then the results."""
        return Pointer((Pointer(self.arguments[0], POINTER) + (1 + position)).load(), kind)

    def size(self, position: int) -> Value:
        return (self.buffer(-1, INT) + position).load().cast("sext", INDEX)


def call(
    body: Function,
    sizes: Sequence[int],
    arguments: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
    is_long: bool = False,
) -> Sequence[Array]:
    """Runs `body` once for each of `sizes[0]` jobs.

    `aliases` maps the index of an argument to that of the result which reuses its buffer. A call
    that `is_long` does not block Python.
    """
    builder, target = Builder(POINTER, returns=POINTER), body.machine
    error = builder.call(
        _launch(target), builder.arguments[0], builder.address_of(body), like=_null(builder)
    )
    builder.terminate(f"ret {error}")
    handler = builder.finish("kernel", target)
    with machine.LOCK:
        if handler.name not in _REGISTERED:
            address = ctypes.c_void_p(machine.address_of(handler))
            jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(address), "cpu")
            _REGISTERED.add(handler.name)
    return jax.ffi.ffi_call(
        handler.name,
        results,
        input_output_aliases={1 + argument: result for argument, result in aliases.items()},
        vmap_method="sequential",
    )(_computed(sizes) if is_long else np.array(sizes, np.int32), *arguments)


def _computed(sizes: Sequence[int]) -> Array:
    """The sizes, as the result of enough arithmetic for XLA to run the program asynchronously.

    XLA runs a program on the caller's thread if it counts few operations. It counts none in ours.
    """
    negated = -np.resize(np.array(sizes, np.int32), _ASYNCHRONOUS_OPERATIONS)
    return jax.lax.neg(jax.lax.optimization_barrier(negated))


def _null(builder: Builder) -> Value:
    return builder.constant(0, POINTER)


def _field(address: Value, struct: str, name: str, kind: str = POINTER) -> Pointer:
    return Pointer((Pointer(address, BYTE) + OFFSETS[struct][name]).address, kind)


def _call_api(api: Value, function: str, *fields: Any) -> tuple[Value, Pointer]:
    """Calls XLA with a struct of word-sized fields, and returns its result and those fields."""
    builder, num_words = api.builder, 2 + len(fields)
    words = Pointer(builder.allocate(f"[{num_words} x i64]"), POINTER)
    for position, word in enumerate([8 * num_words, 0, *fields]):
        (words + position).store(builder.index(word))
    callee = _field(api, "Api", f"XLA_FFI_{function}").load()
    return builder.call(callee, words, like=_null(builder)), words + 2


def _api_call_failed(api: Value, function: str, *fields: Any) -> Value:
    """Makes a call that fails if XLA has no thread pool. The calling thread then runs every job."""
    error, _ = _call_api(api, function, *fields)
    with api.builder.if_(has_failed := ~error.equals(0)):
        _call_api(api, "Error_Destroy", error)
    return has_failed


@functools.cache
def _worker(target: Machine) -> Function:
    builder = Builder(POINTER)
    shared = Pointer(builder.arguments[0], POINTER)
    jobs, job = (
        (Pointer(shared.address, INDEX) + _JOBS).load(),
        Local((shared + _NEXT_JOB).add_atomically(1)),
    )
    with builder.while_(lambda: job.value < jobs):
        builder.call((shared + _BODY).load(), shared + _BUFFERS, job.value)
        with builder.if_((shared + _UNFINISHED).add_atomically(-1).equals(1) & (jobs > 1)):
            _call_api((shared + _API).load(), "Future_SetAvailable", (shared + _FUTURE).load())
        job.value = (shared + _NEXT_JOB).add_atomically(1)
    with builder.if_((shared + _REFCOUNT).add_atomically(-1).equals(1)):
        builder.call("free", shared)
    return builder.finish("worker", target)


@functools.cache
def _launch(target: Machine) -> Function:
    builder = Builder(POINTER, POINTER, returns=POINTER)
    frame, body = builder.arguments
    field = functools.partial(_field, frame, "CallFrame")
    _answer_metadata_query(field("extension_start").load())

    api = field("api").load()

    def fail_if(condition: Value, message: str, status: int) -> None:
        with builder.if_(condition):
            builder.terminate(
                f"ret {_call_api(api, 'Error_Create', builder.string(message), status)[0]}"
            )

    is_known = _field(api, "Api", "api_version.major_version", INT).load().equals(VERSION[0])
    is_known &= field("struct_size", INDEX).load() >= OFFSETS["CallFrame"]["future"]
    is_known &= _field(api, "Api", "struct_size", INDEX).load() > max(OFFSETS["Api"].values())
    message = "jaxrnn's kernel does not know this version of XLA's FFI: pass backend='xla'"
    fail_if(~is_known, message, _FAILED_PRECONDITION)

    counts = [field(f"{side}.size", INDEX).load() for side in ("args", "rets")]
    address = builder.call("calloc", counts[0] + counts[1] + _BUFFERS, 8, like=_null(builder))
    fail_if(address.equals(0), "jaxrnn's kernel is out of memory", _RESOURCE_EXHAUSTED)
    shared = Pointer(address, POINTER)
    for side, count, skipped in zip(("args", "rets"), counts, (0, counts[0]), strict=True):
        with builder.loop(0, count) as position:
            buffer = (Pointer(field(f"{side}.{side}").load(), POINTER) + position).load()
            (shared + _BUFFERS + (position + skipped)).store(
                _field(buffer, "Buffer", "data").load()
            )
            if side == "rets" and sys.platform == "linux":
                _advise_huge_pages(buffer)

    jobs = Pointer((shared + _BUFFERS).load(), INT).load().cast("sext", INDEX)
    threads = Pointer(builder.allocate(INDEX), INDEX)
    threads.store(1)
    with builder.if_(jobs > 1):
        _api_call_failed(api, "ThreadPool_NumThreads", field("ctx").load(), threads.address)
    num_workers = jobs.min(threads.load().max(1))
    words = {_UNFINISHED: jobs, _REFCOUNT: num_workers, _JOBS: jobs, _API: api, _BODY: body}
    for word, value in words.items():
        (shared + word).store(value)
    with builder.if_(jobs > 1):
        future = _call_api(api, "Future_Create", 0)[1].load()
        (shared + _FUTURE).store(future)
        field("future").store(future)
    task = builder.address_of(_worker(target))
    with (
        builder.loop(1, num_workers),
        builder.if_(
            _api_call_failed(api, "ThreadPool_Schedule", field("ctx").load(), task, address)
        ),
    ):
        (shared + _REFCOUNT).add_atomically(-1)
    builder.call(_worker(target), shared)
    return builder.finish("launch", target)


def _answer_metadata_query(extension: Value) -> None:
    """XLA calls a handler once to ask which version of the FFI it was written for."""
    builder, field = extension.builder, functools.partial(_field, extension, "Metadata_Extension")
    with (
        builder.if_(~extension.equals(0)),
        builder.if_(field("extension_base.type", INT).load().equals(_METADATA_EXTENSION)),
    ):
        answer = functools.partial(_field, field("metadata").load(), "Metadata")
        answer("api_version.struct_size", INDEX).store(24)
        answer("api_version.extension_start").store(0)
        answer("api_version.major_version", INT).store(VERSION[0])
        answer("api_version.minor_version", INT).store(VERSION[1])
        answer("traits", INT).store(0)
        builder.terminate("ret ptr null")


def _advise_huge_pages(buffer: Value) -> None:
    """Asks Linux to back a large result with huge pages.

    XLA maps such results afresh for each call, and small pages would fault 500 times as often.
    """
    builder, field = buffer.builder, functools.partial(_field, buffer, "Buffer")
    size = Local(builder.index(4))
    with builder.loop(0, field("rank", INDEX).load()) as axis:
        size.value *= (Pointer(field("dims").load(), INDEX) + axis).load()
    data = field("data", INDEX).load()
    # Round outwards, since XLA's buffers are adjacent. The advice changes no neighbour's content.
    start, stop = data & -_HUGE_PAGE, (data + size.value + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
    with builder.if_(size.value >= _HUGE_PAGE):
        advice = builder.constant(_MADV_HUGEPAGE, INT)
        builder.call("madvise", start.cast("inttoptr", POINTER), stop - start, advice, like=advice)
