"""Prints Markdown tables of jaxrnn's speed and memory. Run nothing else meanwhile."""

import argparse
import importlib.metadata
import os
import pathlib

import jax

from benchmarks import (
    backends,
    inference,
    language,
    linear,
    memories,
    own_cells,
    peers,
    research_cells,
    resources,
    start,
)
from benchmarks.jobs import report as jobs
from benchmarks.jobs.settings import JOBS
from benchmarks.workloads import SUITES

PARTS = (
    *("jobs", "start", "peers", "cells", "research", "backends", "linear", "matrix", "language"),
    *("memory", "compile", "scaling", "padding", "step", *inference.PARTS),
)
DEFAULT = "jobs", "peers", *inference.PARTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "all"], default=DEFAULT)
    parser.add_argument("--suite", choices=SUITES, default="standard", help="which shapes to use")
    parser.add_argument(
        "--only", default="", help="only workloads and research cells with this in their name"
    )
    parser.add_argument("--seconds", type=float, default=5, help="time for each comparison")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--data", type=pathlib.Path, help="a folder of real data for the jobs")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each job's updates")
    parser.add_argument("--repeats", type=int, default=1, help="keep the best of this many starts")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    workloads = [w for w in SUITES[args.suite] if args.only.lower() in w.name.lower()]
    cells = [name for name in research_cells.CELLS if args.only.lower() in name]
    parts = PARTS if "all" in args.parts else args.parts
    if not workloads and set(parts) != {"research"}:
        parser.error(f"no workload has {args.only!r} in its name")
    if not cells and set(parts) == {"research"}:
        parser.error(f"no research cell has {args.only!r} in its name")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    packages = "jax", "llvmlite", "flax", "equinox", "torch", "onnxruntime"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}")
    reports = {
        "jobs": lambda: jobs.report(
            [JOBS[name] for name in args.jobs], args.data, args.scale, args.repeats
        ),
        "start": lambda: start.report(args.seconds, args.repeats),
        "peers": lambda: peers.report(workloads, args.seconds),
        "cells": lambda: own_cells.report(args.seconds),
        "research": lambda: cells and research_cells.report(cells, args.suite, args.seconds),
        "backends": lambda: (
            backends.report_speed(workloads, args.seconds),
            backends.report_compile_time(),
        ),
        "linear": lambda: (linear.report_cells(args.seconds), linear.report_scans(args.seconds)),
        "matrix": lambda: (memories.report(args.seconds), memories.report_step(args.seconds)),
        "language": lambda: language.report_generation(args.seconds),
        "memory": resources.report_memory,
        "compile": resources.report_compile_time,
        "scaling": lambda: resources.report_scaling(args.seconds),
        "padding": lambda: resources.report_padding(args.seconds),
        "compiled": lambda: inference.report_float32(workloads, args.seconds),
        "int8": lambda: inference.report_int8(args.suite, args.seconds),
        "latency": lambda: inference.report_latency(args.suite, args.seconds),
        "c": lambda: inference.report_c(args.suite, args.seconds),
        "step": lambda: resources.report_step(args.seconds),
    }
    with jax.default_matmul_precision("highest"):
        for part in parts:
            if part not in ("backends", *inference.PARTS) or jax.default_backend() == "cpu":
                reports[part]()


main()
