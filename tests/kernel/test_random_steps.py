"""The kernel is a compiler, so it is given random programs. Set JAXRNN_RANDOM_STEPS to run more."""

import dataclasses
import functools
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_models import MACHINES, assert_matches, by_step
from guarded import guard_compiled_models, guarded_call
from random_steps import RandomStep
from reference import plain_loop
from support import assert_same_bits

import jaxrnn as rnn
from jaxrnn._kernel import driver, ffi, gemm, machine, sizing

NUM_STEPS = int(os.environ.get("JAXRNN_RANDOM_STEPS", 16))
BATCHES = [(), (1,), (2,), (5,), (6,), (7,), (8,), (9,), (13,), (17,), (33,), (2, 3), (3, 1, 2)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


class Case:
    def __init__(self, seed, num_steps=None):
        rng = np.random.default_rng([seed, 3])
        batch, short = pick(rng, *BATCHES), pick(rng, 2, 3, 7, 12)
        num_steps = num_steps or short
        self.step, shape = RandomStep(seed, batch), (num_steps, *batch)
        self.ensemble = pick(rng, (), (), (), (2,), (3,))
        self.mask = rng.random(shape) < pick(rng, 0.3, 0.8, 1, 1)
        self.reset = rng.random(shape) < pick(rng, 0, 0.2)
        self.options = {"backend": "kernel", "reverse": pick(rng, False, True)}
        self.options |= {"checkpoint_every": pick(rng, None, None, None, 2, 5)}
        self.options |= {} if self.mask.all() else {"mask": self.mask}
        self.options |= {"reset": self.reset} if self.reset.any() else {}
        self.threads, self.tile = pick(rng, 1, 2, 3, 64), pick(rng, 1, 5, 128)
        self.cache_bytes = pick(rng, 8, 2**11, 2**19)  # a small one makes threads share columns

        self.dtype = pick(rng, "f4", "f4", "f8")

        def draw(lead, shapes):
            return [rng.normal(0, 0.7, (*lead, *shape)).astype("f4") for shape in shapes]

        params = {
            name: (p * rng.uniform(0.5, 1, (*self.ensemble, *p.shape))).astype("f4")
            for name, p in self.step.params.items()
        }
        state, restart = (draw((), self.step.state_shapes) for _ in range(2))
        self.arguments = params, state, restart, draw([num_steps], self.step.x_shapes)

    def lowered(self, loop, dtype):
        """The loop's gradient for every argument, and its values."""

        def scored(arguments):
            run = (
                jax.vmap(loop, (0, None, None, None), axis_size=self.ensemble[0])
                if self.ensemble
                else loop
            )
            results = run(*arguments)
            floats = [leaf for leaf in jax.tree.leaves(results) if leaf.dtype == dtype]
            return sum(jnp.sin(leaf + 1).sum() for leaf in floats), results

        with jax.enable_x64(dtype == "f8"):
            return jax.jit(jax.grad(scored, has_aux=True)).lower(self.arguments_as(dtype))

    def arguments_as(self, dtype):
        return jax.tree.map(lambda a: a.astype(dtype), self.arguments)

    def results(self, loop, dtype):
        with jax.enable_x64(dtype == "f8"):
            return jax.device_get(self.lowered(loop, dtype).compile()(self.arguments_as(dtype)))

    def ours(self, params, state, restart, xs):
        xs = [
            jnp.where(np.expand_dims(self.mask, tuple(range(self.mask.ndim, x.ndim))), x, jnp.nan)
            for x in xs
        ]
        step = functools.partial(self.step, params)
        return rnn.time_loop(step, state, xs, reset_state=restart, **self.options)

    def plain(self, params, state, restart, xs):
        step, reverse = functools.partial(self.step, params), self.options["reverse"]
        return plain_loop(step, state, xs, self.mask, self.reset, restart, reverse)


@functools.lru_cache(2)
def case_and_reference(seed):
    case = Case(seed)
    return case, case.results(case.plain, "f8")


@pytest.fixture(params=range(NUM_STEPS), scope="module")
def seed(request):
    return request.param


@pytest.mark.sample
def test_a_random_step_is_right_and_stays_within_its_buffers(seed, each_width, monkeypatch):
    case, expected = case_and_reference(seed)
    monkeypatch.setattr(machine, "num_threads", lambda: case.threads)
    monkeypatch.setattr(machine, "CORE_CACHE_BYTES", case.cache_bytes)
    monkeypatch.setattr(sizing, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(sizing, "_EFFICIENT_ROWS", 4)
    monkeypatch.setattr(sizing, "_TILE_POSITIONS", case.tile)
    monkeypatch.setattr(driver, "_PARTIAL_SUM", case.tile)
    monkeypatch.setattr(gemm, "_BYTES_PER_JOB", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(ffi, "call", guarded_call)
        found = case.results(case.ours, case.dtype)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        tolerance = max(abs(b).max(), 1) * (2e-5 if case.dtype == "f4" else 1e-12)
        np.testing.assert_allclose(a, b, 0, tolerance, err_msg=jax.tree_util.keystr(path))
    if seed % 4 == 0:
        assert_same_bits(case.results(case.ours, case.dtype), found)  # and so on XLA's own threads


@dataclasses.dataclass(frozen=True)
class RandomCell(rnn.Cell):
    """A random step on one row, under `vmap`, since its shapes are fixed."""

    seed: int

    @functools.cached_property
    def one_row(self):
        return RandomStep(self.seed, ())

    def initial_state(self, params, x, ctx):
        shapes = self.one_row.state_shapes
        return [jnp.full((*ctx.batch_shape, *shape), 0.3, "f4") for shape in shapes]

    def step(self, params, state, x, ctx):
        return jax.vmap(functools.partial(self.one_row, params))(state, x)


@pytest.mark.parametrize("seed", range(NUM_STEPS // 2))
def test_a_random_step_compiles_for_inference(seed, monkeypatch):
    rng, cell = np.random.default_rng(seed), RandomCell(seed)
    xs = [rng.normal(0, 0.7, (4, 3, *shape)).astype("f4") for shape in cell.one_row.x_shapes]
    params = jax.tree.map(lambda p: np.asarray(p, "f4"), cell.one_row.params)
    # One input array and one output, so that single steps run as a stream.
    sizes = np.cumsum([x[0, 0].size for x in xs])
    nodes = [
        rnn.graph.Function(
            lambda x: [
                p.reshape(like.shape[2:]) for p, like in zip(jnp.split(x, sizes), xs, strict=False)
            ]
        ),
        cell,
        rnn.graph.Function(
            lambda *y: jnp.concatenate([leaf.ravel().astype("f4") for leaf in jax.tree.leaves(y)])
        ),
    ]
    model, flat = rnn.Stack(nodes), np.concatenate([x.reshape(4, 3, -1) for x in xs], -1)
    monkeypatch.setattr(machine, "host", lambda: MACHINES[seed % len(MACHINES)])
    guard_compiled_models(monkeypatch, at_end=seed % 2)
    compiled = rnn.compile(model, {"1": params}, flat)
    expected = np.asarray(rnn.apply(model, {"1": params}, flat, backend="xla")[1])
    assert compiled._steps
    assert_matches(compiled.apply(flat)[1], expected, 1e-4)
    assert_matches(by_step(compiled, flat[:, 0]), expected[:, 0], 1e-4)


@pytest.mark.parametrize("seed", range(NUM_STEPS // 4))
def test_a_random_step_takes_little_more_memory_than_the_scan(seed, monkeypatch):
    case = Case(seed, num_steps=1500)
    case.options["backend"] = None
    monkeypatch.setattr(machine, "num_threads", lambda: case.threads)
    ours, plain = (
        case.lowered(loop, case.dtype).compile().memory_analysis().temp_size_in_bytes
        for loop in (case.ours, case.plain)
    )
    assert ours <= 2 * plain + 2**25


@pytest.mark.parametrize(("at_end", "index"), [(True, 3), (False, -1)])
def test_the_guard_stops_a_read_just_outside_a_buffer(at_end, index):
    script = f"""
import ctypes, numpy, guarded
array = guarded.guarded_copy(numpy.ones(3, "f4"), {at_end}, True)
print(ctypes.c_float.from_address(array.ctypes.data + 8).value, flush=True)
ctypes.c_float.from_address(array.ctypes.data + 4 * {index}).value
"""
    command, folder = [sys.executable, "-c", script], os.path.dirname(os.path.dirname(__file__))
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.stdout == "1.0\n"
    assert -result.returncode in (signal.SIGSEGV, signal.SIGBUS)
