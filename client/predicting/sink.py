"""The sink of a prediction: it applies the thresholds, and writes a line for each image or frame.

Lines go into the journal first, and their two files follow it. So after a kill at any moment, each file is the
beginning of the journal's lines.
"""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dalidet.client.full_answers import advice_when_full
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.runs.journal import RESTART_ADVICE, Identity, Journal
from dalidet.client.runs.records import Delivery, Record
from dalidet.client.tiles import advice_to_tile
from dalidet.errors import InputError
from dalidet.outputs import Outputs

log = logging.getLogger(__name__)

PREDICTIONS_VERSION = 1  # of the summary and the lines
SUMMARY, PREDICTIONS, FAILURES, DRAWN, LABELS = "predict.json", "predictions.jsonl", "failures.jsonl", "drawn", "labels"

_STREAMS = (PREDICTIONS, FAILURES)


class Lines:
    """They are written in `--out` itself, unless it holds finished results: those stay until the new ones are whole.

    `folders` are the further results of this run. Raises `InputError` if a file of the user's is in the way.
    """

    def __init__(self, outputs: Outputs, journal: Journal, plan: PredictionPlan, folders: Sequence[str]) -> None:
        self.journal = journal
        self.staging = outputs.staging
        self._outputs, self._plan, self._folders = outputs, plan, folders
        self._may_advise = not plan.tile
        self._has_warned = False
        self._written = dict.fromkeys(_STREAMS, (0, 0))  # the journal's last row in each, and the byte where it ends
        self._check_streams()
        outputs.check([SUMMARY, *folders])
        self._is_in_place = not _holds_results(outputs.folder)

    def begin(self, identity: Identity, summary: Mapping[str, Any], *, restart: bool, is_live: bool) -> bool:
        """As `Journal.begin`."""
        if is_live and not restart and (len(self) or not self._is_in_place):
            folder = self._outputs.folder
            raise InputError(f"{folder} holds a prediction, and a live source does not add to it; {RESTART_ADVICE}")
        self._is_in_place |= is_live  # its lines must be seen as they come
        if self._is_in_place:
            self._outputs.sign(_STREAMS)
        lacks_drawings = DRAWN in self._folders and not (self.staging / DRAWN).is_dir()
        resumes = self.journal.begin(identity, restart=restart or lacks_drawings)
        if not resumes:
            shutil.rmtree(self.staging, ignore_errors=True)
        shutil.rmtree(self.staging / LABELS, ignore_errors=True)
        (self.staging / DRAWN).mkdir(parents=True, exist_ok=True)
        if self._is_in_place:
            self._publish(summary, [])
        for name in _STREAMS:
            is_kept = resumes and self._is_in_place and name == PREDICTIONS and self._is_beginning(self._stream(name))
            if not is_kept:
                self._stream(name).write_bytes(b"")
            self._append(name)
        self.journal.on_save = lambda: list(map(self._append, _STREAMS))
        return resumes

    def __len__(self) -> int:
        return len(self.journal)

    def receiving(self) -> AbstractContextManager[None]:
        return self.journal.receiving()

    def take(self, delivery: Delivery) -> None:
        record = delivery.record
        if record.drawing:
            name, jpeg = record.drawing
            (self.staging / DRAWN / name).write_bytes(jpeg)
        if self._may_advise and not record.error:
            self._advise(record)
        if not self._has_warned and not record.error:
            self._warn_if_full(record)
        line = Record(record.place, record.key, record.checksum, self._line_of(record), error=record.error)
        self.journal.take(delivery._replace(record=line))

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self._is_in_place:
            self._check_streams()
            self._outputs.sign(_STREAMS)
        self._publish(summary, [*self._folders, *(() if self._is_in_place else _STREAMS)])
        shutil.rmtree(self.staging)

    def _line_of(self, record: Record) -> dict[str, Any]:
        if record.error:
            where = {name: record.notes[name] for name in ("source", "frame", "time_s")}
            return where | {"error": record.error.message}
        return {**record.notes, "detections": record.detections.above(self._plan.thresholds).to_dicts()}

    def _advise(self, record: Record) -> None:
        advice = advice_to_tile((record.notes["height"], record.notes["width"]), self._plan.card)
        if advice:
            self._may_advise = False
            log.info("%s: %s", record.key, advice)

    def _warn_if_full(self, record: Record) -> None:
        advice = advice_when_full(record.detections, self._plan.card, self._plan.thresholds)
        if advice:
            self._has_warned = True
            log.warning("%s: %s", record.key, advice)

    def _publish(self, summary: Mapping[str, Any], others: Sequence[str]) -> None:
        (self.staging / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        self._outputs.publish(self.staging, [SUMMARY, *others])

    def _stream(self, name: str) -> Path:
        return (self._outputs.folder if self._is_in_place else self.staging) / name

    def _append(self, name: str) -> None:
        """Writes the lines that the journal has gained, less what an interrupted call or run has written of them."""
        last_row, end = self._written[name]
        with self._stream(name).open("ab") as stream:
            present = stream.tell()
            for row, text in self.journal.notes_after(last_row, failed=name == FAILURES):
                line = f"{text}\n".encode()
                stream.write(line[max(0, present - end) :])
                last_row, end = row, end + len(line)
        self._written[name] = last_row, end

    def _check_streams(self) -> None:
        self._outputs.refuse([path for path in self._outputs.unproven(_STREAMS) if not self._is_beginning(path)])

    def _is_beginning(self, path: Path) -> bool:
        """Whether it holds nothing that the journal does not."""
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as stream:
            lines = (f"{text}\n".encode() for _, text in self.journal.notes_after(0, failed=path.name == FAILURES))
            return all(line.startswith(stream.read(len(line))) for line in lines) and not stream.read(1)


def _holds_results(folder: Path) -> bool:
    if (folder / SUMMARY).exists():
        return bool(json.loads((folder / SUMMARY).read_bytes())["finished"])
    return (folder / PREDICTIONS).exists()
