"""The example arguments for a module's forward pass, and variants with other sizes and values."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import set_fields
from jaxrnn._core.extras import require
from jaxrnn.interop._assemble import widened

Key = tuple[Any, ...]  # the path to a value in the nested arguments


@dataclasses.dataclass(frozen=True)
class Example:
    """The arguments of `forward`, and a guess at their T and B axes and at the role of each."""

    nested: Any  # a tuple of positional arguments, or a dict of keyword arguments
    names: list[str]  # of the positional parameters
    arguments: dict[Key, Any]  # the leaves, with a `PackedSequence` as its data and its lengths
    axes: tuple[int, int] = (0, 1)
    shape: tuple[int, ...] = ()  # T and B
    roles: dict[Key, str] = dataclasses.field(default_factory=dict)

    def having(self, role: str) -> dict[Key, Any]:
        """The arguments that are a "sequence", a "constant", "lengths" or a "state"."""
        return {key: self.arguments[key] for key, own in self.roles.items() if own == role}

    def with_lengths(self, lengths: list[int], only: Key | None = None) -> "Example":
        changed = {
            key: type(x)(lengths) if isinstance(x, list | tuple) else x.new_tensor(lengths)
            for key, x in self.having("lengths").items()
            if only in (None, key)
        }
        return dataclasses.replace(self, arguments=self.arguments | changed)

    def resized(self, shape: tuple[int, ...]) -> "Example":
        """A copy with that T and B, other values, full lengths and a zero state."""
        torch, rng = require("torch"), np.random.default_rng(0)
        changed = self.with_lengths([shape[0]] * shape[1]).arguments

        def cycled(x: Any, axis: int, count: int) -> Any:
            return x.index_select(axis, torch.arange(count, device=x.device) % x.shape[axis])

        for key, x in self.having("state").items():  # [layers, B, H], or [B, ...]
            axis = -2 if x.shape[-2:-1] == self.shape[1:] else 0
            changed[key] = torch.zeros_like(x if shape == self.shape else cycled(x, axis, shape[1]))
        for key, x in (self.having("sequence") | self.having("constant")).items():
            if self.roles[key] == "sequence":
                x = cycled(x, self.axes[0], shape[0])
            x = cycled(x, self.axes[1] if self.roles[key] == "sequence" else 0, shape[1])
            if x.is_floating_point():
                changed[key] = x + x.new_tensor(rng.normal(0, 0.5, x.shape))
            else:
                changed[key] = x.new_tensor(rng.integers(0, int(x.max()) + 1, x.shape))
        return dataclasses.replace(self, arguments=changed, shape=shape)

    def name_of(self, key: Key) -> str:
        """Its key or field, if no other argument has the same. Otherwise its whole path."""
        if isinstance(key[-1], str) and [other[-1] for other in self.arguments].count(key[-1]) == 1:
            return key[-1]
        first = dict(enumerate(self.names)).get(key[0], f"argument_{key[0]}")
        return "_".join(map(str, (key[0] if isinstance(key[0], str) else first, *key[1:])))

    def sources(self) -> dict[Key, str]:
        """What a `Graph` calls each sequence."""
        keys = list(self.having("sequence"))
        if len(keys) == 1:
            return {keys[0]: "input"}
        if all(isinstance(part, int) for key in keys for part in key):
            return {key: f"input[{i}]" for i, key in enumerate(keys)}
        return {key: self.name_of(key) for key in keys}

    def for_apply(self) -> tuple[PyTree, PyTree]:
        """The time-major `xs`, and the `constants`."""

        def array(x: Any, rank: int) -> np.ndarray:
            if not x.is_floating_point():
                return x.cpu().numpy()
            return widened(x, "example").reshape(*x.shape[: rank - 1], -1)

        xs = {
            source: array(self.arguments[key].movedim(self.axes, (0, 1)), 3)
            for key, source in self.sources().items()
        }
        constants = {self.name_of(key): array(x, 2) for key, x in self.having("constant").items()}
        return tuple(xs.values()) if "input[0]" in xs else xs.get("input", xs), constants or None

    def run(self, module: Any) -> PyTree:
        packing = require("torch").nn.utils.rnn

        def argument(key: Key, original: Any) -> Any:
            x = self.arguments[key]
            x = x.clone() if is_tensor(x) else x  # the module may write to it
            if not _is_packed(original):
                return x
            lengths = self.arguments[*key, "lengths"]
            return packing.pack_padded_sequence(x, lengths, enforce_sorted=False)

        given = _mapped(argument, self.nested)
        return _unpacked(module(**given) if isinstance(given, dict) else module(*given), self.axes)

    def guesses(
        self, states: Collection[Key], ids: Collection[Key], layouts: list[tuple[int, int]]
    ) -> Iterator["Example"]:
        """Each way to read the arguments, given those that are used as a state or looked up."""
        others = {key: x for key, x in self.arguments.items() if key not in states}
        leads = [x for x in others.values() if is_tensor(x) and x.ndim in (2, 3)]
        leads.sort(key=lambda x: (-x.ndim, x.is_floating_point()))
        found = []
        # Static features `[B, F]` look like a sequence with no feature axis if F happens to be T.
        for lead, axes, rank in itertools.product(leads, layouts, (2, 3)):
            if max(axes) < lead.ndim and lead.shape[axes[0]] > 1:
                shape = tuple(lead.shape[axis] for axis in axes)
                roles = {k: _role(x, axes, shape, rank, k in ids) for k, x in others.items()}
                if "sequence" in roles.values() and (axes, roles) not in found:
                    found.append((axes, roles))
                    roles = roles | dict.fromkeys(states, "state")
                    yield dataclasses.replace(self, axes=axes, shape=shape, roles=roles)


def _role(x: Any, axes: tuple[int, int], shape: tuple[int, ...], rank: int, is_ids: bool) -> str:
    numbers = x.tolist() if is_tensor(x) and x.ndim == 1 else x
    is_list = isinstance(numbers, list | tuple) and len(numbers) == shape[1] and not is_ids
    if is_list and all(type(n) is int and 0 < n <= shape[0] for n in numbers):
        return "lengths"
    if not is_tensor(x):
        return "setting"
    has_axes = max(*axes, rank - 1 if x.is_floating_point() else 0) < x.ndim <= 3
    if has_axes and tuple(x.shape[axis] for axis in axes) == shape:
        return "sequence"
    is_static = x.shape[:1] == shape[1:] and x.ndim <= 1 + x.is_floating_point()
    return "constant" if is_static else "unknown"


def read_example(module: Any, example: Any) -> Example:
    torch, signature = require("torch"), inspect.signature(module.forward)
    is_several = isinstance(example, tuple | Mapping) and not _is_packed(example)
    nested = (
        dict(example) if isinstance(example, Mapping) else example if is_several else (example,)
    )
    try:
        signature.bind(**nested) if isinstance(nested, dict) else signature.bind(*nested)
    except TypeError:  # it may take the whole batch as one argument
        nested = (example,) if len(signature.parameters) == 1 else nested
    arguments = {}

    def collect(key: Key, x: Any) -> None:
        if _is_packed(x):
            x, arguments[*key, "lengths"] = torch.nn.utils.rnn.pad_packed_sequence(x)
        x = torch.tensor(np.asarray(x)) if isinstance(x, np.ndarray | jax.Array) else x
        arguments[key] = x.detach() if is_tensor(x) else x

    _mapped(collect, nested)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return Example(nested, names, arguments)


def _mapped(function: Callable[[Key, Any], Any], tree: Any, key: Key = ()) -> Any:
    """Maps the leaves of nested dicts, tuples, lists and dataclasses. A list of ints is a leaf."""
    if isinstance(tree, Mapping):
        entries = {name: _mapped(function, x, (*key, name)) for name, x in tree.items()}
        if not hasattr(tree, "update"):
            return entries
        (tree := copy.copy(tree)).update(entries)
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        set_fields(tree := copy.copy(tree), **_mapped(function, _fields(tree), key))
        return tree
    is_nested = isinstance(tree, list | tuple) and not _is_packed(tree)
    if not is_nested or (key and all(type(x) is int for x in tree)):
        return function(key, tree)
    parts = [_mapped(function, x, (*key, i)) for i, x in enumerate(tree)]
    return getattr(tree, "_make", type(tree))(parts)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _unpacked(tree: Any, axes: tuple[int, int]) -> Any:
    if _is_packed(tree):
        return require("torch").nn.utils.rnn.pad_packed_sequence(tree, batch_first=axes[0] != 0)[0]
    if isinstance(tree, Mapping) or dataclasses.is_dataclass(tree):
        entries = tree if isinstance(tree, Mapping) else _fields(tree)
        return {key: _unpacked(value, axes) for key, value in entries.items()}
    return [_unpacked(part, axes) for part in tree] if isinstance(tree, list | tuple) else tree


def _is_packed(value: Any) -> bool:
    return isinstance(value, require("torch").nn.utils.rnn.PackedSequence)


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "is_cuda")
