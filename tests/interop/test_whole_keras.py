"""`from_keras` on functional models, on random ones, and on the files of older versions."""

import os
import pathlib

import jax
import numpy as np
import pytest
from optional import require
from support import assert_close, assert_same_bits, normal, randomized

import jaxrnn as rnn
from jaxrnn.interop import from_keras

keras, h5py = require("keras"), require("h5py")
L = keras.layers
pytestmark = pytest.mark.filterwarnings("error:::jaxrnn", "ignore:.*with a mask attached")
OLDER = pathlib.Path(__file__).parent.parent / "data" / "older_files"
B, T, N = 3, 8, 2
XS, IDS, LENGTHS = normal(B, T, N), 1 + np.arange(B * T).reshape(B, T) % 4, np.array([8, 6, 7])


@pytest.fixture(autouse=True)
def _keras_broadcasts():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def with_random_weights(inputs, outputs):
    model = keras.Model(inputs, outputs)
    drawn = randomized(model.get_weights())
    model.set_weights(
        [
            0.5 + abs(w) if "variance" in v.path else w
            for v, w in zip(model.weights, drawn, strict=True)
        ]
    )
    return model


def assert_rows_match(theirs, model, params, xs):
    """Padded rows here, against each row alone there."""
    options = {"lengths": LENGTHS, "time_major": False}
    expected = [
        np.asarray(jax.jit(theirs)(x[None, :n])[0]) for x, n in zip(xs[:2], LENGTHS, strict=False)
    ]
    if expected[0].ndim == 1:
        found = np.asarray(rnn.last_output(model, params, xs, **options))
    else:
        ys = np.asarray(rnn.apply(model, params, xs, **options)[1])
        found = [row[:n] for row, n in zip(ys, rnn.output_lengths(model, LENGTHS), strict=True)]
    assert_close(list(found[:2]), expected, 1e-5)


def convolutional(x):
    x = L.Activation("relu")(L.BatchNormalization()(L.Conv1D(4, 3, 2, "same", groups=2)(x)))
    x = L.LayerNormalization(center=False)(L.MaxPooling1D(2, 1)(x))
    ys, h, _ = L.GRU(3, return_sequences=True)(x), *L.LSTM(3, return_state=True)(x)[1:]
    return L.Dense(2)(L.Concatenate()([L.GlobalAveragePooling1D()(ys), h]))


def autoencoder(x):
    encoder = keras.Sequential([L.Bidirectional(L.GRU(3)), L.Dense(2, "tanh")])
    decoder = keras.Sequential([L.RepeatVector(4), L.LSTM(3, return_sequences=True)])
    return L.TimeDistributed(L.Dense(N))(decoder(encoder(x)))


def merges(x):
    shared = L.SimpleRNN(N, return_sequences=True)
    a, b = shared(x), shared(L.Conv1D(N, 2, padding="causal", dilation_rate=2)(x))
    joined = [kind()([a, b]) for kind in (L.Subtract, L.Multiply, L.Maximum)]
    joined += [kind()([a, b, x]) for kind in (L.Average, L.Minimum)]
    return L.RMSNormalization(epsilon=0.1)(L.Concatenate(axis=2)([*joined, a + b]))


def two_windows(x):
    pools = [L.GlobalMaxPooling1D()(L.Conv1D(3, size)(x)) for size in (2, 3)]
    return L.Dot(axes=1)(pools)


@pytest.mark.parametrize("build", [convolutional, autoencoder, merges, two_windows])
def test_a_functional_model_live_and_from_both_kinds_of_file(build, tmp_path):
    theirs = with_random_weights(x := keras.Input((None, N)), build(x))
    model, params = from_keras(theirs)
    for name in "model.keras", "model.h5":
        theirs.save(tmp_path / name)
        loaded = from_keras(tmp_path / name)
        assert loaded[0] == model
        assert_same_bits(loaded[1], params)
    rnn.save(tmp_path / "ours", model, params)
    assert_rows_match(theirs, *rnn.load(tmp_path / "ours"), XS)


