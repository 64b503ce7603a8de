"""Runs a module in eval mode and leaves it as it was, and finds what is added to its forward."""

import contextlib
import dataclasses
import operator
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from jaxrnn._core.extras import require


@contextlib.contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Undoes what the module does to its attributes and tensors, such as keeping `self.hidden`."""
    torch, waiting, seen = require("torch"), [module], set()
    tensors, containers = [], list[Any]()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_meta:
            tensors.append((part, part.data, part.data.clone()))
        elif isinstance(part, dict | list | deque | tuple):
            containers.append((part, _entries(part)))
            waiting += _entries(part)
        elif isinstance(part, torch.nn.Module | types.SimpleNamespace) or dataclasses.is_dataclass(
            part
        ):
            waiting.append(getattr(part, "__dict__", None))
    # With gradients on, tracing sees which parts the module itself runs under `no_grad`.
    is_inference = any(tensor.is_inference() for tensor, *_ in tensors)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(is_inference):
            torch.set_grad_enabled(not is_inference)  # restored with the inference mode
            module.eval()
            yield
    finally:
        with torch.inference_mode(is_inference):
            for tensor, data, values in tensors:
                if not tensor.is_set_to(data):
                    tensor.data = data
                if not torch.equal(data, values):
                    data.copy_(values)
        for part, before in containers:
            if len(now := _entries(part)) != len(before) or any(map(operator.is_not, now, before)):
                part.clear()
                if isinstance(part, dict):
                    part.update(dict(zip(before[::2], before[1::2], strict=True)))
                else:
                    part.extend(before)


def runs_as(module: Any, *kinds: Any) -> bool:
    """Whether calling it runs the `forward` of one of those classes, and nothing else."""
    base, own = require("torch.nn.modules.module"), type(module)
    hooks = module._forward_hooks or module._forward_pre_hooks
    hooks = hooks or base._global_forward_hooks or base._global_forward_pre_hooks
    is_patched = hooks or "forward" in vars(module) or own.__call__ is not base.Module.__call__
    return not is_patched and any(own.forward is kind.forward for kind in kinds)


def _entries(container: Any) -> list[Any]:
    """A dict's keys and values in turn, or the items of a sequence."""
    is_dict = isinstance(container, dict)
    return [x for pair in container.items() for x in pair] if is_dict else list(container)
