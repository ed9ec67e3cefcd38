"""Opens an ONNX file, tries it on real photos, and refuses a recipe that does not fit it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from dalidet.builds.card import OnnxSettings, Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Array, Head, Readout
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.probes import Probe
from dalidet.pipelines.models.onnx.reading import Reading, choose_reading
from dalidet.pipelines.models.onnx.session import SessionRunner, dtype_of, inputs_of
from dalidet.pipelines.models.onnx.versions import settle_ir_version, settle_opset
from dalidet.pipelines.recipe import Recipe

_PIXEL_TYPES = (np.float32, np.float16, np.uint8)
USUAL_DETECTIONS = 300  # Ultralytics' `max_det`


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    reading: Reading
    run: SessionRunner
    probe: Probe
    sha256: str
    preprocessing: Preprocessing
    image_input: onnx.ValueInfoProto
    channels_last: bool
    fixed_batch: int | None

    @property
    def head(self) -> Head:
        return self.reading.head

    @property
    def outputs(self) -> Readout:
        return self.reading.outputs

    @property
    def settings(self) -> OnnxSettings:
        """The recipe's, with the head and its tensors settled."""
        return self.outputs.settings

    @property
    def max_detections(self) -> int:
        """The model's own limit: all of its rows if it chooses its boxes itself, and otherwise the usual one."""
        if self.head.needs_nms:
            return USUAL_DETECTIONS
        return max(self.probe.rows, USUAL_DETECTIONS) if self.head.rows_may_vary else self.probe.rows

    @property
    def misreading(self) -> str | None:
        doubt = self.probe.misreading()
        return doubt and f"read with {self.reading}, {doubt}"


def open_onnx(path: Path, recipe: Recipe, *, name: Path | None = None) -> OnnxFile:
    """`name` is what a message calls the file, if the user does not know it by its path."""
    try:
        return _open(path, recipe)
    except InputError as error:
        raise InputError(f"{name or path}: {error}") from None


def _open(path: Path, recipe: Recipe) -> OnnxFile:
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's, the file system's and ONNX's errors share no base class
        raise InputError(f"it cannot be read as ONNX: {error}") from None
    sha256 = hashlib.sha256(model.SerializeToString()).hexdigest()
    settings = recipe.onnx or OnnxSettings()
    metadata = Metadata({entry.key: entry.value for entry in model.metadata_props})
    metadata.require_detector()
    settle_opset(model)
    settle_ir_version(model)
    image = _image_input(model, settings)
    dims = [max(0, dim.dim_value) or None for dim in image.type.tensor_type.shape.dim]
    fixed_batch, channels_last, whole_levels = dims[0], dims[1] != 3, dtype_of(image) == np.uint8
    canvas_hw = _canvas(image.name, dims[1:3] if channels_last else dims[2:], recipe, metadata)
    run = SessionRunner(model, image.name, settings.size_input, channels_last=channels_last)
    plain = photo_pixels(Preprocessing(resize="stretch", canvas_hw=canvas_hw)) * (255 if whole_levels else 1)
    arrays, batch = _first_run(run, plain, fixed_batch)
    reading = choose_reading(Readout(arrays, batch, canvas_hw, _class_names(settings, metadata), metadata, settings))
    preprocessing = _preprocessing(recipe, settings, reading.head, canvas_hw, whole_levels=whole_levels)
    probe = Probe(run, reading, photo_pixels(preprocessing), fixed_batch)
    return OnnxFile(model, reading, run, probe, sha256, preprocessing, image, channels_last, fixed_batch)


def _first_run(run: SessionRunner, photos: Array, fixed_batch: int | None) -> tuple[dict[str, Array], int]:
    """Declared shapes are often missing or wrong, so they are taken from a run. Two images show the batch axis."""
    if not fixed_batch:
        with suppress(InputError):  # many an input takes any batch only in name
            arrays = run(photos)
            if any(rows.ndim == 3 and len(rows) == len(photos) for rows in arrays.values()):
                return arrays, len(photos)
    batch = fixed_batch or 1
    return run(photos[np.arange(batch) % len(photos)]), batch


def _image_input(model: onnx.ModelProto, settings: OnnxSettings) -> onnx.ValueInfoProto:
    inputs = inputs_of(model)
    if settings.size_input and not inputs.pop(settings.size_input, None):
        raise InputError(f"size_input is {settings.size_input}, but the inputs are {', '.join(inputs)}")
    if len(inputs) != 1:
        raise InputError(f"it has the inputs {', '.join(inputs)}; one takes the image, and size_input names another")
    [image] = inputs.values()
    dims = [dim.dim_value or dim.dim_param for dim in image.type.tensor_type.shape.dim]
    if len(dims) != 4 or 3 not in (dims[1], dims[3]) or dtype_of(image) not in _PIXEL_TYPES:
        raise InputError(
            f"the input {image.name} is {dtype_of(image)} {dims}; expected float32, float16 or uint8 of "
            "[batch, 3, height, width] or [batch, height, width, 3]"
        )
    return image


def _canvas(name: str, fixed_hw: list[int | None], recipe: Recipe, metadata: Metadata) -> tuple[int, int]:
    wanted = recipe.canvas or (fixed_hw if all(fixed_hw) else metadata.literal("imgsz"))
    if not (isinstance(wanted, list | tuple) and len(wanted) == 2):
        raise InputError(f"the input {name} takes any size; choose one with canvas")
    if any(fixed not in (None, side) for fixed, side in zip(fixed_hw, wanted, strict=True)):
        raise InputError(f"the input {name} is {fixed_hw[0]}x{fixed_hw[1]}, but the canvas is {wanted[0]}x{wanted[1]}")
    return wanted[0] or 0, wanted[1] or 0


def _class_names(settings: OnnxSettings, metadata: Metadata) -> dict[int, str]:
    names = settings.names or metadata.literal("names")
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not (numbered and isinstance(numbered, dict) and all(str(number).isdecimal() for number in numbered)):
        raise InputError("its metadata has no class names; list them under [onnx] in the recipe: names = [...]")
    return {int(number): str(name) for number, name in numbered.items()}


def _preprocessing(
    recipe: Recipe, settings: OnnxSettings, head: Head, canvas_hw: tuple[int, int], *, whole_levels: bool
) -> Preprocessing:
    usual = dict(head.preprocessing) | ({"resize": recipe.resize} if recipe.resize else {})
    if usual.get("resize") not in ("letterbox", "stretch"):
        raise InputError("it does not say how to resize; set resize to letterbox or stretch, as in training")
    if whole_levels:
        usual |= {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
    chosen = settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    return Preprocessing.model_validate(usual | chosen | {"canvas_hw": canvas_hw})
