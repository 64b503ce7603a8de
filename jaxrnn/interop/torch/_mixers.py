"""Converts the matrix memories of the transformers library, without importing it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrnn._core.extras import require
from jaxrnn.interop._assemble import Converted, float_weights, to_numpy
from jaxrnn.interop.torch._isolation import runs_as
from jaxrnn.layers.memories import GatedDeltaNet, Mamba2


def kind_of(module: Any) -> type | None:
    """The supported transformers class that `module` is an instance of, if any."""
    known = (k for k in type(module).__mro__ if k.__name__ in _READERS)
    return next((kind for kind in known if kind.__module__.startswith("transformers.")), None)


def read_mixer(module: Any, where: str) -> Converted:
    kind = kind_of(module)
    assert kind is not None
    if module.activation not in ("silu", "swish"):
        raise ValueError(f"{where} has the activation {module.activation!r}; only 'silu' converts")
    _check_is_unchanged(module, kind, where)

    def take(path: str) -> np.ndarray:
        owner, _, name = path.rpartition(".")
        value = getattr(module.get_submodule(owner), name)
        return float_weights(value, to_numpy(value, path).shape, f"{path} of {where}")

    layer, params = _READERS[kind.__name__](module, take)
    return Converted(
        layer,
        params
        | {"w_conv": take("conv1d.weight").T, "w_out": take("out_proj.weight").T}
        | {"a_log": take("A_log"), "dt_bias": take("dt_bias"), "scale": take("norm.weight")},
    )


def _check_is_unchanged(module: Any, kind: Any, where: str) -> None:
    """Rejects adapters and hooks. Parametrizations are fine: they only change `weight`'s value."""
    nn = require("torch").nn
    for name, part in [("", module), *module.named_children()]:
        expected: Any = type(part) if name else kind
        if name == "conv1d" or "_proj" in name:
            expected = nn.Conv1d if name == "conv1d" else nn.Linear
        forward = type(part).forward
        is_own_norm = forward.__module__ == kind.__module__ and "NormGated" in forward.__qualname__
        if not runs_as(part, expected) or (name == "norm" and not is_own_norm):
            place = f"{name!r} of {where}" if name else where
            raise ValueError(f"{place} has hooks or a custom forward, which cannot be converted")


def _mamba2(module: Any, take: Callable[[str], np.ndarray]) -> Converted:
    layer = Mamba2(
        module.num_heads,
        module.head_dim,
        module.ssm_state_size,
        num_groups=module.n_groups,
        conv_size=module.conv_kernel_size,
        bias=module.in_proj.bias is not None,
        conv_bias=module.conv1d.bias is not None,
        dt_limits=tuple(module.time_step_limit),
        epsilon=module.norm.variance_epsilon,
    )
    if layer.num_groups > 1 and not hasattr(module.norm, "group_size"):
        raise ValueError(
            "this version of transformers normalizes all the groups of Mamba2Mixer together, "
            "unlike the paper and its own later versions: upgrade it"
        )
    params = {"w_x": take("in_proj.weight").T, "d": take("D")}
    if layer.bias:
        params |= {"b_x": take("in_proj.bias"), "b_out": take("out_proj.bias")}
    return Converted(layer, params | ({"b_conv": take("conv1d.bias")} if layer.conv_bias else {}))


def _gated_delta_net(module: Any, take: Callable[[str], np.ndarray]) -> Converted:
    groups, share = module.num_k_heads, module.num_v_heads // module.num_k_heads
    layer = GatedDeltaNet(
        module.num_v_heads,
        module.head_k_dim,
        module.head_v_dim,
        conv_size=module.conv_kernel_size,
        num_key_heads=groups,
        epsilon=module.norm.variance_epsilon,
    )

    def ungrouped(path: str, *widths: int) -> list[np.ndarray]:
        """Regroups columns, which transformers orders by key head, into one block per role."""
        w = take(path).T
        parts = np.split(w.reshape(len(w), groups, -1), np.cumsum(widths[:-1]), axis=-1)
        return [part.reshape(len(w), -1) for part in parts]

    keys, values = module.head_k_dim, share * module.head_v_dim
    columns = ungrouped("in_proj_qkvz.weight", keys, keys, values, values)
    columns += ungrouped("in_proj_ba.weight", share, share)
    return Converted(layer, {"w_x": np.concatenate(columns, axis=-1)})


_READERS = {"Mamba2Mixer": _mamba2, "Qwen3NextGatedDeltaNet": _gated_delta_net}
