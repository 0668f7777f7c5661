"""Compiles in another process, for NVIDIA's driver.

While that driver turns PTX into machine code, which takes seconds for a relay, every launch and allocation in the
process waits, and with them the event loop. It keeps the machine code in a cache on disk, so a program that another
process has just built loads at once.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.device.driver import cl, forked

IDLE_SECONDS = 5.0  # then the process ends, since its context takes hundreds of megabytes of the GPU
SCRIPT = Path(__file__).with_name("compiler_process.py")


class Compiler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: threading.Timer | None = None
        # In a frozen or embedding program, the executable is the application.
        self._works = Path(sys.executable or "").name.lower().startswith("python")

    def build(self, device: Any, content: str | bytes, options: bytes) -> bytes | None:
        """The binary of this source or binary. None if the caller must build it, and so learn of any error."""
        place = cl.get_platforms().index(device.platform), device.platform.get_devices().index(device), device.name
        with self._lock:
            if not self._works:
                return None
            if self._timer:
                self._timer.cancel()
            try:
                process = self._process = self._process or _start()
                assert process.stdin and process.stdout
                pickle.dump((place, content, options), process.stdin)
                process.stdin.flush()
                binary: bytes | None = pickle.load(process.stdout)
            except BaseException as error:
                self._end()  # or its late answer would be taken for the next program's
                if not isinstance(error, Exception):
                    raise
                self._works = False  # as where the GPU admits one process only
                return None
            self._timer = threading.Timer(IDLE_SECONDS, self._rest)
            self._timer.daemon = True
            self._timer.start()
            return binary

    def close(self) -> None:
        if not forked():
            with self._lock:
                self._end()

    def _rest(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._end()

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:  # closes the pipes, and waits
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", SCRIPT],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the application to handle
    )


compiler = Compiler()
atexit.register(compiler.close)
