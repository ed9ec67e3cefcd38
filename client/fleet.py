"""The servers that share a replay. They must all serve the same model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from dalidet.card import Card
from dalidet.client.connection import Access, Connection
from dalidet.errors import InputError, ServerError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fleet:
    connections: list[Connection]
    absent: list[Connection]  # those that did not answer at the start
    card: Card
    version: str  # Triton's


@contextmanager
def open_connections(urls: Sequence[str], name: str, access: Access | None) -> Iterator[list[Connection]]:
    if not urls or len(set(urls)) < len(urls):
        raise InputError("give at least one --url, and each only once")
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Connection(url, name, access))) for url in urls]


@contextmanager
def open_fleet(urls: Sequence[str], name: str, access: Access | None) -> Iterator[Fleet]:
    """One server that answers is enough to begin."""
    with open_connections(urls, name, access) as connections:
        cards: dict[Connection, Card] = {}
        errors: dict[Connection, ServerError] = {}
        for connection in connections:
            try:
                cards[connection] = connection.card()
            except ServerError as error:
                errors[connection] = error
        if not cards:
            raise ServerError("; ".join(map(str, errors.values())))
        (first, card), *others = cards.items()
        for connection, other in others:
            if other.fingerprint() != card.fingerprint():
                raise InputError(f"{first.url} and {connection.url} serve different models; replay them apart")
        for problem in errors.values():
            log.warning("starting without a server: %s", problem)
        yield Fleet(connections, list(errors), card, first.version())
