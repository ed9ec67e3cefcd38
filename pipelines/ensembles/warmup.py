"""The first batches of a GPU pipeline, which run before any user's.

They prevent a slow start. And nvImageCodec sizes the hardware JPEG decoder's share by the first batch that it sees:
after a small one, the rest of every larger batch goes to a slower decoder that rounds differently.
"""

import functools
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.admit.labels import encode_npy
from dalidet.admit.samples import Array, admit_sample, as_bytes
from dalidet.builds.card import Card
from dalidet.builds.engines import padded_batch_sizes

_PHOTO_HW = (1080, 1920)
_BLANK_SIDE = 64


def photo_inputs(card: Card) -> dict[str, Array]:
    """A large photo grows every buffer of a step that takes files. Without IMAGE where admission would refuse it."""
    file = as_bytes(_photo())
    fits = file.size <= card.limits.max_file_bytes and np.prod(_PHOTO_HW) <= card.limits.max_pixels
    inputs: dict[str, Array] = {"IMAGE_FILE": file, "SIZE": np.array(_PHOTO_HW, np.int32)}
    return inputs | {"IMAGE": file} if fits else inputs


@functools.cache
def _photo() -> bytes:
    detail = Image.effect_mandelbrot(_PHOTO_HW[::-1], (-0.76, 0.08, -0.72, 0.11), 200)
    return _encoded(detail.convert("RGB"), "JPEG", quality=90)


def blank_sample(card: Card, kind: str = "JPEG", colour: str | tuple[int, int, int] = "gray") -> dict[str, Array]:
    """A sample of one colour with no objects, as admitted."""
    assert card.sample
    size, no_ids = (_BLANK_SIDE, _BLANK_SIDE), encode_npy(np.zeros(0))
    image = _encoded(Image.new("RGB", size, colour), kind)
    others = {
        "FRAMES": [image],
        "LABELS": encode_npy(np.zeros((0, 5), np.float32)),
        "MASK_IMAGE": _encoded(Image.new("I;16", size, max(0, card.sample.mask_padding)), "PNG"),
        "CLASS_IDS": no_ids,
        "BOX_CLASS_IDS": no_ids,
    }
    rules = card.admission_rules(whole_sample=True) | {"max_file_bytes": 2**20, "max_pixels": 2**20}
    rules["device"] = "cpu"  # so that it stays a JPEG where a build has no C compiler
    return admit_sample({name: others.get(name, image) for name in card.sample.file_inputs()}, rules)


def warm_with(config: ModelConfig, inputs: Mapping[str, Array]) -> dict[str, bytes]:
    """Full batches of one sample, then single ones. Returns the files that the config names."""
    given = [tensor for tensor in config.input if tensor.name in inputs]
    for size in sorted({config.max_batch_size, 1}, reverse=True):
        sample = config.model_warmup.add(name=f"batch of {size}", batch_size=size, count=3)
        for tensor in given:
            entry = sample.inputs[tensor.name]
            entry.data_type, entry.input_data_file = tensor.data_type, tensor.name
            entry.dims.extend(inputs[tensor.name].shape)
    return {f"warmup/{tensor.name}": inputs[tensor.name].tobytes() for tensor in given}


def warm_with_zeros(config: ModelConfig, shapes_hw: Sequence[tuple[int, int]]) -> dict[str, bytes]:
    """Each branch of the ONNX engine. Largest first, so that memory is taken once. Returns the files that it names."""
    files = {}
    shapes: list[tuple[int, int] | None] = [*reversed(shapes_hw)] or [None]
    for size, shape_hw in itertools.product(padded_batch_sizes(config.max_batch_size)[::-1], shapes):
        name = f"{shape_hw[0]}x{shape_hw[1]}" if shape_hw else "zeros"
        sample = config.model_warmup.add(name=f"batch of {size}, {name}", batch_size=size)
        for tensor in config.input:
            entry = sample.inputs[tensor.name]
            entry.data_type, entry.zero_data = tensor.data_type, True
            entry.dims.extend(tensor.dims)
        if shape_hw:
            sample.inputs["GEOMETRY"].input_data_file = name
            # A negative size and scale choose the branch, and the guard takes this for no image, as it does zeros.
            files[f"warmup/{name}"] = np.array([-shape_hw[0], -shape_hw[1], -1, -1, 0, 0], np.float32).tobytes()
    return files


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
