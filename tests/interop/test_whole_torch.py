"""`from_torch(module, example)` on whole models as people write them, and on random ones."""

import dataclasses
import math
import os
import re
import warnings

import jax
import numpy as np
import pytest
from optional import require
from support import assert_close, normal

import jaxrnn as rnn
from jaxrnn.interop import from_torch

torch = require("torch")
nn, F, packing = torch.nn, torch.nn.functional, torch.nn.utils.rnn
B, T, N, V = 3, 7, 4, 11
XS, IDS = torch.tensor(normal(B, T, N)), torch.arange(B * T).reshape(B, T) * 5 % V
LENGTHS, ZEROS = torch.tensor([4, 7, 5]), (torch.zeros(1, B, 3), torch.zeros(1, B, 3))


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        generator = torch.Generator().manual_seed(0)
        for name, tensor in self.state_dict().items():
            if "var" in name:
                tensor.uniform_(0.5, 2, generator=generator)
            elif tensor.is_floating_point():
                tensor.normal_(0, 0.5, generator=generator)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def lstm(inputs=N, size=3, **options):
    return nn.LSTM(inputs, size, **{"batch_first": True} | options)


def classifier(m, ids, lengths):
    packed = packing.pack_padded_sequence(m.drop(m.embed(ids)), lengths, True, enforce_sorted=False)
    _, (h, _) = m.rnn(packed)
    return m.head(torch.cat([h[-2], h[-1]], dim=1)).log_softmax(-1)


def masked_mean(m, xs, lengths):
    ys, _ = m.rnn(packing.pack_padded_sequence(xs, lengths, True, enforce_sorted=False))
    ys, _ = packing.pad_packed_sequence(ys, batch_first=True, total_length=xs.size(1))
    mask = torch.arange(xs.size(1))[None] < lengths[:, None]
    return m.head((ys * mask[..., None]).sum(1) / lengths[:, None])


def speech(m, xs):
    xs = F.gelu(m.norm(m.conv(xs.transpose(1, 2)))).permute(0, 2, 1)
    ys = m.rnn(xs)[0]
    ys = ys.view(*ys.shape[:2], 2, -1).sum(2)
    ys += m.skip(xs)
    return m.rms(m.layer_norm(ys))


def causal(m, xs):
    chomped = m.first(xs.mT)[:, :, :-2].relu()
    return (m.second(F.pad(chomped, (2, 0))) * 0.5 - chomped).mT


def text_cnn(m, ids):
    xs = m.embed(ids).transpose(1, 2)
    pools = [F.max_pool1d(y := conv(xs).relu(), y.size(2)).squeeze(2) for conv in (m.two, m.three)]
    return m.head(torch.cat(pools, 1))


def both_ends(m, xs):
    ys = m.rnn(xs, (xs.new_zeros(2, len(xs), 3),) * 2)[0]
    return m.head(torch.cat([ys[:, -1, :3], ys[:, 0, 3:], ys[:, -1, 3:], ys.max(1)[0]], -1))


def language_model():
    def forward(m, ids, state=None):
        ys, state = m.rnn(m.embed(ids), state)
        return m.head(m.drop(ys)), state

    parts = {"embed": nn.Embedding(V, 3), "drop": nn.Dropout(0.3), "head": nn.Linear(3, V)}
    module = Net(forward, rnn=lstm(3, 5, num_layers=2, dropout=0.2, proj_size=3), **parts)
    module.head.weight = module.embed.weight
    return module


MODELS = {
    "classifier": lambda: (
        Net(
            classifier,
            embed=nn.Embedding(V, N),
            drop=nn.Dropout(0.5),
            rnn=lstm(num_layers=2, bidirectional=True),
            head=nn.Linear(6, 2),
        ),
        IDS,
        LENGTHS,
    ),
    "masked_mean": lambda: (
        Net(masked_mean, rnn=lstm(bidirectional=True), head=nn.Linear(6, 1)),
        XS,
        LENGTHS,
    ),
    "speech": lambda: (
        Net(
            speech,
            conv=nn.Conv1d(N, 6, 3, stride=2, padding=1, groups=2),
            norm=nn.BatchNorm1d(6),
            rnn=nn.GRU(6, 3, batch_first=True, bidirectional=True),
            skip=nn.Linear(6, 3, bias=False),
            layer_norm=nn.LayerNorm(3, 0.1),
            rms=nn.RMSNorm(3),
        ),
        XS,
    ),
    "causal": lambda: (
        Net(causal, first=nn.Conv1d(N, 3, 3, padding=2), second=nn.Conv1d(3, 3, 2, dilation=2)),
        XS,
    ),
    "text_cnn": lambda: (
        Net(
            text_cnn,
            embed=nn.Embedding(V, N),
            two=nn.Conv1d(N, 2, 2),
            three=nn.Conv1d(N, 3, 3),
            head=nn.Linear(5, 2),
        ),
        IDS,
    ),
    "both_ends": lambda: (Net(both_ends, rnn=lstm(bidirectional=True), head=nn.Linear(15, 2)), XS),
    "language_model": lambda: (language_model(), IDS),
    "shared": lambda: (
        Net(lambda m, xs: m.rnn(m.rnn(xs)[0] + xs)[1][0], rnn=nn.RNN(N, N, batch_first=True)),
        XS,
    ),
}


