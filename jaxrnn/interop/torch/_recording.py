"""Intercepts a forward pass with a `TorchFunctionMode`, and records each tensor's provenance."""

import builtins
import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrnn._core.extras import require
from jaxrnn.interop._network import MAX_SIZE
from jaxrnn.interop.torch._example import is_tensor
from jaxrnn.interop.torch._operations import ACTIVATIONS, Norm, Operations, State
from jaxrnn.interop.torch._provenance import ProvenanceTracker, Unsupported
from jaxrnn.interop.torch._sizes import Size, sized
from jaxrnn.interop.torch._weights import Weights

_DATA_MOVEMENT = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("transpose", "permute", "swapaxes", "movedim", "moveaxis", "t", "T", "mT", "flip", "pad"),
    *("getitem", "select", "narrow", "index_select", "gather", "take_along_dim", "expand"),
    *("repeat", "repeat_interleave", "cat", "concat", "concatenate", "stack", "hstack", "chunk"),
    *("split", "tensor_split", "unbind", "pack_padded_sequence", "pad_packed_sequence"),
)
_CASTS = (
    *("contiguous", "cpu", "clone", "to", "type", "type_as"),
    *("float", "double", "half", "bfloat16", "long", "int"),
)
_DETACHES = "detach", "data"
RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"
# What may be done to a state on its way to or from a layer: it is split up, but not changed.
_ON_STATES = {*_DATA_MOVEMENT, *_CASTS, *_DETACHES} - {
    "flip",
    "pad",
    "expand",
    "repeat",
    "repeat_interleave",
}
# These read nothing but the shape and the dtype of their first argument, or of their second.
_METADATA = (
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "requires_grad"),
    *("is_cuda", "is_cpu", "is_nested", "is_sparse", "is_floating_point", "is_contiguous"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "zeros_like", "ones_like"),
    "stride",
)
_LIMITS = (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "clamp",
    "clamp_min",
    "clamp_max",
    "minimum",
    "maximum",
)
_FILLS = "masked_fill", "where", "mul", "pad_packed_sequence"
_LIKE_OTHER = "to", "type_as", "view_as", "reshape_as", "expand_as"
_ALIASES = {
    **{"radd": "add", "iadd": "add", "isub": "sub", "rmul": "mul", "imul": "mul", "clip": "clamp"},
    **{"truediv": "div", "itruediv": "div", "idiv": "div", "multiply": "mul", "mm": "matmul"},
}
_PATCHING = threading.RLock()


