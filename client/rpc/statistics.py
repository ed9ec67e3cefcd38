"""Where a server's time goes, from Triton's own statistics."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dalidet.client.rpc.connection import Connection
from dalidet.errors import ServerError

Totals = dict[tuple[str, str], NDArray[np.int64]]  # by server and step: requests, queue and compute ns, batches, images


@dataclass(frozen=True)
class StepTime:
    """Means for each request. They include other clients' requests, which the server cannot tell from ours."""

    name: str
    queue_ms: float
    compute_ms: float
    mean_batch_size: float


def read_totals(connections: Sequence[Connection], role: str) -> Totals:
    totals = {}
    for connection in connections:
        with suppress(ServerError):  # a lost server takes its statistics with it
            by_name = {model.name: model for model in connection.statistics()}
            for step in connection.config(role).ensemble_scheduling.step:
                if model := by_name.get(step.model_name):
                    times = model.inference_stats
                    compute_ns = times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns
                    row = [
                        times.success.count,
                        times.queue.ns,
                        compute_ns,
                        model.execution_count,
                        model.inference_count,
                    ]
                    totals[connection.url, step.model_name] = np.array(row, np.int64)
    return totals


def steps_between(before: Totals, after: Totals) -> list[StepTime]:
    sums: dict[str, NDArray[np.int64]] = {}
    for (url, step), end in after.items():
        change = end - before.get((url, step), 0)
        sums[step] = sums.get(step, 0) + (end if (change < 0).any() else change)  # a restart resets the counters
    return [
        StepTime(
            name=step,
            queue_ms=round(float(queue_ns / requests) / 1e6, 3),
            compute_ms=round(float(compute_ns / requests) / 1e6, 3),
            mean_batch_size=round(float(images / batches), 2),
        )
        for step, (requests, queue_ns, compute_ns, batches, images) in sums.items()
        if requests and batches
    ]
