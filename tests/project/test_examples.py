"""The examples, run as a user runs them, from another folder."""

import io
import json
import pathlib
import re
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(example, *arguments, content=None):
        if content is not None:
            (tmp_path / "data").write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        command = [sys.executable, "-X", "utf8", EXAMPLES / example, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False
        )

    return run


def test_char_lm_beats_the_bigram_baseline_on_its_default_text(run):
    result = run("char_lm.py", "--updates", "200")
    ours, baseline = map(float, re.findall(r"\d\.\d+", result.stdout.splitlines()[-1]))
    assert ours < baseline - 0.2


def test_char_lm_reads_a_file_from_another_system_like_a_clean_one(run):
    text = "Größe und Maß,\nzwölf Bären.\n" * 80
    clean = run("char_lm.py", "data", "--updates", "2", content=text)
    resaved = unicodedata.normalize("NFD", text).replace("\n", "\r\n").encode("utf-8-sig")
    assert "bits per character" in clean.stdout
    assert run("char_lm.py", "data", "--updates", "2", content=resaved).stdout == clean.stdout


def test_ledger_trains_saves_and_fine_tunes(run, tmp_path):
    output = run("ledger.py", "--dot", "ledger.dot").stdout
    trained, moved, tuned = map(float, re.findall(r"([\d.]+)%", output))
    assert moved < 70 < 95 < min(trained, tuned)
    assert output.endswith("the encoder is unchanged: True\n")
    assert {path.name for path in tmp_path.iterdir()} == {"ledger.dot", "ledger.safetensors"}


def test_pronounce_agrees_with_the_cmu_dictionary(run, request):
    cache = request.config.cache.mkdir("g2p-en")
    assert run(
        "pronounce.py", "--cache", cache, "cat", "Network", "thought"
    ).stdout.splitlines() == [
        "cat: K AE1 T",
        "Network: N EH1 T W ER2 K",
        "thought: TH AO1 T",
    ]
    assert "only the letters a to z" in run("pronounce.py", "naïve").stderr


def test_the_lstm_solves_the_adding_problem_and_every_cell_runs(run, tmp_path):
    _, error, *_ = run("adding.py", "--cells", "LSTM").stdout.splitlines()[-1].split()
    assert float(error) < 0.01
    lines = run(
        "adding.py", "--steps", "4", "--updates", "1", "--plot", "all.svg"
    ).stdout.splitlines()
    assert len(lines) == 8
    assert {path.name for path in tmp_path.iterdir()} == {"adding.png", "all.svg"}


def test_recall_compares_two_networks_of_one_size(run, tmp_path):
    _, *rows = map(str.split, run("recall.py", "--updates", "1").stdout.splitlines())
    assert [row[0] for row in rows] == ["GatedDeltaNet", "LSTM"]
    assert int(rows[0][1]) == pytest.approx(int(rows[1][1]), rel=0.05)
    assert (tmp_path / "recall.png").exists()


def test_a_flip_flop_has_eight_stable_points(run, tmp_path):
    assert "points with 0 unstable directions: 8\n" in run("flip_flop.py").stdout
    assert (tmp_path / "flip_flop.png").exists()


def test_the_tagger_beats_each_words_most_frequent_tag(run):
    result = run("tagger.py", "--epochs", "2")
    ours, baseline = map(float, re.findall(r"([\d.]+)%", result.stdout))
    assert baseline < 93 < 98 < ours


def chorales(**changes):
    rng = np.random.default_rng(0)

    def scale():
        return [[60 + t % 4, 72] for t in range(rng.integers(5, 12))]

    return json.dumps(
        {s: [scale() for _ in range(10)] for s in ("train", "valid", "test")} | changes
    )


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_chorales_learns_and_ends_with_the_score_alone(run, cell):
    result = run(
        "chorales.py", "--data", "data", "--cell", cell, "--epochs", "150", content=chorales()
    )
    assert float(result.stdout.splitlines()[-1]) < 2.25  # what each note's frequency would score


def waves(**changes):
    """An .npz file of sines and cosines, whose mean square is 0.5."""
    rng, file = np.random.default_rng(0), io.BytesIO()
    phases = rng.uniform(0, 7, (3, 4, 1, 1)) + 0.3 * np.arange(70)[:, None] + [0, np.pi / 2]
    splits = dict(zip(("train", "valid", "test"), np.sin(phases), strict=True)) | changes
    np.savez(file, **{name: traces for name, traces in splits.items() if traces is not None})
    return file.getvalue()


@pytest.mark.parametrize(("cell", "epochs"), [("lstm", "100"), ("ltc", "30")])
def test_cheetah_learns_from_each_seed_and_gives_the_mean(run, cell, epochs):
    arguments = "--data", "data", "--cell", cell, "--seeds", "2", "--epochs", epochs
    *seeds, summary = run("cheetah.py", *arguments, content=waves()).stdout.splitlines()
    errors = [float(re.search(r"test MSE ([\d.]+)", line)[1]) for line in seeds]
    assert len(errors) == 2
    assert max(errors) < 0.2
    found = list(map(float, re.findall(r"\d\.\d+", summary)))
    assert found == pytest.approx([np.mean(errors), np.std(errors)], abs=2e-3)


@pytest.mark.parametrize(
    ("example", "content", "cause"),
    [
        ("char_lm.py", None, "cannot read data: No such file"),
        ("char_lm.py", "", "data is empty"),
        ("char_lm.py", "Too little.", "too short: it has 11 characters"),
        ("char_lm.py", ("wide " * 500).encode("utf-16"), "not UTF-8"),
        ("chorales.py", None, "cannot read data: No such file"),
        ("chorales.py", "", "it is empty"),
        ("chorales.py", chorales()[:100], "not UTF-8 JSON"),
        ("chorales.py", chorales(valid=[]), "no list of pieces under 'valid'"),
        ("chorales.py", chorales(test=[[[60]]]), "test[0] is too short"),
        ("chorales.py", chorales(train=[[[60], [20]]]), "train[0][1] must list MIDI notes"),
        ("cheetah.py", None, "cannot read data: No such file"),
        ("cheetah.py", waves()[:100], "it is not an .npz file"),
        ("cheetah.py", waves(valid=None), "no array named 'valid'"),
        ("cheetah.py", waves(test=np.ones((4, 32, 2))), "test must be [traces, more than 32 steps"),
        ("cheetah.py", waves(test=np.ones((4, 70, 3))), "different numbers of features"),
        ("cheetah.py", waves(train=np.full((4, 70, 2), np.nan)), "train holds NaN"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(run, example, content, cause):
    result = run(example, *(["--data"] if example != "char_lm.py" else []), "data", content=content)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_denoise_beats_a_linear_filter_and_gives_the_same_outputs_in_c(run, tmp_path):
    lines = run("denoise.py", "--folder", "my filter").stdout.splitlines()
    _, linear, ours, from_apply, from_c = (float(line.split()[-1]) for line in lines)
    assert ours < 0.6 * linear
    assert max(from_apply, from_c) < 1e-5
    assert (tmp_path / "my filter/denoiser.h").exists()
