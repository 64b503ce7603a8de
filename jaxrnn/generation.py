"""Continues prompts of token ids: greedily, by sampling, or by beam search."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn import _loop
from jaxrnn._core.arrays import Array, ArrayLike, PyTree, at_least_float32, is_inexact, regroup
from jaxrnn._core.checks import as_array, as_key, check_count, check_finite, describe
from jaxrnn._core.layout import Layout, local_values
from jaxrnn._core.masks import at_steps, zero_unless
from jaxrnn._model import Layer
from jaxrnn._model.calls import Call, checked_call, compiled
from jaxrnn._model.running import RunContext
from jaxrnn._prompts import Prompted, check_prompt, read_prompt

_NO_DISTRIBUTION = (
    "the model's logits give no probabilities in some row: they hold NaN, or are all -inf, or more "
    "than one is +inf. Check the params, the state and the constants, and that the model can read "
    "every token that it can give"
)


@functools.partial(jax.export.register_namedtuple_serialization, serialized_name="jaxrnn.Generated")
class Generated(NamedTuple):
    """What `generate` returns.

    Attributes:
        tokens: the new ids, `[num_steps, *batch]` or as `time_major` says. They are 0 after an end.
        lengths: how many each row has, with its end token, `[*batch]`.
        log_probs: their sum of log probabilities under the model itself, `[*batch]`. It is NaN in a
            row that ended because its logits gave no probabilities; that row cannot be continued.
        state: the state that gave each row's last token, and has not yet read it. To continue, give
            it with a prompt that starts with that token.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    state: PyTree


@functools.partial(jax.export.register_namedtuple_serialization, serialized_name="jaxrnn.Beams")
class Beams(NamedTuple):
    """What `beam_search` returns, with the best beam first.

    Attributes:
        tokens: the new ids, `[num_steps, *batch, beam]`, or `[*batch, num_steps, beam]` without
            `time_major`. They are 0 after an end.
        lengths: how many each beam has, with its end token, `[*batch, beam]`.
        scores: their sum of log probabilities, over `lengths ** length_penalty`. If there are fewer
            possible sequences than beams, the rest have length 0 and the score `-inf`. They are NaN
            in a row that ended because the logits of one of its beams gave no probabilities.
    """

    tokens: Array
    lengths: Array
    scores: Array


def generate(
    model: Layer,
    params: PyTree,
    prompt: ArrayLike,
    num_steps: int,
    *,
    key: Array | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    end_token: int | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    state: PyTree = None,
    constants: PyTree = None,
    time_major: bool | None = None,
) -> Generated:
    """Reads a prompt, and then draws tokens one by one, until every row has ended.

        token         ~ softmax(logits / temperature), limited to top_k and then to top_p
        state, logits = step(state, token)

    A logit of `-inf` forbids its token, and a single one of `+inf` forces it. Logits that hold NaN,
    are all `-inf` or have several `+inf` raise. If they are traced, their row ends there instead.
    The arguments not listed here are `apply`'s.

    Args:
        model: maps token ids to logits `[..., vocabulary]`, and runs by `step`.
        prompt: ids `[T, *batch]`, with at least one real step in each row. With `mask`, the padding
            may be anywhere. A row that a traced length or mask leaves empty gives no token.
        num_steps: the most tokens to draw.
        key: a PRNG key. Without one, decoding is greedy. It never turns dropout on.
        temperature: a positive number. If it is traced, 0 or less means greedy decoding.
        top_k: keep only so many of the most likely tokens.
        top_p: keep the fewest of the most likely tokens whose probabilities reach it, in (0, 1]. It
            may be traced.
        end_token: the id that ends a row.

    Examples:
        >>> counting = rnn.Embedding(4, 4), {"table": jnp.roll(jnp.eye(4), 1, axis=1)}
        >>> found = rnn.generate(*counting, [[0, 2]], 4, end_token=3)
        >>> found.tokens.T.tolist(), found.lengths.tolist()
        ([[1, 2, 3, 0], [3, 0, 0, 0]], [3, 1])
    """
    temperature = _checked_number(
        temperature, "temperature", jnp.inf, "; for greedy decoding, give no key"
    )
    top_p = None if top_p is None else _checked_number(top_p, "top_p", 1, " of at most 1")
    check_count(top_k, "top_k", optional=True)
    given = {"lengths": lengths, "mask": mask, "state": state, "constants": constants}
    layout, call = _checked(model, params, prompt, num_steps, end_token, time_major, **given)
    drawing = None if key is None else as_key(key), temperature, top_p
    settings: dict[str, Any] = {"num_steps": num_steps, "top_k": top_k, "end_token": end_token}
    return compiled(_generate, model, layout, call, *drawing, **settings)


