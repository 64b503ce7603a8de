"""`compile`, and the compiled model that it returns."""

import contextlib
import os
from typing import Any

import jax
import numpy as np

from jaxrnn._core.arrays import ArrayLike, PyTree, Shape
from jaxrnn._core.checks import as_arrays, is_traced
from jaxrnn._inference.graph import Refusal, typed
from jaxrnn._inference.tracing import Tracer
from jaxrnn._kernel import machine
from jaxrnn._kernel.weights import Weights, aligned_copy
from jaxrnn._model import Layer
from jaxrnn._model.calls import checked_inputs
from jaxrnn._model.functions import apply
from jaxrnn.compiled import _export, _steps
from jaxrnn.compiled._arguments import Arguments, Inputs, compiled_dtype
from jaxrnn.compiled._sequences import Sequences
from jaxrnn.compiled._states import State, States


def compile(
    model: Layer,
    params: PyTree,
    xs: PyTree,
    *,
    weights: str | None = None,
    time_major: bool | None = None,
) -> "Compiled":
    """Compiles a trained model for inference on this CPU, with NumPy's arrays in and out.

    The result holds a copy of the params. It computes what `apply` does without a key, for any
    number of steps and rows, and never compiles again. It needs llvmlite.

    Args:
        model: any layer. One that cannot be compiled raises a `ValueError` that names it.
        params: its params. Those in half precision are widened to float32.
        xs: an example input, as for `init`. Only its feature shapes and its dtype matter.
        weights: "int8" runs the large matmuls on 8-bit integers, and needs no calibration data:
            `x @ w` becomes `round(x / s) @ round(w / t) * s * t`, with a scale `t` for each column
            of `w`, and a scale `s` for each step and row. All else stays in float32.
        time_major: as for `apply`. It holds for the example and for every call.

    Examples:
        >>> model, xs = rnn.Stack([rnn.GRU(8), rnn.Dense(2)]), jnp.ones((5, 4, 3))
        >>> params = rnn.init(model, jax.random.key(0), xs)
        >>> state, ys = rnn.compile(model, params, xs).apply(xs[:3])
        >>> ys.shape, bool(jnp.allclose(ys, rnn.apply(model, params, xs[:3])[1], atol=1e-6))
        ((3, 4, 2), True)
    """
    if not (weights is None or (isinstance(weights, str) and weights == "int8")):
        raise ValueError(f"weights must be 'int8' or None, but is {weights!r}")
    if reason := machine.why_unavailable():
        raise ImportError(reason)
    (xs, layout), params = checked_inputs(model, xs, None, time_major), as_arrays(params, "params")
    if any(map(is_traced, jax.tree.leaves(params))):
        raise ValueError(
            "compile needs the values of params, so call it outside jit, vmap and grad"
        )
    rank = 1 + len(layout.batch_shape)
    x = jax.tree.map(lambda leaf: typed(leaf.shape[rank:], compiled_dtype(leaf.dtype)), xs)
    if time_major is None:  # a later call may have batch axes, even if the example has none
        checked_inputs(model, jax.tree.map(lambda x: x[:, None], xs), rank, None)
    params = jax.tree.map(lambda p: aligned_copy(np.asarray(p, compiled_dtype(p.dtype))), params)
    try:
        return Compiled(
            Tracer(model, params, x), weights == "int8", time_major is None or bool(time_major)
        )
    except Exception as error:
        failure = error.by("compile") if isinstance(error, Refusal) else error
    # If `apply` fails too, its error is the one that names the cause.
    jax.eval_shape(lambda: apply(model, params, xs, time_major=time_major))
    raise failure


