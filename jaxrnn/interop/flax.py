"""The recurrent modules of Flax, linen and nnx."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.extras import require
from jaxrnn._model import Layer
from jaxrnn.activations import written_out
from jaxrnn.interop._assemble import (
    Converted,
    batch_first,
    cell_params,
    combine_directions,
    float_weights,
    gate_order,
    matrix_shape,
    on_device,
)
from jaxrnn.interop._sources import accepting, differs
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.stack import Reverse

# Flax's letter for each gate, in jaxrnn's order. An MGU's one gate serves as both r and z.
_GATES: dict[str, Any] = {"LSTMCell": "ifgo", "OptimizedLSTMCell": "ifgo", "GRUCell": "rzn"}
_GATES |= {"MGUCell": "ffn", "SimpleCell": [""]}
# The ways to write each merge. A merge_fn must trace to exactly one of them.
_MERGES: dict[str, list[Any]] = {
    "concat": [lambda a, b: jnp.concatenate([a, b], axis=-1)],
    "sum": [jnp.add, lambda a, b: a + b, lambda a, b: b + a],
    "mul": [jnp.multiply, lambda a, b: a * b, lambda a, b: b * a],
    "mean": [
        *(lambda a, b: (a + b) / 2, lambda a, b: (a + b) * 0.5, lambda a, b: 0.5 * (a + b)),
        *(lambda a, b: a / 2 + b / 2, lambda a, b: 0.5 * a + 0.5 * b),
    ],
}


def from_flax(
    module: Any, params: Mapping[str, Any] | None = None, *, accept: str | Iterable[str] = ()
) -> tuple[Layer, PyTree]:
    """Converts a Flax cell, `RNN` or `Bidirectional`, from linen or nnx, to `(model, params)`.

    Flax is batch-major by default, so pass `time_major=False` to `apply`, and pass `seq_lengths` as
    `lengths`.

    Args:
        module: an LSTM, GRU, simple or MGU cell; an `RNN` of one; or a `Bidirectional` of two
            `RNN`s. For a larger model, pass that submodule.
        params: for linen, the variables of `module`, with or without the outer `"params"`. An nnx
            module holds its own.
        accept: the differences to allow. With "reverse", outputs stay in the order of the inputs,
            as under `keep_order`. With "carry_init", the state starts at zero unless you pass one.

    Returns:
        A model from `[B, T, I]` to `[B, T, H]`, or `[B, T, 2H]` for two concatenated directions,
            and its params in float32 or wider.

    Raises:
        ValueError: for a subclass, a `ConvLSTMCell`, `reset_gate=False`, a `merge_fn` that
            `Bidirectional` does not support, one `RNN` shared by both directions, the params of
            other modules, or a difference that `accept` does not name.

    Examples:
        >>> from flax import nnx
        >>> model, params = rnn.interop.from_flax(nnx.RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0))))
        >>> model.hidden_size, params["w_x"].shape
        (8, (3, 24))
    """
    linen, nnx = require("flax.linen"), require("flax.nnx")
    if isinstance(module, linen.Module) and isinstance(params, Mapping):
        params = require("flax.core.meta").unbox(params.get("params", params))
    elif not (isinstance(module, nnx.Module) and params is None):
        raise ValueError(
            "from_flax takes an nnx module alone, or a linen module and its params, but got a "
            f"{type(module).__name__} and {'no' if params is None else 'some'} params"
        )
    with accepting(accept, ("reverse", "carry_init")):
        converted = _convert(module, params, "module")
    return on_device(converted if getattr(module, "time_major", True) else batch_first(converted))


def _convert(module: Any, params: Any, where: str, as_direction: bool = False) -> Converted:
    """`params` is None for nnx, whose modules hold their own."""
    kind = type(module).__name__
    is_flaxs_own = type(module).__module__.startswith("flax.")  # a subclass may differ
    if not is_flaxs_own or kind not in (*_GATES, "RNN", "Bidirectional"):
        raise ValueError(
            f"{where} is a {kind}, but must be Flax's RNN, Bidirectional or one of {list(_GATES)}"
        )
    if as_direction and kind != "RNN":  # an inner Bidirectional would ignore the direction
        raise ValueError(f"{where} is a {kind}, but a direction must be an RNN")

    def inner(name: str, **options: bool) -> Converted:
        # A cell that was made inside a parent module keeps its params there, not under its RNN.
        own = None if params is None else params.get(name, params)
        return _convert(getattr(module, name), own, f"{where}.{name}", **options)

    if kind == "Bidirectional":
        if module.forward_rnn is module.backward_rnn:
            raise ValueError(
                f"{where} shares its weights between the directions, which is not supported"
            )
        if params is not None and not {"forward_rnn", "backward_rnn"} <= set(params):
            raise ValueError(
                f"the params of {where} have {list(params)}. If its cells were made in a parent "
                "module, pass {'forward_rnn': <one cell's params>, 'backward_rnn': <the other's>}"
            )
        _check_has_only(params, ["forward_rnn", "backward_rnn"], where)
        directions = [inner(f"{way}_rnn", as_direction=True) for way in ("forward", "backward")]
        return combine_directions(directions, _merge(module.merge_fn, where))
    if kind != "RNN":
        return _cell(module, kind, params, where)
    if params is not None and "cell" in params:
        _check_has_only(params, ["cell"], where)
    cell = inner("cell")
    if as_direction or not module.reverse:  # Bidirectional overrides the direction
        return cell
    if not module.keep_order:
        differs(
            "reverse",
            f"{where} returns its outputs in reverse order, while in jaxrnn ys[t] belongs to xs[t]",
        )
    return Converted(Reverse(cell.model), cell.params)


def _check_has_only(params: Any, names: Iterable[str], where: str) -> None:
    if others := sorted(set(params or ()) - set(names)):
        raise ValueError(f"the params of {where} also have {others}: pass only that module's own")


def _merge(function: Any, where: str) -> str:
    # With symbolic sizes, a function that depends on them cannot pass for one that does not.
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, h"), jnp.float32)
    try:
        found = str(jax.make_jaxpr(function)(x, x))
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
        found = None
    for name, forms in _MERGES.items():
        if any(found == str(jax.make_jaxpr(form)(x, x)) for form in forms):
            return name
    raise ValueError(f"{where} has a merge_fn that is none of {list(_MERGES)}, written plainly")


def _cell(module: Any, kind: str, params: Any, where: str) -> Converted:
    size = module.hidden_features if params is None else module.features
    for name in "activation_fn", "gate_fn":
        if isinstance(getattr(module, name, None), require("flax.nnx").Module):
            raise ValueError(f"{where}.{name} is a module, but must be a function")
    activation = written_out(module.activation_fn)
    cell: Layer = Elman(size, activation=activation)
    if "LSTM" in kind:
        gate = written_out(module.gate_fn)
        cell = LSTM(
            size, gate_activations=(gate, gate, activation, gate), output_activation=activation
        )
    elif kind != "SimpleCell":
        cell = GRU(size, gate_activation=written_out(module.gate_fn), activation=activation)
    if not getattr(module, "reset_gate", True):
        raise ValueError(f"{where} is an MGUCell with reset_gate=False, which a GRU cannot express")
    if getattr(module, "carry_init", None) not in (None, jax.nn.initializers.zeros):
        differs("carry_init", f"{where} has a carry_init, while apply's default state is zero")

    def side(letter: str) -> list[np.ndarray]:
        """The matrix and bias of all gates, for the input ("i") or the state ("h")."""
        is_fused = params is None and hasattr(module, "dense_i")
        names = [f"dense_{letter}"] if is_fused else [letter + gate for gate in _GATES[kind]]
        width = len(gate_order(cell)) * size // len(names)
        rows = size if letter == "h" else None
        blocks = [_dense(module, params, name, rows, width, where) for name in names]
        return [np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)]

    (w_x, b_x), (w_h, b_h) = side("i"), side("h")
    _check_has_only(params, (letter + gate for letter in "ih" for gate in _GATES[kind]), where)
    if getattr(module, "residual", False):
        w_h = w_h + np.eye(size, dtype=w_h.dtype)
    return Converted(cell, cell_params(cell, gate_order(cell), w_x, w_h, b_x, b_h))


def _dense(
    module: Any, params: Any, name: str, rows: int | None, width: int, where: str
) -> tuple[np.ndarray, np.ndarray]:
    if params is None:
        linear = getattr(module, "if_" if name == "if" else name)
        if type(linear) is not require("flax.nnx").Linear:
            raise ValueError(f"{where}.{name} must be a Linear, but is a {type(linear).__name__}")
        promote = require("flax.nnx.nn.dtypes").promote_dtype
        hooks = {"dot_general": jax.lax.dot_general, "promote_dtype": promote}
        if changed := [key for key, hook in hooks.items() if getattr(linear, key, hook) != hook]:
            raise ValueError(f"{where}.{name} has its own {changed[0]}, which is not supported")
        kernel, bias = linear.kernel[...], linear.bias[...] if linear.use_bias else None
    elif "kernel" in params.get(name, ()):
        _check_has_only(params[name], ["kernel", "bias"], f"{where}.{name}")
        kernel, bias = params[name]["kernel"], params[name].get("bias")
    else:
        raise ValueError(f"the params of {where} need {name!r}, but have {list(params)}")
    shape = rows or matrix_shape(kernel, f"{where}.{name}")[0], width
    kernel = float_weights(kernel, shape, f"the kernel of {where}.{name}")
    bias = np.zeros_like(kernel[0]) if bias is None else bias
    return kernel, float_weights(bias, (width,), f"the bias of {where}.{name}")
