"""Random data, comparisons, and the models and transforms that many tests share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn as rnn
from jaxrnn._loop.backend import Target
from jaxrnn.storage._names import LAYERS

KEY = jax.random.key(0)
WIDTH = 3  # of every model's input


def cells_missing_from(cases):
    """The public cells that no case names. Each takes its size as its first argument."""
    kinds = {name: kind for name, kind in LAYERS.items() if issubclass(kind, rnn.Cell)}
    del kinds["Pool"], kinds["SkipMasked"]  # which have no size
    return {name.lower(): kind for name, kind in kinds.items() if f"{name}(" not in repr(cases)}


CELLS = {
    "lstm": rnn.LSTM(4),
    "lstm_options": rnn.LSTM(4, peepholes=True, projection_size=2, cell_clip=0.8, layer_norm=True),
    "gru": rnn.GRU(4),
    "gru_reset_before": rnn.GRU(4, reset_after=False),
    "elman": rnn.Elman(4),
    "zoneout": rnn.Zoneout(rnn.LSTM(4), 0.25),
    "min_gru": rnn.MinGRU(4, method="parallel"),
    "min_lstm": rnn.MinLSTM(4),
    "lru": rnn.LRU(4, method="parallel"),
    "slstm": rnn.SLSTM(4, num_heads=2),
    "rglru": rnn.RGLRU(4, num_heads=2),
}
MEMORIES = {
    "gated_delta_net": rnn.GatedDeltaNet(2, 3, 2, conv_size=3, num_key_heads=1),
    "mamba2": rnn.Mamba2(4, 2, 3, num_groups=2, conv_size=2, bias=True),
    "mlstm": rnn.MLSTM(2, 2, 3),
}


def as_image(cell, width, size):
    """A `ConvLSTM` over one axis of features, from `width` of them to `size`."""
    shapes = [rnn.graph.Reshape(shape) for shape in ((width, 1), (size,))]
    return rnn.Stack([rnn.Dense(width), shapes[0], cell, shapes[1]])


WINDOWS = {
    "conv": rnn.Stack([rnn.Conv1D(4, 2, dilation=2, activation="silu"), rnn.RMSNorm()]),
    "conv_lstm": as_image(rnn.ConvLSTM(2, (2,)), WIDTH, 2 * WIDTH),
}
NEW_CELLS = cells_missing_from(CELLS | WINDOWS)  # they get every test, with their default options
CELLS |= {name: kind(4) for name, kind in NEW_CELLS.items()}
CAUSAL = (
    CELLS
    | MEMORIES
    | WINDOWS
    | {
        "dense": rnn.Dense(4, activation="tanh"),
        "layer_norm": rnn.LayerNorm(epsilon=0.1),
        "stack": rnn.Stack(
            [rnn.Residual(rnn.GRU(WIDTH)), rnn.Dropout(0.5), rnn.LSTM(2), rnn.Dense(2)]
        ),
        "graph": rnn.Graph(
            {
                "both": (rnn.graph.Concatenate(), "gated", "again"),
                "first": (rnn.GRU(WIDTH), "input"),
                "again": ("first", "first"),
                "parts": (rnn.graph.Split([1, 2]), "first"),
                "gated": (rnn.graph.Multiply(), "parts[0]", "parts[1]"),
            },
            output="both",
        ),
    }
)
MODELS = CAUSAL | {
    "reverse": rnn.Reverse(rnn.GRU(4)),
    "linear_both_ways": rnn.Bidirectional(rnn.LRU(2), rnn.MinLSTM(2, method="parallel")),
    "two_bidirectional": rnn.Stack([rnn.Bidirectional(rnn.LSTM(2)), rnn.Bidirectional(rnn.GRU(2))]),
}


def each(name, cases, *, quick=None, scope=None):
    """Runs a test on each case. If `quick` names some of them, the others are marked as slow."""
    quick = cases if quick is None else {label: cases[label] for label in quick}
    listed = [
        pytest.param(case, id=label, marks=() if label in quick else pytest.mark.slow)
        for label, case in cases.items()
    ]
    return pytest.mark.parametrize(name, listed, scope=scope)


def default_float():
    return jax.dtypes.canonicalize_dtype(np.float64)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(default_float())


def randomized(tree, seed=0, scale=0.5):
    """Random values in the shapes and dtypes of `tree`. Zero biases would hide mistakes."""
    rng = np.random.default_rng(seed)

    def draw(like):
        values = rng.normal(0, scale, like.shape)
        if jnp.issubdtype(like.dtype, jnp.complexfloating):
            values = values + 1j * rng.normal(0, scale, like.shape)
        return jax.device_put(values.astype(like.dtype))  # `jnp.asarray` compiles for each shape

    def valid(part):  # an sLSTM's normalizer is a sum of positive weights
        return part._replace(n=1 + abs(part.n)) if is_slstm_state(part) else part

    return jax.tree.map(valid, jax.tree.map(draw, tree), is_leaf=is_slstm_state)


def is_slstm_state(value):
    return isinstance(value, rnn.SLSTMState)


def random_params(model, xs, seed=0, dtype=None, **options):
    dtype = dtype or default_float()
    shapes = jax.eval_shape(lambda: rnn.init(model, KEY, xs, dtype=dtype, **options))
    return randomized(shapes, seed)


def random_state(model, params, xs, seed=1):
    x = np.zeros(xs.shape[1:], xs.dtype)
    return randomized(jax.eval_shape(rnn.initial_state, model, params, x), seed)


def score(tree):
    """A nonlinear scalar in which every entry counts differently."""
    total = 0.0
    for leaf in jax.tree.leaves(tree):
        leaf = leaf.real + 2 * leaf.imag if jnp.iscomplexobj(leaf) else leaf
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            phases = (np.arange(leaf.size) % (2 * np.pi)).reshape(leaf.shape).astype(leaf.dtype)
            total += jnp.sin(leaf + phases).sum().astype(default_float())
    return total


def with_gradient(function, *arguments):
    """The function's results, and the gradient of their score for every argument."""

    def scored(arguments):
        results = function(*arguments)
        return score(results), results

    gradients, results = jax.jit(jax.grad(scored, has_aux=True))(arguments)
    return results, gradients


