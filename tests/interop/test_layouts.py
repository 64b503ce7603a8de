"""A model that was converted from a batch-first one asks how its input is laid out."""

import pickle

import jax
import numpy as np
import pytest
from support import assert_same_bits, normal, random_params

import jaxrnn as rnn
from jaxrnn.interop._assemble import Converted, batch_first

XS, PLAIN = normal(2, 5, 3), rnn.Stack([rnn.GRU(3)])
PARAMS = random_params(PLAIN, XS)
MARKED = batch_first(Converted(PLAIN, PARAMS)).model


@pytest.mark.parametrize(
    "call",
    [
        lambda model: rnn.apply(model, PARAMS, XS),
        lambda model: jax.jit(rnn.apply)(model, PARAMS, XS),
        lambda model: rnn.last_output(rnn.Stack([model]), {"0": PARAMS}, XS),
        lambda model: rnn.rollout(model, PARAMS, XS, 2),
        lambda model: rnn.analysis.trace(model, PARAMS, XS),
        lambda model: rnn.compile(model, PARAMS, XS[0]),
    ],
)
def test_a_call_without_time_major_raises(call):
    call(PLAIN)  # so that any cache holds the equal model
    with pytest.raises(ValueError, match="time_major=False if its batch axis comes first"):
        call(MARKED)


def test_saying_it_works_and_one_sequence_needs_nothing():
    assert MARKED == PLAIN
    for xs, options in (XS, {"time_major": False}), (XS, {"time_major": True}), (XS[0], {}):
        assert_same_bits(*(rnn.apply(model, PARAMS, xs, **options) for model in (MARKED, PLAIN)))
    assert np.shape(rnn.step(MARKED, PARAMS, None, XS[0])[1]) == (5, 3)


def test_it_survives_saving_and_pickling(tmp_path):
    rnn.save(path := tmp_path / "models", {"a": PLAIN, "b": MARKED}, {"a": PARAMS, "b": PARAMS})
    models, _ = rnn.load(path)
    rnn.apply(models["a"], PARAMS, XS)
    cell = pickle.loads(pickle.dumps(batch_first(Converted(rnn.GRU(3), {})).model))
    for model, params in (models["b"], PARAMS), (cell, PARAMS["0"]):
        with pytest.raises(ValueError, match="time_major"):
            rnn.apply(model, params, XS)
