"""Exports one model, in a Python that has PyTorch. `Store.export` runs it."""

import sys
from pathlib import Path

from . import seeded
from .catalog import FAMILIES, input_names, random_batch, save_samples
from .exporter import BATCH, BATCH_AND_LENGTH, Network, check_tells_inputs_apart, write


def seeded_network(name: str, dynamo: bool) -> Network:
    module, inputs = seeded.build(name), input_names(name)
    samples = [random_batch(inputs, 2, seed) for seed in (1, 2)]
    check_tells_inputs_apart(module, *samples)
    axes, output = (BATCH_AND_LENGTH, "last_hidden_state") if FAMILIES[name] == "text" else (BATCH, "logits")
    return Network(module, samples, dict.fromkeys((*inputs, output), axes), dynamo)


def network(name: str) -> Network:
    stem = name.rpartition("/")[2]
    base, dynamo = stem.removesuffix("-dynamo"), stem.endswith("-dynamo")
    if "/" not in name:
        return seeded_network(base, dynamo)
    from . import architectures, published  # both import transformers, which is slow

    return published.PUBLISHED[base]() if base in published.PUBLISHED else architectures.build(base, dynamo)


def main(name: str, partial_file: str, final_file: str) -> None:
    chosen = network(name)
    write(chosen, Path(partial_file))
    if name.startswith("more/"):
        save_samples(chosen.samples, Path(final_file))


if __name__ == "__main__":
    main(*sys.argv[1:])
