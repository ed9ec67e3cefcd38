"""What differs between Hugging Face detectors. A module here that defines `FAMILY` adds one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dalidet.builds.card import BoxFrame
from dalidet.errors import InputError
from dalidet.plugins import definitions

TopQueries = tuple[Tensor, Tensor, Tensor]  # scores (best first), classes and query indices, each (B, n)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    choose: Callable[[Tensor, int], TopQueries]  # from (B, queries, classes) logits, at most so many detections
    top_k: int | None = None  # the detections that its processor keeps; None for as many as it has queries
    masked: bool = False  # takes a padding mask
    size_multiple: int = 1  # its processor rounds sizes down to this
    window_step: Callable[[Any], int] | None = None  # from its config: what must divide the sides of its one canvas
    fp32_heads: tuple[str, ...] = ()  # fp16 can place a box edge only to half a pixel
    adapt: Callable[[Any, tuple[int, int]], None] | None = None  # readies the fp32 model for a trace at this size

    @property
    def usual_box_frame(self) -> BoxFrame:
        """What it measures boxes against where its processor does not say: all that it sees."""
        return "image" if self.masked else "canvas"


def family_of(model_type: str) -> Family:
    known: dict[str, Family] = {
        name: family for family in definitions(__name__, "FAMILY").values() for name in family.model_types
    }
    if model_type not in known:
        raise InputError(f"the checkpoint is a {model_type} model; dalidet builds {', '.join(known)}, and ONNX files")
    return known[model_type]


def best_class_by_softmax(logits: Tensor, limit: int) -> TopQueries:
    """One detection for each query. The last class means no object."""
    scores, classes = logits.softmax(-1)[..., :-1].max(-1)
    scores, queries = scores.topk(min(limit, scores.shape[1]))
    return scores, classes.gather(1, queries), queries


def best_pairs_by_sigmoid(logits: Tensor, limit: int) -> TopQueries:
    """A query may be chosen once for each class."""
    pairs = logits.sigmoid().flatten(1)
    scores, index = pairs.topk(min(limit, pairs.shape[1]))
    return scores, index % logits.shape[2], index // logits.shape[2]


def as_many_pairs_as_queries(logits: Tensor, limit: int) -> TopQueries:
    return best_pairs_by_sigmoid(logits, min(limit, logits.shape[1]))
