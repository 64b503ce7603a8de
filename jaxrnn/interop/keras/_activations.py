"""Keras's activations, by name and as layers."""

import jax
import jax.numpy as jnp

from jaxrnn.activations import Activation, written_out
from jaxrnn.interop.keras._configs import ACTIVATIONS, check_is_understood
from jaxrnn.interop.keras._sources import Entry, Source

_SAME_NAMES = "sigmoid tanh relu elu selu celu gelu softplus softsign log_sigmoid tanh_shrink"
_ACTIVATIONS: dict[str, Activation] = {name: name for name in _SAME_NAMES.split()} | {
    "linear": None,
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
    "sparse_sigmoid": ("hard_sigmoid", 0.5, 0.5),
    "hard_tanh": ("clamp", -1, 1),
    "hard_shrink": ("hard_shrink", 0.5),
    "soft_shrink": ("soft_shrink", 0.5),
    "leaky_relu": ("relu", 0.2),
    "relu6": ("relun", 0, 6),
    "exponential": jnp.exp,
    **dict.fromkeys(("hard_silu", "hard_swish"), "hard_swish"),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    **{name: getattr(jax.nn, name) for name in ("softmax", "log_softmax", "mish")},
}


def by_setting(given: Entry | str | None, source: Source, where: str) -> Activation:
    if isinstance(given, dict) and given["class_name"] in ACTIVATIONS:
        return by_layer(given, source, where)
    if not isinstance(given := given or "linear", str) or given not in _ACTIVATIONS:
        what = given if isinstance(given, str) else given["class_name"]
        raise ValueError(f"{where} is {what!r}, which is not one of {list(_ACTIVATIONS)}")
    is_older = given == "hard_sigmoid" and source.version < (3,)
    return written_out(("hard_sigmoid", 0.2, 0.5) if is_older else _ACTIVATIONS[given])


def by_layer(entry: Entry, source: Source, where: str) -> Activation:
    check_is_understood(entry, source)
    match entry["class_name"], entry["config"]:
        case "Activation", {"activation": given}:
            return by_setting(given, source, where)
        case ("ReLU", {"threshold": 0, "max_value": None, "negative_slope": slope}) | (
            "LeakyReLU",
            {"negative_slope": slope} | {"alpha": slope},
        ):
            return written_out(("relu", slope))
        case "ReLU", {"threshold": 0, "max_value": most, "negative_slope": slope}:
            return "relun", slope, most
        case "ELU", {"alpha": alpha}:
            return "elu", alpha
        case "Softmax", {"axis": -1 | [-1]}:
            return jax.nn.softmax
    raise ValueError(f"{where} has a threshold or an axis that cannot be converted")
