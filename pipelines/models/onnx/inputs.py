"""What an ONNX file's inputs take, and how they are fed from (B, 3, H, W) pixels, in NumPy and in ONNX nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from dalidet.builds.card import OnnxSettings
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.session import dtype_of, inputs_of
from dalidet.pipelines.models.onnx.writer import Value, Writer
from dalidet.pipelines.recipe import Recipe

_PIXEL_TYPES = (np.float32, np.float16, np.uint8)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]  # of red, green and blue, as in OpenCV and Pillow
_MASK = "pixel_mask"
_KNOWN = ("orig_target_sizes", "im_shape", "scale_factor", _MASK)


@dataclass(frozen=True)
class Inputs:
    image: str
    dtype: np.dtype[Any]
    canvas_hw: tuple[int, int]
    has_free_size: bool
    fixed_batch: int | None
    has_batch_axis: bool
    channels_last: bool
    is_grey: bool
    further: Mapping[str, NDArray[Any]]  # what each other input takes for one image, with a batch axis

    def feed(self, pixels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        images = (pixels * _LUMA).sum(axis=1, keepdims=True) if self.is_grey else pixels
        images = images.transpose(0, 2, 3, 1) if self.channels_last else images
        images = np.ascontiguousarray(images.round() if self.dtype == np.uint8 else images, self.dtype)
        further = {name: value.repeat(len(pixels), axis=0) for name, value in self.further.items()}
        return {self.image: images if self.has_batch_axis else images[0], **further}

    def write(self, op: Writer, pixels: Value, prefix: str) -> None:
        """Adds nodes that give each input, under its name with `prefix`."""
        for name, value in self.further.items():
            shape = op("Concat", op.cut(op("Shape", pixels), 0, 1, axis=0), value.shape[1:], axis=0)
            op("Expand", value[:, :1, :1] if name == _MASK else value, shape, name=prefix + name)
        if self.is_grey:
            pixels = op.reduced("ReduceSum", op("Mul", pixels, _LUMA), [1])
        if self.channels_last:
            pixels = op("Transpose", pixels, perm=[0, 2, 3, 1])
        if self.dtype == np.uint8:
            pixels = op("Round", pixels)
        if not self.has_batch_axis:
            pixels = op.pick(pixels, 0, axis=0)
        op("Cast", pixels, to=onnx.helper.np_dtype_to_tensor_dtype(self.dtype), name=prefix + self.image)


def read_inputs(model: onnx.ModelProto, recipe: Recipe, metadata: Metadata) -> Inputs:
    image, others = _image_and_others(model, recipe.onnx or OnnxSettings())
    dims = _dims(image)
    batch, sides = (dims[0], dims[1:]) if len(dims) == 4 else (1, dims)
    if len(sides) != 3 or not {1, 3, None} & {sides[0], sides[2]} or dtype_of(image) not in _PIXEL_TYPES:
        declared = [dim.dim_value or dim.dim_param for dim in image.type.tensor_type.shape.dim]
        raise InputError(
            f"the input {image.name} is {dtype_of(image)} {declared}; expected float32, float16 or uint8 of "
            "[batch, channels, height, width] or [batch, height, width, channels], with 3 channels or 1"
        )
    channels_last = sides[0] not in (1, 3) and (sides[2] in (1, 3) or sides[0] is not None)
    fixed_hw = sides[:2] if channels_last else sides[1:]
    canvas_hw = _canvas(image.name, fixed_hw, recipe, metadata)
    return Inputs(
        image=image.name,
        dtype=dtype_of(image),
        canvas_hw=canvas_hw,
        has_free_size=not any(fixed_hw),
        fixed_batch=batch,
        has_batch_axis=len(dims) == 4,
        channels_last=channels_last,
        is_grey=sides[2 if channels_last else 0] == 1,
        further={one.name: _value_for(one, canvas_hw) for one in others},
    )


def _dims(tensor: onnx.ValueInfoProto) -> list[int | None]:
    return [max(0, dim.dim_value) or None for dim in tensor.type.tensor_type.shape.dim]


def _image_and_others(
    model: onnx.ModelProto, settings: OnnxSettings
) -> tuple[onnx.ValueInfoProto, list[onnx.ValueInfoProto]]:
    inputs = inputs_of(model)
    if settings.size_input not in (None, *inputs):
        raise InputError(f"size_input is {settings.size_input}, but the inputs are {', '.join(inputs)}")
    if settings.size_input == _MASK:
        raise InputError(f"{_MASK} takes no size, and is given ones; leave out size_input")
    unknown = [one for name, one in inputs.items() if name not in (*_KNOWN, settings.size_input)]
    if len(unknown) != 1:
        sizes = [one.name for one in unknown if _dims(one)[1:] == [2]]
        advice = (
            f'; if {sizes[0]} takes its width and height, set size_input = "{sizes[0]}" under [onnx]' if sizes else ""
        )
        raise InputError(
            f"it has the inputs {', '.join(inputs)}. Beside the image, dalidet feeds only {', '.join(_KNOWN)} "
            f"and a size_input{advice}"
        )
    return unknown[0], [one for one in inputs.values() if one is not unknown[0]]


def _value_for(tensor: onnx.ValueInfoProto, canvas_hw: tuple[int, int]) -> NDArray[Any]:
    """The file is told that the canvas is the whole picture, so that its boxes are on the canvas."""
    if tensor.name == _MASK:
        mask_hw = [own or side for own, side in zip(_dims(tensor)[-2:] or canvas_hw, canvas_hw, strict=False)]
        return np.ones((1, *mask_hw), dtype_of(tensor))
    pair = {"scale_factor": (1, 1), "im_shape": canvas_hw}.get(tensor.name, canvas_hw[::-1])
    return np.array([pair], dtype_of(tensor))


def _canvas(name: str, fixed_hw: list[int | None], recipe: Recipe, metadata: Metadata) -> tuple[int, int]:
    wanted = recipe.canvas or (fixed_hw if all(fixed_hw) else metadata.literal("imgsz"))
    if not (isinstance(wanted, list | tuple) and len(wanted) == 2):
        raise InputError(f"the input {name} takes any size; choose one with canvas")
    height, width = wanted[0] or 0, wanted[1] or 0
    if any(fixed not in (None, side) for fixed, side in zip(fixed_hw, wanted, strict=True)):
        raise InputError(
            f"the input {name} is {fixed_hw[0] or 'any'}x{fixed_hw[1] or 'any'}, but the canvas is {height}x{width}. "
            f"The file's size is fixed: leave out the canvas, or {_export_advice(metadata, height, width)}"
        )
    return height, width


def _export_advice(metadata: Metadata, height: int, width: int) -> str:
    if metadata.by_ultralytics or "imgsz" in metadata.entries:
        return f"build from the .pt, or export it again: yolo export model=best.pt format=onnx imgsz={height},{width}"
    if "stride" in metadata.entries:
        return f"export it again: python export.py --weights best.pt --include onnx --imgsz {height} {width}"
    return (
        f"export the model again with an input of {height}x{width}, or with a free height and width "
        "(dynamic_axes in torch.onnx.export)"
    )
