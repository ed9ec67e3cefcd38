"""A finished replay, read from its folder; and two of them, brought into one order and one numbering."""

import dataclasses
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from dalidet.client.metrics.summary import RESULTS_VERSION, Metrics
from dalidet.client.metrics.tables import Tables, tabulate
from dalidet.client.runs.jobs import Place
from dalidet.client.runs.journal import JOURNAL_NAME
from dalidet.client.runs.records import Record
from dalidet.client.runs.run import Run
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.data.classes import Names, category_by_class
from dalidet.data.sample import Notes
from dalidet.detections import Detections
from dalidet.errors import InputError

_SAME_PIXELS = 0.05  # for labels that two servers decoded


@dataclass(frozen=True)
class Side:
    folder: Path
    metrics: Metrics
    records: Sequence[Record]
    class_names: Names  # of the detections' ids
    categories: Names | None  # of the labels' numbers; None where they were taken for the model's own
    failed_keys: frozenset[str]
    has_journal: bool = False  # so that its records have places and checksums
    member: str | None = None
    pictures: Mapping[Place, Thumbnail] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        run = Run.load(folder) if (folder / JOURNAL_NAME).exists() else None
        try:
            document = json.loads((folder / "metrics.json").read_bytes())
            if document["version"] > RESULTS_VERSION:
                raise InputError(
                    f"{folder / 'metrics.json'} has the newer format {document['version']}; upgrade dalidet"
                )
            metrics = Metrics.from_json(document)
            if metrics.conditions.ensemble != "evaluate":
                raise InputError(
                    f"the replay in {folder} scored nothing: it used --ensemble {metrics.conditions.ensemble}"
                )
            if not run:
                return cls._from_files(folder, metrics)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"the results in {folder} are damaged ({error!r:.200}); replay or merge them again"
            ) from None
        assert run.identity
        failed = frozenset(record.key for record in run.records if record.error)
        member = run.identity.options[1]
        return cls(
            folder, metrics, run.records, run.card.class_names, run.categories, failed, True, member, run.pictures
        )

    @classmethod
    def _from_files(cls, folder: Path, metrics: Metrics) -> Self:
        """As `merge` leaves it: in COCO's format, where the detections have the labels' numbers."""
        truth, own = json.loads((folder / "ground_truth.json").read_bytes()), metrics.build.class_names
        names = {entry["id"]: entry["name"] for entry in truth["categories"]}
        labels = defaultdict(list)
        for entry in truth["annotations"]:
            labels[entry["image_id"]].append(entry)
        found = _detections_in(folder / "detections.json", [image["id"] for image in truth["images"]])
        records = [_record(image, labels[image["id"]], one) for image, one in zip(truth["images"], found, strict=True)]
        with (folder / "failures.jsonl").open(encoding="utf-8") as lines:
            failed = frozenset(json.loads(line)["key"] for line in lines)
        is_own = (
            all(own.get(number, f"class {number}") == name for number, name in names.items())
            and own.keys() <= names.keys()
        )
        return cls(folder, metrics, records, own if is_own else names, None if is_own else names, failed)


def _detections_in(path: Path, image_ids: Sequence[int | str]) -> list[Detections]:
    rows = {image_id: array("f") for image_id in image_ids}

    def keep(entry: dict[str, Any]) -> None:  # in place of the dict, of which there may be millions
        x, y, width, height = entry["bbox"]
        rows[entry["image_id"]].extend((x, y, x + width, y + height, entry["score"], entry["category_id"]))

    json.loads(path.read_text(encoding="utf-8"), object_hook=keep)
    tables = (np.frombuffer(rows[image_id], np.float32).reshape(-1, 6) for image_id in image_ids)
    return [Detections(one[:, :4], one[:, 4], one[:, 5].astype(np.int32)) for one in tables]


def _record(image: dict[str, Any], labels: list[dict[str, Any]], found: Detections) -> Record:
    targets = np.array([(*one["bbox"], one["category_id"]) for one in labels]).reshape(-1, 5)
    targets[:, 2:4] += targets[:, :2]
    notes = image | {name: [one[name] for one in labels] for name in ("area", "iscrowd")}
    return Record((0, 0), str(image["file_name"]), 0, cast(Notes, notes), targets.astype(np.float32), found)


def in_one_order(base: Side, new: Side) -> tuple[Side, Side]:
    """With the same samples and labels at each place. Raises `InputError`, saying how their data differs."""

    def refusal(how: str) -> InputError:
        return InputError(f"{base.folder} and {new.folder} are replays of different data: {how}")

    if base.metrics.data.fingerprint != new.metrics.data.fingerprint:
        names = (Counter(record.name for record in side.records) for side in (base, new))
        if how := unshared(next(names), next(names), base.folder, new.folder, "samples"):
            raise refusal(how)
        new = dataclasses.replace(new, records=_ordered_as(base.records, new.records))
    pairs = list(zip(base.records, new.records, strict=True))
    # The labels of a failed sample were not decoded by its server, and only a journal tells which those are.
    unknown = sum(len(side.failed_keys) for side in (base, new) if not side.has_journal)
    relabelled = [one.name for one, other in pairs if not (one.error or other.error or _same_labels(one, other))]
    if len(relabelled) > unknown:
        formats = [side.metrics.build.label_format for side in (base, new)]
        cause = f"; the builds read them as {' and '.join(formats)}" if len(set(formats)) > 1 else ""
        raise refusal(f"the labels of {len(relabelled)} samples differ, first {relabelled[0]}{cause}")
    if base.metrics.data.fingerprint != new.metrics.data.fingerprint:
        if not (base.has_journal and new.has_journal):
            raise refusal("the samples have the same names and labels, but other images, notes or order")
        if others := [
            one.name for one, other in pairs if one.checksum != other.checksum and not (one.error or other.error)
        ]:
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
    places = sorted(range(len(model)), key=lambda place: (model[place].name, model[place].checksum))
    by_place = dict(zip(places, sorted(records, key=lambda one: (one.name, one.checksum)), strict=True))
    return [by_place[place] for place in range(len(model))]


def _same_labels(one: Record, other: Record) -> bool:
    return one.targets.shape == other.targets.shape and bool(
        (np.abs(one.targets - other.targets) <= _SAME_PIXELS).all()
    )


def _with_labels_of(side: Side, other: Side) -> Side:
    """Where the two differ, both take those of the side that answered."""

    def doubt(whose: Side, record: Record) -> tuple[object, ...]:
        return bool(record.error), 0 if whose.has_journal else len(whose.failed_keys), str(whose.folder)

    records = [
        dataclasses.replace(one, targets=twin.targets, notes=twin.notes)
        if doubt(other, twin) < doubt(side, one) and not _same_labels(one, twin)
        else one
        for one, twin in zip(side.records, other.records, strict=True)
    ]
    return dataclasses.replace(side, records=records)


def in_one_numbering(base: Side, new: Side, given: Names | None) -> tuple[Tables, Tables]:
    """Classes are matched by name with the labels'. Raises `InputError` if the two runs name those differently."""
    named = [side.categories for side in (base, new) if side.categories is not None]
    if given is None and len(named) != 1:
        _check_same_names(base, new)
    if given is None and not named and base.class_names != new.class_names:
        given = new.class_names | base.class_names
    tables = [tabulate(side.records, side.class_names, given or next(iter(named), None)) for side in (base, new)]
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