def alone(module, xs, *lengths):
    """Each row on its own real steps."""
    with torch.no_grad():
        rows = [
            module(x[None, :n], *[n[None]] * len(lengths)) for x, n in zip(xs, LENGTHS, strict=True)
        ]
    return [(row[0] if isinstance(row, tuple) else row)[0].numpy() for row in rows]


def assert_matches(module, model, params, xs, *lengths):
    expected = alone(module.eval(), xs, *lengths)
    mask = rnn.sequence_mask(LENGTHS.numpy(), T, time_major=False)
    padded = np.where(mask, xs, -1) if xs.ndim == 2 else np.where(mask[..., None], xs, np.nan)
    options = {"lengths": LENGTHS.numpy(), "time_major": False}
    if expected[0].ndim == 1:
        found = list(np.asarray(rnn.last_output(model, params, padded, **options)))
    else:
        counts = rnn.output_lengths(model, options["lengths"])
        ys = np.asarray(rnn.apply(model, params, padded, **options)[1])
        found = [row[:count] for row, count in zip(ys, counts, strict=True)]
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_matches_row_by_row_and_saves(name, tmp_path):
    module, *example = MODELS[name]()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", ".*oneDNN")
        model, params = from_torch(module, tuple(example))
    assert module.training and all(
        torch.equal(v, before[k]) for k, v in module.state_dict().items()
    )
    rnn.save(tmp_path / "model", model, params)
    assert_matches(module, *rnn.load(tmp_path / "model"), *example)


def test_a_language_model_stays_tied_and_trains_as_it_did():
    module, state = language_model().eval(), (torch.ones(2, 1, 3), torch.ones(2, 1, 5))
    model, params = from_torch(module, (IDS[:1], state))
    (tied,) = model.children().values()
    assert [type(layer).__name__ for layer in tied.body.children().values()] == [
        "LSTM",
        "Dropout",
    ] * 2
    module(IDS)[0].square().sum().backward()
    gradient = jax.grad(
        lambda p: (rnn.apply(model, p, IDS.numpy(), time_major=False)[1] ** 2).sum()
    )
    assert_close(
        gradient(params)["tied"]["embedding"]["table"], module.embed.weight.grad.numpy(), 1e-4
    )


def test_time_major_named_inputs_and_several_outputs():
    def forward(m, sound, ids):
        ys, h = m.rnn(torch.cat([sound, m.embed(ids)], -1))
        return {"tags": m.tags(ys), "class": m.head(h.squeeze(0)).sigmoid()}

    parts = {"embed": nn.Embedding(V, 2), "tags": nn.Linear(3, 2), "head": nn.Linear(3, 2)}
    module, given = Net(forward, rnn=nn.GRU(N + 2, 3), **parts), {"sound": XS, "ids": IDS}
    arguments = *from_torch(module, given), jax.tree.map(np.asarray, given)
    found = {
        "tags": rnn.apply(*arguments)[1]["tags"],
        "class": rnn.last_output(*arguments)["class"],
    }
    assert_close(found, {key: y.detach().numpy() for key, y in module(**given).items()}, 1e-5)


def test_a_module_that_takes_a_packed_sequence():
    module = nn.GRU(N, 3, 2, bidirectional=True)
    packed = packing.pack_padded_sequence(XS, LENGTHS, True, enforce_sorted=False)
    ys = rnn.apply(
        *from_torch(module, packed), XS.numpy(), lengths=LENGTHS.numpy(), time_major=False
    )[1]
    assert_close(ys, packing.pad_packed_sequence(module(packed)[0], True)[0].detach().numpy(), 1e-5)


def carrying(m, xs):
    ys, m.hidden = m.rnn(xs, getattr(m, "hidden", None))
    return ys


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, cotangent: -cotangent)


def packed_maximum(m, xs, lengths):
    return packed(m.rnn, xs, lengths).amax(1)


def left_sorted(m, xs, lengths):
    lengths, order = lengths.sort(descending=True, stable=True)
    return m.rnn(packing.pack_padded_sequence(xs[order], lengths, True))[1][0][-1]


def filled_maximum(m, xs, lengths, value=-5):
    is_padding = torch.arange(xs.size(1)) >= lengths[:, None]
    return (m.rnn(xs)[0] + xs[..., :3]).masked_fill(is_padding[..., None], value).amax(1)


def test_a_maximum_that_hides_its_padding_converts():
    module = Net(lambda *a: filled_maximum(*a, -torch.inf), rnn=lstm())
    assert_matches(module, *from_torch(module, (XS, LENGTHS)), XS, LENGTHS)


@pytest.mark.parametrize(("weight", "bias"), [(0, 0), (1, 1e4)])
def test_weights_that_would_hide_the_padding_do_not(weight, bias):
    module = Net(lambda m, xs, n: m.head(m.rnn(xs)[0][:, -1]), rnn=lstm(), head=nn.Linear(3, 1))
    nn.init.constant_(module.head.weight, weight), nn.init.constant_(module.head.bias, bias)
    with pytest.raises(ValueError, match="padding"):
        from_torch(module, (XS, LENGTHS))
    assert module.head.bias == bias


def packed(rnn, xs, lengths, **options):
    ys = rnn(packing.pack_padded_sequence(xs, lengths, True, enforce_sorted=False))[0]
    return packing.pad_packed_sequence(ys, True, **options)[0]