def assert_close(actual, expected, tolerance=None):
    """By default to 1e-10 in float64 and 2e-5 in float32. NaN is close to nothing."""
    tolerance = tolerance or (1e-10 if default_float() == jnp.float64 else 2e-5)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        where = jax.tree_util.keystr(path)
        assert np.shape(a) == np.shape(b), where
        a, b = (np.asarray(v).astype(np.complex128) for v in (a, b))
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=where)


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_finite(tree):
    assert all(
        np.isfinite(np.asarray(leaf).astype(complex)).all() for leaf in jax.tree.leaves(tree)
    )


def assert_zero(tree):
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(tree))


def _several(tree):
    return jax.tree.map(lambda a: jnp.stack([a, -0.5 * a, 0.7 * a, 0.1 - a]), tree)


def _loss(f):
    return lambda p, x: score(f(p, x))


def _grad(f):
    return jax.grad(_loss(f), (0, 1))


def _jvp(f):
    return lambda p, x: jax.jvp(f, (p, x), jax.tree.map(jnp.cos, (p, x)))


def _over_params(f):
    return lambda p, x: jax.vmap(f, (0, None))(_several(p), x)


def _over_inputs(f):
    return lambda p, x: jax.vmap(f, (None, 0))(p, _several(x))


def _in_scan(f):
    return lambda p, x: jax.lax.map(lambda x: f(p, x), _several(x))


def _hessian(f):
    def along_two_directions(p, x):
        def loss(a):
            return _loss(f)(
                *jax.tree.map(lambda v: a[0].astype(v.dtype) * v + a[1].astype(v.dtype), (p, x))
            )

        return jax.hessian(loss)(jnp.array([0.9, 0.1]))

    return along_two_directions


def _linearized(f):
    def both_ways(p, x):
        _, push = jax.linearize(_loss(f), p, x)
        return push(p, x), jax.linear_transpose(push, p, x)(jnp.ones(()))

    return both_ways


def exported(f):
    return lambda p, x: jax.export.export(jax.jit(f), platforms=["cpu", "cuda", "tpu"])(p, x).call(
        p, x
    )


# Each maps a function of (params, inputs) to another.
TRANSFORMS = {
    "grad": _grad,
    "grad_of_params": lambda f: jax.grad(_loss(f)),
    "grad_of_inputs": lambda f: jax.grad(_loss(f), 1),
    "grad(jit)": lambda f: _grad(jax.jit(f)),
    "jvp": _jvp,
    "linearize": _linearized,
    "jacrev": lambda f: jax.jacrev(lambda p, x: jnp.stack([s := _loss(f)(p, x), s**2 / 100])),
    "vmap_params": _over_params,
    "vmap_inputs": _over_inputs,
    "vmap_params(grad)": lambda f: _over_params(_grad(f)),
    "vmap_inputs(grad)": lambda f: _over_inputs(_grad(f)),
    "grad(vmap_params)": lambda f: _grad(_over_params(f)),
    "grad(vmap_inputs)": lambda f: _grad(_over_inputs(f)),
    "hessian": _hessian,
    "grad(grad)": lambda f: _grad(_grad(f)),
    "grad(vmap(grad))": lambda f: _grad(_over_inputs(_grad(f))),
    "grad(jvp)": lambda f: _grad(_jvp(f)),
    "jvp(jvp)": lambda f: _jvp(_jvp(f)),
    "vmap(jvp)": lambda f: _over_params(_jvp(f)),
    "grad(checkpoint)": lambda f: _grad(jax.checkpoint(f)),
    "grad(scan)": lambda f: _grad(_in_scan(f)),
    "grad(grad(scan))": lambda f: _grad(_grad(_in_scan(f))),
    "export(grad)": lambda f: exported(_grad(f)),
}


def as_if_on_an_accelerator(on_cpu, *others):
    """In the place of `lowering.Target`, it gives the CPU an accelerator's strategies."""
    return Target(False, *others)
