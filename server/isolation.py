"""Keeps a failure in a batch to the request that caused it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Returned = TypeVar("Returned")


def isolating(
    step: Callable[[list[Any]], Returned], requests: list[Any]
) -> Iterator[tuple[list[Any], Returned | Exception]]:
    """Runs `step` on all requests together or, if that fails, on each alone. Only a lone request gets an error."""
    outcome: Returned | Exception
    try:
        outcome = step(requests)
    except Exception as error:
        outcome = error
    if isinstance(outcome, Exception) and len(requests) > 1:
        for request in requests:
            yield from isolating(step, [request])
    else:
        yield requests, outcome
