"""The PyTorch modules that a model's layers become. Importing this imports PyTorch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn as packing

from jaxrnn import graph
from jaxrnn._core.arrays import PyTree
from jaxrnn._core.checks import check_shape, describe
from jaxrnn._core.layout import as_lengths, check_length_range
from jaxrnn._model import Context, Layer, Node
from jaxrnn._model.containers import runs_by_wiring
from jaxrnn._model.wiring import context_of, params_of, walk
from jaxrnn.activations import parse
from jaxrnn.interop._assemble import to_numpy, two_biases
from jaxrnn.interop._inputs import check_runs
from jaxrnn.interop._places import (
    Classic,
    by_layer,
    is_uniform,
    lacked_setting,
    normalized,
    recurrent_cells,
    state_sizes,
)
from jaxrnn.interop.torch._migration import JOINS, model_of_steps
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm
from jaxrnn.layers.recurrent import GRU, LSTM, Elman
from jaxrnn.layers.stochastic import Dropout
from jaxrnn.layers.wrapper import Frozen
from jaxrnn.stack import Bidirectional

_SAME_NAMES = "sigmoid", "elu", "selu", "celu", "gelu", "threshold"
_ACTIVATIONS: dict[Any, Callable[..., Any]] = {n: getattr(functional, n) for n in _SAME_NAMES} | {
    "none": lambda x: x,
    "relu": functional.leaky_relu,
    "linear": lambda x, a, b: a * x + b,
    "hard_sigmoid": lambda x, a, b: (a * x + b).clamp(0, 1),
    "tanh": lambda x, a, b: a * (b * x).tanh(),
    "absolute": torch.abs,
    "soft_plus": lambda x, a, b: a * functional.softplus(b * x),
    "soft_sign": functional.softsign,
    "relun": lambda x, a, b: functional.leaky_relu(x, a).clamp(max=b),
    "log_sigmoid": functional.logsigmoid,
    "hard_shrink": functional.hardshrink,
    "soft_shrink": functional.softshrink,
    "tanh_shrink": functional.tanhshrink,
    "hard_swish": functional.hardswish,
    "clamp": torch.clamp,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "silu": functional.silu,
    "mish": functional.mish,
    "exp": torch.exp,
}
_MERGES: dict[str, Callable[[Sequence[Any]], Any]] = {
    "concat": lambda xs: torch.cat(list(xs), dim=-1),
    "sum": sum,
    "mul": lambda xs: functools.reduce(torch.mul, xs),
    "mean": lambda xs: sum(xs) / len(xs),
}


_OTHERS = Dense, Embedding, LayerNorm, Dropout, graph.Split
_CELLS = LSTM, GRU, Elman
_DETACH = graph.Function(jax.lax.stop_gradient)
_NAMED_IN_JAX = jax.nn.softmax, jax.nn.log_softmax, jax.nn.mish, jax.numpy.exp


class _Fixed(np.ndarray):
    """Weights that get no gradient."""


class _Leaf(NamedTuple):
    """A layer that is one module or operation in PyTorch."""

    layer: Any  # a string for a join
    name: str
    path: tuple[str, ...]
    params: tuple[Any, ...]  # a cell has two if it reads both ways
    reverse: bool


def _walk(
    layer: Any,
    params: Any,
    x: Any,
    visit: Callable[[_Leaf, Any], Any],
    ctx: Context,
    reverse: bool,
    has_parts: bool,
) -> Any:
    """Passes `x` through the model's graph: tensors if `has_parts`, and otherwise mere names."""
    name = ctx.name_of(layer)
    if type(layer) is graph.Identity:
        return x
    if type(layer) is Frozen:
        params = layer._map_frozen(lambda array: array.view(_Fixed), params)
        return _walk(layer.layer, params, x, visit, ctx, reverse, has_parts)
    if _is_one_module(layer) and not reverse:
        both, inner = params and (params["forward"], params["backward"]), ctx.child("forward")
        return visit(
            _Leaf(
                normalized(layer.forward), inner.name_of(layer.forward), inner._path, both, False
            ),
            x,
        )
    if not runs_by_wiring(layer):
        if type(layer) not in (*_CELLS, *_OTHERS, *JOINS) and layer != _DETACH:
            raise ValueError(f"PyTorch has nothing like {name}")
        if getattr(layer, "axis", -1) not in (-1, 0):
            raise ValueError(f"{name} has an axis that an export's features lack")
        return visit(
            _Leaf(JOINS.get(type(layer)) or normalized(layer), name, ctx._path, (params,), reverse),
            x,
        )
    wiring = layer.wiring()

    def run(label: str, node: Node, x: Any) -> Any:
        own = None if params is None else params_of(wiring, label, params, None, ctx)
        inner = context_of(wiring, label, ctx)
        return _walk(node.layer, own, x, visit, inner, reverse != node.reverse, has_parts)

    ys = walk(wiring, x, run, name, has_parts)
    return visit(_Leaf(wiring.merge, name, ctx._path, (), reverse), ys) if wiring.merge else ys


