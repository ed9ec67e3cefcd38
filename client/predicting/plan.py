"""The plan of a prediction: from an item to a request, and from its outcome to a record."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, cast

from dalidet.admit import Refusal
from dalidet.client.predicting.items import Item
from dalidet.client.predicting.lines import as_line
from dalidet.client.predicting.pieces import PieceSender
from dalidet.client.predicting.stamps import as_stamp, is_stamped_by_content
from dalidet.client.report.drawing import save_drawn
from dalidet.client.rpc.dispatcher import Dispatcher, Outcome, Pace
from dalidet.client.runs.plan import Plan, Sender
from dalidet.client.runs.records import Error, Fault, Job, Record
from dalidet.data.documents import Document, open_document
from dalidet.data.documents.single import several_in
from dalidet.data.picture_size import upright_size
from dalidet.detections import Detections
from dalidet.errors import InputError, ServerError
from dalidet.thresholds import Thresholds


@dataclass(frozen=True, kw_only=True)
class ItemJob(Job):
    """Its notes are the beginning of its line."""

    item: Item


@dataclass(frozen=True)
class PredictionPlan(Plan):
    ensemble: str = "detect"
    thresholds: Thresholds = field(default_factory=Thresholds)
    draws: bool = False
    server_codecs: tuple[str, ...] = ()  # the videos that the servers decode
    dpi: int | None = None  # of PDFs

    def document(self, file: IO[bytes]) -> Document:
        return open_document(file, self.card, self.dpi)

    def read(self, ticket: Item) -> ItemJob:
        time_s = None if ticket.time_s is None else round(ticket.time_s, 6)
        notes: dict[str, Any] = {"source": ticket.source, "frame": ticket.frame, "time_s": time_s}
        if ticket.in_document:
            notes |= {"page": ticket.in_document.page, "dpi": ticket.in_document.dpi}
        files, problem, stamp = {}, None, ticket.entry.stamp
        try:
            if ticket.in_piece:
                height, width = ticket.in_piece[0].size_hw
            else:
                files["IMAGE"] = ticket.read(self.card.limits.max_file_bytes)
                if is_stamped_by_content(ticket.entry.location, ticket.entry.kind):
                    stamp = as_stamp(files["IMAGE"])
                if what := several_in(files["IMAGE"]):
                    raise InputError(f"it is {what}; to have all of it read, give it as a file with its usual ending")
                height, width = upright_size(files["IMAGE"])  # which the server does not tell
            notes |= {"width": width, "height": height, "checksum": ticket.checksum_of(files.get("IMAGE", b""))}
        except (InputError, Refusal) as error:
            problem = InputError(str(error))
        return ItemJob(ticket.place, ticket.entry.name, stamp, notes, files, problem, item=ticket)

    def record(self, job: ItemJob, outcome: Outcome[Any]) -> Record:
        """A frame's is not a line yet, since it may be tracked first."""
        record = self._record(job, outcome)
        return as_line(record, self.card, self.thresholds) if job.item.frame is None else record

    def _record(self, job: ItemJob, outcome: Outcome[Any]) -> Record:
        record = functools.partial(Record, job.place, job.key, job.checksum, job.notes)
        if outcome.error:
            message = str(outcome.error).removeprefix("IMAGE: ")
            return record(error=Error(Fault.of(outcome.error), message))
        if outcome.model_version != str(self.card.model_version):  # whose classes may be others
            raise ServerError(
                f"the model changed from version {self.card.model_version} to {outcome.model_version} during the run"
            )
        found = Detections.from_outputs(outcome.outputs, self.card.class_names)
        try:
            return record(detections=found, drawing=self._drawing(job, found))
        except (Refusal, OSError, ValueError) as error:
            return record(error=Error(Fault.SAMPLE, f"cannot draw it: {error}"))

    def sender(self, dispatcher_of: Callable[[str, Pace], Dispatcher]) -> Sender:
        if not self.server_codecs:
            return super().sender(dispatcher_of)
        return PieceSender(dispatcher_of, self.card, self.pace, lambda tag: cast(ItemJob, tag[1]).item.in_piece)

    def _drawing(self, job: ItemJob, found: Detections) -> tuple[str, bytes] | None:
        """Of a still. It is made here, where the image is at hand and several processes share the work."""
        if not self.draws or job.item.frame is not None:
            return None
        file = io.BytesIO()
        save_drawn(job.files["IMAGE"], found.above(self.thresholds), file, self.card.skeleton)
        return f"{job.item.stem}.boxes.jpg", file.getvalue()
