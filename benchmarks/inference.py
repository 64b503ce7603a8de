"""Times `compile` against onnxruntime, with NumPy in and out, and its exports from C."""

import ctypes
import functools
import pathlib
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxrnn as rnn
from benchmarks.runners import relative_error
from benchmarks.runners import with_onnxruntime as peer
from benchmarks.timing import geometric_mean, print_table, race
from benchmarks.workloads import Workload

PARTS = "compiled", "int8", "latency", "c"
# T, B, I and H
INT8_SHAPES = {
    "standard": [(1, 1, 128, 256), (100, 1, 256, 384), (100, 48, 256, 256), (35, 10, 512, 512)],
    "other": [(1, 1, 200, 200), (80, 1, 300, 448), (60, 24, 200, 200), (50, 4, 320, 500)],
}
STEP_SHAPES = {
    "standard": [(1, 16, 32), (4, 16, 32), (1, 128, 256)],
    "other": [(1, 24, 32), (1, 10, 48)],
}
C_SIZES = {"standard": (8, 16, 40), "other": (12, 20, 32, 64)}
BLOCK, STEPS = 8192, 200
DRIVER = """
#include "model.h"
static _Alignas(64) float state[MODEL_STATE_SIZE];
void in_calls_of(size_t size, const float *xs, float *ys, size_t count) {
    model_reset(state);
    for (size_t t = 0; t < count; t += size) model_run(state, xs + t, ys + t, size);
}
"""


