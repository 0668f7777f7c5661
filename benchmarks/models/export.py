"""Exports one model, in a Python that has PyTorch: python -m benchmarks.models.export NAME FILE."""

import sys
from pathlib import Path

from . import seeded
from .catalog import FAMILIES, input_names, random_batch
from .exporter import BATCH, BATCH_AND_LENGTH, Network, check_tells_inputs_apart, write


def seeded_network(name: str, dynamo: bool) -> Network:
    module, inputs = seeded.build(name), input_names(name)
    samples = [random_batch(inputs, 2, seed) for seed in (1, 2)]
    check_tells_inputs_apart(module, *samples)
    axes, output = (BATCH_AND_LENGTH, "last_hidden_state") if FAMILIES[name] == "text" else (BATCH, "logits")
    return Network(module, samples, dict.fromkeys((*inputs, output), axes), dynamo)


def network(name: str) -> Network:
    group, _, stem = name.rpartition("/")
    if group in ("", "dynamo"):
        return seeded_network(stem, dynamo=bool(group))
    from . import published

    return published.classifier({"resnet-50": "microsoft/", "vit-base-patch16-224": "google/"}[stem] + stem)


if __name__ == "__main__":
    write(network(sys.argv[1]), Path(sys.argv[2]))
