"""The com.microsoft operators that ONNX Runtime's optimisers write. Each is undone, and fused again our own way."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..kernels.contraction.product import matmul
from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.expression import Expr, Index, checked, within
from ..kernels.language.tensor import Tensor, compute, current_label, tensor
from ..kernels.language.types import INT32
from ..kernels.language.views import concatenate, full, iota, move_axis, narrow, pad, replace, reshape, split
from ..kernels.reduce import softmax, total
from . import registry
from .activations import gelu, sigmoid
from .attention import capped, in_window, join_heads, per_batch, rotate, scaled_scores, split_heads, weigh
from .convolution import conv
from .indexing import gather
from .linear import gemm
from .normalization import inverse_rms, layer_normalization, rms_normalization
from .recurrent import activation_named

operator = functools.partial(registry.operator, domain="com.microsoft")


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return functools.reduce(f.add, (each for each in others if each is not None), x)


def _picks(x: Tensor, axis: int) -> list[Tensor]:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [reshape(part, shape) for part in split(x, axis, [1] * x.shape[axis])]


@operator("Gelu", "BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias))


@operator("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


@operator("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * sigmoid(x * alpha)


@operator("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = move_axis(x, 0, -2) if batch else x
        return move_axis(x, -1, -2) if matrix and x.rank > 1 else x

    y = matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@operator("FusedGemm")
def fused_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str, **attributes: Any) -> Tensor:
    values = [attributes.pop(key) for key in ("activation_alpha", "activation_beta") if key in attributes]
    return activation_named(activation, values, values)(gemm(a, b, c, **attributes))


@operator("FusedConv")
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y, values = _plus(conv(x, weights, bias, **attributes), addend), list(activation_params)
    if activation == "Clip":
        return f.minimum(f.maximum(y, values[0]), values[1])
    return activation_named(activation, values, values)(y) if activation else y


@operator("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    summed = _plus(x, bias, skip)
    return [*layer_normalization(summed, gain, shift, epsilon=epsilon), summed]


@operator("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    summed = _plus(x, bias, skip)
    scale = inverse_rms(summed, [-1], epsilon)
    return [rms_normalization(summed, gain, epsilon=epsilon), full(scale.shape, 0, scale.dtype), scale, summed]


@operator("EmbedLayerNormalization")
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch, length = tokens.shape
    if places is None and length > position_table.shape[0]:
        raise Invalid(f"got {length} tokens, but there are embeddings for {position_table.shape[0]} positions")
    placed = narrow(position_table, 0, 0, length) if places is None else gather(position_table, places)
    segmented = None if segments is None or segment_table is None else gather(segment_table, segments)
    summed = _plus(gather(token_table, tokens), placed, segmented)
    lengths = full([batch], 0, INT32) if mask is None else total(f.equal(mask, 1).astype(INT32), [1], keep=False)
    return [layer_normalization(summed, gain, shift, epsilon=epsilon)[0], lengths, summed]


def _seen_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """From each row's length, from its ends and then its starts, or from ones and zeros."""
    if mask.rank in (2, 3):
        return reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), mask.shape[-1])) > 0
    if mask.shape == (batch,):
        return iota(keys) < per_batch(mask)
    if mask.shape == (2 * batch,):
        ends, starts = map(per_batch, split(mask, 0, [batch, batch]))
        return (iota(keys) < ends) & (iota(keys) >= starts)
    raise Unsupported(f"a mask of shape {mask.shape} is not supported")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: int,
    *,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> Tensor:
    scores = _plus(scaled_scores(q, k, scale or None), bias)
    if mask is not None:
        scores += f.where(_seen_keys(mask, q.shape[0], k.shape[2]), tensor(0, q.dtype), mask_filter_value)
    if unidirectional and q.shape[2] > 1:
        scores += f.where(in_window(q.shape[2], k.shape[2], past, -1, 0)[0], tensor(0, q.dtype), -math.inf)
    return join_heads(weigh(softmax(scores, [3]), v))


