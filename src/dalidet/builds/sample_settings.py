"""A recipe's `[sample]` table: what a sample holds beyond one image. docs/samples.md describes each key."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

ClassCount = Annotated[int, Field(ge=1, le=100_000)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Clip(_Table):
    max_frames: Annotated[int, Field(ge=1, le=64)]
    layout: Literal["FHWC", "CFHW"] = "FHWC"
    slow_every: Annotated[int, Field(ge=2, le=64)] | None = None


class Augment(_Table):
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0  # the least share of each side that is kept
    flip: Annotated[float, Field(ge=0, le=1)] = 0.0  # a probability
    zoom_out: Annotated[float, Field(ge=1, le=16)] = 1.0  # the most that the picture shrinks on the canvas


class SampleSettings(_Table):
    cameras: Annotated[tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,32}$")], ...], Field(max_length=16)] = ()
    join: bool = False
    clip: Clip | None = None
    boxes: bool = True
    mask: bool = False
    mask_padding: Annotated[int, Field(ge=-(2**15), lt=2**16)] = 255
    image_classes: ClassCount | None = None
    box_classes: ClassCount | None = None
    augment: Augment | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [camera.lower() for camera in self.cameras]
        if len(set(names)) < len(names) or "mask" in names:
            raise ValueError("cameras need different names, and none may be called mask")
        if self.cameras and self.clip:
            raise ValueError("a sample has cameras or a clip, not both")
        if self.join and not self.cameras:
            raise ValueError("join needs cameras")
        if self.box_classes and not self.boxes:
            raise ValueError("box_classes needs boxes")
        return self

    def image_inputs(self) -> list[str]:
        return ["FRAMES"] if self.clip else [f"IMAGE_{camera}" for camera in self.cameras] or ["IMAGE"]

    def file_inputs(self) -> list[str]:
        """The ensemble's inputs that hold files."""
        others = {"LABELS": self.boxes, "MASK_IMAGE": self.mask}
        classes = {"CLASS_IDS": self.image_classes, "BOX_CLASS_IDS": self.box_classes}
        return self.image_inputs() + [name for name, wanted in (others | classes).items() if wanted]
