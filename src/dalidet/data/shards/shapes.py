"""The labels' masks, keypoints or oriented boxes, which a packed sample holds in one JSON member for each task."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from dalidet.builds.card import TaskName
from dalidet.errors import InputError

MAX_SHAPE_BYTES = 1 << 27


class RunLengths(BaseModel):
    size: Annotated[list[int], Field(min_length=2, max_length=2)]
    counts: str


class _Labels(BaseModel):
    """Each list has an entry for each box, in pixels of the upright picture. None is an object with only a box."""

    areas: list[FiniteFloat]


class MaskLabels(_Labels):
    task: Literal["masks"]
    shapes: list[list[Annotated[list[FiniteFloat], Field(min_length=6)]] | RunLengths | None]  # COCO's segmentation


class KeypointLabels(_Labels):
    task: Literal["keypoints"]
    shapes: list[list[FiniteFloat] | None]  # x, y and visibility of each point in turn
    points: PositiveInt
    sigmas: list[PositiveFloat] = []


class OrientedLabels(_Labels):
    task: Literal["oriented"]
    shapes: list[Annotated[list[FiniteFloat], Field(min_length=8, max_length=8)]]  # x and y of each corner in turn


ShapeLabels = dict[str, Any]  # the fields of one of the three

_AnyLabels = MaskLabels | KeypointLabels | OrientedLabels
_READER = TypeAdapter[_AnyLabels](Annotated[_AnyLabels, Field(discriminator="task")])
_TASKS: tuple[TaskName, ...] = ("masks", "keypoints", "oriented")


def member_of(task: str) -> str:
    return f"{task}.json"


def called(tasks: Collection[str]) -> str:
    """In a sentence."""
    *others, last = ("oriented boxes" if task == "oriented" else task for task in tasks)
    return f"{', '.join(others)} and {last}" if others else last


def tasks_among(members: Collection[str]) -> list[TaskName]:
    return [task for task in _TASKS if member_of(task) in members]


def read_shapes(data: bytes, key: str, task: TaskName, boxes: int) -> ShapeLabels:
    damaged = InputError(f"{key}.{member_of(task)} is damaged: it does not hold what pack wrote")
    try:
        labels = _READER.validate_json(data).model_dump()
    except ValidationError:
        raise damaged from None
    if labels["task"] != task or not len(labels["shapes"]) == len(labels["areas"]) == boxes:
        raise damaged
    if labels["task"] == "keypoints" and any(len(one) != 3 * labels["points"] for one in labels["shapes"] if one):
        raise damaged
    return labels
