"""What an ONNX file says of itself, in the keys that Ultralytics writes."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dalidet.builds.card import TaskName
from dalidet.errors import InputError

_SERVED: dict[str, TaskName] = {"segment": "masks", "pose": "keypoints", "obb": "oriented"}
_OTHERS = {"semantic": "semantic segmentation", "classify": "classification"}


@dataclass(frozen=True)
class Metadata:
    entries: Mapping[str, str]
    has_top_k: bool = False  # in its graph, which shows an end-to-end head where the entries do not say

    def literal(self, key: str) -> Any:
        """The values are Python literals. They are parsed, never run."""
        try:
            return ast.literal_eval(self.entries.get(key, "None"))
        except (ValueError, SyntaxError, TypeError):
            raise InputError(f"its metadata's {key} is not a plain list or mapping") from None

    def require_detector(self) -> None:
        task = self.entries.get("task", "detect")
        if task not in _SERVED and not task.lower().startswith(("detect", "object")):
            named = f"{task} ({_OTHERS[task]})" if task in _OTHERS else task[:40]
            raise InputError(
                f"its task is {named}; dalidet serves only detectors, of boxes, masks, keypoints or oriented boxes"
            )

    @property
    def task(self) -> TaskName:
        return _SERVED.get(self.entries.get("task", ""), "boxes")

    @property
    def by_ultralytics(self) -> bool:
        return self.entries.get("author") == "Ultralytics"

    @property
    def stride(self) -> int | None:
        """Of its coarsest feature map. Ultralytics and YOLOv5 state it."""
        stride = self.entries.get("stride", "")
        return int(stride) if stride.isdecimal() else None

    @property
    def has_nms(self) -> bool:
        return "'nms': True" in self.entries.get("args", "")

    @property
    def unrolled_batch(self) -> int | None:
        """`nms=True` writes its loop out for this many images, even where the input takes any number."""
        batch = self.entries.get("batch", "1")
        return max(1, int(batch)) if self.has_nms and batch.isdecimal() else None

    @property
    def head(self) -> str | None:
        """The one of ours that it declares."""
        # Older exports have no `head`, but their description names the architecture.
        name = self.entries.get("head") or self.entries.get("description", "").partition(" model")[0]
        if self.by_ultralytics and re.search("rt-?detr", name, re.IGNORECASE):
            return "rt_detr"
        if self.has_nms or self.entries.get("end2end", str(self.by_ultralytics and self.has_top_k)) == "True":
            return "yolo_end_to_end"
        return "yolo" if "end2end" in self.entries or self.by_ultralytics else None
