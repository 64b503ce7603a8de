"""With an llvmlite that is missing, old or broken, XLA runs by default and the kernel says why."""

import functools
import os
import pathlib
import subprocess
import sys
import tomllib

import jax
import llvmlite
import pytest
from llvmlite import binding
from support import assert_same_bits, normal, random_params

import jaxrnn as rnn
from jaxrnn._kernel import machine

NEEDED = "the kernel needs llvmlite 0.45 or later, but "
HINT = 'pip install ".[kernel]"'


@pytest.fixture
def fresh_llvm(monkeypatch):
    """Forgets that llvmlite has loaded. The real caches come back after the test."""
    for name in "why_unavailable", "_llvm", "host", "_target", "_permanent":
        monkeypatch.setattr(machine, name, functools.cache(getattr(machine, name).__wrapped__))


@pytest.mark.parametrize(
    "function",
    [
        "initialize_native_target",
        "check_jit_execution",
        "get_host_cpu_features",
        "parse_assembly",
        "create_new_module_pass_manager",
        "create_mcjit_compiler",
    ],
)
def test_a_failure_at_any_stage_of_compiling_is_reported(function, fresh_llvm, monkeypatch):
    def fail(*_):
        raise RuntimeError("broken")

    monkeypatch.setattr(binding, function, fail)
    cause = f"llvmlite {llvmlite.__version__} failed to load (RuntimeError: broken)"
    assert machine.why_unavailable().startswith(NEEDED + cause)


@pytest.mark.parametrize(
    ("version", "is_accepted"),
    [("0.9.0", False), ("0.44.0", False), ("0.45.0rc1", True), ("1.0", True), ("0+unknown", True)],
)
def test_versions_compare_as_numbers(version, is_accepted, fresh_llvm, monkeypatch):
    monkeypatch.setattr(llvmlite, "__version__", version)
    assert (machine.why_unavailable() is None) == is_accepted


def test_the_extra_asks_for_the_version_that_is_checked():
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirement = "llvmlite>={}.{}".format(*machine.MIN_LLVMLITE)
    assert requirement in project["project"]["optional-dependencies"]["kernel"]


def test_an_old_llvmlite_leaves_an_lstm_to_xla(fresh_llvm, monkeypatch, request):
    monkeypatch.setattr(llvmlite, "__version__", "0.44.0")
    jax.clear_caches()  # `apply` would reuse what was compiled with the real version
    request.addfinalizer(jax.clear_caches)
    model, xs = rnn.LSTM(8), normal(5, 3, 4)
    params = random_params(model, xs)

    def loss(params, backend):
        return rnn.apply(model, params, xs, lengths=[5, 2, 0], backend=backend)[1].sum()

    for function in loss, jax.grad(loss):
        assert_same_bits(function(params, None), function(params, "xla"))
        with pytest.raises(ValueError, match=NEEDED + r"found llvmlite 0\.44\.0"):
            function(params, "kernel")


SCRIPT = """
import jax, numpy, jaxrnn as rnn
model, xs = rnn.LSTM(16), numpy.linspace(0, 1, 60, dtype="f4").reshape(5, 4, 3)
params = rnn.init(model, jax.random.key(0), xs)
def results(backend):
    loss = lambda p: rnn.apply(model, p, xs, lengths=[5, 1, 0, 3], backend=backend)[1].sum()
    return loss(params).item(), jax.jit(jax.grad(loss))(params)["w_h"].tolist()
assert results(None) == results("xla")
try:
    results("kernel")
except ValueError as error:
    print(error)
"""
# The files of a stand-in package, and the cause that the error must give.
INSTALLATIONS = {
    "missing": (
        {"__init__.py": "raise ModuleNotFoundError('no llvmlite')"},
        "llvmlite failed to load (ModuleNotFoundError: no llvmlite)",
    ),
    "no_shared_library": (
        {
            "__init__.py": "__version__ = '0.46.0'",
            "binding.py": "import ctypes; ctypes.CDLL(__file__ + '.so')",
        },
        "llvmlite 0.46.0 failed to load (OSError: ",
    ),
    "damaged_file": ({"__init__.py": "def ("}, "llvmlite failed to load (SyntaxError: "),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTALLATIONS)
def test_an_llvmlite_that_cannot_load_leaves_an_lstm_to_xla(name, tmp_path):
    files, cause = INSTALLATIONS[name]
    (tmp_path / "llvmlite").mkdir()
    for file, text in files.items():
        (tmp_path / "llvmlite" / file).write_text(text)
    path = os.pathsep.join([str(tmp_path), str(pathlib.Path(rnn.__file__).parents[1])])
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert NEEDED + cause in result.stdout
    assert HINT in result.stdout
