"""headrace as an `onnx.backend`, the interface that ONNX's own tools and tests drive."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from headrace.blocking import BlockingEngine
from headrace.device.discovery import devices
from headrace.errors import InputError


class BackendRep(base.BackendRep):
    """A model on a device. It is closed by `close`, or when it is collected."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        stack = ExitStack()
        self.engine = stack.enter_context(BlockingEngine.open(model, **options))
        self._names = [info.name for info in model.graph.input]
        self.close = weakref.finalize(self, stack.close)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a batch, or a list in the model's order. The outputs can be indexed by position or by name."""
        if isinstance(inputs, list | tuple):
            names = [info.name for info in self.engine.inputs]
            if self.engine.optional_inputs and len(inputs) == len(self._names):
                names = self._names
            if len(inputs) != len(names):
                raise InputError(f"got {len(inputs)} inputs, expected {len(names)}: {', '.join(names)}")
            inputs = dict(zip(names, inputs, strict=True))
        outputs = self.engine.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    """`device` is anything that `Engine.open` takes, in any case. Other keywords are its options."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | None = None, **kwargs: Any) -> BackendRep:
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}  # the test runner's
        return BackendRep(model, device=device and device.lower(), **options)

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str | None = None, **kwargs: Any) -> Any:
        prepared = cls.prepare(model, device, **kwargs)
        try:
            return prepared.run(inputs)
        finally:
            prepared.close()

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> Any:
        names: Sequence[str] = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        batch = {name: np.asarray(value) for name, value in given.items()}
        graph = onnx.GraphProto(name="node", node=[node])
        for name, array in batch.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        version = kwargs.pop("opset_version", None) or (1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, batch, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return any(device.lower() == each.kind for each in devices())


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
