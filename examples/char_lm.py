"""Trains an LSTM to predict the next character of a text, and writes a sample."""

import argparse
import collections
import itertools
import math
import pathlib
import sys
import unicodedata
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxrnn as rnn

BATCH, CHUNK = 32, 48  # the text is read in BATCH streams, CHUNK characters at a time
MIN_LENGTH = 2000  # enough for one chunk of every stream, beside the held-out tenth
MAX_HELD_OUT = 100_000


def read_text(path):
    if path is None:
        # Python's help repeats paragraphs, which would leak into the held-out part, and has tables.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        return "\n\n".join(paragraph for paragraph in paragraphs if "+--" not in paragraph)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8")
    if not text:
        sys.exit(f"{path} is empty")
    if len(text) < MIN_LENGTH:
        sys.exit(f"{path} is too short: it has {len(text)} characters and needs {MIN_LENGTH}")
    return unicodedata.normalize("NFC", text)  # some systems store an accent apart from its letter


def bigram_bits(train, held_out, vocab_size):
    """Bits per character from counts of pairs, each raised by 0.1 so that none is impossible."""
    pairs, singles = collections.Counter(itertools.pairwise(train)), collections.Counter(train)
    return -np.mean(
        [
            math.log2((pairs[a, b] + 0.1) / (singles[a] + 0.1 * vocab_size))
            for a, b in itertools.pairwise(held_out)
        ]
    )


def bits(model, params, state, ids):
    """The mean bits for each of `ids[1:]` given those before it, and the state afterwards."""
    state, logits = rnn.apply(model, params, ids[:-1], state=state)
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()
    return nats / math.log(2), state


def train(model, ids, num_updates, key):
    streams = ids[: len(ids) // BATCH * BATCH].reshape(BATCH, -1).T
    schedule = optax.linear_schedule(1e-2, 0, num_updates // 2 + 1, num_updates // 2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit
    def update(params, opt_state, state, chunk):
        gradient = jax.value_and_grad(bits, argnums=1, has_aux=True)
        (loss, state), grads = gradient(model, params, state, chunk)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, state, loss

    params = rnn.init(model, key, streams[:CHUNK])
    opt_state, blank = optimizer.init(params), rnn.initial_state(model, params, streams[0])
    starts = itertools.cycle(range(0, len(streams) - CHUNK, CHUNK))
    progress = trange(num_updates, desc="training", disable=None)  # only on a terminal
    for _, start in zip(progress, starts, strict=False):
        if start == 0:  # otherwise each chunk goes on from the state that the last one left
            state = blank
        chunk = streams[start : start + CHUNK + 1]
        params, opt_state, state, loss = update(params, opt_state, state, chunk)
        progress.set_postfix(bits=f"{loss:.2f}", refresh=False)
    return params


def sample(model, params, first_id, length, key):
    def next_character(carry, key):
        state, logits = rnn.step(model, params, *carry)
        drawn = jax.random.categorical(key, logits / 0.7)  # a little more cautious than the model
        return (state, drawn), drawn

    start = rnn.initial_state(model, params, first_id), first_id
    return rnn.time_loop(next_character, start, jax.random.split(key, length))[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=pathlib.Path, help="UTF-8 text (default: Python's help)"
    )
    parser.add_argument("--updates", type=int, help="default: 900, or ten passes over a short text")
    args = parser.parse_args()
    if args.updates is not None and args.updates < 1:
        parser.error("--updates must be at least 1")

    text = read_text(args.file)
    alphabet = sorted(set(text))
    index = {character: i for i, character in enumerate(alphabet)}
    ids = np.array([index[character] for character in text], np.int32)
    split = len(text) - min(len(text) // 10, MAX_HELD_OUT)
    print(f"training on {split:,} characters, and holding out {len(text) - split:,}")

    size = len(alphabet)
    model = rnn.Stack(
        {"embed": rnn.Embedding(size, 32), "lstm": rnn.LSTM(256), "head": rnn.Dense(size)}
    )
    init_key, sample_key = jax.random.split(jax.random.key(0))
    num_updates = args.updates or min(900, 10 * split // (BATCH * CHUNK))
    params = train(model, ids[:split], num_updates, init_key)

    drawn = sample(model, params, jnp.asarray(ids[0]), 400, sample_key)
    print("\n" + text[0] + "".join(alphabet[i] for i in drawn.tolist()) + "\n")
    lstm, _ = bits(model, params, None, ids[split:])
    bigram = bigram_bits(text[:split], text[split:], size)
    print(f"held-out bits per character: {lstm:.3f} (bigram baseline: {bigram:.3f})")


if __name__ == "__main__":
    main()