def _is_one_module(layer: Any) -> bool:
    """Whether PyTorch has one layer for both of its directions."""
    if type(layer) is not Bidirectional or layer.merge != "concat":
        return False
    return type(layer.forward) in _CELLS and normalized(layer.forward) == normalized(layer.backward)


def build(model: Layer, params: PyTree, x: PyTree) -> nn.Module:
    leaves: list[_Leaf] = []
    sources: list[Any] = []  # of each leaf, as the numbers of the leaves before them

    def note(leaf: _Leaf, source: Any) -> int:
        leaves.append(leaf)
        sources.append(source)
        return len(leaves)

    output = _walk(model, params, 0, note, Context(), False, has_parts=False)
    check_runs(model, params, x)
    is_chain = not isinstance(x, dict) and [*sources, output] == list(range(len(leaves) + 1))
    cells = [leaf for leaf in leaves if isinstance(leaf.layer, Classic)]
    dropout = _dropout_between(leaves, cells) if is_chain else None
    return Network(model, leaves, x) if dropout is None else _recurrent(cells, dropout)


def _dropout_between(chain: list[_Leaf], cells: list[_Leaf]) -> float | None:
    """The `dropout` argument, if one `nn.LSTM`, `nn.GRU` or `nn.RNN` can run the whole chain."""
    is_shared = len({cell.params[0]["w_x"].ctypes.data for cell in cells}) < len(cells)
    kinds = {(cell.layer, len(cell.params), cell.reverse) for cell in cells}
    if len(kinds) != 1 or is_shared or cells[0].reverse:
        return None
    if len(chain) == len(cells):
        return 0.0
    match list({leaf.layer for leaf in chain[1::2]}):
        case [Dropout(rate, variational=False)] if len(chain) == 2 * len(cells) - 1:
            return float(rate)
    return None


def _recurrent(leaves: Sequence[_Leaf], dropout: float = 0.0) -> nn.Module:
    cell = (first := leaves[0]).layer
    lacked = lacked_setting(
        cell,
        peepholes=(False,),
        cell_clip=(None,),
        layer_norm=(False,),
        recurrent_dropout=(0,),
        reset_after=(True,),
        gate_activations=(("sigmoid", "sigmoid", "tanh", "sigmoid"),),
        gate_activation=("sigmoid",),
        output_activation=("tanh",),
        activation=("tanh",) if isinstance(cell, GRU) else ("tanh", "relu"),
        projection_size=(None, *range(1, cell.hidden_size)),
    )
    if lacked:
        raise ValueError(f"PyTorch cannot run {first.name}, which has {lacked}")
    kind: Any = nn.GRU
    if isinstance(cell, LSTM):
        kind = functools.partial(nn.LSTM, proj_size=cell.projection_size or 0)
    elif not isinstance(cell, GRU):
        kind = functools.partial(nn.RNN, nonlinearity=cell.activation)
    tensors: dict[str, np.ndarray] = {}
    for number, leaf in enumerate(leaves):
        for way, params in zip(("", "_reverse"), leaf.params, strict=False):
            own = {"weight_ih": params["w_x"].T, "weight_hh": params["w_h"].T}
            if cell.bias:
                own["bias_ih"], b_h = two_biases(params)
                own["bias_hh"] = b_h.view(type(params.get("b_n", params["b"])))
            if "w_p" in params:
                own["weight_hr"] = params["w_p"].T
            tensors |= {f"{key}_l{number}{way}": array for key, array in own.items()}
    options = {"bias": bool(cell.bias), "dropout": dropout, "bidirectional": len(first.params) == 2}
    sizes = len(first.params[0]["w_x"]), int(cell.hidden_size), len(leaves)
    return _with_weights(kind(*sizes, **options, device="meta"), tensors)