def two_lengths(m, xs, first, second):
    return packed(m.rnn, xs, first).sum(1) + packed(m.rnn, 2 * xs, second).sum(1)


def test_a_strided_front_end_that_packs_its_own_lengths_and_ignores_labels():
    def forward(m, xs, lengths, labels=None):
        ys = packed(m.rnn, m.conv(xs.mT).mT, (lengths - 3) // 2 + 1, padding_value=-torch.inf)
        return ys.amax(1)

    module = Net(forward, rnn=lstm(bidirectional=True), conv=nn.Conv1d(N, N, 3, 2))
    assert_matches(module, *from_torch(module, (XS, LENGTHS, torch.tensor([1, 2, 1]))), XS, LENGTHS)


def test_padding_is_found_by_a_window_that_is_longer_than_the_example():
    parts = {"embed": nn.Embedding(V, N), "conv": nn.Conv1d(N, N, 3, 1, T + 1, T + 1)}
    module = Net(lambda m, x, n: packed(m.rnn, m.conv(m.embed(x).mT).mT, n), rnn=lstm(), **parts)
    with pytest.raises(ValueError, match="padding"):
        from_torch(module, (IDS, LENGTHS))


def test_a_batch_norm_keeps_its_own_params_and_gradients():
    module = Net(lambda m, xs: m.norm(xs.mT).mT, norm=nn.BatchNorm1d(N)).eval()
    module.norm.running_mean += 1e5
    model, params = from_torch(module, xs := XS + 1e5)
    found = jax.grad(lambda p: (rnn.apply(model, p, xs.numpy(), time_major=False)[1] ** 2).sum())
    module.double()(xs.double()).square().sum().backward()
    expected = {"scale": module.norm.weight.grad.numpy(), "offset": module.norm.bias.grad.numpy()}
    expected |= dict.fromkeys(("mean", "deviation"), np.zeros(N))
    assert_close(found(params)["norm"], expected, 1e-5)


def learned_start(m, xs):
    return m.rnn(xs, [0 * m.rnn.bias_ih_l0[:3].expand(1, len(xs), 3)] * 2)[0]


@pytest.mark.parametrize(
    ("forward", "example", "name", "cause"),
    [
        (left_sorted, (XS, LENGTHS), "padding", "the order of the lengths"),
        (filled_maximum, (XS, LENGTHS), "padding", "affects"),
        (lambda *a: filled_maximum(*a, -1e4), (XS, LENGTHS), "padding", "affects"),
        (learned_start, XS, "gradients", "learns an initial state"),
        (lambda m, xs: m.rnn(xs)[0] * m.rnn.bias_ih_l0[0], XS, "gradients", "learns a scalar"),
        (lambda m, xs, n: m.rnn(xs)[0][:, -1], (XS, torch.full((B,), T)), "padding", "affects"),
        (packed_maximum, (XS, LENGTHS), "padding", "affects the results of Net"),
        (lambda m, xs: m.rnn(xs)[0].transpose(0, 1), XS, "layout", "orders a result's axes"),
        (lambda m, xs: m.rnn(xs)[0].mT, XS, "layout", "orders a result's axes"),
        (lambda m, xs: m.rnn(xs.mT)[0].mean(1), XS.mT, "layout", r"takes \[B, features, T\]"),
        (lambda m, xs, c, h: m.rnn(xs, (h, c))[0], (XS, *ZEROS), "layout", "another order"),
        (two_lengths, (XS, LENGTHS, LENGTHS), "padding", "takes the lengths"),
        (lambda m, xs: m.rnn(xs)[0] @ (torch.eye(3) * m.w), XS, "gradients", "partly masked"),
        (lambda m, xs: m.rnn(xs)[0] @ (torch.eye(3) + m.w @ m.w).T, XS, "gradients", "or frozen"),
        (carrying, XS, "stateful", "keeps a state"),
        (lambda m, xs: Reversal.apply(m.rnn(xs)[0]) * 2, XS, "gradients", "Reversal"),
        (lambda m, xs: m.rnn(xs)[0] @ m.rnn.weight_hh_l0.detach().T, XS, "gradients", "share"),
        (lambda m, xs: m.rnn(xs)[0] @ m.rnn.weight_hh_l0.T, XS, "gradients", "share"),
    ],
)
def test_a_difference_is_refused_until_it_is_accepted(forward, example, name, cause):
    module = Net(forward, rnn=lstm(), w=nn.Parameter(torch.ones(3, 3)))
    with pytest.raises(ValueError, match=rf"{cause}.*accept=\['{name}'\]"):
        from_torch(module, example)
    assert from_torch(module, example, accept=name)[0].children()["rnn"] == rnn.LSTM(3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda gru: gru.bias_ih_l0.requires_grad_(False), "only the input bias"),
        (lambda gru: gru.weight_ih_l0.register_hook(torch.zeros_like), "hook on its gradient"),
        (lambda gru: setattr(gru, "weight_hh_l0_reverse", gru.weight_hh_l0), "share"),
    ],
)
def test_weights_that_would_train_differently_are_refused(change, cause):
    change(gru := nn.GRU(N, 3, batch_first=True, bidirectional=True))
    with pytest.raises(ValueError, match=rf"{cause}.*accept=\['gradients'\]"):
        from_torch(gru, XS)


