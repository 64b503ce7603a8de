"""Threads, forks and memory."""

import concurrent.futures
import gc
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from compiled_models import assert_matches, compiled_with_params, draw

import jaxrnn as rnn
from jaxrnn._kernel import machine
from jaxrnn._kernel.direct import DirectKernel

SETUP = """
import gc, os, resource, jax, numpy as np, jaxrnn as rnn
def build(size, seed=0, **options):
    model, xs = rnn.LSTM(size, cell_clip=1.5 + seed), np.ones((40, 8, size), "f4")
    return rnn.compile(model, rnn.init(rnn.LSTM(size), jax.random.key(seed), xs), xs, **options), xs
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def executable():
    spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "xp " in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def run(script):
    command = [sys.executable, "-c", SETUP + script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("rows", [2, 70])
def test_many_threads_call_at_once_and_each_call_has_many(rows, monkeypatch):
    compiled, _ = compiled_with_params(rnn.GRU(300), draw(1, 8), scale=0.1)
    inputs = [draw(30 + seed, rows, 8, seed=seed) for seed in range(6)]
    monkeypatch.setattr(machine, "num_threads", lambda: 1)
    expected = [compiled.apply(np.concatenate([xs] * 2))[1][: len(xs)] for xs in inputs]
    monkeypatch.setattr(machine, "num_threads", lambda: 5)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_matches([ys for _, ys in pool.map(compiled.apply, inputs * 2)], expected * 2)


def test_a_call_releases_the_gil(monkeypatch):
    """This thread gets to run while the other is between the two marks."""
    compiled, _ = compiled_with_params(rnn.GRU(256), xs := draw(3000, 2, 8), scale=0.1)
    marks, call, interval = [], DirectKernel.__call__, sys.getswitchinterval()
    monkeypatch.setattr(
        DirectKernel, "__call__", lambda *a: (marks.append(0), call(*a), marks.append(1))
    )
    thread, seen = threading.Thread(target=compiled.apply, args=[xs]), set()
    sys.setswitchinterval(100)  # so that Python takes the GIL from no thread
    try:
        thread.start()
        while thread.is_alive():
            seen.add(len(marks))
            time.sleep(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert 1 in seen


def test_the_code_is_freed_with_the_model_while_its_results_live_on():
    compiled, _ = compiled_with_params(rnn.GRU(4), xs := draw(3, 2, 3))
    state, ys = compiled.apply(xs)
    library = weakref.ref(compiled._sequences.kernels[0]._library)
    del compiled
    gc.collect()
    assert library() is None
    assert np.isfinite(ys).all() and "(2,)" in repr(state)


@pytest.mark.slow
@on_linux
def test_compiling_again_and_again_leaves_no_code_behind():
    run("""
build(8), gc.collect()
before = executable()
for seed in range(1, 9):
    compiled, xs = build(8, seed)
    assert executable() > before
    compiled.apply(xs)
    del compiled
gc.collect()  # an exception that JAX catches in tracing leaves the frames of `compile` in a cycle
assert executable() == before
""")


@pytest.mark.slow
@on_linux
def test_a_million_calls_leak_nothing():
    run("""
(small, xs), (large, wide), state = build(8), build(300), None
def calls(count):
    global state
    for _ in range(count):
        state = small.step(state, xs[0, 0])[0]
    for n in range(count // 20):
        small.apply(xs[: 1 + n % 40, : 1 + n % 7], lengths=[1] * (1 + n % 7))
    for _ in range(count // 2000):
        large.apply(wide[:4])  # on threads
calls(50_000)
before = resident(), len(os.listdir("/proc/self/task"))
calls(1_000_000)
assert resident() - before[0] < 2**19 and len(os.listdir("/proc/self/task")) <= before[1]
""")


@pytest.mark.slow
@on_linux
def test_a_call_works_after_a_fork():
    run("""
compiled, xs = build(300)
expected = compiled.apply(xs)[1]
if not (child := os.fork()):
    found = compiled.apply(xs)[1], compiled.apply(xs[:9])[1], compiled.step(None, xs[0, 0])[1]
    pairs = zip(found, (expected, expected[:9], expected[0, 0]))
    os._exit(not all(np.allclose(a, b, atol=1e-5) for a, b in pairs))
assert os.waitpid(child, 0)[1] == 0
""")
