"""Networks with their published weights, from the Hugging Face hub."""

import json
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download

from .catalog import random_batch
from .exporter import BATCH, Call, Network


def classifier(repository: str) -> Network:
    """An image classifier that carries its labels and normalisation, which examples/classify.py reads."""
    module = transformers.AutoModelForImageClassification.from_pretrained(repository)
    preprocessor = json.loads(Path(hf_hub_download(repository, "preprocessor_config.json")).read_text())
    labels = [module.config.id2label[index] for index in range(module.config.num_labels)]
    metadata = {"labels": labels, "mean": preprocessor["image_mean"], "std": preprocessor["image_std"]}
    return Network(
        Call(module, lambda module, pixels: module(pixels).logits),
        [random_batch(["pixel_values"], size, size) for size in (2, 1, 5)],
        {"pixel_values": BATCH, "logits": BATCH},
        metadata={key: json.dumps(value) for key, value in metadata.items()},
    )
