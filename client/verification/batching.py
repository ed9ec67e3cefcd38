"""Checks that an image gets the same answer alone, under load and in a full batch."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import InferResult

from dalidet.builds.card import Card
from dalidet.client.metrics.verdicts.verdict import Batching, StageFault
from dalidet.client.replaying.plan import NO_LABELS, ReplayPlan
from dalidet.client.rpc.connection import Connection
from dalidet.client.rpc.failures import is_finite
from dalidet.client.rpc.statistics import StepTime
from dalidet.client.runs.records import Fault, Job, Place, Record
from dalidet.client.runs.send import numbered, send
from dalidet.client.verification.remedies import SET_THIS, recipe_lines
from dalidet.client.verification.rounding import Rounding
from dalidet.detections import Detections
from dalidet.tasks import TASKS

FiniteAnswer = Detections | None  # None for NaN or infinity

_RESENT = 12
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


class ResentSample(NamedTuple):
    """A sample to send again, with its answer under load."""

    job: Job
    record: Record
    size_hw: tuple[int, int]


class _Trial(NamedTuple):
    sample: ResentSample
    answer: FiniteAnswer


def places_to_resend(records: Sequence[Record]) -> set[Place]:
    """Of answered samples, spread over the run. Not at even steps, which could all fall on one row of the batches."""
    answered = [record.place for record in records if _is_answered(record)]
    stretches, random = np.array_split(np.arange(len(answered)), _RESENT), np.random.default_rng(0)
    return {answered[random.choice(stretch)] for stretch in stretches if len(stretch)}


def check_batching(
    samples: Sequence[ResentSample], connection: Connection, plan: ReplayPlan, load: Sequence[StepTime]
) -> tuple[Batching, StageFault | None]:
    """`load` has the steps of the pass that gave the samples their records."""
    alone = _send_alone(samples, connection, plan)
    samples = [one for one in samples if one.job.place in alone]
    loaded = [_Trial(one, _answer_in(one.record)) for one in samples]
    batched, batch_size = _send_in_batches(samples, connection, plan)
    rounding = Rounding(plan.card, [*alone.values(), *(trial.answer for trial in (*loaded, *batched))])

    def changed(trials: Sequence[_Trial]) -> dict[Place, ResentSample]:
        """Empty unless they are more than rounding explains."""
        apart = [one for one, answer in trials if rounding.differ(alone[one.job.place], answer, one.size_hw)]
        return {one.job.place: one for one in apart} if rounding.too_many(len(apart), len(trials)) else {}

    differing = [one for _, one in sorted((changed(loaded) | changed(batched)).items())]
    mean_size = next((step.mean_batch_size for step in load if step.name == plan.card.model_name("detector")), None)
    batching = Batching(len(samples), len(differing), batch_size, mean_size)
    if not differing:
        return batching, None
    again = _send_alone(samples, connection, plan)
    unsteady = changed([_Trial(one, again[one.job.place]) for one in samples if one.job.place in again])
    return batching, _fault(differing, len(samples), unsteady=bool(unsteady))


def _fault(differing: Sequence[ResentSample], resent: int, *, unsteady: bool) -> StageFault:
    where, count = differing[0].job.key, len(differing)
    if unsteady:
        message = "an image gets another answer each time it is sent alone"
        remedy = "the model is random or keeps state, as it does in training mode. Export it again in evaluation mode"
        return StageFault("network", message, where, count, remedy=remedy)
    evidence = (
        f"{count} of the {resent} images that were sent again changed. The model fills only some rows of a batch, or "
        "its images affect each other"
    )
    message = "an image gets another answer in a batch than alone"
    return StageFault("batching", message, where, count, evidence, SET_THIS, recipe_lines(max_batch_size=1))


def _is_answered(record: Record) -> bool:
    return record.error is None or record.error.fault is Fault.NOT_FINITE


def _answer_in(record: Record) -> FiniteAnswer:
    return None if record.error else record.detections


def _send_alone(samples: Sequence[ResentSample], connection: Connection, plan: ReplayPlan) -> dict[Place, FiniteAnswer]:
    alone = dataclasses.replace(plan, pace=dataclasses.replace(plan.pace, concurrency=1))
    deliveries = send(alone, numbered(one.job for one in samples), [connection])
    return {one.record.place: _answer_in(one.record) for one in deliveries if _is_answered(one.record)}


def _send_in_batches(
    samples: Sequence[ResentSample], connection: Connection, plan: ReplayPlan
) -> tuple[list[_Trial], int]:
    """The answers, and the largest batch. Each batch is one request, since a load forms batches only by luck."""
    rows = min(plan.card.scheduling.max_batch_size, _RESENT)
    if rows == 1:
        return [], 1
    queue = itertools.cycle(sorted(samples, key=lambda one: _shape(one, plan.card)))
    trials: list[_Trial] = []
    largest = 1
    for _ in range(math.ceil(len(samples) / rows)):
        batch = list(itertools.islice(queue, rows))
        if answers := _send_together([one.job.files["IMAGE"] for one in batch], connection, plan):
            trials += map(_Trial, batch, answers)
            largest = max(largest, *Counter(_shape(one, plan.card) for one in batch).values())
    return trials, largest


def _shape(sample: ResentSample, card: Card) -> tuple[int, ...]:
    """Only images of one shape run together."""
    return card.shape_for(sample.size_hw) if card.shapes_hw else ()


def _send_together(files: Sequence[bytes], connection: Connection, plan: ReplayPlan) -> list[FiniteAnswer]:
    """Empty if the server does not take the request."""
    inputs = {"IMAGE": _stacked(files), "LABELS": np.tile(np.frombuffer(NO_LABELS, np.uint8), (len(files), 1))}
    call = connection.infer(plan.ensemble, inputs, plan.pace.timeout_s * len(files), batched=True)
    if call.exception():
        return []
    result = InferResult(call.result())
    names = "BOXES", "SCORES", "CLASSES", "COUNT", *TASKS[plan.card.task].tensors(plan.card)
    outputs = {name: result.as_numpy(name) for name in names}
    answers: list[FiniteAnswer] = []
    for row in range(len(files)):
        one = {name: values[row] for name, values in outputs.items()}
        answers.append(Detections.from_outputs(one, plan.card.class_names) if is_finite(one) else None)
    return answers


def _stacked(files: Sequence[bytes]) -> NDArray[np.uint8]:
    """Padded to one length. A JPEG ends on its end marker again, or it would be admitted apart from the others."""
    length = max(map(len, files)) + len(_JPEG_END)
    endings = (_JPEG_END if file.startswith(_JPEG_START) else b"" for file in files)
    padded = (file.ljust(length - len(end), b"\0") + end for file, end in zip(files, endings, strict=True))
    return np.stack([np.frombuffer(file, np.uint8) for file in padded])
