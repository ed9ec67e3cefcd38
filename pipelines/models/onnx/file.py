"""Opens an ONNX file, runs it once, and refuses a recipe that does not fit it."""

import ast
import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from dalidet.boxes import BoxFormat
from dalidet.card import OnnxSettings, Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Head, Outputs
from dalidet.pipelines.recipe import Recipe
from dalidet.plugins import definitions

_OLDEST_OPSET = 11  # the first with every operator that the wrapper uses
_PIXEL_TYPES = (np.float32, np.float16, np.uint8)


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    head: Head
    outputs: Outputs  # for a batch of `fixed_batch`, or else of 2
    sha256: str
    class_names: dict[int, str]
    preprocessing: Preprocessing
    image_input: onnx.ValueInfoProto
    channels_last: bool
    fixed_batch: int | None

    @property
    def settings(self) -> OnnxSettings:
        """The recipe's, with the head and its tensors settled."""
        return self.outputs.settings

    @property
    def box_format(self) -> BoxFormat:
        return self.settings.box_format or self.head.box_format


def open_onnx(path: Path, recipe: Recipe) -> OnnxFile:
    try:
        return _open(path, recipe)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def open_session(model: onnx.ModelProto, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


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
    arrays = _run_once(model, image, (batch, *canvas_hw, 3) if channels_last else (batch, 3, *canvas_hw), settings)
    shapes = {name: array.shape for name, array in arrays.items()}
    names = _class_names(settings, metadata)
    head, outputs = _settle_head(Outputs(shapes, batch, len(names), metadata, settings))
    return OnnxFile(
        model=model,
        head=head,
        outputs=outputs,
        sha256=hashlib.sha256(model.SerializeToString()).hexdigest(),
        class_names=names,
        preprocessing=_preprocessing(recipe, settings, head, canvas_hw, whole_levels=dtype_of(image) == np.uint8),
        image_input=image,
        channels_last=channels_last,
        fixed_batch=dims[0],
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
    try:
        session = open_session(model)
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


def _settle_head(outputs: Outputs) -> tuple[Head, Outputs]:
    """The head that the recipe names or that alone fits, and `outputs` with its name in the settings."""
    heads: dict[str, Head] = definitions("dalidet.pipelines.models.onnx.heads", "HEAD")
    wanted = outputs.settings.head
    fitting = [name for name, head in heads.items() if wanted in (None, name) and head.fits(outputs)]
    if len(fitting) > 1:
        fitting = [name for name in fitting if heads[name].declared(outputs.metadata)]
    if len(fitting) != 1:
        choices = ", ".join(f"head = '{name}' takes {head.takes(outputs)}" for name, head in heads.items())
        raise InputError(
            f"the output {outputs.main} has shape {list(outputs.shapes[outputs.main])}; with {outputs.classes} "
            f"classes, {choices}; set the head that fits under [onnx]"
        )
    [name] = fitting
    settled = {"head": name, "output": outputs.main} if heads[name].one_output else {"head": name}
    return heads[name], dataclasses.replace(outputs, settings=outputs.settings.model_copy(update=settled))


def _preprocessing(
    recipe: Recipe, settings: OnnxSettings, head: Head, canvas_hw: tuple[int, int], *, whole_levels: bool
) -> Preprocessing:
    usual = dict(head.preprocessing) | ({"resize": recipe.resize} if recipe.resize else {})
    if usual.get("resize") not in ("letterbox", "stretch"):
        raise InputError("it does not say how to resize; set resize to letterbox or stretch, as in training")
    if whole_levels:
        usual["std"] = (1 / 255,) * 3
    chosen = settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    return Preprocessing.model_validate(usual | chosen | {"canvas_hw": canvas_hw})
