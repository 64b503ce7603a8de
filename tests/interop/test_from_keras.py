"""`from_keras` against real Keras, from live layers and from their files."""

import io
import json
import pathlib
import subprocess
import sys
import venv
import zipfile

import jax
import numpy as np
import pytest
from optional import require
from support import assert_close, assert_same_bits, each, normal, randomized

import jaxrnn as rnn
from jaxrnn.interop import from_keras, state_from, state_to

keras = require("keras")
L = keras.layers
pytestmark = pytest.mark.filterwarnings("error:::jaxrnn", "ignore:.*with a mask attached")
B, T, N, H = 3, 5, 2, 4
XS, MASK = normal(B, T, N), np.array([[1] * 5, [1, 1, 0, 0, 0], [0, 1, 0, 1, 1]], bool)
FULL = {"return_sequences": True, "return_state": True}


@pytest.fixture(autouse=True)
def _keras_broadcasts():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def built(layer, shape=(None, None, N)):
    layer.build(shape)
    layer.set_weights(randomized(layer.get_weights()))
    return layer


def sequential(*layers):
    return built(keras.Sequential([keras.Input((None, N)), *layers]))


LAYERS = {
    "lstm": lambda: L.LSTM(H, **FULL),
    "lstm_options": lambda: L.LSTM(H, "softsign", "hard_sigmoid", use_bias=False, **FULL),
    "gru": lambda: L.GRU(H, dropout=0.2, recurrent_dropout=0.3, **FULL),
    "gru_before": lambda: L.GRU(H, "relu", reset_after=False, **FULL),
    "simple": lambda: L.SimpleRNN(H, **FULL),
    "cells": lambda: L.RNN([L.GRUCell(3), L.LSTMCell(H)], **FULL),
    "mixed": lambda: L.Bidirectional(
        L.LSTM(H, **FULL), backward_layer=L.LSTM(3, go_backwards=True, **FULL)
    ),
    **{
        m: lambda m=m: L.Bidirectional(L.GRU(H, **FULL), m) for m in ("concat", "sum", "mul", "ave")
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_states_of_a_stream_that_began_in_keras(name):
    layer = built(LAYERS[name]())
    _, *start = layer(normal(B, 2, N))
    expected, *end = layer(XS, initial_state=start, mask=MASK)
    model, params = from_keras(layer)
    state = state_from("keras", model, start)
    state, ys = rnn.apply(model, params, XS, state=state, mask=MASK, time_major=False)
    found = ys, state_to("keras", model, state)
    assert_close(found, (expected * MASK[..., None], jax.tree.leaves(end)), 1e-5)


def test_dropout_is_kept():
    model, _ = from_keras(built(LAYERS["gru"]()))
    cell = rnn.GRU(H, recurrent_dropout=0.3)
    assert model == rnn.Stack({"dropout": rnn.Dropout(0.2, variational=True), "cell": cell})


def test_every_activation_matches_or_is_refused(tmp_path):
    names = [
        n for n in dir(keras.activations) if n[0] != "_" and "serialize" not in n and n != "get"
    ]
    refused, x = set(), np.linspace(-7, 7, 57, dtype="f")[None]
    for activation in *names, L.LeakyReLU(0.4), L.ReLU(), L.ELU(0.5), L.Softmax():
        try:
            model, params = from_keras(built(L.Dense(1, activation)))
        except ValueError as error:
            assert "the activation of Dense" in str(error)
            refused.add(activation)
            continue
        assert_close(
            rnn.activations.get(model.activation)(x), keras.activations.get(activation)(x), 1e-5
        )
        rnn.save(tmp_path / "ours", model, params)
        assert rnn.load(tmp_path / "ours")[0] == model
    assert refused == {"glu", "sparse_plus", "sparsemax", "squareplus", "threshold"}


def both_forms(model, tmp_path):
    model.save(tmp_path / "m.keras")
    live, from_file = from_keras(model), from_keras(tmp_path / "m.keras")
    assert live[0] == from_file[0]
    assert_same_bits(live[1], from_file[1])
    return from_file


def test_a_classifier_with_its_own_mask(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            L.Embedding(9, 3, mask_zero=True, name="words"),
            L.SpatialDropout1D(0.1),
            L.RNN([L.SimpleRNNCell(3), L.GRUCell(3)], return_sequences=True, trainable=False),
            keras.Sequential([L.TimeDistributed(L.Dense(3)), L.LayerNormalization(epsilon=1e-5)]),
            L.Bidirectional(L.LSTM(H, dropout=0.1)),
            L.Dropout(0.5),
            L.Dense(2),
            L.Activation("softmax"),
        ]
    )
    model.set_weights(randomized(model.get_weights()))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    ours, params = both_forms(model, tmp_path)
    ids = (1 + np.arange(B * T).reshape(B, T) % 8) * MASK
    assert_close(rnn.last_output(ours, params, ids, time_major=False), model(ids), 1e-5)
    found = rnn.last_output(ours, params, ids, mask=ids != 0, time_major=False)
    assert_close(found, np.vstack([model(row[row != 0][None]) for row in ids]), 1e-5)


SEQUENCES = {"return_sequences": True}
AFTER_A_MASK = {
    "lstm": lambda: [L.LSTM(H)],
    "convolution": lambda: [L.Conv1D(3, 2), L.LSTM(H)],
    "tagger": lambda: [L.GRU(H, dropout=0.1, **SEQUENCES), L.Dense(2)],
    "stack": lambda: [L.LSTM(H, **SEQUENCES), L.GRU(H)],
    "cells": lambda: [L.RNN([L.GRUCell(3, dropout=0.1), L.LSTMCell(H)], **SEQUENCES)],
    "zeros": lambda: [L.SimpleRNN(H, zero_output_for_mask=True, **SEQUENCES)],
    "two_way": lambda: [L.Dense(3), L.Bidirectional(L.LSTM(H))],
    "two_way_maximum": lambda: [L.Bidirectional(L.GRU(H, **SEQUENCES)), L.GlobalMaxPooling1D()],
    "backwards": lambda: [L.GRU(H, go_backwards=True)],
    "mean": lambda: [L.Dense(3), L.GlobalAveragePooling1D()],
    "rms_norm": lambda: [L.RMSNormalization(), L.GRU(H)],
}


@each("make", AFTER_A_MASK, quick=["lstm", "convolution", "tagger"])
@pytest.mark.parametrize("reads_ids", [False, True])
def test_a_mask_reaches_the_layers_that_it_reaches_in_keras(make, reads_ids):
    if reads_ids:
        first, xs = (
            L.Embedding(9, 3, mask_zero=True),
            (1 + np.arange(B * T).reshape(B, T) % 8) * MASK,
        )
    else:
        first, xs = L.Masking(-9.0), np.where(MASK[..., None], XS, np.float32(-9))
    theirs = built(keras.Sequential([first, *make()]), (None, None, *xs.shape[2:]))
    expected, ours = np.asarray(theirs(xs)), from_keras(theirs)
    if expected.ndim == 2:
        assert_close(rnn.last_output(*ours, xs, time_major=False), expected, 1e-5)
    else:
        assert_close(rnn.apply(*ours, xs, time_major=False)[1], expected, 1e-5)


def test_a_masked_model_takes_keras_state_and_keras_mask():
    theirs, xs = sequential(L.Masking(), lstm := L.LSTM(H, **SEQUENCES)), XS * MASK[..., None]
    model, params = from_keras(theirs)
    start = list(normal(2, B, H))
    options = {"state": state_from("keras", model, start), "time_major": False}
    expected = lstm(xs, initial_state=start, mask=MASK)
    assert_close(rnn.apply(model, params, xs, **options)[1], expected, 1e-5)
    found = rnn.apply(model, params, xs, mask=MASK, **options)[1]
    assert_close(found, expected * MASK[..., None], 1e-5)


def test_apply_asks_for_time_major():
    for theirs in built(L.GRU(H)), sequential(L.Masking(), L.GRU(H)):
        for run in rnn.apply, rnn.last_output:
            with pytest.raises(ValueError, match="time_major=False"):
                run(*from_keras(theirs), XS)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_stateful_must_be_accepted(suffix, tmp_path):
    layer = L.LSTM(H, stateful=True, **SEQUENCES)
    theirs = built(keras.Sequential([layer]), (B, None, N))
    theirs.save(path := tmp_path / f"m{suffix}")
    for source in theirs, path:
        with pytest.raises(ValueError, match=r"is stateful.*accept=\['stateful'\]"):
            from_keras(source)
    ours, state = from_keras(path, accept="stateful"), None
    for _ in range(2):
        state, ys = rnn.apply(*ours, XS, state=state, time_major=False)
        assert_close(ys, theirs(XS), 1e-5)


def test_a_batch_norm_with_a_large_mean_survives_half_precision():
    theirs = sequential(L.BatchNormalization())
    theirs.set_weights([np.full(N, value, "f") for value in (1, 0, 1013, 36)])
    model, params = from_keras(theirs)
    xs = (1013 + 6 * XS).astype(np.float16)
    ys = rnn.apply(model, rnn.cast(model, params, np.float16), xs, time_major=False)[1]
    assert ys.dtype == np.float16
    assert_close(ys, theirs(xs.astype("f")), 1e-3)


def test_twelve_layers_of_one_shape_keep_their_order(tmp_path):
    model = sequential(
        *(L.Dense(N, "tanh") for _ in range(12)), L.SimpleRNN(N, return_sequences=True)
    )
    assert_close(rnn.apply(*both_forms(model, tmp_path), XS, time_major=False)[1], model(XS), 1e-5)


def test_layer_norm_over_the_last_axis_by_its_number(tmp_path):
    model = sequential(L.LayerNormalization(2, 1e-5), L.GRU(H), L.LayerNormalization(1, 1e-5))
    found = rnn.last_output(*both_forms(model, tmp_path), XS, time_major=False)
    assert_close(found, model(XS), 1e-5)


def test_a_functional_model_in_a_row_in_bfloat16(tmp_path):
    xs = keras.Input((None, N))
    model = keras.Model(xs, L.Dense(2, dtype="bfloat16")(L.GRU(H)(xs)))
    _, params = both_forms(model, tmp_path)
    assert_close(params[model.layers[-1].name]["w"], model.get_weights()[-2].astype("f"))


def test_layers_after_go_backwards_read_the_reversed_sequence():
    model = sequential(
        L.GRU(H, go_backwards=True, return_sequences=True), L.LSTM(H, return_sequences=True)
    )
    with pytest.raises(ValueError, match=r"in reverse order.*accept=\['go_backwards'\]"):
        from_keras(model)
    ours, params = from_keras(model, accept=["go_backwards"])
    assert_close(rnn.apply(ours, params, XS, time_major=False)[1][:, ::-1], model(XS), 1e-5)
    model.add(L.Bidirectional(L.GRU(2)))
    assert_close(rnn.last_output(*from_keras(model), XS, time_major=False), model(XS), 1e-5)


class LSTM(L.LSTM):
    pass


def branching():
    xs = keras.Input((None, N))
    return keras.Model(xs, L.GRU(H)(xs, initial_state=L.GRU(H)(xs)))


def one_relu_twice():
    relu = L.ReLU(name="r")
    return sequential(keras.Sequential([L.Dense(N), relu, L.Dense(N), relu]))


def quantised():
    model = sequential(L.Dense(2))
    model.quantize("int8")
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: L.GRU(H, name="g"), "'g' has no weights yet"),
        (
            lambda: sequential(L.UpSampling1D(name="u"), L.GRU(H)),
            "UpSampling1D 'u' is an unsupported layer",
        ),
        (
            lambda: sequential(L.MaxPooling1D(padding="same")),
            "MaxPooling1D .* only with padding='valid'",
        ),
        (lambda: built(LSTM(H)), "is a custom class"),
        (lambda: built(L.GRU(H, lambda x: x, name="g")), "the activation of GRU 'g'"),
        (
            lambda: built(L.GRU(H, jax.nn.leaky_relu, name="g")),
            "'g' has a setting that Keras cannot",
        ),
        (lambda: built(L.Bidirectional(L.GRU(H), None)), "merge_mode None"),
        (lambda: sequential(L.Dropout(0.1, noise_shape=(1, None, N))), "noise_shape"),
        (lambda: sequential(L.GRU(H), L.ReLU(threshold=1)), "has a threshold"),
        (lambda: sequential(L.Dense(2, lora_rank=1)), "lora_rank"),
        (quantised, "quantized"),
        (lambda: sequential(L.GlobalMaxPooling1D(keepdims=True)), "keepdims=True"),
        (lambda: sequential(L.Conv1D(2, 1), L.LayerNormalization(rms_scaling=True)), "rms_scaling"),
        (lambda: sequential(L.Masking(), L.Softmax()), "mask of its steps"),
        (lambda: sequential(L.Masking(), L.GRU(H, zero_output_for_mask=True)), "zero_output_for"),
        (
            lambda: keras.Sequential([keras.Input((None,)), L.Masking(1), L.Embedding(3, 2)]),
            "reads ids that a layer has computed",
        ),
        (one_relu_twice, "uses 'r' 2 times"),
        (lambda: built(L.LayerNormalization(2, 1e-5), (None, 4, 5, N)), r"has axis=\[?2"),
        (branching, "is called with initial_state"),
        (dict, "must be a Keras layer or a path"),
    ],
)
def test_what_cannot_be_reproduced_raises(make, cause):
    with pytest.raises(ValueError, match=cause):
        from_keras(make())


