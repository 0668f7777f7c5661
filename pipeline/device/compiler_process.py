"""The script that `compiler.py` runs. It does not import headrace, which would take a second."""

import os
import pickle
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import pyopencl

cl: Any = pyopencl


@cache
def context_on(platform: int, index: int, name: str) -> Any:
    device = cl.get_platforms()[platform].get_devices()[index]
    if device.name != name:
        raise SystemExit("this process sees other devices")
    return cl.Context([device])


def build(context: Any, content: str | bytes, options: bytes) -> bytes | None:
    try:
        given = (content,) if isinstance(content, str) else (context.devices, [content])
        program = cl._cl._Program(context, *given)
        program._build(options)
        return bytes(program.get_info(cl.program_info.BINARIES)[0])
    except cl.Error:
        return None


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    with suppress(EOFError):
        while True:
            place, content, options = pickle.load(sys.stdin.buffer)
            pickle.dump(build(context_on(*place), content, options), answers)
            answers.flush()


if __name__ == "__main__":
    serve()
