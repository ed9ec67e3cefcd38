"""What a model says of each object beside its box. Each task is one subclass of `Shapes`, listed here."""

from collections.abc import Mapping, Sequence
from typing import Any

from dalidet.tasks.boxes import Arrays, Shapes
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes

TASKS: Mapping[str, type[Shapes]] = {task.name: task for task in (Shapes, Masks, Keypoints, OrientedBoxes)}
TASK_TENSORS = frozenset(name for task in TASKS.values() for name in task.tensor_names)
TASK_KEYS = frozenset(task.json_key for task in TASKS.values() if task.json_key)

NO_SHAPES = Shapes()

_BY_TENSOR = {task.tensor_names[0]: task for task in TASKS.values() if task.tensor_names}


def shapes_in_outputs(outputs: Arrays, count: int) -> Shapes:
    """The first `count` shapes in one image's tensors, whichever task they are of."""
    for name, task in _BY_TENSOR.items():
        if name in outputs:
            return task.from_outputs(outputs, count)
    return NO_SHAPES


def shapes_in_dicts(rows: Sequence[Mapping[str, Any]]) -> Shapes:
    for task in TASKS.values():
        if rows and task.json_key in rows[0]:
            return task.from_json([row[task.json_key] for row in rows])
    return NO_SHAPES
