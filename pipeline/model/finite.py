"""Refuses, by name, weights that cannot be quantised."""

import numpy as np
import onnx_ir as ir

from ..errors import ModelError

# For each operator, the inputs that are quantised if they are constants. Views of a constant count as it does.
WEIGHTS = {"MatMul": (0, 1), "Gemm": (0, 1), "Conv": (1,), "ConvTranspose": (1,), "Gather": (0,)}
VIEWS = {"Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Cast"}


def check_finite(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in (node.inputs[position] for position in WEIGHTS.get(node.op_type, ())):
            while value is not None and (source := value.producer()) is not None and source.op_type in VIEWS:
                value = source.inputs[0]
            if value is None or value.const_value is None or not value.const_value.dtype.is_floating_point():
                continue
            array = value.const_value.numpy()
            if array.ndim > 1 and array.size and not np.isfinite([array.min(), array.max()]).all():
                at = tuple(map(int, np.argwhere(~np.isfinite(array))[0]))
                raise ModelError(
                    f'weight "{value.name}" of {node.op_type} node "{node.name}" has {array[at]} at {at}, '
                    "but only finite weights can be quantised"
                )
