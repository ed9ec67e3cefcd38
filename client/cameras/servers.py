"""The servers of one model, through rollouts and outages.

A run's dispatcher waits for a lost server and tries again. A live frame is worthless by then, so it is given up.
"""

import itertools
import logging
import random
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from dalidet.builds.card import Card
from dalidet.client.cameras.account import Cause, Dropped
from dalidet.client.rpc.connection import STREAM_ENSEMBLE, Access, Connection, Inputs, build_of, card_in, outputs_in
from dalidet.client.rpc.dispatcher import Outcome, Tag
from dalidet.client.rpc.failures import OUTAGES, FailureKind, classify, is_finite
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.tiles import Tiler
from dalidet.data.video.streams import ID_BYTES, NO_PICTURE, Order, Verb
from dalidet.detections import Arrays, Detections
from dalidet.errors import NOT_FINITE, STREAM_LOST, DalidetError, InputError
from dalidet.interfaces import Resource

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_S = 30.0

_TRIES = 3
_ASKING_S, _ASKING_LOST_S = 2.0, 0.25
_BRIEF_S = 2.0  # the deadline of a request that decodes nothing
_TILES_IN_FLIGHT = 8
_CHANGING = "the server is changing its model"


@dataclass(frozen=True)
class Address:
    urls: Sequence[str]
    name: str  # of the model, for a camera that names none
    access: Access | None
    timeout_s: float

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= 86_400:
            raise InputError(f"--timeout is from 0 to a day, not {self.timeout_s:g} s")


class _Build(NamedTuple):
    card: Card
    mark: str  # by which a request names it


@dataclass(eq=False)
class _Server:
    connection: Connection
    build: _Build | None = None  # None while it is away
    absence: str = ""  # why; empty until it has been asked

    def ask(self) -> None:
        """For its card, which is replaced only if it has changed."""
        try:
            card = card_in(self.connection.config())
        except (DalidetError, ValueError) as error:  # gRPC raises the second once the channel is closed
            self.build, self.absence = None, str(error)
            return
        if not (build := self.build) or build.card != card:
            self.build = _Build(card, build_of(card))


class Refused(Dropped):
    """A server will not decode this stream, however often it is asked."""


class Unanswered(Dropped):
    """A request got no answer within its timeout. Its frames are too old to be sent again."""


class Tie(Resource):
    """One camera's own connection to one server, which holds its decoder. For one thread at a time."""

    def __init__(self, server: _Server, timeout_s: float) -> None:
        self._server, self._timeout_s, self._connection = server, timeout_s, server.connection.pinned()
        self._own_card: Card | None = None

    def close(self) -> None:
        self._connection.close()

    def has_a_decoder(self) -> bool:
        """Raises `Dropped`."""
        outputs, _ = self.send(secrets.token_bytes(ID_BYTES), Order(Verb.ASK))
        return bool(outputs["FRAME_COUNT"].item() != NO_PICTURE)

    def send(self, stream: bytes, order: Order) -> tuple[Arrays, Card]:
        """Raises `Dropped`, whose cause is `server` if the stream's decoder is lost."""
        if not (build := self._server.build):
            raise Dropped("server", self._server.absence)
        inputs, timeout_s = {"PACKETS": order.packed(), "STREAM": stream}, self._timeout_s if order.steps else _BRIEF_S
        try:
            response = self._connection.call(STREAM_ENSEMBLE, inputs, timeout_s, build=build.mark)
        except grpc.RpcError as error:
            raise self._failure(error, order.verb) from None
        return outputs_in(response), self._card_of(response.model_version, build.card)

    def _failure(self, error: grpc.RpcError, verb: Verb) -> Dropped:
        kind, details = classify(error), self._connection.details(error)
        if STREAM_LOST in details:
            return Dropped("server", details)
        if kind is FailureKind.BAD_INPUT:
            return Refused("failed", details.removeprefix("PACKETS: "))
        if kind is FailureKind.UNKNOWN_MODEL and verb is Verb.ASK:
            return Refused("server", f"the server has no {STREAM_ENSEMBLE}; build its model repository again")
        if kind is FailureKind.TIMEOUT:
            return Unanswered("server", details)
        if kind in OUTAGES:
            self._server.ask()
        return Dropped(_cause_of(kind), details)

    def _card_of(self, version: str, usual: Card) -> Card:
        """In a rollout, this server or this ensemble may have another version than the one that was last asked."""
        if version == str(usual.model_version):
            return usual
        if not self._own_card or version != str(self._own_card.model_version):
            with suppress(DalidetError):
                self._own_card = card_in(self._connection.config(STREAM_ENSEMBLE))
        if not self._own_card or version != str(self._own_card.model_version):
            raise Dropped("server", _CHANGING)
        return self._own_card


