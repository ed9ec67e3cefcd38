"""Opens a serialized DALI pipeline, for the adapters and the loader."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline
from PIL import Image

from dalidet.builds.decoder_faults import hearing_decoder_faults, run_watched
from dalidet.errors import NO_JPEG_DECODER, ServerError

_STEP = 31  # between the values that are compared


def open_pipeline(serialized: bytes, *, batch_size: int, threads: int, device_id: int | None) -> Pipeline:
    """With the dynamic executor and no prefetching, the one way in which a pipeline outlives an error."""
    return Pipeline.deserialize(
        serialized,
        batch_size=batch_size,
        num_threads=threads,
        device_id=device_id,
        exec_dynamic=True,
        exec_async=True,
        exec_pipelined=True,
        prefetch_queue_depth=1,
    )


class WatchedPipeline:
    """Raises `DecoderFault` where DALI would give wrong pixels for lack of GPU memory."""

    def __init__(self, serialized: bytes, *, batch_size: int, threads: int, device_id: int | None) -> None:
        self.max_batch_size = batch_size
        with hearing_decoder_faults():
            self._pipeline = open_pipeline(serialized, batch_size=batch_size, threads=threads, device_id=device_id)

    def run(self, **inputs: Any) -> Any:
        return run_watched(lambda: self._pipeline.run(**inputs))


def start_with_full_batch(pipeline: WatchedPipeline) -> None:
    """Runs an image pipeline on blank files, as pipelines/ensembles/warmup.py explains.

    The JPEGs must come out as the same picture does from a PNG, which needs no hardware decoder.
    """
    found = _some_pixels(pipeline, "JPEG", pipeline.max_batch_size)
    expected = _some_pixels(pipeline, "PNG", 1)
    if not np.abs(found - expected).max() <= 0.05 * np.abs(expected).max():
        raise ServerError(NO_JPEG_DECODER)


def _some_pixels(pipeline: WatchedPipeline, kind: str, count: int) -> NDArray[np.float32]:
    file, size_hw = io.BytesIO(), (64, 64)
    Image.new("RGB", size_hw, (250, 120, 30)).save(file, kind, quality=95)
    files = [np.frombuffer(file.getvalue(), np.uint8)] * count
    pixels = pipeline.run(IMAGE_FILE=files, SIZE=np.array([size_hw] * count, np.int32))[0]
    return np.array([np.asarray(one.as_cpu()).flat[::_STEP] for one in pixels], np.float32)
