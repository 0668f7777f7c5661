"""Makes A·B + C·D one product, [A C]·[B; D], so that neither result is written and read back.

A residual block with a projection on its shortcut has this form. The tensor cores read A and C where they lie.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from ..kernels.contraction.convolution import Convolution
from ..kernels.contraction.cores import TENSOR
from ..kernels.contraction.few_rows import MOST_ROWS
from ..kernels.contraction.operands import operand_type
from ..kernels.contraction.product import Product
from ..kernels.contraction.tensor_cores import STEP_BYTES
from ..kernels.language.expression import variables
from ..kernels.language.functions import add
from ..kernels.language.sizes import rough, same, varies
from ..kernels.language.tensor import Map, Tensor, current_label, in_order
from ..kernels.language.types import FLOAT, HALF
from ..kernels.language.views import Rearranged, concatenate, resolve, under_views
from ..kernels.target import Settings

DEPTH = 2  # of the additions within a sum, such as those of biases


class Term(NamedTuple):
    """One of a sum's terms, which is a product in another arrangement."""

    whole: Tensor
    product: Product
    arrange: Callable[[Tensor], Tensor]


def join_summed_products(outputs: Sequence[Tensor], settings: Settings) -> dict[Tensor, Tensor]:
    """What to put in place of each such sum."""
    if not settings.on_tensor_cores or settings.weights or settings.algorithm != "auto":
        return {}
    nodes = in_order(outputs, lambda node: not node.known)
    readers = Counter(operand for node in nodes if not node.known for operand in node.operands)
    swaps: dict[Tensor, Tensor] = {}
    inner: set[Tensor] = set()

    def terms_of(node: Tensor, depth: int) -> Iterator[Tensor]:
        for operand in node.operands:
            if _is_sum(operand) and readers[operand] == 1 and depth:
                inner.add(operand)
                yield from terms_of(operand, depth - 1)
            else:
                yield operand

    for node in reversed(nodes):
        if not _is_sum(node) or node in inner:
            continue
        terms = list(terms_of(node, DEPTH))
        current_label.set(node.label)
        bases = {term: base for term in terms if (base := _own_product(term, readers)) is not None}
        found = [each for term in bases if len(bases) > 1 and (each := _as_term(term, bases[term], settings))]
        if pair := next((pair for pair in combinations(found, 2) if _match(*pair, settings)), None):
            (a, b), (c, d) = (term.product.operands for term in pair)
            joined = pair[0].arrange(Product(concatenate([a, c], 2), concatenate([b, d], 1), pair[0].product.order))
            swaps[node] = reduce(add, (term for term in terms if all(term is not each.whole for each in pair)), joined)
    return swaps


def _is_sum(node: Tensor) -> bool:
    return isinstance(node, Map) and node.function is add and node.dtype == FLOAT and not (node.known or node.exact)


def _own_product(term: Tensor, readers: Counter[Tensor]) -> Tensor | None:
    """The product with constant weights that only this term is made of."""
    while isinstance(term, Rearranged) and readers[term] == 1:
        term = term.operands[0]
    is_product = type(term) is Product or (type(term) is Convolution and term.groups == 1)
    return term if is_product and readers[term] == 1 and term.operands[1].known and not term.known else None


def _as_term(term: Tensor, base: Tensor, settings: Settings) -> Term | None:
    outer = under_views(term)[1]
    product, inner = under_views(base.as_product(TENSOR.chunk, settings) if isinstance(base, Convolution) else base)
    if not isinstance(product, Product) or not same(product.batch, 1) or rough(product.m) <= MOST_ROWS:
        return None
    return Term(term, product, lambda other: outer(inner(other)))


def _match(one: Term, other: Term, settings: Settings) -> bool:
    types = {operand_type(term.product.operands[0], term.product.operands[1], settings) for term in (one, other)}
    shapes = zip((*one.whole.shape, *one.product.shape), (*other.whole.shape, *other.product.shape), strict=False)
    if (
        types != {HALF if settings.half else FLOAT}
        or one.whole.rank != other.whole.rank
        or not all(same(*pair) for pair in shapes)
    ):
        return False
    places = {resolve(term.arrange(term.product), variables(term.whole.shape))[1] for term in (one, other)}
    k = one.product.k
    return len(places) == 1 and not varies(k, other.product.k) and k * types.pop().itemsize % STEP_BYTES == 0
