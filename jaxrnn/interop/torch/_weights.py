"""Finds which of a module's weights are shared, and which are frozen."""

from collections.abc import Iterable
from typing import Any

from jaxrnn._core.extras import require

_COMBINING = "add", "sub", "mul", "addmm", "cat", "stack", "where", "masked_fill"


def identity(tensor: Any) -> Any:
    """Equal for views that show the same elements in the same order, and train alike."""
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad


class Weights:
    def __init__(self, module: Any):
        tensors = *module.named_parameters(), *module.named_buffers()
        self._labels = {identity(x): name.rpartition(".")[0] or name for name, x in tensors}
        self._trained = {x.data_ptr(): name for name, x in tensors if x.requires_grad}
        self._users: dict[str, Any] = {}
        self._partly_frozen: dict[int, Any] = {}
        self.other_gradients = {  # why training would differ from PyTorch's
            f"{name} has a hook on its gradient" for name, x in tensors if x._backward_hooks
        }

    def label(self, tensors: Iterable[Any], default: str) -> str:
        return next(filter(None, map(self._labels.get, map(identity, tensors))), default)

    def is_frozen(self, tensor: Any) -> bool:
        """A module that is wholly frozen, or under `no_grad`, is only set up for inference."""
        is_training = bool(self._trained) and require("torch").is_grad_enabled()
        return tensor is None or (is_training and not tensor.requires_grad)

    def computed(self, operation: str, tensors: list[Any], results: list[Any]) -> None:
        """Follows weights that the module puts together from trained and fixed parts."""
        is_mixed = len({x.requires_grad for x in tensors if x.numel() > 1}) == 2
        if (is_mixed and operation in _COMBINING) or self._partly_frozen.keys() & map(id, tensors):
            self._partly_frozen |= {id(x): x for x in results if x.requires_grad}

    def used(self, operation: str, tensors: list[Any]) -> None:
        if self._partly_frozen.keys() & map(id, tensors):
            self.other_gradients.add(f"{operation} gets weights that are partly masked or frozen")

    def options(self, tensors: dict[str, Any], *settings: Any) -> dict[str, Any]:
        """The arguments of `add` for a layer whose params are made from these, by their names."""
        given = [x for x in tensors.values() if x is not None]
        key = *map(identity, tensors.values()), *settings
        names = [*filter(None, (self._trained.get(x.data_ptr()) for x in given))]
        for name in names:
            if self._users.setdefault(name, key) != key or names.count(name) > 1:
                self.other_gradients.add(f"layers that differ share {name}, and each gets a copy")
        frozen = [name for name, x in tensors.items() if self.is_frozen(x)]
        return {"weights": key if given else None, "frozen": frozen}
