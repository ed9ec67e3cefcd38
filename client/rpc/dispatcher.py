"""Keeps a bounded number of requests in flight, through overload, lost servers and bad samples."""

import heapq
import itertools
import logging
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import grpc

from dalidet.admit import UNDECODABLE
from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.client.rpc.bundling import Bundling
from dalidet.client.rpc.connection import Connection, Inputs, build_of, card_in, outputs_of_each
from dalidet.client.rpc.failures import OUTAGES, FailureKind, classify, is_finite
from dalidet.detections import Arrays
from dalidet.errors import NOT_FINITE, DalidetError, InputError, ServerError

log = logging.getLogger(__name__)
Tag = TypeVar("Tag")

DEFAULT_TIMEOUT_S = 60.0
DEFAULT_PATIENCE_S = 300.0

# NVIDIA's backends fail a whole batch over one damaged file or one NaN, so such an error earns more tries.
_MAX_ERRORS = 4
# After this many batches with a damaged file, a request is sent as a whole batch of its own copies, which settles
# whose file it is. That costs a batch, so it is not the first resort.
_MAX_SHARED_BATCHES = 2
_MAX_WHOLE_BATCH_BYTES = 2**29
# A sample that is in flight at this many crashes may be their cause.
_MAX_OUTAGES = 8
_HELD_BY_AN_ENGINE = 8  # batches: two for each of its workers
_PROBE_INTERVAL_S = 0.25
# No server starts this fast. After a longer silence it may be another, so it is asked for its build first.
_SAME_SERVER_S = 0.5
_OF_THE_SERVER = {*OUTAGES, FailureKind.OVERLOAD, FailureKind.CREDENTIALS, FailureKind.TIMEOUT}
_OTHER_MODEL = "came back with another model"


@dataclass(frozen=True)
class Pace:
    concurrency: int
    timeout_s: float = DEFAULT_TIMEOUT_S  # the deadline of one try
    patience_s: float = DEFAULT_PATIENCE_S  # how long servers may be gone or overloaded

    def __post_init__(self) -> None:
        if not (self.concurrency >= 1 and 0 < self.timeout_s <= 86_400 and self.patience_s >= 0):
            raise InputError("concurrency must be at least 1, the timeout from 0 to a day, the patience at least 0")


@dataclass(frozen=True)
class Outcome(Generic[Tag]):
    """Either `outputs`, or `error`: an `InputError` if the sample is at fault, else a `ServerError`."""

    tag: Tag
    outputs: Arrays = field(default_factory=dict)
    error: DalidetError | None = None
    latency_ms: float = 0.0  # from the first try
    retries: int = 0
    model_version: str = ""


def default_concurrency(card: Card, gpus: int = 1) -> int:
    """Requests in flight at one server: enough to fill every batch with more waiting, too few to overflow a queue."""
    scheduling, decodes = card.scheduling, ENGINES[card.engine].decodes
    if card.device == "cpu":  # its instances share the same cores, which one batch fills
        return min(max(2, scheduling.max_batch_size, scheduling.instances), scheduling.max_queue_size)
    batches = scheduling.instances + (7 if decodes else 3)
    # A server has one queue, but each further GPU holds batches that have left it.
    held = scheduling.max_batch_size * scheduling.instances * (_HELD_BY_AN_ENGINE if decodes else 1)
    return min(gpus * max(2, scheduling.max_batch_size * batches), scheduling.max_queue_size + (gpus - 1) * held)


@dataclass(eq=False)
class _Server:
    connection: Connection
    in_flight: int = 0
    down_since: float | None = None
    next_probe: float = 0.0
    cause: str = ""  # why it is down; empty while it has not been asked yet
    was_silent: bool = False  # which is why it is being asked


@dataclass(eq=False)
class _Request(Generic[Tag]):
    tag: Tag
    inputs: Inputs
    may_share: bool  # a request with other samples
    started: float = 0.0
    errors: int = 0
    outages: int = 0
    refusals: int = 0
    copies: int = 1
    tried: list[_Server] = field(default_factory=list)

    @property
    def retries(self) -> int:
        return self.errors + self.outages + self.refusals

    def answered(self, outputs: Arrays, ended: float, model_version: str) -> Outcome[Tag]:
        if not is_finite(outputs):
            return Outcome(self.tag, error=ServerError(NOT_FINITE), retries=self.retries)
        return Outcome(self.tag, outputs, None, 1000 * (ended - self.started), self.retries, model_version)


