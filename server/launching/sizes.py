"""How much room Triton must be given for a repository."""

from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.builds.inventory import cards_of

_HEADER_BYTES = 1 << 20


def pool_bytes(configs: list[ModelConfig]) -> int:
    """Room for the pixels of a full queue. Past its pool Triton quietly moves tensors through the host."""
    total = 64 << 20
    for card in cards_of(configs):
        (height, width), scheduling = card.preprocessing.largest_hw(), card.scheduling
        waiting = 4 * scheduling.max_batch_size * scheduling.instances
        if not ENGINES[card.engine].decodes:
            waiting += scheduling.max_queue_size
        elif not card.sample:
            continue  # its pixels never leave their process
        total += waiting * 3 * height * width * (2 if card.pixel_type == "fp16" else 4)
    return total


def request_bytes(card: Card) -> int:
    """The largest binary HTTP request for one sample whose files are all within the limit."""
    files = 2  # an image and its labels
    if card.sample:
        files = max(
            files, len(card.sample.file_inputs()) + (card.sample.clip.max_frames - 1 if card.sample.clip else 0)
        )
    return min(files * card.limits.max_file_bytes + _HEADER_BYTES, 2**31 - 1)
