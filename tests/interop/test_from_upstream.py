"""`from_tfjs` and `from_libnd4j` against the upstream functions; and what all converters share."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn as rnn
from jaxrnn.interop import from_libnd4j, from_tfjs, state_from, state_to

B, N, H = 2, 3, 4
X, START = normal(B, N), normal(B, H)


def test_one_tfjs_cell():
    weights, start = (0.7, normal(N + H, 4 * H), normal(4 * H)), tuple(normal(2, B, H))
    model, params = from_tfjs(*weights)
    state, _ = rnn.step(model, params, state_from("tfjs", model, start), X)
    assert_close(state_to("tfjs", model, state), rnn.basicLSTMCell(*weights, X, *start), 1e-5)


@pytest.mark.parametrize("forget", [0.5, [0.5, -1]])
def test_several_tfjs_cells_from_nested_lists(forget):
    kernels = [normal(N + H, 4 * H).tolist(), normal(H + 2, 8).tolist()]
    biases = [normal(4 * H).tolist(), normal(8).tolist()]
    each = zip(np.broadcast_to(forget, 2).tolist(), kernels, biases, strict=True)
    cells = [functools.partial(rnn.basicLSTMCell, *weights) for weights in each]
    start = [[normal(B, n, seed=seed).tolist() for n in (H, 2)] for seed in (1, 2)]
    model, params = from_tfjs(forget, kernels, biases)
    state, _ = rnn.step(model, params, state_from("tfjs", model, start), X)
    assert_close(state_to("tfjs", model, state), rnn.multiRNNCell(cells, X, *start), 1e-5)


@pytest.mark.parametrize("options", [{}, {"linearBeforeReset": False}])
def test_libnd4js_loop(options):
    weights, xs = (normal(N, 3 * H), normal(H, 3 * H), normal(3 * H)), normal(5, B, N)
    model, params = from_libnd4j(*weights, **options)
    ys = rnn.apply(model, params, xs, state=state_from("libnd4j", model, START))[1]
    assert_close(ys, rnn.gruTimeLoop(xs, START, *weights, **options), 1e-5)


def test_libnd4js_cell_by_name():
    weights = {
        "Wru": normal(N + H, 2 * H),
        "Wc": normal(N + H, H),
        "bru": normal(2 * H),
        "bc": normal(H),
    }
    assert_close(
        rnn.step(*from_libnd4j(**weights), START, X)[1], rnn.gruCell(X, START, **weights)[3], 1e-5
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: from_tfjs(1, normal(7, 15), normal(15)),
            r"lstmKernel must have shape \[I\+H, 4H\]",
        ),
        (lambda: from_tfjs(1, normal(7, 16), normal(4)), r"lstmBias must have shape \(16,\)"),
        (lambda: from_tfjs(1, [normal(7, 16)] * 2, [normal(16)]), "a list of 2 biases"),
        (lambda: from_libnd4j(normal(3, 12), normal(4, 12)), "takes either Wx, Wh and b"),
        (
            lambda: from_libnd4j(normal(3, 9), normal(4, 12), normal(12)),
            r"Wx must have shape \(3, 12\)",
        ),
        (lambda: state_from("caffe", rnn.GRU(H), START), "framework must be one of"),
        (lambda: state_from("keras", rnn.LSTM(H), [START]), "has 2 arrays, but state has 1"),
        (
            lambda: state_from("keras", rnn.GRU(5), [START]),
            r"shape \[B, 5\], but has shape \(2, 4\)",
        ),
        (lambda: state_from("tfjs", rnn.GRU(H), START), "is an LSTM's, but the model has GRU"),
        (lambda: state_to("keras", rnn.LSTM(H), START), "state does not fit LSTM"),
        (lambda: state_to("keras", rnn.Dense(H), ()), "has no LSTM, GRU or Elman"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_no_framework_is_imported_early_and_a_missing_one_gives_its_install_command():
    script = """
import sys, jaxrnn as rnn
names = ["torch", "onnx", "keras", "flax", "haiku", "equinox", "h5py", "matplotlib"]
assert not set(names) & set(sys.modules)
sys.modules.update(dict.fromkeys(names))
for name in ["to_torch", "to_onnx", "from_onnx", "from_keras", "from_flax", "from_equinox"]:
    try:
        getattr(rnn.interop, name)(*[None] * (2 if name.startswith("to") else 1))
    except ImportError as error:
        assert f'pip install ".[{name.split("_")[1]}]"' in str(error), error
    else:
        sys.exit(name)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
