"""Explicit forward and backward formulas in NumPy float64, as derived in docs/gradients.md.

Each step function returns its results and a function from their cotangents to its arguments'.
"""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def basic_lstm(forget_bias, kernel, bias, x, c, h):
    joined = np.hstack([x, h])
    a_i, a_j, a_f, a_o = np.hsplit(joined @ kernel + bias, 4)
    i, j, f, o = sigmoid(a_i), np.tanh(a_j), sigmoid(a_f + forget_bias), sigmoid(a_o)
    new_c = i * j + f * c
    shown = np.tanh(new_c)

    def backward(d_new_c, d_new_h):
        d_c = d_new_c + d_new_h * o * (1 - shown**2)
        d_f = d_c * c * f * (1 - f)
        d_a = np.hstack(
            [d_c * j * i * (1 - i), d_c * i * (1 - j**2), d_f, d_new_h * shown * o * (1 - o)]
        )
        d_x, d_h = np.hsplit(d_a @ kernel.T, [x.shape[1]])
        return d_f.sum(), joined.T @ d_a, d_a.sum(0), d_x, d_c * f, d_h

    return (new_c, o * shown), backward


def lstm_stack(weights, x, cs, hs):
    new_cs, new_hs, backwards = [], [], []
    for own, c, h in zip(weights, cs, hs, strict=True):
        (c, x), backward = basic_lstm(*own, x, c, h)
        new_cs, new_hs, backwards = [*new_cs, c], [*new_hs, x], [*backwards, backward]

    def backward(d_new_cs, d_new_hs):
        d_weights, d_cs, d_hs, d_x = [], [], [], 0
        for k in reversed(range(len(weights))):
            *d_own, d_x, d_c, d_h = backwards[k](d_new_cs[k], d_new_hs[k] + d_x)
            d_weights, d_cs, d_hs = [tuple(d_own), *d_weights], [d_c, *d_cs], [d_h, *d_hs]
        return d_weights, d_x, d_cs, d_hs

    return (new_cs, new_hs), backward


def gru_cell(x, h, w_ru, w_c, b_ru, b_c):
    joined = np.hstack([x, h])
    r, u = np.hsplit(sigmoid(joined @ w_ru + b_ru), 2)
    gated = np.hstack([x, r * h])
    c = np.tanh(gated @ w_c + b_c)

    def backward(d_r, d_u, d_c, d_new):
        d_a_c = (d_c + d_new * (1 - u)) * (1 - c**2)
        d_x_c, d_rh = np.hsplit(d_a_c @ w_c.T, [x.shape[1]])
        d_a = np.hstack([(d_r + d_rh * h) * r * (1 - r), (d_u + d_new * (h - c)) * u * (1 - u)])
        d_x, d_h = np.hsplit(d_a @ w_ru.T, [x.shape[1]])
        d_h = d_h + d_rh * r + d_new * u
        return d_x + d_x_c, d_h, joined.T @ d_a, gated.T @ d_a_c, d_a.sum(0), d_a_c.sum(0)

    return (r, u, c, u * h + (1 - u) * c), backward


# From here on, a step is (params, state, x) -> state, and the state is a tuple that starts with h.


def peephole_lstm(p, state, x):
    h, c = state
    a_i, a_f, a_g, a_o = np.hsplit(x @ p["w_x"] + h @ p["w_h"] + p["b"], 4)
    i, f, g = sigmoid(a_i + p["p_i"] * c), sigmoid(a_f + p["p_f"] * c), np.tanh(a_g)
    new_c = f * c + i * g
    o, shown = sigmoid(a_o + p["p_o"] * new_c), np.tanh(new_c)

    def backward(d_new_h, d_new_c):
        d_o = d_new_h * shown * o * (1 - o)
        d_c = d_new_c + d_new_h * o * (1 - shown**2) + d_o * p["p_o"]
        d_i, d_f = d_c * g * i * (1 - i), d_c * c * f * (1 - f)
        d_a = np.hstack([d_i, d_f, d_c * i * (1 - g**2), d_o])
        d_p = {"w_x": x.T @ d_a, "w_h": h.T @ d_a, "b": d_a.sum(0)}
        d_p |= {"p_i": (d_i * c).sum(0), "p_f": (d_f * c).sum(0), "p_o": (d_o * new_c).sum(0)}
        d_old_c = d_c * f + d_i * p["p_i"] + d_f * p["p_f"]
        return d_p, (d_a @ p["w_h"].T, d_old_c), d_a @ p["w_x"].T

    return (o * shown, new_c), backward


def gru_reset_after(p, state, x):
    (h,) = state
    p_r, p_z, p_n = np.hsplit(x @ p["w_x"] + p["b"], 3)
    q_r, q_z, q_n = np.hsplit(h @ p["w_h"], 3)
    q_n = q_n + p.get("b_n", 0)
    r, z = sigmoid(p_r + q_r), sigmoid(p_z + q_z)
    n = np.tanh(p_n + r * q_n)

    def backward(d_new):
        d_n = d_new * (1 - z) * (1 - n**2)
        d_r, d_z = d_n * q_n * r * (1 - r), d_new * (h - n) * z * (1 - z)
        d_a, d_q = np.hstack([d_r, d_z, d_n]), np.hstack([d_r, d_z, d_n * r])
        d_p = {"w_x": x.T @ d_a, "w_h": h.T @ d_q, "b": d_a.sum(0), "b_n": (d_n * r).sum(0)}
        return {name: d_p[name] for name in p}, (d_new * z + d_q @ p["w_h"].T,), d_a @ p["w_x"].T

    return (z * h + (1 - z) * n,), backward


def gru_reset_before(p, state, x):
    (h,) = state
    p_r, p_z, p_n = np.hsplit(x @ p["w_x"] + p["b"], 3)
    w_r, w_z, w_n = np.hsplit(p["w_h"], 3)
    r, z = sigmoid(p_r + h @ w_r), sigmoid(p_z + h @ w_z)
    n = np.tanh(p_n + (r * h) @ w_n)

    def backward(d_new):
        d_n = d_new * (1 - z) * (1 - n**2)
        d_rh = d_n @ w_n.T
        d_r, d_z = d_rh * h * r * (1 - r), d_new * (h - n) * z * (1 - z)
        d_a = np.hstack([d_r, d_z, d_n])
        d_w_h = np.hstack([h.T @ d_r, h.T @ d_z, (r * h).T @ d_n])
        d_h = d_new * z + d_rh * r + d_r @ w_r.T + d_z @ w_z.T
        return {"w_x": x.T @ d_a, "w_h": d_w_h, "b": d_a.sum(0)}, (d_h,), d_a @ p["w_x"].T

    return (z * h + (1 - z) * n,), backward


def through_time(step):
    """Backpropagation through time: `(params, state, xs) -> (state, hs)` and its backward pass."""

    def run(p, state, xs):
        hs, backwards = [], []
        for x in xs:
            state, backward = step(p, state, x)
            hs.append(state[0])
            backwards.append(backward)

        def backward(d_state, d_hs):
            d_p, d_xs = dict.fromkeys(p, 0), np.zeros_like(xs)
            for t in reversed(range(len(xs))):
                d_step, d_state, d_xs[t] = backwards[t](d_state[0] + d_hs[t], *d_state[1:])
                d_p = {name: d_p[name] + d_step[name] for name in p}
            return d_p, d_state, d_xs

        return (state, np.stack(hs)), backward

    return run