def test_a_batch_first_state_is_refused_until_it_is_accepted():
    module = Net(lambda m, xs, h: m.rnn(xs, h.transpose(0, 1))[0], rnn=nn.GRU(N, 3, 2, True, True))
    with pytest.raises(ValueError, match=r"another order.*accept=\['layout'\]"):
        from_torch(module, (XS, torch.ones(B, 2, 3)))


def test_a_batch_first_module_asks_for_time_major():
    for source in (
        (lstm(),),
        (lstm(), XS),
        (Net(lambda m, x: m.rnn(x.transpose(0, 1))[1][0], rnn=nn.LSTM(N, 3)), XS),
    ):
        with pytest.raises(ValueError, match="time_major"):
            rnn.apply(*from_torch(*source), XS.numpy())
    with pytest.raises(ValueError, match="time_major"):
        rnn.summary(from_torch(lstm())[0], XS.numpy())
    module = Net(lambda m, xs: m.rnn(xs)[0], rnn=nn.LSTM(N, 3))
    assert_close(
        rnn.apply(*from_torch(module, XS), XS.numpy())[1], module(XS).detach().numpy(), 1e-5
    )


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"num_layers": 2}, (T, B)), ({"bidirectional": True}, (T, B)), ({"num_layers": 2}, (2, 2))],
)
def test_a_state_is_not_taken_for_a_sequence(options, shape):
    module, xs = (
        Net(lambda m, *a: m.rnn(*a), rnn=nn.GRU(3, 3, **options)),
        torch.tensor(normal(*shape, 3)),
    )
    start = torch.tensor(normal(2, shape[1], 3, seed=1))
    model, params = from_torch(module, (xs, start))
    ys = rnn.apply(model, params, xs.numpy(), state=rnn.interop.state_from("torch", model, start))[
        1
    ]
    assert_close(ys, module(xs, start)[0].detach().numpy(), 1e-5)


def test_pytorchs_word_language_model():
    def forward(m, ids, hidden):
        ys, hidden = m.rnn(m.drop(m.encoder(ids)), hidden)
        return F.log_softmax(m.decoder(m.drop(ys)).view(-1, V), dim=1), hidden

    parts = {"encoder": nn.Embedding(V, N), "drop": nn.Dropout(), "decoder": nn.Linear(3, V)}
    module, start = Net(forward, rnn=nn.LSTM(N, 3, 2), **parts).eval(), (torch.ones(2, B, 3),) * 2
    model, params = from_torch(module, (IDS.T, start))
    state = rnn.interop.state_from("torch", model, start)
    found = rnn.apply(model, params, IDS.T.numpy(), state=state)[1]
    assert_close(found.reshape(-1, V), module(IDS.T, start)[0].detach().numpy(), 1e-5)


def test_a_state_that_the_module_rearranges_is_refused():
    module = Net(lambda m, xs, h: m.rnn(xs, h.flip(0))[0], rnn=nn.GRU(N, 3, 2, batch_first=True))
    with pytest.raises(ValueError, match="only an unchanged state"):
        from_torch(module, (XS, torch.ones(2, B, 3)))


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h[[1, 0]],
        lambda h: h.transpose(0, 1).reshape(h.shape),
        lambda h: torch.cat([h[..., 1:], h[..., :1]], -1),
        lambda h: h[:, torch.arange(h.size(1)).flip(0)],
    ],
)
def test_a_state_that_is_reordered_on_its_way_in_is_refused(change):
    module = Net(lambda m, xs, h: m.rnn(xs, change(h))[0], rnn=nn.GRU(N, 3, 2, batch_first=True))
    with pytest.raises(ValueError, match="rearranged"):
        from_torch(module, (XS, torch.ones(2, B, 3)))


def test_a_state_may_be_split_among_layers_only_in_order():
    def two(first, second):
        def forward(m, xs, h):
            return m.b(m.a(xs, h[first][None])[0], h.chunk(2)[second].contiguous())[0]

        return Net(forward, a=nn.GRU(N, 3, batch_first=True), b=nn.GRU(3, 3, batch_first=True))

    model, params = from_torch(module := two(0, 1), (XS, h := torch.tensor(normal(2, B, 3))))
    state = rnn.interop.state_from("torch", model, h)
    ys = rnn.apply(model, params, XS.numpy(), state=state, time_major=False)[1]
    assert_close(ys, module(XS, h).detach().numpy(), 1e-5)
    with pytest.raises(ValueError, match=r"another order.*accept=\['layout'\]"):
        from_torch(two(1, 0), (XS, h))


def test_a_result_that_is_made_of_final_states_is_kept():
    def forward(m, xs):
        ys, h = m.rnn(xs)
        return ys, torch.cat([h[0], h[1]], -1)[:, None]

    module = Net(forward, rnn=nn.GRU(N, 3, 2, batch_first=True))
    found = rnn.last_output(*from_torch(module, XS), XS.numpy(), time_major=False)[1]
    assert_close(found, module(XS)[1][:, 0].detach().numpy(), 1e-5)


