"""Finds a summary's figures by tracing the model on shapes alone."""

import collections
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrnn._core.arrays import DType, PyTree, is_inexact
from jaxrnn._core.checks import as_arrays
from jaxrnn._core.optimizers import as_optimizer
from jaxrnn._loop import loops_in
from jaxrnn._model import Context, Layer, Wiring, functions, sublayers
from jaxrnn._model.calls import begin, checked_call, run_model
from jaxrnn._model.context import Interceptor
from jaxrnn._model.wiring import edges
from jaxrnn.stack import Reverse
from jaxrnn.summaries.report import Memory, Summary
from jaxrnn.summaries.rows import Loop, Row, inner_wiring

_SCOPE = "jaxrnn.summary."  # with a number, it names the layer that an equation belongs to


def summary(
    model: Layer,
    xs: PyTree,
    *,
    optimizer: optax.GradientTransformation | None = None,
    memory: bool = False,
    constants: PyTree = None,
    dtype: DType = jnp.float32,
    time_major: bool | None = None,
    batch_rank: int | None = None,
) -> Summary:
    """Describes each layer of `model`, and totals its params. It allocates no weights.

    It also says which back end each loop gets, and why not the kernel, without compiling anything.

    Args:
        model: any layer.
        xs: an example input, as for `apply`. A `jax.ShapeDtypeStruct` may stand for each array.
        optimizer: the optax optimizer whose state to count.
        memory: also compile the model for the default device, and report what XLA would allocate
            for inference and for a training step.
        constants: as for `init`.
        dtype: as for `init`.
        time_major: as for `apply`.
        batch_rank: as for `apply`.

    Returns:
        A `Summary`, which prints as a table, shows as HTML in a notebook, and has `to_dot()`.

    Examples:
        >>> model = rnn.Stack({"rnn": rnn.GRU(8), "head": rnn.Dense(2)})
        >>> print(rnn.summary(model, jnp.ones((5, 4, 3))))
        Label  Layer     Sources  Output     State   Params
        -----  --------  -------  ---------  ------  ------
        rnn    GRU(8)    input    [5, 4, 8]  [4, 8]     296
        head   Dense(2)  rnn      [5, 4, 2]              18
        <BLANKLINE>
        Input        [5, 4, 3]
        Params       314 (1.3 kB)
        Gradients    1.3 kB
        Loop of rnn  forward and gradient: kernel
    """
    optimizer = None if optimizer is None else as_optimizer(optimizer)
    axes: dict[str, Any] = {"time_major": time_major, "batch_rank": batch_rank}
    xs, constants = _described(xs, "xs"), _described(constants, "constants")
    seen: dict[tuple[str, ...], tuple[PyTree, PyTree]] = {}

    def observe(state: PyTree, ys: PyTree, ctx: Context) -> None:
        seen[ctx._path] = _shapes((ctx._layout.from_time_major(ys), state))

    paths: list[tuple[str, ...]] = []

    def in_scope(layer: Layer, params: PyTree, state: PyTree, xs: PyTree, ctx: Context) -> PyTree:
        paths.append(ctx._path)
        with jax.named_scope(f"{_SCOPE}{len(paths) - 1}"):
            return layer.apply(params, state, xs, ctx)

    def build(xs: PyTree, constants: PyTree) -> PyTree:
        key = jax.random.key(0)
        return functions.init(model, key, xs, constants=constants, dtype=dtype, **axes)

    def run(params: PyTree, xs: PyTree, constants: PyTree) -> PyTree:
        key = jax.random.key(0)  # for a layer that is always random
        layout, call = checked_call(model, params, xs, constants=constants, key=key, **axes)
        state, xs, ctx = begin(model, layout, call)
        run_model(
            model, params, state, xs, ctx.replace(_interceptor=Interceptor(in_scope, observe))
        )

    params = jax.eval_shape(build, xs, constants)
    jaxpr = jax.make_jaxpr(run)(params, xs, constants).jaxpr
    is_param = [i < len(jax.tree.leaves(params)) for i in range(len(jaxpr.invars))]
    loops: dict[tuple[str, ...], tuple[Loop, ...]] = collections.defaultdict(tuple)
    for scopes, forward, gradient in loops_in(jaxpr, is_param):
        if numbers := re.findall(rf"{_SCOPE}(\d+)", scopes):
            loops[paths[int(numbers[-1])]] += (Loop(forward, gradient),)
    opt_state = None if optimizer is None else jax.eval_shape(optimizer.init, params)
    rows = [
        Row(
            path,
            layer,
            sources,
            *seen.get(path, ((), ())),
            _count(params, path),
            shares,
            loops[path],
        )
        for path, (layer, sources, shares) in _entries(model).items()
    ]
    inference = training = None
    if memory:
        predict: Any = functools.partial(functions.apply, model, **axes)
        inference = _compiled(lambda p, xs, c: predict(p, xs, constants=c), params, xs, constants)
        train = functools.partial(_train, predict, optimizer)
        training = _compiled(train, params, opt_state, xs, constants, donated=2 * bool(optimizer))
    return Summary(
        rows=tuple(rows),
        inputs=xs,
        num_params=rows[0].num_params,
        param_bytes=_bytes(params),
        gradient_bytes=_bytes([p for p in jax.tree.leaves(params) if is_inexact(p)]),
        optimizer_bytes=None if optimizer is None else _bytes(opt_state),
        inference_memory=inference,
        training_memory=training,
    )


def _entries(model: Layer) -> dict[tuple[str, ...], tuple[Layer, tuple[str, ...], str | None]]:
    """For each path: the outermost layer there, its sources, and whose weights it shares."""
    found: dict[tuple[str, ...], Any] = {}
    waiting: dict[tuple[str, ...], Any] = {(): (model, (), None)}
    for sub in sublayers(model):
        if sub.path not in found:
            found[sub.path] = waiting.pop(sub.path)
            wiring = inner_wiring(sub.layer) or Wiring({}, None)
            for (label, node), into in zip(wiring.nodes.items(), edges(wiring).values()):  # noqa: B905
                layer = Reverse(node.layer) if node.reverse else node.layer
                sources = tuple(edge.source for edge in into)
                waiting[*sub.path, label] = layer, sources, node.shares
    return found


def _train(
    predict: Any, optimizer: Any, params: PyTree, opt_state: PyTree, xs: PyTree, constants: PyTree
) -> PyTree:
    def loss(params: PyTree) -> Any:
        _, ys = predict(params, xs, constants=constants, key=jax.random.key(0))
        squares = (jnp.square(abs(y).astype("float32")).mean() for y in jax.tree.leaves(ys))
        return sum(squares, jnp.float32(0))

    gradients = jax.grad(loss, allow_int=True)(params)
    if optimizer is None:
        return gradients
    updates, opt_state = optimizer.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def _compiled(function: Any, *arguments: PyTree, donated: int = 0) -> Memory:
    lowered = jax.jit(function, donate_argnums=tuple(range(donated))).lower(*arguments)
    found: Any = lowered.compile().memory_analysis()
    return Memory(
        argument_bytes=found.argument_size_in_bytes,
        output_bytes=found.output_size_in_bytes - found.alias_size_in_bytes,
        temporary_bytes=found.temp_size_in_bytes,
    )


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _count(params: PyTree, path: tuple[str, ...]) -> int:
    for label in path:
        params = params.get(label, {})
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _described(tree: PyTree, name: str) -> PyTree:
    def as_jax_takes_it(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    arrays = as_arrays(tree, name, keep=(jax.Array, jax.ShapeDtypeStruct))
    return jax.tree.map(as_jax_takes_it, arrays)
