"""Opens an ONNX file, runs it once, and refuses a recipe that does not fit it."""

import ast
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from dalidet.card import OnnxSettings, Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.recipe import Recipe

_OLDEST_OPSET = 11  # the first with every operator that the wrapper uses
_PIXEL_TYPES = (np.float32, np.float16, np.uint8)
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    settings: OnnxSettings  # with the head and its tensors settled
    sha256: str
    class_names: dict[int, str]
    preprocessing: Preprocessing
    image_input: onnx.ValueInfoProto
    channels_last: bool
    fixed_batch: int | None
    output_shapes: Shapes  # for a batch of `fixed_batch`, or else of 2


def open_onnx(path: Path, recipe: Recipe) -> OnnxFile:
    try:
        return _open(path, recipe)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def inputs_of(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {tensor.name: tensor for tensor in model.graph.input if tensor.name not in weights}


def dtype_of(tensor: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)


def _open(path: Path, recipe: Recipe) -> OnnxFile:
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's, the file system's and ONNX's errors share no base class
        raise InputError(f"it cannot be read as ONNX: {error}") from None
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < _OLDEST_OPSET:
        raise InputError(f"it has opset {opset}; export it with opset {_OLDEST_OPSET} or later")
    settings = recipe.onnx or OnnxSettings()
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    image = _image_input(model, settings)
    dims = [max(0, dim.dim_value) or None for dim in image.type.tensor_type.shape.dim]
    channels_last = dims[1] != 3
    canvas_hw = _canvas(image.name, dims[1:3] if channels_last else dims[2:], recipe, metadata)
    batch = dims[0] or 2
    outputs = _run_once(model, image, (batch, *canvas_hw, 3) if channels_last else (batch, 3, *canvas_hw), settings)
    shapes = {name: array.shape for name, array in outputs.items()}
    names = _class_names(settings, metadata)
    settings = _settle_head(settings, shapes, batch, len(names), metadata)
    return OnnxFile(
        model=model,
        settings=settings,
        sha256=hashlib.sha256(model.SerializeToString()).hexdigest(),
        class_names=names,
        preprocessing=_preprocessing(recipe, settings, canvas_hw, whole_levels=dtype_of(image) == np.uint8),
        image_input=image,
        channels_last=channels_last,
        fixed_batch=dims[0],
        output_shapes=shapes,
    )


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


def _canvas(name: str, fixed_hw: list[int | None], recipe: Recipe, metadata: dict[str, str]) -> tuple[int, int]:
    wanted = recipe.canvas or (fixed_hw if all(fixed_hw) else _literal(metadata, "imgsz"))
    if not (isinstance(wanted, list | tuple) and len(wanted) == 2):
        raise InputError(f"the input {name} takes any size; choose one with canvas")
    if any(fixed not in (None, side) for fixed, side in zip(fixed_hw, wanted, strict=True)):
        raise InputError(f"the input {name} is {fixed_hw[0]}x{fixed_hw[1]}, but the canvas is {wanted[0]}x{wanted[1]}")
    return wanted[0] or 0, wanted[1] or 0


def _run_once(
    model: onnx.ModelProto, image: onnx.ValueInfoProto, shape: tuple[int, ...], settings: OnnxSettings
) -> dict[str, NDArray[Any]]:
    """Declared shapes are often missing or wrong, so they are taken from a run."""
    feed = {image.name: np.zeros(shape, dtype_of(image))}
    if settings.size_input:
        feed[settings.size_input] = np.ones((shape[0], 2), dtype_of(inputs_of(model)[settings.size_input]))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return {
            output.name: array for output, array in zip(session.get_outputs(), session.run(None, feed), strict=True)
        }
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"it does not run with {image.name} of shape {list(shape)}: {cause}") from None


def _literal(metadata: dict[str, str], key: str) -> Any:
    """Ultralytics stores Python literals. They are parsed, never run."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, SyntaxError, TypeError):
        raise InputError(f"its metadata's {key} is not a plain list or mapping") from None


def _class_names(settings: OnnxSettings, metadata: dict[str, str]) -> dict[int, str]:
    names = settings.names or _literal(metadata, "names")
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not (numbered and isinstance(numbered, dict) and all(str(number).isdecimal() for number in numbered)):
        raise InputError("its metadata has no class names; list them under [onnx] in the recipe: names = [...]")
    return {int(number): str(name) for number, name in numbered.items()}


def _settle_head(
    settings: OnnxSettings, shapes: Shapes, batch: int, classes: int, metadata: dict[str, str]
) -> OnnxSettings:
    if settings.head == "boxes":
        _check_plain_outputs(settings, shapes, batch)
        return settings
    name = settings.output or next(iter(shapes))
    shape = _shape(shapes, "output", name)
    raw = len(shape) == 3 and shape[0] == batch and (shape[1] == 4 + classes or shape[2] == 5 + classes)
    finished = len(shape) == 3 and shape[0] == batch and shape[2] == 6
    if settings.head is None and raw and finished:  # one class, or 4 + classes rows: only the metadata can tell
        finished = "True" in metadata.get("end2end", "") or "'nms': True" in metadata.get("args", "")
        raw = not finished and "end2end" in metadata
    head = settings.head or ("yolo" if raw else "yolo_end_to_end" if finished else None)
    if head is None or not (raw if head == "yolo" else finished):
        raise InputError(
            f"the output {name} has shape {list(shape)}; with {classes} classes, head = 'yolo' takes "
            f"[{batch}, {4 + classes}, n] or [{batch}, n, {5 + classes}], head = 'yolo_end_to_end' takes "
            f"[{batch}, n, 6] and head = 'boxes' three outputs; set the head that fits under [onnx]"
        )
    return settings.model_copy(update={"head": head, "output": name})


def _check_plain_outputs(settings: OnnxSettings, shapes: Shapes, batch: int) -> None:
    boxes = _shape(shapes, "boxes", settings.boxes)
    if boxes[-1:] != (4,) or boxes[:-2] not in ((batch,), () if batch == 1 else None) or len(boxes) < 2:
        raise InputError(f"the output {settings.boxes} has shape {list(boxes)}; boxes must be [{batch}, n, 4]")
    for key, name in (("scores", settings.scores), ("classes", settings.classes)):
        if (shape := _shape(shapes, key, name)) != boxes[:-1]:
            raise InputError(f"the output {name} has shape {list(shape)}; {key} must be {list(boxes[:-1])}")
    if settings.count and np.prod(shape := _shape(shapes, "count", settings.count)) != batch:
        raise InputError(f"the output {settings.count} has shape {list(shape)}; count must be [{batch}]")


def _shape(shapes: Shapes, key: str, name: str) -> tuple[int, ...]:
    if name not in shapes:
        raise InputError(f"{key} is {name} in the recipe, but the outputs are {', '.join(shapes)}")
    return shapes[name]


def _preprocessing(
    recipe: Recipe, settings: OnnxSettings, canvas_hw: tuple[int, int], *, whole_levels: bool
) -> Preprocessing:
    yolo = settings.head != "boxes"
    resize = recipe.resize or ("letterbox" if yolo else None)
    if resize not in ("letterbox", "stretch"):
        raise InputError("it does not say how to resize; set resize to letterbox or stretch, as in training")
    usual: dict[str, Any] = {"centred": True, "pad_level": 114, "antialias": False} if yolo else {}
    if whole_levels:
        usual["std"] = (1 / 255,) * 3
    chosen = settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    return Preprocessing(resize=resize, canvas_hw=canvas_hw, **(usual | chosen))
