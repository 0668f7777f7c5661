"""Lets a lane's thread wake tasks."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import anyio
from anyio.lowlevel import current_token


class Wakeups:
    """Serves the running event loop. Events that are set close together share one signal to it."""

    def __init__(self) -> None:
        # anyio's own way in from a thread waits for the loop to answer, which a lane has no time for.
        self._loop = loop = cast(Any, current_token().native_token)
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._events: deque[anyio.Event] = deque()
        self._signalled = False

    def setter(self, event: anyio.Event) -> Callable[[], None]:
        """A function that sets the event from any thread."""
        return partial(self._post, event)

    def _post(self, event: anyio.Event) -> None:
        self._events.append(event)
        if not self._signalled:
            self._signalled = True
            with suppress(RuntimeError):  # the loop has ended, and nobody waits
                self._call_soon(self._deliver)

    def _deliver(self) -> None:
        self._signalled = False
        while self._events:
            self._events.popleft().set()

    def serves_this_loop(self) -> bool:
        return current_token().native_token is self._loop
