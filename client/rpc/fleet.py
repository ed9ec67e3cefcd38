"""Several servers, which must all serve the same model."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from dalidet.builds.card import Card
from dalidet.client.rpc.connection import ENSEMBLES, VERSION_NAME, Access, Connection, card_in
from dalidet.client.rpc.dispatcher import default_concurrency
from dalidet.errors import InputError, ServerError

log = logging.getLogger(__name__)

_NOTICING_S = 10.0  # in which a watching server begins on a version that has just been built
_LOADING_S = 1800.0  # a GPU may compile it first
_ASKING_S = 0.2


@dataclass(frozen=True)
class Fleet:
    connections: list[Connection]
    absent: list[Connection]  # those that did not answer at the start
    card: Card
    version: str  # Triton's

    def concurrencies(self) -> list[int]:
        """The default for each server. One that is absent is taken to have one GPU."""
        return [
            default_concurrency(self.card, 1 if one in self.absent else one.gpu_count(self.card))
            for one in self.connections
        ]

    def serves(self, role: str) -> bool:
        """Whether every server that is there has this ensemble."""
        return not any(one.ask_config(role).exception() for one in self.connections if one not in self.absent)


@contextmanager
def open_connections(urls: Sequence[str], name: str, access: Access | None) -> Iterator[list[Connection]]:
    if not urls or len(set(urls)) < len(urls):
        raise InputError("give at least one --url, and each only once")
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Connection(url, name, access))) for url in urls]


@contextmanager
def open_fleet(urls: Sequence[str], name: str, access: Access | None) -> Iterator[Fleet]:
    """Raises `ServerError` only if no server answers; the others are listed as absent.

    If `name` is that of a version, it waits for a server that is still loading it.
    """
    with open_connections(urls, name, access) as connections:
        cards: dict[Connection, Card] = {}
        errors: dict[Connection, ServerError] = {}
        for connection in connections:
            try:
                if VERSION_NAME.fullmatch(name):
                    _wait_while_loading(connection)
                cards[connection] = connection.card()
            except ServerError as error:
                errors[connection] = error
        if not cards:
            raise ServerError("; ".join(map(str, errors.values())))
        (first, card), *others = cards.items()
        for connection, other in others:
            if other.fingerprint() != card.fingerprint():
                raise InputError(
                    f"{first.url} and {connection.url} serve different models; give --url only servers of one model"
                )
        for problem in errors.values():
            log.warning("starting without a server: %s", problem)
        yield Fleet(connections, list(errors), card, first.version())


def check_reachable(urls: Sequence[str], name: str, access: Access | None) -> None:
    with open_connections(urls, name, access) as connections:
        for connection in connections:
            connection.version()


def wait_for_version(urls: Sequence[str], name: str, card: Card, access: Access | None, timeout_s: float) -> None:
    """Waits until every server has all the ensembles of `card` loaded under `name`."""
    deadline = time.monotonic() + timeout_s
    with open_connections(urls, name, access) as connections:
        for connection in connections:
            while not _serves(connection, card):
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"{connection.url} has not loaded version {card.model_version} after {timeout_s:g} s; "
                        "check that it serves this repository with dalidet serve --watch, and look in its log"
                    )
                time.sleep(_ASKING_S)


def _wait_while_loading(connection: Connection) -> None:
    """Returns once the server has the version, or shows no sign of work: the name may be mistyped."""
    began = busy_at = time.monotonic()
    has_told = False
    with suppress(ServerError):  # the caller's next question meets the same fault, unless only this one is barred
        while not _has_version(connection) and time.monotonic() < min(busy_at + _NOTICING_S, began + _LOADING_S):
            if connection.is_loading():
                busy_at = time.monotonic()
                if not has_told:
                    log.info("Waiting for %s to load %s", connection.url, connection.name)
                has_told = True
            time.sleep(_ASKING_S)


def _has_version(connection: Connection) -> bool:
    with suppress(ServerError):
        return _serves(connection, connection.card())
    return False


def _serves(connection: Connection, card: Card) -> bool:
    def identity(one: Card) -> object:
        return one.model_version, one.fingerprint(), one.thresholds

    roles = [role for role in ENSEMBLES if role != "sample" or card.sample]
    with suppress(ServerError):
        return all(identity(card_in(connection.config(role))) == identity(card) for role in roles)
    return False
