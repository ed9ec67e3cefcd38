"""Runs the send loop in several processes of this machine, since one Python process cannot keep up with a GPU.

The parent lists the work and deals out tickets; each worker reads and sends its own.
"""

import dataclasses
import itertools
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from logging.handlers import QueueHandler
from typing import IO, Any, NamedTuple

from dalidet.client.children import Child, kill_child, read_messages, start_child, write_message
from dalidet.client.rpc.connection import Access
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.runs.plan import Plan, Ticket
from dalidet.client.runs.records import Delivery, Turn
from dalidet.client.runs.send import read, send
from dalidet.errors import DalidetError, ServerError
from dalidet.interfaces import Resource
from dalidet.machine import core_count

_HAND = 16  # tickets dealt at a time
_REPORT_INTERVAL_S = 0.05
_MAX_PROCESSES = 6
_SAMPLES_PER_PROCESS = 1000  # about a second's work, which is what a process takes to start
_IN_FLIGHT_PER_PROCESS = 16


def worthwhile_processes(samples: int, concurrency: int) -> int:
    """As many as repay their start against a GPU."""
    return min(
        _MAX_PROCESSES, core_count() // 2, samples // _SAMPLES_PER_PROCESS, concurrency // _IN_FLIGHT_PER_PROCESS
    )


class _Report(NamedTuple):
    """What a worker has sent since its last report."""

    deliveries: list[Delivery]
    is_last: bool = False


class Workers(Resource):
    """They share the plan's concurrency, and are ready to send when the constructor returns."""

    def __init__(self, count: int, plan: Plan, urls: Sequence[str], access: Access | None) -> None:
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._processes: list[Child] = []
        try:
            for index in range(count):
                share = dataclasses.replace(plan.pace, concurrency=len(range(index, plan.pace.concurrency, count)))
                self._start((dataclasses.replace(plan, pace=share), urls, access))
            for _ in range(count):
                self._next_report()
        except BaseException:
            self.close()
            raise

    def send(self, tickets: Iterator[tuple[Turn, Ticket]]) -> Iterator[Delivery]:
        """In order of completion."""
        threading.Thread(target=self._deal, args=[tickets], daemon=True).start()
        working = len(self._processes)
        while working:
            report = self._next_report()
            working -= report.is_last
            yield from report.deliveries

    def close(self) -> None:
        for process in self._processes:
            kill_child(process)

    def _start(self, task: object) -> None:
        process = start_child(work)
        self._processes.append(process)
        threading.Thread(target=self._listen, args=[process.stdout], daemon=True).start()
        write_message(process.stdin, task)

    def _listen(self, output: IO[bytes]) -> None:
        with output:
            for message in read_messages(output):
                self._messages.put(message)
                if isinstance(message, _Report) and message.is_last:
                    return
        self._messages.put(ServerError("a sending process has died; run the command again, and it resumes"))

    def _deal(self, tickets: Iterator[object]) -> None:
        try:
            for process in itertools.cycle(self._processes):
                if not (hand := list(itertools.islice(tickets, _HAND))):
                    break
                write_message(process.stdin, hand)
            for process in self._processes:
                write_message(process.stdin, [])
        except BrokenPipeError:
            pass  # its listener says why
        except Exception as error:
            self._messages.put(error)

    def _next_report(self) -> _Report:
        while isinstance(message := self._messages.get(), logging.LogRecord):
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)
        if isinstance(message, Exception):
            raise message
        return message  # type: ignore[no-any-return]


class _Reporter:
    """Passes a worker's deliveries to its parent, and is the queue of its log."""

    def __init__(self) -> None:
        self._deliveries: list[Delivery] = []
        self._reported_at = time.monotonic()
        self._lock = threading.Lock()

    def take(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S:
            self.report()

    def report(self, *, is_last: bool = False) -> None:
        self.put_nowait(_Report(self._deliveries, is_last))
        self._deliveries, self._reported_at = [], time.monotonic()

    def put_nowait(self, message: object) -> None:
        with self._lock:
            write_message(sys.stdout.buffer, message)


def work() -> None:
    messages, reporter = read_messages(sys.stdin.buffer), _Reporter()
    handler = QueueHandler(reporter)  # type: ignore[arg-type]
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])
    plan, urls, access = next(messages)
    tickets = itertools.chain.from_iterable(itertools.takewhile(bool, messages))
    try:
        with open_connections(urls, plan.card.name, access) as connections:
            reporter.report()
            # All count as absent, so that each gets work only after it has shown the plan's model.
            for delivery in send(plan, read(plan, tickets), connections, absent=connections):
                reporter.take(delivery)
        reporter.report(is_last=True)
    except BrokenPipeError:
        os._exit(0)  # the parent has gone
    except (DalidetError, OSError) as error:
        reporter.report()
        reporter.put_nowait(error)
