"""Lets a lane's thread wake tasks."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from anyio.lowlevel import current_token


class Wakeups:
    """Serves the running event loop. Wakeups that come close together share one signal to it."""

    def __init__(self) -> None:
        # anyio's own way in from a thread waits for the loop to answer, which a lane has no time for.
        self._loop = loop = cast(Any, current_token().native_token)
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._due: deque[Callable[[], None]] = deque()
        self._signalled = False

    def caller(self, wake: Callable[[], None]) -> Callable[[], None]:
        """A function for any thread, which has the loop call `wake`."""
        return partial(self._post, wake)

    def _post(self, wake: Callable[[], None]) -> None:
        self._due.append(wake)
        if not self._signalled:
            self._signalled = True
            with suppress(RuntimeError):  # the loop has ended, and nobody waits
                self._call_soon(self._deliver)

    def _deliver(self) -> None:
        self._signalled = False
        while self._due:
            self._due.popleft()()

    def serves_this_loop(self) -> bool:
        return current_token().native_token is self._loop
