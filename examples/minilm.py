"""The parts of all-MiniLM-L6-v2 around its network: the download, text to tokens, and tokens' states to vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

Array = npt.NDArray[Any]
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt")


def read_sentences(path: Path) -> list[str]:
    sentences = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not sentences:
        raise SystemExit(f"{path}: got no text, expected a sentence on each line")
    return sentences


class MiniLM:
    def __init__(self) -> None:
        self.file = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    def tokenize(self, texts: Sequence[str]) -> dict[str, Array]:
        """A batch as long as its longest text."""
        encodings = self.tokenizer.encode_batch(list(texts), padding=Padding(), truncation=Truncation(256))
        return {
            "input_ids": np.array([encoding.ids for encoding in encodings]),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
            "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
        }


def unit_vectors(batch: dict[str, Array], outputs: dict[str, Array]) -> Array:
    """The direction of the mean of each text's tokens, without its padding."""
    sums = (outputs["last_hidden_state"] * batch["attention_mask"][..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)
