"""Converts PyTorch operations to layers. Each method has its operation's name and signature.

An argument that depends on the model's input is passed as its provenance array (see
`_provenance.py`). Any other argument is still a tensor.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import graph
from jaxrnn._model import Layer
from jaxrnn.activations import Activation, written_out
from jaxrnn.interop import _network
from jaxrnn.interop._assemble import float_weights, to_numpy
from jaxrnn.interop._network import Value
from jaxrnn.interop.torch._cells import frozen_params, read_cells
from jaxrnn.interop.torch._provenance import ProvenanceTracker, Rows, Unsupported
from jaxrnn.interop.torch._weights import Weights, identity
from jaxrnn.layers.affine import Affine
from jaxrnn.layers.convolution import Conv1D
from jaxrnn.layers.feedforward import Dense, Embedding, LayerNorm, RMSNorm
from jaxrnn.layers.pooling import Pool, Pool1D
from jaxrnn.layers.stochastic import Dropout

Provenance = np.ndarray


def _softplus(beta: float = 1.0, threshold: float = 20.0) -> Activation:
    if threshold < 15:  # from there on, the two branches agree in float32
        raise Unsupported(f"turns linear at a threshold of {threshold}")
    return "soft_plus", 1 / beta, beta


def _number(bound: Any) -> Any:
    if not isinstance(bound, int | float | np.number):
        raise Unsupported("has a bound that is not a plain number")
    return bound


_SAME_NAMES = "relu", "tanh", "sigmoid", "silu", "selu", "softsign", "log_sigmoid"
ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    **{name: functools.partial(str, name) for name in _SAME_NAMES},
    "gelu": lambda approximate="none": "gelu" if approximate == "none" else jax.nn.gelu,
    "leaky_relu": lambda negative_slope=0.01: ("relu", negative_slope),
    "elu": lambda alpha=1.0: ("elu", alpha),
    "celu": lambda alpha=1.0: ("celu", alpha),
    "softplus": _softplus,
    "hardtanh": lambda min_val=-1.0, max_val=1.0: ("clamp", min_val, max_val),
    "clamp": lambda min=None, max=None: (
        "clamp",
        -np.inf if min is None else _number(min),
        np.inf if max is None else _number(max),
    ),
    "relu6": lambda: ("relun", 0, 6),
    "hardsigmoid": lambda: "hard_sigmoid",
    "hardswish": lambda: "hard_swish",
    "tanhshrink": lambda: "tanh_shrink",
    "abs": lambda: "absolute",
    "neg": lambda: ("linear", -1, 0),
    "mish": lambda: jax.nn.mish,
    "exp": lambda: jnp.exp,
}
_MAX_TERMS = 8


class State(Unsupported):
    """An initial state from the caller, or a final `c`. `apply` handles these outside the graph."""

    def __init__(self, message: str, *keys: Any, ids: np.ndarray | None = None):
        super().__init__(message)
        self.keys = keys  # the arguments that it comes from
        self.ids = ids  # the number of each element, counted through those arguments


class Norm(Unsupported):
    """The norm of each feature vector, which is supported only for dividing that same vector."""

    def __init__(self, provenance: Provenance, axis: int):
        super().__init__("norm is supported only for dividing its own input")
        self.provenance, self.axis = provenance, axis


class Operations:
    def __init__(self, tracker: ProvenanceTracker, weights: Weights):
        self._tracker, self.weights = tracker, weights
        self._tables: dict[Any, Value] = {}
        self._sums: dict[Value, tuple[Value, int]] = {}  # what each adds up, and how many steps
        self.states: dict[int, int] = {}  # the hidden size of each value that is an `h_n`

    def _add(
        self, x: Rows, layer: Layer, params: Any, width: int | None = None, **tensors: Any
    ) -> Provenance:
        """`tensors` has what each of the params is made from."""
        path = (self.weights.label(tensors.values(), type(layer).__name__.lower()),)
        options = self.weights.options(dict.fromkeys(params) | tensors)
        return self._replaced(x, _network.add(path, layer, params, x.value, width=width, **options))

    def _replaced(self, x: Rows, value: Value) -> Provenance:
        return self._tracker.write(x._replace(value=value))

    def _read_sequence(self, provenance: Provenance) -> tuple[Value, np.ndarray]:
        """For a tensor `[T, B, features]`: its value, and the order of its batch rows."""
        value, positions, _ = self._tracker.read(provenance, -1)
        rows, steps = (
            positions[0] % self._tracker.num_rows,
            self._tracker.in_order(len(positions))[:, :1],
        )
        if positions.ndim != 2 or value.is_vector or not np.array_equal(positions, steps + rows):
            raise Unsupported("runs along an axis that is not time, or over reordered steps")
        return value, rows

    def _write_sequence(self, value: Value, rows: np.ndarray, num_steps: int) -> Provenance:
        return self._tracker.write(Rows(value, self._tracker.in_order(num_steps)[:, rows], -1))

    def activation(
        self, name: str, input: Provenance, *arguments: Any, inplace: bool = False, **options: Any
    ) -> Provenance:
        x, function = (
            self._tracker.read_any(input),
            written_out(ACTIVATIONS[name](*arguments, **options)),
        )
        return self._replaced(x, _network.activate((name,), function, x.value))

    def detach(self, input: Provenance) -> Provenance:
        tracker = self._tracker
        for owner in np.unique(tracker.owners(input[input > 0])).tolist():
            if tracker.values[owner].width:  # ids have no gradient
                layer = graph.Function(jax.lax.stop_gradient)
                value = _network.add(("detach",), layer, {}, tracker.values[owner])
                if owner in self.states:
                    self.states[len(tracker.values)] = self.states[owner]
                input = tracker.replaced(input, owner, value)
        return input

    def softmax(
        self, input: Provenance, dim: int | None = None, *_: Any, name: str = "softmax", **__: Any
    ) -> Provenance:
        x = self._tracker.read(input, int(input.ndim not in (0, 1, 3)) if dim is None else dim)
        return self._replaced(x, _network.activate((name,), getattr(jax.nn, name), x.value))

    log_softmax = functools.partialmethod(softmax, name="log_softmax")

    def dropout(
        self, input: Provenance, p: float = 0.5, train: bool = False, *, training: bool = False,
        inplace: bool = False, variational: bool = False,
    ) -> Provenance:  # fmt: skip
        if p and (train or training):
            raise Unsupported("is random even in eval mode: pass it training=self.training")
        layer = Dropout(p, variational=variational)
        return self._add(self._tracker.read_any(input), layer, {}) if p else input

    dropout1d = functools.partialmethod(dropout, variational=True)

    def embedding(
        self, input: Provenance, weight: Any, padding_idx: int | None = None, **options: Any
    ) -> Provenance:
        x, table = self._tracker.read(input, None), _array(weight)
        if x.value.width or not isinstance(x.value.layer, graph.Constant | None):
            raise Unsupported("looks up ids that are not an input")
        if options.get("scale_grad_by_freq"):
            self.weights.other_gradients.add("an embedding has scale_grad_by_freq")
        padding_id = None if padding_idx is None else padding_idx % len(table)
        layer = Embedding(*table.shape, padding_id=padding_id)
        provenance = self._add(
            x._replace(axis=-1), layer, {"table": table}, layer.size, table=weight
        )
        self._tables[identity(weight)] = self._tracker.values[-1]
        return provenance

    def linear(self, input: Provenance, weight: Any, bias: Any = None) -> Provenance:
        x, w = self._tracker.read(input, -1), _array(weight).T
        if embedding := self._tables.get(identity(weight)):
            b = np.zeros_like(w[0]) if bias is None else _array(bias)
            tensors = {"embedding/table": weight, "b": bias}
            frozen = [name for name, own in tensors.items() if self.weights.is_frozen(own)]
            return self._replaced(x, _network.tie(embedding, x.value, b, frozen))
        params = {"w": w} | ({} if bias is None else {"b": _array(bias)})
        layer = Dense(w.shape[1], bias=bias is not None)
        return self._add(x, layer, params, layer.size, w=weight, b=bias)

    def matmul(self, input: Provenance, other: Any) -> Provenance:
        if isinstance(other, Provenance) or not isinstance(input, Provenance) or other.ndim != 2:
            raise Unsupported("multiplies by something other than a matrix of weights")
        return self.linear(input, other.T)

    def layer_norm(
        self,
        input: Provenance,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Provenance:
        x, scale = self._normalized(input, normalized_shape, weight)
        params = {"scale": scale, "offset": 0 * scale if bias is None else _array(bias)}
        return self._add(x, LayerNorm(epsilon=eps), params, scale=weight, offset=bias)

    def rms_norm(
        self, input: Provenance, normalized_shape: Any, weight: Any = None, eps: float | None = None
    ) -> Provenance:
        x, scale = self._normalized(input, normalized_shape, weight)
        layer = RMSNorm(epsilon=float(np.finfo(scale.dtype).eps) if eps is None else eps)
        return self._add(x, layer, {"scale": scale}, scale=weight)

    def normalize(
        self, input: Provenance, p: float = 2, dim: int = 1, eps: float = 1e-12, out: Any = None
    ) -> Provenance:
        x, size = self._tracker.read(input, dim), input.shape[dim]
        if p != 2:
            raise Unsupported("uses a norm other than the Euclidean one")
        if eps > 1e-8:
            raise Unsupported(f"has an eps of {eps}, which shows in the results for small vectors")
        params = {"scale": np.full(size, size**-0.5, "f")}
        return self._add(x, RMSNorm(epsilon=eps**2 / size), params)

    def norm(
        self, input: Provenance, p: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any
    ) -> Norm:
        if p not in (2, "fro", None) or dim is None or np.size(dim) != 1 or not keepdim:
            raise Unsupported("is supported only as a Euclidean norm along one axis, with keepdim")
        return Norm(input, _first_int(dim))

    def _normalized(self, input: Provenance, shape: Any, weight: Any) -> tuple[Rows, np.ndarray]:
        if np.size(shape) != 1:
            raise Unsupported("normalizes over several axes")
        scale = np.ones(shape, "f") if weight is None else _array(weight)
        return self._tracker.read(input, -1), scale

    def batch_norm(
        self, input: Provenance, running_mean: Any, running_var: Any, weight: Any = None,
        bias: Any = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    ) -> Provenance:  # fmt: skip
        if training:
            raise Unsupported("uses the statistics of the batch, even in eval mode")
        x, mean = self._tracker.read(input, 1), _array(running_mean)
        gain, offset = (
            np.full_like(mean, n) if t is None else _array(t) for t, n in ((weight, 1), (bias, 0))
        )
        norm = _network.batch_norm((gain, offset, mean, _array(running_var)), eps)
        options = self.weights.options({"scale": weight, "offset": bias}, identity(running_mean))
        path = (self.weights.label([running_mean], "batch_norm"),)
        return self._replaced(x, _network.add(path, *norm, x.value, width=len(mean), **options))

    def conv1d(
        self, input: Provenance, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1,
    ) -> Provenance:  # fmt: skip
        w, stride, dilation = _array(weight).T, _first_int(stride), _first_int(dilation)
        total_padding = dilation * (len(w) - 1)
        named = {"same": (total_padding // 2, total_padding - total_padding // 2), "valid": (0, 0)}
        before, after = named[padding] if isinstance(padding, str) else (_first_int(padding),) * 2
        steps = input.transpose(2, 0, 1)
        first, last = np.flatnonzero(steps.any(axis=(1, 2)))[[0, -1]].tolist()  # after a `pad`
        zeros = before + first, after + len(steps) - 1 - last
        value, rows = self._read_sequence(steps[first : last + 1])
        layer = Conv1D(
            w.shape[2],
            len(w),
            stride=stride,
            dilation=dilation,
            groups=groups,
            padding=zeros,
            bias=bias is not None,
        )
        params = {"w": w} | ({} if bias is None else {"b": _array(bias)})
        path, options = (
            self.weights.label([weight], "conv1d"),
            self.weights.options({"w": weight, "b": bias}),
        )
        value = _network.add_temporal((path,), layer, params, value, width=layer.size, **options)
        return self._write_sequence(
            value, rows, int(layer.output_lengths(np.array(last + 1 - first)))
        ).transpose(1, 2, 0)

    def max_pool1d(
        self, input: Provenance, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False, mode: str = "max",
    ) -> Provenance:  # fmt: skip
        if _first_int(padding) or _first_int(dilation) != 1 or ceil_mode:
            raise Unsupported("has padding, dilation or ceil_mode")
        if _first_int(kernel_size) == input.shape[-1]:
            return self._reduce(mode, input, -1, True)
        value, rows = self._read_sequence(input.transpose(2, 0, 1))
        layer = Pool1D(mode, _first_int(kernel_size), stride=_first_int(stride) if stride else None)
        count = int(layer.output_lengths(np.array(input.shape[-1])))
        return self._write_sequence(
            _network.add_temporal((f"{mode}_pool",), layer, {}, value), rows, count
        ).transpose(1, 2, 0)

    def avg_pool1d(
        self, input: Provenance, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True,
    ) -> Provenance:  # fmt: skip
        return self.max_pool1d(input, kernel_size, stride, padding, 1, ceil_mode, mode="mean")

    def adaptive_max_pool1d(
        self, input: Provenance, output_size: Any, return_indices: bool = False, mode: str = "max"
    ) -> Provenance:
        if _first_int(output_size) != 1:
            raise Unsupported("has an output_size other than 1")
        return self._reduce(mode, input, -1, True)

    adaptive_avg_pool1d = functools.partialmethod(adaptive_max_pool1d, mode="mean")

    def _reduce(
        self, mode: str, input: Provenance, dim: Any = None, keepdim: bool = False, axis: Any = None
    ) -> Provenance:
        if np.size(dim := axis if dim is None else dim) != 1 or dim is None:
            raise Unsupported("reduces over several axes")
        dim, count = _first_int(dim) % input.ndim, input.shape[_first_int(dim)]
        terms = np.moveaxis(input, dim, 0)
        try:
            x = self._tracker.read_any(terms)
        except Unsupported:  # it may reduce over a few directions or layers instead
            if count > _MAX_TERMS:
                raise
            result = self._merge({"sum": "add", "max": "maximum"}.get(mode, mode), *terms)
        else:
            steps, rows = np.divmod(x.positions, self._tracker.num_rows)
            if (
                x.axis == 0
                or x.value.is_vector
                or count != steps.max() + 1
                or (rows != rows[:1]).any()
            ):
                raise Unsupported("reduces over something other than time")
            self._sums[pooled := _network.pool((mode,), mode, x.value)] = x.value, count
            result = self._tracker.write(Rows(pooled, rows[0], x.axis and x.axis - 1))
        return np.expand_dims(result, dim) if keepdim else result

    mean = functools.partialmethod(_reduce, "mean")
    sum = functools.partialmethod(_reduce, "sum")
    amax = functools.partialmethod(_reduce, "max")

    def max(self, input: Provenance, dim: Any = None, **options: Any) -> Any:
        if isinstance(dim, Provenance) or hasattr(dim, "is_floating_point"):
            return self._merge("maximum", input, dim)
        return self._reduce("max", input, dim, **options), Unsupported(
            "the indices that max returns are not supported"
        )

    def _merge(self, how: str, *terms: Any) -> Provenance:
        if not all(isinstance(term, Provenance) for term in terms):
            raise Unsupported("has a constant among its arguments")
        rank, tracker = max(term.ndim for term in terms), self._tracker
        terms = tuple(term.reshape((1,) * (rank - term.ndim) + term.shape) for term in terms)
        x = tracker.read_any(max(terms, key=np.size))
        parts = [
            (value, np.broadcast_to(own, x.positions.shape) if value.is_static else own)
            for value, own, _ in (tracker.read(term, x.axis) for term in terms)
        ]
        values, positions = tracker.aligned(parts)
        merged = dataclasses.replace(_network.merge((how,), how, *values), width=x.value.width)
        return tracker.write(Rows(merged, positions, x.axis))

    maximum = functools.partialmethod(_merge, "maximum")
    minimum = functools.partialmethod(_merge, "minimum")

    def add(self, input: Any, other: Any, alpha: float = 1) -> Provenance:
        if not isinstance(other, Provenance):
            return self._affine(input, 1, alpha * _constant(other), offset_from=other)
        if not isinstance(input, Provenance):
            return self._affine(other, alpha, _constant(input), offset_from=input)
        return self._merge("add", input, self._affine(other, alpha, 0))

    def sub(self, input: Any, other: Any, alpha: float = 1) -> Provenance:
        return self.add(input, other, -alpha)

    def rsub(self, input: Any, other: Any) -> Provenance:
        return self.add(other, input, -1)

    def mul(self, input: Any, other: Any) -> Provenance:
        input, other = (input, other) if isinstance(input, Provenance) else (other, input)
        if isinstance(other, Provenance):
            return self._merge("multiply", input, other)
        return self._affine(input, _constant(other), 0, scale_from=other)

    def div(self, input: Any, other: Any, rounding_mode: str | None = None) -> Provenance:
        if rounding_mode:
            raise Unsupported("rounds its result")
        if isinstance(other, Norm) and other.provenance is input:
            return self.normalize(input, dim=other.axis)
        if isinstance(other, Provenance | Norm):
            raise Unsupported("divides by something that depends on the input")
        x = self._tracker.read_any(input)
        terms, count = self._sums.get(x.value, (x.value, None))
        if x.value.layer == Pool("sum") and np.all(_constant(other) == count):
            return self._replaced(x, _network.pool(("mean",), "mean", terms))
        return self._affine(input, 1 / _constant(other), 0, scale_from=other)

    def _affine(
        self,
        input: Provenance,
        scale: Any,
        offset: Any,
        scale_from: Any = None,
        offset_from: Any = None,
    ) -> Provenance:
        """`scale_from` and `offset_from` are the tensors that those numbers are computed from."""
        sources = {"scale": scale_from, "offset": offset_from}
        learned = {name: x for name, x in sources.items() if _is_learned(x)}
        if any(x.numel() == 1 for x in learned.values()):
            self.weights.other_gradients.add("it learns a scalar, which becomes a constant")
        if np.broadcast(input, scale, offset).shape != input.shape:
            raise Unsupported("broadcasts the input against a constant")
        if np.all(scale == 1) and np.all(offset == 0) and not learned:
            return input
        x, vectors = self._tracker.read_any(input), []
        for constant in scale, offset:
            broadcast = np.broadcast_to(np.asarray(constant, "f"), input.shape)
            by_row = (broadcast if x.axis is None else np.moveaxis(broadcast, x.axis, -1)).reshape(
                x.positions.size, -1
            )
            if (by_row != by_row[:1]).any():
                raise Unsupported("has a constant that differs between steps or rows")
            vectors.append(by_row[0])
        if np.ndim(scale) == np.ndim(offset) == 0:
            return self._replaced(
                x, _network.activate(("scale",), ("linear", float(scale), float(offset)), x.value)
            )
        params = dict(zip(sources, vectors, strict=True))
        options = self.weights.options(
            dict.fromkeys(sources) | learned, np.array(vectors).tobytes()
        )
        return self._replaced(x, _network.add(("scale",), Affine(), params, x.value, **options))

    def _recurrent(self, nonlinearity: str | None, input: Provenance, *arguments: Any) -> list[Any]:
        is_packed = isinstance(arguments[3], bool) and not isinstance(arguments[2], bool)
        starts, weights, has_bias, depth, rate, _, is_bidirectional = arguments[is_packed:][:7]
        for start in starts if isinstance(starts, list | tuple) else [starts]:
            is_given = isinstance(start, State) and start.keys
            if not is_given and (isinstance(start, Provenance | Unsupported) or start.any()):
                raise Unsupported(
                    "starts from a state that is learned, computed, or left from a call"
                )
            if _is_learned(start):
                self.weights.other_gradients.add("it learns an initial state, which is still zero")
        is_batch_first = not is_packed and arguments[7]
        steps = input.reshape(len(arguments[0]), -1, input.shape[-1]) if is_packed else input
        value, rows = self._read_sequence(
            steps := steps.swapaxes(0, 1) if is_batch_first else steps
        )

        per_cell = len(weights) // (depth * (1 + is_bidirectional))
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_bias, "weight_hr"][
            :per_cell
        ]
        keys = [
            f"{name}_l0{way}" for way in ("", "_reverse")[: 1 + is_bidirectional] for name in names
        ]
        label, ends = self.weights.label(weights, "rnn"), []
        for number in range(depth):
            own = dict(zip(keys, weights[number * len(keys) :], strict=False))
            if number and rate:
                value = _network.add((f"{label}.dropout_{number - 1}",), Dropout(rate), {}, value)
            size, path = (
                own["weight_hh_l0"].shape[1],
                (f"{label}.{number}" if depth > 1 else label,),
            )
            cells = read_cells(own, f"{label}.", nonlinearity, 0.0)
            options = self.weights.options(own)
            options["frozen"] = frozen_params(cells.params, frozen := options["frozen"])
            is_split = any("bias_ih" in k and k.replace("_ih", "_hh") not in frozen for k in frozen)
            if is_split and "b_n" in cells.params.get("forward", cells.params):
                self.weights.other_gradients.add(f"only the input bias of {label!r} is frozen")
            value = _network.add_temporal(
                path, *cells, value, width=size * (1 + is_bidirectional), **options
            )
            self.states[len(self._tracker.values)] = size
            ends += np.split(
                self._tracker.write(Rows(_network.last_of(value), rows, -1)),
                1 + is_bidirectional,
                -1,
            )
        ys = self._write_sequence(value, rows, len(steps))
        ys = (
            ys.reshape(len(input), -1) if is_packed else ys.swapaxes(0, 1) if is_batch_first else ys
        )
        return [
            ys,
            np.stack(ends),
            State(f"the cell state c_n of {label!r} is used, which is not supported"),
        ]

    lstm = gru = functools.partialmethod(_recurrent, None)
    rnn_tanh = functools.partialmethod(_recurrent, "tanh")
    rnn_relu = functools.partialmethod(_recurrent, "relu")


def _array(weight: Any) -> np.ndarray:
    if isinstance(weight, Provenance):
        raise Unsupported("has weights that depend on the input")
    return float_weights(weight, tuple(weight.shape), "a weight")


def _constant(value: Any) -> np.ndarray:
    """Collapses a uniform array to a scalar, such as a padding mask, which is all ones here."""
    array = to_numpy(value, "a constant").astype(float)
    is_learned = _is_learned(value) and array.size > 1
    return array if is_learned or (array != array.flat[0]).any() else np.array(array.flat[0])


def _is_learned(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _first_int(value: Any) -> int:
    return int(np.ravel(value)[0])
