"""What each ONNX operator means."""
