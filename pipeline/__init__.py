"""Run neural networks on any OpenCL device from async code."""
