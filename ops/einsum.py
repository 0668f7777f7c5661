"""Einsum, as views, sums and matrix products."""

import math
import re
from dataclasses import dataclass

from ..kernels.contraction.product import matmul
from ..kernels.language import views
from ..kernels.language.errors import Invalid
from ..kernels.language.sizes import estimate, same
from ..kernels.language.tensor import Tensor, settle
from ..kernels.reduce import total
from .registry import operator

TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor with a different label on each axis. Axes of size 1 are gone, which lets them broadcast."""

    x: Tensor
    labels: list[str]

    def arranged(self, *groups: list[str]) -> Tensor:
        """With one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.x.shape, strict=True))
        x = views.permute(self.x, [self.labels.index(label) for group in groups for label in group])
        return views.reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    def summed(self, needed: set[str]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return Term(total(self.x, axes, keep=False), [label for label in self.labels if label in needed])


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end."""
    match = TERM.fullmatch(text)
    hidden = rank - len(text.replace(".", ""))
    if not match or hidden < 0 or (hidden and not match[2]):
        raise Invalid(f'the term "{text}" does not fit {rank} axes')
    return [*match[1], *map(str, reversed(range(hidden))), *match[3]]


def _term(x: Tensor, labels: list[str], sizes: dict[str, int]) -> Term:
    """A label that repeats takes the diagonal."""
    for label, size in zip(labels, x.shape, strict=True):
        if size != sizes[label] and size != 1:
            raise Invalid(f'the axis "{label}" has the sizes {size} and {sizes[label]}')
    real = [
        label if not same(size, 1) and size == sizes[label] else "" for label, size in zip(labels, x.shape, strict=True)
    ]
    own = list(dict.fromkeys(filter(None, real)))
    shape = [sizes[label] for label in own]
    if math.prod(shape) == x.size and len(own) == len(list(filter(None, real))):
        return Term(views.reshape(x, shape), own)
    return Term(settle(views.View(x, shape, lambda at: [at[own.index(label)] if label else 0 for label in real])), own)


def _contract(a: Term, b: Term, needed: set[str], sizes: dict[str, int]) -> Term:
    a, b = a.summed(needed.union(b.labels)), b.summed(needed.union(a.labels))
    batch, inner = (
        [each for each in a.labels if each in b.labels and (each in needed) == kept] for kept in (True, False)
    )
    rows, columns = ([each for each in own.labels if each not in batch + inner] for own in (a, b))
    left, right, labels = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns), batch + rows + columns
    return Term(views.reshape(matmul(left, right) if inner else left * right, [sizes[each] for each in labels]), labels)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if given.count(",") != len(operands) - 1:
        raise Invalid(f'"{equation}" does not have a term for each of {len(operands)} inputs')
    labelled = [(x, _labels(text, x.rank)) for x, text in zip(operands, given.split(","), strict=True)]
    sizes: dict[str, int] = {}
    for x, labels in labelled:
        sizes |= {
            label: size
            for label, size in zip(labels, x.shape, strict=True)
            if label not in sizes or (sizes[label] == 1 and size != 1)
        }
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in sizes if label.isalpha() and given.count(label) == 1))
    result = _labels(wanted, len(wanted.replace(".", "")) + ("..." in wanted) * sum(map(str.isdigit, sizes)))
    if len(sizes.keys() & result) != len(result):
        raise Invalid(f'the result of "{equation}" repeats a label, or has one that no input has')

    first, *rest = (_term(x, labels, sizes) for x, labels in labelled)

    def needed_after(partner: Term) -> set[str]:
        return set(result).union(*(term.labels for term in rest if term is not partner))

    def size_after(partner: Term) -> int:
        return math.prod(estimate(sizes[each]) for each in needed_after(partner) & {*first.labels, *partner.labels})

    while rest:
        partner = min(rest, key=size_after) if len(rest) > 1 else rest[0]
        first = _contract(first, partner, needed_after(partner), sizes)
        rest.remove(partner)
    first = first.summed(set(result))
    y = first.arranged(*([label] for label in result if label in first.labels))
    return views.reshape(y, [sizes[label] for label in result])
