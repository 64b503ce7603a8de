"""The matrix memories and the RG-LRU, against their modules in transformers, on random weights."""

import jax
import numpy as np
import pytest
from optional import require
from support import assert_close, normal

import jaxrnn as rnn

torch, transformers = require("torch"), require("transformers")
WIDTH = 8
XS, COTANGENT = normal(2, 70, WIDTH), normal(2, 70, WIDTH, seed=1)


def module_of(family, name):
    return getattr(require(f"transformers.models.{family}.modeling_{family}"), name)


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data.normal_(0, 0.5, generator=generator)
    return module.eval()


def mamba2(**options):
    sizes = {"hidden_size": WIDTH, "num_heads": 4, "head_dim": 4, "state_size": 3, "n_groups": 2}
    config = transformers.Mamba2Config(**sizes | options, chunk_size=16)
    return randomized(module_of("mamba2", "Mamba2Mixer")(config, 0))


def gated_delta_net(key_heads=2):
    config = transformers.Qwen3NextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=4,
        linear_key_head_dim=5,
        linear_value_head_dim=3,
        rms_norm_eps=0.01,
    )
    return randomized(module_of("qwen3_next", "Qwen3NextGatedDeltaNet")(config, 0))


def assert_same(theirs, model, params, xs=XS, state=None):
    """In outputs, and in the gradient for the input."""
    inputs = torch.tensor(xs, requires_grad=True)
    ys = theirs(inputs)
    ys.backward(torch.tensor(COTANGENT))

    @jax.jit
    def ours(xs):
        run = lambda xs: rnn.apply(model, params, xs, state=state, time_major=False)[1]  # noqa: E731
        ys, pull = jax.vjp(run, xs)
        return ys, *pull(COTANGENT)

    for found, expected in zip(ours(xs), (ys.detach().numpy(), inputs.grad.numpy()), strict=True):
        scale = abs(expected).max()
        assert_close(found / scale, expected / scale)


@pytest.mark.parametrize(
    "build",
    [
        mamba2,
        lambda: mamba2(n_groups=1, use_bias=True, use_conv_bias=False, time_step_limit=(0.4, 0.9)),
        gated_delta_net,
    ],
)
def test_converted_mixers(build):
    module = build()
    assert_same(module, *rnn.interop.from_torch(module))


def test_mlstm():
    config = transformers.xLSTMConfig(hidden_size=WIDTH, num_heads=2, weight_mode="fused")
    module = randomized(module_of("xlstm", "xLSTMLayer")(config))
    theirs = {name: value.numpy().T for name, value in module.state_dict().items()}
    params = {
        "w_x": theirs["qkv_opreact.weight"],
        "w_gates": theirs["ifgate_preact.weight"],
        "b_gates": theirs["ifgate_preact.bias"],
        "scale": theirs["multihead_norm.weight"],
        "w_out": theirs["out_proj.weight"],
    }
    assert_same(lambda xs: module(xs)[0], rnn.MLSTM(2, 2, 4), params)


def test_rglru():
    config = transformers.RecurrentGemmaConfig(lru_width=WIDTH, num_attention_heads=2)
    module = randomized(module_of("recurrent_gemma", "RecurrentGemmaRglru")(config))
    theirs = {name: value.numpy() for name, value in module.state_dict().items()}
    params = {"decay": theirs["recurrent_param"] - 3}
    module.recurrent_param.data -= 3  # a memory of several steps
    for ours, gate in ("r", "recurrent_gate"), ("i", "input_gate"):
        params |= {
            f"w_{ours}": theirs[f"{gate}_weight"],
            f"b_{ours}": theirs[f"{gate}_bias"].ravel(),
        }
    positions = 1 + torch.arange(70).expand(2, 70)  # at position 0 it leaves out the root
    assert_same(lambda xs: module(xs, positions), rnn.RGLRU(WIDTH, num_heads=2), params)


def test_a_mixer_is_found_by_name():
    both = torch.nn.ModuleDict({"a": gated_delta_net(4), "b": mamba2()})
    with pytest.raises(ValueError, match=r"pick one of \['a', 'b'\]"):
        rnn.interop.from_torch(both)
    both["rnn"] = torch.nn.GRU(2, 3)
    assert rnn.interop.from_torch(both, name="rnn")[0] == rnn.GRU(3)
    assert isinstance(rnn.interop.from_torch(both, name="b")[0], rnn.Mamba2)


def test_a_language_model_points_to_its_mixers():
    sizes = {"hidden_size": WIDTH, "num_heads": 4, "head_dim": 4, "state_size": 3, "n_groups": 2}
    config = transformers.Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=9, chunk_size=4)
    module, name = transformers.Mamba2ForCausalLM(config), "backbone.layers.0.mixer"
    for example in None, torch.ones(2, 5, dtype=int):
        with pytest.raises(ValueError, match=f"name=.*{name}|{name}.*name="):
            rnn.interop.from_torch(module, example)
    with pytest.raises(ValueError, match="time_major"):
        rnn.apply(*rnn.interop.from_torch(module, name=name), XS)


def test_what_cannot_be_reproduced_raises():
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, adapted, swapped = mamba2(), gated_delta_net(), gated_delta_net()
    hooked.norm.register_forward_hook(lambda *_: None)
    adapted.out_proj, swapped.norm = Adapted(12, WIDTH), torch.nn.Identity()
    for source, cause in [
        (hooked, "'norm' of Mamba2Mixer has hooks"),
        (adapted, "'out_proj' of Qwen3NextGatedDeltaNet has hooks or a custom forward"),
        (swapped, "'norm' of Qwen3NextGatedDeltaNet has hooks or a custom forward"),
        (mamba2(hidden_act="gelu"), "the activation 'gelu'"),
        (mamba2().state_dict(), "do not record its heads, so pass the module"),
    ]:
        with pytest.raises(ValueError, match=cause):
            rnn.interop.from_torch(source)
    assert np.isfinite(rnn.interop.from_torch(mamba2().bfloat16())[1]["w_x"]).all()
