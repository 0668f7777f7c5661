"""Small seeded networks of many architectures, to show that models we have not tuned on open and are right."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from .catalog import Array, Batch, padded_text
from .exporter import BATCH, BATCH_AND_LENGTH, Call, Network, check_tells_inputs_apart, tensors
from .seeded import randomise

VOCABULARY = 500


def noise(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def images(size: int, _: int) -> Batch:
    return {"pixel_values": noise(size, 3, 96, 96)}


def text(size: int, length: int) -> Batch:
    return padded_text(size, length, VOCABULARY)


def decoder(size: int, length: int) -> Batch:
    return {f"decoder_{name}": rows for name, rows in text(size, length // 2).items()}


@dataclass(frozen=True)
class Architecture:
    model: str  # the class in transformers
    sample: Callable[[int, int], Batch]  # from a batch size and a length
    config: Mapping[str, Any]


AXES = {
    "pixel_values": BATCH,
    "input_features": BATCH,
    "input_values": BATCH_AND_LENGTH,
    "input_ids": BATCH_AND_LENGTH,
    "attention_mask": BATCH_AND_LENGTH,
    "decoder_input_ids": {0: "batch", 1: "decoded"},
    "decoder_attention_mask": {0: "batch", 1: "decoded"},
}
IMAGE = {"num_labels": 10, "image_size": 96, "initializer_range": 0.1}
LAYERS = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 160, "initializer_range": 0.1,
}  # fmt: skip
TWO_STACKS = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    "use_cache": False,
}

ARCHITECTURES = {
    "convnext": Architecture(
        "ConvNextForImageClassification", images, IMAGE | {"hidden_sizes": [24, 48, 96, 192], "depths": [1, 1, 2, 1]}
    ),
    "efficientnet": Architecture(
        "EfficientNetForImageClassification",
        images,
        IMAGE | {"width_coefficient": 0.5, "depth_coefficient": 0.5, "hidden_dim": 640},
    ),
    "mobilenet_v2": Architecture("MobileNetV2ForImageClassification", images, IMAGE),
    "mobilevit": Architecture(
        "MobileViTForImageClassification",
        lambda size, _: {"pixel_values": noise(size, 3, 128, 128)},
        IMAGE | {"hidden_sizes": [64, 80, 96], "neck_hidden_sizes": [16, 16, 24, 48, 64, 80, 320], "expand_ratio": 2.0},
    ),
    "segformer": Architecture(
        "SegformerForSemanticSegmentation", images, IMAGE | {"depths": [1, 1, 1, 1], "decoder_hidden_size": 64}
    ),
    "swin": Architecture(
        "SwinForImageClassification",
        images,
        IMAGE
        | {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4], "window_size": 6, "attn_implementation": "eager"},
    ),
    "deberta": Architecture(
        "DebertaV2Model",
        text,
        LAYERS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    ),
    "llama": Architecture("LlamaForCausalLM", text, LAYERS | {"num_key_value_heads": 2, "use_cache": False}),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        lambda size, length: text(size, length) | decoder(size, length),
        TWO_STACKS
        | {
            "d_kv": 16,
            "d_ff": 160,
            "num_layers": 2,
            "num_heads": 4,
            "feed_forward_proj": "gated-gelu",
            "attn_implementation": "eager",
        },
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC",
        lambda size, length: {"input_values": noise(size, 400 * length)},
        LAYERS | {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4},
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        lambda size, length: {"input_features": noise(size, 80, 200)} | decoder(size, length),
        TWO_STACKS
        | {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 160, "max_source_positions": 100}
        | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 160, "init_std": 0.1},
    ),
}


def build(name: str, dynamo: bool) -> Network:
    architecture = ARCHITECTURES[name]
    samples = [architecture.sample(size, length) for size, length in ((2, 24), (1, 9), (5, 37))]
    calibration = architecture.sample(8, 24)
    torch.manual_seed(0)
    kind = getattr(transformers, architecture.model)
    module = Call(
        kind(kind.config_class(**architecture.config)),
        lambda module, *inputs: module(**dict(zip(calibration, inputs, strict=True)))[0],
    )
    randomise(module, list(tensors(calibration)))
    check_tells_inputs_apart(module, samples[0], {name: rows[-2:] for name, rows in calibration.items()})
    return Network(module, samples, {name: AXES[name] for name in calibration} | {"output": BATCH}, dynamo)