def test_a_buffer_gets_no_gradient_and_a_gain_of_ones_gets_its_own(tmp_path):
    module = Net(lambda m, xs: m.rnn(xs - m.mean)[0] * m.gain, rnn=lstm(), mean=XS[0, 0])
    module.gain = nn.Parameter(torch.ones(3))
    rnn.save(tmp_path / "model", *from_torch(module, XS))
    model, params = rnn.load(tmp_path / "model")
    module(XS).sum().backward()
    found = jax.grad(lambda p: rnn.apply(model, p, XS.numpy(), time_major=False)[1].sum())(params)
    first, _, last = (found[label] for label in model.children())
    assert not (first["scale"].any() or first["offset"].any() or last["offset"].any())
    assert_close(last["scale"], module.gain.grad.numpy(), 1e-5)


def test_lengths_and_a_state_together():
    def forward(m, xs, lengths, h=None):
        packed = packing.pack_padded_sequence(xs, lengths, True, enforce_sorted=False)
        return m.rnn(packed, h)[1][-1]

    module = Net(forward, rnn=nn.GRU(N, 3, 2))
    assert_matches(module, *from_torch(module, (XS, LENGTHS, torch.ones(2, B, 3))), XS, LENGTHS)


@dataclasses.dataclass(frozen=True)
class Batch:
    sound: torch.Tensor
    extras: dict


@pytest.mark.parametrize("width", [2, pytest.param(T, marks=pytest.mark.slow)])
def test_static_features_in_a_dataclass_become_constants(width):
    def forward(m, batch):
        static, speaker = batch.extras["static"], m.embed(batch.extras["speaker"])
        repeated = static.unsqueeze(1).expand(-1, batch.sound.size(1), -1)
        xs = m.conv(torch.cat([batch.sound, repeated], -1).mT).mT + speaker[:, None]
        return m.head(torch.cat([m.rnn(xs)[0][:, -1], static], -1))

    parts = {"embed": nn.Embedding(V, N), "conv": nn.Conv1d(N + width, N, 2, 2)}
    module = Net(forward, rnn=lstm(), head=nn.Linear(3 + width, 2), **parts)
    batch = Batch(
        XS, {"static": torch.tensor(normal(B, width)), "speaker": torch.tensor([1, 5, 2])}
    )
    options = {"constants": jax.tree.map(np.asarray, batch.extras), "time_major": False}
    found = rnn.last_output(*from_torch(module, batch), XS.numpy(), **options)
    assert_close(found, module(batch).detach().numpy(), 1e-5)


def test_a_nested_dict_as_the_one_argument():
    class Tagger(Net):
        def forward(self, batch):
            return self.rnn(batch["audio"]["sound"] + self.embed(batch["ids"]))[0]

    module = Tagger(None, rnn=lstm(), embed=nn.Embedding(V, N))
    converted = from_torch(module, batch := {"audio": {"sound": XS}, "ids": IDS})
    found = rnn.apply(*converted, {"sound": XS.numpy(), "ids": IDS.numpy()}, time_major=False)[1]
    assert_close(found, module(batch).detach().numpy(), 1e-5)


def without_gradient(function, x):
    with torch.no_grad():
        return function(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "frozen", [lambda f, x: f(x).detach(), lambda f, x: f(x).data, without_gradient]
)
def test_padding_idx_and_detach_give_pytorchs_gradients(frozen, tmp_path):
    def forward(m, ids):
        xs = m.embed(ids)
        return m.rnn(xs + frozen(m.fixed, xs))[0]

    module = Net(forward, embed=nn.Embedding(V, N, -1), fixed=nn.Linear(N, N), rnn=lstm())
    rnn.save(tmp_path / "model", *from_torch(module, IDS))
    model, params = rnn.load(tmp_path / "model")
    module(IDS).sum().backward()
    found = jax.grad(lambda p: rnn.apply(model, p, IDS.numpy(), time_major=False)[1].sum())(params)
    assert_close(found["embed"]["table"], module.embed.weight.grad.numpy(), 1e-5)
    assert not found["embed"]["table"][-1].any() and not found["fixed"]["w"].any()
    back = rnn.interop.to_torch(model, params)
    back(IDS.T)[0].sum().backward()
    assert_close(back.layers[0].weight.grad.numpy(), module.embed.weight.grad.numpy(), 1e-5)


def assert_trains_alike(module, xs):
    """Compares the outputs after a step of gradient descent, here and in an export to PyTorch."""
    model, params = from_torch(module.eval(), xs)
    back = rnn.interop.to_torch(model, params)

    def run(params):
        return rnn.apply(model, params, xs.numpy(), time_major=False)[1]

    gradient = jax.grad(lambda p: (run(p) ** 2).mean())(params)
    params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient)
    for own, call in (module, lambda: module(xs)), (back, lambda: back(xs.T)[0].transpose(0, 1)):
        for name, bias in own.named_parameters():  # two biases that both train move twice as fast
            bias.requires_grad &= not ("bias_hh" in name and own is back)
        call().square().mean().backward()
        torch.optim.SGD(own.parameters(), 0.1).step()
        assert_close(run(params), call().detach().numpy(), 1e-5)


@pytest.mark.parametrize("frozen", ["embed", "weight_hh_l0_reverse|out.bias", "rnn|twice"])
def test_frozen_shared_and_absent_weights_train_as_in_pytorch(frozen):
    def forward(m, ids):
        ys = m.norm(m.rnn(m.embed(ids))[0]) @ m.twice.weight
        return F.linear(m.out(ys @ m.twice.weight), m.embed.weight)

    parts = {"embed": nn.Embedding(V, N), "twice": nn.Linear(6, 6), "out": nn.Linear(6, N)}
    module = Net(forward, rnn=lstm(bidirectional=True), norm=nn.LayerNorm(6, 0.1, False), **parts)
    for name, weight in module.named_parameters():
        weight.requires_grad = not re.search(f"{frozen}|bias_hh", name)
    assert_trains_alike(module, IDS)


