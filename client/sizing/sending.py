"""The work of one sending process: it times requests, and tries none of them again."""

import contextlib
import functools
import gc
import itertools
import math
import os
import queue
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from dalidet.client.children import read_messages, write_message
from dalidet.client.rpc.connection import Connection
from dalidet.client.sizing.trials import Seconds, Timings

_HOPELESS_SHARE = 0.05  # of the planned requests; a rate fails at 0.01
_FEWEST_SENT = 100
_MAX_BYTES_IN_FLIGHT = 2**30
_SWITCH_INTERVAL_S = 0.0005  # by default, gRPC's thread may keep the sending one waiting for 5 ms


class Calls:
    """Requests that take the files in turn. The lists are parallel, and hold the times of `time.monotonic`."""

    def __init__(self, connection: Connection, requests: Sequence[bytes], timeout_s: float) -> None:
        self._connection, self._timeout_s = connection, timeout_s
        self._requests = itertools.cycle(random.sample(requests, len(requests)))
        self.max_in_flight = _MAX_BYTES_IN_FLIGHT * len(requests) // sum(map(len, requests))
        self.due: list[float] = []
        self._sent: list[float] = []
        self.answered: list[float] = []  # infinite until then
        self.ended = 0
        self._error = ""
        self._changed = threading.Condition()
        self._began, self._began_cpu_s = time.monotonic(), time.process_time()

    def send(self, due: float) -> None:
        self.due.append(due)
        self.answered.append(math.inf)
        self._sent.append(time.monotonic())
        call = self._connection.infer_packed(next(self._requests), self._timeout_s)
        call.add_done_callback(functools.partial(self._end, len(self.due) - 1))

    def wait_until(self, *, in_flight: int) -> None:
        """Each call has a deadline, so this ends."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.due) - self.ended <= in_flight)

    def finish(self, *, was_given_up: bool = False) -> Timings:
        self.wait_until(in_flight=0)
        seconds, due = time.monotonic() - self._began, np.array(self.due)
        cores = (time.process_time() - self._began_cpu_s) / seconds
        return Timings(self.answered - due, self._sent - due, seconds, cores, was_given_up, self._error)

    def _end(self, index: int, call: grpc.Future) -> None:
        now = time.monotonic()
        if call.code() == grpc.StatusCode.OK:
            self.answered[index] = now
        else:
            self._error = self._connection.details(call)
        with self._changed:
            self.ended += 1
            self._changed.notify()


@dataclass(frozen=True)
class AtRandom:
    """Each request goes out when it is due, whether or not the earlier ones have been answered."""

    due_s: Seconds  # from the start
    target_s: float

    def run(self, calls: Calls, start: float) -> Timings:
        judged = misses = 0
        for sent, due in enumerate((start + self.due_s).tolist()):
            now = time.monotonic()
            while judged < sent and calls.due[judged] + self.target_s < now:
                misses += calls.answered[judged] > calls.due[judged] + self.target_s
                judged += 1
            is_hopeless = misses > _HOPELESS_SHARE * len(self.due_s) and sent >= _FEWEST_SENT
            if is_hopeless or sent - calls.ended > calls.max_in_flight:
                return calls.finish(was_given_up=True)
            if due > now:
                time.sleep(due - now)
            calls.send(due)
        return calls.finish()


@dataclass(frozen=True)
class FlatOut:
    """Each answer makes room for the next request."""

    in_flight: int
    seconds: float

    def run(self, calls: Calls, start: float) -> Timings:
        while self.in_flight and (time.monotonic() < start + self.seconds or not calls.due):
            calls.send(time.monotonic())
            calls.wait_until(in_flight=min(self.in_flight - 1, calls.max_in_flight))
        return calls.finish()


def _until_the_parent_ends() -> Iterator[Any]:
    """Its messages. A killed parent ends this process at once, so that no load outlasts the command."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        for message in read_messages(sys.stdin.buffer):
            messages.put(message)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return iter(messages.get, None)


def work() -> None:
    """Answers each order of the parent with its `Timings`."""
    messages = _until_the_parent_ends()
    url, name, access, build, files = next(messages)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with contextlib.closing(Connection(url, name, access)) as connection, contextlib.suppress(BrokenPipeError):
        requests = [connection.request("detect", {"IMAGE": file}, build=build).SerializeToString() for file in files]
        files.clear()
        connection.ask_config().exception()  # connects, which no request should wait for
        gc.freeze()  # a full collection of the imported modules would show as latency
        write_message(sys.stdout.buffer, None)
        for order, start, timeout_s in messages:
            time.sleep(max(0.0, start - time.monotonic()))
            write_message(sys.stdout.buffer, order.run(Calls(connection, requests, timeout_s), start))
