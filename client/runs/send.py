"""The steps of a run: number the tickets, read them, send them, and put the answers back in order."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dalidet.client.rpc.connection import Connection
from dalidet.client.rpc.dispatcher import Dispatcher
from dalidet.client.runs.plan import NumberedJob, Plan, Source, Ticket
from dalidet.client.runs.records import Delivery, Job, Turn

Placed = TypeVar("Placed", Ticket, Job)
Deliveries = Generator[Delivery, None, None]

_DOWNLOADS = 16  # at a time, in each process
_MAX_HELD = 5000  # answers that wait for a late one before later files may overtake it


def send_source(
    plan: Plan, source: Source, connections: Sequence[Connection], absent: Sequence[Connection] = ()
) -> Deliveries:
    """All the steps, in this process."""
    jobs = read(plan, numbered(source.tickets()))
    yield from in_order(send(plan, jobs, connections, absent))


def numbered(work: Iterable[Placed]) -> Iterator[tuple[Turn, Placed]]:
    file = None
    for number, one in enumerate(work):
        yield Turn(number, begins_file=one.place[0] != file), one
        file = one.place[0]


def read(plan: Plan, tickets: Iterable[tuple[Turn, Ticket]]) -> Iterator[NumberedJob]:
    """In order, though remote files are fetched side by side."""
    downloads: deque[tuple[Turn, Future[Job]]] = deque()

    def fetched(leaving: int) -> Iterator[NumberedJob]:
        while len(downloads) > leaving:
            turn, download = downloads.popleft()
            yield turn, download.result()

    threads = ThreadPoolExecutor(_DOWNLOADS)
    try:
        for turn, ticket in tickets:
            if ticket.is_remote:
                downloads.append((turn, threads.submit(plan.read, ticket)))
                yield from fetched(leaving=_DOWNLOADS - 1)
            else:
                yield from fetched(leaving=0)
                yield turn, plan.read(ticket)
        yield from fetched(leaving=0)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def send(
    plan: Plan, jobs: Iterable[NumberedJob], connections: Sequence[Connection], absent: Sequence[Connection] = ()
) -> Deliveries:
    """In order of completion. A server in `absent` gets work once it shows the plan's model."""
    sender = plan.sender(lambda role, pace: Dispatcher(connections, plan.card, role, pace, absent, bundles=True))
    work = (((turn, job), job.problem or job.files) for turn, job in jobs)
    for outcome in sender.run(work):
        turn, job = outcome.tag
        record = plan.record(job, outcome)
        yield Delivery(turn, record, job.is_repeat, outcome.latency_ms, outcome.retries, outcome.model_version)


def in_order(deliveries: Iterable[Delivery]) -> Deliveries:
    """By their turns. Once too many wait for a late one, later files go ahead; each file keeps its own order."""
    held: dict[int, Delivery] = {}
    stretches: dict[int, float] = {0: math.inf}  # the turn that is due in each, and where that stretch ends
    for delivery in deliveries:
        number, begins_file = delivery.turn
        held[number] = delivery
        if len(held) > _MAX_HELD and begins_file and number > max(stretches):
            stretches |= {max(stretches): number, number: math.inf}
        while number in stretches and number in held:
            end = stretches.pop(number)
            yield held.pop(number)
            number += 1
            if number < end:
                stretches[number] = end
