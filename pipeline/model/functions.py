"""ONNX's own definitions of operators in terms of others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ..kernels.language.errors import Unsupported


@dataclass(frozen=True)
class Definition:
    """A node's operator as a function. Its body may depend on the node's attributes and on its inputs' types."""

    node: onnx.NodeProto
    schema: onnx.defs.OpSchema
    version: int
    depends_on_types: bool

    @classmethod
    def of(cls, node: ir.Node, attributes: Mapping[str, ir.Attr], opset: int) -> "Definition | None":
        if not onnx.defs.has(node.op_type, opset, node.domain):
            return None
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
        if not (versions := fixed or dependent):
            return None
        # An operator may be older than those that its body is written in.
        version = max((each for each in versions if each <= opset), default=min(versions))
        inputs, outputs = ([(each and each.name) or "" for each in side] for side in (node.inputs, node.outputs))
        proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        for name, attribute in attributes.items():
            proto.attribute.append(ir.serde.serialize_attribute(attribute))
            proto.attribute[-1].name = name
        return cls(proto, schema, version, not fixed)

    def attributes(self) -> dict[str, ir.Attr]:
        """What the body's references to attributes stand for."""
        defaults = [each.default_value for each in self.schema.attributes.values() if each.default_value.name]
        return {each.name: ir.serde.deserialize_attribute(each) for each in (*defaults, *self.node.attribute)}

    def function(self, types: Sequence[onnx.TypeProto]) -> ir.Function:
        """Its outputs are those that the node names."""
        if self.depends_on_types:
            arguments = self.node.SerializeToString(), [each.SerializeToString() for each in types]
            try:
                text = self.schema.get_context_dependent_function_with_opset_version(self.version, *arguments)  # type: ignore[attr-defined]
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise Unsupported(f"ONNX has no definition for it: {error}") from error
        else:
            text = self.schema.get_function_with_opset_version(self.version)  # type: ignore[attr-defined]
        proto = onnx.FunctionProto.FromString(text)
        # It lists every output, but need not make those that the node leaves out.
        wanted = [own for own, name in zip(proto.output, self.node.output, strict=False) if name]
        proto.output[:] = wanted
        if not wanted or not {name for node in proto.node for name in node.output}.issuperset(wanted):
            raise Unsupported("ONNX has no definition for it with these attributes and input types")
        return ir.serde.deserialize_function(proto)
