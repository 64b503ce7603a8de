"""Packages that only some tests need."""

import importlib
import os

import pytest


def require(module):
    """An optional package. CI installs them all, and there a missing one is a failure."""
    if os.environ.get("JAXRNN_REQUIRE_ALL"):
        return importlib.import_module(module)
    return pytest.importorskip(module)