def rewritten(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path.with_name("bad.keras"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | {member: change(members[member])}).items():
            archive.writestr(name, content)
    return path.with_name("bad.keras")


def test_a_file_reaches_nothing_outside_itself_and_damage_is_named(tmp_path):
    h5py, path = require("h5py"), tmp_path / "m.keras"
    sequential(L.Dense(N, use_bias=False)).save(path)
    with h5py.File(tmp_path / "outside.h5", "w") as outside:
        outside["w"] = normal(N, N)

    def linked(as_storage):
        def change(content):
            with h5py.File(buffer := io.BytesIO(content), "r+") as file:
                del (group := file["layers/dense/vars"])["0"]
                if as_storage:
                    group.create_dataset(
                        "0", (N, N), "f", external=[(str(tmp_path / "outside.h5"), 0, 16)]
                    )
                else:
                    group["0"] = h5py.ExternalLink(str(tmp_path / "outside.h5"), "w")
            return buffer.getvalue()

        return change

    for member, change, cause in [
        ("model.weights.h5", linked(False), "only a link"),
        ("model.weights.h5", linked(True), "not stored in the file itself"),
        ("model.weights.h5", lambda content: content[:999], "damaged"),
        (
            "config.json",
            lambda c: c.replace(b'"keras.layers"', b'"antigravity"'),
            "is a custom class",
        ),
        ("config.json", lambda c: c.replace(b'"units": 2', b'"units": 3'), r"shape \(2, 3\)"),
        ("config.json", lambda c: c.replace(b'"units"', b'"gain": 0, "units"'), "has gain=0"),
        ("config.json", lambda c: c.replace(b'"float32"', b'"int32"'), "has dtype='int32'"),
        ("config.json", lambda c: c + b" " * 2**24, "would unpack to"),
        ("config.json", lambda _: b"[]", "damaged"),
        (
            "metadata.json",
            lambda _: json.dumps({"keras_version": "4.0.0"}),
            "Keras 4.0.0 saved it",
        ),
    ]:
        with pytest.raises(ValueError, match=rf"cannot convert .*bad\.keras: .*{cause}"):
            from_keras(rewritten(path, member, change))

    script = (
        "import sys, jaxrnn; sys.modules['keras'] = None; jaxrnn.interop.from_keras(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"m\.keras: it is neither a complete"):
        from_keras(path)


OLDER = pathlib.Path(__file__).parent.parent / "data" / "older_files"


def test_a_mask_after_a_loop_must_be_accepted_from_a_keras_that_is_too_new(tmp_path):
    sequential(L.Masking(), L.GRU(H, **SEQUENCES), L.GRU(H)).save(path := tmp_path / "m.keras")
    newer = rewritten(path, "metadata.json", lambda _: json.dumps({"keras_version": "3.99.0"}))
    with pytest.raises(ValueError, match=r"passes on its mask.*accept=\['mask'\]"):
        from_keras(newer)


def test_h5py_may_be_found_through_sys_path_alone(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert "GRU(" in repr(from_keras(OLDER / "keras2_gru.h5")[0])
    (tmp_path / "h5py.py").write_text("raise ImportError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"(?s)cannot import h5py.*it is broken"):
        from_keras(OLDER / "keras2_gru.h5")


@pytest.mark.slow
def test_a_busy_machine_does_not_make_a_file_damaged(tmp_path, monkeypatch):
    waits = "h5py.File = lambda *args, File=h5py.File: time.sleep(4) or File(*args)"
    (tmp_path / "sitecustomize.py").write_text(f"import h5py, time; {waits}")
    monkeypatch.syspath_prepend(tmp_path)
    assert "GRU(" in repr(from_keras(OLDER / "keras2_gru.h5")[0])


def test_weights_alone_must_go_back_to_the_keras_that_wrote_them(tmp_path):
    with require("h5py").File(path := tmp_path / "weights.h5", "w") as file:
        file.attrs["keras_version"] = "2.2.4"
    with pytest.raises(
        ValueError, match=r"into their model in Keras 2\.2\.4.*recurrent_activation"
    ):
        from_keras(path)