class Recording:
    def __init__(self, module: Any, shape: tuple[int, ...] = (1, 1)):
        torch = require("torch")
        self.tracker = ProvenanceTracker(*shape)
        self.operations = Operations(self.tracker, Weights(module))
        self.called: list[str] = []  # the names of the operations on the data
        self.converted: list[str] = []  # and of those that became layers
        self.boundaries: set[tuple[int, int]] = set()  # as in `Size`
        self.sized: set[int] = set()  # the ids of the constants that depend on T, B or the lengths
        self.states: set[Any] = set()  # the arguments that are used as an initial state
        self.ids: set[Any] = set()  # and those that are looked up in an embedding
        self.faults: list[str] = []  # why no result can be trusted, whatever its provenance
        self.floats = {torch.float32, torch.float64, *(p.dtype for p in module.parameters())}
        self.has_large_number = False  # such as the -1e9 that hides padding from a maximum
        self.has_other_state_layout = False  # than that of `nn.LSTM`
        self._last_h = 0  # the lowest id in the initial `h` of the latest layer
        self._known: dict[int, tuple[Any, int, bool]] = {}  # provenance, writes so far, grad mode
        self._writes: dict[int, int] = {}  # the number of writes to each storage that holds data
        self._written: list[int] | None = None  # the storages that the running call wrote to
        self._alive: list[Any] = []  # so that nothing else gets the same id or address

    def record(self, tensor: Any, provenance: np.ndarray | Unsupported) -> None:
        writes = self._writes.setdefault(_memory(tensor), 0)
        self._known[id(tensor)] = provenance, writes, require("torch").is_grad_enabled()
        self._alive.append(tensor)

    def _holds_data(self, tree: Any) -> bool:
        return any(is_tensor(x) and _memory(x) in self._writes for x in leaves(tree))

    def provenance_of(self, tensor: Any, is_differentiated: bool = False) -> Any:
        """A tensor's provenance. Anything that does not depend on the input is returned as is."""
        if not self._holds_data(tensor):
            return tensor
        if isinstance(tensor, list | tuple):
            parts = [self.provenance_of(part, is_differentiated) for part in tensor]
            return parts if isinstance(tensor, list) else tuple(parts)
        provenance, writes, had_grad = self._known.get(id(tensor), (None, None, True))
        if writes != self._writes[_memory(tensor)]:
            return Unsupported(
                "it changes a tensor in place, through a view of it or by assignment"
            )
        if is_differentiated and not had_grad and isinstance(provenance, np.ndarray):
            if isinstance(tensor.grad_fn, require("torch").autograd.function.BackwardCFunction):
                self.operations.weights.other_gradients.add(
                    f"it uses {type(tensor.grad_fn).__name__}"
                )
            else:
                return self.operations.detach(provenance)
        return provenance

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        torch, plain_len = require("torch"), len

        class Functions(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
            def __torch_function__(
                _, function: Any, __: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                self._written = list[int]()
                try:
                    return self._call(function, args, kwargs or {})
                finally:
                    self._written = None

        # Only the operators' schemas tell reliably what a call writes to.
        class Operators(require("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
            _should_skip_dynamo = classmethod(lambda _: False)  # importing it takes seconds

            def __torch_dispatch__(
                _, operator: Any, __: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                with torch._C.DisableTorchFunction():
                    self._dispatched(operator, args, kwargs or {})
                    return operator(*args, **kwargs or {})

        def sized_len(x: Any) -> int:  # the built-in one would turn a `Size` into a plain int
            return x.shape[0] if id(x) in self._known and x.ndim else plain_len(x)

        before = torch.get_rng_state()
        with _PATCHING, Functions(), Operators():
            plain_len, builtins.len = builtins.len, sized_len
            try:
                yield
            finally:
                builtins.len = plain_len
        if not before.equal(torch.get_rng_state()):
            self.faults.append("it is random even in eval mode")

    def _dispatched(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        parameters = operator._schema.arguments
        if self._written is not None:
            given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
            outputs = [given.get(p.name) for p in parameters if p.is_write]
            self._written += map(_memory, filter(is_tensor, leaves(outputs)))
        elif self._holds_data((args, kwargs)):
            self.faults.append("it computes with TorchScript or an extension, which is not traced")

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        name = _ALIASES.get(name := name.strip("_"), name)
        if kwargs.get("max_norm") is not None:
            self.faults.append("an embedding has max_norm, which is not supported")
        if name in _FILLS:
            numbers = (x for x in leaves((args, kwargs)) if type(x) in (int, float))
            self.has_large_number |= any(abs(x) >= 1e7 for x in numbers)
        torch, given = require("torch"), list(filter(is_tensor, leaves((args, kwargs))))
        is_on_data = self._holds_data((args[name in _METADATA :], kwargs))
        if not is_on_data or (name in _LIKE_OTHER and not self._holds_data(args[0])):
            result = function(*args, **kwargs)
            self.operations.weights.computed(name, given, [*filter(is_tensor, leaves(result))])
            return self._without_data(name, result, args, kwargs)

        self.operations.weights.used(name, given)
        is_differentiated = torch.is_grad_enabled()
        traced = self.provenance_of(args, is_differentiated)
        options = {key: self.provenance_of(x, is_differentiated) for key, x in kwargs.items()}
        dtypes = [x.dtype for x in given if self._holds_data(x)]
        # A recurrent layer writes to nothing, and watching each of its steps would be slow.
        with torch._C._DisableTorchDispatch() if name in RECURRENT else contextlib.nullcontext():
            result = function(*args, **kwargs)
        self.called.append(name)
        if name.startswith("dropout") and not kwargs.get("inplace"):
            result = result.view_as(result)  # in eval mode it is the argument itself
        for memory in (written := set(map(_memory, given)) & set(self._written or ())):
            self._writes[memory] = self._writes.get(memory, 0) + 1
        self._alive.append((args, kwargs))
        if not (tensors := list(filter(is_tensor, leaves(result)))) and not written:
            self.faults.append(f"it calls {name} on its data, so its control flow may depend on it")
        if name == "split":
            self._note_numbers((args, kwargs))
        is_supported = name in (*_CASTS, *_DATA_MOVEMENT, *ACTIVATIONS) or hasattr(Operations, name)
        try:
            if tensors and is_supported and not self._keeps_values(dtypes, tensors[0].dtype):
                raise Unsupported(
                    f"{name} casts {dtypes[0]} to {tensors[0].dtype}, a narrower dtype"
                )
            provenances = self._provenances_for(name, function, traced, options)
        except Unsupported as error:
            provenances = [error] * len(tensors)
        if name.endswith("_sequence"):  # its second result holds lengths, and no data
            provenances = [provenances[0], None]
        for tensor, provenance in zip(tensors, provenances, strict=False):
            if provenance is None:
                self.sized.add(id(tensor))
                self._alive.append(tensor)
            elif isinstance(provenance, np.ndarray) and provenance.shape != tensor.shape:
                self.record(tensor, Unsupported(f"{name} gives a result of an unexpected shape"))
            else:
                self.record(tensor, provenance)
        return result

    def _keeps_values(self, dtypes: list[Any], result: Any) -> bool:
        if result in self.floats or all(dtype == result for dtype in dtypes):
            return True
        is_index = result in (require("torch").int32, require("torch").int64)
        return is_index and not any(dtype.is_floating_point for dtype in dtypes)

    def _without_data(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Follows what depends on the input's sizes, but not on its values."""
        given = leaves((args, kwargs))
        if name in ("shape", "size", "numel"):
            if (
                isinstance(provenance := self.provenance_of(args[0]), np.ndarray)
                and provenance.size
            ):
                sizes = [
                    count if values is None else sized(count, values, self.boundaries)
                    for count, values in self.tracker.sizes(provenance)
                ]
                if name == "numel":
                    return math.prod(sizes)
                return sizes[given[1]] if isinstance(result, int) else type(result)(sizes)
        elif any(isinstance(x, Size) or id(x) in self.sized for x in _numbers(given)):
            if name in _LIMITS:  # as in `arange(T) < 20`
                scalars = [x for x in given if is_tensor(x) and not x.ndim]
                plain = [x.item() for x in scalars if id(x) not in self.sized]
                self._note_numbers([*given, *plain], (int, float))
            elif id(given[0]) in self.sized and name not in ("view", "reshape", "expand", "repeat"):
                self._note_numbers(given)
            elif name in ("getitem", "narrow") and id(given[0]) not in self.sized:  # `table[:T]`
                ends = [size for size in given[0].shape if 1 < size <= MAX_SIZE]
                self.boundaries.update(itertools.product((0, 1), ends))
            self.sized.update(id(x) for x in leaves(result) if is_tensor(x))
            self._alive.append(result)
        return result

    def _note_numbers(self, arguments: Any, kinds: tuple[type, ...] = (int,)) -> None:
        """Any number that meets a size may be a limit on the steps or the rows."""
        for number in _numbers(arguments):
            if type(number) in kinds and 1 <= abs(number) < math.inf:
                self.boundaries.update((axis, int(abs(number)) + 2) for axis in (0, 1))

    def _check_starts(self, starts: list[State]) -> None:
        """Only a state that keeps its order can be given to `apply` as the module would get it."""
        firsts = []  # the lowest id in `h`, and in `c`
        for start in starts:
            if (ids := start.ids) is None or ids.ndim != 3:
                raise Unsupported("starts from a state that is rearranged on its way in")
            layers, rows, features = (np.diff(ids, axis=axis) for axis in range(3))
            is_in_order = (layers > 0).all() and (rows > 0).all() and (features == 1).all()
            if not is_in_order or len(np.unique(rows)) > 1 or (layers != layers[:, :1, :1]).any():
                raise Unsupported("starts from a state that is rearranged on its way in")
            is_batch_first = layers.size > 0 and rows.size > 0 and layers.min() < rows.min()
            self.has_other_state_layout |= is_batch_first
            firsts.append(ids.min())
        if firsts:
            self.has_other_state_layout |= firsts[0] < self._last_h or firsts[0] > firsts[-1]
            self._last_h = firsts[0]

    def _provenances_for(self, name: str, function: Any, args: Any, kwargs: Any) -> list[Any]:
        errors = [x for x in leaves((args, kwargs)) if isinstance(x, Unsupported)]
        states = [x for x in errors if isinstance(x, State)]
        if name in RECURRENT:  # which checks its own initial state
            starts = leaves(args[1 if isinstance(args[3], bool) else 2])  # 2 if it is packed
            self.states.update(key for x in starts if isinstance(x, State) for key in x.keys)
            errors = [x for x in errors if x is args[0] or x not in states]
        elif name == "embedding":
            self.ids.update(key for state in states for key in state.keys)
        elif errors and errors == states and name in _ON_STATES:
            is_alone = not any(isinstance(x, np.ndarray) for x in leaves((args, kwargs)))
            if is_alone and len({bool(state.keys) for state in states}) == 1:
                keys = [key for state in states for key in state.keys]
                moved = _moved_states(name, function, args, kwargs) if keys else []
                if not moved:
                    raise State(*states[0].args, *keys)
                return [State(*states[0].args, *keys, ids=ids) for ids in moved]
        for error in errors:
            if not (isinstance(error, Norm) and name == "div"):
                raise Unsupported(*error.args)
        try:
            if name in RECURRENT:
                self._check_starts([x for x in starts if isinstance(x, State) and x.keys])
            if name in _CASTS or (name == "masked_fill" and _masks_nothing(*args[1:2])):
                if not isinstance(args[0], np.ndarray) or np.ndarray in map(type, args[2:]):
                    raise Unsupported("fills in values that depend on the input")
                return [args[0]]
            if name in _DETACHES:
                return [self.operations.detach(args[0])]
            if name in _DATA_MOVEMENT:
                return _moved(name, function, args, kwargs)
            if name in ACTIVATIONS:
                results = self.operations.activation(name, *args, **kwargs)
            elif hasattr(Operations, name) and name != "activation":
                results = getattr(self.operations, name)(*args, **kwargs)
            else:
                raise Unsupported("is not a supported operation")
        except Unsupported as error:
            raise Unsupported(f"{name} {error}") from None
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            raise Unsupported(f"{name} is used in an unsupported way ({error})") from None
        self.converted.append(name)
        return leaves(results)


def _memory(tensor: Any) -> int:
    """The same for a tensor and all of its views."""
    with require("torch")._C.DisableTorchFunction():
        is_dense = tensor.layout == require("torch").strided
        return tensor.untyped_storage()._cdata if is_dense else id(tensor)


def _masks_nothing(mask: Any = None) -> bool:
    return is_tensor(mask) and not mask.any()


def _moved(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    torch = require("torch")

    def as_id_tensor(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(as_id_tensor, x))
        if is_tensor(x) and (x.requires_grad or x.any()):
            raise Unsupported("inserts a nonzero or learned constant into the data")
        return (
            torch.tensor(np.ascontiguousarray(x)) if isinstance(x, np.ndarray) else x.long().cpu()
        )

    def on_cpu(x: Any) -> Any:
        if isinstance(x, np.ndarray) and not name.endswith("_as"):
            raise Unsupported("uses indices that depend on the data")
        if isinstance(x, tuple):
            return tuple(map(on_cpu, x))
        return as_id_tensor(x) if isinstance(x, np.ndarray) else x.cpu() if is_tensor(x) else x

    kwargs = dict(kwargs)
    first, *others = args or [kwargs.pop("tensors", None) or kwargs.pop("input")]
    if name == "pad" and {*others[1:], kwargs.get("mode"), kwargs.get("value")} - {
        None,
        0,
        "constant",
    }:
        raise Unsupported("pads with something other than zeros")
    if name == "pad_packed_sequence":  # no row is padded here
        others[2] = 0
    if name == "getitem" and _is_clipped(as_id_tensor(first), on_cpu(others[0])):
        raise Unsupported("slices past the end of an axis, so a longer input would lose steps")
    moved = function(
        as_id_tensor(first), *map(on_cpu, others), **{k: on_cpu(v) for k, v in kwargs.items()}
    )
    if torch.dtype in map(type, leaves((others, kwargs))):
        raise Unsupported("reads the bits of its data as another dtype")
    return [x.numpy() for x in leaves(moved)]


def _moved_states(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The ids of each result, or nothing if they cannot be followed."""

    def ids_of(x: Any) -> Any:
        if isinstance(x, list | tuple) and any(isinstance(part, State) for part in leaves(x)):
            return list(map(ids_of, x))
        return x.ids if isinstance(x, State) else x

    args, kwargs = ids_of(args), {key: ids_of(x) for key, x in kwargs.items()}
    if name in (*_CASTS, *_DETACHES):
        return [args[0]]
    try:
        return _moved(name, function, args, kwargs)
    except (Unsupported, AttributeError):
        return []


def _numbers(arguments: Any) -> list[Any]:
    return leaves([(x.start, x.stop) if isinstance(x, slice) else x for x in leaves(arguments)])


def _is_clipped(tensor: Any, index: Any) -> bool:
    """Whether a slice, such as `[:100]` or `[-100:]`, reaches past the end of its axis."""
    index = index if isinstance(index, tuple) else (index,)
    for i, part in enumerate(index):
        if not isinstance(part, slice) or part.step not in (None, 1):
            continue
        less = [slice(part.start, part.stop - 1)] if part.stop and part.stop > 0 else []
        less += [slice(part.start + 1, part.stop)] if part.start and part.start < -1 else []
        if any(tensor[*index[:i], s, *index[i + 1 :]].shape == tensor[index].shape for s in less):
            return True
    return False


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return leaves(list(tree.values()))
    return [x for part in tree for x in leaves(part)] if isinstance(tree, list | tuple) else [tree]
