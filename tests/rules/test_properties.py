"""Random models, masks, resets, dtypes and transforms, against NumPy and the plain loop in float64.

Compiling takes nearly all the time, so each program is run on several cases. A program is a model
with its shapes, dtype, options and transform. A case adds weights, inputs, states, a mask, lengths
and resets. Set JAXRNN_PROPERTY_CASES to run more. A case depends only on its numbers.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_models import by_step
from guarded import guard_compiled_models
from optional import require
from reference import numpy_apply, plain_apply
from support import (
    NEW_CELLS,
    TRANSFORMS,
    as_image,
    exported,
    is_slstm_state,
    random_params,
    random_state,
    randomized,
)

import jaxrnn as rnn
from jaxrnn._kernel import machine, sizing

NUM_CASES, CASES_PER_PROGRAM = int(os.environ.get("JAXRNN_PROPERTY_CASES", 200)), 10
# One rounding error. In float64 the reference's own formulas lose a few digits.
ROUNDING = {"float64": 2.0**-44, "float32": 2.0**-23, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def coin(rng):
    return pick(rng, False, True)


def random_cell(rng, width):
    squash = pick(rng, "tanh", "soft_sign")
    size = width + 1 if (projected := coin(rng)) else width
    cell = pick(
        rng,
        rnn.LSTM(
            size,
            bias=coin(rng),
            peepholes=pick(rng, False, True, "all"),
            projection_size=width if projected else None,
            cell_clip=pick(rng, None, 0.7),
            layer_norm=size > 2 and coin(rng),
            output_activation=squash,
        ),
        rnn.GRU(width, reset_after=coin(rng), bias=coin(rng), activation=squash),
        rnn.Elman(width, bias=coin(rng), activation=squash),
        pick(rng, rnn.MinGRU, rnn.MinLSTM)(
            width, bias=coin(rng), method=pick(rng, None, "parallel")
        ),
        rnn.SLSTM(width, pick(rng, 1, width), bias=coin(rng)),
        rnn.RGLRU(width, num_heads=pick(rng, 1, width), method=pick(rng, None, "parallel")),
        *(kind(width) for kind in NEW_CELLS.values()),
    )
    return pick(rng, cell, cell, rnn.Zoneout(cell, 0.2))


def random_block(rng, width):
    """A layer that is no `Cell`, from `width` features to as many."""
    heads, size, groups = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, width)
    return pick(
        rng,
        rnn.GatedDeltaNet(
            heads, 3, 4, conv_size=size, negative_eigenvalues=coin(rng), num_key_heads=1
        ),
        rnn.Mamba2(heads, 3, 2, num_groups=pick(rng, 1, heads), conv_size=size, bias=coin(rng)),
        rnn.MLSTM(heads, 2, 4),
        rnn.Stack(
            [rnn.Conv1D(width, size, dilation=heads, groups=groups), rnn.RMSNorm(epsilon=0.1)]
        ),
        as_image(rnn.ConvLSTM(1, (size,), bias=coin(rng)), width, width),
    )


def random_model(rng, num_inputs, width, depth):
    """A model from `num_inputs` features to `width`."""

    def inner(num_inputs=num_inputs, width=width):
        return random_model(rng, num_inputs, width, depth - 1)

    kinds = "cell", "block", "stack", "reverse", "both", "residual", "head", "graph", "lru"
    match pick(rng, *kinds) if depth else pick(rng, "cell", "cell", "block"):
        case "block":
            return rnn.Stack([rnn.Dense(width), random_block(rng, width)])
        case "stack":
            middle = pick(rng, 1, 2, 3)
            return rnn.Stack([inner(width=middle), inner(num_inputs=middle)])
        case "reverse":
            return rnn.Reverse(inner())
        case "both" if width % 2 == 0:
            return rnn.Bidirectional(inner(width=width // 2))
        case "both":
            return rnn.Bidirectional(inner(), inner(), merge=pick(rng, "sum", "mul", "mean"))
        case "residual":
            return rnn.Stack([rnn.Dense(width), rnn.Residual(inner(num_inputs=width))])
        case "graph":
            join = pick(rng, rnn.graph.Add(), rnn.graph.Multiply())
            nodes = {"a": (inner(), "input"), "b": (inner(num_inputs=width), "a"), "c": ("b", "b")}
            return rnn.Graph(nodes | {"out": (join, "a", "c")}, output="out")
        case "lru":
            return rnn.Stack([rnn.LRU(2, method=pick(rng, None, "parallel")), inner()])
        case "head":
            return rnn.Stack([inner(width=3), rnn.LayerNorm(), rnn.Dropout(0.5), rnn.Dense(width)])
    return random_cell(rng, width)


def cast(tree, real):
    """Every array in that dtype, or in its complex twin."""
    complex_ = np.complex128 if real == "float64" else np.complex64
    return jax.tree.map(lambda a: a.astype(complex_ if jnp.iscomplexobj(a) else real), tree)


def as_states(trees, is_given):
    """Transforms rescale their arguments, but an sLSTM's normalizer must stay positive."""

    def valid(part):
        return part._replace(n=0.5 + part.n**2) if is_slstm_state(part) else part

    if is_given:
        return jax.tree.map(valid, trees, is_leaf=is_slstm_state)
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), trees)


