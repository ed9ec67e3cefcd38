"""A load from several processes, since one Python process cannot keep up with a GPU."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dalidet.builds.card import Card
from dalidet.client.children import Child, kill_child, read_messages, start_child, write_message
from dalidet.client.rpc.connection import Access, Connection, build_of
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.client.sizing.sending import AtRandom, FlatOut, work
from dalidet.client.sizing.trials import Seconds, Timings
from dalidet.errors import ServerError
from dalidet.interfaces import Resource

_LEAD_S = 0.05  # in which every process gets its order
_FEWEST_SHARED = 20  # files for each process; with fewer, each has them all
_GRACE_S = 10.0  # after the target, in which a late answer still gives its latency


class Senders(Resource):
    """They send only to the build of `card`, and are ready when the constructor returns."""

    def __init__(
        self, count: int, files: Sequence[bytes], connection: Connection, card: Card, access: Access | None = None
    ) -> None:
        self._connection, self._build = connection, build_of(card)
        self._children: list[Child] = []
        with ExitStack() as stack:
            for _ in range(count):
                self._children.append(child := stack.enter_context(start_child(work)))
                stack.callback(kill_child, child)
            shares = [files[first::count] if len(files) >= _FEWEST_SHARED * count else files for first in range(count)]
            self._ask([(connection.url, connection.name, access, self._build, list(share)) for share in shares])
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def now(self) -> float:
        return time.monotonic()

    def at_random(self, due_s: Seconds, target_s: float) -> Timings:
        count = len(self._children)
        return self._run([AtRandom(due_s[first::count], target_s) for first in range(count)], target_s + _GRACE_S)

    def flat_out(self, in_flight: int, seconds: float) -> Timings:
        count = len(self._children)
        shares = [len(range(first, in_flight, count)) for first in range(count)]
        return self._run([FlatOut(share, seconds) for share in shares], DEFAULT_TIMEOUT_S)

    def _run(self, orders: Sequence[AtRandom | FlatOut], timeout_s: float) -> Timings:
        """Raises `ServerError` if the server has gone or changed its model, since no rate would then hold."""
        start = time.monotonic() + _LEAD_S
        timings = Timings.joined(self._ask([(order, start, timeout_s) for order in orders]))
        if timings.error and build_of(self._connection.card()) != self._build:
            raise ServerError(f"{self._connection.url} changed its model during the measurement; run it again")
        return timings

    def _ask(self, messages: Sequence[object]) -> list[Any]:
        with suppress(BrokenPipeError, StopIteration):
            for child, message in zip(self._children, messages, strict=True):
                write_message(child.stdin, message)
            return [next(read_messages(child.stdout)) for child in self._children if child.stdout]
        raise ServerError("a sending process has died; if memory is short, give fewer --processes")
