"""`from_flax`, `from_haiku` and `from_equinox`, against those libraries."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import require
from support import KEY, assert_close, normal, randomized

import jaxrnn as rnn
from jaxrnn.interop import from_equinox, from_flax, from_haiku, state_from, state_to

linen, nnx, hk, eqx = map(require, ("flax.linen", "flax.nnx", "haiku", "equinox"))
T, B, N, H = 5, 3, 2, 4
XS, LENGTHS = normal(T, B, N), np.array([3, 5, 1])
MASK = (np.arange(T)[:, None] < LENGTHS)[..., None]


@pytest.fixture(autouse=True)
def _others_broadcast():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def check(framework, converted, start, end, ys):
    model, params = converted
    state = state_from(framework, model, start)
    state, found = rnn.apply(model, params, XS, state=state, lengths=LENGTHS, time_major=True)
    assert_close((state_to(framework, model, state), found), (end, ys * MASK), 1e-5)


OTHERS = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jnp.sin}
FLAX = {
    "lstm": lambda nn, cell: nn.RNN(cell("LSTMCell")),
    "optimized": lambda nn, cell: nn.RNN(cell("OptimizedLSTMCell", **OTHERS)),
    "gru": lambda nn, cell: nn.RNN(cell("GRUCell", **OTHERS), reverse=True, keep_order=True),
    "simple": lambda nn, cell: nn.RNN(cell("SimpleCell", residual=True)),
    "both": lambda nn, cell: nn.Bidirectional(nn.RNN(cell("LSTMCell")), nn.RNN(cell("GRUCell"))),
    "sum": lambda nn, cell: nn.Bidirectional(
        *(nn.RNN(cell("GRUCell")) for _ in "fb"), merge_fn=operator.add
    ),
}
CALL = {"seq_lengths": LENGTHS, "time_major": True, "return_carry": True}


@pytest.mark.parametrize("name", [*FLAX, "mgu"])
def test_linen(name):
    make = FLAX.get(name, lambda nn, cell: nn.RNN(cell("MGUCell")))
    module = make(linen, lambda kind, **options: getattr(linen, kind)(H, **options))
    (start, _), variables = randomized(
        jax.eval_shape(lambda: module.init_with_output(KEY, XS, **CALL))
    )
    end, ys = module.apply(variables, XS, initial_carry=start, **CALL)
    check("flax", from_flax(module, variables), start, end, ys)


@pytest.mark.parametrize("name", FLAX)
def test_nnx(name):
    module = FLAX[name](
        nnx, lambda kind, **options: getattr(nnx, kind)(N, H, rngs=nnx.Rngs(0), **options)
    )
    nnx.update(module, randomized(nnx.state(module, nnx.Param)))
    start, _ = module(normal(T, B, N, seed=1), **CALL)
    end, ys = module(XS, initial_carry=start, **CALL)
    check("flax", from_flax(module), start, end, ys)


def test_a_linen_cell_alone_with_boxed_params():
    cell = linen.GRUCell(
        H, kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, None))
    )
    variables = cell.init(KEY, h := normal(B, H), XS[0])
    model, params = from_flax(cell, variables["params"])
    assert model == rnn.GRU(H)
    assert_close(rnn.step(model, params, h, XS[0]), cell.apply(variables, h, XS[0]), 1e-5)


def test_what_flax_does_by_itself_must_be_accepted():
    cell = linen.GRUCell(H, carry_init=linen.initializers.ones)
    module = linen.RNN(cell, reverse=True, time_major=True)
    variables = module.init(KEY, XS)
    for accept, cause in ((), "'carry_init', 'reverse'"), ("reverse", "has a carry_init"):
        with pytest.raises(ValueError, match=cause):
            from_flax(module, variables, accept=accept)
    converted = from_flax(module, variables, accept=["reverse", "carry_init"])
    ys = rnn.apply(*converted, XS, state=np.ones((B, H), "f"))[1]
    assert_close(ys[::-1], module.apply(variables, XS), 1e-5)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_batch_first_flax_module_asks_for_time_major(time_major):
    one, other = (nnx.RNN(nnx.GRUCell(N, H, rngs=nnx.Rngs(i)), time_major=True) for i in range(2))
    both = nnx.Bidirectional(one, other, time_major=time_major)
    for module in both, nnx.RNN(one.cell, time_major=time_major):
        if time_major:
            assert_close(rnn.apply(*from_flax(module), XS)[1], module(XS), 1e-5)
        else:
            with pytest.raises(ValueError, match="time_major=False"):
                rnn.apply(*from_flax(module), XS)


def test_a_merge_fn_is_read_and_not_tried():
    def merge_of(function):
        return from_flax(nnx.Bidirectional(one, other, merge_fn=function))[0].merge

    one, other = (nnx.RNN(nnx.GRUCell(N, H, rngs=nnx.Rngs(i))) for i in range(2))
    plain = jnp.add, jnp.multiply, lambda a, b: (a + b) / 2, lambda a, b: jnp.concatenate([a, b], 2)
    assert list(map(merge_of, plain)) == ["sum", "mul", "mean", "concat"]
    for function in (
        lambda a, b: jnp.clip(a + b, -1000, 1000),
        lambda a, b: (a + b)[:, :100],
        lambda a, b: a + b if a.shape[1] < 100 else a,
        lambda a, b: a + jax.lax.stop_gradient(b),
        lambda a, b: jnp.concatenate([b, a], -1),
    ):
        with pytest.raises(ValueError, match="merge_fn"):
            merge_of(function)


def test_what_flax_modules_cannot_be_reproduced():
    class GRUCell(linen.GRUCell):
        pass

    one, other = (nnx.RNN(nnx.GRUCell(N, H, rngs=nnx.Rngs(i))) for i in range(2))
    adapted, both = (
        nnx.GRUCell(N, H, rngs=nnx.Rngs(0)),
        FLAX["sum"](linen, lambda _: linen.GRUCell(H)),
    )
    adapted.dense_i = nnx.LoRALinear(N, 3 * H, lora_rank=1, rngs=nnx.Rngs(0))
    rounding, learned = (nnx.GRUCell(N, H, rngs=nnx.Rngs(0)) for _ in range(2))
    rounding.dense_h.dot_general = lambda *args, **kwargs: jax.lax.dot_general(*args).round()
    learned.activation_fn = nnx.data(nnx.PReLU())
    own = linen.GRUCell(H).init(KEY, normal(H), normal(N))["params"]
    for arguments, cause in [
        ((rounding,), "dense_h has its own dot_general"),
        ((learned,), "activation_fn is a module"),
        ((linen.GRUCell(H), own | {"head": {}}), r"also have \['head'\]"),
        ((linen.GRUCell(H), own | {"ir": own["ir"] | {"lora": 0}}), r"also have \['lora'\]"),
        ((linen.RNN(linen.GRUCell(H)), {"cell": own, "head": {}}), r"also have \['head'\]"),
        ((both, {"forward_rnn": own, "backward_rnn": own, "head": {}}), r"also have \['head'\]"),
        ((adapted,), "dense_i must be a Linear, but is a LoRALinear"),
        ((both, linen.GRUCell(H).init(KEY, normal(H), normal(N))), "pass {'forward_rnn'"),
        ((linen.GRUCell(H),), "a linen module and its params"),
        ((linen.GRUCell(H), {"hz": {}}), r"need 'ir', but have \['hz'\]"),
        ((linen.RNN(linen.ConvLSTMCell(H, (3,))), {}), "module.cell is a ConvLSTMCell"),
        ((GRUCell(H), {}), "must be Flax's"),
        ((linen.MGUCell(H, reset_gate=False), {}), "reset_gate=False"),
        ((nnx.Bidirectional(one, other, merge_fn=jnp.maximum),), "merge_fn"),
        ((nnx.Bidirectional(one, one),), "shares its weights"),
        ((nnx.Bidirectional(one, nnx.Bidirectional(one, other)),), "a direction must be an RNN"),
    ]:
        with pytest.raises(ValueError, match=cause):
            from_flax(*arguments)


def by_step(step, state):
    """Runs a foreign cell through all steps, and takes each row's state at its own end."""
    states, ys = [], []
    for x in XS:
        y, state = step(x, state)
        states, ys = [*states, state], [*ys, y]
    return jax.tree.map(lambda *s: np.stack(s)[LENGTHS - 1, range(B)], *states), np.stack(ys)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_haiku_among_other_modules(kind):
    @hk.without_apply_rng
    @hk.transform
    def network(x, state):
        hk.Linear(4 * H)(jnp.ones((1, 9)))
        return getattr(hk, kind)(H)(x, state)

    start = hk.LSTMState(*normal(2, B, H)) if kind == "LSTM" else normal(B, H)
    params = randomized(network.init(KEY, XS[0], start))
    with pytest.raises(ValueError, match=rf"'linear'.*pick one of \['{kind.lower()}'\]"):
        from_haiku(params)
    check(
        "haiku",
        from_haiku(params, name=kind.lower()),
        start,
        *by_step(functools.partial(network.apply, params), start),
    )


