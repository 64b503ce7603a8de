"""Memory, compile time, growth with size, and the cost of padding and of a single step."""

import dataclasses
import functools
import time

import jax
import numpy as np

import jaxrnn as rnn
from benchmarks.runners import with_flax, with_onnxruntime
from benchmarks.timing import print_table, race
from benchmarks.workloads import SUITES, Workload


def gradient_of(forward):
    return jax.jit(jax.grad(lambda *arguments: (forward(*arguments) ** 2).sum()))


def our_gradient(model, **options):
    return gradient_of(
        lambda p, xs, lengths=None: rnn.apply(model, p, xs, lengths=lengths, **options)[1]
    )


def flax_gradient(hidden: int):
    def forward(layers, xs):
        for params in layers:
            xs = with_flax.layer("LSTM", hidden).apply(params, xs)
        return xs

    return gradient_of(forward)


def megabytes(compiled) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def timed_call(function, *arguments):
    arguments = jax.device_put(arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def report_memory() -> None:
    rows = []
    for num_steps in 4096, 4099:
        w = Workload("LSTM", "long", num_steps, 32, 128, 128)
        theirs = [with_flax.cell_params("LSTM", w.params)]
        flax = megabytes(flax_gradient(w.hidden).lower(theirs, w.xs).compile())
        for every in None, 64:
            ours = megabytes(
                our_gradient(w.model, checkpoint_every=every).lower(w.params, w.xs).compile()
            )
            rows.append([w.shape, str(every), f"{ours:.0f}", f"{flax:.0f}", f"{ours / flax:.0%}"])
    header = "T, B, I, H", "checkpoint_every", "jaxrnn", "Flax", "Share"
    print_table("Temporary megabytes for an LSTM's gradient, by XLA's analysis", header, rows)


def report_compile_time() -> None:
    w, rows = Workload("LSTM", "deep", 100, 16, 64, 64), []
    for depth in 2, 32:
        model = rnn.Stack([w.model] * depth)
        params = {
            "jaxrnn": {str(i): w.params for i in range(depth)},
            "Flax": [with_flax.cell_params("LSTM", w.params)] * depth,
        }
        compiling, runs = dict.fromkeys(params, np.inf), {}
        for _ in range(2):
            for name, gradient in (
                ("jaxrnn", our_gradient(model)),
                ("Flax", flax_gradient(w.hidden)),
            ):
                jax.clear_caches()
                start = time.perf_counter()
                compiled = gradient.lower(params[name], w.xs).compile()
                compiling[name] = min(compiling[name], time.perf_counter() - start)
                runs[name] = timed_call(compiled, params[name], w.xs)
        running = race(runs, 0)
        shares = (f"{times['jaxrnn'] / times['Flax']:.0%}" for times in (compiling, running))
        rows.append([str(depth), *map("{:.1f}".format, compiling.values()), *shares])
    header = "Layers", "jaxrnn", "Flax", "Share", "Share of Flax's time to run"
    print_table(f"Seconds to trace and compile stacked LSTMs' gradient ({w.shape})", header, rows)


def report_scaling(seconds: float) -> None:
    base = Workload("LSTM", "base", 200, 64, 128, 128)
    sizes = base, dataclasses.replace(base, num_steps=2000), dataclasses.replace(base, batch=640)
    compiled = {w: our_gradient(w.model).lower(w.params, w.xs).compile() for w in sizes}
    times = race({w.shape: timed_call(f, w.params, w.xs) for w, f in compiled.items()}, seconds)
    rows = [
        [
            w.shape,
            f"{times[w.shape]:.0f} ({times[w.shape] / times[base.shape]:.1f}x)",
            f"{megabytes(f):.0f} ({megabytes(f) / megabytes(compiled[base]):.1f}x)",
        ]
        for w, f in compiled.items()
    ]
    print_table("An LSTM's gradient at ten times the size", ["T, B, I, H", "ms", "Megabytes"], rows)


def report_padding(seconds: float) -> None:
    ragged, long = SUITES["standard"][-1], Workload("LSTM", "long", 1000, 32, 128, 128)
    short = np.random.default_rng(0).integers(1, 51, long.batch)
    batches = {
        ragged: {"all 100": 100, "10 to 100": ragged.lengths, "all 25": 25},
        long: {"all 1000": 1000, "1 to 50": short, "the same, but one of 1000": [1000, *short[1:]]},
    }
    rows = []
    for w, cases in batches.items():
        gradient = our_gradient(w.model)
        cases = {name: np.full(w.batch, n, np.int32) for name, n in cases.items()}
        calls = {name: timed_call(gradient, w.params, w.xs, n) for name, n in cases.items()}
        times = race(calls | {"none": timed_call(gradient, w.params, w.xs)}, seconds)
        for name, n in cases.items():
            shares = n.mean() / w.num_steps, times[name] / times["none"]
            rows.append([f"{w.name} ({w.shape})", name, *map("{:.0%}".format, shares)])
    header = "Workload", "Lengths", "Real steps", "Time"
    print_table("Training, against the same batch with no lengths", header, rows)


def report_step(seconds: float) -> None:
    rows = []
    for hidden in 32, 256:
        w = Workload("LSTM", "step", 1, 1, hidden // 2, hidden)
        arguments = w.params, rnn.initial_state(w.model, w.params, w.xs[0]), w.xs[0]
        step = functools.partial(rnn.step, w.model)
        calls = {"Jitted": timed_call(jax.jit(step), *arguments)}
        calls["Not jitted"] = timed_call(step, *arguments)
        if runner := with_onnxruntime.build(w):
            calls["onnxruntime"] = runner.infer
        times = race(calls, seconds / 5)
        rows.append([f"{w.inputs}, {hidden}", *(f"{1e3 * taken:.0f}" for taken in times.values())])
    print_table("Microseconds for one step of an LSTM on one row", ["I, H", *calls], rows)