class Dispatcher:
    """All decisions are made on the caller's thread; gRPC's thread only reports what has finished."""

    def __init__(
        self,
        connections: Sequence[Connection],
        card: Card,
        role: str,
        pace: Pace,
        absent: Sequence[Connection] = (),
        *,
        follow: Callable[[Card], object] | None = None,
        cancel: threading.Event | None = None,
        bundles: bool = False,
    ) -> None:
        """A server in `absent` gets work once it answers with the model of `card`.

        A server that now has another build is an error, unless `follow` is there to take its card.
        Once another thread sets `cancel`, `run` withdraws its requests and raises `CancelledError`.
        With `bundles`, a sample may wait for the next ones, to share a request with them.
        """
        now = time.monotonic()
        self._servers = [_Server(one, down_since=now if one in absent else None) for one in connections]
        self._follow = follow
        self._cancel = cancel
        self._expect(card)
        self._role = role
        self._pace = pace
        self._bundling = Bundling.for_run(card, role, pace.concurrency) if bundles else Bundling()
        self._events: queue.SimpleQueue[Callable[[], list[Outcome[Any]] | None]] = queue.SimpleQueue()
        self._waiting: list[tuple[float, int, _Request[Any]]] = []  # a heap by the time to send
        self._order = itertools.count()
        self._calls: set[grpc.Future] = set()

    def run(self, work: Iterable[tuple[Tag, Inputs | InputError]]) -> Iterator[Outcome[Tag]]:
        """One outcome for each item, in order of completion. An item that holds an error is passed through.

        Raises `ServerError` when no server has answered for `patience_s`.
        """
        items, unfinished = iter(work), 0
        try:
            while True:
                while self._has_room(unfinished) and (item := next(items, None)):
                    tag, inputs = item
                    if isinstance(inputs, InputError):
                        yield Outcome(tag, error=inputs)
                        continue
                    unfinished += 1
                    self._hold(request := _Request(tag, inputs, self._bundling.takes(inputs)), 0.0)
                    if not request.may_share or len(self._waiting) >= self._bundling.size:
                        self._send_due()
                if not unfinished:
                    return
                for outcome in self._step() or ():
                    unfinished -= 1
                    yield outcome
        finally:
            for call in list(self._calls):
                call.cancel()

    def _has_room(self, unfinished: int) -> bool:
        """For the rest of a bundle. Answers that come one by one would otherwise be replaced one by one for good."""
        return unfinished + max(1, self._bundling.size - len(self._waiting)) <= self._pace.concurrency

    def _expect(self, card: Card) -> None:
        self._card = card
        self._build = build_of(card)

    def _step(self) -> list[Outcome[Any]] | None:
        self._probe_lost_servers()
        self._send_due()
        try:
            return self._events.get(timeout=0.01 if self._waiting else 0.1)()
        except queue.Empty:
            return None

    def _hold(self, request: _Request[Any], delay_s: float) -> None:
        heapq.heappush(self._waiting, (time.monotonic() + delay_s, next(self._order), request))

    def _send_due(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise CancelledError
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            for server in self._servers:
                if server.down_since is None and time.monotonic() - server.connection.heard_at > _SAME_SERVER_S:
                    self._ask_after_silence(server)
            alive = [server for server in self._servers if server.down_since is None]
            if not alive:
                return
            # A server that fails everything at once is always the least busy, so a retry goes elsewhere.
            bundle = self._next_bundle()
            self._send(bundle, min(alive, key=lambda server: (bundle[0].tried.count(server), server.in_flight)))

    def _next_bundle(self) -> list[_Request[Any]]:
        """The request that is due, and those after it that can go with it."""
        bundle = [first := heapq.heappop(self._waiting)[2]]
        while first.may_share and self._waiting and len(bundle) < self._bundling.size:
            following = self._waiting[0][2]
            if not following.may_share or following.inputs.keys() != first.inputs.keys():
                break
            bundle.append(heapq.heappop(self._waiting)[2])
        return bundle

    def _ask_after_silence(self, server: _Server) -> None:
        """Waits a moment for the answer, since a slow source may keep this thread from its events for long."""
        server.down_since, server.was_silent, server.next_probe = time.monotonic(), True, math.inf
        call = server.connection.ask_config(self._role, self._pace.timeout_s)
        try:
            call.exception(_PROBE_INTERVAL_S)
        except grpc.FutureTimeoutError:
            self._await_probe(server, call)
        else:
            self._read_probe(server, call, time.monotonic())

    def _send(self, bundle: list[_Request[Any]], server: _Server) -> None:
        def report(call: grpc.Future) -> None:
            ended = time.monotonic()
            if call.code() == grpc.StatusCode.OK:
                server.connection.heard_at = ended
            self._events.put(lambda: self._settle(bundle, server, call, ended))

        for request in bundle:
            request.started, request.may_share = request.started or time.monotonic(), False
            request.tried.append(server)
        server.in_flight += len(bundle)
        connection, timeout_s = server.connection, self._pace.timeout_s
        if len(bundle) > 1:
            call = connection.infer_bundle(self._role, [one.inputs for one in bundle], timeout_s, build=self._build)
        else:
            call = connection.infer(self._role, request.inputs, timeout_s, build=self._build, copies=request.copies)
        self._calls.add(call)
        call.add_done_callback(report)

    def _settle(
        self, bundle: list[_Request[Tag]], server: _Server, call: grpc.Future, ended: float
    ) -> list[Outcome[Tag]]:
        server.in_flight -= len(bundle)
        self._calls.discard(call)
        if (error := call.exception()) is None:
            response = call.result()
            answers = zip(bundle, outputs_of_each(response, len(bundle)), strict=True)
            return [request.answered(outputs, ended, response.model_version) for request, outputs in answers]
        if len(bundle) > 1 and classify(error) not in _OF_THE_SERVER:  # one of its samples may be at fault
            self._bundling.pause()
            for request in bundle:
                self._hold(request, 0.0)
            return []
        failures = [(request.tag, request.retries, self._retry_or_fail(request, server, error)) for request in bundle]
        return [Outcome(tag, error=failure, retries=retries) for tag, retries, failure in failures if failure]

    def _retry_or_fail(self, request: _Request[Any], server: _Server, error: grpc.RpcError) -> DalidetError | None:
        kind, details = classify(error), self._cause_of(error, server)
        if kind is FailureKind.BAD_INPUT:
            return InputError(details)
        if kind is FailureKind.CREDENTIALS:
            raise ServerError(server.connection.describe(error))
        if kind is FailureKind.OVERLOAD:
            request.refusals += 1
            if time.monotonic() - request.started > self._pace.patience_s:
                return ServerError(f"the server is overloaded: {details}")
            self._hold(request, _backoff_s(request.refusals))
            return None
        if kind in OUTAGES:
            request.outages += 1
            self._mark_lost(server, details)
        else:
            request.errors += 1
            whole = self._whole_batch(request)
            if kind is FailureKind.UNDECODABLE and whole:
                if request.copies == whole:
                    return InputError(f"IMAGE: {UNDECODABLE}")
                request.copies = whole if request.errors >= _MAX_SHARED_BATCHES else 1
            elif kind is FailureKind.TIMEOUT:
                self._mark_lost(server, details)
        if request.errors >= _MAX_ERRORS or request.outages >= _MAX_OUTAGES:
            tried = f"{details} (tried {request.errors + request.outages} times)"
            return ServerError(NOT_FINITE if kind is FailureKind.NOT_FINITE else tried)
        self._hold(request, _backoff_s(request.errors + request.outages))
        return None

    def _whole_batch(self, request: _Request[Any]) -> int | None:
        """The copies that leave no room for another request, if that many can be sent."""
        copies = self._card.scheduling.max_batch_size
        fits = copies * sum(map(len, request.inputs.values())) <= _MAX_WHOLE_BATCH_BYTES
        return copies if copies == 1 or (fits and self._role != "sample") else None

    def _cause_of(self, error: grpc.RpcError, server: _Server) -> str:
        late = classify(error) is FailureKind.TIMEOUT
        return f"no answer within {self._pace.timeout_s:g} s" if late else server.connection.details(error)

    def _mark_lost(self, server: _Server, cause: str) -> None:
        if server.down_since is None or server.was_silent:
            log.warning("the server %s stopped answering (%s); waiting for it", server.connection.url, cause)
            server.down_since, server.cause, server.was_silent = time.monotonic(), cause, False
            server.next_probe = max(server.next_probe, server.down_since + _PROBE_INTERVAL_S)

    def _probe_lost_servers(self) -> None:
        now = time.monotonic()
        lost = [(server, server.down_since) for server in self._servers if server.down_since is not None]
        if len(lost) == len(self._servers) and all(
            server.cause and now - since > self._pace.patience_s for server, since in lost
        ):
            causes = "; ".join(f"{server.connection.url}: {server.cause}" for server, _ in lost)
            raise ServerError(f"no server has answered for {self._pace.patience_s:g} s ({causes})")
        for server, _ in lost:
            if server.next_probe <= now:
                server.next_probe = float("inf")
                self._await_probe(server, server.connection.ask_config(self._role, self._pace.timeout_s))

    def _await_probe(self, server: _Server, call: grpc.Future) -> None:
        def report(_: grpc.Future) -> None:
            ended = time.monotonic()
            self._events.put(lambda: self._read_probe(server, call, ended))

        call.add_done_callback(report)

    def _read_probe(self, server: _Server, call: grpc.Future, ended: float) -> None:
        server.next_probe = time.monotonic() + _PROBE_INTERVAL_S
        if error := call.exception():
            cause = self._cause_of(error, server)
            if server.was_silent:
                self._mark_lost(server, cause)
            server.down_since = server.down_since if server.cause else time.monotonic()
            server.cause = cause
            return
        card = card_in(call.result().config)
        is_rollout = server.was_silent and card.model_version != self._card.model_version  # which each answer shows
        if self._follow:
            self._expect(card)
            self._follow(card)
        if is_rollout or card.fingerprint() == self._card.fingerprint():
            if server.cause:
                log.info("%s is back", server.connection.url)
            server.down_since, server.cause, server.was_silent = None, "", False
            server.connection.heard_at = ended
        elif server.cause != _OTHER_MODEL:
            server.cause, server.was_silent = _OTHER_MODEL, False
            if all(one.cause == _OTHER_MODEL for one in self._servers):
                raise ServerError(f"{server.connection.url} {server.cause}")
            log.warning("%s %s, so no more requests are sent to it", server.connection.url, server.cause)


def _backoff_s(tries: int) -> float:
    """A growing delay. It is random, so that the requests of one failed batch do not meet again."""
    return random.uniform(0.25, 1.0) * min(2.0, 0.05 * 2.0 ** min(tries, 10))