def test_layers_that_share_a_matrix_keep_their_own_biases():
    module = Net(lambda m, xs: m.b(m.a(xs)), a=nn.Linear(N, N), b=nn.Linear(N, N))
    module.b.weight, module.b.bias.data = module.a.weight, module.a.bias.data + 3e-4
    with pytest.raises(ValueError, match=r"share a\.weight.*accept=\['gradients'\]"):
        from_torch(module, XS)
    ys = rnn.apply(*from_torch(module, XS, accept="gradients"), XS.numpy(), time_major=False)[1]
    assert_close(ys, module(XS).detach().numpy(), 1e-5)


def test_a_forward_pass_for_inference_can_still_be_trained():
    with torch.inference_mode():
        module = Net(torch.inference_mode()(lambda m, xs: m.rnn(xs)[0].relu_()), rnn=lstm())
    for source in module, Net(lambda m, xs: m.rnn(xs)[0], rnn=lstm().requires_grad_(False)):
        model, params = from_torch(source, XS)
        found = jax.grad(lambda p: rnn.apply(model, p, XS.numpy(), time_major=False)[1].sum())  # noqa: B023
        assert found(params)["rnn"]["w_x"].any()


def test_a_division_by_a_norm_that_may_be_zero_converts_without_a_warning():
    def forward(m, xs):
        ys = m.conv(xs.mT).mT.relu()
        return ys / ys.norm(dim=-1, keepdim=True)

    module = Net(forward, conv=nn.Conv1d(N, 2, 2, padding="same"))
    with warnings.catch_warnings(action="error"):
        converted = from_torch(module, XS)
    with warnings.catch_warnings(action="ignore"):
        expected = module(XS).detach()
    assert expected.isnan().any()
    ys = rnn.apply(*converted, XS.numpy(), time_major=False)[1]
    assert_close(ys, expected.nan_to_num().numpy(), 1e-5)


def test_the_module_and_the_example_are_left_as_they_were():
    def forward(m, xs):
        m.calls += 1
        ys, m.hidden = m.rnn(xs.relu_())
        m.history.append(ys)
        return ys

    module, xs = (
        Net(forward, rnn=lstm(), hidden=(hidden := (torch.ones(1),)), history=[]),
        XS.clone(),
    )
    module.register_buffer("calls", torch.zeros(()))
    converted = from_torch(module, xs)
    assert module.hidden is hidden and not module.history and not module.calls and module.training
    assert torch.equal(xs, XS)
    assert_matches(module, *converted, xs)


def test_sizes_may_be_checked_and_used_as_shapes():
    def forward(m, xs):
        assert len(xs) > 0 and xs.size(1) <= 40
        return m.rnn(xs[:, : xs.shape[1]].reshape(len(xs), xs.size(1), -1))[0]

    module = Net(forward, rnn=lstm())
    assert_matches(module, *from_torch(module, XS), XS)


def test_a_scripted_function_is_refused():
    with warnings.catch_warnings(action="ignore"):
        unit = torch.jit.CompilationUnit("def limit(x):\n    return x.clamp_(-99, 99)\n")
    with pytest.raises(ValueError, match="TorchScript"):
        from_torch(Net(lambda m, xs: unit.limit(m.rnn(xs)[0]), rnn=lstm()), XS)


def in_place(change):
    def function(x):
        change(x := x + x)
        return x

    return function


