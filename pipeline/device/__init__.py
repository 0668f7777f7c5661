"""The only code that talks to OpenCL."""