def test_named_inputs_and_outputs_train_further():
    ids, sound = keras.Input((None,), name="ids"), keras.Input((None, N), name="sound")
    speaker = keras.Input((2,), name="speaker")
    ys = L.GRU(3, return_sequences=True)(L.Concatenate()([L.Embedding(5, 2)(ids), sound]))
    mood = L.Dense(2, name="mood")(L.Concatenate()([L.LSTM(2)(ys), L.Dense(2)(speaker)]))
    theirs = with_random_weights([ids, sound, speaker], [L.Dense(2, name="tags")(ys), mood])
    model, params = from_keras(theirs)
    xs, options = (
        {"ids": IDS, "sound": XS},
        {"constants": {"speaker": XS[:, 0]}, "time_major": False},
    )
    with pytest.raises(ValueError, match=r"needs constants\['speaker'\]"):
        rnn.apply(model, params, xs, time_major=False)

    def loss(params):
        mood = rnn.last_output(model, params, xs, **options)["mood"]
        return mood.sum(), mood

    gradient, mood = jax.grad(loss, has_aux=True)(params)
    tags = rnn.apply(model, params, xs, **options)[1]["tags"]
    assert_close([tags, mood], theirs([IDS, XS, XS[:, 0]]), 1e-5)
    assert all(
        leaf.any()
        for label in params.keys() - {"tags"}
        for leaf in jax.tree.leaves(gradient[label])
    )


@pytest.mark.parametrize(
    "name", ["back.h5", "bi.h5", "bi2.h5", "bisum.h5", "gru.h5", "hard.h5", "hard.keras"]
)
def test_the_files_of_keras_2(name):
    path, is_flipped = OLDER / f"keras2_{name}", name == "back.h5"
    model, params = from_keras(path, accept=["go_backwards"] * is_flipped)
    ys = rnn.apply(model, params, np.load(OLDER / "xs.npy"), time_major=False)[1]
    assert_close(ys[:, :: -1 if is_flipped else 1], np.load(path.with_suffix(".npy")), 1e-5)


def test_a_functional_model_with_a_mask_from_keras_3_8():
    model, params = from_keras(path := OLDER / "keras3_8_mask.keras")
    ids = IDS * (np.arange(T) < LENGTHS[:, None])
    for mask in None, ids != 0:
        found = rnn.last_output(model, params, ids, mask=mask, time_major=False)
        assert_close(found, keras.saving.load_model(path)(ids), 1e-5)


def assert_matches(ours, xs, expected, tolerance=1e-5):
    if expected.ndim == 2:
        assert_close(rnn.last_output(*ours, xs, time_major=False), expected, tolerance)
    else:
        assert_close(rnn.apply(*ours, xs, time_major=False)[1], expected, tolerance)


@pytest.mark.parametrize("name", ["2_15_masks.h5", "3_3_masks.keras", "3_15_masks.keras"])
def test_masks_follow_the_version_that_wrote_the_file(name):
    """Two masked inputs are merged, and then read by a `Bidirectional` and a `GRU`."""
    stored = dict(np.load((path := OLDER / f"keras{name}").with_suffix(".npz")))
    expected = stored.pop("y")
    assert_matches(from_keras(path), stored, expected)


