"""`from_torch` against real PyTorch: outputs, states and gradients, and real-world files."""

import argparse
import os
import warnings

import jax
import numpy as np
import pytest
from optional import require
from support import assert_close, assert_same_bits, normal

import jaxrnn as rnn
from jaxrnn.interop import from_torch, state_from, state_to

torch = require("torch")
nn = torch.nn
T, B, N, H = 6, 3, 4, 5


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def as_numpy(tree):
    return jax.tree.map(lambda tensor: tensor.detach().numpy(), tree)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("depth", "ways", "lengths"), [(1, 1, [4, 6, 1]), (3, 1, None), (2, 2, [4, 6, 1])]
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"proj_size": 2, "bias": False}),
        ("GRU", {}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu"}),
        ("RNN", {}),
    ],
    ids=str,
)
def test_outputs_states_and_gradients(kind, options, depth, ways, lengths):
    module = getattr(nn, kind)(N, H, depth, bidirectional=ways == 2, **options).double()
    widths = [options.get("proj_size", H), H][: 2 if kind == "LSTM" else 1]
    xs = torch.tensor(normal(T, B, N), requires_grad=True)
    start = tuple(torch.randn(depth * ways, B, w, dtype=float, requires_grad=True) for w in widths)
    start, weights = start if kind == "LSTM" else start[0], normal(T, B, ways * widths[0])

    packing = nn.utils.rnn
    fed = packing.pack_padded_sequence(xs, lengths, enforce_sorted=False) if lengths else xs
    ys, end = module(fed, start)
    ys = packing.pad_packed_sequence(ys)[0] if lengths else ys
    (
        (ys * torch.tensor(weights)).sum() + sum((e**2).sum() for e in jax.tree.leaves(end))
    ).backward()

    model, params = from_torch(module)

    def loss(params, xs, state):
        state, ys = rnn.apply(model, params, xs, state=state, lengths=lengths)
        return (ys * weights).sum() + sum((s**2).sum() for s in jax.tree.leaves(state)), (state, ys)

    arguments = params, as_numpy(xs), state_from("torch", model, start)
    gradients, (state, found) = jax.grad(loss, (0, 1, 2), has_aux=True)(*arguments)
    assert_close((as_numpy(state_to("torch", model, state)), found), as_numpy((end, ys)))

    # Two biases that are added have the same gradient, which is that of their sum.
    theirs = {name: p.grad.clone() for name, p in module.named_parameters()}
    for name in (name for name in theirs if name.startswith("bias_hh")):
        theirs[name][: 2 * H if kind == "GRU" else None] = 0
    d_params = from_torch(theirs, nonlinearity=getattr(module, "nonlinearity", None))[1]
    d_state = state_from("torch", model, jax.tree.map(lambda s: s.grad, start))
    assert_close(gradients, (d_params, as_numpy(xs.grad), d_state))


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
def test_a_stream_that_began_in_a_cell_goes_on(kind):
    cell, xs = getattr(nn, kind)(N, H), torch.randn(2, B, N)
    model, params = from_torch(cell)
    middle = cell(xs[0])
    state, _ = rnn.step(model, params, state_from("torch_cell", model, middle), xs[1].numpy())
    assert_close(
        as_numpy(state_to("torch_cell", model, state)), as_numpy(cell(xs[1], middle)), 1e-5
    )


def test_a_state_without_a_batch():
    lstm, xs = nn.LSTM(N, H), torch.randn(T, N)
    model, params = from_torch(lstm)
    state = state_from("torch", model, lstm(xs[:2])[1])
    assert_close(
        rnn.apply(model, params, xs[2:].numpy(), state=state)[1], as_numpy(lstm(xs)[0][2:]), 1e-5
    )


