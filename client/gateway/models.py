"""Which of its server's models a caller of the gateway means, and the thresholds of each."""

import asyncio
import re
from contextlib import suppress

from fastapi import HTTPException

from dalidet.builds.card import Card
from dalidet.client.gateway.upstream import NotServed, SharedQuestion, Unavailable, Upstream
from dalidet.client.rpc.connection import Connection
from dalidet.errors import InputError, ServerError
from dalidet.thresholds import Thresholds, ThresholdsFile, thresholds_for

UNNAMED = "default"  # what callers call the model that was built without a name
_POSSIBLE_NAME = re.compile(r"[\w-]{1,80}", re.ASCII)  # the server is asked for no other


def public_name(name: str) -> str:
    return name or UNNAMED


class Models:
    """The connection's own model is for callers who name none, and the thresholds of `file` are for it alone."""

    def __init__(self, connection: Connection, timeout_s: float, file: ThresholdsFile | None) -> None:
        self.usual_name = connection.name
        self._connection, self._timeout_s, self._file = connection, timeout_s, file
        self._needs_usual = bool(connection.name or file)
        self._found = {"": Upstream(connection, timeout_s)}  # and the names that the server has, but no others
        self._listing = SharedQuestion(lambda: asyncio.to_thread(connection.cards, timeout_s))
        self._fitted: dict[tuple[str, int], Thresholds] = {}

    async def cards(self) -> list[Card]:
        try:
            return await self._listing.answer()
        except ServerError as error:
            raise Unavailable(f"the server does not list its models: {error}") from None

    async def find(self, name: str) -> tuple[Upstream, Card]:
        """The model that a caller names. If there is none, the error lists those that exist."""
        if upstream := self._found.get(name):
            try:
                return upstream, await upstream.card()
            except NotServed:
                pass
        elif _POSSIBLE_NAME.fullmatch(name):
            for own_name in [name, ""] if name == UNNAMED else [name]:
                with suppress(NotServed):
                    upstream = Upstream(self._connection.for_build(own_name), self._timeout_s)
                    card = await upstream.card()
                    return self._found.setdefault(name, upstream), card
        if name:
            self._found.pop(name, None)
        raise await self._absence_of(name)

    async def check(self) -> None:
        """Raises `ServerError` unless the usual model answers a picture or, where there is none, every live one does.

        Callers need no token for this, so its errors do not list the models.
        """
        try:
            await self._check(self._found[""])
        except NotServed:
            live = [] if self._needs_usual else [card for card in await self.cards() if card.version_of is None]
            if not live:
                raise
            for card in live:
                await self._check(Upstream(self._connection.for_build(card.name), self._timeout_s))

    def thresholds_of(self, card: Card) -> Thresholds:
        """The server's model may change, and thresholds that do not fit it are no fault of the caller."""
        if self._file is None or card.name != self.usual_name:
            return thresholds_for(card)
        if (model := (card.weights_sha256, hash(tuple(card.class_names.items())))) not in self._fitted:
            try:
                self._fitted[model] = self._file.for_model(card)
            except InputError as error:
                raise Unavailable(str(error)) from None
        return self._fitted[model]

    async def _check(self, upstream: Upstream) -> None:
        await upstream.check()
        self.thresholds_of(await upstream.card())

    async def _absence_of(self, name: str) -> Exception:
        """404 where the caller can mend it, and otherwise 503."""
        missing = f"the server has no model called {(name or public_name(self.usual_name))[:80]}"
        try:
            names = [public_name(card.name) for card in await self.cards()]
        except Unavailable as error:
            return HTTPException(404, f"{missing}, and {error}") if name else Unavailable(f"{missing}, and {error}")
        if not names:
            return Unavailable("the server has loaded no model that dalidet built")
        listed = f"its models are: {', '.join(names)}"
        if name:
            return HTTPException(404, f"{missing}; {listed}")
        if self._needs_usual:
            return Unavailable(f"{missing}; {listed}. Start the gateway with the right --name")
        return HTTPException(404, f"add ?model=NAME, since the server has no default model; {listed}")