KEEP = normal(2, B, T, 1, seed=2) > -0.3
PADDED = {"a": XS * KEEP[0], "b": normal(B, T, N, seed=1) * KEEP[1]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Add", "Multiply", "Maximum", "Concatenate"])
def test_merges_of_masked_sequences(kind):
    a, b = (keras.Input((None, N), name=name) for name in PADDED)
    one, other = (L.Dense(N)(L.Masking()(x)) for x in (a, b))
    merged = [getattr(L, kind)()(sources) for sources in ([one, other], [one, b, other])]
    ys = [L.GRU(2, return_sequences=True)(x) for x in merged]
    theirs = with_random_weights({"a": a, "b": b}, L.Concatenate()([*merged, *ys]))
    assert_matches(from_keras(theirs), PADDED, theirs(PADDED))


def test_the_states_of_a_masked_two_way_layer():
    layer = L.Bidirectional(L.GRU(2, return_sequences=True, return_state=True))
    ys, *hs = layer(L.Masking()(x := keras.Input((None, N))))
    theirs = with_random_weights(x, L.Concatenate()([L.GlobalMaxPooling1D()(ys), *hs]))
    assert_matches(from_keras(theirs), PADDED["a"], theirs(PADDED["a"]))


def test_a_mask_that_is_given_matches_or_must_be_accepted():
    x = keras.Input((None, N))
    theirs = with_random_weights(x, L.GRU(2)(x, mask=keras.ops.any(keras.ops.not_equal(x, 0), -1)))
    assert_matches(from_keras(theirs), PADDED["a"], theirs(PADDED["a"]))
    theirs = with_random_weights(x, L.GRU(2)(x, mask=x[..., 0] > 0))
    with pytest.raises(ValueError, match=r"is given a mask.*accept=\['mask'\]"):
        from_keras(theirs)
    ours = from_keras(theirs, accept="mask")
    assert_close(
        rnn.last_output(*ours, XS, mask=XS[..., 0] > 0, time_major=False), theirs(XS), 1e-5
    )


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_an_h5_file_reaches_no_other(how, tmp_path):
    (path := tmp_path / "model.h5").write_bytes((OLDER / "keras2_gru.h5").read_bytes())
    with (
        h5py.File(path, "r+") as file,
        h5py.File(other := str(tmp_path / "other.h5"), "w") as outside,
    ):
        (group,) = (g for name, g in file["model_weights"].items() if "gru" in name)
        name = group.attrs["weight_names"][0]
        outside["w"] = (w := np.asarray(group.pop(name)))
        if how == "link":
            group[name] = h5py.ExternalLink(other, "w")
        elif how == "storage":
            group.create_dataset(name, w.shape, "f", external=[(other, 0, w.nbytes)])
        else:
            (layout := h5py.VirtualLayout(w.shape, "f"))[:] = h5py.VirtualSource(outside["w"])
            group.create_virtual_dataset(name, layout)
    with pytest.raises(ValueError, match=r"only an external link|not stored in the file itself"):
        from_keras(path)


@pytest.mark.slow
def test_an_h5_file_lists_frozen_weights_last(tmp_path):
    cells = [L.GRUCell(N), L.GRUCell(N)]
    both = L.Bidirectional(L.GRU(N), backward_layer=L.GRU(N, go_backwards=True))
    x = keras.Input((None, N))
    theirs = with_random_weights(x, both(L.RNN(cells, return_sequences=True)(x)))
    cells[0].trainable = both.forward_layer.trainable = cells[1].kernel.trainable = False
    theirs.save(tmp_path / "model.h5")
    assert_same_bits(from_keras(tmp_path / "model.h5")[1], from_keras(theirs)[1])


def test_inputs_must_share_their_steps_but_not_their_masks():
    def siamese(*counts):
        inputs, cell = (
            [keras.Input((n, N), name=k) for k, n in zip(PADDED, counts, strict=True)],
            L.GRU(2),
        )
        return with_random_weights(inputs, L.Add()([cell(L.Masking()(x)) for x in inputs]))

    with pytest.raises(ValueError, match=r"have \[4, 7\] steps"):
        from_keras(siamese(7, 4))
    theirs = siamese(None, None)
    assert_matches(from_keras(theirs), PADDED, theirs(list(PADDED.values())))


def test_a_damaged_h5_file_gives_only_value_errors(tmp_path):
    whole, rng = (OLDER / "keras2_gru.h5").read_bytes(), np.random.default_rng(0)
    heap = whole.index(b"GCOL") + 16
    contents = [whole[:5000], whole[:heap] + bytes(16) + whole[heap + 16 :]]  # HDF5 loops on that
    for _ in range(int(os.environ.get("JAXRNN_RANDOM_MODELS", 6))):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(8, len(whole), 10)] = rng.integers(256, size=10)
        contents.append(damaged.tobytes())
    for number, content in enumerate(contents):
        (tmp_path / "model.h5").write_bytes(content)
        try:
            from_keras(tmp_path / "model.h5")
            assert number > 1  # the format has no checksum
        except ValueError as error:
            assert str(error).startswith("cannot convert")


