"""What a pack found, packed and left out."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dalidet.builds.card import TaskName
from dalidet.data.datasets.dataset import REPEATED, Omission


@dataclass
class Account:
    omissions: list[Omission]
    images: int = 0  # packed
    boxes: int = 0
    shards: list[Path] = field(default_factory=list)
    tasks: list[TaskName] = field(default_factory=list)  # whose shapes were packed beside the boxes

    @property
    def lost_anything(self) -> bool:
        return any(one.reason != REPEATED for one in self.omissions)

    def rows(self) -> list[tuple[str, int, int]]:
        """Images and boxes: found, packed, and left out for each reason."""
        images, boxes = Counter[str](), Counter[str]()
        for one in self.omissions:
            images[one.reason] += one.images
            boxes[one.reason] += one.boxes
        return [
            ("Found", self.images + images.total(), self.boxes + boxes.total()),
            ("Packed", self.images, self.boxes),
            *([(f"Left out: {reason}", images[reason], boxes[reason]) for reason in images] or [("Left out", 0, 0)]),
        ]
