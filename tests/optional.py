"""Packages and programs that only some tests need."""

import importlib
import os
import shutil

import pytest


def require(module):
    """An optional package. CI installs them all, and there a missing one is a failure."""
    if os.environ.get("JAXRNN_REQUIRE_ALL"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def require_program(name):
    """The path of an optional program, such as a cross compiler. CI installs them all."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("JAXRNN_REQUIRE_ALL") else pytest.skip)(f"it needs {name}")