class Servers(Resource):
    """Any thread may call it. The servers take requests in turns, and each answer comes with its own model's card."""

    def __init__(self, address: Address, name: str | None = None) -> None:
        self._timeout_s, self._stack = address.timeout_s, ExitStack()
        opened = open_connections(address.urls, address.name if name is None else name, address.access)
        self._servers = [_Server(connection) for connection in self._stack.enter_context(opened)]
        self._turns = itertools.count()
        self._asked, self._closed = threading.Event(), threading.Event()
        for server in self._servers:
            threading.Thread(target=self._keep_asking, args=[server], name="dalidet-ask", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._asked.set()
        self._stack.close()

    def card(self) -> Card:
        """Of a server that is there. Raises `Dropped` if none is."""
        return self._there()[0][1].card

    def has_a_gpu(self) -> bool:
        return any(build.card.device == "gpu" for server in self._servers if (build := server.build))

    def tie(self) -> Tie:
        """At random, since other processes choose too. Raises `Dropped` if no server is there."""
        return Tie(random.choice(self._there())[0], self._timeout_s)

    def infer(self, role: str, inputs: Inputs) -> tuple[Arrays, Card]:
        """Raises `Dropped`."""
        for tried in range(_TRIES):
            server, build = self._next()
            call = server.connection.infer(role, inputs, self._timeout_s, build=build.mark)
            if (error := call.exception()) is None:
                response = call.result()
                if not is_finite(outputs := outputs_in(response)):
                    raise Dropped("failed", NOT_FINITE)
                if response.model_version == str(build.card.model_version):
                    return outputs, build.card
                server.ask()  # for the card of the version that has been rolled out
                failure = Dropped("server", _CHANGING)
                continue
            kind = classify(error)
            failure = Dropped(_cause_of(kind), server.connection.details(error).removeprefix("IMAGE: "))
            if kind in (FailureKind.BAD_INPUT, FailureKind.TIMEOUT):
                break
            if failure.cause == "server":
                server.ask()
            time.sleep(random.uniform(0, 0.02 * (tried + 1)))  # so that the requests of one batch do not meet again
        raise failure

    def detect(self, file: bytes, *, tile: bool = False) -> tuple[Detections, Card]:
        """Raises `Dropped`."""
        if not tile:
            outputs, card = self.infer("detect", {"IMAGE": file})
            return Detections.from_outputs(outputs, card.class_names), card
        card = self.card()
        [outcome] = Tiler(self, card).run([(0, {"IMAGE": file})])
        if isinstance(outcome.error, InputError):
            raise Dropped("failed", str(outcome.error).removeprefix("IMAGE: "))
        if outcome.error or outcome.model_version != str(card.model_version):
            raise Dropped("server", _CHANGING)
        return Detections.from_outputs(outcome.outputs, card.class_names), card

    def run(self, work: Iterable[tuple[Tag, Inputs | InputError]]) -> Iterator[Outcome[Tag]]:
        """As `Dispatcher.run`, for the tiles of one frame. Raises `Dropped`."""

        def outcome(tag: Tag, inputs: Inputs | InputError) -> Outcome[Tag]:
            if isinstance(inputs, InputError):
                return Outcome(tag, error=inputs)
            outputs, card = self.infer("detect", inputs)
            return Outcome(tag, outputs, model_version=str(card.model_version))

        with ThreadPoolExecutor(_TILES_IN_FLIGHT) as threads:
            yield from threads.map(lambda one: outcome(*one), work)

    def _next(self) -> tuple[_Server, _Build]:
        there = self._there()
        return there[next(self._turns) % len(there)]

    def _there(self) -> list[tuple[_Server, _Build]]:
        self._asked.wait()
        there = [(server, build) for server in self._servers if (build := server.build)]
        if not there:
            raise Dropped("server", "; ".join(server.absence for server in self._servers))
        return there

    def _keep_asking(self, server: _Server) -> None:
        """Which also notices new thresholds, since they come with no new version."""
        was_there = True
        while not self._closed.is_set():
            with suppress(RuntimeError):  # no thread starts while Python exits
                server.ask()
            if server.build or all(one.absence for one in self._servers):
                self._asked.set()
            if was_there and not server.build and any(one.build for one in self._servers):
                log.warning("going on without a server: %s", server.absence)
                was_there = False
            was_there = was_there or bool(server.build)
            self._closed.wait(_ASKING_S if server.build else _ASKING_LOST_S)


def _cause_of(kind: FailureKind) -> Cause:
    if kind is FailureKind.OVERLOAD:
        return "overload"
    return "server" if kind in (*OUTAGES, FailureKind.TIMEOUT, FailureKind.CREDENTIALS) else "failed"
