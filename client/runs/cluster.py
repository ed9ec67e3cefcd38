"""Spreads a run over a Ray cluster, a shard or some files in each task. Ray places them and repeats the lost ones."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from dalidet.client.rpc.connection import Access
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.runs.plan import Plan, Source
from dalidet.client.runs.records import Delivery
from dalidet.client.runs.send import Deliveries, send_source
from dalidet.data.addresses import shown, without_secrets
from dalidet.errors import DalidetError, ServerError

_RETRIES = 5
_TASKS_PER_CORE = 2  # which keeps the cluster busy while the results are taken in order


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster for this block, unless the program is in one already."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        cause = without_secrets(str(error).splitlines()[0])
        raise ServerError(f"cannot join a Ray cluster at {shown(address)}: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


def send_tasks(plan: Plan, source: Source, urls: Sequence[str], access: Access | None) -> Deliveries:
    """In the order of the tasks. A task's result arrives whole or not at all, so a repeat counts no job twice."""
    remote = ray.remote(_send_task).options(max_retries=_RETRIES, scheduling_strategy="SPREAD")
    calls = (remote.remote(plan, task, urls, access) for task in source.tasks())
    cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
    waiting = deque(itertools.islice(calls, _TASKS_PER_CORE * cores))
    try:
        while waiting:
            deliveries, findings = ray.get(waiting[0])
            waiting.popleft()
            waiting.extend(itertools.islice(calls, 1))
            source.learn(findings)
            yield from deliveries
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, DalidetError):
            raise type(cause)(f"on a Ray worker: {cause}") from None
        hint = "; every node needs this version of dalidet" if "dalidet" in str(cause) else ""
        raise ServerError(f"a Ray task failed: {str(cause).strip().splitlines()[-1]}{hint}") from None
    finally:
        for unfinished in waiting:
            ray.cancel(unfinished)


def _send_task(
    plan: Plan, task: Callable[[], Source], urls: Sequence[str], access: Access | None
) -> tuple[list[Delivery], Any]:
    with task() as share, open_connections(urls, plan.card.name, access) as connections:
        # All count as absent, so that each gets work only after it has shown the plan's model.
        return list(send_source(plan, share, connections, absent=connections)), share.findings()
