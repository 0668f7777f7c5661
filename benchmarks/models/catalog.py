"""The networks that speed is measured on, and random batches for them. Needs no PyTorch."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Batch = dict[str, Array]
Family = Literal["cnn", "text", "vit"]

TOKENS = 128

REFERENCE: dict[str, Family] = {"resnet50": "cnn", "mobilenet_v2": "cnn", "minilm": "text", "vit_b_16": "vit"}
# Nothing is tuned on these. Once one has led to a change, all three are retired and new ones take their place.
UNTUNED: dict[str, Family] = {"efficientnet_b0": "cnn", "bert_half": "text", "vit_m_16": "vit"}
RETIRED: dict[str, Family] = {"resnet34": "cnn", "bert_medium": "text", "vit_s_16": "vit"}
RETIRED |= {"mnasnet1_0": "cnn", "bert_mini": "text", "vit_b_32": "vit"}
RETIRED |= {"regnet_x_800mf": "cnn", "bert_small": "text", "vit_ti_16": "vit"}
FAMILIES = REFERENCE | UNTUNED | RETIRED

# Published weights, which need the network to fetch.
REAL = ("real/resnet-50", "real/vit-base-patch16-224", "real/all-MiniLM-L6-v2")
PUBLISHED = ("more/distilbert", "more/gpt2", "more/detr", "more/piper")
# Small and seeded, each from both of PyTorch's exporters.
ARCHITECTURES = tuple(
    f"more/{name}{exporter}"
    for name in (
        "convnext", "efficientnet", "mobilenet_v2", "mobilevit", "segformer", "swin",
        "deberta", "llama", "t5", "wav2vec2", "whisper",
    )
    for exporter in ("", "-dynamo")
)  # fmt: skip


def random_batch(inputs: Collection[str], size: int, seed: int, tokens: int = TOKENS) -> Batch:
    """Random values for the named inputs of an image classifier or a text encoder."""
    rng = np.random.default_rng(seed)
    makers: dict[str, Callable[[], Array]] = {
        "pixel_values": lambda: rng.standard_normal((size, 3, 224, 224), np.float32),
        "input_ids": lambda: rng.integers(1000, 30000, (size, tokens)),
        "attention_mask": lambda: np.ones((size, tokens), np.int64),
        "token_type_ids": lambda: np.zeros((size, tokens), np.int64),
    }
    return {name: makers[name]() for name in inputs}


def padded_text(size: int, tokens: int, vocabulary: int) -> Batch:
    """Token ids, and a mask that cuts every row but the first short."""
    rng = np.random.default_rng(tokens)
    lengths = np.append(tokens, rng.integers(1, tokens + 1, size - 1))
    mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1, vocabulary, (size, tokens)) * mask, "attention_mask": mask}


def save_samples(samples: Sequence[Batch], model: Path) -> None:
    for index, sample in enumerate(samples):
        np.savez(model.with_suffix(f".inputs{index}.npz"), allow_pickle=False, **sample)


def load_samples(model: Path) -> list[Batch]:
    """The inputs kept beside a model that `random_batch` cannot feed."""
    samples = []
    for path in sorted(model.parent.glob(f"{model.stem}.inputs*.npz")):
        with np.load(path) as archive:
            samples.append(dict(archive))
    return samples


def input_names(model: str) -> tuple[str, ...]:
    """The inputs of a network as PyTorch runs it."""
    return ("input_ids", "attention_mask") if FAMILIES[model] == "text" else ("pixel_values",)


def relative_error(found: Array, expected: Array) -> float:
    """Relative L2 error in float64: infinite if the shapes differ, and NaN if a value is."""
    if found.shape != expected.shape:
        return float("inf")
    exact = expected.astype(np.float64)
    # Not np.linalg.norm: BLAS leaves its threads spinning, and they would slow the next round.
    return float(np.sqrt(np.square(found - exact).sum() / max(float(np.square(exact).sum()), 1e-60)))
