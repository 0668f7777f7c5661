"""Networks with their published weights, from the Hugging Face hub."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

from .catalog import Batch, padded_text, random_batch
from .exporter import BATCH, BATCH_AND_LENGTH, Call, Network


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


def distilbert() -> Network:
    module = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return Network(
        Call(module, lambda module, ids, mask: module(ids, attention_mask=mask).last_hidden_state),
        [padded_text(size, tokens, 30000) for size, tokens in ((2, 24), (1, 7), (5, 61))],
        dict.fromkeys(("input_ids", "attention_mask", "last_hidden_state"), BATCH_AND_LENGTH),
    )


def gpt2() -> Network:
    """One step of generation: past keys and values in, the same with this step's appended out."""
    module = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    cached = [f"{layer}.{kind}" for layer in range(module.config.n_layer) for kind in ("key", "value")]

    def step(module: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(module.config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = module(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def sample(size: int, tokens: int, past: int) -> Batch:
        rng = np.random.default_rng(past)
        return {
            "input_ids": rng.integers(0, 50257, (size, tokens)),
            "attention_mask": np.ones((size, past + tokens), np.int64),
            "position_ids": np.tile(np.arange(past, past + tokens), (size, 1)),
            **{f"past.{name}": rng.standard_normal((size, 12, past, 64), np.float32) for name in cached},
        }

    return Network(
        Call(module, step),
        [sample(2, 3, 5), sample(1, 1, 128), sample(1, 64, 0)],
        {
            "input_ids": BATCH_AND_LENGTH,
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": BATCH_AND_LENGTH,
            **{f"past.{name}": {0: "batch", 2: "past"} for name in cached},
            "logits": BATCH_AND_LENGTH,
            **{f"present.{name}": {0: "batch", 2: "total"} for name in cached},
        },
    )


# DETR's backbone is published for timm, which needs torchvision. This is the same network in transformers' names.
BACKBONE_NAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1\.": "embedder.embedder.convolution.",
    r"^bn1\.": "embedder.embedder.normalization.",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def detr() -> Network:
    repository, prefix = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."
    config = transformers.DetrConfig(num_labels=91, backbone_config=transformers.ResNetConfig(out_features=["stage4"]))
    module = transformers.DetrForObjectDetection.from_pretrained(repository, config=config)
    weights = {}
    for name, tensor in safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors")).items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            for pattern, replacement in BACKBONE_NAMES.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
    module.model.backbone.model.load_state_dict(weights)
    rng = np.random.default_rng(0)
    # Several images, since in half precision one image's error depends on the order of the sums. See docs/operators.md.
    return Network(
        Call(module, lambda module, pixels: module(pixels, return_dict=False)[:2]),
        [{"pixel_values": rng.standard_normal(shape, np.float32)} for shape in ((8, 3, 200, 264), (1, 3, 480, 640))],
        {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "logits": BATCH, "boxes": BATCH},
    )


PUBLISHED: dict[str, Callable[[], Network]] = {
    "resnet-50": partial(classifier, "microsoft/resnet-50"),
    "vit-base-patch16-224": partial(classifier, "google/vit-base-patch16-224"),
    "distilbert": distilbert,
    "gpt2": gpt2,
    "detr": detr,
}
