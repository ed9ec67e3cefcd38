"""The recipe: what a user may choose. Whatever is left out comes from the checkpoint or the machine."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from dalidet.boxes import BoxFormat
from dalidet.builds.card import BoxFrame, Device, EngineName, OnnxSettings, Precision, Resize
from dalidet.builds.sample_settings import SampleSettings
from dalidet.errors import InputError, validating

MOST_DETECTIONS = 3000
HeadName = Literal["boxes", "detr", "gfl", "rt_detr", "yolo", "yolo_end_to_end", "yolox"]
SideLength = Annotated[int, Field(ge=32, le=8192)]


def is_file(model: str) -> bool:
    return model.lower().endswith((".onnx", ".pt"))


def toml_value(value: Any) -> str:
    """A number, text, list or table, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(str(key))} = {toml_value(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False)


class Recipe(BaseModel):
    """The options of one build; docs/build.md describes each. A bad value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    model: str = "facebook/detr-resnet-50"
    name: str = ""
    device: Device | None = None
    engine: EngineName | None = None
    precision: Precision | None = None
    resize: Resize | None = None
    canvas: tuple[SideLength, SideLength] | None = None  # height, width
    boxes_relative_to: BoxFrame | None = None
    label_format: BoxFormat = "xyxy"
    max_detections: Annotated[int, Field(ge=1, le=MOST_DETECTIONS)] | None = None
    max_boxes: Annotated[int, Field(ge=1, le=100_000)] = 300
    max_file_bytes: Annotated[int, Field(ge=1, le=2**30)] = 2**27
    max_pixels: PositiveInt = 2**28  # a 200-megapixel phone photo fits
    max_batch_size: Annotated[int, Field(ge=1, le=256)] | None = None
    instances: Annotated[int, Field(ge=1, le=16)] | None = None
    max_queue_size: PositiveInt | None = None
    onnx: OnnxSettings | None = None
    sample: SampleSettings | None = None

    def __init__(self, **options: Any) -> None:
        with validating("recipe"):
            super().__init__(**options)

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> Self:
        """Reads a recipe file. A `model` path in it counts from the file's folder."""
        path = Path(path)
        try:
            options = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not UTF-8 TOML: {error}") from None
        if isinstance(model := options.get("model"), str) and (is_file(model) or (path.parent / model).exists()):
            options["model"] = str(path.parent / Path(model).expanduser())
        return cls(**(options | overrides))

    def to_toml(self) -> str:
        """The keys that were set, as a file for `from_toml`."""
        options = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        tables = {f"\n[{name}]\n": options.pop(name) for name in ("onnx", "sample") if name in options}
        return "".join(
            title + "".join(f"{key} = {toml_value(value)}\n" for key, value in table.items())
            for title, table in ({"": options} | tables).items()
        )

    @field_validator("canvas", mode="before")
    @classmethod
    def _read_canvas(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            sides = re.split(r"[xX,]", str(value))
            return sides * 2 if len(sides) == 1 else sides
        return value

    @field_validator("onnx")
    @classmethod
    def _check_reading(cls, settings: OnnxSettings | None) -> OnnxSettings | None:
        if settings and settings.head not in (None, *get_args(HeadName)):
            raise ValueError(f"head should be {' or '.join(map(repr, get_args(HeadName)))}, not {settings.head!r}")
        if settings and settings.row is not None:
            needed = sorted(word for word in settings.row if word not in ("other", "image", "objectness"))
            if needed not in (["box", "class", "score"], ["box", "scores"]):
                raise ValueError("row should hold 'box', and either 'score' and 'class' or 'scores', each once")
        return settings

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_-]{0,63})?", name):
            raise ValueError("use up to 64 letters, digits, _ and -, starting with a letter or digit")
        return name
