"""The server's own DALI steps, run here on the CPU."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from dalidet.admit.images import AdmittedImage
from dalidet.builds.card import Card, Preprocessing
from dalidet.pipelines.dali.geometry import place
from dalidet.pipelines.dali.pixels import decode, onto_canvas

Floats = NDArray[np.float32]


class Preparer:
    """Keeps its decoders from one setting to the next: on a machine with a GPU, even the CPU's is slow to open."""

    def __init__(self) -> None:
        self._decoders: dict[str, Pipeline] = {}  # by the order of the channels

    def prepared(self, images: Sequence[AdmittedImage], settings: Preprocessing) -> Iterator[tuple[Floats, Floats]]:
        """PIXELS and GEOMETRY for each image."""
        card = Card.model_construct(device="cpu", precision="fp32", preprocessing=settings)  # type: ignore[call-arg]
        if settings.channels not in self._decoders:
            self._decoders[settings.channels] = _decoding(card)
        decoding, placing = self._decoders[settings.channels], _placing(card)
        for image in images:
            [picture] = decoding.run(file=[np.frombuffer(image.data, np.uint8)])
            pixels, geometry = placing.run(picture=picture, size=np.array([image.size_hw], np.int32))
            yield np.array(pixels[0]), np.array(geometry[0])


def _decoding(card: Card) -> Pipeline:
    with _pipeline() as pipeline:
        pipeline.set_outputs(decode(fn.external_source(name="file", dtype=types.UINT8, ndim=1), card))
    return pipeline


def _placing(card: Card) -> Pipeline:
    with _pipeline() as pipeline:
        picture = fn.external_source(name="picture", dtype=types.UINT8, layout="HWC")
        placement = place(fn.external_source(name="size", dtype=types.INT32, ndim=1), card.preprocessing)
        pipeline.set_outputs(onto_canvas(picture, placement, card), placement.geometry())
    return pipeline


def _pipeline() -> Pipeline:
    return Pipeline(batch_size=1, num_threads=1, device_id=None, exec_dynamic=True, prefetch_queue_depth=1)
