"""What the layers should compute, written without the library's arithmetic or its loop.

`numpy_apply` runs each row alone, on its real steps only, so it needs no masking. `plain_apply` is
a batched `lax.scan`, which JAX can differentiate.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxrnn as rnn


def activate(xp, name, x):
    if name == "sigmoid":
        return 0.5 + 0.5 * xp.tanh(x / 2)
    if name == "soft_sign":
        return x / (1 + abs(x))
    if name == "relu":
        return xp.where(x > 0, x, 0)
    if isinstance(name, tuple) and name[0] == "hard_sigmoid":
        return xp.clip(name[1] * x + name[2], 0, 1)
    return {"tanh": xp.tanh, None: lambda x: x}[name](x)


def standardize(xp, x):
    return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def lstm_step(xp, layer, p, state, x):
    h, c = state
    blocks = xp.split(x @ p["w_x"] + h @ p["w_h"], 4, -1)
    if layer.layer_norm:
        gains = xp.split(p["ln_gates"], 4)
        blocks = [standardize(xp, z) * gain for z, gain in zip(blocks, gains, strict=True)]
    if layer.bias:
        blocks = [z + b for z, b in zip(blocks, xp.split(p["b"], 4), strict=True)]
    i, f, g, o = blocks
    names = layer.gate_activations
    i = activate(xp, names[0], i + p.get("p_i", 0) * c)
    f = activate(xp, names[1], f + p.get("p_f", 0) * c)
    c = f * c + i * activate(xp, names[2], g + p.get("p_g", 0) * c)
    if layer.cell_clip:
        c = xp.clip(c, -layer.cell_clip, layer.cell_clip)
    shown = standardize(xp, c) * p["ln_c"] if layer.layer_norm else c
    o = activate(xp, names[3], o + p.get("p_o", 0) * c)
    h = o * activate(xp, layer.output_activation, shown)
    h = h @ p["w_p"] if layer.projection_size else h
    return rnn.LSTMState(h, c), h


def gru_step(xp, layer, p, h, x):
    p_r, p_z, p_n = xp.split(x @ p["w_x"] + p.get("b", 0), 3, -1)
    w_r, w_z, w_n = xp.split(p["w_h"], 3, -1)
    r = activate(xp, layer.gate_activation, p_r + h @ w_r)
    z = activate(xp, layer.gate_activation, p_z + h @ w_z)
    recurrent = r * (h @ w_n + p.get("b_n", 0)) if layer.reset_after else (r * h) @ w_n
    h = z * h + (1 - z) * activate(xp, layer.activation, p_n + recurrent)
    return h, h


def affine_blocks(xp, p, x, count):
    return xp.split(x @ p["w_x"] + p.get("b", 0), count, -1)


def lru_step(xp, p, h, x):
    with jax.numpy_dtype_promotion("standard"):
        eigenvalues = xp.exp(-xp.exp(p["nu_log"]) + 1j * xp.exp(p["theta_log"]))
        h = eigenvalues * h + xp.exp(p["gamma_log"]) * (x @ (p["b_re"] + 1j * p["b_im"]))
        return h, (h @ (p["c_re"] + 1j * p["c_im"])).real + p["d"] * x


def slstm_step(xp, layer, p, state, x):
    """Without the stabiliser, which only scales the state that is handed on."""
    heads = xp.split(state.h, layer.num_heads, -1)
    columns = xp.split(p["w_h"], 4 * layer.num_heads, -1)
    recurrent = [heads[k % layer.num_heads] @ block for k, block in enumerate(columns)]
    i, f, g, o = xp.split(x @ p["w_x"] + xp.concatenate(recurrent, -1) + p.get("b", 0), 4, -1)
    kept = xp.where(state.n == 0, 0, activate(xp, "sigmoid", f) * xp.exp(state.m))
    c, n = kept * state.c + xp.exp(i) * xp.tanh(g), kept * state.n + xp.exp(i)
    h, scale = activate(xp, "sigmoid", o) * c / n, xp.maximum(kept, xp.exp(i))
    return rnn.SLSTMState(h, c / scale, n / scale, xp.log(scale)), h


def one_step(xp, layer, p, state, x):
    match layer:
        case rnn.LSTM():
            return lstm_step(xp, layer, p, state, x)
        case rnn.GRU():
            return gru_step(xp, layer, p, state, x)
        case rnn.Elman():
            h = activate(xp, layer.activation, x @ p["w_x"] + state @ p["w_h"] + p.get("b", 0))
            return h, h
        case rnn.MinGRU():
            z, n = affine_blocks(xp, p, x, 2)
            h = state + activate(xp, "sigmoid", z) * (n - state)
            return h, h
        case rnn.MinLSTM():
            i, f, g = affine_blocks(xp, p, x, 3)
            i, f = activate(xp, "sigmoid", i), activate(xp, "sigmoid", f)
            h = (f * state + i * g) / (f + i)
            return h, h
        case rnn.LRU():
            return lru_step(xp, p, state, x)
        case rnn.SLSTM():
            return slstm_step(xp, layer, p, state, x)
        case rnn.Zoneout(cell, rate):
            new, y = one_step(xp, cell, p, state, x)
            return jax.tree.map(lambda a, b: rate * a + (1 - rate) * b, state, new), y
        case rnn.Dense():
            return state, activate(xp, layer.activation, x @ p["w"] + p.get("b", 0))
        case rnn.LayerNorm():
            return state, standardize(xp, x) * p["scale"] + p["offset"]
        case rnn.Embedding():
            return state, p["table"][x]
        case rnn.Dropout():
            return state, x
    raise NotImplementedError(layer)


NODES = {
    rnn.graph.Add: lambda xp, _, a, b: a + b,
    rnn.graph.Multiply: lambda xp, _, a, b: a * b,
    rnn.graph.Concatenate: lambda xp, _, *parts: xp.concatenate(parts, -1),
    rnn.graph.Split: lambda xp, node, x: xp.split(x, np.cumsum(node.sections)[:-1], -1),
}


def compose(xp, loop, layer, p, state, restart, xs, reverse=False):
    """Runs any model, given `loop(step, state, restart, xs, reverse)` for the innermost layers."""

    def inner(layer, label, xs, reverse):
        return compose(xp, loop, layer, p[label], state[label], restart[label], xs, reverse)

    match layer:
        case rnn.Stack():
            new = {}
            for label, part in layer.layers:
                new[label], xs = inner(part, label, xs, reverse)
            return new, xs
        case rnn.Bidirectional():
            forward, a = inner(layer.forward, "forward", xs, reverse)
            backward, b = inner(layer.backward, "backward", xs, not reverse)
            if layer.merge == "concat":
                ys = xp.concatenate([a, b], -1)
            else:
                ys = {"sum": a + b, "mul": a * b, "mean": (a + b) / 2}[layer.merge]
            return {"forward": forward, "backward": backward}, ys
        case rnn.Graph():
            new, values = {}, {"input": xs}

            def value(source):
                label, _, index = source.partition("[")
                if label not in values:
                    part, *sources = layer.nodes[label]
                    owner, part = (
                        (part, layer.nodes[part][0]) if isinstance(part, str) else (label, part)
                    )
                    inputs = [value(source) for source in sources]
                    if isinstance(part, tuple(NODES)):
                        new[label], values[label] = (), NODES[type(part)](xp, part, *inputs)
                    else:
                        own = p[owner], state[label], restart[label]
                        new[label], values[label] = compose(xp, loop, part, *own, *inputs, reverse)
                return values[label][int(index[:-1])] if index else values[label]

            return new, value(layer.output)
        case rnn.Reverse():
            return compose(xp, loop, layer.layer, p, state, restart, xs, not reverse)
        case rnn.Residual():
            state, ys = compose(xp, loop, layer.layer, p, state, restart, xs, reverse)
            return state, xs + ys
    return loop(lambda s, x: one_step(xp, layer, p, s, x), state, restart, xs, reverse)


def numpy_apply(model, params, xs, state, restart, mask, reset):
    """`(state, ys)` in float64, for `xs [T, B, ...]` with at least one real step."""
    params, state, restart = jax.tree.map(
        lambda a: np.asarray(a) * np.float64(1), (params, state, restart)
    )
    states, outputs = [], {}
    for b in range(xs.shape[1]):
        real = np.flatnonzero(mask[:, b])
        row_state, row_restart = jax.tree.map(lambda a, b=b: a[b], (state, restart))
        if real.size:
            loop = _row_loop(reset[real, b])
            row_state, ys = compose(np, loop, model, params, row_state, row_restart, xs[real, b])
            outputs[b] = real, ys
        states.append(row_state)
    width = next(iter(outputs.values()))[1].shape[1:]
    all_ys = np.zeros(xs.shape[:2] + width)
    for b, (real, ys) in outputs.items():
        all_ys[real, b] = ys
    return jax.tree.map(lambda *rows: np.stack(rows), *states), all_ys


def _row_loop(starts):
    segment = np.cumsum(starts)

    def loop(step, state, restart, xs, reverse):
        ys, current = [None] * len(xs), segment[-1] if reverse else 0
        for t in range(len(xs))[:: -1 if reverse else 1]:
            if segment[t] != current:
                state, current = restart, segment[t]
            state, ys[t] = step(state, xs[t])
        return state, np.stack(ys)

    return loop


def where_rows(flags, a, b):
    pick = lambda a, b: jnp.where(flags.reshape(flags.shape + (1,) * (a.ndim - flags.ndim)), a, b)  # noqa: E731
    return jax.tree.map(pick, a, b)


def plain_loop(step, state, xs, mask, reset, restart, reverse=False):
    """The plain loop: `lax.scan` with masks and resets, for finite inputs."""

    def body(carry, inputs):
        (state, is_due), (x, is_real, starts) = carry, inputs
        begun = where_rows(is_due if reverse else starts, restart, state)
        new, y = step(begun, x)
        carry = where_rows(is_real, new, state), jnp.where(is_real, starts, is_due)
        return carry, where_rows(is_real, y, jax.tree.map(jnp.zeros_like, y))

    carry = state, jnp.zeros(mask.shape[1:], bool)
    (state, _), ys = lax.scan(body, carry, (xs, mask, reset), reverse=reverse)
    return state, ys


def plain_apply(model, params, xs, state, restart, mask, reset):
    def loop(step, state, restart, xs, reverse):
        return plain_loop(step, state, xs, mask, reset, restart, reverse)

    with jax.numpy_rank_promotion("allow"):
        xs = where_rows(mask, xs, jnp.zeros_like(xs))
        return compose(jnp, loop, model, params, state, restart, xs)