def random_marks(rng, shape, given):
    """The `given` arguments of `apply`; and which steps are real, and which start a sequence."""
    num_steps, batch = shape
    marks = {
        "mask": rng.random(shape) < pick(rng, 0.3, 0.7, 1),
        "reset": rng.random(shape) < pick(rng, 0.1, 0.5),
        "lengths": rng.integers(pick(rng, 0, 0, num_steps), num_steps + 1, batch, np.int32),
    }
    row = rng.integers(batch)  # the NumPy loop needs one real step, to learn the output's width
    marks["lengths"][row] = max(marks["lengths"][row], 1)
    marks["mask"][rng.integers(marks["lengths"][row]), row] = True
    marks = {name: marks[name] for name in given}
    within = np.arange(num_steps)[:, None] < marks.get("lengths", np.full(batch, num_steps))
    return marks, within & marks.get("mask", True), marks.get("reset", np.zeros(shape, bool))


def assert_within_rounding(found, reference, arguments, dtype, rng):
    """Allows 16 rounding errors, plus what the reference moves by if its arguments have as many.

    No fixed tolerance would do: a third derivative of a layer norm can magnify rounding without
    limit, and a clip has none at its corner.
    """
    error = 16 * ROUNDING[dtype]

    def distances(tree):
        pairs = zip(jax.tree.leaves(tree), expected, strict=True)
        return np.array([abs(np.asarray(a).astype(b.dtype) - b).max(initial=0) for a, b in pairs])

    def jittered(array):
        return array * (1 + error * rng.uniform(-1, 1, array.shape))

    with jax.enable_x64():
        result = jax.device_get(reference(*arguments))
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, result)
        expected = jax.tree.leaves(result)
        allowed = error * np.array([abs(leaf).max(initial=1) for leaf in expected])
        assert np.isfinite(allowed).all()
        if not (distances(found) <= allowed).all():
            moves = [distances(reference(*jax.tree.map(jittered, arguments))) for _ in range(32)]
            np.testing.assert_array_less(distances(found), allowed + np.max(moves, axis=0))


