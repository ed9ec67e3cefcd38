"""The plan of a replay: from a labelled sample to a request, and from its outcome to a record."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from dalidet.admit import Refusal
from dalidet.admit.labels import FORMAT_ADVICE, as_rows, encode_npy, read_npy
from dalidet.boxes import layout_of
from dalidet.client.detector import sample_inputs
from dalidet.client.rpc.dispatcher import Outcome
from dalidet.client.runs.plan import Plan
from dalidet.client.runs.records import NO_TARGETS, Error, Fault, Job, Place, Record, checksum_of_shapes
from dalidet.data.shards.sample import Notes, Sample
from dalidet.detections import Evaluation
from dalidet.errors import InputError

NO_LABELS = encode_npy(NO_TARGETS)


class SampleTicket(NamedTuple):
    place: Place
    sample: Sample
    is_labelled: bool
    is_repeat: bool = False
    is_remote: bool = False  # a shard fetches ahead by itself


@dataclass(frozen=True)
class ReplayPlan(Plan):
    ensemble: str = "evaluate"
    member: str | None = None

    def read(self, ticket: SampleTicket) -> Job:
        sample = ticket.sample
        files: dict[str, Any] = {}
        notes: Notes = {}
        shapes: dict[str, Any] = {}
        problem = None
        try:
            notes = sample.notes()
            shapes = self._shapes_of(sample, notes)
            if self.ensemble == "sample":
                files = sample_inputs(sample, self.card, zlib.crc32(sample.key.encode()), self.member)
            else:
                files["LABELS"] = sample.labels(self.card.limits.max_file_bytes) if ticket.is_labelled else NO_LABELS
                files["IMAGE"] = self.image_of(sample)
        except InputError as error:
            problem = error
            labels = max(sample.label_files(), key=len, default=None) if self.ensemble != "sample" else None
            if labels:
                files["LABELS"] = labels  # so that its objects count as missed
        checksum = xxhash.xxh3_64(repr(notes).encode())
        for data in files.values():
            checksum.update(data)
        signed = (checksum.intdigest() >> 1) ^ checksum_of_shapes(shapes)  # as SQLite's integers are
        return Job(ticket.place, sample.key, signed, {**notes, **shapes}, files, problem, ticket.is_repeat)

    def _shapes_of(self, sample: Sample, notes: Notes) -> dict[str, Any]:
        """Further notes: the `tasks` that the sample has shapes for, and the `shapes` for the model's own."""
        if "dalidet" not in notes or not (tasks := sample.tasks):
            return {}
        if self.card.task not in tasks or self.ensemble != "evaluate":
            return {"tasks": tasks}
        return {"tasks": tasks, "shapes": sample.shapes(self.card.task, len(notes.get("iscrowd", ())))}

    def image_of(self, sample: Sample) -> bytes:
        limit = self.card.limits.max_file_bytes
        return sample.image(limit, self.member) if self.member else sample.key_image(limit, self.card.sample)

    def record(self, job: Job, outcome: Outcome[Any]) -> Record:
        sample = job.place, job.key, job.checksum, job.notes
        if outcome.error:
            is_packed = "dalidet" in job.notes
            message = str(outcome.error).replace(FORMAT_ADVICE, "") if is_packed else str(outcome.error)
            missed = self._missed_objects(job) if self.ensemble == "evaluate" else NO_TARGETS
            return Record(*sample, missed, error=Error(Fault.of(outcome.error), message))
        if self.ensemble != "evaluate" or job.is_repeat:
            return Record(*sample)
        evaluation = Evaluation.from_outputs(outcome.outputs, self.card.class_names)
        return Record(*sample, evaluation.targets, evaluation.detections)

    def _missed_objects(self, job: Job) -> NDArray[np.float32]:
        """The objects of a failed sample, read leniently. Nothing can match them, so only class and size matter."""
        try:
            rows = as_rows(read_npy(job.files.get("LABELS", b"")))
        except Refusal:
            return NO_TARGETS
        point, other, classes = np.split(np.nan_to_num(rows, nan=-1.0).clip(-1e4, 2**24), [2, 4], axis=1)
        layout, normalised = layout_of(self.card.label_format)
        extent = np.abs(other - point if layout == "xyxy" else other)
        corner = point - extent / 2 if layout == "cxcywh" else point
        scale = max(self.card.preprocessing.canvas_hw or (1000,)) if normalised else 1  # the image's size is unknown
        boxes = np.hstack([corner, corner + extent]) * scale
        return np.hstack([boxes.clip(0, 5e4), np.floor(classes)]).astype(np.float32)
