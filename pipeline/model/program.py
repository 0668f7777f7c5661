"""A model, ready to be turned into launches for any batch."""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ..errors import InputError, ModelError
from ..kernels.choices import Choices, choosing
from ..kernels.language.errors import Invalid, Unsupported
from ..kernels.language.tensor import SMALL, Tensor
from ..kernels.launch import Array, Lowered
from ..kernels.target import Settings
from .lower import evaluate
from .stage import Request, Trace, trace_stage
from .trace import Tracer
from .translate import stored, translate
from .values import Carried, Held, Varying, describe, leaf_name

FORMS_KEPT = 256
TRACES_KEPT = 64  # for each form

# For each input given: its name, its shape, and its bytes if they decide a shape.
Signature = tuple[tuple[str, tuple[int, ...], bytes | None], ...]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. In its shape, a size that varies is a name or None. No shape means any rank."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # an input that may be left out, or an output that may be None
    sequence: bool = False  # a list of such tensors


def _describe(value: ir.Value) -> TensorInfo:
    kind = value.type
    if optional := isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    if sequence := isinstance(kind, ir.SequenceType):
        kind = kind.elem_type
    if not isinstance(kind, ir.TensorType) or kind.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise ModelError(f'"{value.name}" has the type {value.type}; only numeric tensors are supported')
    sizes = None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
    shape = None if sizes is None else tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
    optional |= value.is_graph_input() and value.const_value is not None
    return TensorInfo(value.name or "", kind.dtype.numpy(), None if sequence else shape, optional, sequence)


def _fixed_size(info: TensorInfo) -> int | None:
    fixed = [size for size in info.shape or () if isinstance(size, int)]
    return math.prod(fixed) if info.shape is not None and len(fixed) == len(info.shape) else None


@contextlib.contextmanager
def reported(batch_decides: bool) -> Iterator[None]:
    """Turns the language's errors into the library's."""
    try:
        yield
    except Invalid as error:
        if batch_decides:
            raise InputError(f"the batch does not fit the model: {error}") from error
        raise ModelError(str(error)) from error
    except Unsupported as error:
        raise ModelError(str(error)) from error


class Program:
    def __init__(self, model: ir.Model, settings: Settings, outputs: Sequence[str] | None = None) -> None:
        graph = model.graph
        self.settings = settings
        self.inputs = tuple(map(_describe, graph.inputs))
        results = [value.name or "" for value in graph.outputs] if outputs is None else list(outputs)
        results = list(dict.fromkeys(results))
        named = {value.name: value for node in graph for value in node.outputs}
        named |= {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        if unknown := [name for name in results if name not in named]:
            raise ModelError(f"the model has no tensor named {', '.join(map(repr, unknown))}")
        with reported(batch_decides=False):
            self.body = translate(graph, results)
        if any(named[name].type is None for name in results):
            ShapeInferencePass(strict_mode=False)(model)
        self.outputs = tuple(_describe(named[name]) for name in results)
        self.entry = self.body.section(self.body.steps)
        # The inputs whose elements decide a shape, and so are read on the host while they are small.
        self.on_host = {
            info.name for info in self.inputs if self.body.is_read(info.name, info.dtype, _fixed_size(info))
        }
        self._defaults = {
            info.name: stored(named[info.name]) for info in self.inputs if info.name in graph.initializers
        }
        self._is_plain = all(isinstance(named[info.name].type, ir.TensorType) for info in (*self.inputs, *self.outputs))
        self._traces: OrderedDict[Hashable, list[Trace]] = OrderedDict()
        self._lock = threading.Lock()

    def signature(self, batch: Mapping[str, Array]) -> Hashable:
        """All that the first launches for a batch depend on."""
        if not self._is_plain:
            return self._request(self.held(batch))
        return tuple(
            (name, array.shape, array.tobytes() if name in self.on_host and array.size <= SMALL else None)
            for name, array in batch.items()
        )

    def held(self, batch: Mapping[str, Array]) -> dict[str, Carried]:
        """A batch, as the first stage takes it. A sequence is an array of arrays."""
        values: dict[str, Carried] = {}
        for info in self.inputs:
            array = batch.get(info.name)
            if array is None:
                values[info.name] = self._defaults.get(info.name)
            elif info.sequence:
                values[info.name] = tuple(_held(leaf_name(info.name, at), None, item) for at, item in enumerate(array))
            else:
                held = _held(info.name, info.shape, array)
                values[info.name] = held.shown(info.name) if info.name in self.on_host and array.size <= SMALL else held
        return values

    def lower(self, signature: Hashable, choices: Choices | None = None) -> Lowered:
        """Launches for a batch's `signature`, or for a `Request`. Unless they are all that it takes, a `Stage`."""
        if isinstance(signature, Request):
            trace, value_of = self._trace(signature, choices)
            return trace.at(value_of)
        types = {info.name: info.dtype for info in self.inputs}
        batch = {
            name: np.broadcast_to(np.zeros((), types[name]), shape)
            if data is None
            else np.ndarray(shape, types[name], data)
            for name, shape, data in cast(Signature, signature)
        }
        trace, value_of = self._trace(self._request(self.held(batch)), choices)
        return evaluate(trace.lowered, value_of) if trace.is_last else trace.at(value_of)

    def traced(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs as lazy tensors, for a model that takes one stage."""
        values = {**self.body.constants, **self._defaults, **inputs}
        with reported(batch_decides=False):
            halt = Tracer().advance(self.body.steps, values, self.body.shape_like)
        if left := halt.driven + halt.rest:
            raise ModelError(f'at node "{left[0].label}", a shape or the flow of control depends on the data')
        if not self._is_plain:
            raise ModelError("the model takes or returns a sequence or an optional")
        return {info.name: values[info.name] for info in self.outputs}

    def _request(self, values: Mapping[str, Carried]) -> Request:
        forms, sizes, _ = describe({name: values[name] for name in self.entry.live if name in values})
        return Request(self.entry, forms, sizes)

    def _trace(self, request: Request, choices: Choices | None) -> tuple[Trace, Callable[[int], int]]:
        section, forms, sizes = request
        with self._lock:
            traces = self._traces.setdefault(key := (section, forms, choices), [])
            self._traces.move_to_end(key)
            if len(self._traces) > FORMS_KEPT:
                self._traces.popitem(last=False)
            for trace in reversed(traces):
                if value_of := trace.tape.replay(sizes):
                    return trace, value_of
            declared = {info.name: (info.dtype, info.sequence) for info in self.outputs}
            with reported(batch_decides=bool(sizes or self.on_host) or section is not self.entry), choosing(choices):
                trace = trace_stage(request, self.settings, declared if section.body is self.body else None)
            traces[:] = [*traces[1 - TRACES_KEPT :], trace]
            value_of = trace.tape.replay(sizes)
            assert value_of is not None
            return trace, value_of


def _held(name: str, declared: tuple[int | str | None, ...] | None, array: Array) -> Held:
    axes = enumerate(zip(declared or (None,) * array.ndim, array.shape, strict=True))
    shape = (size if isinstance(axis, int) else Varying(size, axis or (name, at)) for at, (axis, size) in axes)
    return Held(array.dtype, tuple(shape), array)
