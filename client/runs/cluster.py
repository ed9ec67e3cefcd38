"""Spreads a run over a Ray cluster, a shard or some files in each task. Ray places them and repeats the lost ones."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray

from dalidet.client.rpc.connection import Access
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.runs.catalogue import Entry
from dalidet.client.runs.journal import Sent
from dalidet.client.runs.lines import Line, PredictionPlan
from dalidet.client.runs.processes import Report
from dalidet.client.runs.send import Plan, Tally, send
from dalidet.data.classes import Names
from dalidet.data.shelf import Shelf
from dalidet.errors import DalidetError, ServerError

_RETRIES = 5


class Done(NamedTuple):
    """A task's result arrives whole or not at all, so a repeated task counts no sample twice."""

    shard: int
    tally: Tally
    categories: Names | None


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster for this block, unless the program is in one already."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ServerError(f"cannot join a Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def send_shards(
    plan: Plan, shards: Mapping[int, str], sent: Sent, urls: Sequence[str], access: Access | None
) -> Iterator[Done]:
    """Yields each shard's result, in order of completion."""
    task = _task(_send_shard)
    waiting = [task.remote(plan, index, shard, sent.of_shard(index), urls, access) for index, shard in shards.items()]
    with _watched(waiting):
        while waiting:
            [done], waiting[:] = ray.wait(waiting)
            yield ray.get(done)


def send_entries(
    plan: PredictionPlan, groups: Iterable[Sequence[Entry]], urls: Sequence[str], access: Access | None
) -> Iterator[list[Line]]:
    """Yields each group's lines, in order. Only so many tasks wait as keep the cluster busy."""
    task, most = _task(_send_entries), 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))
    waiting: deque[Any] = deque()
    with _watched(waiting):
        for group in groups:
            waiting.append(task.remote(plan, group, urls, access))
            if len(waiting) > most:
                yield ray.get(waiting[0])
                waiting.popleft()
        while waiting:
            yield ray.get(waiting[0])
            waiting.popleft()


def _task(function: Callable[..., object]) -> Any:
    return ray.remote(function).options(max_retries=_RETRIES, scheduling_strategy="SPREAD")


@contextmanager
def _watched(waiting: Iterable[Any]) -> Iterator[None]:
    """Explains a task's failure, and cancels those that are left in `waiting`."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, DalidetError):
            raise type(cause)(f"on a Ray worker: {cause}") from None
        hint = "; every node needs this version of dalidet" if "dalidet" in str(cause) else ""
        raise ServerError(f"a Ray task failed: {str(cause).strip().splitlines()[-1]}{hint}") from None
    finally:
        for unfinished in waiting:
            ray.cancel(unfinished)


def _send_shard(plan: Plan, index: int, shard: str, sent: Sent, urls: Sequence[str], access: Access | None) -> Done:
    with Shelf([shard]) as shelf, open_connections(urls, plan.card.name, access) as connections:
        reader, tally = plan.reader({index: shard}, shelf), Tally()
        # All count as absent, so that each gets work only after it has shown the replay's model.
        send(plan.jobs(reader, sent), tally, plan, connections, absent=connections)
    return Done(index, tally, reader.classes.categories)


def _send_entries(
    plan: PredictionPlan, entries: Sequence[Entry], urls: Sequence[str], access: Access | None
) -> list[Line]:
    report = Report()
    with open_connections(urls, plan.card.name, access) as connections:
        send(plan.read(plan.items(entries)), report, plan, connections, absent=connections)
    return sorted(report.records, key=lambda line: line.turn)
