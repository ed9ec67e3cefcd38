"""What the server answers, for one image. Boxes are `x1, y1, x2, y2` in pixels of the upright original."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

CONFIDENT = 0.5  # the score from which a detection is shown


@dataclass(frozen=True, eq=False)
class Detections:
    boxes_xyxy: NDArray[np.float32]  # (n, 4)
    scores: NDArray[np.float32]  # (n,), best first
    class_ids: NDArray[np.int32]  # (n,), the model's own ids

    def __post_init__(self) -> None:
        shapes = self.boxes_xyxy.shape, self.scores.shape, self.class_ids.shape
        if shapes != ((len(self), 4), (len(self),), (len(self),)):
            raise ValueError(f"expected the shapes (n, 4), (n,) and (n,), not {shapes}")

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))

    def above(self, min_score: float) -> Self:
        """The detections that score at least `min_score`."""
        keep = self.scores >= min_score
        return type(self)(self.boxes_xyxy[keep], self.scores[keep], self.class_ids[keep])


@dataclass(frozen=True, eq=False)
class Evaluation:
    detections: Detections
    targets: NDArray[np.float32]  # (m, 5): the labels as the server decoded them, `x1, y1, x2, y2, class`


def detections_in(outputs: Arrays) -> Detections:
    count = outputs["COUNT"].item()
    return Detections(outputs["BOXES"][:count], outputs["SCORES"][:count], outputs["CLASSES"][:count])


def evaluation_in(outputs: Arrays) -> Evaluation:
    return Evaluation(detections_in(outputs), outputs["TARGETS"][: outputs["TARGET_COUNT"][0]])


def as_dicts(found: Detections, names: Mapping[int, str]) -> list[dict[str, Any]]:
    """As `detect --json`, `predict` and the gateway give them."""
    return [
        {
            "class_id": class_id,
            "class_name": names.get(class_id, str(class_id)),
            "score": round(score, 5),
            "box_xyxy": [round(value, 2) for value in box],
        }
        for box, score, class_id in zip(
            found.boxes_xyxy.tolist(), found.scores.tolist(), found.class_ids.tolist(), strict=True
        )
    ]


def from_dicts(found: list[dict[str, Any]]) -> Detections:
    return Detections(
        np.array([one["box_xyxy"] for one in found], np.float32).reshape(-1, 4),
        np.array([one["score"] for one in found], np.float32),
        np.array([one["class_id"] for one in found], np.int32),
    )