class _Drawn(NamedTuple):
    found: Generated
    token: Array  # the latest
    is_active: Array
    is_valid: Array  # False once a row's logits have given no probabilities


def _generate(
    model: Layer,
    params: PyTree,
    state: PyTree,
    prompt: Array,
    ctx: RunContext,
    key: Array | None,
    temperature: Array,
    top_p: Array | None,
    num_steps: int,
    top_k: int | None,
    end_token: int | None,
) -> Generated:
    state, logits, is_active, step = _read(model, params, state, prompt, ctx, end_token)
    if top_k is not None and top_k > logits.shape[-1]:
        raise ValueError(f"top_k is {top_k}, but the model has only {logits.shape[-1]} tokens")

    # All at once, since a draw inside the loop takes as long as a small model's step.
    dtype, shape = _widened(logits).dtype, (num_steps, *ctx.batch_shape)
    uniforms = None if key is None else jax.random.uniform(key, shape, dtype)

    def add_token(t: Array, drawn: _Drawn, logits: Array) -> _Drawn:
        found = drawn.found
        gaps, log_total, is_usable = _softmax_terms(logits)
        if uniforms is None:
            token = gaps.argmax(axis=-1).astype(jnp.int32)
        else:
            # So that a traced temperature of 0 is greedy, and a negative one too.
            tempered = jnp.where(
                gaps == 0, 0, gaps / jnp.where(temperature > 0, temperature, 0).astype(gaps.dtype)
            )
            token = _draw(uniforms[t], tempered, top_k, top_p)
        is_valid = drawn.is_valid & (is_usable | ~drawn.is_active)
        is_active = drawn.is_active & is_usable
        token, log_prob = zero_unless(is_active, (token, _entry(gaps, token) - log_total))
        lengths = found.lengths + is_active.astype(jnp.int32)
        found = Generated(
            found.tokens.at[t].set(token), lengths, found.log_probs + log_prob, found.state
        )
        is_active = is_active if end_token is None else is_active & (token != end_token)
        return _Drawn(found, token, is_active, is_valid)

    def next_token(t: Array, drawn: _Drawn) -> _Drawn:
        is_masked = end_token is not None or ctx.mask is not None
        state, logits = step(drawn.found.state, drawn.token, drawn.is_active if is_masked else None)
        return add_token(t, drawn._replace(found=drawn.found._replace(state=state)), logits)

    zeros = jnp.zeros_like(_widened(logits)[..., 0])
    counts = zeros.astype(jnp.int32)
    found = Generated(_no_tokens(zeros, num_steps), counts, zeros, state)
    drawn = _Drawn(found, counts, is_active, jnp.ones_like(is_active))
    if num_steps:
        drawn = _until_ended(next_token, add_token(jnp.int32(0), drawn, logits), 1, num_steps)[1]
    tokens, lengths, log_probs, state = drawn.found
    log_probs = ctx.require(drawn.is_valid, log_probs[None], _NO_DISTRIBUTION)[0]
    return Generated(ctx._layout.from_time_major(tokens), lengths, log_probs, state)


def _softmax_terms(logits: Array) -> tuple[Array, Array, Array]:
    """`log_softmax(logits) = gaps - log_total`, and the rows in which that is defined."""
    logits = _widened(logits)
    top = logits.max(axis=-1)
    gaps = jnp.where(logits == top[..., None], 0, logits - top[..., None])  # inf - inf is NaN
    total = jnp.exp(gaps).sum(axis=-1)
    is_usable = jnp.where(jnp.isfinite(top), total >= 1, (top > 0) & (total == 1))
    return gaps, jnp.log(total), is_usable


