"""Opens a serialized DALI pipeline, for the adapters and the loader."""

import io
from typing import Any

import numpy as np
from nvidia.dali import Pipeline
from PIL import Image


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


def start_with_full_batch(pipeline: Pipeline) -> Any:
    """Runs an image pipeline on blank files; pipelines/triton/warmup.py says why."""
    file, size_hw = io.BytesIO(), (64, 64)
    Image.new("RGB", size_hw).save(file, "JPEG")
    files = [np.frombuffer(file.getvalue(), np.uint8)] * pipeline.max_batch_size
    return pipeline.run(IMAGE_FILE=files, SIZE=np.array([size_hw] * len(files), np.int32))
