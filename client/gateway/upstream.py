"""The gateway's calls to its server. They fail at once where the other clients would wait."""

import asyncio
import math
import time
from contextlib import suppress

import grpc

from dalidet.builds.card import Card
from dalidet.client.rpc.connection import Access, Connection, build_of, card_in, outputs_in
from dalidet.client.rpc.dispatcher import Dispatcher, Pace
from dalidet.client.rpc.failures import OUTAGES, FailureKind, classify, is_finite
from dalidet.detections import Detections
from dalidet.errors import NOT_FINITE, InputError, ServerError

_CARD_AGE_S = 1.0  # the server may change its build, and with it the limit on a file's size
_GREY = b"P6\n8 8\n255\n" + b"\x80" * 192


class Unavailable(ServerError):
    """It may answer later."""


class Overloaded(Unavailable):
    pass


class Upstream:
    """For one event loop. The server need not be up yet."""

    def __init__(self, url: str, name: str, access: Access | None, timeout_s: float) -> None:
        self._connection, self._pace = Connection(url, name, access), Pace(1, timeout_s, patience_s=0)
        self._asking: asyncio.Task[tuple[Card, str]] | None = None
        self._asked_at = -math.inf

    async def card(self) -> Card:
        return (await self._build())[0]

    async def detect(self, file: bytes) -> tuple[Detections, Card]:
        """With the card of the build that answered. Raises `InputError` for a refused file."""
        for _ in range(2):
            card, build = await self._build()
            call = await _ended(self._connection.infer("detect", {"IMAGE": file}, self._pace.timeout_s, build=build))
            error = call.exception()
            if not error and call.result().model_version == str(card.model_version):
                outputs = outputs_in(call.result())
                if not is_finite(outputs):
                    raise ServerError(NOT_FINITE)
                return Detections.from_outputs(outputs, card.class_names), card
            if error and classify(error) is not FailureKind.OTHER_BUILD:
                self._raise_if_certain(error)
                return await asyncio.to_thread(self._with_retries, file, card), card
            self._asked_at = -math.inf
        raise Unavailable("the server is changing its model")

    async def check(self) -> None:
        """Raises `ServerError` unless a real picture is answered. A full queue is no fault."""
        with suppress(Overloaded, InputError):
            await self.detect(_GREY)

    async def _build(self) -> tuple[Card, str]:
        """Requests share one question, and its answer for a while."""
        asking = self._asking
        is_old = asking and asking.done() and (asking.exception() or time.monotonic() > self._asked_at + _CARD_AGE_S)
        if not asking or is_old:
            self._asking = asking = asyncio.create_task(self._ask())
        return asking.result() if asking.done() else await asyncio.shield(asking)

    async def _ask(self) -> tuple[Card, str]:
        call = await _ended(self._connection.ask_config("detect", self._pace.timeout_s))
        if error := call.exception():
            refused = classify(error) is FailureKind.CREDENTIALS
            raise (ServerError if refused else Unavailable)(self._connection.describe(error))
        card, self._asked_at = card_in(call.result().config), time.monotonic()
        return card, build_of(card)

    def _raise_if_certain(self, error: grpc.RpcError) -> None:
        kind, details = classify(error), self._connection.details(error)
        if kind is FailureKind.BAD_INPUT:
            raise InputError(details.removeprefix("IMAGE: "))
        if kind is FailureKind.CREDENTIALS:
            raise ServerError(self._connection.describe(error))
        if kind is FailureKind.OVERLOAD:
            raise Overloaded(f"the server is overloaded: {details}")
        if kind is FailureKind.TIMEOUT:
            raise Unavailable(f"the server gave no answer within {self._pace.timeout_s:g} s")
        if kind in OUTAGES:
            raise Unavailable(f"the server is not available: {details}")

    def _with_retries(self, file: bytes, card: Card) -> Detections:
        """NVIDIA's backends fail a whole batch over one file, and the dispatcher settles whose it was."""
        [outcome] = Dispatcher([self._connection], card, "detect", self._pace).run([(None, {"IMAGE": file})])
        if outcome.error:
            raise outcome.error
        return Detections.from_outputs(outcome.outputs, card.class_names)


async def _ended(call: grpc.Future) -> grpc.Future:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    call.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    try:
        await done.wait()
    finally:
        call.cancel()
    return call
