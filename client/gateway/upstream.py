"""The gateway's calls to one model of its server. They fail at once where the other clients would wait."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic

import grpc

from dalidet.admit.images import ppm_header
from dalidet.builds.card import Card
from dalidet.client.rpc.connection import Connection, build_of, card_in, outputs_in
from dalidet.client.rpc.dispatcher import Dispatcher, Pace, default_concurrency
from dalidet.client.rpc.failures import OUTAGES, FailureKind, classify, is_finite
from dalidet.client.tiles import Tiler
from dalidet.detections import Arrays, Detections
from dalidet.errors import NOT_FINITE, InputError, ServerError
from dalidet.interfaces import Returned

_ANSWER_AGE_S = 1.0  # the server may change its builds, and with them the limit on a file's size
_TRIES = 3  # the card that is asked for at a rollout may still be the old one
_QUEUE_SHARES = 8  # the tiles of one picture take one of these, and leave the rest to other callers
_GREY = ppm_header(8, 8) + b"\x80" * 192


class Unavailable(ServerError):
    """It may answer later."""


class Overloaded(Unavailable):
    pass


class NotServed(Unavailable):
    """The server answers, but has no model of this name."""


class SharedQuestion(Generic[Returned]):
    """Requests share one question to the server, and its answer for a while."""

    def __init__(self, ask: Callable[[], Coroutine[Any, Any, Returned]]) -> None:
        self._ask = ask
        self._asking: asyncio.Task[Returned] | None = None
        self._answered_at = -math.inf

    async def answer(self) -> Returned:
        asking = self._asking
        if not asking or (asking.done() and time.monotonic() > self._answered_at + _ANSWER_AGE_S):
            self._asking = asking = asyncio.create_task(self._ask_now())
        return asking.result() if asking.done() else await asyncio.shield(asking)

    def forget(self) -> None:
        self._answered_at = -math.inf

    async def _ask_now(self) -> Returned:
        self.forget()  # so that an error is not kept
        answer = await self._ask()
        self._answered_at = time.monotonic()
        return answer


class Upstream:
    """For one event loop. The server need not be up yet."""

    def __init__(self, connection: Connection, timeout_s: float) -> None:
        self._connection, self._timeout_s = connection, timeout_s
        self._build = SharedQuestion(self._ask_for_build)

    async def card(self) -> Card:
        return (await self._build.answer())[0]

    async def detect(self, file: bytes, *, tile: bool = False) -> tuple[Detections, Card]:
        """With the card of the version that answered. Raises `InputError` for a refused file."""
        for _ in range(_TRIES):
            card, build = await self._build.answer()
            outputs = await (self._dispatched(file, card, tile=True) if tile else self._sent_once(file, card, build))
            if outputs is not None:
                return Detections.from_outputs(outputs, card.class_names), card
            self._build.forget()
        raise Unavailable("the server is changing its model")

    async def check(self) -> None:
        """Raises `ServerError` unless a real picture is answered. A full queue is no fault."""
        with suppress(Overloaded, InputError):
            await self.detect(_GREY)

    async def _ask_for_build(self) -> tuple[Card, str]:
        call = await _ended(self._connection.ask_config("detect", self._timeout_s))
        if error := call.exception():
            kinds = {FailureKind.CREDENTIALS: ServerError, FailureKind.UNKNOWN_MODEL: NotServed}
            raise kinds.get(classify(error), Unavailable)(self._connection.describe(error))
        card = card_in(call.result().config)
        return card, build_of(card)

    async def _sent_once(self, file: bytes, card: Card, build: str) -> Arrays | None:
        """The server's answer, or None if the server no longer has the build of `card`."""
        call = await _ended(self._connection.infer("detect", {"IMAGE": file}, self._timeout_s, build=build))
        if error := call.exception():
            if classify(error) is FailureKind.OTHER_BUILD:
                return None
            self._raise_if_certain(error)
            # NVIDIA's backends fail a whole batch over one file, and the dispatcher settles whose it was.
            return await self._dispatched(file, card, tile=False)
        if call.result().model_version != str(card.model_version):
            return None
        if not is_finite(outputs := outputs_in(call.result())):
            raise ServerError(NOT_FINITE)
        return outputs

    def _raise_if_certain(self, error: grpc.RpcError) -> None:
        kind, details = classify(error), self._connection.details(error)
        if kind is FailureKind.BAD_INPUT:
            raise InputError(details.removeprefix("IMAGE: "))
        if kind is FailureKind.CREDENTIALS:
            raise ServerError(self._connection.describe(error))
        if kind is FailureKind.OVERLOAD:
            raise Overloaded(f"the server is overloaded: {details}")
        if kind is FailureKind.TIMEOUT:
            raise Unavailable(f"the server gave no answer within {self._timeout_s:g} s")
        if kind in OUTAGES:
            raise Unavailable(f"the server is not available: {details}")

    async def _dispatched(self, file: bytes, card: Card, *, tile: bool) -> Arrays | None:
        """As `_sent_once`, but on a thread and with retries. One refused tile must not cost all the others."""
        in_flight = min(default_concurrency(card), max(1, card.scheduling.max_queue_size // _QUEUE_SHARES))
        pace, cancel = Pace(in_flight, self._timeout_s, self._timeout_s if tile else 0), threading.Event()
        dispatcher = Dispatcher([self._connection], card, "detect", pace, cancel=cancel)
        outcomes = (Tiler(dispatcher, card) if tile else dispatcher).run([(None, {"IMAGE": file})])
        try:
            [outcome] = await asyncio.to_thread(list, outcomes)
            if outcome.error:
                raise outcome.error
        except InputError as error:
            raise InputError(str(error).removeprefix("IMAGE: ")) from None
        except ServerError:
            self._build.forget()
            if build_of(await self.card()) != build_of(card):
                return None
            if tile:  # one plain request tells an outage or a full queue from a fault of the model
                await self.detect(_GREY)
            raise
        finally:
            cancel.set()
        return outcome.outputs if outcome.model_version == str(card.model_version) else None


async def _ended(call: grpc.Future) -> grpc.Future:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    call.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    try:
        await done.wait()
    finally:
        call.cancel()
    return call