def _with_weights(module: nn.Module, arrays: dict[str, np.ndarray]) -> nn.Module:
    """Loads weights into a module made on the "meta" device, which skips random initialization."""
    tensors = {key: torch.tensor(np.ascontiguousarray(a)) for key, a in arrays.items()}
    module.load_state_dict(tensors, assign=True)
    for key, parameter in module.named_parameters():
        parameter.requires_grad_(not isinstance(arrays[key], _Fixed))
    return module


def _module(leaf: _Leaf) -> nn.Module:
    params = leaf.params[0]
    match leaf.layer:
        case Dense(size, bias=bias):
            linear = nn.Linear(len(params["w"]), size, bool(bias), device="meta")
            return _with_weights(
                linear, {"weight": params["w"].T} | ({"bias": params["b"]} if bias else {})
            )
        case Embedding(vocab_size, size, padding_id=padding_id):
            embedding = nn.Embedding(vocab_size, size, padding_id, device="meta")
            return _with_weights(embedding, {"weight": params["table"]})
        case LayerNorm(epsilon=epsilon):
            norm = nn.LayerNorm(len(params["scale"]), float(epsilon), device="meta")
            return _with_weights(norm, {"weight": params["scale"], "bias": params["offset"]})
    return _recurrent([leaf])


def _activation(leaf: _Leaf) -> tuple[str, list[float]]:
    if not callable(activation := leaf.layer.activation if isinstance(leaf.layer, Dense) else None):
        return parse(activation)
    if activation not in _NAMED_IN_JAX:
        raise ValueError(f"PyTorch cannot run {leaf.name}, which has activation={activation!r}")
    return activation.__name__, []