def _draw(uniform: Array, logits: Array, top_k: int | None, top_p: Array | None) -> Array:
    """The token at which the running sum of the probabilities reaches `uniform`."""
    tokens = None
    if top_k is not None or top_p is not None:
        logits, tokens = lax.top_k(logits, top_k or logits.shape[-1])
    probs = jax.nn.softmax(logits)
    so_far, is_kept = probs.cumsum(axis=-1), probs > 0
    if top_p is not None:
        is_kept &= (so_far - probs < top_p.astype(probs.dtype)) | (top_p >= 1)
    total = jnp.where(is_kept, so_far, 0).max(axis=-1, keepdims=True)
    place = (is_kept & (so_far >= uniform[..., None] * total)).argmax(axis=-1).astype(jnp.int32)
    return place if tokens is None else _entry(tokens, place)


def beam_search(
    model: Layer,
    params: PyTree,
    prompt: ArrayLike,
    num_steps: int,
    *,
    beam_size: int,
    end_token: int | None = None,
    length_penalty: float = 0.0,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    state: PyTree = None,
    constants: PyTree = None,
    time_major: bool | None = None,
) -> Beams:
    """Reads a prompt, and then searches for its most likely continuations.

        score = sum of log_softmax(logits)[token] / length ** length_penalty

    At each step, every live beam is extended by every token. Those extended by `end_token` join the
    finished sequences, which are kept apart, and the best of the others are the next live beams.
    The search stops once no live beam can displace a finished sequence, or after `num_steps`. It
    returns the best of both kinds. The arguments not listed here are `generate`'s, and logits that
    are not finite are treated as they are there.

    Args:
        beam_size: how many live beams and how many results each row has. All of a row's beams see
            the same `constants`. 1 is greedy decoding, which tries no other place to end.
        length_penalty: 0 favours short sequences, and 1 ranks by the mean log probability.

    Examples:
        >>> table = jnp.log(jnp.array([[0, 0.6, 0.4], [0.3, 0.35, 0.35], [1, 0, 0]]))
        >>> found = rnn.beam_search(rnn.Embedding(3, 3), {"table": table}, [0], 2, beam_size=2)
        >>> found.tokens[:, 0].tolist(), f"{jnp.exp(found.scores[0]):.1f}"  # greedy starts with 1
        ([2, 0], '0.4')
    """
    check_count(beam_size, "beam_size")
    check_finite(length_penalty, "length_penalty")
    given = {"lengths": lengths, "mask": mask, "state": state, "constants": constants}
    layout, call = _checked(model, params, prompt, num_steps, end_token, time_major, **given)
    settings: dict[str, Any] = {
        "num_steps": num_steps,
        "beam_size": beam_size,
        "end_token": end_token,
    }
    return compiled(_search, model, layout, call, penalty=float(length_penalty), **settings)


class _Hypotheses(NamedTuple):
    """Sequences as pointers into the history of a search. Each field is `[beam, *batch]`."""

    scores: Array
    depths: Array  # how many tokens are in the history, which holds no end token
    slots: Array  # the beam that holds the last of those
    has_ended: Array


class _Search(NamedTuple):
    """The beam is the first axis here, so that `vmap` can hide it from the model."""

    # The history, `[num_steps, beam, *batch]`. Reordering it at each step takes quadratic time.
    tokens: Array
    parents: Array
    # The live beams. An empty slot has a log probability of -inf.
    log_probs: Array
    state: PyTree
    logits: Array
    finished: _Hypotheses
    # For each row.
    depth: Array
    is_active: Array
    is_valid: Array


