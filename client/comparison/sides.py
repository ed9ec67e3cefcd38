"""A finished replay, read from its folder; and two of them, brought into one order and one numbering."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from dalidet.client.metrics.summary import RESULTS_VERSION, Metrics
from dalidet.client.metrics.tables import Tables, tabulate
from dalidet.client.runs.finished import Run
from dalidet.client.runs.records import Record
from dalidet.data.classes import Names, category_by_class
from dalidet.errors import InputError, check_version

_SAME_PIXELS = 0.05  # for labels that two servers decoded


@dataclass(frozen=True)
class Side:
    folder: Path
    metrics: Metrics
    run: Run

    @classmethod
    def load(cls, folder: Path) -> Self:
        run, path = Run.load(folder), folder / "metrics.json"
        if run.conditions.ensemble != "evaluate":
            raise InputError(f"the replay in {folder} scored nothing: it used --ensemble {run.conditions.ensemble}")
        try:
            document = json.loads(path.read_bytes())
            check_version(path, document["version"], RESULTS_VERSION)
            return cls(folder, Metrics.from_json(document), run)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r:.200}); replay or merge it again") from None

    @property
    def records(self) -> Sequence[Record]:
        return self.run.records

    @property
    def class_names(self) -> Names:
        """Of the detections' ids."""
        return self.run.card.class_names

    @property
    def categories(self) -> Names | None:
        """Of the labels' numbers; None where they were taken for the model's own."""
        return self.run.categories

    @property
    def failed_keys(self) -> set[str]:
        return {record.key for record in self.records if record.error}

    def with_records(self, records: Sequence[Record]) -> Self:
        return dataclasses.replace(self, run=dataclasses.replace(self.run, records=records))


def in_one_order(base: Side, new: Side) -> tuple[Side, Side]:
    """With the same samples and labels at each place. Raises `InputError`, saying how their data differs."""

    def refusal(how: str) -> InputError:
        return InputError(f"{base.folder} and {new.folder} are replays of different data: {how}")

    if base.metrics.data.fingerprint != new.metrics.data.fingerprint:
        names = (Counter(record.name for record in side.records) for side in (base, new))
        if how := unshared(next(names), next(names), base.folder, new.folder, "samples"):
            raise refusal(how)
        new = new.with_records(_ordered_as(base.records, new.records))
    # The labels of a failed sample were not decoded by its server.
    pairs = [
        (one, other) for one, other in zip(base.records, new.records, strict=True) if not (one.error or other.error)
    ]
    relabelled = [one.name for one, other in pairs if not _same_labels(one, other)]
    if relabelled:
        formats = [side.metrics.build.label_format for side in (base, new)]
        cause = f"; the builds read them as {' and '.join(formats)}" if len(set(formats)) > 1 else ""
        raise refusal(f"the labels of {len(relabelled)} samples differ, first {relabelled[0]}{cause}")
    if base.metrics.data.fingerprint != new.metrics.data.fingerprint:
        others = [one.name for one, other in pairs if one.checksum_without_shapes != other.checksum_without_shapes]
        if others:
            raise refusal(f"the images or notes of {len(others)} samples differ, first {others[0]}")
    return _with_labels_of(base, new), _with_labels_of(new, base)


def unshared(base: Counter[str], new: Counter[str], base_folder: Path, new_folder: Path, noun: str) -> str:
    """Describes the names that only one side has; empty if there are none."""
    sides = ((base - new, base, base_folder), (new - base, new, new_folder))
    return "; ".join(
        f"{only.total():,} of the {own.total():,} {noun} in {folder} are not in the other, first {next(iter(only))}"
        for only, own, folder in sides
        if only
    )


def _ordered_as(model: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    places = sorted(range(len(model)), key=lambda place: (model[place].name, model[place].checksum_without_shapes))
    by_place = dict(zip(places, sorted(records, key=lambda one: (one.name, one.checksum_without_shapes)), strict=True))
    return [by_place[place] for place in range(len(model))]


def _same_labels(one: Record, other: Record) -> bool:
    ours, theirs = (record.notes.get("shapes") for record in (one, other))
    if ours and theirs and ours["task"] == theirs["task"] and ours != theirs:
        return False
    return one.targets.shape == other.targets.shape and bool(
        (np.abs(one.targets - other.targets) <= _SAME_PIXELS).all()
    )


def _with_labels_of(side: Side, other: Side) -> Side:
    """Where the two differ, both take those of the side that answered."""

    def is_doubtful(own: Record, twin: Record) -> bool:
        return (bool(twin.error), str(other.folder)) < (bool(own.error), str(side.folder))

    records = [
        dataclasses.replace(one, targets=twin.targets, notes=twin.notes)
        if is_doubtful(one, twin) and not _same_labels(one, twin)
        else one
        for one, twin in zip(side.records, other.records, strict=True)
    ]
    return side.with_records(records)


def in_one_numbering(base: Side, new: Side, given: Names | None) -> tuple[Tables, Tables]:
    """Classes are matched by name with the labels'. Raises `InputError` if the two runs name those differently.

    Both go by their task's own measure if they can, and otherwise by boxes.
    """
    named = [side.categories for side in (base, new) if side.categories is not None]
    if given is None and len(named) != 1:
        _check_same_names(base, new)
    if given is None and not named and base.class_names != new.class_names:
        given = new.class_names | base.class_names
    data, boxes_only = given or next(iter(named), None), base.metrics.scored_by != new.metrics.scored_by
    tables = [tabulate(side.records, side.class_names, data, boxes_only=boxes_only) for side in (base, new)]
    if (
        tables[0].matching.merged != tables[1].matching.merged
    ):  # twins that one model cannot tell apart are one for both
        for twin, kept in (pair for one in tables for pair in one.matching.merged.items()):
            for boxes in (boxes for one in tables for boxes in (one.truth, one.found)):
                boxes.categories[boxes.categories == twin] = kept
    return tables[0], tables[1]


def _check_same_names(base: Side, new: Side) -> None:
    ours, theirs = (side.class_names if side.categories is None else side.categories for side in (base, new))
    labelled = {int(number) for record in base.records for number in record.targets[:, 4].tolist()}
    for number in sorted(labelled & ours.keys() & theirs.keys()):
        if not category_by_class({number: ours[number]}, {number: theirs[number]}):
            raise InputError(
                f"label {number} is {ours[number]} in {base.folder} and {theirs[number]} in {new.folder}; "
                "name the labels' numbering with --classes"
            )
