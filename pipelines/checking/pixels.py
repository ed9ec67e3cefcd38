"""The server's own DALI steps, run here on the CPU."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from dalidet.admit.images import AdmittedImage
from dalidet.builds.card import Card, Preprocessing
from dalidet.pipelines.dali.graphs import decode_image

Floats = NDArray[np.float32]


def prepared(images: Sequence[AdmittedImage], settings: Preprocessing) -> Iterator[tuple[Floats, Floats]]:
    """PIXELS and GEOMETRY for each image."""
    card = Card.model_construct(device="cpu", precision="fp32", preprocessing=settings)  # type: ignore[call-arg]
    pipeline = Pipeline(batch_size=1, num_threads=1, device_id=None, exec_dynamic=True, prefetch_queue_depth=1)
    with pipeline:
        file = fn.external_source(name="file", dtype=types.UINT8, ndim=1)
        pipeline.set_outputs(*decode_image(card, file, fn.external_source(name="size", dtype=types.INT32, ndim=1)))
    for image in images:
        pixels, geometry = pipeline.run(
            file=[np.frombuffer(image.data, np.uint8)], size=np.array([image.size_hw], np.int32)
        )
        yield np.array(pixels[0]), np.array(geometry[0])