@pytest.fixture
def _forget_programs():
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("_forget_programs")
@pytest.mark.parametrize("number", range(NUM_CASES // CASES_PER_PROGRAM))
def test_random_cases(number):
    rng = np.random.default_rng(number)
    shape, num_inputs = (pick(rng, 1, 2, 5, 9), pick(rng, 1, 2, 5)), pick(rng, 1, 3)
    model = random_model(rng, num_inputs, pick(rng, 2, 3, 4), depth=pick(rng, 0, 1, 1, 2))
    dtype = pick(rng, "float64", "float64", "float32", "float32", "float16", "bfloat16")
    wide = "float64" if dtype == "float64" else "float32"
    given = [name for name in ("mask", "lengths", "reset") if rng.random() < 0.7]
    options = {"checkpoint_every": pick(rng, None, None, 2, 4), "unroll": pick(rng, None, None, 2)}
    time_major, has_states, name = coin(rng), rng.random() < 0.7, pick(rng, *TRANSFORMS)
    options["time_major"] = time_major
    # The kernel computes in float32, on one axis of real features.
    others = " LRU(", "ConvLSTM(", "GatedDeltaNet(", "Mamba2(", "MLSTM("
    takes_kernel = dtype == "float32" and not any(name in repr(model) for name in others)
    options["backend"] = pick(rng, None, "xla", *["kernel"] * 4 * takes_kernel)
    # An exported function cannot close over the traced marks, so the whole program is exported.
    transform, is_exported = TRANSFORMS[name.replace("export(grad)", "grad")], "export" in name
    print(model, shape, dtype, name, given, options, f"{has_states=}")

    def laid_out(array):
        return array if time_major or array.ndim < 2 else array.swapaxes(0, 1)

    def ours(arguments, flags):
        marks, is_real = jax.tree.map(laid_out, flags[0]), flags[1]

        def run(params, inputs):
            xs, (state, restart) = inputs[0], as_states(inputs[1:], has_states)
            xs = laid_out(jnp.where(is_real[..., None], xs, np.nan).astype(dtype))
            states = {"state": state, "reset_state": restart} if has_states else {}
            state, ys = rnn.apply(model, cast(params, dtype), xs, **states, **marks, **options)
            assert ys.dtype == dtype
            assert all(leaf.real.dtype == wide for leaf in jax.tree.leaves(state))
            return state, laid_out(ys).astype(wide)

        return run(*arguments), transform(run)(*arguments)

    def reference(loop, *flags):
        return lambda p, x: loop(model, p, x[0], *as_states(x[1:], has_states), *flags)

    @jax.jit
    def plain(flags, *arguments):
        return transform(reference(plain_apply, *flags))(*arguments)

    with jax.enable_x64():
        xs = np.zeros((*shape, num_inputs))
        params = random_params(model, xs)
        state = random_state(model, params, xs)
    program = jax.jit(exported(ours) if is_exported else ours)

    def check(rng):
        with jax.enable_x64():
            drawn = jax.device_get(randomized((params, (xs, state, state)), rng.integers(2**32)))
        arguments = cast(drawn, dtype)
        marks, is_real, reset = random_marks(rng, shape, given)
        with jax.enable_x64(dtype == "float64"):
            values, transformed = program(cast(arguments, wide), (marks, is_real))
        exact, flags = cast(arguments, "float64"), (is_real, reset)
        assert_within_rounding(values, reference(numpy_apply, *flags), exact, dtype, rng)
        assert_within_rounding(transformed, functools.partial(plain, flags), exact, dtype, rng)
        assert not np.asarray(values[1])[~is_real].any()

    for case in range(CASES_PER_PROGRAM):
        check(np.random.default_rng([number, case]))


def random_windows(rng, width):
    """Layers that read the future or change the time axis."""
    size, stride = pick(rng, 1, 2, 3), pick(rng, 1, 1, 2, 3)
    padding = pick(rng, "causal", "same", "valid", (1, 2))
    return pick(
        rng,
        [],
        [],
        [rnn.Conv1D(width, size, stride=stride, dilation=pick(rng, 1, 2), padding=padding)],
        [rnn.Pool1D(pick(rng, "max", "mean"), size, stride=stride)],
        [rnn.Repeat(rnn.GRU(width), size)],
        [rnn.Pool(pick(rng, "mean", "max", "first"))],
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_forget_programs")
@pytest.mark.parametrize("number", range(NUM_CASES // CASES_PER_PROGRAM))
def test_random_compiled_models(number, monkeypatch):
    """Against `apply` in float64, which runs one shape: its lengths stand for the smaller ones."""
    rng = np.random.default_rng([number, 1])
    width, shape = pick(rng, 2, 4, 10, 18), (11, 5)
    inner = random_model(rng, width, width, depth=pick(rng, 0, 1, 1, 2))
    model = rnn.Stack([*random_windows(rng, width), inner, *random_windows(rng, width)])
    dtype, time_major = pick(rng, "float32", "float32", "float64"), coin(rng)
    print(model, dtype, f"{time_major=}")
    threads = pick(rng, 1, 2, 3, 7)
    monkeypatch.setattr(machine, "num_threads", lambda: threads)
    monkeypatch.setattr(machine, "CORE_CACHE_BYTES", pick(rng, 8, 2**11, 2**19))
    monkeypatch.setattr(sizing, "_WORK_PER_THREAD", 1)
    guard_compiled_models(monkeypatch, at_end=coin(rng))

    def laid_out(array):
        return array if time_major or array.ndim < 2 else array.swapaxes(0, 1)

    with jax.enable_x64():
        params = cast(jax.device_get(random_params(model, np.zeros((*shape, width)))), dtype)
    with jax.enable_x64(dtype == "float64"):
        compiled = rnn.compile(model, params, np.zeros((1, 1, width), dtype), time_major=time_major)

    @jax.jit
    def reference(mask, reset, params, xs):
        flags = {"mask": mask, "backend": "xla"}
        ys = rnn.apply(model, params, xs, reset=None if model.changes_time else reset, **flags)[1]
        return ys, rnn.last_output(model, params, xs, **flags)

    def padded(array):
        sizes = np.subtract(shape, array.shape[:2])
        return np.pad(array, [*((0, n) for n in sizes), *[(0, 0)] * (array.ndim - 2)])

    def check(steps, rows):
        given = [n for n in ("mask", "lengths", "reset")[: 3 - model.changes_time] if coin(rng)]
        marks, is_real, reset = random_marks(rng, (steps, rows), given)
        xs = rng.normal(size=(steps, rows, width)).astype(dtype)
        arguments, marks = cast((params, padded(xs)), "float64"), jax.tree.map(laid_out, marks)
        xs[~is_real] = np.nan
        ys = laid_out(compiled.apply(laid_out(xs), **marks)[1])
        marks.pop("reset", None)
        found = [ys, compiled.last_output(laid_out(xs), **marks)]
        if is_streamed := not given and not compiled._sequences.why_no_step:
            found += [by_step(compiled, xs), by_step(compiled, xs[:, 0])]

        def expected(*arguments):
            whole, last = jax.device_get(reference(padded(is_real), padded(reset), *arguments))
            own = whole[: len(ys), :rows]
            assert not whole[len(ys) :].any()
            return [own, last[:rows], *[own, own[:, 0]] * is_streamed]

        assert all(array.dtype == dtype for array in found)
        if count := rnn.output_lengths(model, steps):  # without it, no mask says that ys is empty
            assert len(ys) == count
            assert_within_rounding(found, expected, arguments, dtype, rng)

    check(*shape)
    for _ in range(CASES_PER_PROGRAM - 1):
        check(*rng.integers(1, np.add(shape, 1)))


@pytest.mark.slow
@pytest.mark.usefixtures("_forget_programs")
@pytest.mark.parametrize("number", range(NUM_CASES // CASES_PER_PROGRAM // 2))
def test_random_onnx_exports(number):
    runtime, rng = require("onnxruntime"), np.random.default_rng([number, 2])
    inner = random_model(rng, 3, 3, depth=pick(rng, 0, 1, 2))
    model = rnn.Stack([rnn.Dense(3), *random_windows(rng, 3), inner, *random_windows(rng, 3)])
    xs, is_last = rng.normal(size=(40, 4, 2)).astype("f4"), coin(rng)
    given = {"lengths": np.int32([40, 0, 1, 23])} if coin(rng) else {}
    print(model, given, f"{is_last=}")
    params = jax.device_get(random_params(model, xs))
    proto = rnn.interop.to_onnx(model, params, lengths=bool(given), last_output=is_last)
    (found,) = runtime.InferenceSession(proto.SerializeToString()).run(None, {"xs": xs} | given)

    def expected(params, xs):
        options = given | {"backend": "xla"}
        if is_last:
            return rnn.last_output(model, params, xs, **options)
        return rnn.apply(model, params, xs, **options)[1]

    assert_within_rounding(found, expected, cast((params, xs), "float64"), "float32", rng)
