"""Say what is in photographs, from a plain script.

make models
python examples/classify.py build/models/real/resnet-50.onnx photo.jpg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from PIL import Image, ImageOps

import headrace

SIDE = 224
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def pixels(path: Path, mean: list[float], std: list[float]) -> npt.NDArray[Any]:
    """The middle of a picture, upright and normalised, as a batch of one."""
    with Image.open(path) as picture:
        square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIDE, SIDE))
    # The engine takes this float64 array, with its strides, as it is.
    return np.asarray((np.asarray(square) / 255 - mean) / std).transpose(2, 0, 1)[None]


def classify(model_file: Path, pictures: list[Path]) -> None:
    model = onnx.load(model_file)
    # The files from `make models` carry their labels and normalisation.
    about: dict[str, Any] = IMAGENET | {
        entry.key: json.loads(entry.value) for entry in model.metadata_props if entry.key in ("labels", *IMAGENET)
    }
    batches = (pixels(path, about["mean"], about["std"]) for path in pictures)
    with headrace.BlockingEngine.open(model) as engine, engine.stream(batches) as results:
        for path, outputs in zip(pictures, results, strict=True):
            (logits,) = outputs[engine.outputs[0].name]
            odds = np.exp(logits - logits.max())
            print(path)
            for index in np.argsort(-odds)[:3]:
                print(f"  {odds[index] / odds.sum():6.1%}  {about['labels'][index] if 'labels' in about else index}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Classify pictures with an ImageNet model.")
    parser.add_argument("model", type=Path)
    parser.add_argument("pictures", type=Path, nargs="+")
    arguments = parser.parse_args()
    classify(arguments.model, arguments.pictures)
