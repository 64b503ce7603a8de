"""Trained models from their authors' wheels, which pip downloads."""

import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
from optional import require
from support import assert_close, assert_same_bits, normal

import jaxrnn as rnn
from jaxrnn.interop import from_onnx, from_torch, state_from, state_to

pytestmark = pytest.mark.slow
onnx, runtime = require("onnx"), require("onnxruntime")


def unpacked(request, package, version):
    folder = request.config.cache.mkdir(f"{package}-{version}")
    if not (folder / package).exists():
        command = ["pip", "download", "--no-deps", "--only-binary=:all:", f"{package}=={version}"]
        subprocess.run([sys.executable, "-m", *command, "--dest", folder], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder)
    return folder / package


def test_resemblyzers_voice_encoder_converts_whole(request, monkeypatch):
    torch, folder = require("torch"), unpacked(request, "resemblyzer", "0.1.4")
    # Its own class, without the package's audio code, which needs other libraries.
    package = types.ModuleType("resemblyzer")
    package.__path__, package.audio = [str(folder)], None
    monkeypatch.setitem(sys.modules, "resemblyzer", package)
    encoder = require("resemblyzer.voice_encoder").VoiceEncoder("cpu", verbose=False)
    spectra = abs(normal(2, 160, 40)) / 10
    model, params = from_torch(encoder, torch.tensor(spectra[:1, :20]))
    found = rnn.last_output(model, params, spectra, time_major=False)
    assert_close(found, encoder(torch.tensor(spectra)).detach().numpy(), 1e-5)


def test_silero_vads_lstm_from_both_of_its_files(request):
    silero = unpacked(request, "silero_vad", "6.3") / "data"
    with pytest.raises(ValueError, match=r"'Conv'.* pass name=") as refusal:
        from_onnx(path := silero / "silero_vad_16k_sequence.onnx")
    model, params = from_onnx(path, name=str(refusal.value).split("'")[-2])
    other, other_params = from_torch(silero / "silero_vad_16k.safetensors", name="lstm_cell")
    assert model == other == rnn.LSTM(128)
    assert_same_bits(params, other_params)

    # The whole model runs on a rising tone, and also gives out what its LSTM read and wrote.
    proto = onnx.load(path)
    (node,) = (node for node in proto.graph.node if node.op_type == "LSTM")
    names = [node.input[0], *node.output]
    declared = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
    session = runtime.InferenceSession(proto.SerializeToString())
    sound = np.sin((np.arange(40 * 576) / 400) ** 2).astype("f").reshape(40, 576) / 4
    zeros = np.zeros((1, 1, 128), "f")
    _, _, *start = session.run(names, {"input": sound[:10], "h": zeros, "c": zeros})
    xs, ys, *end = session.run(names, {"input": sound[10:], "h": start[0], "c": start[1]})

    state, found = rnn.apply(model, params, xs, state=state_from("onnx", model, start))
    assert_close((found, state_to("onnx", model, state)), (ys[:, 0], end), 1e-5)