def test_batch_first_dropout_and_weight_norm_inside_a_larger_module():
    gru = nn.utils.parametrizations.weight_norm(
        nn.GRU(N, H, 2, batch_first=True, dropout=0.3), "weight_hh_l1"
    )
    gru.parametrizations.weight_hh_l1.original0.data *= 2
    model, params = from_torch(
        nn.ModuleDict({"head": nn.Linear(2, 2), "rnn": gru}).eval(), name="rnn"
    )
    assert model == rnn.Stack({"0": rnn.GRU(H), "dropout_0": rnn.Dropout(0.3), "1": rnn.GRU(H)})
    xs = torch.randn(B, T, N)
    ys = rnn.apply(model, params, xs.numpy(), time_major=False)[1]
    assert_close(ys, as_numpy(gru(xs)[0]), 1e-5)


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("form", ["dict", "zip", "legacy", "gpu", "safetensors"])
def test_a_checkpoint_with_one_network_among_other_things(tmp_path, monkeypatch, form, dtype):
    lstm = nn.LSTM(N, H, 11, bidirectional=True).to(getattr(torch, dtype))
    weights = prefixed("module.encoder.rnn.", lstm) | prefixed("module.head.", nn.Linear(2, 2))
    source = checkpoint = {
        "epoch": 3,
        "best": np.mean([1.0]),
        "options": argparse.Namespace(rate=1),
        "run": {"model": weights},
        "optimizer": {0: {"step": torch.ones(())}},
    }
    if form == "gpu":
        monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    if form == "safetensors":
        require("safetensors.torch").save_file(weights, source := tmp_path / "model.bin")
    elif form != "dict":
        torch.save(
            checkpoint,
            source := str(tmp_path / "a.pt"),
            _use_new_zipfile_serialization=form != "legacy",
        )
    with pytest.raises(ValueError, match=r"more in it .*module\.head\.weight"):
        from_torch(source)
    outer = "" if form == "safetensors" else "run.model."
    model, params = from_torch(source, name=f"{outer}module.encoder.rnn")
    expected_model, expected = from_torch(lstm.float())
    assert model == expected_model == rnn.Stack([rnn.Bidirectional(rnn.LSTM(H))] * 11)
    assert_same_bits(params, expected)
    rnn.save(tmp_path / "ours", model, params)


def test_several_networks_are_listed_and_one_is_picked():
    parts = nn.ModuleDict({"rnn": nn.GRU(N, H), "rnn2": nn.LSTMCell(N, H)})
    for source in parts, parts.state_dict():
        with pytest.raises(ValueError, match=r"pick one of \['rnn', 'rnn2'\] with name="):
            from_torch(source)
        with pytest.raises(ValueError, match="name must be one of"):
            from_torch(source, name="rn")
        assert [from_torch(source, name=name)[0] for name in parts] == [rnn.GRU(H), rnn.LSTM(H)]
    copies = {"model": parts["rnn"].state_dict(), "best": parts["rnn"].state_dict()}
    assert from_torch(copies)[0] == rnn.GRU(H)


def test_the_params_are_a_copy():
    cell = nn.GRUCell(1, 1, bias=False)
    params = from_torch(cell)[1]
    cell.weight_ih.data.zero_()
    assert params["w_x"].all()


def changed(module, **changes):
    return {
        k: v
        for k, v in (prefixed("rnn.", module) | {f"rnn.{k}": v for k, v in changes.items()}).items()
        if v is not None
    }


class Doubled(nn.GRU):
    def forward(self, xs):
        return super().forward(2 * xs)


def quantised():
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(N, H)), {nn.LSTM})


