"""Requests that Triton runs through a GPU build before it reports ready, so that there is no slow start."""

import io

import numpy as np
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelConfig

_SIZE_HW = (1080, 1920)


def warm_with_photos(config: ModelConfig) -> dict[str, bytes]:
    """A full batch of large photos grows every buffer of a step that takes files. Returns the files it names."""
    photo = io.BytesIO()
    detail = Image.effect_mandelbrot(_SIZE_HW[::-1], (-0.76, 0.08, -0.72, 0.11), 200)
    detail.convert("RGB").save(photo, "JPEG", quality=90)
    files = {}
    for size in sorted({config.max_batch_size, 1}, reverse=True):
        sample = config.model_warmup.add(name=f"batch of {size}", batch_size=size, count=3)
        for tensor in config.input:
            if not tensor.optional:
                content = np.array(_SIZE_HW, "<i4").tobytes() if tensor.name == "SIZE" else photo.getvalue()
                files[f"warmup/{tensor.name}"] = content
                entry = sample.inputs[tensor.name]
                entry.data_type, entry.input_data_file = tensor.data_type, tensor.name
                entry.dims.extend(len(content) if dim == -1 else dim for dim in tensor.dims)
    return files


def warm_with_zeros(config: ModelConfig) -> None:
    """For a step that takes fixed shapes. Largest first, so that memory is taken once."""
    for size in sorted({min(2**power, config.max_batch_size) for power in range(9)}, reverse=True):
        sample = config.model_warmup.add(name=f"batch of {size}", batch_size=size)
        for tensor in config.input:
            entry = sample.inputs[tensor.name]
            entry.data_type, entry.zero_data = tensor.data_type, True
            entry.dims.extend(tensor.dims)
