"""Run neural networks on any OpenCL device from async code."""

from headrace.blocking import BlockingEngine
from headrace.device.discovery import DeviceInfo, devices
from headrace.engine import Engine
from headrace.errors import BusyError, ClosedError, DeviceError, Error, InputError, ModelError
from headrace.graph import Graph
from headrace.kernels.target import Quantize
from headrace.plan.plan import PlanInfo
from headrace.scheduler import Statistics
from headrace.trace import Trace

__all__ = [
    "BlockingEngine",
    "BusyError",
    "ClosedError",
    "DeviceError",
    "DeviceInfo",
    "Engine",
    "Error",
    "Graph",
    "InputError",
    "ModelError",
    "PlanInfo",
    "Quantize",
    "Statistics",
    "Trace",
    "devices",
]
