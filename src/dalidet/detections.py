"""What a model answers for one image. Boxes are `x1, y1, x2, y2` in pixels of the upright original."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dalidet.tasks import NO_SHAPES, TASK_KEYS, TASK_TENSORS, shapes_in_dicts, shapes_in_outputs
from dalidet.tasks.boxes import Pair, Shapes, plain
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes
from dalidet.thresholds import ByClass, Thresholds

Arrays = Mapping[str, NDArray[Any]]

_NOT_COLUMNS = {"BOXES", "SCORES", "CLASSES", "COUNT", "TARGETS", "TARGET_COUNT", *TASK_TENSORS}
NO_TRACK = -1  # in `track_ids`, for a box that belongs to no track


class Detection(NamedTuple):
    """One row of `Detections`."""

    class_id: int
    class_name: str
    score: float
    box_xyxy: NDArray[np.float32]
    columns: Mapping[str, Any]
    shapes: Shapes = NO_SHAPES  # of this row alone
    track_id: int | None = None

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        return self.shapes.pixels()[0] if isinstance(self.shapes, Masks) else None

    @property
    def keypoints(self) -> NDArray[np.float32] | None:
        return self.shapes.points[0] if isinstance(self.shapes, Keypoints) else None

    @property
    def oriented_box(self) -> NDArray[np.float32] | None:
        return self.shapes.boxes[0] if isinstance(self.shapes, OrientedBoxes) else None


RESERVED_NAMES = frozenset({*Detection._fields, *TASK_KEYS})  # which no column may have


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays with a row for each object. Index it with a mask, indices or a slice: every column follows."""

    boxes_xyxy: NDArray[np.float32]  # (n, 4)
    scores: NDArray[np.float32]  # (n,), best first
    class_ids: NDArray[np.int32]  # (n,), the model's own ids
    class_names: Mapping[int, str] = field(default_factory=dict, repr=False)  # by id, as `Detector.class_names`
    columns: Arrays = field(default_factory=dict)  # whatever else the model gives, each of shape (n, ...)
    shapes: Shapes = field(default=NO_SHAPES, repr=False)  # the masks, keypoints or oriented boxes
    track_ids: NDArray[np.int64] | None = None  # (n,), in a video that is tracked

    def __post_init__(self) -> None:
        count = len(self)
        shapes = self.boxes_xyxy.shape, self.scores.shape, self.class_ids.shape
        if shapes != ((count, 4), (count,), (count,)):
            raise ValueError(f"expected the shapes (n, 4), (n,) and (n,), not {shapes}")
        if not self.shapes.has_rows(count):
            raise ValueError(f"the {self.shapes.name} do not have a row for each of {count} boxes")
        if self.track_ids is not None and self.track_ids.shape != (count,):
            raise ValueError(f"track_ids has shape {self.track_ids.shape}, not an id for each of {count} boxes")
        for name, column in self.columns.items():
            if name in RESERVED_NAMES:
                raise ValueError(f"a column cannot be called {name}, since detections have that field")
            if column.shape[:1] != (count,):
                raise ValueError(f"the column {name} has shape {column.shape}, not a row for each of {count} boxes")

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(n, height, width), made at the first use. That is a byte for each pixel and row, so filter first."""
        return self.shapes.pixels() if isinstance(self.shapes, Masks) else None

    @property
    def keypoints(self) -> NDArray[np.float32] | None:
        """(n, points, 3): x, y and a score."""
        return self.shapes.points if isinstance(self.shapes, Keypoints) else None

    @property
    def oriented_boxes(self) -> NDArray[np.float32] | None:
        """(n, 5): the centre's x and y, width, height, and the clockwise turn in radians."""
        return self.shapes.boxes if isinstance(self.shapes, OrientedBoxes) else None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: ArrayLike | slice) -> Self:
        """A single index also gives `Detections`, of one row."""
        chosen = [rows] if isinstance(rows, int | np.integer) else rows
        return self._rebuilt([self], lambda arrays: arrays[0][chosen], self.shapes[chosen])

    def __iter__(self) -> Iterator[Detection]:
        track_ids = self._plain_track_ids()
        for row, (class_id, score) in enumerate(zip(self.class_ids.tolist(), self.scores.tolist(), strict=True)):
            columns = {name: column[row] for name, column in self.columns.items()}
            name, box = self._name_of(class_id), self.boxes_xyxy[row]
            yield Detection(class_id, name, score, box, columns, self.shapes[[row]], track_ids[row])

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))

    @classmethod
    def concatenate(cls, several: Sequence[Self]) -> Self:
        """The rows of one or more answers of the same model, in the order given."""
        shapes = [one.shapes for one in several if len(one) or one.shapes is not NO_SHAPES] or [NO_SHAPES]
        if len(tasks := {one.name for one in shapes}) > 1:
            raise ValueError(f"cannot concatenate the answers of different tasks: {' and '.join(sorted(tasks))}")
        return cls._rebuilt(several, np.concatenate, shapes[0].concatenate(shapes))

    def moved(self, size_hw: tuple[int, int], *, scale_xy: Pair = (1, 1), shift_xy: Pair = (0, 0)) -> Self:
        """In a picture of `size_hw`, where each point lies at `point * scale_xy + shift_xy`. Only masks are clipped."""
        boxes = (self.boxes_xyxy * np.tile(scale_xy, 2) + np.tile(shift_xy, 2)).astype(np.float32)
        return replace(self, boxes_xyxy=boxes, shapes=self.shapes.moved(scale_xy, shift_xy, size_hw))

    def overlap(self, others: Self) -> NDArray[Any]:
        """The (n, m) IoU of boxes, masks or oriented boxes, or the similarity of keypoints. Classes play no part.

        Answers of different tasks are measured by their boxes.
        """
        shapes = self.shapes if self.shapes.name == others.shapes.name else NO_SHAPES
        return shapes.overlap(others.shapes, self.boxes_xyxy, others.boxes_xyxy)

    def above(self, min_score: float | str | Path | ByClass | Thresholds) -> Self:
        """The detections that reach a threshold: one score, a `thresholds.json`, or scores by class name or id.

        A class that a mapping leaves out needs 0.5. Raises `InputError` for a class that the model lacks.
        """
        thresholds = Thresholds.of(min_score, self.class_names)
        return self[self.scores >= thresholds.for_classes(self.class_ids)]

    @classmethod
    def from_outputs(cls, outputs: Arrays, class_names: Mapping[int, str]) -> Self:
        """From an ensemble's tensors for one image. A further tensor becomes the column of its name in lower case."""
        count = outputs["COUNT"].item()
        columns = {name.lower(): tensor[:count] for name, tensor in outputs.items() if name not in _NOT_COLUMNS}
        boxes, scores, classes = outputs["BOXES"][:count], outputs["SCORES"][:count], outputs["CLASSES"][:count]
        return cls(boxes, scores, classes, class_names, columns, shapes_in_outputs(outputs, count))

    def as_outputs(self) -> Arrays:
        """The tensors that `from_outputs` takes."""
        outputs: Arrays = {"BOXES": self.boxes_xyxy, "SCORES": self.scores, "CLASSES": self.class_ids}
        further = {name.upper(): column for name, column in self.columns.items()}
        return {**outputs, **further, **self.shapes.as_outputs(), "COUNT": np.array([len(self)], np.int32)}

    @classmethod
    def from_dicts(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """From what `to_dicts` gives, such as the `detections` of a line of `predictions.jsonl`."""
        further = [name for name in rows[0] if name not in RESERVED_NAMES] if rows else []
        is_tracked = bool(rows) and "track_id" in rows[0]
        track_ids = [NO_TRACK if row.get("track_id") is None else row["track_id"] for row in rows]
        return cls(
            boxes_xyxy=np.array([row["box_xyxy"] for row in rows], np.float32).reshape(-1, 4),
            scores=np.array([row["score"] for row in rows], np.float32),
            class_ids=np.array([row["class_id"] for row in rows], np.int32),
            class_names={row["class_id"]: row["class_name"] for row in rows},
            columns={name: np.array([row[name] for row in rows]) for name in further},
            shapes=shapes_in_dicts(rows),
            track_ids=np.array(track_ids, np.int64) if is_tracked else None,
        )

    def to_dicts(self) -> list[dict[str, Any]]:
        """Plain rows for JSON or `pandas.DataFrame`, as `detect --json`, `predict` and the gateway give them."""
        class_ids = self.class_ids.tolist()
        table = {
            "class_id": class_ids,
            "class_name": list(map(self._name_of, class_ids)),
            "score": plain(self.scores, decimals=5),
            "box_xyxy": plain(self.boxes_xyxy, decimals=2),
            **({} if self.track_ids is None else {"track_id": self._plain_track_ids()}),
            **({self.shapes.json_key: self.shapes.to_json()} if self.shapes.json_key else {}),
            **{name: plain(column, decimals=5) for name, column in self.columns.items()},
        }
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]

    def to_supervision(self) -> Any:
        """A copy as `supervision.Detections`, with the names, keypoints and further columns in its `data`."""
        import supervision

        names = np.array([self._name_of(class_id) for class_id in self.class_ids.tolist()], str)
        converted = supervision.Detections(
            xyxy=self.boxes_xyxy.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": names, **{name: column.copy() for name, column in self.columns.items()}},
        )
        self.shapes.add_to_supervision(converted)
        return converted

    def _name_of(self, class_id: int) -> str:
        return self.class_names.get(class_id, str(class_id))

    def _plain_track_ids(self) -> list[int | None]:
        track_ids = [NO_TRACK] * len(self) if self.track_ids is None else self.track_ids.tolist()
        return [None if track_id == NO_TRACK else track_id for track_id in track_ids]

    @classmethod
    def _rebuilt(cls, several: Sequence[Self], combine: Callable[[list[Any]], Any], shapes: Shapes) -> Self:
        track_ids = None
        if any(one.track_ids is not None for one in several):
            track_ids = combine(
                [np.full(len(one), NO_TRACK) if one.track_ids is None else one.track_ids for one in several]
            )
        return cls(
            boxes_xyxy=combine([one.boxes_xyxy for one in several]),
            scores=combine([one.scores for one in several]),
            class_ids=combine([one.class_ids for one in several]),
            class_names=several[0].class_names,
            columns={name: combine([one.columns[name] for one in several]) for name in several[0].columns},
            shapes=shapes,
            track_ids=track_ids,
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    detections: Detections
    targets: NDArray[np.float32]  # (m, 5): the labels as the server decoded them, `x1, y1, x2, y2, class`

    @classmethod
    def from_outputs(cls, outputs: Arrays, class_names: Mapping[int, str]) -> Self:
        targets = outputs["TARGETS"][: outputs["TARGET_COUNT"][0]]
        return cls(Detections.from_outputs(outputs, class_names), targets)
