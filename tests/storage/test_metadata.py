"""Metadata comes back equal, or is refused with its place."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from saved_models import BUNDLE_FOLDER, BUNDLES, CUSTOM, FOLDER
from support import assert_same_bits

import jaxrnn as rnn
from jaxrnn.storage.files import MAX_HEADER_BYTES

MODEL, CYCLE = rnn.Dropout(0.1), []
CYCLE += [CYCLE, CYCLE]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(path, metadata):
    rnn.save(path, MODEL, {}, metadata=metadata)
    assert rnn.load(path) == (MODEL, {})
    return rnn.load_metadata(path)


@pytest.mark.parametrize(
    "metadata",
    [
        *(None, False, 0, "", [], {}),
        {"z": [0.1, -0.0, 5e-324, 1.0, 10**30, True, None], "a": {"tensor": "params"}},
        {"\udc80": ["\\\ud800", "\udc00\ud800", '\0\n"名😀']},
    ],
    ids=ascii,
)
def test_what_json_holds_comes_back_the_same(path, metadata):
    assert repr(round_trip(path, metadata)) == repr(metadata)


def test_tuples_arrays_and_scalars_come_back_as_plain_values(path):
    pairs = [
        ((1, ("a",)), [1, ["a"]]),
        (np.float32([[0.1]]), [[float(np.float32(0.1))]]),
        (jnp.array([1.5], jnp.bfloat16), [1.5]),
        ([np.int64(2**60), np.True_, np.float64(0.1), jnp.float32(2)], [2**60, True, 0.1, 2.0]),
        ([np.array(["a"]), np.array(["b", None], object)], [["a"], ["b", None]]),
        ({np.str_("a"): collections.Counter("bb")}, {"a": {"b": 2}}),
    ]
    given, expected = zip(*pairs, strict=True)
    assert repr(round_trip(path, given)) == repr(list(expected))


def test_a_vocabulary_may_be_larger_than_a_header_and_other_tools_can_read_it(path):
    words = {f"{i:名>100}": i for i in range(30_000)}
    assert round_trip(path, words) == words
    text = safetensors.numpy.load_file(path)["metadata"].tobytes()
    assert len(text) > MAX_HEADER_BYTES and json.loads(text) == words


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({0: "the"}, " has the key 0"),
        ({"std": np.array([1, np.nan])}, r"\['std'\]\[1\] is nan"),
        ([-np.inf], r"\[0\] is -inf"),
        ([10**4300], r"\[0\] has more digits"),
        ("\ud83d\ude00", " has a pair of surrogates"),
        ({"\ud83d\ude00": 1}, r"\[.*\] has a pair of surrogates"),
        ({"a"}, " must be .* but is a set"),
        (b"a", " must be .* but is a bytes"),
        (np.array([1j]), r"\[0\] must be .* but is a complex"),
        (np.datetime64(0, "ns"), " has the dtype datetime64"),
        (np.longdouble(1), " has the dtype float"),
        (jax.random.key(0), " has the dtype key"),
        (CYCLE, r"\[0\]\[0\] contains itself"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_and_leaves_the_earlier_file(path, value, cause):
    rnn.save(path, MODEL, {}, metadata="earlier")
    with pytest.raises(ValueError, match=rf"cannot save .*: metadata\['x'\]{cause}"):
        rnn.save(path, MODEL, {}, metadata={"x": value})
    assert (rnn.load_metadata(path), list(path.parent.iterdir())) == ("earlier", [path])


def test_traced_metadata_is_refused(path):
    with pytest.raises(ValueError, match=r"metadata\[0\] is traced"):
        jax.jit(lambda x: rnn.save(path, MODEL, {}, metadata=[x]))(1.0)


def test_it_is_read_without_the_params_or_the_callers_own_layers(path):
    assert rnn.load_metadata(FOLDER / "custom.safetensors") is None
    content, (_, params, metadata) = (
        (BUNDLE_FOLDER / "models.safetensors").read_bytes(),
        BUNDLES["models"],
    )
    weights = params["crf"]["transitions"].tobytes()
    path.write_bytes(content.replace(weights, weights[::-1]))
    assert rnn.load_metadata(path) == metadata
    with pytest.raises(ValueError, match="checksum is wrong"):
        rnn.load(path, custom=CUSTOM)


def test_no_damaged_byte_changes_what_is_loaded(path):
    model, params, metadata = BUNDLES["only_metadata"]
    content, refusals = (BUNDLE_FOLDER / "only_metadata.safetensors").read_bytes(), 0
    for i, byte in enumerate(content):
        path.write_bytes(content[:i] + bytes([byte ^ 3]) + content[i + 1 :])  # 2 becomes 1
        try:
            assert rnn.load_metadata(path) == metadata
            found, found_params = rnn.load(path)
        except ValueError as error:
            assert path.name in str(error)
            refusals += 1
        else:
            assert found == model
            assert_same_bits(found_params, params)
    assert refusals > 0.9 * len(content)


def test_foreign_newer_and_edited_files_are_refused(path):
    ours = {"format": "jaxrnn", "format_version": "2"}
    for header, text, cause in [
        ({}, b"1", "jaxrnn did not save it"),
        (ours | {"format_version": "3"}, b"1", "later release"),
        (ours, b"\xff", "its metadata is not JSON"),
        (ours, b"[" * 10**6, "nested more than"),
    ]:
        safetensors.numpy.save_file({"metadata": np.frombuffer(text, np.uint8)}, path, header)
        with pytest.raises(ValueError, match=f"cannot load .*{cause}"):
            rnn.load_metadata(path)
