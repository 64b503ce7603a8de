"""Every vector width that this machine can run."""

import jax
import pytest
from compiled_models import MACHINES

from jaxrnn._kernel import machine


@pytest.fixture(params=MACHINES, ids=lambda m: f"{m.lanes}_lanes")
def each_width(request, monkeypatch):
    """For code that traces its loop afresh: `apply` would remember another width's kernel."""
    monkeypatch.setattr(machine, "host", lambda: request.param)
    yield
    jax.effects_barrier()
