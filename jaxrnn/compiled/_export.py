"""Writes a model's step as a C header and an object file."""

import os
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import Array, PyTree
from jaxrnn._core.checks import name_at
from jaxrnn._inference.graph import Refusal, typed
from jaxrnn._inference.tracing import Tracer
from jaxrnn._kernel import targets
from jaxrnn._kernel.builder import BYTE, INDEX, INT, POINTER, Builder, Function, Pointer
from jaxrnn._kernel.expressions import Role
from jaxrnn._kernel.streams import Stream
from jaxrnn._kernel.weights import Weights
from jaxrnn.compiled._states import States
from jaxrnn.compiled._steps import stream_of

_C_TYPES = {"float32": "float", "int32": "int32_t"}
_HEADER = """\
/* A model that jaxrnn has compiled for {target}. Link {name}.o, and libm. */
#ifndef {NAME}_JAXRNN_H
#define {NAME}_JAXRNN_H

#include <stddef.h>
#include <stdint.h>

/* The numbers of values in one step, in row-major order:
{contents} */
#define {NAME}_INPUT_SIZE {input_size}
#define {NAME}_OUTPUT_SIZE {output_size}
/* The number of floats for one stream, scratch included. Align them to 64 bytes. */
#define {NAME}_STATE_SIZE {state_size}

#ifdef __cplusplus
extern "C" {{
#endif

/* Starts a stream. Call it before the first {name}_run. */
void {name}_reset(float *state);

/* Reads num_steps * {NAME}_INPUT_SIZE values, and writes num_steps * {NAME}_OUTPUT_SIZE.
 * The three arrays must not overlap. Different streams may run on different threads. */
void {name}_run(float *state, const {x_type} *xs, {y_type} *ys, size_t num_steps);

#ifdef __cplusplus
}}
#endif

#endif
"""


def export(
    tracer: Tracer, y: PyTree, states: States, uses_int8: bool, folder: Any, name: str, target: Any
) -> None:
    """`y` has the type of one step of one row of the output."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f"name must be a C identifier, such as 'denoiser', but is {name!r}")
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"folder must be a path, but is {folder!r}")
    weights = Weights(targets.described(target), uses_int8)
    x_type, y_type = _flat_type(tracer.x, "x"), _flat_type(y, "y")

    def unpack(flat: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(tracer.x)
        parts = jax.lax.split(flat, [leaf.size for leaf in leaves])
        return jax.tree.unflatten(structure, map(_as_input, parts, leaves))

    def pack(y: PyTree) -> Array:
        return jnp.concatenate([leaf.ravel().astype(y_type.dtype) for leaf in jax.tree.leaves(y)])

    try:
        stream = stream_of(tracer.step(x_type, unpack, pack), states, weights)
    except Refusal as error:
        raise error.by("export") from None
    functions = {f"{name}_reset": _reset(stream, states), f"{name}_run": _run(stream)}
    compiled = targets.object_file(functions)
    header = _HEADER.format(
        name=name,
        NAME=name.upper(),
        target=_as_comment(target or targets.host_name()),
        contents="\n".join([*_contents(tracer.x, "x"), *_contents(y, "y")]),
        input_size=x_type.size,
        output_size=y_type.size,
        state_size=stream.num_bytes // 4,
        x_type=_C_TYPES[str(x_type.dtype)],
        y_type=_C_TYPES[str(y_type.dtype)],
    )
    (folder := pathlib.Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.o").write_bytes(compiled)
    (folder / f"{name}.h").write_text(header, "ascii")


def _flat_type(tree: PyTree, name: str) -> Any:
    """All the arrays one after another: as integers if none holds floats."""
    leaves = jax.tree.leaves(tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.dtype.kind not in "biu" and leaf.dtype != np.float32:
            raise ValueError(
                "export takes float32, integers and booleans, "
                f"but {name_at(name, path)} is {leaf.dtype}"
            )
    dtype = np.float32 if any(leaf.dtype.kind == "f" for leaf in leaves) else np.int32
    return typed([sum(leaf.size for leaf in leaves)], np.dtype(dtype))


def _as_input(values: Array, like: Any) -> Array:
    """A float that is no integer becomes -1, which is no token id."""
    converted = values.astype(np.int32 if like.dtype.kind in "iu" else like.dtype)
    if like.dtype.kind in "iu" and values.dtype.kind == "f":
        converted = jnp.where(converted.astype(values.dtype) == values, converted, -1)
    return converted.reshape(like.shape)


def _contents(tree: PyTree, name: str) -> list[str]:
    lines, start = [], 0
    for path, leaf in jax.tree.leaves_with_path(tree):
        lines.append(f" *   {_as_comment(name_at(name, path))}: shape {leaf.shape}, from {start}")
        start += leaf.size
    return lines


def _as_comment(text: str) -> str:
    """Nothing in it can end a comment or a line."""
    return re.sub(r"[^\w \[\]'.,:+-]", "_", text, flags=re.ASCII)


def _reset(stream: Stream, states: States) -> Function:
    builder, initial = Builder(POINTER), states.initial
    state = Pointer(builder.arguments[0], BYTE)
    if any(initial):
        state.copy_from(Pointer(builder.data(initial), BYTE), len(initial))
    else:
        state.clear(len(initial))
    return builder.finish("reset", stream.machine)


def _run(stream: Stream) -> Function:
    size_t = INDEX if targets.pointer_bytes(stream.machine) == 8 else INT
    builder = Builder(*[POINTER] * 3, size_t, has_vectors=targets.has_vectors(stream.machine))
    state, xs, ys, count = builder.arguments
    steps = 0, count if size_t == INDEX else count.cast("zext", INDEX)
    sequences = {Role.INPUT: xs, Role.OUTPUT: ys}
    stream.emit(state, sequences, steps, lambda array: builder.data(array.tobytes()))
    return builder.finish("run", stream.machine)