def unsupported_layer(rng, x):
    """Several of them change nothing on a short input with small, positive values."""
    choices = [
        L.PReLU(shared_axes=[1]),
        L.ReLU(threshold=1e-3),
        L.Rescaling(1.0),
        L.Activation("squareplus"),
        L.Dense(2, lora_rank=1),
        lambda x: keras.ops.clip(x, -50, 50),
        lambda x: keras.ops.maximum(x, -50.0),
        lambda x: keras.ops.cast(x, "float16"),
        lambda x: L.Dropout(0.1)(x, training=True),
    ]
    if len(x.shape) == 3:
        choices += [
            lambda x: x[:, :20],
            L.MaxPooling1D(2, 1, "same"),
            L.LayerNormalization(rms_scaling=True),
            L.Softmax(axis=1),
            L.GRU(2, return_sequences=True, activation=keras.activations.sparse_plus),
        ]
    return choices[rng.integers(len(choices))](x)


def random_layer(rng, x):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def cell(**options):
        kind = pick(L.LSTM, L.GRU, L.SimpleRNN)
        return kind(size, return_sequences=rng.random() < 0.7, **options)

    def beside(x):
        return L.Dense(x.shape[-1], "tanh")(x)

    size, coin = pick(2, 3), pick(False, True)
    choices = [
        lambda x: L.Dense(size, pick(None, "gelu", "softmax"), coin)(x),
        lambda x: pick(L.ReLU(0.5), L.LeakyReLU(), L.Dropout(0.1), L.Identity())(x),
        lambda x: pick(L.LayerNormalization, L.BatchNormalization)(epsilon=0.1, scale=coin)(x),
        lambda x: pick(L.Add, L.Multiply, L.Concatenate, L.Average, L.Maximum)()([x, beside(x)]),
    ]
    over_time = [
        lambda x: cell()(x),
        lambda x: L.Bidirectional(cell(), pick("concat", "sum", "ave"))(x),
        lambda x: L.GRU(size, go_backwards=True)(x),
        lambda x: L.Conv1D(size, pick(1, 2, 3), pick(1, 2), pick("same", "causal"))(x),
        lambda x: pick(L.GlobalMaxPooling1D, L.GlobalAveragePooling1D)()(x),
    ]
    return pick(*choices, *(over_time if len(x.shape) == 3 else [L.RepeatVector(3)] * 2))(x)


def random_model(seed, is_supported):
    """Odd seeds read token ids, and half of all seeds make a mask."""
    rng, start = np.random.default_rng(seed), keras.Input((None,) if seed % 2 else (None, N))
    has_mask, count = seed % 4 > 1, rng.integers(2, 7)
    x = L.Masking()(start) if has_mask else start
    x = L.Embedding(5, N, mask_zero=has_mask)(start) if seed % 2 else x
    place = None if is_supported else rng.integers(count)
    for i in range(count):
        x = (unsupported_layer if i == place else random_layer)(rng, x)
    return with_random_weights(start, x)


SEEDS = range(int(os.environ.get("JAXRNN_RANDOM_MODELS", 8)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_matches(seed):
    ours = from_keras(theirs := random_model(seed, is_supported=True))
    if seed % 4 < 2:
        assert_rows_match(theirs, *ours, IDS if seed % 2 else XS)
    rng, size = np.random.default_rng(seed), 1 if seed % 2 else 60
    xs = rng.integers(5, size=(B, 150)) if seed % 2 else rng.normal(-30, size, (B, 150, N))
    xs[1, 100:], xs[2, :40] = 0, 0
    assert_matches(ours, xs, jax.jit(theirs)(xs), size * 1e-5)  # rounding grows with the input


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_with_an_unsupported_part_is_refused(seed):
    theirs = random_model(seed, is_supported=False)
    with pytest.raises(ValueError, match=r"\w+ '\w+' (is|has|would) "):
        from_keras(theirs)