def with_hook():
    module = nn.GRU(N, H)
    module.register_forward_hook(print)
    return module


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: nn.Linear(2, 2), {}, "no recurrent network"),
        (lambda: nn.Linear(2, 2).state_dict(), {}, "no recurrent network"),
        (quantised, {}, "'0' is quantized"),
        (lambda: quantised().state_dict(), {}, "'0' is quantized"),
        (lambda: quantised().extend(quantised()), {}, "'0' is quantized"),
        (lambda: torch.ao.nn.quantizable.LSTM(N, H, 2), {}, "'' is quantized"),
        (lambda: torch.ao.nn.quantizable.LSTM(N, H, 2).state_dict(), {}, "is quantized"),
        (lambda: quantised().append(nn.GRU(N, H)), {}, r"pick one of \['0', '1'\]"),
        (
            lambda: nn.LSTMCell(N, H).state_dict() | {"ln.bias": torch.ones(1)},
            {},
            "ln.bias.*custom",
        ),
        (lambda: 3, {}, "must be a module, a state dict or a path"),
        (lambda: nn.RNN(N, H).state_dict(), {}, "nonlinearity is not recorded"),
        (lambda: nn.RNN(N, H), {"nonlinearity": "relu"}, "contradicts RNN itself"),
        (lambda: nn.GRU(N, H).state_dict(), {"nonlinearity": "relu"}, "only for a plain RNN"),
        (lambda: Doubled(N, H), {}, "Doubled has a custom forward"),
        (with_hook, {}, "GRU has hooks"),
        (
            lambda: type("Own", (nn.GRU,), {"__call__": print})(N, H),
            {},
            "Own has hooks or a patched",
        ),
        (lambda: nn.GRU(N, H, device="meta"), {}, "on the meta device"),
        (lambda: changed(nn.GRU(N, H, 2), bias_hh_l1=None), {}, "rnn.bias_hh_l1 is missing"),
        (
            lambda: changed(nn.GRU(N, H), weight_ih_l0=torch.ones(9, N)),
            {},
            r"weight_ih_l0.*\(15, 4\)",
        ),
        (
            lambda: changed(nn.GRU(N, H), weight_hh_l0=torch.ones(9, H)),
            {},
            "fits no LSTM, GRU or RNN",
        ),
        (
            lambda: changed(nn.GRU(N, H), bias_ih_l0=torch.ones(15, dtype=torch.int8)),
            {},
            "quantized",
        ),
        (
            lambda: changed(nn.GRU(N, H), weight_ih=torch.ones(15, N)),
            {},
            "does not belong to any layer",
        ),
        (lambda: changed(nn.LSTM(N, H), weight_hh_l0_raw=torch.ones(1)), {}, "weight_hh_l0_raw"),
        (
            lambda: changed(nn.LSTMCell(N, H), **{"norm.weight": torch.ones(1)}),
            {},
            "norm.weight.*custom",
        ),
    ],
)
def test_what_cannot_be_reproduced_raises(make, options, cause):
    with pytest.raises(ValueError, match=cause):
        from_torch(make(), **options)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(N, H)

    def forward(self, xs):
        return self.rnn(xs)[0] + xs[..., :1]


def with_buffer(value):
    module = nn.ModuleDict({"rnn": nn.GRU(N, H)})
    module.register_buffer("mean", value)
    return module


@pytest.mark.parametrize(
    ("make", "other", "name"),
    [
        (Skipping, "Skipping.forward", "rnn"),
        (lambda: nn.Sequential(nn.Tanh(), nn.GRU(N, H)), "'0'", "1"),
        (lambda: nn.Sequential(*[nn.GRU(N, H)] * 2), "'1'", "0"),
        (lambda: with_buffer(torch.ones(N)), "'mean'", "rnn"),
        (lambda: with_buffer(torch.ones(())).state_dict(), "'mean'", "rnn"),
        (lambda: nn.GRU(N, H).state_dict() | {"fc.weight": torch.ones(2)}, "fc.weight", ""),
        (
            lambda: {"a": nn.GRU(N, H).state_dict(), "b": nn.Linear(H, 2).state_dict()},
            "b.bias",
            "a",
        ),
        (lambda: {"model": nn.GRU(N, H).state_dict(), "std": torch.ones(N)}, "'std'", "model"),
        (lambda: {"model": nn.GRU(N, H).state_dict(), "x_std": np.ones(N)}, "'x_std'", "model"),
    ],
)
def test_a_network_is_taken_out_of_a_larger_model_only_by_name(make, other, name):
    with pytest.raises(ValueError, match=f"more in it .*{other}.*example.*name='{name}'"):
        from_torch(make())
    assert from_torch(make(), name=name)[0] == rnn.GRU(H)


def test_plain_containers_and_a_training_runs_records_need_no_name():
    module = nn.Sequential(nn.ModuleDict({"rnn": nn.GRU(N, H)}))
    optimizer = torch.optim.Adam(module.parameters())
    sum(weight.sum() for weight in module.parameters()).backward()
    optimizer.step()
    records = {
        "optimizer": optimizer.state_dict(),
        "loss": torch.ones(()),
        "rng": torch.get_rng_state(),
    }
    for source in module, {"model": module.state_dict(), **records}:
        assert from_torch(source)[0] == rnn.GRU(H)


def test_a_frozen_layer_stays_frozen():
    module = nn.GRU(N, H, 2)
    for weight in module.all_weights[1]:
        weight.requires_grad = False
    model, params = from_torch(module)
    found = jax.grad(lambda p: rnn.apply(model, p, np.ones((2, N), "f"))[1].sum())(params)
    assert [all(g.any() == (k == "0") for g in found[k].values()) for k in "01"] == [True] * 2


