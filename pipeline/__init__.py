"""Run neural networks on any OpenCL device from async code."""

from headrace.errors import BusyError, ClosedError, DeviceError, Error, InputError, ModelError
from headrace.graph import Graph

__all__ = ["BusyError", "ClosedError", "DeviceError", "Error", "Graph", "InputError", "ModelError"]
