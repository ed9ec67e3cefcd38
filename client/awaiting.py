"""Waits for servers to take up a version."""

import time
from collections.abc import Sequence
from contextlib import suppress

from dalidet.card import Card
from dalidet.client.connection import Access, Connection, card_in
from dalidet.client.fleet import open_connections
from dalidet.errors import ServerError


def check_reachable(urls: Sequence[str], name: str, access: Access | None) -> None:
    with open_connections(urls, name, access) as connections:
        for connection in connections:
            connection.version()


def wait_for_version(urls: Sequence[str], name: str, card: Card, access: Access | None, timeout_s: float) -> None:
    """Until every server has all the ensembles of `card` loaded under `name`."""
    deadline = time.monotonic() + timeout_s
    with open_connections(urls, name, access) as connections:
        for connection in connections:
            while not _serves(connection, card):
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"{connection.url} has not taken up version {card.model_version} after {timeout_s:g} s; "
                        "it must watch this repository (dalidet serve --watch); its log tells of a failed load"
                    )
                time.sleep(0.2)


def _serves(connection: Connection, card: Card) -> bool:
    roles = ["detect", "evaluate", "preprocess", *["sample"] * bool(card.sample)]
    with suppress(ServerError):
        found = [card_in(connection.config(role)) for role in roles]
        return all((one.model_version, one.fingerprint()) == (card.model_version, card.fingerprint()) for one in found)
    return False
