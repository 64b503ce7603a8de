"""Prints Markdown tables of jaxrnn's speed and memory. Run nothing else meanwhile."""

import argparse
import importlib.metadata
import os

import jax

from benchmarks import peers
from benchmarks.workloads import SUITES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="standard", help="the workloads' shapes")
    parser.add_argument("--only", default="", help="only workloads with this in their name")
    parser.add_argument("--seconds", type=float, default=5, help="time for each comparison")
    args = parser.parse_args()
    workloads = [w for w in SUITES[args.suite] if args.only.lower() in w.name.lower()]
    if not workloads:
        parser.error(f"no workload has {args.only!r} in its name")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    packages = "jax", "flax", "equinox", "torch", "onnxruntime"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}")
    with jax.default_matmul_precision("highest"):
        peers.report(workloads, args.seconds)


main()
