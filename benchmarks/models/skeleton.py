"""A model without its large weights: small enough to carry to an offline machine, and reseeded there."""

from pathlib import Path

import numpy as np
import onnx

LARGE = 10_000  # values


def strip(model_file: Path, skeleton_file: Path) -> None:
    """Keep the graph and its small weights, and of each large one only its standard deviation."""
    model = onnx.load(model_file)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.size >= LARGE and values.dtype == np.float32:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
            tensor.metadata_props.add(key="deviation", value=str(values.std()))
    onnx.save(model, skeleton_file)


def reseed(skeleton_file: Path, model_file: Path) -> None:
    model, rng = onnx.load(skeleton_file), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        for entry in tensor.metadata_props:
            if entry.key == "deviation":
                tensor.raw_data = (rng.standard_normal(tuple(tensor.dims), np.float32) * float(entry.value)).tobytes()
    onnx.save(model, model_file)
