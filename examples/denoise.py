"""Trains a streaming filter, compiles it, and runs it from Python and from C.

The signal is a level that jumps now and then. It is seen through noise and occasional clicks. A
linear filter must trade smoothing against following the jumps, and a recurrent network need not.
"""

import argparse
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
from tqdm import trange

import jaxrnn as rnn

MODEL = rnn.Stack({"gru": rnn.GRU(16), "head": rnn.Dense(1)})
STEPS, BATCH, UPDATES, TEST_STEPS, TAPS = 200, 32, 600, 50_000, 64


def signals(rng, num_steps, num_rows):
    """The noisy signals and the clean ones, each `[T, rows, 1]`."""
    shape = num_steps, num_rows, 1
    jumps = np.arange(num_steps)[:, None, None] * (rng.random(shape) < 0.01)
    clean = np.take_along_axis(rng.uniform(-1, 1, shape), np.maximum.accumulate(jumps), axis=0)
    clicks = rng.normal(0, 2, shape) * (rng.random(shape) < 0.02)
    return np.float32(clean + rng.normal(0, 0.2, shape) + clicks), np.float32(clean)


def train(rng):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, UPDATES))

    def loss(params, noisy, clean):
        return optax.squared_error(rnn.apply(MODEL, params, noisy)[1], clean).mean()

    @jax.jit
    def update(params, opt_state, batch):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, *batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params = rnn.init(MODEL, jax.random.key(0), np.zeros((1, 1)))
    opt_state = jax.jit(optimizer.init)(params)
    for _ in trange(UPDATES, desc="training", leave=False, disable=None):
        params, opt_state = update(params, opt_state, signals(rng, STEPS, BATCH))
    return params


def best_linear(noisy, clean):
    """The output of the causal filter of TAPS taps that has the least error on this very signal."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(noisy.ravel(), (TAPS - 1, 0)), TAPS)
    return windows @ np.linalg.lstsq(windows, clean)[0]


def from_c(folder, noisy):
    source, program = pathlib.Path(__file__).with_suffix(".c"), folder / "denoise"
    command = "cc", "-O2", "-I", folder, source, folder / "denoiser.o", "-lm", "-o", program
    subprocess.run(command, check=True)
    output = subprocess.run([program], input=noisy.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(output.stdout, np.float32).reshape(noisy.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=pathlib.Path, default="denoiser", help="for the C files")
    folder = parser.parse_args().folder.resolve()
    if not shutil.which("cc"):
        sys.exit("this example needs a C compiler, under the name cc")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder {folder}: {error.strerror}")

    params = train(rng := np.random.default_rng(0))
    noisy, clean = (signal[:, 0] for signal in signals(rng, TEST_STEPS, 1))
    compiled = rnn.compile(MODEL, params, noisy)
    state, chunks = None, []
    for chunk in np.split(noisy, 100):  # as a sound card would deliver them
        state, ys = compiled.apply(chunk, state=state)
        chunks.append(ys)
    ours = np.concatenate(chunks)
    outputs = {
        "no filter": noisy,
        "the best linear one": best_linear(noisy, clean),
        "the GRU": ours,
    }
    for name, ys in outputs.items():
        print(f"mean squared error with {name}: {np.square(ys - clean).mean():.4f}")

    compiled.export(folder, "denoiser")
    print(
        f"largest difference from apply: {abs(ours - rnn.apply(MODEL, params, noisy)[1]).max():.1e}"
    )
    print(f"largest difference of C from Python: {abs(from_c(folder, noisy) - ours).max():.1e}")


if __name__ == "__main__":
    main()
