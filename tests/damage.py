"""Damages saved files at random, and loads each under a cap on time and memory.

Run `python tests/damage.py COUNT`. A case depends only on its number.
"""

import collections
import copy
import json
import pathlib
import random
import resource
import signal
import sys
import tempfile
import time

from saved_models import BUNDLE_FOLDER, CUSTOM, FOLDER
from support import assert_same_bits

import jaxrnn as rnn

SECONDS, BYTES = 5, 2**30  # for each file, and beyond what the process has at the start
ODD_VALUES = [
    *(
        None,
        True,
        0,
        -1,
        2**31,
        2**63,
        2**64 - 1,
        10**400,
        0.5,
        float("nan"),
        "",
        "input",
        "\ud800",
    ),
    *("LSTM", "BF16", "F8_E4M3", "F4", "os.system", "x" + "[]" * 10**4, [], {}, [[]], [0] * 70),
    *([2**40, 0], [2**62, 0, 2**62], {"float": "inf"}, {"object": "cube"}, {"jax": "jax.nn.relu"}),
    *({"class": "cube", "member": "a"}, {"instance": "Leaky"}),
    *({"class": "cube", "settings": {}}, {"tensor": "params/b"}, {"dict": [[0, 0], ["a", 0]]}),
]


def damage_bytes(rng, content):
    start = rng.randrange(pick(rng, 8, len(content), len(content)))
    stop = start + rng.choice([1, 1, 2, 8, 200])
    flipped = bytes([content[start] ^ 1 << rng.randrange(8)]) + content[start + 1 : stop]
    middle = pick(rng, flipped, flipped, b"", rng.randbytes(stop - start), 2 * content[start:stop])
    return pick(rng, content[:start], *[content[:start] + middle + content[stop:]] * 5)


def damage_json(rng, tree):
    """Changes one place in a JSON value, which stays valid JSON."""
    root, places = [tree], []
    containers = [root]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            containers += [container[key]] if isinstance(container[key], dict | list) else []
    (container, key), (other, other_key) = rng.choice(places), rng.choice(places)
    container[key] = copy.deepcopy(pick(rng, other[other_key], *rng.choices(ODD_VALUES, k=2)))
    if container is not root and rng.random() < 0.2:
        del container[key]
    return root[0]


def damage_header(rng, content):
    """Without the checksum, so that each check before it has to hold by itself."""
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    del header["__metadata__"]["crc32"]
    if part := pick(rng, "model", "model", "params", None):
        metadata = header["__metadata__"]
        metadata[part] = json.dumps(damage_json(rng, json.loads(metadata[part])))
    else:
        header = damage_json(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + size :]


def pick(rng, *choices):
    return rng.choice(choices)


def load(path):
    return *rnn.load(path, custom=CUSTOM), rnn.load_metadata(path)


def main(count, folder):
    paths = sorted([*FOLDER.glob("*.safetensors"), *BUNDLE_FOLDER.glob("*.safetensors")])
    originals = {path: load(path) for path in paths}
    if sys.platform == "linux":
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + BYTES, used + BYTES))
    outcomes, slowest, path = collections.Counter(), 0, folder / "damaged.safetensors"
    for number in range(count):
        rng = random.Random(number)
        source, damage = rng.choice(list(originals)), pick(rng, damage_bytes, damage_header)
        path.write_bytes(damage(rng, source.read_bytes()))
        signal.alarm(SECONDS)  # which kills the process
        start = time.perf_counter()
        try:
            model, params, metadata = load(path)
        except ValueError as error:
            assert path.name in str(error), number
            outcomes[damage.__name__, "refused"] += 1
        except BaseException as error:
            error.add_note(f"in case {number}")
            raise
        else:
            outcomes[damage.__name__, "loaded"] += 1
            if damage is damage_bytes:  # then the damage must have been harmless
                assert (model, metadata) == originals[source][::2], number
                assert_same_bits(params, originals[source][1])
        slowest = max(slowest, time.perf_counter() - start)
    signal.alarm(0)
    print(f"{outcomes.total()} files: {dict(outcomes)}; the slowest took {slowest:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(int(sys.argv[1]), pathlib.Path(name))
