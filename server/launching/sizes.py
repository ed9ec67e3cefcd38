"""How much room Triton must be given for a repository."""

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import DTYPES, Card
from dalidet.builds.engines import ENGINES
from dalidet.builds.inventory import cards_of

_HEADER_BYTES = 1 << 20


def pool_bytes(configs: list[ModelConfig]) -> int:
    """Room for the pixels of a full queue. Past its pool Triton quietly moves tensors through the host."""
    by_build: dict[str, int] = {}  # its versions share the traffic, and so the room
    for card in cards_of(configs):
        name = card.name if card.version_of is None else card.version_of
        by_build[name] = max(by_build.get(name, 0), _queue_bytes(card))
    return (64 << 20) + sum(by_build.values())


def _queue_bytes(card: Card) -> int:
    decodes = ENGINES[card.engine].decodes
    if card.device == "cpu" or (decodes and not card.sample):
        return 0  # its pixels are not on a GPU, or never leave their process
    (height, width), scheduling = card.preprocessing.largest_hw(), card.scheduling
    waiting = 4 * scheduling.max_batch_size * scheduling.instances + (0 if decodes else scheduling.max_queue_size)
    return waiting * 3 * height * width * np.dtype(DTYPES[card.pixel_type]).itemsize


def request_bytes(card: Card) -> int:
    """The largest binary HTTP request for one sample whose files are all within the limit."""
    files = 2  # an image and its labels
    if card.sample:
        files = max(
            files, len(card.sample.file_inputs()) + (card.sample.clip.max_frames - 1 if card.sample.clip else 0)
        )
    return min(files * card.limits.max_file_bytes + _HEADER_BYTES, 2**31 - 1)
