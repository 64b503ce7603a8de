"""Saved files: exact round trips, old files, killed saves, and files that must be refused."""

import collections
import dataclasses
import enum
import functools
import json
import os
import pathlib
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from saved_models import CUSTOM, FOLDER, SAVED, Leaky, cube, outputs
from support import MODELS, WIDTH, assert_close, assert_same_bits, each, normal, random_params

import jaxrnn as rnn

XS = normal(4, 2, WIDTH)
TESTS = pathlib.Path(__file__).parents[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(path, model, params, **options):
    rnn.save(path, model, params)
    found, found_params = rnn.load(path, **options)
    assert (found, hash(found)) == (model, hash(model))
    assert_same_bits(found_params, params)
    return found


@each("model", MODELS)
def test_round_trip(path, model):
    for dtype in jnp.float32, jnp.bfloat16:
        round_trip(path, model, random_params(model, XS, dtype=dtype))


@pytest.mark.parametrize(
    "labels",
    [
        ["z", "a"],
        [str(i) for i in range(12)],
        ["a/w", "a", "a%2Fw", "a.w", "", "__metadata__", "名\n"],
    ],
)
def test_labels_and_their_order_survive(path, labels):
    model = rnn.Stack(dict.fromkeys(labels, rnn.Dense(WIDTH)))
    found = round_trip(path, model, random_params(model, XS))
    assert [label for label, _ in found.layers] == labels


def test_any_tree_dtype_and_memory_layout(path):
    pair = collections.namedtuple("pair", "a b")
    odd_floats = np.array([0x7FC00001, 0x80000000, 1], np.uint32).view(np.float32)
    params = {
        "turned": normal(3, 4).T[::2],
        "odd": odd_floats,
        "wide": [np.array(2**60), np.array([np.pi])],
        "others": {3: pair(np.zeros((0, 2), "float16"), np.array([1j], "complex64")), 4: ()},
        "flags": (np.array([True]), {}, None),
    }
    round_trip(path, Leaky(()), params, custom=[Leaky, pair])


@pytest.mark.parametrize("name", SAVED)
def test_files_of_format_1_load_and_compute_what_they_did(name):
    model, params = rnn.load(FOLDER / f"{name}.safetensors", custom=CUSTOM)
    assert model == SAVED[name][0]
    found = np.concatenate([y.ravel() for y in outputs(model, params, SAVED[name][1])])
    assert_close(found, np.loadtxt(FOLDER / f"{name}.txt"))


def test_those_files_cover_every_layer():
    public = [getattr(m, name) for m in (rnn, rnn.graph) for name in m.__all__]
    layers = {c.__name__ for c in public if isinstance(c, type) and issubclass(c, rnn.Layer)}
    content = b"".join(path.read_bytes() for path in FOLDER.glob("*.safetensors"))
    assert {n for n in layers if f'layer\\":\\"{n}\\"'.encode() not in content} == {
        "Layer",
        "Cell",
        "Container",
        "LinearCell",
    }


def test_other_tools_can_read_the_file(path):
    model = rnn.Stack({"a/b": rnn.Dense(2)})
    rnn.save(path, model, params := random_params(model, XS))
    assert_same_bits(safetensors.numpy.load_file(path)["params/a%2Fb/w"], params["a/b"]["w"])
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "1"
        assert json.loads(file.metadata()["model"])["layer"] == "Stack"


def test_the_caller_passes_their_own_layers_and_functions():
    path = FOLDER / "custom.safetensors"
    with pytest.raises(ValueError, match=r"load\(path, custom=\{'Leaky': Leaky, 'cube': cube\}\)"):
        rnn.load(path)
    with pytest.raises(ValueError, match=r"custom=\{'cube': cube\}"):
        rnn.load(path, custom=Leaky)
    assert rnn.load(path, custom={"Leaky": Leaky(()), "cube": cube})[0] == SAVED["custom"][0]


def test_own_things_with_one_name_or_a_built_in_name_stay_apart(path):
    @dataclasses.dataclass(frozen=True)
    class GRU(rnn.GRU):
        pass

    class Plain(rnn.graph.Identity):
        def __init__(self, unrecorded):
            pass

    first, second, plain = (lambda x: x), (lambda x: -x), Plain(1)
    model = rnn.Stack([GRU(2, activation=first), rnn.GRU(2, activation=second), plain])
    custom = {"GRU": GRU, "<lambda>": first, "<lambda> 2": second, "Plain": plain}
    round_trip(path, model, random_params(model, XS), custom=custom)


def test_a_class_cannot_stand_in_for_an_instance_nor_one_lambda_for_another(path):
    mode, leaky = enum.StrEnum("Mode", "UP DOWN"), functools.partial(jax.nn.leaky_relu)
    model = rnn.Stack([Leaky(mode.DOWN), rnn.graph.Function(leaky)])
    found = round_trip(path, model, {}, custom=iter([Leaky, mode, leaky]))
    assert found.layers[0][1].rates is mode.DOWN
    for custom, cause in [
        ([Leaky, mode], "'partial': <the instance that was saved>"),
        ([Leaky, mode, functools.partial], "must be the instance that was saved"),
        ([lambda: 1, lambda: 2], "two objects named '<lambda>'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            rnn.load(path, custom=custom)
    with pytest.raises(ValueError, match=r"save takes \(path, model, params\)"):
        rnn.save(model, {}, path)


def edited(path, tensors=None, **metadata):
    rnn.save(path, rnn.GRU(2), random_params(rnn.GRU(2), XS))
    with safetensors.safe_open(path, "numpy") as file:
        old, all_tensors = file.metadata(), file.get_tensors() | (tensors or {})
    changes = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
    kept = {name: tensor for name, tensor in all_tensors.items() if tensor is not None}
    path.write_bytes(safetensors.numpy.save(kept, old | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "pt"}, "jaxrnn did not save it"),
        ({"format_version": "3"}, "format version is '3'.*later release"),
        ({"model": "{"}, "description of the model is not JSON"),
        ({"model": 3}, "its model must be a layer"),
        ({"model": {"layer": "Mamba", "settings": {}}}, "'Mamba', which this jaxrnn does not know"),
        ({"model": {"layer": "GRU", "settings": {"size": 2}}}, "GRU with wrong settings.*'size'"),
        ({"model": {"layer": "GRU", "settings": {"hidden_size": 2, "bias": "no"}}}, "bias must be"),
        ({"model": {"layer": "GRU", "settings": {"hidden_size": 10**12}}}, r"\['w_x'\].*\(3, 6\)"),
        ({"model": {"class": "antigravity.fly", "settings": {}}}, "imports nothing"),
        ({"model": {"jax": "jax.nn.__loader__"}}, "is not valid there"),
        ({"model": "[" * 300 + "]" * 300}, "nested more than 200 deep"),
        ({"model": "[" * 10**6}, "nested more than 200 deep"),
        ({"model": " " * 2**23}, "the limit is 8,388,608"),
        ({"tensors": {"params/b": None}}, "'params/b' is missing"),
        ({"tensors": {"extra": np.ones(1)}}, "do not use the tensor 'extra'"),
        ({"tensors": {"params/w_h": np.ones((3, 6))}}, r"\['w_h'\].*\(2, 6\).*\(3, 6\)"),
        ({"tensors": {"params/b": np.ones(6, np.float32)}}, "checksum is wrong"),
    ],
)
def test_an_inconsistent_file_is_refused_with_the_cause(path, changes, cause):
    edited(path, **changes)
    with pytest.raises(ValueError, match=f"cannot load .*model.safetensors: .*{cause}"):
        rnn.load(path)
    assert "antigravity" not in sys.modules


def test_truncated_and_foreign_files(path):
    whole = (FOLDER / "bfloat16.safetensors").read_bytes()
    cases = {b"": "empty", b"PK\3\4" * 9: "not a safetensors", whole[:50]: "truncated"}
    cases |= {whole[:-1]: "truncated", safetensors.numpy.save({"w": np.ones(2)}): "did not save"}
    for content, cause in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            rnn.load(path)


def test_randomly_damaged_files_give_only_value_errors():
    result = subprocess.run(
        [sys.executable, TESTS / "damage.py", "1500"], capture_output=True, text=True, check=False
    )
    assert result.stdout.startswith("1500 files"), result.stderr


def nested(depth):
    return rnn.Stack([nested(depth - 1)]) if depth else rnn.Dropout(0.1)


class HashableDict(dict):
    def __hash__(self):
        return hash(tuple(self.items()))


def test_a_refused_save_leaves_the_earlier_file(path, monkeypatch):
    round_trip(path, nested(40), {})
    before, params = path.read_bytes(), random_params(rnn.GRU(2), XS)
    for model, bad, cause in [
        (rnn.GRU(3), params, r"\['w_x'\] of GRU must have shape"),
        (params, rnn.GRU(2), r"model\['\w+'\] must be a layer"),
        (nested(60), {}, "nested more than"),
        (Leaky(()), {"key": jax.random.key(0)}, "params/key is an array"),
        (Leaky(HashableDict(rate=0.1)), {}, "would not load again.*hashable"),
        (Leaky(()), {enum.StrEnum("Part", "w").w: np.ones(1)}, "would not load again"),
    ]:
        with pytest.raises(ValueError, match=f"cannot save .*{cause}"):
            rnn.save(path, model, bad)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        rnn.save(path, rnn.GRU(2), params)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_save_keeps_a_link_and_the_files_permissions(path):
    rnn.save(path, rnn.Dropout(0.1), {})
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    rnn.save(link, rnn.Dropout(0.2), {})
    assert (rnn.load(path)[0].rate, path.stat().st_mode & 0o777) == (0.2, 0o640)


SAVE_FOREVER = """
import itertools, sys, numpy as np, jaxrnn as rnn
for i in itertools.count():
    rnn.save(sys.argv[1], rnn.Embedding(4000, 4000), {"table": np.full((4000, 4000), i, "float32")})
"""


def test_a_save_that_is_killed_leaves_a_whole_file(path):
    def partial_files():
        return [other for other in path.parent.iterdir() if other != path]

    while not partial_files():  # until a kill has landed in the middle of a write
        with subprocess.Popen([sys.executable, "-c", SAVE_FOREVER, path]) as process:
            while not (path.exists() and partial_files()) and process.poll() is None:
                time.sleep(0.001)
            assert process.poll() is None
            process.kill()
        table = rnn.load(path)[1]["table"]
        assert table.min() == table.max()