def _search(
    model: Layer,
    params: PyTree,
    state: PyTree,
    prompt: Array,
    ctx: RunContext,
    num_steps: int,
    beam_size: int,
    end_token: int | None,
    penalty: float,
) -> Beams:
    state, logits, is_active, step = _read(model, params, state, prompt, ctx, end_token)
    vocabulary = logits.shape[-1]

    def score(log_probs: Array, length: Any) -> Array:
        length = jnp.maximum(length, 1).astype(log_probs.dtype)
        return log_probs / lax.broadcast_to_rank(length**penalty, log_probs.ndim)

    def hypotheses(log_probs: Array, depth: Array, has_ended: bool) -> _Hypotheses:
        zeros = jnp.zeros_like(log_probs, jnp.int32)
        slots = zeros + lax.broadcasted_iota(jnp.int32, zeros.shape, 0)
        scores = score(log_probs, depth + int(has_ended))
        return _Hypotheses(
            scores, zeros + depth[None], slots, jnp.full_like(zeros, has_ended, bool)
        )

    def extend(t: Array, search: _Search) -> _Search:
        gaps, log_total, is_usable = _softmax_terms(search.logits)
        is_live = search.is_active[None] & (search.log_probs > -jnp.inf)
        is_valid = search.is_valid & (is_usable | ~is_live).all(axis=0)
        is_active, finished = search.is_active & is_valid, search.finished
        totals = search.log_probs[..., None] + (gaps - log_total[..., None])
        totals = jnp.where((is_live & is_active[None])[..., None], totals, -jnp.inf)
        if end_token is not None:
            ending = totals[..., end_token]
            is_closed = lax.broadcasted_iota(jnp.int32, totals.shape, totals.ndim - 1) == end_token
            if beam_size == 1:  # greedy decoding ends exactly where that is the most likely token
                ends = gaps.argmax(axis=-1) == end_token
                ending, is_closed = jnp.where(ends, ending, -jnp.inf), is_closed | ends[..., None]
            finished = _best_of(finished, hypotheses(ending, search.depth, True))
            totals = jnp.where(is_closed, -jnp.inf, totals)
        log_probs, best = (jnp.moveaxis(x, -1, 0) for x in lax.top_k(_by_row(totals), beam_size))
        parents, token = jnp.divmod(best, vocabulary)
        # A log probability can only fall, so this is the highest score that a beam can still reach.
        bound = score(log_probs, num_steps if penalty > 0 else t + 1)
        log_probs = jnp.where(bound > finished.scores[-1:], log_probs, -jnp.inf)
        state = jax.tree.map(lambda leaf: at_steps(leaf, parents), search.state)
        state, logits = jax.vmap(step)(state, token, log_probs > -jnp.inf)
        return _Search(
            tokens=search.tokens.at[t].set(token),
            parents=search.parents.at[t].set(parents),
            log_probs=jnp.where(is_active[None], log_probs, search.log_probs),
            state=state,
            logits=_widened(logits),
            finished=finished,
            depth=search.depth + is_active.astype(jnp.int32),
            is_active=is_active & (log_probs[0] > -jnp.inf),
            is_valid=is_valid,
        )

    # At first there is one sequence, and the other slots are empty.
    first = state, _widened(logits)
    state, logits = jax.tree.map(lambda leaf: lax.broadcast(leaf, (beam_size,)), first)
    empty = jnp.full_like(logits[..., 0], -jnp.inf)
    depth, history = jnp.zeros_like(empty[0], jnp.int32), _no_tokens(empty, num_steps)
    live, rows = (empty.at[0].set(0), state, logits), (depth, is_active, jnp.ones_like(is_active))
    search = _Search(history, history, *live, hypotheses(empty, depth, False), *rows)
    if num_steps:
        count, search = _until_ended(extend, search, 0, num_steps)
    best = _best_of(search.finished, hypotheses(search.log_probs, search.depth, False))
    best = _Hypotheses(best.scores, *zero_unless(best.scores > -jnp.inf, best[1:]))
    tokens = _backtrack(search, best, count, end_token) if num_steps else history
    scores = ctx.require(search.is_valid, best.scores, _NO_DISTRIBUTION)
    lengths = best.depths + best.has_ended.astype(jnp.int32)
    tokens = ctx._layout.from_time_major(jnp.moveaxis(tokens, 1, -1))
    return Beams(tokens, jnp.moveaxis(lengths, 0, -1), jnp.moveaxis(scores, 0, -1))


def _best_of(first: _Hypotheses, second: _Hypotheses) -> _Hypotheses:
    """The better half of both, with the best first. A tie goes to `first`."""
    both = jax.tree.map(lambda *pair: jnp.concatenate(pair), first, second)
    best = lax.top_k(jnp.moveaxis(both.scores, 0, -1), len(first.scores))[1]
    return jax.tree.map(lambda field: at_steps(field, jnp.moveaxis(best, -1, 0)), both)


