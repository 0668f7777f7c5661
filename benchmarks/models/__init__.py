"""The models that benchmarks and tests run, and how each becomes an ONNX file."""
