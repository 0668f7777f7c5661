"""Passes that replace nodes of a graph with equal ones."""

from collections.abc import Callable, Mapping, Sequence

from ..kernels.language.tensor import Tensor, current_label, in_order


def rewrite(
    outputs: Sequence[Tensor], rule: Callable[[Tensor], Tensor], swaps: Mapping[Tensor, Tensor] = {}
) -> list[Tensor]:
    """Applies `rule` from the inputs onwards, and to the nodes that it makes. Equal nodes become one.

    `swaps` are replacements that were worked out beforehand, on the graph as it is.
    """
    done: dict[Tensor, Tensor] = {}
    distinct: dict[object, Tensor] = {}

    def visit(result: Tensor) -> Tensor:
        for node in in_order([result], lambda node: node not in done and not node.known):
            if node in done:
                continue
            if node.known:
                done[node] = distinct.setdefault(node.key, node)
                continue
            current = node.with_operands([done[operand] for operand in node.operands])
            key = (type(current), current.shape, current.dtype, current.parameters(), current.operands)
            if key not in distinct:
                current_label.set(current.label)
                replacement = swaps[node] if node in swaps else rule(current)
                if current.exact and not replacement.known:
                    replacement.exact = True
                distinct[key] = current if replacement is current else visit(replacement)
            done[node] = distinct[key]
            done.setdefault(distinct[key], distinct[key])
        return done[result]

    return [visit(output) for output in outputs]
