"""The table of operators, and helpers for reading their arguments."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.tensor import Tensor
from ..kernels.language.types import DType

# The domain of the second part of an operator whose results are as long as the data decides.
COUNTED = "headrace.counted"

# An argument that is an input in some opsets and an attribute in others.
Numbers = Tensor | Sequence[int]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Tensor | Sequence[Tensor]]
    signature: inspect.Signature
    host: frozenset[int]  # the inputs whose values it reads while tracing
    shape_only: bool  # it reads no elements at all

    def bind(self, inputs: Sequence[str], attributes: dict[str, Any], **context: int) -> dict[str, Any]:
        """The keyword arguments for a node. Raises TypeError if the node does not fit."""
        keywords = attributes | {name: value for name, value in context.items() if name in self.signature.parameters}
        self.signature.bind(*_trimmed([name or None for name in inputs]), **keywords)
        return keywords

    def call(self, inputs: Sequence[Tensor | None], keywords: dict[str, Any]) -> Sequence[Tensor]:
        result = self.function(*_trimmed(inputs), **keywords)
        return [result] if isinstance(result, Tensor) else result


def _trimmed(inputs: Sequence[Any]) -> Sequence[Any]:
    return inputs[: max((at + 1 for at, each in enumerate(inputs) if each is not None), default=0)]


_operators: dict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)


def operator[F: Callable[..., Tensor | Sequence[Tensor]]](
    *names: str, since: int = 1, domain: str = "", host: Iterable[str] = (), shape_only: bool = False
) -> Callable[[F], F]:
    """Registers a function of an operator's inputs, by position, and its attributes, by name.

    It serves from opset `since` until a later registration. `host` names the inputs whose values it reads.
    If it has a parameter `opset` or `outputs`, that gets the opset's version or the number of outputs.
    """

    def register(function: F) -> F:
        signature = inspect.signature(function)
        positions = frozenset(list(signature.parameters).index(name) for name in host)
        for name in names:
            _operators[domain, name][since] = Operator(function, signature, positions, shape_only)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    versions = _operators.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def sizes(values: Numbers) -> list[int]:
    """Numbers that may vary from batch to batch, such as a shape."""
    return values.sizes() if isinstance(values, Tensor) else list(values)


def ints(values: Numbers) -> list[int]:
    """Numbers that decide the form of a kernel, such as axes."""
    return [int(value) for value in sizes(values)]


def choose[T](attribute: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise Unsupported(f'got {attribute}="{value}", expected one of {", ".join(choices)}')
    return choices[value]


def type_of(code: int) -> DType:
    """The type that an attribute names."""
    dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind in "Oc":
        raise Unsupported(f"tensors of type {onnx.TensorProto.DataType.Name(code).lower()} are not supported")
    return dtype


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Numbers, rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in ints(axes)]
