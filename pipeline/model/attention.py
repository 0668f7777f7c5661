"""Finds attention by what it computes: a product, any elementwise change, a softmax, and a second product."""

from collections.abc import Sequence

from ..kernels.attention.attention import DOT, Attention
from ..kernels.attention.cores import choose_attention
from ..kernels.contraction.product import Product
from ..kernels.language import functions as f
from ..kernels.language.expression import TRUE, Expr, Index, constant, symbol, variables
from ..kernels.language.formula import Formula
from ..kernels.language.functions import Function
from ..kernels.language.tensor import Map, Tensor, scalar_of
from ..kernels.language.types import FLOAT, register_type
from ..kernels.language.views import Reshape, broadcast, concatenate, narrow, permute, reshape, under_views
from ..kernels.reduce import Reduce
from ..kernels.target import Settings

MAX_SCORE_STEPS = 24  # elementwise steps between the first product and the softmax


def fuse_attention(node: Tensor, settings: Settings) -> Tensor:
    if not isinstance(node, Product):
        return node
    if zeroed := _zeroed_rows(node.operands[0]):
        unguarded = node.with_operands([zeroed[1], node.operands[1]])
        return node if (inner := fuse_attention(unguarded, settings)) is unguarded else f.where(zeroed[0], 0, inner)
    if (found := _softmax_input(node.operands[0])) is None:
        return node
    scores, zero_if_empty = reshape(found[0], node.operands[0].shape), found[1]
    path = _path_to_product(scores, scores, MAX_SCORE_STEPS)
    if not path or not isinstance(product := path[-1], Product) or product.shape != scores.shape:
        return node
    (q, q_scale), (k, k_scale) = map(_without_scale, product.operands)

    dot, index = symbol(DOT, product.dtype), variables(scores.shape)

    def fetch(x: Tensor, at: Index, guard: Expr) -> Expr:
        if x is product:
            return dot if q_scale * k_scale == 1 else dot * (q_scale * k_scale)
        if (value := scalar_of(x)) is not None:
            return constant(value, x.dtype)
        if x in path and (pair := _applied(f.divide, x)) and (divisor := scalar_of(pair[1])):
            return fetch(pair[0], at, guard) * (1 / divisor)  # an exact division would cost more than all the rest
        return x.element(at, fetch, guard) if x in path else x[at]

    score, extras = Formula.capture((*index, dot), fetch(scores, index, TRUE))
    q, k, v = _share_projection([q, permute(k, (0, 2, 1)), node.operands[1]])
    fused = choose_attention(Attention(q, k, v, score, extras, zero_if_empty), settings)
    return node if fused is None else fused


def _applied(function: Function, x: Tensor) -> Sequence[Tensor]:
    """The operands, if x is that function's result."""
    return x.operands if isinstance(x, Map) and x.function is function else ()


def _over_rows(combine: Function, x: Tensor, of: Tensor) -> bool:
    return isinstance(x, Reduce) and (x.combine, x.operands[0], x.axes) == (combine, of, (of.rank - 1,))


def _zeroed_rows(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Which whole rows of x are set to 0, as for queries that see no key, and x without that."""
    inner = x.operands[0] if isinstance(x, Reshape) else x
    match _applied(f.where, inner):
        case (test, zero, kept) if scalar_of(zero) == 0 and test.shape[-1:] == (1,) and kept.shape == inner.shape:
            if inner.shape[-1] == x.shape[-1]:
                return reshape(broadcast(test, (*inner.shape[:-1], 1)), (*x.shape[:-1], 1)), reshape(kept, x.shape)
    return None


def _softmax_input(x: Tensor) -> tuple[Tensor, bool] | None:
    """What x is the softmax of, along its last axis, and whether NaN is then replaced by 0."""
    length, guarded = x.shape[-1], False
    while True:
        is_cast = isinstance(x, Map) and x.function.name == "convert" and register_type(x.operands[0].dtype) == FLOAT
        match _applied(f.where, x):
            case (test, zero, kept) if _applied(f.is_nan, test) == (kept,) and scalar_of(zero) == 0:
                x, guarded = kept, True
            case _ if isinstance(x, Reshape) or (is_cast and register_type(x.dtype) == FLOAT):
                x = x.operands[0]
            case _:
                break
    match _applied(f.divide, x):
        case (powers, total) if _over_rows(f.add, total, powers) and _applied(f.exp, powers) and x.shape[-1] == length:
            match _applied(f.subtract, powers.operands[0]):
                case (scores, largest) if _over_rows(f.maximum, largest, scores):
                    return scores, guarded
    return None


def _path_to_product(x: Tensor, scores: Tensor, steps: int, failed: set[Tensor] | None = None) -> list[Tensor]:
    """The nodes from x back to a product with an element for each score, that product last."""
    failed = set() if failed is None else failed
    if isinstance(x, Product):
        return [x] if x.shape == scores.shape else []
    if not isinstance(x, Map | Reshape) or steps == 0 or x in failed or x.size != scores.size:
        return []
    paths = [path for operand in x.operands if (path := _path_to_product(operand, scores, steps - 1, failed))]
    if not paths:
        failed.add(x)
        return []
    product = paths[0][-1]
    return [*dict.fromkeys([x, *(node for path in paths if path[-1] is product for node in path[:-1])]), product]


def _without_scale(x: Tensor) -> tuple[Tensor, float]:
    """Exporters scale the queries or keys, which would take a pass over memory. The score does it for free."""
    base, rebuild = under_views(x)
    operands = _applied(f.multiply, base)
    for scaled, scale in (operands, operands[::-1]) if operands else ():
        if (value := scalar_of(scale)) and scaled.rank == base.rank:
            return rebuild(scaled), value
    match _applied(f.divide, base):
        case (scaled, scale) if (value := scalar_of(scale)) and scaled.rank == base.rank:
            return rebuild(scaled), 1 / value
    return x, 1


def _projection(x: Tensor) -> tuple[Product, Tensor | None] | None:
    """The product with constant weights, and the bias, that make x."""
    operands = _applied(f.add, x)
    for term, bias in (operands, operands[::-1]) if operands else [(x, None)]:
        product = term.operands[0] if isinstance(term, Reshape) else term
        if not isinstance(product, Product) or not product.operands[1].known or product.operands[1].shape[0] != 1:
            continue
        if bias is None or (
            bias.known and bias.rank <= term.rank and bias.shape[-1:] == term.shape[-1:] == (product.n,) == (bias.size,)
        ):
            return product, bias
    return None


def _share_projection(operands: list[Tensor]) -> list[Tensor]:
    """Queries, keys and values that are projections of one tensor become columns of one wider product."""
    bases = [under_views(x) for x in operands]
    found = {at: each for at, (base, _) in enumerate(bases) if (each := _projection(base))}
    if 2 not in found:
        return operands
    source, with_bias = found[2][0].operands[0], found[2][1] is not None
    shared = {
        at: each for at, each in found.items() if each[0].operands[0] is source and (each[1] is not None) == with_bias
    }
    if len({product for product, _ in shared.values()}) < max(2, len(shared)):
        return operands
    wide: Tensor = Product(source, concatenate([product.operands[1] for product, _ in shared.values()], 2))
    if with_bias:
        wide += concatenate([reshape(bias, (bias.size,)) for _, bias in shared.values() if bias is not None], 0)
    result, start = list(operands), 0
    for at, (product, _) in shared.items():
        base, rebuild = bases[at]
        result[at] = rebuild(reshape(narrow(wide, 2, start, product.n), base.shape))
        start += product.n
    return result
