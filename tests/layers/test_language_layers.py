"""`Tied` and `WeightDrop`, against the same arithmetic written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close, normal, random_params, with_gradient

import jaxrnn as rnn

IDS, LENGTHS = np.arange(15).reshape(5, 3) % 7, [5, 2, 0]


def test_tied_uses_its_table_twice():
    model = rnn.Tied(rnn.Embedding(7, 4), rnn.Bidirectional(rnn.GRU(2)))
    params = random_params(model, IDS)

    def ours(params):
        return [
            job(model, params, IDS, lengths=LENGTHS)
            for job in (lambda *a, **k: rnn.apply(*a, **k)[1], rnn.last_output)
        ]

    def by_hand(params):
        table = params["embedding"]["table"]
        body = model.body, params["body"], table[IDS]
        ys, last = rnn.apply(*body, lengths=LENGTHS)[1], rnn.last_output(*body, lengths=LENGTHS)
        logits = jnp.concatenate([ys, last[None]]) @ table.T + params["b"][None, None]
        mask = np.arange(6)[:, None] % 5 < LENGTHS
        logits = jnp.where(mask[..., None], logits, 0)
        return [logits[:5], logits[5]]

    assert_close(with_gradient(ours, params), with_gradient(by_hand, params))
    found = rnn.summary(model, IDS)
    assert found.num_params == 7 * 4 + 7 + found["body"].num_params
    assert found["body"].sources == ("embedding",)


def test_weight_drop_is_one_mask_on_each_named_matrix_and_keeps_the_kernel():
    model, xs = rnn.WeightDrop(rnn.Bidirectional(rnn.LSTM(8)), 0.25), normal(5, 3, 2)
    params = random_params(model, xs)

    def run(model, params, **options):
        return rnn.last_output(model, params, xs, lengths=LENGTHS, backend="kernel", **options)

    with jax.debug_key_reuse(True):
        found, (gradient,) = with_gradient(lambda p: run(model, p, key=jax.random.key(1)), params)
    kept = {way: np.asarray(own["w_h"]) != 0 for way, own in gradient.items()}
    assert 0.65 < kept["forward"].mean() < 0.85 and (kept["forward"] != kept["backward"]).any()
    assert np.all(gradient["forward"]["w_x"])
    dropped = {
        way: own | {"w_h": np.where(kept[way], own["w_h"] / 0.75, 0)} for way, own in params.items()
    }
    assert_close(found, run(model, dropped))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: rnn.Tied(rnn.Dense(4), rnn.GRU(4)), "embedding must be an Embedding"),
        (
            lambda: rnn.Tied(rnn.Embedding(7, 4), rnn.GRU(3)),
            "the embedding's 4 features, but gives 3",
        ),
        (
            lambda: rnn.WeightDrop(rnn.Embedding(7, 4), 0.1),
            r"holds 'w_h'.*only the params \['table'\]",
        ),
        (lambda: rnn.WeightDrop(rnn.GRU(4), 0.1, names="w_h"), "names must be a tuple"),
        (lambda: rnn.WeightDrop(rnn.GRU(4), 1), "rate must be"),
    ],
)
def test_bad_settings_raise(build, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(lambda: rnn.apply(build(), rnn.init(build(), KEY, IDS), IDS))


def test_the_padding_id_has_no_gradient_and_is_saved_only_if_set(tmp_path):
    model, ids = rnn.Embedding(3, 2, padding_id=1), np.array([0, 1, 1])
    params = rnn.init(model, jax.random.key(0), ids)
    gradient = jax.grad(lambda p: rnn.apply(model, p, ids)[1].sum())(params)
    assert gradient["table"].tolist() == [[1, 1], [0, 0], [0, 0]]
    assert params["table"].any(axis=1).tolist() == [True, False, True]
    for layer in model, rnn.Embedding(3, 2):
        rnn.save(path := tmp_path / "model", layer, params)
        assert rnn.load(path)[0] == layer
        assert (b"padding_id" in path.read_bytes()) == (layer is model)
    with pytest.raises(ValueError, match="padding_id must be less than 3"):
        rnn.Embedding(3, 2, padding_id=3)
