"""Prints a table a row at a time, so that a failure or a time limit loses no other row."""

import importlib.metadata
import traceback
from collections.abc import Callable, Iterable, Sequence

import jax


def start_table(caption: str, header: Sequence[str]) -> None:
    names = "jax", "flax", "torch"
    found = {
        d.name: d.version for name in names for d in importlib.metadata.distributions(name=name)
    }
    device = jax.devices()[0]
    versions = ", ".join(map(" ".join, found.items()))
    rehearsal = " **No GPU was found: this is a rehearsal.**" if device.platform == "cpu" else ""
    print(f"{device.device_kind}; {versions}.{rehearsal}\n\n{caption}\n")
    print_row(header)
    print_row(["---"] * len(header))


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def or_failure(function: Callable, *arguments):
    """The result, or the exception as a cell's text."""
    try:
        return function(*arguments)
    except Exception as error:
        traceback.print_exc()
        message = str(error).partition("\n")[0][:200].replace("|", "/")
        return f"FAILED: {type(error).__name__}: {message}"
