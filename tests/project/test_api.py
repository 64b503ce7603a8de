"""What users may rely on, and the shape of the package behind it."""

import ast
import dataclasses
import graphlib
import inspect
import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

import jaxrnn as rnn
from jaxrnn._model.running import RunContext
from jaxrnn.storage._names import LAYERS

PACKAGE = pathlib.Path(rnn.__file__).parent
ROOT = pathlib.Path(__file__).parents[2]
LEVELS = [
    "_core",
    "activations _kernel",
    "_loop",
    "cells padding",
    "batching scan",
    "linear",
    "matrix",
    "_model",
    "layers",
    "stack",
    "graph",
    "_inference _prompts analysis freezing storage summaries testing",
    "casting compiled forecasting generation interop online",
]
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


BASES = rnn.Layer, rnn.Cell, rnn.LinearCell, rnn.Container, rnn.Wrapper


def public(module=rnn):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def is_documented_kind(value):
    return inspect.isfunction(value) or inspect.isclass(value)


def signature(function):
    kept = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(kept)))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "_fields", ())
    yield from (f".{name}" for name in fields if not name.startswith("_"))
    if issubclass(cls, rnn.Layer) and cls not in BASES:
        yield " is a Cell" if issubclass(cls, rnn.Cell) else " is a Layer"
        return
    for name, member in vars(cls).items():
        if name not in fields and (not name.startswith("_") or name in ("__getitem__", "__iter__")):
            yield f".{name}" + (signature(member) if inspect.isfunction(member) else "")


def test_the_public_api_is_the_pinned_one():
    """A pinned line may gain an optional argument. Any other change needs a changelog entry."""
    lines = set()
    for name, value in public():
        lines.add(name + (signature(value) if is_documented_kind(value) else ""))
        lines.update(name + line for line in (members(value) if inspect.isclass(value) else ()))
    lines.update(f"activation {name}" for name in rnn.activations.NAMES)
    pinned = set((pins := ROOT / "tests/data/api.txt").read_text().splitlines())
    if os.environ.get("JAXRNN_PIN_API"):  # adds lines; a broken promise is removed by hand
        pinned |= lines
        pins.write_text("".join(f"{line}\n" for line in sorted(pinned)))
    assert sorted(pinned - lines) == [], "these promises are broken, or have grown"
    assert sorted(lines - pinned) == [], "run `make pins` to promise these"


def test_every_public_name_is_in_the_reference_and_has_an_example():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    pages = runpy.run_path(ROOT / "docs/theme/layers.py")["on_page_markdown"](pages)
    listed = set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    documented = {name: value for name, value in public() if is_documented_kind(value)}
    assert listed == set(documented)
    results = "Ending Param LSTMState SLSTMState GradientFlow LayerTrace Trace Memory Row Summary"
    results += " Choice Loop"
    results += " Beams Carry FixedPoints Generated Node Sublayer Wiring"
    without = {value.__name__ for value in documented.values() if ">>>" not in value.__doc__}
    assert without <= set(results.split())


def test_imports_run_one_way():
    level = {part: i for i, parts in enumerate(LEVELS) for part in parts.split()}
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxrnn":
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [
                    (own, part) for part in used if part != own and level[part] >= level[own]
                ]
    assert upward == []


def imported_files(path):
    """At any depth, so those for types and those inside functions too."""
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrnn"):
            module = PACKAGE.parent / node.module.replace(".", "/")
            for name in node.names:
                inner = module / name.name
                options = [inner.with_suffix(".py"), inner / "__init__.py"]
                options += [module.with_suffix(".py"), module / "__init__.py"]
                yield next(option for option in options if option in SOURCES)


def test_no_files_import_each_other_in_a_cycle():
    imports = {path: set(imported_files(path)) for path in SOURCES}
    assert PACKAGE / "_model/protocol.py" in imports[PACKAGE / "_model/cells.py"]
    graphlib.TopologicalSorter(imports).prepare()  # it raises for a cycle


def private_uses(source):
    """What a layer's source takes from the protocol that a user's layer could not."""
    allowed = {*rnn.__all__, "check_is_layer", "Method", "check_method"}  # the last only raise
    protocol = {name for kind in (*BASES, RunContext) for name in dir(kind)}
    protocol |= {field.name for field in dataclasses.fields(RunContext)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and re.match(
            r"jaxrnn\.(_model|_loop|_kernel|scan|linear|matrix)", node.module
        ):
            yield from (name.name for name in node.names if name.name not in allowed)
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            if not isinstance(node.comparators[0], ast.Constant):
                yield "is"
        elif isinstance(node, ast.Name) and node.id in ("id", "weakref"):
            yield node.id
        for name in (
            getattr(node, field, None) for field in ("attr", "arg", "name", "id", "value")
        ):
            if isinstance(name, str) and re.match("_[a-z]", name) and name in protocol:
                yield name


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("backwards = context._reverse", "_reverse"),
        ("ctx.replace(_wants_ends=False)", "_wants_ends"),
        ("getattr(ctx, '_path')", "_path"),
        ("class Mine(Layer):\n    _declares_all_params = True", "_declares_all_params"),
        ("from jaxrnn._model.running import run", "run"),
        ("same = xs is ys", "is"),
    ],
)
def test_a_private_use_is_found(source, found):
    assert list(private_uses(source)) == [found]


def test_the_built_in_layers_use_nothing_private():
    folders = PACKAGE / "layers", PACKAGE / "graph"
    paths = [PACKAGE / "stack.py", *(path for folder in folders for path in folder.rglob("*.py"))]
    modules = {path.stem for path in paths}
    assert {kind.__module__.rpartition(".")[2] for kind in LAYERS.values()} - modules == {
        "activations"
    }
    assert {path.name: uses for path in paths if (uses := list(private_uses(SOURCES[path])))} == {}


@pytest.mark.parametrize(
    "function",
    [rnn.time_loop, rnn.linear_scan, rnn.matrix_scan, rnn.apply, rnn.last_output, rnn.rollout],
)
def test_every_function_that_loops_takes_every_option(function):
    assert set(vars(rnn.Context().options)) <= set(inspect.signature(function).parameters)


def test_import_loads_no_framework_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxrnn
extras = {"torch", "onnx", "keras", "h5py", "flax", "haiku", "equinox", "orbax", "matplotlib"}
extras.add("llvmlite")
assert not extras & set(sys.modules), extras & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_source_uses_no_private_jax_and_writes_no_derivative_rule_by_hand():
    """Rule 10. The two custom rules only hand their work to `jax.jvp`."""
    assert not [name for name, text in SOURCES.items() if re.search(r"jax\._src|\.defvjp", text)]
    assert sorted(path.name for path, text in SOURCES.items() if ".defjvp" in text) == [
        "backward_pass.py",
        "custom_rules.py",
    ]