def test_only_haikus_default_name_shows_an_lstm():
    linear = {"w": normal(5, 8), "b": normal(8)}
    for name in "lstm", "lstm_1", "encoder/~/lstm":
        assert from_haiku({f"{name}/linear": linear})[0] == rnn.LSTM(2)
    for name in "lstm_head", "lstm_a", "after_lstm", "lstm/gate":
        with pytest.raises(ValueError, match=r"no recurrent network.*pass name="):
            from_haiku({f"{name}/linear": linear})
        assert from_haiku({f"{name}/linear": linear}, name=name)[0] == rnn.LSTM(2)
    with pytest.raises(ValueError, match="pick one of"):  # two layers, although they are equal
        from_haiku({"lstm/linear": linear, "lstm_1/linear": linear})


def test_haiku_networks_are_picked_by_name():
    def network(x):
        return [
            core(x, core.initial_state(1))
            for core in (hk.LSTM(2), hk.GRU(3), hk.LSTM(4, name="own"))
        ]

    params = hk.transform(network).init(KEY, jnp.ones((1, N)))
    with pytest.raises(ValueError, match=r"pick one of \['lstm', 'gru'\]"):
        from_haiku(params)
    assert [from_haiku(params, name=n)[0].hidden_size for n in ("lstm", "gru", "own")] == [2, 3, 4]
    nested = {
        "lstm_net/linear": params["own/linear"],
        "lstm_net/lstm/linear": params["lstm/linear"],
    }
    assert from_haiku(nested, name="lstm_net/lstm")[0] == rnn.LSTM(2)
    with pytest.raises(ValueError, match=r"no recurrent network.*'own/linear'"):
        from_haiku({"own/linear": params["own/linear"]})


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
def test_equinox(kind, use_bias):
    cell = randomized(getattr(eqx.nn, kind)(N, H, use_bias, key=KEY))
    start = tuple(normal(2, B, H)) if kind == "LSTMCell" else normal(B, H)

    def step(x, state):
        state = jax.vmap(cell)(x, state)
        return jax.tree.leaves(state)[0], state

    check("equinox", from_equinox(cell), start, *by_step(step, start))
    with pytest.raises(ValueError, match="but is a Linear"):
        from_equinox(eqx.nn.Linear(1, 1, key=KEY))
