"""Several models in one file, and other arrays beside their params."""

import numpy as np
import pytest
import safetensors
from saved_models import BUNDLE_FOLDER, BUNDLES, CUSTOM, Leaky
from support import MODELS, WIDTH, assert_same_bits, each, normal, random_params

import jaxrnn as rnn

XS, EXTRA = normal(4, 2, WIDTH), np.eye(2, dtype=np.float32)
GRU = rnn.GRU(WIDTH)
STACK = rnn.Stack({"rnn": GRU, "drop": rnn.Dropout(0.1), "head": rnn.Dense(WIDTH)})
OF_GRU, OF_STACK = random_params(GRU, XS), random_params(STACK, XS)


def version_after_round_trip(folder, model, params, **options):
    rnn.save(path := folder / "model.safetensors", model, params, **options)
    found, found_params = rnn.load(path, custom=CUSTOM)
    assert found == model
    assert_same_bits(found_params, params)
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["format_version"]


@pytest.mark.parametrize("name", BUNDLES)
def test_files_of_format_2_load_whole(name, tmp_path):
    path, (model, params, metadata) = BUNDLE_FOLDER / f"{name}.safetensors", BUNDLES[name]
    found, found_params = rnn.load(path, custom=CUSTOM)
    assert (found, rnn.load_metadata(path)) == (model, metadata)
    assert_same_bits(found_params, params)
    assert version_after_round_trip(tmp_path, model, params, metadata=metadata) == "2"


def test_nested_models_keep_their_order_and_may_have_arrays_at_each_level(tmp_path):
    models = {"z": STACK, "metadata": {"b": GRU, "a": GRU}}
    inner = {"b": OF_GRU, "a": OF_GRU, "h0": [EXTRA, (EXTRA,)]}
    params = {"z": OF_STACK, "metadata": inner, "crf": {"transitions": EXTRA}}
    assert version_after_round_trip(tmp_path, models, params, metadata={}) == "2"
    found, _ = rnn.load(tmp_path / "model.safetensors")
    assert [*found, *found["metadata"]] == ["z", "metadata", "b", "a"]


def test_what_fits_version_1_is_written_so(tmp_path):
    assert version_after_round_trip(tmp_path, STACK, OF_STACK, metadata=None) == "1"
    assert version_after_round_trip(tmp_path, Leaky(()), {"any": EXTRA, "more": {}}) == "1"


@each("model", MODELS)
def test_one_model_takes_only_the_kind_of_entry_that_is_not_its_own(tmp_path, model):
    params = random_params(model, XS)
    kinds = {type(entry) is dict for entry in params.values()}
    for entry in EXTRA, {"w": EXTRA}:
        if kinds == {type(entry) is not dict}:
            assert version_after_round_trip(tmp_path, model, params | {"more": entry}) == "2"
        else:
            with pytest.raises(ValueError, match="'more'"):
                rnn.save(tmp_path / "refused", model, params | {"more": entry})


@pytest.mark.parametrize(
    ("model", "params", "cause"),
    [
        (rnn.GRU(WIDTH, bias=False), OF_GRU, "To save 'b.*' beside the model, give the model a"),
        (GRU, OF_GRU | {"w_hh": EXTRA}, "To save 'w_hh' beside"),
        (rnn.Zoneout(GRU, 0.1), OF_GRU | {"w_hh": EXTRA}, "To save 'w_hh' beside"),
        (rnn.Stack({"rnn": GRU}), OF_STACK, "To save '(drop|head)' beside"),
        (rnn.Stack([rnn.Dropout(0.1)]), OF_GRU, r"must be a dict with keys \['0'\]"),
        (rnn.Dropout(0.1), OF_STACK, "must be empty"),
        (STACK, OF_STACK | {"drop": EXTRA}, r"params\['drop'\] must be empty"),
        (STACK, OF_STACK | {"head": OF_GRU, "h0": EXTRA}, r"params\['head'\] must be a dict"),
        (STACK, {"network": OF_STACK, "h0": EXTRA}, "must be a dict with keys"),
        ({"enc": GRU}, {"emc": OF_GRU}, r"an entry for each of the models \['enc'\].*'emc'"),
        ({"a": {"own": Leaky(())}}, {"a": EXTRA}, r"params\['a'\] must be a dict with an entry"),
        ({"a": {"b": rnn.GRU(9)}}, {"a": {"b": OF_GRU}}, r"params\['a'\]\['b'\]\['w_x'\] of"),
        ({"a": STACK}, {"a": OF_STACK | {"h0": EXTRA}}, r"params\['a'\] must be a dict with keys"),
        ({"a": GRU}, {"a": OF_GRU, "words": ["the"]}, r"params\['words'\]\[0\] must be an array"),
        ({"a": GRU}, {"a": OF_GRU, "count": 2**70}, "[Oo]verflow|too large"),
        ({"a": {"b": rnn.GRU}}, {}, r"model\['a'\]\['b'\] must be a layer"),
        ({"a": {}}, {"a": {}}, r"model\['a'\] must be a layer, or a dict of one or more"),
        ({0: GRU}, {0: OF_GRU}, "strings for keys"),
    ],
)
def test_params_of_another_model_or_with_a_typo_are_refused(tmp_path, model, params, cause):
    with pytest.raises(ValueError, match=f"cannot save .*({cause})"):
        rnn.save(tmp_path / "refused", model, params)
    assert not list(tmp_path.iterdir())
