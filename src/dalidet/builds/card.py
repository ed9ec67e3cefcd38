"""The card: every fact about one build.

Pipelines and configs are generated from it, and it travels in each ensemble's config, where the client reads it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from dalidet.admit import QUICK_JPEG_PIXELS
from dalidet.admit.shrink import resized_size
from dalidet.boxes import BoxFormat, OutputBoxFormat
from dalidet.builds.engines import ENGINES, known_engine
from dalidet.builds.sample_settings import SampleSettings
from dalidet.errors import InputError, explain

CARD_VERSION = 2
CARD_PARAMETER = "dalidet"
TRIAL_NOTICE = "dalidet_trying_a_version"  # a model that a watching server has while it tries one out

Activation = Literal["sigmoid", "softmax"]
BoxFrame = Literal["image", "canvas"]
ColumnName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Device = Literal["cpu", "gpu"]
EngineName = Annotated[str, AfterValidator(known_engine)]
Precision = Literal["fp32", "fp16"]
Resize = Literal["letterbox", "stretch", "checkpoint"]
TaskName = Literal["boxes", "masks", "keypoints", "oriented"]
RowValue = Literal["box", "score", "class", "scores", "objectness", "image", "other"]
Triple = tuple[float, float, float]

DTYPES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16"}  # as NumPy and PyTorch name them


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class EdgeRule(Facts):
    """A size for each image: the short side becomes `shortest` unless the long side would pass `longest`."""

    shortest: int
    longest: int
    multiple: int = 1


class Preprocessing(Facts):
    """How a decoded image becomes the detector's input."""

    resize: Resize
    canvas_hw: tuple[int, int] | None = None  # letterbox and stretch
    edges: EdgeRule | None = None  # the resized size, if it is not simply what fits
    fit_hw: tuple[int, int] | None = None  # what the image is fitted into, if not the canvas
    rounding: Literal["nearest", "down"] = "nearest"
    centred: bool = False
    pad_level: int | None = None  # a grey from 0 to 255; None pads with zeros after normalisation
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: bool = True  # True resizes as Pillow does, False as OpenCV does
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: Triple = (0.0, 0.0, 0.0)  # of values from 0 to 1, in the order of `channels`
    std: Triple = (1.0, 1.0, 1.0)
    hides_padding: bool = False  # the network answers as it would for the resized image alone
    boxes_relative_to: BoxFrame | None = None  # None: the image if the network masks its padding, else the canvas

    def largest_hw(self) -> tuple[int, int]:
        """No input of the detector is higher or wider."""
        longest = self.edges.longest if self.edges else 0
        return self.canvas_hw or self.fit_hw or (longest, longest)


class OnnxSettings(Facts):
    """A recipe's `[onnx]` table; docs/models.md describes each key. None leaves the choice to the head."""

    head: str | None = None
    names: list[str] | dict[int, str] | None = None
    output: str | None = None
    boxes: str = "boxes"
    scores: str = "scores"
    classes: str = "labels"
    count: str | None = None
    size_input: str | None = None
    box_format: OutputBoxFormat | None = None
    iou: Annotated[float, Field(ge=0, le=1)] = 0.7
    min_score: Annotated[float, Field(ge=0, lt=1)] = 0.001  # any higher would cut off the precision-recall curve
    channels: Literal["rgb", "bgr"] | None = None
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    antialias: bool | None = None
    centred: bool | None = None
    pad_level: Annotated[int, Field(ge=0, le=255)] | None = None
    activation: Activation | None = None
    val: bool = False
    probe: bool = True
    columns: dict[ColumnName, str] = {}  # the output of the file that holds each
    row: tuple[RowValue, ...] | None = None  # what each row of a single output holds, in order
    nms: bool | None = None  # whether NMS is added
    rect: bool | None = Field(default=None, exclude_if=lambda rect: rect is None)  # False runs the whole canvas

    @property
    def given(self) -> set[str]:
        """The keys that were set."""
        return {key for key in self.model_fields_set if getattr(self, key) is not None}


class Column(Facts):
    """What a model says of each detection beside its box, score and class. Its tensor has the name in upper case."""

    name: ColumnName
    dtype: str  # NumPy's name for it
    dims: tuple[int, ...] = ()  # of one detection's value


class Skeleton(Facts):
    """The points of a pose."""

    points: int
    names: tuple[str, ...] = ()  # where they are known
    edges: tuple[tuple[int, int], ...] = ()  # the points that a drawing joins, counted from 0


class Limits(Facts):
    max_file_bytes: int
    max_pixels: int
    max_boxes: int


class Scheduling(Facts):
    max_batch_size: int
    instances: int
    max_queue_size: int


class StoredThresholds(Facts):
    """What clients apply unless they are told otherwise. The server's answers do not depend on it."""

    min_score: float
    by_class: dict[int, float]


