"""Describes another machine than this one, and compiles an object file for any."""

import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from jaxrnn._core.extras import require
from jaxrnn._kernel import int8, machine
from jaxrnn._kernel.builder import INT, POINTER, Builder, Function, Machine, Pointer

_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
target = llvm.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:])
print(target.emit_assembly(llvm.parse_assembly(sys.stdin.read())))
"""


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def described(target: str | None) -> Machine:
    """The machine of "triple", "triple:cpu" or "triple:cpu:+feature,-feature"."""
    if target is None:
        return machine.host()
    if not isinstance(target, str) or target.count(":") > 2 or not target.isprintable():
        raise ValueError(f"target must be a string 'triple' or 'triple:cpu', but is {target!r}")
    return _described(*[*target.split(":"), "", ""][:3])


@functools.cache
def _described(triple: str, cpu: str, features: str) -> Machine:
    try:
        _llvm().Target.from_triple(triple)
    except RuntimeError as error:
        raise ValueError(
            f"target must be an LLVM triple with an optional CPU, such as "
            f"'thumbv7em-none-eabihf:cortex-m4', but LLVM has no {triple!r}"
        ) from error
    family = _llvm().get_triple_parts(triple).Arch
    triple = _normalized(triple)
    features = features or ("+simd128" if family.startswith("wasm") else "")
    found = Machine(cpu, features, 16, 16, triple=triple)
    assembly, complaint = _probed(found)
    if complaint:
        raise ValueError(f"LLVM cannot compile for {triple!r} with the CPU {cpu!r}: {complaint}")
    if not str(_target(found).target_data).startswith("e"):
        raise ValueError(f"target must be little-endian, but {triple!r} is not")

    lanes = 16 if "%zmm" in assembly else 8 if "%ymm" in assembly else 4
    is_arm64 = family == "aarch64"
    registers = 32 if lanes == 16 or is_arm64 else 16 if has_vectors(found) else 8
    found = dataclasses.replace(found, lanes=lanes, registers=registers)
    for name in ["sdot"] * is_arm64 + ["vpdpbusd", "vpmaddubsw"] * (lanes > 4):
        if not _probed(candidate := dataclasses.replace(found, byte_dot=name))[1]:
            return candidate
    return found


def _normalized(triple: str) -> str:
    """With all four parts, since LLVM would take the "eabihf" of "-none-eabihf" for the system."""
    arch, *rest = triple.split("-")
    is_short = len(rest) == 2 and rest[0] in ("linux", "none", "windows")
    return "-".join([arch, *["unknown"] * is_short, *rest])


def _probed(target: Machine) -> tuple[str, str]:
    """The assembly of a few vector operations, and LLVM's first complaint.

    LLVM aborts if it lacks a CPU or an instruction, so this runs in another process.
    """
    builder = Builder(POINTER, POINTER)
    floats, words = Pointer(builder.arguments[0]), Pointer(builder.arguments[1], INT)
    floats.store(floats.load(target.lanes) + 1)
    line, weights, total = ((words + 16 * i).load(target.lanes) for i in range(3))
    words.store(int8.dot(line, weights, total, target))
    done = subprocess.run(
        [sys.executable, "-c", _PROBE, str(target.triple), target.cpu, target.features],
        input=builder.finish("probe", target).text,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    complaints = [line for line in done.stderr.splitlines() if "not a recognized" in line]
    if done.returncode:
        complaints += [*done.stderr.splitlines()[-1:], f"it ended with status {done.returncode}"]
    return done.stdout, next(iter(complaints), "").partition(" (ignoring")[0]


def _target(target: Machine) -> Any:
    triple = machine.triple_of(target)
    # Code that is position-independent links into shared libraries too.
    is_bare = "-none" in triple or triple.startswith("wasm")
    options = {"opt": 2, "reloc": "static" if is_bare else "pic", "codemodel": "default"}
    return (
        _llvm()
        .Target.from_triple(triple)
        .create_target_machine(target.cpu, target.features, **options)
    )


def object_file(functions: Mapping[str, Function]) -> bytes:
    """An object that defines these functions under these names. They must call no other."""
    first = next(iter(functions.values()))
    texts = (f.text.replace(f"@{f.name}(", f"@{name}(") for name, f in functions.items())
    lines = [line for text in texts for line in text.splitlines()]
    shared = dict.fromkeys(line for line in lines if line.startswith(("declare ", "@")))
    text = "\n".join([*(line for line in lines if line not in shared), *shared])
    with machine.LOCK:
        target = _target(first.machine)
        return target.emit_object(machine.optimized(dataclasses.replace(first, text=text), target))


def has_vectors(target: Machine) -> bool:
    return machine.triple_of(target).startswith(("x86_64", "aarch64", "arm64", "wasm"))


def host_name() -> str:
    return f"{machine.triple_of(machine.host())}:{machine.host().cpu}"


def pointer_bytes(target: Machine) -> int:
    pointer = _llvm().parse_assembly("@p = global ptr null").get_global_variable("p").type
    return int(_target(target).target_data.get_abi_size(pointer))
