"""A results folder, in which a command replaces only what it wrote itself."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dalidet.client.runs.journal import JOURNAL_NAME
from dalidet.client.thresholds import THRESHOLDS_NAME
from dalidet.files import flush_to_disk, scratch_beside, sole_writer
from dalidet.receipts import receipt_in, refuse_to_replace, unproven, write_receipt

Command = Literal["replay", "merge", "verify", "compare"]

# The first is removed first and arrives last: where it exists, the others are whole and belong to it.
_SCORED = ("metrics.json", "detections.json", "failures.jsonl", "ground_truth.json", "report.html", THRESHOLDS_NAME)
_NAMES = {
    "replay": _SCORED,
    "merge": _SCORED,
    "verify": ("verify.json", "report.html"),
    "compare": ("compare.json", "report.html", "summary.md"),
}
_RELEASE_1_STARTS = {
    "detections.json": rb'\[\]\n\Z|\[\{"image_id":.*,"category_id":\d+,"bbox":\[.*\],"score":.*\}[,\]]\n',
    "failures.jsonl": rb'\Z|\{"shard": ".*", "key": ".*", "error": "',
    "ground_truth.json": rb'\{"info": \{"description": "The labels that dalidet replay scored"\}',
}


@dataclass(frozen=True)
class ResultsFolder:
    path: Path
    command: Command

    def check(self) -> None:
        """Raises `InputError` if a file in the way of the results is not this command's own."""
        refuse_to_replace(unproven(self._files(), self.command, self._is_from_release_1), self.command)

    def clear(self) -> None:
        self.check()
        for path in (*self._files(), receipt_in(self.path, self.command)):
            path.unlink(missing_ok=True)

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """A folder to write the results in. They replace the earlier ones once all are on disk."""
        with scratch_beside(self.path / "partial") as scratch:
            yield scratch
            files = [scratch / name for name in reversed(_NAMES[self.command]) if (scratch / name).exists()]
            write_receipt(scratch, self.command, files)
            flush_to_disk(scratch)
            self.clear()
            for path in (receipt_in(scratch, self.command), *files):
                path.replace(self.path / path.name)

    def _files(self) -> list[Path]:
        return [self.path / name for name in _NAMES[self.command]]

    def _is_from_release_1(self, path: Path) -> bool:
        if self.command == "compare" or path.name == THRESHOLDS_NAME:
            return False
        summary = _summary_in(self._files()[0])
        if self.command == "verify":
            is_own_folder = "findings" in summary
        elif summary:
            is_own_folder = "per_class" in summary and ("merged_parts" in summary) == (self.command == "merge")
        else:  # killed while it wrote its results
            is_own_folder = self.command == "replay" and (self.path / JOURNAL_NAME).exists()
        if path == self._files()[0]:
            return is_own_folder and bool(summary)
        title = b"verify" if self.command == "verify" else b"replay"
        start = _RELEASE_1_STARTS.get(path.name, rb"(?s)\s*<!doctype html>.*?<title>dalidet %b: " % title)
        with path.open("rb") as file:
            return is_own_folder and bool(re.match(start, file.read(4096)))


@contextmanager
def claim_results(path: Path, command: Command) -> Iterator[ResultsFolder]:
    """Raises `InputError` if another command is writing there, or if the results would replace the user's files."""
    with sole_writer(path):
        folder = ResultsFolder(path, command)
        folder.check()
        yield folder


def _summary_in(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) and {"version", "passed", "build", "client"} <= set(document) else {}
