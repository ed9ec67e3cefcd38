"""The sink of a prediction: it writes a line for each image or frame.

Lines go into the journal first, and their two files follow it. So after a kill at any moment, each file is the
beginning of the journal's lines.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dalidet.client.predicting.catalogue import Entry
from dalidet.client.predicting.lines import Line, as_line
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.tracks import VideoTracks
from dalidet.client.runs.journal import Identity, Journal
from dalidet.client.runs.records import Delivery, Error, Fault, Record, Traffic
from dalidet.data.documents.document import page_suffix
from dalidet.errors import check_version
from dalidet.outputs import Outputs

log = logging.getLogger(__name__)

PREDICTIONS_VERSION = 1  # of the summary and the lines
SUMMARY, PREDICTIONS, FAILURES, DRAWN, LABELS = "predict.json", "predictions.jsonl", "failures.jsonl", "drawn", "labels"
PASSED_OVER, EVENTS = "passed_over.jsonl", "events.jsonl"

STREAMS = (PREDICTIONS, FAILURES)

_EXAMPLES = 5  # the names that the account gives for each reason


class Lines:
    """They are written in `--out` itself, unless it holds finished results: those stay until the new ones are whole.

    `folders` are the further results of this run. Raises `InputError` if a file of the user's is in the way.
    """

    def __init__(
        self,
        outputs: Outputs,
        journal: Journal,
        plan: PredictionPlan,
        folders: Sequence[str],
        tracks: VideoTracks | None = None,
    ) -> None:
        self.journal, self.tracks = journal, tracks
        self.staging = outputs.staging
        self._outputs, self._folders, self._plan = outputs, folders, plan
        self._may_advise, self._may_warn = not plan.tile, True
        self._written = dict.fromkeys(STREAMS, (0, 0))  # the journal's last row in each, and the byte where it ends
        self._check_streams()
        outputs.check([SUMMARY, PASSED_OVER, *folders])
        self._is_in_place = not _holds_results(outputs.folder)

    def begin(self, identity: Identity, summary: Mapping[str, Any], *, restart: bool) -> bool:
        """As `Journal.begin`."""
        if self._is_in_place:
            self._outputs.sign(STREAMS)
        lacks_drawings = DRAWN in self._folders and not (self.staging / DRAWN).is_dir()
        resumes = self.journal.begin(identity, restart=restart or lacks_drawings, in_order=bool(self.tracks))
        if not resumes:
            shutil.rmtree(self.staging, ignore_errors=True)
        shutil.rmtree(self.staging / LABELS, ignore_errors=True)
        (self.staging / EVENTS).unlink(missing_ok=True)
        (self.staging / DRAWN).mkdir(parents=True, exist_ok=True)
        if self._is_in_place:
            self._publish(summary, [])
        for name in STREAMS:
            is_kept = resumes and self._is_in_place and name == PREDICTIONS and self._is_beginning(self._stream(name))
            if not is_kept:
                self._stream(name).write_bytes(b"")
            self._append(name)
        self.journal.on_save = lambda: list(map(self._append, STREAMS))
        return resumes

    def __len__(self) -> int:
        return len(self.journal)

    def receiving(self) -> AbstractContextManager[None]:
        return self.journal.receiving()

    def take(self, delivery: Delivery) -> None:
        line = delivery.record
        if not isinstance(line, Line):
            line = as_line(self.tracks.follow(line) if self.tracks else line, self._plan.card, self._plan.thresholds)
            delivery = delivery._replace(record=line)
        if line.drawing:
            name, jpeg = line.drawing
            (self.staging / DRAWN / name).write_bytes(jpeg)
        if line.advice and self._may_advise:
            self._may_advise = False
            log.info("%s: %s", line.key, line.advice)
        if line.warning and self._may_warn:
            self._may_warn = False
            log.warning("%s: %s", line.key, line.warning)
        self.journal.take(delivery)

    def add_failure(self, entry: Entry, position: int, message: str) -> None:
        """Lists a failure of a file that has been sent."""
        line = {"source": entry.name, "frame": None, "time_s": None, "error": message}
        record = Record((entry.index, position), entry.name, entry.stamp, line, error=Error(Fault.SAMPLE, message))
        self.journal.add([record], Traffic(), {})
        self._append(FAILURES)

    def drawn_stems(self, stems: Sequence[str], position: int) -> list[str]:
        """Those under which the still at `position` of a file has been drawn."""
        endings = (".boxes.jpg", f"@{position:06d}.boxes.jpg", f"{page_suffix(position + 1)}.boxes.jpg")
        return [stem for stem in stems if any((self.staging / DRAWN / (stem + end)).exists() for end in endings)]

    def account(self, own_files: int, other_files: int, passed_over: Iterable[tuple[str, str]]) -> dict[str, Any]:
        """Counts the files found, read and passed over, and lists the last. `other_files` belong to other parts."""
        groups: dict[str, dict[str, Any]] = {}
        with (self.staging / PASSED_OVER).open("w", encoding="utf-8") as listing:
            for name, reason in passed_over:
                listing.write(json.dumps({"source": name, "reason": reason}) + "\n")
                group = groups.setdefault(reason, {"reason": reason, "files": 0, "examples": []})
                group["files"] += 1
                if group["files"] <= _EXAMPLES:
                    group["examples"].append(name)
        if not groups:
            (self.staging / PASSED_OVER).unlink()
        others = [{"reason": "for other parts", "files": other_files, "examples": []}] if other_files else []
        passed, failed = [*groups.values(), *others], self.journal.failed_keys()
        found = own_files + sum(group["files"] for group in passed)
        return {"found": found, "read": own_files - failed, "failed": failed, "passed_over": passed}

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self._is_in_place:
            self._check_streams()
            self._outputs.sign(STREAMS)
        outdated = [] if EVENTS in self._folders or self._outputs.unproven([EVENTS]) else [EVENTS]
        self._publish(summary, [PASSED_OVER, *self._folders, *outdated, *(() if self._is_in_place else STREAMS)])
        shutil.rmtree(self.staging)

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
        self._outputs.refuse([path for path in self._outputs.unproven(STREAMS) if not self._is_beginning(path)])

    def _is_beginning(self, path: Path) -> bool:
        """Whether it holds nothing that the journal does not."""
        if path.is_symlink() or not path.is_file():
            return False
        with path.open("rb") as stream:
            lines = (f"{text}\n".encode() for _, text in self.journal.notes_after(0, failed=path.name == FAILURES))
            return all(line.startswith(stream.read(len(line))) for line in lines) and not stream.read(1)


def read_summary(folder: Path) -> dict[str, Any]:
    """What `predict.json` holds; empty if there is none."""
    if not (folder / SUMMARY).exists():
        return {}
    summary = dict(json.loads((folder / SUMMARY).read_bytes()))
    check_version(folder / SUMMARY, summary["version"], PREDICTIONS_VERSION)
    return summary


def _holds_results(folder: Path) -> bool:
    summary = read_summary(folder)
    return bool(summary["finished"]) if summary else (folder / PREDICTIONS).exists()
