"""A folder of ONNX files and of ONNX Runtime's answers for them, each made when it is first wanted."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from .. import ROOT
from ..timing import ROTATION, pool_of_rows
from .catalog import Batch, save_samples
from .skeleton import reseed
from .synthetic import SYNTHETIC

MINILM, PIPER = "real/all-MiniLM-L6-v2", "more/piper"
DOWNLOADS = {
    MINILM: ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    PIPER: ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def phonemes(count: int) -> Batch:
    """Piper's input: phonemes between blanks, with both noise scales at zero so that the audio is repeatable."""
    ids = np.random.default_rng(count).integers(14, 39, (1, count)) * (np.arange(count) % 2 == 0)
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only when the writing has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_stem(f"{path.stem}.partial{os.getpid()}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Store:
    folder: Path
    torch_python: str = sys.executable
    skeleton: Path | None = None  # of the downloaded MiniLM, to stand for "minilm"

    def path(self, name: str) -> Path:
        return self.folder / ("minilm.reseeded.onnx" if name == "minilm" and self.skeleton else f"{name}.onnx")

    def answers(self, name: str, size: int) -> Path:
        return self.path(name).with_suffix(f".answers{size + ROTATION - 1}.npz")

    def export(self, name: str) -> Path:
        path = self.path(name)
        if path.exists():
            return path
        with whole(path) as partial:
            if name == "minilm" and self.skeleton:
                reseed(self.skeleton, partial)
            elif name in SYNTHETIC:
                onnx.save(SYNTHETIC[name](), partial)
            elif name in DOWNLOADS:
                from huggingface_hub import hf_hub_download

                shutil.copyfile(hf_hub_download(*DOWNLOADS[name]), partial)
                if name == PIPER:
                    save_samples([phonemes(count) for count in (21, 101)], path)
            else:
                done = subprocess.run(
                    [self.torch_python, "-m", "benchmarks.models.export", name, partial, path],
                    cwd=ROOT, env={"OMP_NUM_THREADS": "4", **os.environ}, capture_output=True, text=True,
                )  # fmt: skip
                if done.returncode:
                    raise RuntimeError(f"{self.torch_python} could not export {name}:\n{done.stderr[-3000:]}")
        return path

    def prepare(self, name: str, size: int) -> Path:
        """Export the model, and keep its float32 outputs for batches of up to `size` rows."""
        model, answers = self.export(name), self.answers(name, size)
        if answers.exists() and answers.stat().st_mtime >= model.stat().st_mtime:
            return answers
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # others are preparing too
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        outputs = session.run(None, pool_of_rows([port.name for port in session.get_inputs()], size))
        with whole(answers) as partial:
            np.savez(
                partial, **{port.name: output for port, output in zip(session.get_outputs(), outputs, strict=True)}
            )
        return answers
