"""Every layer of a model repeats the same index arithmetic, so a trace does each piece of it once."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

# Results may refer to weights, which must not outlive their model, so there is no table for the whole process.
_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def remembered[F: Callable[..., Any]](function: F) -> F:
    """For a pure function of hashable arguments. What it asks of a Size stays on the tape from the first call."""

    @wraps(function)
    def lookup(*arguments: Hashable) -> Any:
        if (results := _results.get()) is None:
            return function(*arguments)
        if (result := results.get(key := (function, arguments))) is None:
            result = results[key] = function(*arguments)
        return result

    return cast(F, lookup)
