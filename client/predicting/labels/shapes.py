"""How COCO's and YOLO's label files hold each task's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from dalidet.builds.card import Card, Skeleton
from dalidet.tasks.keypoints import AREA_PER_BOX, VISIBLE, mirror_of
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import boxes_of
from dalidet.tasks.outlines import as_one_ring, rings_of

Found = Mapping[str, Any]  # a detection's JSON
Fields = dict[str, Any]

_TOLERANCE_PX = 0.5  # from a pixel's centre to its side


@dataclass(frozen=True)
class _Boxes:
    card: Card

    def has_area(self, found: Found) -> bool:
        return True

    def category(self) -> Fields:
        """What each of COCO's categories has beside an id and a name."""
        return {}

    def annotation(self, found: Found) -> Fields:
        """What COCO's annotation has beside those of a box."""
        return {}

    def settings(self) -> Fields:
        """For `data.yaml`."""
        return {}

    def row(self, found: Found, size_xy: tuple[int, int]) -> list[float]:
        """YOLO's values after the class."""
        (x1, y1, x2, y2), (width, height) = found["box_xyxy"], size_xy
        return [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height]


class _Masks(_Boxes):
    def has_area(self, found: Found) -> bool:
        return bool(hotcoco.mask.area(found["mask"]))

    def annotation(self, found: Found) -> Fields:
        return {"segmentation": found["mask"], "area": int(hotcoco.mask.area(found["mask"]))}

    def row(self, found: Found, size_xy: tuple[int, int]) -> list[float]:
        [patch] = Masks.from_json([found["mask"]]).patches()
        ring = as_one_ring(rings_of(patch, _TOLERANCE_PX))
        if len(ring) % 3 == 2:  # so many values could also be a box and keypoints
            ring = np.vstack([ring, ring[:1]])
        return list((ring / size_xy).ravel().tolist())


class _Keypoints(_Boxes):
    @property
    def _skeleton(self) -> Skeleton:
        assert self.card.skeleton
        return self.card.skeleton

    def category(self) -> Fields:
        skeleton = self._skeleton
        names = skeleton.names or map(str, range(skeleton.points))
        return {"keypoints": list(names), "skeleton": [[one + 1, other + 1] for one, other in skeleton.edges]}

    def annotation(self, found: Found) -> Fields:
        points, (x1, y1, x2, y2) = _labelled_points(found).tolist(), found["box_xyxy"]
        return {
            "keypoints": [value for x, y, flag in points for value in (x, y, int(flag))],
            "num_keypoints": sum(flag > 0 for *_, flag in points),
            "area": round(AREA_PER_BOX * (x2 - x1) * (y2 - y1), 2),
        }

    def settings(self) -> Fields:
        skeleton = self._skeleton
        settings: Fields = {"kpt_shape": [skeleton.points, 3]}
        if skeleton.names:
            settings["kpt_names"] = {number: list(skeleton.names) for number in self.card.class_names}
        if (mirrored := mirror_of(skeleton)) != sorted(mirrored):
            settings["flip_idx"] = mirrored
        return settings

    def row(self, found: Found, size_xy: tuple[int, int]) -> list[float]:
        return [*super().row(found, size_xy), *(_labelled_points(found) / (*size_xy, 1)).ravel().tolist()]


class _Oriented(_Boxes):
    def annotation(self, found: Found) -> Fields:
        """`obb` is hotcoco's key. Other tools read the polygon."""
        polygon = np.array(found["polygon"])
        box = boxes_of(polygon[None])[0].astype(float).round(5).tolist()
        return {"obb": box, "segmentation": [polygon.ravel().tolist()], "area": round(box[2] * box[3], 2)}

    def row(self, found: Found, size_xy: tuple[int, int]) -> list[float]:
        """Ultralytics drops the whole image if a corner lies outside it."""
        return list(np.divide(found["polygon"], size_xy).clip(0, 1).ravel().tolist())


def _labelled_points(found: Found) -> NDArray[Any]:
    """Both formats have a flag of 2 for a visible point, and zeros for one that is not labelled."""
    points = np.array(found["keypoints"], float)
    is_visible = points[:, 2:] >= VISIBLE
    points[:, 2] = 2
    return np.where(is_visible, points, 0)


LABEL_SHAPES: Mapping[str, type[_Boxes]] = {
    "boxes": _Boxes,
    "masks": _Masks,
    "keypoints": _Keypoints,
    "oriented": _Oriented,
}
