"""Nothing stands between a caller's array and machine code but these checks."""

import copy
import pickle

import jax
import numpy as np
import pytest
from compiled_models import assert_matches, compiled_with_params, draw

import jaxrnn as rnn
from jaxrnn._kernel.direct import DirectKernel

XS, IDS = draw(5, 2, 3), np.ones((5, 2), int)
MODEL = rnn.Stack([rnn.LSTM(4), rnn.Dense(2)])
PAIR = rnn.Graph(
    {"e": (rnn.Embedding(9, 3), "ids"), "y": (rnn.graph.Add(), "e", "values")}, output="y"
)


@pytest.fixture(scope="module")
def compiled():
    return compiled_with_params(MODEL, XS)[0]


@pytest.fixture(scope="module")
def with_ids():
    return compiled_with_params(PAIR, {"ids": IDS, "values": XS})[0]


@pytest.fixture
def state(compiled, monkeypatch):
    """A state, after which `step` knows this shape, and any code that runs fails the test."""
    state = compiled.step(None, XS[0])[0]
    monkeypatch.setattr(compiled._steps, "function", None)
    monkeypatch.setattr(DirectKernel, "__call__", None)
    return state


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"xs": XS[..., :2]}, r"xs must have shape \[T, \*batch, 3\].* has shape \(5, 2, 2\)"),
        ({"xs": XS[0, 0]}, r"xs must have shape \[T, \*batch, 3\]"),
        ({"xs": XS.astype("c8")}, "dtype like float32.* has complex64"),
        ({"xs": XS.astype(str)}, "dtype like float32"),
        ({"xs": XS.astype(object)}, "dtype like float32"),
        ({"xs": None}, "xs must be an array of numbers"),
        ({"xs": {"x": XS}}, "xs must be one array"),
        ({"xs": [[1.0, 2.0, 3.0], [1.0]]}, "rectangular"),
        ({"xs": np.ma.masked_less(XS, 0)}, "masked entries"),
        ({"lengths": [6, 1]}, "between 0 and the number of steps, 5, but holds 6"),
        ({"lengths": [-1, 1]}, "but holds -1"),
        ({"lengths": [2**32 + 1, 1]}, "but holds 4294967297"),
        ({"lengths": [1.0, 1.0]}, "lengths must be integers"),
        ({"lengths": [1, 1, 1]}, "lengths must have shape"),
        ({"lengths": 1}, "lengths must have shape"),
        ({"mask": np.ones((2, 5), bool)}, "mask must have shape"),
        ({"mask": np.full((5, 2), 2)}, "only booleans or 0 and 1"),
        ({"reset": np.ones(5, bool)}, "reset must have shape"),
        ({"state": np.zeros((2, 4))}, "state must be None or what this compiled model has"),
    ],
)
def test_a_bad_argument_raises_before_any_code_runs(compiled, state, arguments, message):
    with pytest.raises(ValueError, match=message):
        compiled.apply(**{"xs": XS} | arguments)
    if "reset" not in arguments:
        with pytest.raises(ValueError, match=message):
            compiled.last_output(**{"xs": XS} | arguments)


def test_a_bad_step_raises_before_any_code_runs(compiled, state, monkeypatch):
    for x, message in [
        (XS[0, :, :2], r"x must have shape \[\*batch, 3\]"),
        (XS[0].astype("c8"), "dtype like float32"),
        (XS[0, :1], r"state has batch axes \(2,\), but the input has \(1,\)"),
        (XS[0, 0], r"state has batch axes \(2,\), but the input has \(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled.step(state, x)
    with pytest.raises(ValueError, match="x is traced"):
        jax.jit(lambda x: compiled.step(state, x))(XS[0])


def test_the_state_of_another_model_is_refused(compiled):
    other, params = compiled_with_params(MODEL, XS)
    compiled.step(None, XS[0])
    with pytest.raises(ValueError, match="is that of another"):
        compiled.step(other.step(None, XS[0])[0], XS[0])
    with pytest.raises(ValueError, match="state must be None or"):
        compiled.step(rnn.initial_state(MODEL, params, XS[0]), XS[0])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS * 9, "Embedding 'e' needs token ids from 0 to 8, but xs holds 9"),
        (-IDS, "holds -1"),
        (IDS + 2**32, "holds 4294967297"),
        (IDS * 1.0, r"xs\['ids'\] must have a dtype like int32"),
        (IDS > 0, r"xs\['ids'\] must have a dtype like int32"),
        (IDS[:4], r"xs\['values'\] must .* start with \(4, 2\) like xs\['ids'\]"),
    ],
)
def test_bad_ids_raise_before_any_code_runs(with_ids, ids, message, monkeypatch):
    monkeypatch.setattr(DirectKernel, "__call__", None)
    with pytest.raises(ValueError, match=message):
        with_ids.apply({"ids": ids, "values": XS})


def test_a_computed_id_that_is_out_of_range_raises():
    model = rnn.Stack([rnn.graph.Function(lambda i: i + 1), rnn.Embedding(3, 2)])
    compiled, _ = compiled_with_params(model, IDS)
    with pytest.raises(ValueError, match="needs token ids from 0 to 2"):
        compiled.step(compiled.step(None, IDS[0])[0], IDS[0] + 1)


def read_only(xs):
    return np.frombuffer(xs.tobytes(), xs.dtype).reshape(xs.shape)


def unaligned(xs):
    return np.frombuffer(b"\0" + xs.tobytes(), xs.dtype, offset=1).reshape(xs.shape)


@pytest.mark.parametrize(
    "convert",
    [
        lambda xs: np.repeat(xs, 2, -1)[..., ::2],
        lambda xs: xs[::-1, ..., ::-1].copy()[::-1, ..., ::-1],
        np.asfortranarray,
        read_only,
        unaligned,
        lambda xs: xs.astype("f8"),
        lambda xs: xs.astype(">f4"),
        lambda xs: xs.tolist(),
        jax.numpy.asarray,
    ],
)
def test_any_array_gives_the_same_result(compiled, convert):
    state = compiled.step(None, XS[0])[0]
    for run, xs in [
        (lambda xs: compiled.apply(xs)[1], XS),
        (lambda xs: compiled.apply(xs)[1], XS[:, 0].copy()),
        (lambda x: compiled.step(state, x)[1], XS[1]),
        (compiled.last_output, XS),
    ]:
        np.testing.assert_array_equal(run(convert(xs)), run(xs))


def test_empty_arrays(compiled):
    state = compiled.apply(XS)[0]
    same, ys = compiled.apply(XS[:0], state=state)
    assert ys.shape == (0, 2, 2)
    assert_matches(compiled.apply(XS, state=same)[1], compiled.apply(XS, state=state)[1])
    assert_matches(compiled.last_output(XS[:0]), np.zeros((2, 2), "f4"))
    state, ys = compiled.apply(XS[:, :0], lengths=[])
    assert ys.shape == (5, 0, 2)
    assert (
        compiled.step(state, XS[0, :0])[1].shape == compiled.last_output(XS[:, :0]).shape == (0, 2)
    )


def test_a_state_can_be_copied_and_the_code_cannot(compiled):
    state = compiled.apply(XS)[0]
    for same in copy.deepcopy(state), pickle.loads(pickle.dumps(state)):
        np.testing.assert_array_equal(compiled.step(same, XS[0])[1], compiled.step(state, XS[0])[1])
    with pytest.raises(TypeError, match="call compile there"):
        pickle.dumps(compiled)
