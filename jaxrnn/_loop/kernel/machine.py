"""The processor, and compiling for it in this process."""

import functools
import os
import threading
from typing import Any

from jaxrnn._core.extras import require
from jaxrnn._loop.kernel.code import Function, Machine

LINE = 16  # floats in a cache line
CORE_CACHE_BYTES = 2**19  # a modest level 2 cache
CAN_YIELD = hasattr(os, "sched_yield")
# Machine code must outlive every executable that calls it, so none is ever freed.
_ADDRESSES: dict[str, int] = {}
LOCK = threading.RLock()


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def host() -> Machine:
    features = _llvm().get_host_cpu_features()
    if _llvm().get_process_triple().startswith(("aarch64", "arm64")):
        lanes, registers = 4, 32
    elif features.get("avx512f"):
        lanes, registers = 16, 32
    else:
        lanes, registers = 8 if features.get("avx2") else 4, 16
    return Machine(_llvm().get_host_cpu_name(), features.flatten(), lanes, registers)


def num_threads() -> int:
    """As many as XLA's pool has: one for each core that the process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _new_target(machine: Machine) -> Any:
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


_target = functools.cache(_new_target)


@functools.cache
def _engine() -> Any:
    engine = _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _new_target(host()))
    engine._dispose = lambda: None  # a kernel may still be running when Python exits
    return engine


def optimised(function: Function) -> Any:
    """The function's LLVM module. It is written in vectors already, and needs only tidying."""
    llvm, target = _llvm(), _target(function.machine)
    module = llvm.parse_assembly(function.text)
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


def address_of(function: Function) -> int:
    """Compiles the function and those that it uses, each once in a process."""
    with LOCK:
        if function.name not in _ADDRESSES:
            for used in function.uses:
                address_of(used)
            compiled = _target(function.machine).emit_object(optimised(function))
            _engine().add_object_file(_llvm().ObjectFileRef.from_data(compiled))
            _engine().finalize_object()
            _ADDRESSES[function.name] = _engine().get_function_address(function.name)
        return _ADDRESSES[function.name]
