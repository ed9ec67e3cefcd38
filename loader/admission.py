"""Reads a step's samples and passes them through the server's admission."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dalidet.admit import Refusal
from dalidet.admit.formats.scan import checks_scans, compiled_check
from dalidet.admit.labels import FORMAT_ADVICE, as_rows, encode_npy, read_npy
from dalidet.admit.samples import Array, admit_sample
from dalidet.builds.card import Card
from dalidet.data.large_images import at_any_size
from dalidet.data.shards.sample import Notes, Sample
from dalidet.errors import InputError
from dalidet.loader.order import Draw, Step
from dalidet.loader.sources import SampleSource, SourceSample
from dalidet.pipelines.ensembles.warmup import blank_sample

_SCAN_SIZE = 256


@dataclass(frozen=True)
class Row:
    """One place in a batch: the pipeline's inputs, or the `problem` of a bad sample."""

    key: str = ""
    origin: str = ""
    image_id: int | str = -1
    seed: int = 0
    for_class: int = -1
    inputs: dict[str, Array] = field(default_factory=dict)
    problem: str | None = None
    is_padding: bool = False


class Admission:
    def __init__(self, source: SampleSource, card: Card, *, member: str | None, drop_crowds: bool) -> None:
        assert card.sample
        self._source = source
        self._settings = card.sample
        self._rules = card.admission_rules(whole_sample=True)
        self._max_bytes = card.limits.max_file_bytes
        self._member = member
        self._drop_crowds = drop_crowds
        self.padding = Row(inputs=blank_sample(card), is_padding=True)
        if checks_scans(card.device):
            compiled_check()  # once, and not in each worker

    def rows(self, step: Step) -> list[Row]:
        draws = [draw for draw in step if draw]
        items = self._source.read([draw.item for draw in draws])
        return [*map(self._row, draws, items), *[self.padding] * (len(step) - len(draws))]

    def indices_by_class(self, on_bad: Callable[[Row], None]) -> dict[int, list[int]]:
        """A sample belongs to the class of each of its boxes or, if it has a list of classes, to those."""
        assert self._source.length
        by_class = defaultdict(list)
        for start in range(0, self._source.length, _SCAN_SIZE):
            for index, sample, origin in self._source.read(range(start, min(start + _SCAN_SIZE, self._source.length))):
                try:
                    classes = self._classes(sample)
                except (InputError, Refusal) as error:
                    on_bad(Row(sample.key, origin, problem=str(error)))
                    continue
                for number in np.unique(classes[np.isfinite(classes) & (classes >= 0)]):
                    by_class[int(number)].append(index)
        return by_class

    def _classes(self, sample: Sample) -> Array:
        if self._settings.image_classes:
            return read_npy(sample.class_list("CLASS_IDS", self._max_bytes)).ravel()
        return as_rows(read_npy(self._wanted(sample.labels(self._max_bytes), sample.notes())))[:, 4]

    def _row(self, draw: Draw, item: SourceSample) -> Row:
        index, sample, origin = item
        try:
            files, notes = sample.files(self._max_bytes, self._settings, self._member), sample.notes()
            if "LABELS" in files:
                files["LABELS"] = self._wanted(files["LABELS"], notes)
            inputs = at_any_size(lambda: admit_sample(files, self._rules))
        except (InputError, Refusal) as error:
            problem = str(error).replace("with --member", "with member=")
            is_settled = self._source.label_format is not None  # by the files, whatever the build's is
            return Row(sample.key, origin, problem=problem.replace(FORMAT_ADVICE, "") if is_settled else problem)
        return Row(sample.key, origin, notes.get("image_id", index), draw.seed, draw.for_class, inputs)

    def _wanted(self, labels: bytes, notes: Notes) -> bytes:
        crowds = np.flatnonzero(notes.get("iscrowd", ())) if self._drop_crowds else ()
        return encode_npy(np.delete(as_rows(read_npy(labels)), crowds, axis=0)) if len(crowds) else labels
