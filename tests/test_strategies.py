"""Each choice in the tuned loop, forced both ways, against the plain loop."""

import functools

import jax
import jax.numpy as jnp
import jaxlib
import pytest
from steps import STEPS, comparable
from support import TRANSFORMS, assert_close, each, with_gradient

from jaxrnn._loop import lowering, strategy

pytestmark = pytest.mark.usefixtures("x64")


def in_blocks(p, h, x):
    """Cuts its products into gates, by `split` and by slicing."""
    z = x @ jnp.hstack([p["a"], p["b"]]) + h @ jnp.hstack([p["c"], p["d"]])
    q = x @ jnp.hstack([p["d"], p["a"]])
    gate, candidate = jnp.split(z, 2, axis=-1)
    h = jax.nn.sigmoid(gate + q[:, 1:5]) * jnp.tanh(candidate + q[:, 4:]) + h / 2
    return h, h


def always(value):
    return lambda *_, **__: value


def as_if_on_an_accelerator(lone_cpu, **others):
    return strategy.Target(False, **others)


# At these sizes the default is one tile, joined products, and weights on the right.
CHOICES = {
    "default": {},
    "short_tiles": {"tile_size": always(2)},
    "divided_products": {"joins_products": always(False), "puts_weights_left": always(True)},
    "accelerator": {"tile_size": always(3), "Target": as_if_on_an_accelerator},
    "one_kernel": {"tile_size": always(2), "batch": 1},
}


@pytest.fixture(params=CHOICES)
def forced(request, monkeypatch):
    choices = dict(CHOICES[request.param])
    batch = choices.pop("batch", 3)
    for name, replacement in choices.items():
        monkeypatch.setattr(lowering if name == "Target" else strategy, name, replacement)
    return functools.partial(comparable, batch=batch)


@functools.cache
def expected(transform, batch):
    _, plain, arguments = comparable(in_blocks, batch=batch)
    return jax.jit(transform(plain))(*arguments)


@each("transform", TRANSFORMS)
def test_under_every_transform(forced, transform):
    ours, _, arguments = forced(in_blocks)
    assert_close(jax.jit(transform(ours))(*arguments), expected(transform, **forced.keywords))


@each("step", STEPS)
def test_on_every_step(forced, step):
    ours, plain, arguments = forced(step, reverse=True)
    assert_close(with_gradient(ours, *arguments), with_gradient(plain, *arguments))


@pytest.mark.skipif(not jaxlib.__version__.startswith("0.10."), reason="XLA marks loops itself")
@pytest.mark.parametrize(
    ("step", "batch", "is_marked"),
    [(in_blocks, 1, True), (in_blocks, 2, False), (STEPS["convolution"], 1, False)],
)
def test_only_simple_loops_on_one_row_become_one_kernel(step, batch, is_marked):
    ours, _, arguments = comparable(step, batch=batch)
    program = jax.jit(TRANSFORMS["grad"](ours)).lower(*arguments).as_text()
    assert ("xla_cpu_small_call" in program) == is_marked
