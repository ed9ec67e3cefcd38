"""FiftyOne's own exports: FiftyOneImageDetectionDataset's `labels.json`, and FiftyOneDataset's `samples.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dalidet.data.datasets.dataset import ODD_BOX, Box, Dataset, corners, image_ids, numbered
from dalidet.data.datasets.finder import as_path
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_json
from dalidet.data.datasets.splits import choose_split, kind_of, sibling_splits
from dalidet.errors import InputError, validating

RawDetections = list[dict[str, Any]] | None  # None for a sample that has no such field


class _Labels(BaseModel):
    classes: list[str] | None = None
    labels: dict[str, RawDetections]


class _Sample(BaseModel, extra="allow"):
    filepath: str
    tags: list[str] = []


class _Samples(BaseModel):
    samples: list[_Sample]


class _Detection(BaseModel):
    label: int | str
    bounding_box: list[float]
    iscrowd: bool | None = None


def read_fiftyone(source: PackSource) -> Dataset:
    dataset, is_whole = Dataset(), "samples" in source.document
    with validating(f"{source.path} is not an export of FiftyOne's detections"):
        file = _of_samples(source, dataset.remarks) if is_whole else _Labels.model_validate(source.document)
    if not is_whole:
        source.check_is_one_split()
    numbers = {name: number for number, name in enumerate(file.classes or [])} or numbered(_names(source.path, file))
    dataset.name_classes(numbers)
    names = {key: key if is_whole else f"{key}.*" for key in file.labels}
    found = source.finder(["", "data"] if is_whole else ["data"]).find(names.values(), any_extension=not is_whole)
    ids = image_ids([as_path(name).stem for name in names.values()])
    for (key, detections), number in zip(file.labels.items(), ids, strict=True):
        boxes = []
        for entry in detections or []:
            with dataset.leaving_out(ODD_BOX, f"{source.path}, sample {key}", boxes=1):
                attributes = entry.get("attributes")
                one = _Detection.model_validate(entry | (attributes if isinstance(attributes, dict) else {}))
                if (category := numbers.get(str(one.label), one.label)) not in dataset.categories:
                    raise ValueError(f"the label {one.label} is not among the classes")
                boxes.append(Box(corners(one.bounding_box, "xywh"), int(category), bool(one.iscrowd)))
        dataset.add(found[names[key]], number, boxes, normalised=True)
    if unset := [key for key, detections in file.labels.items() if detections is None]:
        dataset.doubts.append(f"samples without labels have no objects: {len(unset)}, as {unset[0]}")
    return dataset


def _of_samples(source: PackSource, remarks: list[str]) -> _Labels:
    """Splits are tags. Of several fields of detections, the labels are the one without confidences."""
    samples, fields = _Samples.model_validate(source.document).samples, dict[str, dict[str, Any]]()
    for sample in samples:
        for name, value in (sample.model_extra or {}).items():
            if isinstance(value, dict) and value.get("_cls") == "Detections":
                fields.setdefault(name, {})[sample.filepath] = value.get("detections", [])
    every = {name: _Labels(labels=labels) for name, labels in fields.items()}
    plain = [name for name, one in every.items() if not any(box.get("confidence") for box in _all_of(one))]
    if len(chosen := plain or list(every)) != 1:
        held = " and ".join(chosen) or "no field"
        raise InputError(f"{source.path} has detections in {held}; export a view with one such field")
    remarks += [f"The labels are the field {chosen[0]}, not {name}" for name in every if name != chosen[0]]
    tags = sorted({tag for sample in samples for tag in sample.tags})
    if source.split or any(map(kind_of, tags)):
        tag = choose_split(tags if source.split else list(filter(kind_of, tags)), source.split, source.path, remarks)
        remarks.append(f"Samples that lack the tag {tag}: {sum(tag not in sample.tags for sample in samples)}")
        samples = [sample for sample in samples if tag in sample.tags]
    labels = {sample.filepath: every[chosen[0]].labels.get(sample.filepath) for sample in samples}
    return _Labels(classes=list(numbered(str(one.get("label")) for one in _all_of(every[chosen[0]]))), labels=labels)


def _all_of(file: _Labels) -> list[dict[str, Any]]:
    return [one for detections in file.labels.values() for one in detections or []]


def _names(path: Path, file: _Labels) -> list[str]:
    """Over all the splits, so that each has the same numbers."""
    files = [file]
    for other in sibling_splits(path):
        with suppress(InputError, ValidationError):
            files.append(_Labels.model_validate(read_json(other)))
    return [str(one["label"]) for file in files for one in _all_of(file) if one.get("label") is not None]


def _is_fiftyone(source: PackSource) -> bool:
    document = source.document if isinstance(source.document, dict) else {}
    return isinstance(document.get("labels"), dict) or isinstance(document.get("samples"), list)


FORMAT = Format("FiftyOne JSON", read_fiftyone, _is_fiftyone, has_splits=True)