def _backtrack(search: _Search, best: _Hypotheses, count: Array, end_token: int | None) -> Array:
    """Follows the parents back through the `count` steps that were taken, and gives the tokens."""

    def step_back(carry: Any) -> Any:
        t, slots, tokens = carry
        token, parents = (at_steps(h[t], slots) for h in (search.tokens, search.parents))
        is_within = t < best.depths
        token = jnp.where(is_within, token, 0)
        if end_token is not None:
            token = jnp.where(best.has_ended & (t == best.depths), end_token, token)
        return t - 1, jnp.where(is_within, parents, slots), tokens.at[t].set(token)

    start = count - 1, best.slots, jnp.zeros_like(search.tokens)
    return _loop.while_loop(lambda carry: carry[0] >= 0, step_back, start)[2]


def _by_row(candidates: Array) -> Array:
    """`[beam, *batch, vocabulary]` as `[*batch, beam * vocabulary]`."""
    moved = jnp.moveaxis(candidates, 0, -2)
    return regroup(moved, moved.ndim - 2, moved.ndim, (moved.shape[-2] * moved.shape[-1],))


def _until_ended(
    next_token: Callable[..., Any], first: Any, start: int, stop: int
) -> tuple[Array, Any]:
    """Takes steps while any row is active, and also returns the index at which it stopped."""

    def is_unfinished(carry: Any) -> Array:
        return (carry[0] < stop) & _any_row(carry[1].is_active)

    def body(carry: Any) -> Any:
        return carry[0] + 1, next_token(*carry)

    return _loop.while_loop(is_unfinished, body, (jnp.int32(start), first))


@jax.custom_batching.custom_vmap
def _any_row(flags: Array) -> Array:
    return flags.any()


@_any_row.def_vmap
def _any_mapped_row(size: int, is_mapped: Any, flags: Array) -> tuple[Array, bool]:
    """All mapped calls stop together. A mapped condition would copy every token at each step."""
    return _any_row(flags), False


def _checked(
    model: Layer,
    params: PyTree,
    prompt: Any,
    num_steps: int,
    end_token: Any,
    time_major: bool | None,
    **given: Any,
) -> tuple[Layout, Call]:
    check_count(end_token, "end_token", minimum=0, optional=True)
    prompt = as_array(prompt, "prompt")
    if prompt.size and not jnp.issubdtype(prompt.dtype, jnp.integer):
        raise ValueError(f"prompt must hold integer token ids, but is {describe(prompt)}")
    axes: dict[str, Any] = {"time_major": time_major, "batch_rank": max(prompt.ndim - 1, 0)}
    layout, call = checked_call(model, params, prompt, **axes, **given)
    check_prompt(layout, call, num_steps, "prompt")
    return layout, call


def _checked_number(value: Any, name: str, most: float, more: str) -> Array:
    number = as_array(value, name)
    known = local_values(number) if isinstance(value, jax.Array) else value
    is_real = number.shape == () and not jnp.iscomplexobj(number)
    if not is_real or (known is not None and not (0 < known <= most and known < jnp.inf)):
        raise ValueError(f"{name} is {value!r}, but must be one positive number{more}")
    return number


def _read(
    model: Layer,
    params: PyTree,
    state: PyTree,
    prompt: Array,
    ctx: RunContext,
    end_token: int | None,
) -> Prompted:
    prompted = read_prompt(model, params, state, prompt, ctx)
    logits = prompted.y
    if not (
        hasattr(logits, "shape")
        and is_inexact(logits)
        and logits.shape[:-1] == ctx.batch_shape
        and logits.ndim
    ):
        raise ValueError(
            f"model must give logits of shape [*batch, vocabulary] for the batch axes "
            f"{ctx.batch_shape}, but gives {describe(logits)}"
        )
    if end_token is not None and end_token >= logits.shape[-1]:
        raise ValueError(
            f"end_token is {end_token}, but the model has only {logits.shape[-1]} tokens"
        )
    return prompted


def _no_tokens(like: Array, num_steps: int) -> Array:
    return lax.broadcast(jnp.zeros_like(like, jnp.int32), (num_steps,))


def _widened(logits: Array) -> Array:
    return logits.astype(at_least_float32(logits.dtype))


def _entry(values: Array, index: Array) -> Array:
    return jnp.take_along_axis(values, index[..., None], axis=-1)[..., 0]
