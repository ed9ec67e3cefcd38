"""What the gateway's callers send and get, as its OpenAPI page describes it."""

from typing import Self

from pydantic import BaseModel, Field

from dalidet.builds.card import Card, TaskName
from dalidet.client.gateway.models import public_name
from dalidet.thresholds import CONFIDENT


class Options(BaseModel, extra="forbid"):
    model: str = Field("", description="A name from GET /models. Default: the gateway's --name.")
    tile: bool = Field(False, description="Also look at a large picture in tiles, which finds small objects.")
    min_score: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"Leave out lower scores. Default: the gateway's or the model's thresholds, or {CONFIDENT}.",
    )
    classes: list[str] = Field([], alias="class", description="Keep only these, by name or id. It may be repeated.")


class Detection(BaseModel, extra="allow"):
    """Whatever else the model gives for an object follows under its own name."""

    class_id: int
    class_name: str
    score: float
    box_xyxy: tuple[float, float, float, float] = Field(description="In pixels of the upright picture.")


class Answer(BaseModel):
    model: str = Field(description="The name of the model that answered.")
    version: int = Field(description="Its version, which changes with a rollout.")
    width: int
    height: int
    detections: list[Detection]


class Model(BaseModel):
    name: str = Field(description="The value for ?model=.")
    version: int
    version_of: str | None = Field(description="If this name is fixed to one version, the model that it belongs to.")
    is_default: bool = Field(description="Whether it answers requests that name no model.")
    task: TaskName
    max_file_bytes: int
    classes: dict[int, str] = Field(description="The name of each class id.")

    @classmethod
    def of(cls, card: Card, usual_name: str, max_file_bytes: int) -> Self:
        return cls(
            name=public_name(card.name),
            version=card.model_version,
            version_of=None if card.version_of is None else public_name(card.version_of),
            is_default=card.name == usual_name,
            task=card.task,
            max_file_bytes=max_file_bytes,
            classes=card.class_names,
        )


class ModelList(BaseModel):
    models: list[Model]


class Problem(BaseModel):
    error: str
