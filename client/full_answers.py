"""Says when a build's `max_detections` has left out detections that matter."""

from dalidet.builds.card import Card
from dalidet.detections import Detections
from dalidet.thresholds import Thresholds


def is_cut_off(found: Detections, card: Card, least: Thresholds) -> bool:
    """Whether the answer is full, and a detection that found no room might have passed the thresholds."""
    if card.own_max_detections is None or len(found) != card.max_detections:
        return False
    return bool(found.scores[-1] >= min([least.min_score, *least.by_class.values()]))


def advice_when_full(found: Detections, card: Card, least: Thresholds) -> str | None:
    if not is_cut_off(found, card, least):
        return None
    last = f"the last of its {card.max_detections} detections still scores {found.scores[-1]:.2g}"
    return f"the answer is full: {last}, so objects may be missing; build with a higher --max-detections"
