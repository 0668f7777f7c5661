"""Keeps an event loop prompt while another thread compiles a model in Python."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A loop waits this long for the GIL after each system call, and a timer takes two. Python's own is 5 ms.
TURN_SECONDS = 5e-4

_lock = threading.Lock()
_users = 0
_usual = 0.0


@contextmanager
def brief_turns() -> Iterator[None]:
    """Shortens the interpreter's switch interval until the last such block ends."""
    global _users, _usual
    with _lock:
        if not _users:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual, TURN_SECONDS))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                sys.setswitchinterval(_usual)