class Network(nn.Module):
    """A jaxrnn model in PyTorch. Its weights are in the ordinary modules of `layers`."""

    def __init__(self, model: Layer, leaves: list[_Leaf], x: PyTree):
        super().__init__()
        self.layers, self._modules_of, numbers = nn.ModuleList(), [], {}
        tables: dict[int, Any] = {}
        for leaf in leaves:
            arrays = jax.tree.leaves(leaf.params)
            key = leaf.layer, *(x.ctypes.data for x in arrays)  # equal for shared weights
            if arrays and key not in numbers:
                numbers[key] = len(self.layers)
                self.layers.append(_module(leaf))
                if isinstance(leaf.layer, Dense | Embedding):  # `Tied` uses one table in both
                    table = leaf.params[0]["w" if isinstance(leaf.layer, Dense) else "table"]
                    module = self.layers[-1]
                    module.weight = tables.setdefault(table.ctypes.data, module.weight)
            self._modules_of.append((numbers.get(key), _activation(leaf)))
        self._model, self._ranks = model, jax.tree.map(lambda one: 2 + one.ndim, x)
        layers = by_layer(places := list(recurrent_cells(model)))
        self._places = {
            p.path: (i, way) for i, own in enumerate(layers) for way, p in enumerate(own)
        }
        self._sizes = [(len(layer), state_sizes(layer[0].cell)) for layer in layers]
        self._is_stacked = is_uniform(places)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_steps" not in state:
            return
        steps, activations, inputs, _ = (
            self.__dict__.pop(name) for name in ("_steps", "_activations", "_inputs", "_outputs")
        )
        self._model, leaves = model_of_steps(state), list[_Leaf]()
        _walk(self._model, None, None, lambda leaf, _: leaves.append(leaf), Context(), False, False)
        self._places = {leaf.path: step[-1] for leaf, step in zip(leaves, steps, strict=True)}
        self._modules_of = list(zip(state["_modules_of"], activations, strict=True))
        self._ranks = jax.tree.map(lambda x: 2 if x.is_ids else 3, inputs)

    def forward(self, xs: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Returns `(ys, state)` for `xs [T, B, ...]`."""
        structure: Any = jax.tree.structure(self._ranks)
        if structure != jax.tree.structure(xs):
            wanted = list(self._ranks) if isinstance(self._ranks, dict) else "one tensor"
            raise ValueError(f"xs must hold {wanted}, but is {describe(xs)}")
        for rank, x in zip(jax.tree.leaves(self._ranks), jax.tree.leaves(xs), strict=True):
            if x.ndim != rank:
                axes = "token ids [T, B]" if rank == 2 else "[T, B, features]"
                raise ValueError(f"xs must hold {axes}, but holds {describe(x)}")
        num_steps, num_rows = jax.tree.leaves(xs)[0].shape[:2]
        if lengths is not None:
            lengths = as_lengths(to_numpy(lengths, "lengths"))
            check_shape(lengths, (num_rows,), "lengths", "[B]")
            check_length_range(lengths, num_steps)
            lengths = torch.tensor(lengths).long()
        starts, modules = self._by_layer(state, num_rows), iter(self._modules_of)
        ends: list[list[Any]] = [[] for _ in self._sizes]

        def run(leaf: _Leaf, x: Any) -> Any:
            layer, (number, (activation, constants)) = leaf.layer, next(modules)
            if isinstance(layer, str):
                return _MERGES[layer](x if isinstance(x, tuple) else (x,))
            if layer == _DETACH:
                return x.detach()
            if isinstance(layer, graph.Split):
                return x.split(layer._lengths(x.shape[-1]), dim=-1)
            if isinstance(layer, Dropout):
                ones = torch.ones_like(x[:1] if layer.variational else x)
                return x * functional.dropout(ones, layer.rate, self.training)
            if not isinstance(layer, Classic):
                return _ACTIVATIONS[activation](self.layers[number](x), *constants)
            place, way = self._places[leaf.path]
            start = starts[place] and [state[way:] for state in starts[place]]
            y, end = _run(self.layers[number], leaf.reverse, x, start, lengths)
            ends[place].append(end)
            return y

        masked = functools.partial(jax.tree.map, lambda x: _masked(x, lengths))
        ys = _walk(self._model, None, masked(xs), run, Context(), False, has_parts=True)
        return masked(ys), self._concatenated_state(ends)

    def _by_layer(self, state: Any, num_rows: int) -> list[Any]:
        if state is None:
            return [None] * len(self._sizes)
        arrays = [state] if isinstance(state, torch.Tensor) else list(state)
        groups = self._sizes
        if self._is_stacked:
            groups = [(sum(num_directions for num_directions, _ in groups), groups[0][1])]
        wanted = [(count, num_rows, size) for count, sizes in groups for size in sizes]
        if (found := [tuple(getattr(array, "shape", ())) for array in arrays]) != wanted:
            raise ValueError(f"state must hold tensors of the shapes {wanted}, but holds {found}")
        if self._is_stacked:
            return list(zip(*(array.split(self._sizes[0][0]) for array in arrays), strict=True))
        remaining = iter(arrays)
        return [list(itertools.islice(remaining, len(sizes))) for _, sizes in self._sizes]

    def _concatenated_state(self, ends: list[list[Any]]) -> Any:
        if self._is_stacked:
            ends = [[end for layer in ends for end in layer]]
        arrays = [torch.cat(parts) for layer in ends for parts in zip(*layer, strict=True)]
        return arrays if not self._is_stacked else arrays[0] if len(arrays) == 1 else tuple(arrays)


def _run(module: Any, reverse: bool, xs: Any, start: Any, lengths: Any) -> tuple[Any, Any]:
    if start is not None:
        start = tuple(s[: 1 + module.bidirectional].contiguous() for s in start)
        start = start if len(start) == 2 else start[0]
    xs, num_steps = _reversed(xs, lengths) if reverse else xs, len(xs)
    if lengths is None:
        ys, end = module(xs, start)
    else:  # PyTorch rejects an empty row, so run it for one step and then restore its state
        packed = packing.pack_padded_sequence(xs, lengths.clamp(min=1), enforce_sorted=False)
        ys, end = module(packed, start)
        ys, _ = packing.pad_packed_sequence(ys, total_length=num_steps)
        has_steps = (lengths > 0)[:, None].to(xs.device)
        start = jax.tree.map(torch.zeros_like, end) if start is None else start
        end = jax.tree.map(functools.partial(torch.where, has_steps), end, start)
    return _reversed(ys, lengths) if reverse else ys, jax.tree.leaves(end)


def _reversed(xs: Any, lengths: Any) -> Any:
    """Reverses each row's real steps, and leaves the padding at the end."""
    if lengths is None:
        return xs.flip(0)
    steps = (lengths - 1 - torch.arange(len(xs))[:, None]) % len(xs)
    return xs.take_along_dim(steps[..., None].to(xs.device), dim=0)


def _masked(xs: Any, lengths: Any) -> Any:
    if lengths is None:
        return xs
    is_padding = (torch.arange(len(xs))[:, None] >= lengths).to(xs.device)
    return xs.masked_fill(is_padding.reshape(*is_padding.shape, *[1] * (xs.ndim - 2)), 0)
