"""Attention and rotary embeddings. They are written as plain products and a softmax, which a later pass fuses."""

import functools
import math

import onnx

from ..kernels.attention.linear import LinearAttention
from ..kernels.contraction.product import matmul
from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import Expr, Index, checked
from ..kernels.language.tensor import Tensor, compute, current_label, tensor
from ..kernels.language.types import BOOL, FLOAT, INT32
from ..kernels.language.views import broadcast, concatenate, full, iota, narrow, pad, permute, reshape
from ..kernels.reduce import reduce, softmax
from .activations import tanh
from .registry import choose, operator


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]. One that is split already passes."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads or x.shape[2] % heads != 0:
        raise Invalid(f"cannot split {x.shape} into {heads} heads")
    return permute(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    return reshape(permute(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Keys or values, repeated for the query heads that share them."""
    batch, own, *rest = x.shape
    if heads % own != 0:
        raise Invalid(f"{heads} query heads cannot share {own} heads of keys and values")
    return reshape(
        broadcast(reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest)), (batch, heads, *rest)
    )


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    product = matmul(q, permute(for_each_head(k, q.shape[1]), (0, 1, 3, 2)))
    return product * (q.shape[3] ** -0.5 if scale is None else scale)


def capped(scores: Tensor, cap: float) -> Tensor:
    return tanh(scores / cap) * cap if cap > 0 else scores


def weigh(probabilities: Tensor, v: Tensor) -> Tensor:
    return matmul(probabilities, for_each_head(v, probabilities.shape[1]))


def per_batch(x: Tensor) -> Tensor:
    """A number for each row of the batch, to broadcast over the scores."""
    return reshape(x, (x.size, 1, 1, 1)).astype(INT32)


def in_window(queries: int, keys: int, offset: Tensor | int, left: int, right: int) -> list[Tensor]:
    """Conditions for a key to be seen by the query at `offset` + its number. A negative reach has no limit."""
    ahead = iota(keys) - reshape(iota(queries), (queries, 1)) - offset
    return [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
) -> list[Tensor]:
    is_packed = q.rank == 3
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    offset: Tensor | int = 0
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or key_lengths is not None:
            raise Invalid("past keys and values go together, and not with key lengths")
        k, v, offset = concatenate([past_key, k], 2), concatenate([past_value, v], 2), past_key.shape[2]
    queries, keys = q.shape[2], k.shape[2]

    seen = []
    if key_lengths is not None:
        offset = per_batch(key_lengths) - queries
        seen.append(iota(keys) < per_batch(key_lengths))
    seen += in_window(queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    bias = None
    if mask is not None:
        mask = reshape(mask, mask.shape or [1])
        shape = (*mask.shape[:-1], keys)
        if mask.dtype == BOOL:
            seen.append(pad(mask, shape))
        else:
            bias = pad(mask.astype(q.dtype), shape, fill=-math.inf)
    if seen:
        bias = f.where(functools.reduce(f.logical_and, seen), tensor(0, q.dtype) if bias is None else bias, -math.inf)

    raw = scaled_scores(q, k, scale)
    limited = capped(raw, softcap)
    scores = limited if bias is None else limited + bias
    # A softmax is never narrower than float32 here, so only a wish for float64 changes it.
    wide = scores.astype("float64") if softmax_precision == onnx.TensorProto.DOUBLE else scores
    probabilities = softmax(wide, [3]).astype(scores.dtype)
    y = weigh(probabilities, v)
    if bias is not None and (mask is not None or key_lengths is not None or left_window_size >= 0):
        is_blind = ~reduce(f.logical_or, ~f.equal(bias, -math.inf), [-1])  # a query that sees no key gives zeros
        y, probabilities = f.where(is_blind, 0, y), f.where(is_blind, 0, probabilities)
    return [join_heads(y) if is_packed else y, k, v, (raw, limited, scores, probabilities)[qk_matmul_output_mode]]


UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@operator("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
) -> list[Tensor]:
    if choose("update_rule", update_rule, UPDATE_RULES) != (decay is not None, beta is not None):
        raise Invalid(f'the rule "{update_rule}" takes decay only if it is gated, and beta only if it is a delta rule')
    (batch, steps, _), heads = query.shape, v_num_heads or kv_num_heads
    q = for_each_head(split_heads(query.astype(FLOAT), q_num_heads), v_num_heads or q_num_heads)
    k = for_each_head(split_heads(key.astype(FLOAT), kv_num_heads), heads)
    v = split_heads(value.astype(FLOAT), heads)
    readers, depth, size = q.shape[1] // heads, q.shape[3], v.shape[3]
    initial = full((batch, heads, depth, size), 0, FLOAT) if past is None else past.astype(FLOAT)
    found = q.shape[1], k.shape, v.shape[:3], initial.shape
    if found != (heads * readers, (batch, heads, steps, depth), (batch, heads, steps), (batch, heads, depth, size)):
        raise Invalid(f"queries {q.shape}, keys {k.shape}, values {v.shape} and state {initial.shape} do not agree")
    kept = full(k.shape, 1, FLOAT) if decay is None else split_heads(f.exp(decay.astype(FLOAT)), heads)
    rate = None if beta is None else _stretched(permute(beta.astype(FLOAT), (0, 2, 1)), v.shape[:3])

    def by_head(x: Tensor) -> Tensor:
        return reshape(x, (batch * heads, *x.shape[2:]))

    q = permute(reshape(q, (batch, heads, readers, steps, depth)), (0, 1, 3, 2, 4))
    q, k, v, kept = map(by_head, (q, k, v, _stretched(kept, k.shape)))
    result = LinearAttention(q, k, v, kept, by_head(initial), None if rate is None else by_head(rate), outputs > 2)
    readings = reshape(narrow(result, 1, 0, steps * readers), (batch, heads, steps, readers * size))
    states = [reshape(narrow(result, 1, steps * readers, depth), initial.shape)]
    if outputs > 2:
        history = narrow(result, 1, steps * readers + depth, steps * depth)
        states.append(permute(reshape(history, (batch, heads, steps, depth, size)), (0, 2, 1, 3, 4)))
    y = join_heads(readings) * (scale or depth**-0.5)
    return [y.astype(query.dtype), *(each.astype((query if past is None else past).dtype) for each in states)]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None, interleaved: bool, turned: int) -> Tensor:
    """Turns pairs among the first `turned` elements of each head. The angles are rows of a table, or given in full."""
    batch, _, length, size = x.shape
    half = turned // 2
    if turned % 2 or turned > size or cos.shape != sin.shape or cos.shape[-1] < half:
        raise Invalid(f"angles of shape {cos.shape} and {sin.shape} cannot turn {turned} of {size} elements")
    message = f'node "{current_label.get()}": a position is out of range for the table of angles'
    rows = None if places is None else _stretched(places, (batch, length))
    tables = [cos, sin] if rows is not None else [_stretched(t, (batch, length, t.shape[-1])) for t in (cos, sin)]

    def body(index: Index) -> Expr:
        at, token = index[3], (index[0], index[2])
        row = token if rows is None else [checked(rows[token], cos.shape[0], message)]

        def turn(pair: Expr, partner: Expr, sign: int) -> Expr:
            cosine, sine = (table[*row, pair] for table in tables)
            return x[index] * cosine + x[*index[:3], partner] * sine * sign

        if interleaved:
            value = f.where(at % 2 < 1, turn(at // 2, at + 1, -1), turn(at // 2, at - 1, 1))
        else:
            value = f.where(at < half, turn(at, at + half, -1), turn(at - half, at - half, 1))
        return f.where(at < turned, value, x[index])

    return compute(x.shape, body, x.dtype, x.order)


def _stretched(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if (result := broadcast(x, shape)).shape != shape:
        raise Invalid(f"an operand of shape {x.shape} does not broadcast to {shape}")
    return result


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    y = rotate(heads, cos, sin, places, bool(interleaved), rotary_embedding_dim or heads.shape[3])
    return y if x.rank == 4 else join_heads(y)
