"""What tuning found, on disk. Whatever is wrong with the folder only costs time."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from headrace.device.programs import read_checked, write_checked
from headrace.kernels.choices import Choices
from headrace.kernels.launch import Lowered


@dataclass(frozen=True)
class Found:
    effort: str
    choices: Choices


class Results:
    """One file for each device, driver, set of untuned kernels, and power of two of each input size."""

    def __init__(self, cache: Path, device: object) -> None:
        self._folder, self._device = cache / "tuning", repr(device)
        self._found: dict[str, Found | None] = {}
        self._stored: set[str] = set()  # listed once, so that an untuned model never touches the disk
        with suppress(OSError):
            self._stored = {path.name for path in self._folder.iterdir()}

    def find(self, untuned: Lowered) -> Found | None:
        if not self._stored or (key := self._key(untuned)) not in self._stored:
            return None
        if key not in self._found:
            self._found[key] = None
            with suppress(ValueError, KeyError, TypeError):
                content = json.loads(read_checked(self._folder / key) or b"")
                self._found[key] = Found(content["effort"], Choices(dict(content["picks"])))
        return self._found[key]

    def keep(self, untuned: Lowered, found: Found) -> None:
        self._found[key := self._key(untuned)] = found
        self._stored.add(key)
        write_checked(self._folder / key, json.dumps({"effort": found.effort, "picks": found.choices.picks}).encode())

    def _key(self, untuned: Lowered) -> str:
        sizes = [[(size - 1).bit_length() for size in port.shape] for port in untuned.inputs.values()]
        digest = hashlib.sha256(repr((self._device, sizes, len(untuned.launches))).encode())
        for source in dict.fromkeys(launch.source for launch in untuned.launches):
            digest.update(source.text.encode())
        return digest.hexdigest()