@operator("Attention")
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    outputs: int,
    **attributes: Any,
) -> list[Tensor]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    projected = split(_plus(matmul(x, weights), bias), 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    q, k, v = (split_heads(each, num_heads) for each in projected)
    if past is not None:
        k, v = (concatenate(pair, 2) for pair in zip(_picks(past, 0), (k, v), strict=True))
    y = _attend(q, k, v, mask, score_bias, k.shape[2] - q.shape[2], **attributes)
    return [y, concatenate([reshape(each, (1, *each.shape)) for each in (k, v)], 0)] if outputs > 1 else [y]


@operator("MultiHeadAttention")
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Tensor]:
    given = [each for each in (q, k, v) if each is not None]
    if len(given) < 3:  # the last is [batch, length, heads, 2 or 3, size]
        given[-1:] = [reshape(x, (*x.shape[:2], num_heads * x.shape[3])) for x in _picks(given[-1], 3)]
    if bias is not None:
        width = given[0].shape[2]
        parts = zip(given, split(bias, 0, [width, width, bias.size - 2 * width]), strict=True)
        given = [x + part if x.rank == 3 else x for x, part in parts]  # keys that are split already have theirs
    q, k, v = (split_heads(each, num_heads) for each in given)
    past = 0
    if past_key is not None and past_value is not None:
        k, v, past = concatenate([past_key, k], 2), concatenate([past_value, v], 2), past_key.shape[2]
    return [_attend(q, k, v, mask, score_bias, past, **attributes), k, v]


@operator("GroupQueryAttention", host=["total_length"])
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    places: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> list[Tensor]:
    if smooth_softmax == 1:
        raise Unsupported("smooth_softmax is not supported")
    if k is None or v is None:
        q, k, v = split(split_heads(q, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    (batch, _, length, _), (wanted,) = q.shape, total_length.sizes()
    held = 0 if past_key is None else past_key.shape[2]
    # A prompt starts at 0 even if it is padded. Later tokens follow on from each row's own length.
    ends = reshape(last_positions, (batch,)).astype(INT32) + 1
    message = f'node "{current_label.get()}": a sequence length does not fit the past keys'
    counts = f.maximum(ends - length, 0)
    starts = compute([batch], lambda index: checked(counts[index], held + 1, message))
    if do_rotary and cos is not None and sin is not None:
        places = reshape(starts, (batch, 1)) + iota(length) if places is None else places
        q, k = (rotate(each, cos, sin, places, bool(rotary_interleaved), 2 * cos.shape[1]) for each in (q, k))

    def extended(past: Tensor | None, new: Tensor) -> Tensor:
        def body(index: Index) -> Expr:
            at = index[2] - starts[index[0]]
            fresh = f.where(within(at, length), new[replace(index, 2, at)], 0)
            return fresh if past is None else f.where(at < 0, past[index], fresh)

        return compute(replace(new.shape, 2, max(wanted, held)), body, new.dtype, (0, 1, 2, 3))

    k, v = extended(past_key, k), extended(past_value, v)
    keys = k.shape[2]
    reach = local_window_size - 1 if local_window_size > 0 else -1
    seen = functools.reduce(f.logical_and, in_window(length, keys, per_batch(starts), reach, 0))
    scores = capped(scaled_scores(q, k, scale or None), softcap)
    if score_bias is not None:
        scores += pad(score_bias, (*score_bias.shape[:3], keys))
    return [join_heads(weigh(softmax(f.where(seen, scores, -math.inf), [3]), v)), k, v]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    if is_packed_batching:
        raise Unsupported("packed batches are not supported")
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if places.rank < 2:  # the first token's position
        places = reshape(places, (1, 1)) + iota(heads.shape[2]).astype(places.dtype)
    y = rotate(heads, cos, sin, places, bool(interleaved), rotary_embedding_dim or heads.shape[3])
    return y if x.rank == 4 else join_heads(y)