def _peers(model: Any, run: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
    """onnxruntime with one thread, and with all."""
    return {f"peer {n}": functools.partial(run, peer.session_of(model, n)) for n in (1, 0)}


def _best(times: dict[str, float]) -> float:
    return min(taken for name, taken in times.items() if name.startswith("peer"))


def _check(found: Any, expected: Any, what: str) -> None:
    if not (error := relative_error(found, expected)) < 1e-4:
        raise SystemExit(f"onnxruntime differs from jaxrnn on {what} by {error:.1e}")


def _runs(workload: Workload, model: Any, **options: str) -> tuple[dict[str, Any], float]:
    """The functions to race, and the seconds that `compile` took."""
    params, xs, lengths = workload.params, workload.xs, workload.lengths
    start = time.perf_counter()
    compiled = rnn.compile(workload.model, params, xs[:1, :1], **options)
    seconds, feeds = time.perf_counter() - start, peer.feeds_of(workload)
    runs = _peers(model, lambda session: session.run(None, feeds)[0])
    return {"jaxrnn": lambda: compiled.apply(xs, lengths=lengths)[1]} | runs, seconds


def report_float32(workloads: list[Workload], seconds: float) -> None:
    rows, ratios = [], []
    for workload in workloads:
        runs, compiling = _runs(workload, peer.model_of(workload))
        _check(runs["jaxrnn"](), runs["peer 1"](), workload.name)
        times = race(runs, seconds)
        ratios.append(_best(times) / times["jaxrnn"])
        numbers = [*(f"{t:.3g}" for t in times.values()), f"{ratios[-1]:.2f}", f"{compiling:.2f}"]
        rows.append([workload.name, workload.shape, *numbers])
    rows.append(["Geometric mean", *[""] * 4, f"{geometric_mean(ratios):.2f}", ""])
    header = (
        "Workload",
        "T, B, I, H",
        "jaxrnn",
        "onnxruntime, 1 thread",
        "All",
        "Ratio",
        "compile, s",
    )
    print_table("Compiled models: milliseconds, and how many times as fast jaxrnn is", header, rows)


def report_int8(suite: str, seconds: float) -> None:
    rows, ratios = [], []
    for shape in INT8_SHAPES[suite]:
        workload = Workload("LSTM", "", *shape)
        exact = _runs(workload, peer.model_of(workload))[0]["jaxrnn"]
        runs, _ = _runs(workload, peer.quantized(peer.model_of(workload)), weights="int8")
        errors = [f"{relative_error(runs[name](), exact()):.2%}" for name in ("jaxrnn", "peer 1")]
        times = race(runs | {"float32": exact}, seconds)
        ratios.append(_best(times) / times["jaxrnn"])
        taken = times["float32"], times["jaxrnn"], _best(times)
        rows.append([workload.shape, *(f"{t:.3g}" for t in taken), f"{ratios[-1]:.2f}", *errors])
    rows.append(["Geometric mean", *[""] * 3, f"{geometric_mean(ratios):.2f}", "", ""])
    header = "T, B, I, H", "float32", "int8", "onnxruntime's int8", "Ratio", "Error", "Its error"
    print_table("An LSTM in int8: milliseconds, and the error against float32", header, rows)


def report_latency(suite: str, seconds: float) -> None:
    rows = [_one_step(Workload("LSTM", "", 1, *shape), seconds) for shape in STEP_SHAPES[suite]]
    header = "T, B, I, H", "jaxrnn", "onnxruntime", "Ratio"
    print_table("One step of an LSTM from Python: microseconds", header, rows)

    workload = Workload("LSTM", "", 100, 8, 32, 64, ragged=True)
    compiled = rnn.compile(workload.model, workload.params, workload.xs)
    compiled.apply(workload.xs)
    times = []
    for xs in (workload.xs[:t, :b].copy() for t in range(20, 40) for b in (1, 2, 3)):
        for _ in range(2):
            start = time.perf_counter()
            compiled.apply(xs)
            times.append(1e6 * (time.perf_counter() - start))
    medians = [f"{np.median(times[i::2]):.0f}" for i in range(2)]
    title = "Two BiLSTMs of 64, on shapes not seen before: microseconds"
    print_table(title, ("First call", "Second call"), [medians])


def _one_step(workload: Workload, seconds: float) -> list[str]:
    compiled, xs = rnn.compile(workload.model, workload.params, workload.xs), workload.xs

    def ours(state: Any = None, x: np.ndarray = xs[0]) -> np.ndarray:
        for _ in range(STEPS):
            state, y = compiled.step(state, x)
        return y

    def theirs(session: Any) -> np.ndarray:
        h = c = np.zeros((1, workload.batch, workload.hidden), np.float32)
        for _ in range(STEPS):
            h, c = session.run(None, {"x0": xs, "h": h, "c": c})
        return h[0]

    runs = _peers(peer.step_model_of(workload), theirs)
    _check(ours(), runs["peer 1"](), "one step")
    times = race({"jaxrnn": ours} | runs, seconds)
    taken = (f"{1e3 * t / STEPS:.1f}" for t in (times["jaxrnn"], _best(times)))
    return [workload.shape, *taken, f"{_best(times) / times['jaxrnn']:.2f}"]


def report_c(suite: str, seconds: float) -> None:
    rows = [_from_c(size, seconds) for size in C_SIZES[suite]]
    header = "H", "A call for each sample", "One call", "onnxruntime, one call", "Ratio", "Bytes"
    print_table(f"An LSTM and a head from C, on {BLOCK} samples: nanoseconds each", header, rows)


def _from_c(size: int, seconds: float) -> list[str]:
    workload, rng = Workload("LSTM", "", BLOCK, 1, 1, size), np.random.default_rng(3)
    head = {"w": rng.normal(size=(size, 1)).astype("f"), "b": rng.normal(size=1).astype("f")}
    model, xs = rnn.Stack([workload.model, rnn.Dense(1)]), workload.xs
    with tempfile.TemporaryDirectory() as name:
        rnn.compile(model, {"0": workload.params, "1": head}, xs).export(name, "model")
        (folder := pathlib.Path(name)).joinpath("driver.c").write_text(DRIVER)
        command = "cc", "-O2", "-shared", "-fPIC", "driver.c", "model.o", "-lm", "-o", "driver.so"
        subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(str(folder / "driver.so"))
        num_bytes = (folder / "model.o").stat().st_size

    def in_calls_of(count: int) -> np.ndarray:
        ys = np.empty_like(xs)
        library.in_calls_of(ctypes.c_size_t(count), xs.ctypes, ys.ctypes, ctypes.c_size_t(BLOCK))
        return ys

    runs = _peers(peer.model_of(workload, head), lambda session: session.run(None, {"x0": xs})[0])
    _check(in_calls_of(1), runs["peer 1"](), "the export")
    times = race(
        {"each": lambda: in_calls_of(1), "all": lambda: in_calls_of(BLOCK)} | runs, seconds
    )
    taken = (f"{1e6 * t / BLOCK:.0f}" for t in (times["each"], times["all"], _best(times)))
    return [str(size), *taken, f"{_best(times) / times['each']:.2f}", str(num_bytes)]
