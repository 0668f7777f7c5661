"""Decides which tensors are stored, and so which kernels there are.

It works from the outputs backwards. A node joins the kernel of its readers if that repeats no real work.
Nothing here knows an operator: a bias, a GELU or a LayerNorm fuses because of what it reads, however it is spelt.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..kernels.builder import Generated, Group
from ..kernels.language.expression import ZERO, Index, variables
from ..kernels.language.sizes import same
from ..kernels.language.tensor import Compute, Constant, Copy, Input, Map, Shape, Tensor, in_order
from ..kernels.language.views import Concatenation, Rearranged, Reshape, View
from ..kernels.quantized.matrix import PackedMatrix
from ..kernels.reduce import Reduce

CHEAP = 16  # additions and reads; work up to this is repeated rather than stored
MAX_DEPTH = 40  # keeps expressions, and so build times, bounded
MAX_TENSORS = 32  # OpenCL promises only 1 KB of kernel arguments


@dataclass(frozen=True)
class Site:
    """A tensor of a kernel with as many elements as its root: its index there, and the views on to the root."""

    shape: Shape
    index: Index
    route: tuple[Rearranged, ...] = ()


@dataclass(frozen=True)
class Use:
    """How a kernel reads a node."""

    group: Group
    index: Index | None  # in terms of the root's index; None if it is not followed
    site: Site  # the last one on the way here
    whole: bool = True  # the node is that site: each of its elements makes one of the root's
    once: bool = True  # no element is read twice
    direct: bool = False  # it must be in memory
    depth: int = 0


@dataclass(frozen=True)
class Rows:
    """What the reductions of one kernel run over."""

    shape: Shape
    axes: Shape
    index: Index

    @property
    def row(self) -> Index:
        return tuple(ZERO if axis in self.axes else each for axis, each in enumerate(self.index))


def fuse(outputs: Sequence[Tensor]) -> list[Group]:
    """The kernels that compute `outputs`, in an order that works."""
    nodes = [node for node in in_order(outputs, lambda node: not node.known) if not _is_leaf(node)]
    costs, statistics = _costs(nodes)
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    reads: dict[Group, set[Tensor]] = defaultdict(set)
    rows: dict[Group, Rows] = {}
    groups = []
    for node in reversed(nodes):
        own = _merged(uses.pop(node, []))
        has_room = all(
            use.depth < MAX_DEPTH and len(reads[use.group]) + len(node.operands) <= MAX_TENSORS for use in own
        )
        if isinstance(node, View):
            joins = has_room or any(use.direct for use in own)
        elif isinstance(node, Copy) or not has_room or any(use.direct for use in own):
            joins = False
        elif isinstance(node, Generated):
            joins = len(own) == 1 and _anchor(node, own[0], rows)
        else:
            joins = costs[node] <= CHEAP or (len(own) == 1 and (own[0].once or node in statistics))
        if not joins:
            index = variables(node.shape)
            groups.append(Group(node))
            own = [Use(groups[-1], index, Site(node.shape, index))]
            if isinstance(node, Generated) and not _anchor(node, own[0], rows):
                groups[-1].anchors.append(node)
        for use in own:
            reads[use.group].discard(node)
            for operand, next_use in _operand_uses(node, replace(use, depth=use.depth + 1), rows):
                if not (isinstance(operand, Constant) and operand.size == 1):
                    reads[use.group].add(operand)
                uses[operand].append(next_use)
    return groups[::-1]


def _is_leaf(node: Tensor) -> bool:
    return node.known or isinstance(node, Input | Constant | PackedMatrix)


def _costs(nodes: Sequence[Tensor]) -> tuple[dict[Tensor, float], set[Tensor]]:
    """What computing an element costs from stored tensors on, and which nodes are just one value a row."""
    costs: dict[Tensor, float] = defaultdict(lambda: 1)
    statistics: set[Tensor] = set()
    reshaped = {node.operands[0] for node in nodes if isinstance(node, Reshape) and not node.on_host}

    def fetched(node: Tensor) -> float:
        """A node that is sliced or gathered from is stored unless it is cheap, and is then a single read."""
        return costs[node] if costs[node] <= CHEAP else 1

    for node in nodes:
        # Through a reshape, as in a channel shuffle, every lane would choose its own part of a concatenation.
        if isinstance(node, Generated) or (isinstance(node, Concatenation) and node in reshaped):
            costs[node] = math.inf
        elif isinstance(node, Compute):
            parts = list(node.formula.body.walk())
            costs[node] = sum(part.data.cost for part in parts if part.kind == "call")
            costs[node] += sum(fetched(node.operands[part.data]) for part in parts if part.kind == "element")
        elif isinstance(node, View) and not isinstance(node, Rearranged):
            costs[node] = fetched(node.operands[0])
        elif not isinstance(node, Copy):
            own = node.function.cost if isinstance(node, Map) else 0
            costs[node] = own + sum(costs[operand] for operand in node.operands)
        heavy = [operand for operand in node.operands if costs[operand] > CHEAP]
        follows = bool(heavy) and all(each in statistics and same(each.size, node.size) for each in heavy)
        if (isinstance(node, Reduce) and not node.keeps_rounding) or (follows and isinstance(node, Map | Rearranged)):
            statistics.add(node)
    return costs, statistics


def _merged(uses: list[Use]) -> list[Use]:
    """One use for each place where a kernel reads the node."""
    places: dict[tuple[Group, Index | None], Use] = {}
    for use in uses:
        if other := places.get((use.group, use.index)):
            whole, once, direct = use.whole and other.whole, use.once and other.once, use.direct or other.direct
            use = replace(other, whole=whole, once=once, direct=direct, depth=max(use.depth, other.depth))
        places[use.group, use.index] = use
    return list(places.values())


def _anchor(node: Generated, use: Use, rows: dict[Group, Rows]) -> bool:
    """Makes the kernel of `use` compute `node`, if it can."""
    group = use.group
    if use.index is None or not node.takes_epilogue:
        return False
    if isinstance(node, Reduce):
        shape = node.operands[0].shape
        if group in rows:
            found = rows[group]
        elif group.anchors:
            return False
        elif use.whole:
            columns = variables(shape, "column")
            index = tuple(columns[axis] if axis in node.axes else each for axis, each in enumerate(use.index))
            found = Rows(shape, node.axes, index)
        else:
            found = Rows(use.site.shape, node.axes, use.site.index)
        if found.shape != shape or found.axes != node.axes or found.row != use.index:
            return False
        if group not in rows:
            rows[group], group.route, group.spreads = found, use.site.route, not use.whole
    elif group.anchors or not use.whole:
        return False
    else:
        group.route = use.site.route
    group.anchors.insert(0, node)
    return True


def _is_unstretched(operand: Tensor, node: Tensor) -> bool:
    """A fixed 1 counts as stretched to a size that varies, even while that is 1, so that one trace serves both."""
    sizes = zip(operand.shape, node.shape, strict=True)
    return operand.rank == node.rank and all(same(own, 1) == same(size, 1) and own == size for own, size in sizes)


def _operand_uses(node: Tensor, use: Use, rows: dict[Group, Rows]) -> Iterator[tuple[Tensor, Use]]:
    unfollowed = replace(use, index=None, whole=False, once=False)
    for operand in node.operands:
        if _is_leaf(operand):
            yield operand, use
        elif isinstance(node, Reduce):
            yield operand, replace(use, index=rows[use.group].index, whole=False, once=True, direct=False)
        elif isinstance(node, Generated):
            yield operand, replace(unfollowed, direct=True, depth=0)
        elif use.index is None or isinstance(node, Compute):
            yield operand, replace(unfollowed, direct=use.direct and isinstance(node, View))
        elif isinstance(node, Rearranged):
            index = node.locate(use.index)[0]
            site = Site(operand.shape, index, (node, *use.site.route)) if use.whole else use.site
            yield operand, replace(use, index=index, site=site)
        elif isinstance(node, View):
            yield operand, replace(unfollowed, index=node.locate(use.index)[0] if node.fill is None else None)
        elif _is_unstretched(operand, node):
            yield operand, use
        else:
            assert isinstance(node, Map)
            yield operand, replace(unfollowed, index=node.operand_index(operand, use.index))
