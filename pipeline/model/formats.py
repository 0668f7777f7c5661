"""Recognise the files that people mistake for an ONNX model, to say what they are."""

import re

HEAD_BYTES = 256
LFS_POINTER = b"version https://git-lfs"

# Patterns for the start of a file. None can begin an ONNX model, whose first field is its IR version (0x08).
_SIGNATURES = {
    LFS_POINTER: "a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint; export the model to ONNX, or unpack it",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint; export the model to ONNX",
    rb"....\0\0\0\0\{\s*\"": "a safetensors file, which holds weights and no graph; export the model to ONNX",
    rb"GGUF": "a GGUF model; export the original model to ONNX",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; convert it to ONNX",
    rb"....TFL3": "a TensorFlow Lite model; convert it to ONNX",
    rb"....ORTM": "in ONNX Runtime's own .ort format; use the .onnx file that it was made from",
    rb"....ET\d\d": "an ExecuTorch program; export the original model to ONNX",
    rb"ftrt|ptrt": "a TensorRT engine; use the .onnx file that it was built from",
    rb"7767517": "an ncnn model; export the original model to ONNX",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed; unpack it first",
    rb"(?i)\s*<(!doctype|html)": "a web page; download the raw file instead",
    rb"\s*<\?xml": "XML, such as an OpenVINO model; export the original model to ONNX",
    rb"\s*\{\s*\"": "JSON text, such as a model's configuration",
}
# Formats with no signature, considered only once a file has failed to read as ONNX.
_SUFFIXES = {
    ".pb": "a TensorFlow model",
    ".mnn": "an MNN model",
    ".mlmodel": "a Core ML model",
    ".caffemodel": "a Caffe model",
    ".pdmodel": "a PaddlePaddle model",
}


def by_signature(head: bytes) -> str | None:
    """What a file is, to follow "the file is"."""
    return next((what for pattern, what in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)


def by_suffix(suffix: str) -> str | None:
    what = _SUFFIXES.get(suffix.lower())
    return what and f"not ONNX but, by its name, {what}; convert it to ONNX"