# Each of these changes little or nothing on a short input with small values.
HIDDEN = [
    (in_place(lambda x: x[..., :2].clamp_(-50, 50)), "in place"),
    (in_place(lambda x: x.data.clamp_(-50, 50)), "in place"),
    (in_place(lambda x: F.hardtanh(x.view_as(x), -50, 50, True)), "in place"),
    (in_place(lambda x: x.__setitem__(x > 50, 0)), "in place"),
    (in_place(lambda x: torch.clamp(x, -50, 50, out=x[:])), "in place"),
    (lambda x: (x * 1e4).to(torch.int16).float() / 1e4, "casts torch.float32 to torch.int16"),
    (lambda x: x.half().float(), "casts torch.float32 to torch.float16"),
    (lambda x: x.new_tensor(x.detach().clamp(-50, 50)), "new_tensor"),
    (lambda x: F.softplus(x, threshold=9), "threshold"),
    (lambda x: F.dropout(x, 1e-9), "random even in eval mode"),
    (lambda x: torch.max(x, torch.tensor(-1)), "has a constant"),
    (lambda x: x[: min(len(x), 20)], r"T, B = \(\d+, 21\)"),
    (lambda x: x.clamp(-50, 50) if len(x) == 12 else x, r"T, B = \(\d+, 12\)"),
    (lambda x: x.clamp(-50, 50) if 2 * x.shape[1] - 1 == 59 else x, r"T, B = \(30, "),
    (lambda x: x.clamp(-50, 50) if x.size(1) < 4 else x, "depends on the length"),
    (lambda x: x + 1e-9 * torch.randn(()), "random even in eval mode"),
    (lambda x: x.clamp(-50, 50) if x.size(1) / 4 == 8 else x, r"T, B = \(32, "),
    (lambda x: x[:, : min(x.size(1), 10**6)], "a number above"),
    (lambda x: x[:, -min(int(x.size(1)), 30) :], "range of steps"),
    (lambda x: x.transpose(0, 1)[: min(len(x[0]), 30)].transpose(0, 1), r"T, B = \(31, "),
    (lambda x: x.split(30, 1)[0], r"T, B = \(32, "),
    (lambda x: x * (torch.arange(x.size(1)) < 30)[:, None], r"T, B = \(32, "),
    (lambda x: x * (torch.arange(x.size(1)) < 1500.0)[:, None], r"T, B = \(1502, "),
    (lambda x: x[:, :: 1 + x.size(1) // 1500], r"T, B = \(1500, "),
    (lambda x: x[:, :: math.ceil(x.size(1) / 1500)], r"T, B = \(1501, "),
    (lambda x: x[:, : np.minimum(x.size(1), 2048)], "range of steps"),
    (lambda x: x + (torch.arange(1500.0)[:, None] // 1200)[: x.size(1)], r"T, B = \(1500, "),
    (lambda x: x / (1 + len(x) // 16), r"T, B = \(\d+, 16\)"),
    (lambda x: x * (1 + (int(x.size(0)) > 16)), "depends on the length or the batch size"),
    (lambda x: x.split(16)[0], r"T, B = \(\d+, 18\)"),
    (lambda x: 2 * x if len(x) > 8 and x.size(1) > 50 else x, r"T, B = \(51, 9\)"),
    (lambda x: 2 * x if (len(x) > 8) & (x.size(1) > 50) else x, r"T, B = \(51, 9\)"),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(("function", "cause"), HIDDEN)
def test_what_the_example_would_hide_is_refused(function, cause):
    with pytest.raises(ValueError, match=cause):
        from_torch(Net(lambda m, xs: m.rnn(function(xs))[0], rnn=lstm()), XS)


def test_a_small_feature_is_not_lost_beside_a_large_one():
    def forward(m, xs):
        ys = torch.cat([m.rnn(xs)[0] * 1e-3, xs * 1e6], -1)
        ys[..., :3].mul_(2)
        return ys

    with pytest.raises(ValueError, match="in place"):
        from_torch(Net(forward, rnn=lstm()), XS)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, xs: m.rnn(xs)[0].cumsum(1), "cumsum is not a supported operation"),
        (
            lambda m, xs: m.rnn(xs)[0].softmax(1),
            "softmax works along an axis other than the feature axis",
        ),
        (lambda m, xs: m.rnn(xs)[0][..., :1].softmax(1), "softmax works along an axis other than"),
        (lambda m, xs: m.rnn(xs)[0].div(2, rounding_mode="floor"), "div rounds its result"),
        (lambda m, xs: m.rnn(xs.flip(1))[0], "lstm runs along an axis that is not time"),
        (lambda m, xs: m.rnn(xs)[0][:, 2], "gets a range of steps"),
        (lambda m, xs: m.rnn(xs)[1][1][0].relu(), "c_n of 'rnn' is used"),
        (lambda m, xs: m.rnn(xs, m.rnn(xs)[1])[0], "starts from a state"),
        (lambda m, xs: m.rnn(xs, (m.rnn(xs)[1][1],) * 2)[0], "starts from a state"),
        (lambda m, xs: m.rnn(xs)[0] / len(xs), "depends on the length or the batch size"),
        (lambda m, xs: m.rnn(xs, (torch.ones(1, B, 3),) * 2)[0], "starts from a state"),
        (lambda m, xs: m.rnn(xs if xs.sum() > 0 else -xs)[0], "calls bool on its data"),
        (lambda m, xs: m.rnn(xs)[0] * xs.size(1), "depends on the length"),
        (lambda m, xs: m.rnn(xs)[0] * (1 + (xs.size(1) < 5)), r"T, B = \(2, 2\), it differs"),
        (lambda m, xs: m.rnn(xs[:, :100])[0], "a longer input would lose steps"),
        (lambda m, xs: m.rnn(xs[..., -100:, :])[0], "a longer input would lose steps"),
        (lambda m, xs: m.rnn(xs[..., 1:])[0], "it fails on the example.*Expected 4, got 3"),
        (lambda m, xs: m.rnn(xs + torch.arange(xs.size(1))[:, None])[0], "differs between steps"),
        (lambda m, xs: m.rnn(xs - xs.mean(1, keepdim=True))[0], "combines different rows or steps"),
        (
            lambda m, xs: (ys := m.rnn(xs)[0], ys[..., :1].zero_())[0],
            "changes a tensor in place",
        ),
    ],
)
def test_what_we_lack_is_named(forward, cause):
    with pytest.raises(ValueError, match=cause):
        from_torch(Net(forward, rnn=lstm()), XS)


def test_what_one_row_or_one_more_step_would_hide_is_refused():
    def mixing(m, xs):
        return m.head(m.rnn(xs)[1][0].view(len(xs), -1))

    def rounding_down(m, xs):
        return m.rnn(m.conv(xs.mT).mT[:, : xs.size(1) // 4])[0]

    with pytest.raises(ValueError, match=r"T, B = \(8, 2\), linear .* mixes rows"):
        from_torch(Net(mixing, rnn=lstm(bidirectional=True), head=nn.Linear(6, 2)), XS[:1])
    with pytest.raises(ValueError, match=r"T, B = \(18, 3\), lstm gets a range of steps"):
        from_torch(
            Net(rounding_down, rnn=lstm(), conv=nn.Conv1d(N, N, 4, 4, 1)), torch.ones(2, 16, N)
        )


def test_max_norm_is_refused_before_it_changes_the_table():
    module = Net(lambda m, ids: m.embed(ids), embed=nn.Embedding(V, N, max_norm=0.1))
    table = module.embed.weight.clone()
    with pytest.raises(ValueError, match="max_norm"):
        from_torch(module, IDS)
    assert torch.equal(module.embed.weight, table)


def test_a_forecaster_of_one_series():
    def forward(m, xs):
        return m.head(m.rnn(xs.unsqueeze(-1))[0][:, -1]).view(-1, 5, 2).cpu()

    module = Net(forward, rnn=lstm(1), head=nn.Linear(3, 10))
    with pytest.raises(ValueError, match="no feature axis"):
        from_torch(module, XS[..., 0])
    converted = from_torch(module, XS[..., 0], accept="layout")
    found = rnn.last_output(*converted, XS[..., :1].numpy(), time_major=False)
    assert_close(found, module(XS[..., 0]).detach().numpy(), 1e-5)


def random_stage(rng, width, has_time):
    """A module, a function that calls it, and the new width and `has_time`."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    size, both, kernel = pick(2, 3, 4), pick(False, True), pick(1, 2, 3)
    along = lambda m, x: m(x.transpose(1, 2)).transpose(1, 2)  # noqa: E731
    plain = lambda m, x: m(x)  # noqa: E731
    options = {"bias": pick(True, False), "batch_first": True, "bidirectional": both}
    cell = pick(nn.LSTM, nn.GRU, nn.RNN)(width, size, pick(1, 2), **options)
    activation = pick(
        nn.ReLU(True),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.ELU(0.5),
        nn.Softplus(2),
        nn.Softmax(-1),
        nn.Hardtanh(),
        nn.PReLU(),
    )
    anywhere = [
        (nn.Linear(width, size, both), plain, size, has_time),
        (activation, lambda m, x: m(x + 0), width, has_time),
        (
            pick(nn.LayerNorm(width, 0.1, both), nn.RMSNorm(width, 0.1), nn.Dropout()),
            plain,
            width,
            has_time,
        ),
        (nn.BatchNorm1d(width, affine=both), along if has_time else plain, width, has_time),
        (
            nn.Linear(width, width),
            pick(lambda m, x: x + m(x), lambda m, x: x * m(x).sigmoid()),
            width,
            has_time,
        ),
        (nn.Linear(width, size), lambda m, x: torch.cat([m(x), x], -1), width + size, has_time),
    ]

    def final(m, x):
        h = m(x)[1]
        return (h[0] if isinstance(h, tuple) else h)[-1 - both :].transpose(0, 1).flatten(1)

    ends = pick(lambda x: x[:, -1], lambda x: x[:, 0], lambda x: x.mean(1), lambda x: x.amax(1))
    over_time = [
        *[(cell, lambda m, x: m(x)[0], size * (1 + both), True)] * 3,
        (nn.Conv1d(width, size, kernel, pick(1, 2), kernel // 2), along, size, True),
        (nn.Conv1d(width, size, kernel, padding="same", dilation=pick(1, 2)), along, size, True),
        (cell, final, size * (1 + both), False),
        (nn.Identity(), lambda _, x: ends(x), width, False),
    ]
    return pick(*anywhere, *over_time * has_time)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXRNN_RANDOM_MODELS", 12))))
def test_a_random_model_matches_or_is_refused_by_name(seed):
    rng, stages = np.random.default_rng(seed), [(nn.Embedding(V, N), lambda m, x: m(x), N, True)]
    for _ in range(rng.integers(2, 7)):
        stages.append(random_stage(rng, *stages[-1][2:]))
    has_unsupported = seed % 3 == 2
    if has_unsupported:
        function = HIDDEN[rng.integers(len(HIDDEN))][0]
        stages.insert(rng.integers(len(stages)) + 1, (nn.Identity(), lambda _, x: function(x)))
    stages, xs = (stages, IDS) if seed % 2 else (stages[1:], XS)

    def forward(m, x):
        for part, call, *_ in stages:
            x = call(part, x)
        return x

    module = Net(forward, parts=nn.ModuleList(stage[0] for stage in stages))
    try:
        converted = from_torch(module, xs)
    except ValueError as error:
        assert has_unsupported or ("PReLU" in repr(module) and "prelu" in str(error))
        return
    assert_matches(module, *converted, xs)
    long = rng.integers(V, size=(24, 40)) if seed % 2 else 100 * normal(24, 40, N) - 50
    expected = module(torch.tensor(long)).detach().numpy()
    if expected.ndim == 2:
        found = rnn.last_output(*converted, long, time_major=False)
    else:
        found = rnn.apply(*converted, long, time_major=False)[1]
    # Large inputs magnify rounding errors, so measure PyTorch's own against float64.
    exact = module.double()(torch.tensor(long if seed % 2 else long.astype(float))).detach().numpy()
    assert found.shape == exact.shape
    assert abs(found - exact).max() <= 1e-5 * abs(exact).max() + 20 * abs(expected - exact).max()