def test_a_module_converts_as_it_runs():
    module = nn.RNN(N, H)
    module.nonlinearity = "relu"  # which PyTorch ignores
    assert from_torch(module)[0] == rnn.Elman(H)
    hook = nn.modules.module.register_module_forward_pre_hook(lambda _, xs: 2 * xs[0])
    with hook, pytest.raises(ValueError, match="has hooks"):
        from_torch(module)


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_that_torch_would_warn_of(tmp_path):
    content = {"model": nn.GRU(N, H).state_dict(), "version": torch.__version__}
    torch.save(content, tmp_path / "a.pt", pickle_protocol=3)
    assert from_torch(tmp_path / "a.pt")[0] == rnn.GRU(H)


def test_an_old_torch_reads_only_safetensors(tmp_path, monkeypatch):
    torch.save(weights := nn.GRU(N, H).state_dict(), tmp_path / "a.pt")
    require("safetensors.torch").save_file(weights, tmp_path / "a.safetensors")
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    with pytest.raises(ValueError, match=r"torch 2\.5\.1\+cpu is too old.*2\.13 or later"):
        from_torch(tmp_path / "a.pt")
    assert from_torch(tmp_path / "a.safetensors")[0] == rnn.GRU(H)


def test_the_users_safe_globals_stay(tmp_path):
    torch.save(nn.GRU(N, H).state_dict(), tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace, np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        from_torch(tmp_path / "a.pt")
        assert set(torch.serialization.get_safe_globals()) == before


def test_converting_leaves_a_spectral_norm_as_it_was():
    gru = nn.utils.parametrizations.spectral_norm(nn.GRU(N, H), "weight_hh_l0")
    gru.parametrizations.weight_hh_l0.original.data.normal_()
    before = {key: value.clone() for key, value in gru.state_dict().items()}
    params = from_torch(gru)[1]
    assert gru.training and all(torch.equal(v, before[k]) for k, v in gru.state_dict().items())
    assert_same_bits(params["w_h"], as_numpy(gru.eval().weight_hh_l0.T))


@pytest.mark.parametrize("core", ["core", "_core"], ids=["numpy_1", "numpy_2"])
def test_a_checkpoint_with_numpy_values(tmp_path, core):
    others = {
        "loss": np.float32(1),
        "level": np.uint8(2),
        "history": np.ones((2, 2)),
        "names": np.array(["a"]),
    }
    torch.save(
        {"model": nn.GRU(N, H).state_dict(), **others},
        path := tmp_path / "a.pt",
        _use_new_zipfile_serialization=False,
    )
    path.write_bytes(path.read_bytes().replace(b"numpy._core", f"numpy.{core}".encode()))
    assert from_torch(path)[0] == rnn.GRU(H)


def test_a_file_that_cannot_be_read_is_called_what_it_is(tmp_path):
    weights, path = nn.GRU(N, H).state_dict(), tmp_path / "a.pt2"
    program = torch.export.export(nn.Linear(N, H), (torch.ones(1, N),))
    for write, cause in [
        (lambda: torch.save(weights, path, pickle_protocol=4), "a pickle of protocol 4"),
        (lambda: torch.export.save(program, path), "a .pt2 program"),
        (
            lambda: torch.save({"model": weights, "notes": np.array([{}])}, path),
            "Object array, for the entry 'notes'",
        ),
        (
            lambda: torch.save({"model": weights, "rng": np.random.default_rng()}, path),
            "would run numpy.random.*the entry 'rng'",
        ),
    ]:
        write()
        with pytest.raises(ValueError, match=cause):
            from_torch(path)


def test_a_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for extra in Trap(), nn.GRU(N, H):
        torch.save({"model": nn.GRU(N, H).state_dict(), "extra": extra}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=r"a\.pt: it would run .*state_dict"):
            from_torch(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.GRUCell(N, H)).save(tmp_path / "a.pt")
    with pytest.raises(ValueError, match="it is TorchScript"):
        from_torch(tmp_path / "a.pt")


def test_a_damaged_file_is_named(tmp_path):
    path, weights = tmp_path / "a.pt", nn.GRU(N, H).state_dict()
    torch.save(weights, path)
    whole, safe = path.read_bytes(), require("safetensors.torch").save(weights)
    flipped = whole.replace(weights["bias_ih_l0"].numpy().tobytes()[:4], b"oops")
    for content in (
        b"",
        b"text",
        whole[:-40],
        flipped,
        safe[:-3],
        np.random.default_rng(0).bytes(99),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot convert .*a\.pt"):
            from_torch(path)
    with pytest.raises(FileNotFoundError):
        from_torch(tmp_path / "absent.pt")