class Compiled:
    """What `compile` returns. Its code is freed with it.

    Its methods take what the functions of the same names take, and return NumPy's arrays. The axes
    before the example's features are time and any number of batch axes. A state is None, for the
    initial one, or what this object has returned for the same batch axes.

    A call releases the GIL, and uses several cores if it is long enough. Any number of threads may
    call at once, and so may a forked process.

    Examples:
        >>> model, xs = rnn.LSTM(8), jnp.ones((5, 3))
        >>> compiled = rnn.compile(model, rnn.init(model, jax.random.key(0), xs), xs)
        >>> state = None
        >>> for x in xs:
        ...     state, y = compiled.step(state, x)
        >>> bool(jnp.allclose(y, compiled.last_output(xs), atol=1e-6))
        True
    """

    def __init__(self, _tracer: Tracer, _uses_int8: bool, _time_major: bool):
        self._tracer, self._uses_int8 = _tracer, _uses_int8
        library, weights = machine.Library(), Weights(machine.host(), _uses_int8)
        self._states = States(jax.tree.leaves(_tracer.initial_state))
        self._sequences = sequences = Sequences(_tracer, weights, library)
        self._inputs = Inputs(_tracer.x, _time_major, sequences.input_checks)
        self._steps: Any = None
        if _steps.suits(_tracer, sequences):
            with contextlib.suppress(Refusal):  # what needs NumPy still runs as a sequence
                self._steps = _steps.Steps(_tracer, sequences, self._states, weights, library)
        self._checked_steps: dict[Shape, Any] = {}

    def apply(
        self,
        xs: PyTree,
        *,
        state: State | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[State, PyTree]:
        """Runs whole sequences `[T, *batch, features]`, and returns `(state, ys)`."""
        return self._run(self._inputs.checked(xs, True, lengths, mask, reset), state)

    def last_output(
        self,
        xs: PyTree,
        *,
        state: State | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> PyTree:
        """Returns each row's output once it has read its whole sequence, `[*batch, features]`."""
        call = self._inputs.checked(xs, True, lengths, mask)
        arrays = self._states.arrays(self._states.records(state, call.axes.batch))
        found, axes = self._sequences.last_output(call, arrays), call.axes._replace(time_axis=None)
        return self._sequences.structure.unflatten([axes.from_rows(y[None]) for y in found])

    def step(self, state: State | None, x: PyTree) -> tuple[State, PyTree]:
        """Runs one step `[*batch, features]`, and returns `(state, y)`. None starts a stream."""
        # A call just like one that has passed the checks needs only a few comparisons.
        known = type(x) is np.ndarray and self._checked_steps.get(x.shape)
        if known and type(state) is State:
            x_dtype, batch, num_rows, y_shape, y_dtype = known
            states, records = self._states, state._records
            is_same = x.dtype == x_dtype and state._owner == states.owner and records.shape == batch
            if is_same and x.flags.c_contiguous:
                y, new = np.empty(y_shape, y_dtype), np.empty(batch, states.dtype)
                if self._steps.function(records, new, x, y, num_rows, 1):
                    raise MemoryError
                return State(states.owner, new), y

        if self._sequences.why_no_step:
            raise ValueError(self._sequences.why_no_step)
        state, y = self._run(call := self._inputs.checked(x, False), state)
        is_plain = type(x) is type(y) is np.ndarray and not self._sequences.input_checks
        if is_plain and self._steps and self._steps.takes(call):
            xs, batch = call.xs[0], call.axes.batch
            self._checked_steps[x.shape] = xs.dtype, batch, xs.shape[1], y.shape, y.dtype
        return state, y

    def export(
        self, folder: str | os.PathLike[str], name: str, *, target: str | None = None
    ) -> None:
        """Writes `name.h` and `name.o`, with which a C or C++ program runs the model's `step`.

        The object holds the weights. It allocates nothing, and needs only libc and libm.

        Args:
            folder: where to write them. It is made if it does not exist.
            name: a C identifier, with which the functions and the macros start.
            target: an LLVM triple, optionally with a colon and a CPU, such as
                "aarch64-linux-gnu", "wasm32" or "thumbv7em-none-eabihf:cortex-m4". By default
                it is this machine, with all the instructions that its CPU has.
        """
        sequences = self._sequences
        if sequences.why_no_step:
            raise ValueError(f"export takes a model that runs by step, but {sequences.why_no_step}")
        y = sequences.structure.unflatten([typed(t.shape[2:], t.dtype) for t in sequences.y_types])
        _export.export(self._tracer, y, self._states, self._uses_int8, folder, name, target)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a compiled model is machine code for this process, and cannot be pickled or copied: "
            "send the model and its params, and call compile there"
        )

    def _run(self, call: Arguments, state: State | None) -> tuple[State, PyTree]:
        records = self._states.records(state, batch := call.axes.batch)
        if self._steps and self._steps.takes(call):
            state, *ys = self._steps(call, records, batch)
        else:
            arrays, ys = self._sequences.apply(call, self._states.arrays(records))
            state = self._states.state(batch, arrays)
        return state, self._sequences.structure.unflatten(map(call.axes.from_rows, ys))
