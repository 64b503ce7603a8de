"""Helpers for importers: errors that name the file, choosing a network, and `accept`."""

import contextlib
import contextvars
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrnn.interop._assemble import Converted

_DIFFERENCES = contextvars.ContextVar[dict[str, str]]("differences")  # names, by their messages


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def naming_file(source: Any) -> Iterator[None]:
    """Re-raises any error as a `ValueError` with the file's name.

    Other libraries raise all kinds of exception on a damaged file.
    """
    if not is_path(source):
        yield
        return
    open(source, "rb").close()  # a missing file stays an OSError
    try:
        yield
    except ImportError:
        raise
    except ValueError as error:
        raise ValueError(f"cannot convert {os.fspath(source)}: {error}") from error
    except Exception as error:
        cause = f"it is damaged, or in another format ({type(error).__name__}: {error})"
        raise ValueError(f"cannot convert {os.fspath(source)}: {cause}") from error


def pick(networks: Mapping[str, Callable[[], Converted]], name: str | None, hint: str) -> Converted:
    """The only network, or the one that `name` asks for. Exact copies count as one."""
    if not networks:
        raise ValueError(f"there is no recurrent network in it: {hint}")
    if name is not None:
        if name not in networks:
            raise ValueError(f"name must be one of {list(networks)}, but is {name!r}")
        return networks[name]()
    first, *others = networks.values()
    if not others:
        return first()
    with contextlib.suppress(ValueError):
        found = first()
        if all(is_copy(found, other()) for other in others):
            return found
    raise ValueError(
        f"there are {len(networks)} recurrent networks in it: pick one of {list(networks)} "
        "with name=..."
    )


def is_copy(one: Converted, other: Converted) -> bool:
    return one.model == other.model and jax.tree.all(
        jax.tree.map(np.array_equal, one.params, other.params)
    )


@contextlib.contextmanager
def accepting(accept: str | Iterable[str], known: Collection[str]) -> Iterator[None]:
    """Raises at its end unless `accept` names every difference that `differs` was told of."""
    names = (
        [accept] if isinstance(accept, str) or not isinstance(accept, Iterable) else list(accept)
    )
    if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
        raise ValueError(f"accept may hold only {sorted(known)}, but holds {unknown[0]!r}")
    token = _DIFFERENCES.set(found := dict[str, str]())
    try:
        # The source's library may warn of our trial inputs, or of a file that it then reads.
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        _DIFFERENCES.reset(token)
    if refused := [message for message, name in found.items() if name not in names]:
        raise ValueError(
            f"the converted model would differ from its source: {'; '.join(refused)}. "
            f"To convert it even so, pass accept={sorted(set(found.values()))}"
        )


def differs(name: str, message: str) -> None:
    """Notes a difference from the source. `message` also says how the caller can make up for it."""
    _DIFFERENCES.get()[message] = name
