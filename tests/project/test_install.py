"""The project as a user installs it: in a new environment, away from the checkout."""

import pathlib
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from test_docs import snippets

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "jaxrnn", folder / "jaxrnn", ignore=shutil.ignore_patterns("*.pyc"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder)
    return folder


def from_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # which makes the wheel from the sdist
    return next(source.glob("dist/*.whl"))


def from_git(source):
    author = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in "init", "add jaxrnn pyproject.toml README.md", "commit -m source":
        run("git", *author, *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_the_installed_package_trains_the_readmes_model(package, source, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package(source),
        cwd=tmp_path)  # fmt: skip
    # Borrowing the dependencies saves downloading them again. They come after the new package.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    export = "rnn.compile(rnn.Pool(), {}, xs).export('.', 'pool', target='wasm32')"
    script = "\n".join([*snippets("README.md"), export, "print(rnn.__file__)"])
    installed = pathlib.Path(run(python, "-c", script, cwd=tmp_path).splitlines()[-1]).parent
    assert installed == site / "jaxrnn"
    files = [{p.relative_to(f) for p in f.rglob("*.py")} for f in (installed, ROOT / "jaxrnn")]
    assert files[0] == files[1]
    assert (installed / "py.typed").exists() and (tmp_path / "pool.o").exists()