class Card(Facts):
    version: int = CARD_VERSION
    name: str
    model: str
    weights_sha256: str
    device: Device
    engine: EngineName
    precision: Precision  # in which the network computes
    preprocessing: Preprocessing
    label_format: BoxFormat
    max_detections: int
    limits: Limits
    scheduling: Scheduling
    class_names: dict[int, str]
    onnx: OnnxSettings | None = None
    sample: SampleSettings | None = None
    pixel_precision: Precision | None = None  # the type of PIXELS, where it is not `precision`
    shapes_hw: tuple[tuple[int, int], ...] = ()  # the crops of the canvas that the network runs on, smallest first
    columns: tuple[Column, ...] = ()
    task: TaskName = Field(default="boxes", exclude_if=lambda task: task == "boxes")
    skeleton: Skeleton | None = Field(default=None, exclude_if=lambda skeleton: skeleton is None)
    mask_logits: int = Field(default=0, exclude_if=lambda count: count == 0)  # which the masks of one answer share
    own_max_detections: int | None = None  # the model's own limit; None where the build keeps all that it can find
    model_version: int = 1  # of the build, in a rollout
    version_of: str | None = None  # the name of the build that this one is a version of
    thresholds: StoredThresholds | None = Field(default=None, exclude_if=lambda thresholds: thresholds is None)
    recipe: dict[str, Any] = {}  # as the user gave it
    libraries: dict[str, str] = {}  # the versions that made the build

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate(json.loads(text))

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        """Raises `InputError` for a stored card of a newer format, or with unknown keys, wherever it is read."""
        version = fields.get("version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            return validate(fields)
        if version > CARD_VERSION:
            raise InputError(
                f"the model repository has format {version} and this dalidet reads up to {CARD_VERSION}; "
                "upgrade dalidet"
            )
        try:
            return validate(fields | {"version": CARD_VERSION})  # a format only adds keys, with defaults
        except ValidationError as error:
            cause = f"the model repository, of format {version}, has settings that this dalidet does not know"
            raise InputError(f"{cause} ({explain(error)}); upgrade dalidet") from None

    def model_name(self, role: str) -> str:
        return prefixed(self.name, role)

    @property
    def pixel_type(self) -> Precision:
        return self.pixel_precision or self.precision

    @property
    def crops_padding(self) -> bool:
        """Whether the network gets each image alone and with no padding, which only ONNX Runtime on a CPU does well."""
        return self.preprocessing.hides_padding and self.device == "cpu" and not ENGINES[self.engine].runs_program

    def shape_for(self, size_hw: tuple[int, int]) -> tuple[int, int]:
        """The height and width on which the network runs an image of this original size."""
        shapes_hw = self.shapes_hw or [self.preprocessing.largest_hw()]
        return shape_for(size_hw, shapes_hw, self.preprocessing.model_dump())

    def corner_of(self, shape_hw: tuple[int, int]) -> tuple[int, int]:
        """The top and left of one of `shapes_hw` on the canvas. An image that is centred is so in its shape too."""
        (height, width), centred = self.preprocessing.largest_hw(), self.preprocessing.centred
        return ((height - shape_hw[0]) // 2, (width - shape_hw[1]) // 2) if centred else (0, 0)

    def admission_rules(self, *, whole_sample: bool = False) -> dict[str, Any]:
        rules = self.limits.model_dump() | {"label_format": self.label_format, "dali": self.libraries["dali"]}
        rules |= {"version": self.model_version, "build": self.fingerprint(), "device": self.device}
        rules |= {"preprocessing": self.preprocessing.model_dump(), "quick_jpeg_pixels": QUICK_JPEG_PIXELS[self.device]}
        return rules | ({"sample": self.sample.model_dump()} if whole_sample and self.sample else {})

    def fingerprint(self) -> str:
        """Equal for two builds that give the same answers, however they are named and scheduled.

        Journals and model repositories store it, so for a given card it must never change.
        """
        names = {"version", "name", "model", "model_version", "version_of"}
        notes = {"recipe", "libraries", "own_max_detections", "thresholds"}
        left_out: dict[str, Any] = dict.fromkeys({*names, *notes, "scheduling"}, True)
        left_out["onnx"] = {"rect"}  # whose effect is in `shapes_hw`
        facts = self.model_dump_json(exclude=left_out, exclude_defaults=True)
        return hashlib.sha256(facts.encode()).hexdigest()


def shape_for(
    size_hw: tuple[int, int], shapes_hw: Sequence[tuple[int, int]], preprocessing: Mapping[str, Any]
) -> tuple[int, int]:
    """The first of a card's shapes that holds an image of this size once it is resized."""
    height, width = resized_size(size_hw, preprocessing)
    return next(shape for shape in shapes_hw if height <= shape[0] and width <= shape[1])


def prefixed(name: str, role: str) -> str:
    """The Triton model that plays `role` in the build called `name`."""
    return f"{name}_{role}" if name else role
