"""Rule 11: bad input raises ValueError, and the message says what and where."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, MODELS, assert_close, each, normal, random_params

import jaxrnn as rnn

MODEL = rnn.Stack({"enc": rnn.LSTM(4), "head": rnn.Dense(2)})
XS = normal(5, 2, 3)
PARAMS = jax.device_get(random_params(MODEL, XS))
STATE = {"enc": (normal(2, 4), normal(2, 4, seed=1)), "head": ()}


def with_encoder(**leaves):
    return PARAMS | {"enc": PARAMS["enc"] | leaves}


@each("model", MODELS)
def test_a_wrong_input_width_names_the_layer_and_both_numbers(model):
    model = rnn.Stack({"enc": model})
    params = random_params(model, XS)
    message = r"params\['enc'\]\S* expects 3 input features, but xs has shape \(2, 7, 5\)"
    with pytest.raises(ValueError, match=message):
        rnn.apply(model, params, normal(2, 7, 5), time_major=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": rnn.LSTM}, "model must be a layer"),
        ({"params": None}, r"params must be a dict with keys \['enc', 'head'\]"),
        ({"params": PARAMS | {"extra": {}}}, "params must be .* 'extra'"),
        (
            {"params": {"enc": PARAMS["enc"]}},
            r"params\['head'\] must be a dict with keys \['w', 'b'\]",
        ),
        ({"params": with_encoder(p_i=np.zeros(4))}, r"params\['enc'\] must be .* 'p_i'"),
        ({"params": with_encoder(b=np.zeros(1))}, r"params\['enc'\]\['b'\].*\(16,\).*\(1,\)"),
        ({"params": with_encoder(w_h=np.zeros((16, 4)))}, r"\['w_h'\].*\(4, 16\).*\(16, 4\)"),
        ({"params": with_encoder(b="zeros")}, r"params\['enc'\]\['b'\] must be an array"),
        ({"xs": None}, "xs must hold at least one array"),
        ({"xs": [[1.0, 2.0, 3.0], [1.0]]}, "xs must be a rectangular array"),
        ({"xs": np.ones(3)}, "LSTM 'enc' needs real features"),
        ({"xs": 1.0}, r"xs must start with 1 axes"),
        ({"xs": XS.astype(np.complex64)}, "needs real features"),
        ({"xs": {"a": XS, "b": XS}}, "LSTM 'enc' takes one array, but got a dict"),
        ({"state": STATE["enc"]}, r"state must be a dict with keys \['enc', 'head'\]"),
        ({"state": STATE | {"enc": normal(2, 4)}}, r"state\['enc'\] must be a LSTMState"),
        (
            {"state": STATE | {"enc": (normal(1, 4),) * 2}},
            r"state\['enc'\]\.h .*\(2, 4\).*\(1, 4\)",
        ),
        ({"reset_state": STATE | {"enc": (normal(4),) * 2}}, r"reset_state\['enc'\]\.h"),
        ({"mask": np.ones((2, 5), bool)}, r"mask must have shape .*\(5, 2\).*\(2, 5\)"),
        ({"mask": np.ones((5, 2, 1), bool)}, "mask must have shape"),
        ({"mask": np.ones(5, bool)}, "check the shape of lengths, mask and reset"),
        ({"reset": np.full((5, 2), 2)}, "reset must hold only booleans or 0 and 1, but holds 2"),
        ({"key": 0}, "key must be one key"),
        ({"key": jax.random.split(KEY)}, "key must be one key"),
        ({"checkpoint_every": -1}, "checkpoint_every"),
        ({"unroll": 0}, "unroll"),
        ({"batch_rank": 3}, "xs must start with 4 axes"),
        ({"batch_rank": 0, "lengths": [1, 2]}, r"lengths must have shape \[\*batch\] = \(\)"),
    ],
)
def test_bad_arguments_to_apply(changes, message):
    with pytest.raises(ValueError, match=message):
        rnn.apply(**{"model": MODEL, "params": PARAMS, "xs": XS} | changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rnn.LSTM(0), "hidden_size"),
        (lambda: rnn.GRU(2.0), "hidden_size"),
        (lambda: rnn.LSTM(2, projection_size=0), "projection_size"),
        (lambda: rnn.LSTM(2, cell_clip=-1), "cell_clip"),
        (lambda: rnn.LSTM(2, forget_bias=None), "forget_bias"),
        (lambda: rnn.LSTM(2, gate_activations="tanh"), "gate_activations must be four"),
        (lambda: rnn.Elman(2, recurrent_dropout=1), "recurrent_dropout"),
        (lambda: rnn.Dense(True), "size"),
        (lambda: rnn.Embedding(0, 2), "vocab_size"),
        (lambda: rnn.Dropout(float("nan")), "rate"),
        (lambda: rnn.Zoneout(rnn.Dense(2), 0.1), "cell must be a Cell"),
        (lambda: rnn.Stack([]), "layers must be a dict or list"),
        (lambda: rnn.Stack({1: rnn.Dense(2)}), "labels"),
        (lambda: rnn.Stack([jnp.tanh]), r"layers\['0'\] must be a layer"),
        (lambda: rnn.Reverse(None), "layer must be a layer"),
        (lambda: rnn.Bidirectional(rnn.GRU(2), merge="max"), "merge"),
        (lambda: rnn.init(MODEL, KEY, XS, dtype=jnp.int32), "dtype"),
        (lambda: rnn.init(rnn.Embedding(3, 2), KEY, XS), "needs integer token ids.*float32"),
        (lambda: rnn.sequence_mask([1, 4], 3), "lengths must lie between 0 and .* 3, but holds 4"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "layer", [rnn.Residual(rnn.Dense(1)), rnn.Bidirectional(rnn.GRU(3), rnn.GRU(1), merge="sum")]
)
def test_outputs_are_not_broadcast(layer):
    with pytest.raises(ValueError, match=r"'block' .* shapes \(5, 2, 3\) and \(5, 2, 1\)"):
        rnn.init(rnn.Stack({"block": layer}), KEY, XS)


@pytest.mark.parametrize("layer", [rnn.Reverse(rnn.GRU(3)), rnn.Bidirectional(rnn.GRU(3))])
def test_step_refuses_a_model_that_reads_the_future(layer):
    model = rnn.Stack({"outer": rnn.Stack({"enc": layer}), "head": rnn.Dense(1)})
    params = random_params(model, XS)
    state = rnn.initial_state(model, params, XS[0])
    with pytest.raises(
        ValueError, match=f"{type(layer).__name__} 'outer/enc', which reads the future"
    ):
        rnn.step(model, params, state, XS[0])


def test_lists_are_accepted_wherever_arrays_are():
    arguments = {"params": PARAMS, "xs": XS, "state": STATE, "reset_state": STATE}
    arguments |= {"lengths": np.array([5, 3]), "reset": normal(5, 2) > 0}
    found = rnn.apply(MODEL, **jax.tree.map(np.ndarray.tolist, arguments))
    assert_close(found, rnn.apply(MODEL, **jax.device_put(arguments)))


@pytest.mark.parametrize("value", [None, "False", 2])
@pytest.mark.parametrize(
    ("function", "arguments", "flag"),
    [
        (rnn.apply, (rnn.Dropout(0.5), {}, [[1.0]]), "time_major"),
        (rnn.last_output, (rnn.Dropout(0.5), {}, [[1.0]]), "time_major"),
        (rnn.summary, (rnn.Dense(1), [[1.0]]), "time_major"),
        (rnn.sequence_mask, ([1], 1), "time_major"),
        (rnn.pad_sequences, ([[1]],), "time_major"),
        *((rnn.linear_scan, (0.5, [1.0]), flag) for flag in ("time_major", "reverse")),
        *((rnn.time_loop, (divmod, 0.0, [1.0]), flag) for flag in ("time_major", "reverse")),
    ],
)
def test_a_flag_for_the_time_axis_must_be_a_boolean(function, arguments, flag, value):
    if value is None and inspect.signature(function).parameters[flag].default is None:
        value = "None"  # None is this function's way to say that the flag is not given
    with pytest.raises(ValueError, match=f"{flag} must be True or False"):
        function(*arguments, **{flag: value})


def test_numpys_masked_entries_are_never_read():
    with pytest.raises(ValueError, match="xs has masked entries"):
        rnn.apply(rnn.Dropout(0.5), {}, np.ma.masked_equal([[1.0], [-999.0]], -999))
