"""Writes a PyTorch module as an ONNX file, with either of PyTorch's exporters."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch

from .catalog import Batch, relative_error

BATCH = {0: "batch"}
BATCH_AND_LENGTH = {0: "batch", 1: "length"}


@dataclass(frozen=True)
class Network:
    """A module that takes its inputs by position and returns a tensor or a tuple of them."""

    module: torch.nn.Module
    samples: Sequence[Batch]  # the first is traced
    axes: Mapping[str, Mapping[int, str]]  # the axes that vary, for every input and then every output
    dynamo: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)


class Call(torch.nn.Module):
    """Gives a module a plain signature: `function(module, *inputs)`."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(self.module, *inputs)


def tensors(batch: Batch) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in batch.values())


@torch.no_grad()
def check_tells_inputs_apart(module: torch.nn.Module, first: Batch, second: Batch) -> None:
    """A network whose answer ignores its input would pass any comparison."""
    difference = relative_error(module(*tensors(first)).numpy(), module(*tensors(second)).numpy())
    print(f"different inputs give outputs that differ by {difference:.3f}")
    if not difference > 2e-2:
        raise ValueError(f"different inputs give outputs that differ by {difference:.1e}, expected over 2e-2")


def write(network: Network, path: Path) -> None:
    inputs = list(network.samples[0])
    options: dict[str, Any]
    if network.dynamo:
        shapes = tuple(dict(network.axes[name]) for name in inputs)
        options = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": {name: dict(axes) for name, axes in network.axes.items()}, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Call(network.module, torch.nn.Module.__call__).eval(),
            tensors(network.samples[0]),
            path,
            input_names=inputs,
            output_names=[name for name in network.axes if name not in inputs],
            dynamo=network.dynamo,
            **options,
        )
    if network.metadata:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, dict(network.metadata))
        onnx.save(model, path)
