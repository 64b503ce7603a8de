import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, random_params

import jaxrnn as rnn


@pytest.mark.parametrize("time_major", [True, False])
def test_each_row_of_the_batch_gives_what_its_sequence_gives_alone(time_major):
    sequences = [normal(4, 3), jnp.asarray(normal(1, 3)), [], normal(2, 3)]
    xs, lengths = rnn.pad_sequences(iter(sequences), 6, time_major=time_major)
    assert (xs.shape, xs.dtype) == ((6, 4, 3) if time_major else (4, 6, 3), np.float32)
    assert lengths.tolist() == [4, 1, 0, 2]
    assert not xs[~rnn.sequence_mask(lengths, 6, time_major=time_major)].any()

    model = rnn.Bidirectional(rnn.GRU(2))
    params = random_params(model, xs)
    ends = rnn.last_output(model, params, xs, lengths=lengths, time_major=time_major)
    for row in 0, 1, 3:
        assert_close(ends[row], rnn.last_output(model, params, sequences[row]))


@pytest.mark.parametrize(
    ("sequences", "expected", "kind"),
    [
        ([[], [7, 8]], [[0, 7], [0, 8]], "i"),
        ([[1], [0.5]], [[1, 0.5]], "f"),
        ([[True], []], [[True, False]], "b"),
        ([[], []], [], "f"),
    ],
)
def test_no_value_is_lost_to_a_dtype_and_an_empty_list_decides_none(sequences, expected, kind):
    xs, _ = rnn.pad_sequences(sequences)
    assert (xs.tolist(), xs.dtype.kind) == (expected, kind)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "at least one sequence"),
        ((3,), "at least one sequence"),
        (([1, 2],), r"sequences\[0\] must have a time axis"),
        ((["ab", "c"],), r"sequences\[0\] must be an array of numbers"),
        (([[[1], [2, 3]]],), r"sequences\[0\] must be a rectangular array"),
        (([np.ones((2, 3)), np.ones((2, 1))],), r"sequences\[1\] must have steps of shape \(3,\)"),
        (([[1], [1, 2, 3]], 2), r"num_steps is 2, but sequences\[1\] has 3 steps"),
        (([([1, 2], [3, 4])],), "could hold steps or whole sequences"),
        (([np.ma.masked_invalid([1, np.nan])],), r"sequences\[0\] has masked entries"),
        (([{"a": [1]}, {"b": [1]}],), r"sequences\[1\] must have the keys \['a'\]"),
        (([{"a": [1], "b": [1, 2]}],), r"sequences\[0\] must have one length"),
        (([{"a": [1], "b": 0}],), r"sequences\[0\]\['b'\] must have a time axis"),
        (([[1]], 1.5), "num_steps must be an integer"),
    ],
)
def test_bad_input_is_explained(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        rnn.pad_sequences(*arguments)


def test_a_traced_sequence_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(rnn.pad_sequences)([jnp.ones(2)])


def test_dicts_of_sequences_make_named_inputs():
    rows = [{"ids": (4, 5), "sound": [[0.5], [1.5]]}, {"sound": [[2.5]], "ids": [6]}]
    xs, lengths = rnn.pad_sequences(rows, time_major=False)
    assert lengths.tolist() == [2, 1]
    assert jax.tree.map(np.ndarray.tolist, xs) == {
        "ids": [[4, 5], [6, 0]],
        "sound": [[[0.5], [1.5]], [[2.5], [0]]],
    }


def test_series_of_single_floats_are_told_to_add_an_axis():
    xs, lengths = rnn.pad_sequences([[0.1, 0.2], [0.3], [0.4]])
    with pytest.raises(ValueError, match=r"add an axis: xs\[..., None\]"):
        rnn.apply(rnn.GRU(2), random_params(rnn.GRU(2), xs), xs, lengths=lengths)
