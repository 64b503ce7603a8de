"""Describes the host CPU, and compiles for it in this process with llvmlite."""

import functools
import importlib
import os
import re
import threading
import weakref
from typing import Any

from jaxrnn._core.extras import install_hint
from jaxrnn._kernel.builder import POINTER, Builder, Function, Machine, Pointer

MIN_LLVMLITE = 0, 45  # earlier releases cannot parse the IR that the kernel is written in
CACHE_LINE = 16  # floats in a cache line
CORE_CACHE_BYTES = 2**19  # a modest level 2 cache
CAN_YIELD = hasattr(os, "sched_yield")
LOCK = threading.RLock()


@functools.cache
def why_unavailable() -> str | None:
    """Why this process cannot compile kernels, or None if it can.

    An llvmlite that imports may still fail later, so this compiles a tiny function with it.
    """
    needed = "the kernel needs llvmlite {}.{} or later".format(*MIN_LLVMLITE)
    found = "llvmlite"
    try:
        if version := getattr(importlib.import_module("llvmlite"), "__version__", ""):
            found = f"llvmlite {version}"
        # A build from source may have no release number. Then only the trial below decides.
        release = re.match(r"(\d+)\.(\d+)", version)
        if release and tuple(map(int, release.groups())) < MIN_LLVMLITE:
            return f"{needed}, but found {found}. {install_hint('llvmlite')}"
        _llvm().check_jit_execution()  # a security policy may forbid executable memory
        address_of(_trial_function())
    except Exception as error:  # a broken installation can raise anything, and XLA can still run
        cause = f"{type(error).__name__}: {error}"
        return f"{needed}, but {found} failed to load ({cause}). {install_hint('llvmlite')}"
    return None


def _trial_function() -> Function:
    builder = Builder(POINTER)
    vector = Pointer(builder.arguments[0])
    vector.store(vector.load(host().lanes) + 1)
    return builder.finish("trial", host())


@functools.cache
def _llvm() -> Any:
    llvm = importlib.import_module("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def host() -> Machine:
    features = _llvm().get_host_cpu_features()
    has_vnni = features.get("avx512vnni" if features.get("avx512f") else "avxvnni")
    if _llvm().get_process_triple().startswith(("aarch64", "arm64")):
        lanes, registers, byte_dot = 4, 32, "sdot" if features.get("dotprod") else None
    elif features.get("avx512f"):
        lanes, registers, byte_dot = 16, 32, "vpmaddubsw" if features.get("avx512bw") else None
    elif features.get("avx2"):
        lanes, registers, byte_dot = 8, 16, "vpmaddubsw"
    else:
        lanes, registers, byte_dot = 4, 16, None
    byte_dot = "vpdpbusd" if has_vnni else byte_dot
    return Machine(_llvm().get_host_cpu_name(), features.flatten(), lanes, registers, byte_dot)


def triple_of(machine: Machine) -> str:
    return machine.triple or _llvm().get_process_triple()


def num_threads() -> int:
    """The size of XLA's thread pool: one thread for each core that the process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _new_target(machine: Machine) -> Any:
    target = _llvm().Target.from_triple(triple_of(machine))
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


_target = functools.cache(_new_target)


def optimized(function: Function, target: Any = None) -> Any:
    """The function's optimized LLVM module. It is already vectorized, so cleanup passes suffice."""
    llvm, target = _llvm(), target or _target(function.machine)
    # A context keeps every constant that it has seen, so each module has its own.
    module = llvm.parse_assembly(function.text, context := llvm.create_context())
    weakref.finalize(module, id, context)  # the garbage collector must not free the context first
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
    return module


class Library:
    """Machine code in this process, which is freed with this object."""

    def __init__(self) -> None:
        llvm = _llvm()
        self._addresses: dict[str, int] = {}
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target(host()))
        # Another thread may still be running the code when Python exits.
        weakref.finalize(self, self._engine.close).atexit = False

    def address_of(self, function: Function) -> int:
        """Compiles the function and its callees, each only once, and returns its address."""
        with LOCK:
            if function.is_generic and self is not _permanent():
                _llvm().add_symbol(function.name, address := address_of(function))
                return address
            if function.name not in self._addresses:
                for used in function.uses:
                    self.address_of(used)
                compiled = _target(function.machine).emit_object(optimized(function))
                self._engine.add_object_file(_llvm().ObjectFileRef.from_data(compiled))
                self._engine.finalize_object()
                self._addresses[function.name] = self._engine.get_function_address(function.name)
            return self._addresses[function.name]


@functools.cache
def _permanent() -> Library:
    return Library()


def address_of(function: Function) -> int:
    """For code that is never freed, such as that which one of XLA's executables may call."""
    with LOCK:
        return _permanent().address_of(function)


def assembly(function: Function) -> str:
    return _target(function.machine).emit_assembly(optimized(function))
