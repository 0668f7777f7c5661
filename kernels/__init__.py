"""OpenCL C, and the Python that specialises it."""
