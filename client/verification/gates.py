"""Decides whether a loss of accuracy is real, or within what so few images can differ by chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dalidet.client.scoring import Tables, score
from dalidet.client.verification.bootstrap import draw_weights, resampled_ap

MIN_AGREEMENT = 0.8
MIN_IMAGES = 10  # resampling fewer says too little about their spread

_INTERVAL = (2.5, 97.5)


def judge_ap(served: Tables, reference: Tables, floor: float) -> dict[str, Any] | None:
    """Both sides are scored on the same resamples, so that the luck of the images cancels. None without objects."""
    served_ap, reference_ap = (score(tables).summary["ap"] for tables in (served, reference))
    if served_ap is None or reference_ap is None:
        return None
    verdict = {"floor": floor, "passed": True, "difference_interval": None, "smallest_detectable_drop": None}
    if served.images >= MIN_IMAGES:
        weights = draw_weights(served.images)
        ours, theirs = resampled_ap(served, weights), resampled_ap(reference, weights)
        best_margin = float(np.nanpercentile(ours - floor * theirs, _INTERVAL[1]))
        noise = max(0.0, best_margin - (served_ap - floor * reference_ap))
        verdict |= {
            "passed": bool(served_ap >= floor * reference_ap or best_margin >= 0),
            "difference_interval": np.nanpercentile(ours - theirs, _INTERVAL).tolist(),
            "smallest_detectable_drop": (1 - floor) * reference_ap + noise,
        }
    return {"served": served_ap, "reference": reference_ap, **verdict}


def judge_agreement(counts: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """`counts` has each image's matched and confident detections."""
    matched, total = np.reshape(counts, (-1, 2)).T
    share = float(matched.sum() / total.sum()) if total.any() else None
    confirmed = False
    if share is not None and share < MIN_AGREEMENT and len(total) >= MIN_IMAGES:
        weights = draw_weights(len(total))
        confirmed = bool(np.percentile(weights @ (matched - MIN_AGREEMENT * total), _INTERVAL[1]) < 0)
    return {"share": share, "detections": int(total.sum()), "floor": MIN_AGREEMENT, "passed": not confirmed}
