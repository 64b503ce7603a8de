"""From `Conv1D` and `Pool1D` to ONNX's operators, with the lengths that they leave."""

from typing import Any

import numpy as np

from jaxrnn.interop._program import Step
from jaxrnn.interop.onnx._builder import Builder
from jaxrnn.layers.convolution import Conv1D


def write_window(builder: Builder, step: Step, x: str, lengths: str) -> tuple[str, str]:
    """`x` is zero in its padding. Returns the output before its activation, and its lengths."""
    op, layer = builder.op, step.layer
    assert not isinstance(layer, str)
    x = op("Transpose", x, perm=[1, 2, 0])
    if isinstance(layer, Conv1D):
        (params,), stride, reach, zeros = step.params, int(layer.stride), layer._reach, layer._zeros
        w, zeros = (params["w"][::-1], zeros[::-1]) if step.reverse else (params["w"], zeros)
        x = op("Pad", x, [0, 0, zeros[0], 0, 0, zeros[1]])
        if layer.padding == "same" and stride > 1:
            x = _as_lax_pads(builder, x, lengths, reach, stride)
        options = {
            "strides": [stride],
            "dilations": [int(layer.dilation)],
            "group": int(layer.groups),
        }
        y = op("Conv", x, w.T, *([params["b"]] if layer.bias else []), **options)
    else:
        pool: Any = layer
        stride, reach, zeros = int(pool.stride or pool.size), int(pool.size) - 1, (0, 0)
        kind = "MaxPool" if pool.mode == "max" else "AveragePool"
        y = op(kind, x, kernel_shape=[reach + 1], strides=[stride])
    if lengths and (stride, sum(zeros)) != (1, reach):
        room = op("Max", op("Add", lengths, np.int32(sum(zeros) - reach - 1 + stride)), np.int32(0))
        lengths = op("Mul", op("Div", room, np.int32(stride)), op("Min", lengths, np.int32(1)))
    return op("Transpose", y, perm=[2, 0, 1]), lengths


def _as_lax_pads(builder: Builder, padded: str, lengths: str, reach: int, stride: int) -> str:
    """Takes away the zeros at the start that a row of its length does not get."""
    op = builder.op
    shape = op("Shape", padded)
    total = op("Gather", shape, np.int64(2))
    own = (
        op("Unsqueeze", op("Cast", lengths, to=7), [1, 2])
        if lengths
        else op("Sub", total, np.int64(reach))
    )
    needed = op(
        "Max",
        op("Sub", np.int64(reach), op("Mod", op("Sub", own, np.int64(1)), np.int64(stride))),
        np.int64(0),
    )
    unneeded = op("Sub", np.int64(reach // 2), op("Div", needed, np.int64(2)))
    steps = op("Add", op("Range", np.int64(0), total, np.int64(1)), unneeded)
    return op(
        "GatherElements",
        padded,
        op("Expand", op("Min", steps, op("Sub", total, np.int64(1))), shape),
        axis=2,
    )
