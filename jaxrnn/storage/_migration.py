"""Opens what earlier releases stored: the old names in their pickles, and their old settings."""

import sys
import types
from collections.abc import Mapping
from typing import Any

from jaxrnn._core.checks import set_fields
from jaxrnn.activations import Clipped
from jaxrnn.graph.nodes import Activation
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.wrapper import Wrapper


def migrated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A built-in layer's settings, with the activation "relu_n" renamed to "relun"."""

    def renamed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(renamed, value))
        return "relun" if isinstance(value, str) and value == "relu_n" else value

    return {name: renamed(v) if "activation" in name else v for name, v in settings.items()}


class _FrozenDict(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["_entries"])


class _Derived:
    """A part of a graph's "_wired", which is not needed any more."""

    def __new__(cls, *fields: Any) -> Any:
        return None


class _Step:
    """A step of a module from `to_torch`, which makes a graph of them when it is opened."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


def open_old_pickles() -> None:
    derived = dict.fromkeys(("Node", "Source", "Wiring"), _Derived)
    removed_modules: dict[str, Any] = {
        "jaxrnn.graph._wiring": {"FrozenDict": _FrozenDict},
        "jaxrnn.interop._program": {"Step": _Step, "Value": type("Value", (), {})},
        "jaxrnn.layers._wiring": derived,
        "jaxrnn.layers.base": derived | {"Wrapper": Wrapper},
    }
    for name, classes in removed_modules.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(classes)
    for kind in Activation, Clipped, Conv1D, Dense, Elman, GRU, LSTM:
        kind.__setstate__ = lambda self, state: set_fields(self, **migrated(state))  # type: ignore[union-attr]
