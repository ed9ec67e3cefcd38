"""What a file's answers say against a layout. A doubt is a rule that no detector breaks, even with random weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dalidet.boxes import OutputBoxFormat, box_iou, corners_of, layout_of
from dalidet.pipelines.models.onnx.heads import Array, Candidates, Layout, Readout, signs
from dalidet.pipelines.models.onnx.heads.in_numpy import compute_candidates, values_at

Runs = Sequence[Mapping[str, Array]]  # the outputs for each of a few pictures

ALREADY_PROBABILITIES = "its scores are probabilities already, and would be taken for logits"
HAS_BACKGROUND = "one of its logits seems to mean 'no object'; set activation to softmax or sigmoid"
SWAPPED_AXES = "its boxes move up and down when the picture is mirrored left to right"
ONE_SCALE = (
    "every score is exactly 0: quantisation has put boxes and scores on one 8-bit scale. Quantise it again, and leave "
    "out the nodes after its last convolution"
)

_CONFIDENT = 0.25
_HEAP_IOU = 0.8
_OTHER_ORIGIN: dict[OutputBoxFormat, OutputBoxFormat] = {"cxcywh": "xywh", "cxcywh_normalised": "xywh_normalised"}
_OTHER_ORIGIN |= {corner: centre for centre, corner in _OTHER_ORIGIN.items()}


def doubt_of(layout: Layout, outputs: Readout, runs: Runs) -> str | None:
    """Why the outputs cannot mean what the layout takes them to mean."""
    found = [compute_candidates(layout, arrays) for arrays in runs]
    boxes, scores, classes = (np.concatenate([one[field] for one in found]) for field in range(3))
    scores = np.where(np.isfinite(scores), scores, 0)  # the build warns of the others, and such requests fail
    if doubt := _misread_columns(layout, outputs, runs):
        return doubt
    real = scores > 0
    if (classes[real] % 1 > 0).any():
        return "its class ids are not whole numbers"
    if layout.classes and len(layout.outputs) == 1 and list(outputs.class_names) == [0] and set(classes) == {1}:
        return "every row has the class id 1, and the only class is 0"
    # A file before NMS has a box in every row, whatever it scores.
    placed = real if real.any() or layout.classes else boxes.any(axis=1)
    if placed.any() and (doubt := _misplaced(boxes[placed], layout.box_format, outputs.canvas_hw)):
        return doubt
    return _misread_scores(layout, outputs, runs, scores)


def _misread_columns(layout: Layout, outputs: Readout, runs: Runs) -> str | None:
    if layout.activation and signs.are_probabilities(
        np.vstack([values_at(layout.scores, layout, one) for one in runs])
    ):
        return ALREADY_PROBABILITIES
    if layout.image and any((values_at(layout.image, layout, arrays) > 0).any() for arrays in runs):
        return "its rows do not begin with the index of their image"
    if layout.classes or len(layout.outputs) > 1 or layout.boxes[0].transposed or layout.coding:
        return None
    after_box = [values_at((*layout.objectness, *layout.scores)[:1], layout, arrays) for arrays in runs]
    rest, fifth = after_box[0], after_box[0][:, 0]
    is_ranked = (np.diff(fifth) <= 0).all() and (np.diff(fifth) < 0).any()
    is_padding = layout.objectness and not any(map(np.any, after_box)) and not signs.is_dense(outputs, layout)
    if len(fifth) >= 20 and (layout.objectness or rest.shape[1] > 1) and (is_ranked or is_padding):
        return "its rows are already ranked, with more than a box, a score and a class, as OBB's are"
    if rest.shape[1] > 1 and 0 <= np.median(fifth) < 0.01 and np.median(rest[:, 1:].max(axis=1)) > 0.1:
        return "its rows hold an objectness, so there is one class fewer than in names"
    return None


def _misread_scores(layout: Layout, outputs: Readout, runs: Runs, scores: Array) -> str | None:
    given = np.concatenate([values_at(layout.scores, layout, arrays) for arrays in runs])
    if scores.max(initial=0) > 1.01:
        return f"its scores reach {scores.max():.3g}, not 1"
    if not layout.activation and not layout.classes and given.min(initial=0) < -0.01:
        return f"its scores fall to {given.min():.3g}, as logits do"
    is_quantised = any("Quantize" in operator for operator in outputs.operators)
    shares_scale = len(layout.outputs) == 1 and not layout.coding and not layout_of(layout.box_format)[1]
    if is_quantised and shares_scale and not signs.has_nms(outputs) and not given.any():
        return ONE_SCALE
    if layout.objectness and not given.any() and any(values_at(layout.objectness, layout, one).any() for one in runs):
        return "every class scores exactly 0"
    return None


def _misplaced(boxes: Array, box_format: OutputBoxFormat, canvas_hw: tuple[int, int]) -> str | None:
    order, normalised = layout_of(box_format)
    with np.errstate(all="ignore"):
        corners = corners_of(boxes, box_format, canvas_hw)
        centres = (corners[:, :2] + corners[:, 2:]) / 2 / canvas_hw[::-1]
    if np.median(np.abs(corners).max(axis=1)) < 4:
        return "most boxes lie within 4 pixels of the origin"
    if (np.abs(centres - 0.5) > 1).any(axis=1).mean() > 0.5:
        return "most boxes lie far outside the image"
    if (corners[:, 2:] < corners[:, :2] - 1).any(axis=1).mean() > 0.5:
        return "most boxes have a negative width or height"
    if order in ("xyxy", "yxyx"):
        return None
    if _look_like_corners(boxes, centres, canvas_hw):
        return "its boxes look like corners"
    shares = boxes if normalised else boxes / (canvas_hw[::-1] * 2)
    as_centres, as_corner = (_share_outside(corners_of(shares, one, (1, 1))) for one in ("cxcywh", "xywh"))
    own, other = (as_centres, as_corner) if order == "cxcywh" else (as_corner, as_centres)
    if len(boxes) >= 4 and own > 0.02 and other < own / 10:
        return _other_origin(box_format)
    return None


def _look_like_corners(boxes: Array, centres: Array, canvas_hw: tuple[int, int]) -> bool:
    if len(boxes) < 50 or centres.std(axis=0).min() <= 0.1 or (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() <= 0.98:
        return False
    # On a small canvas, an untrained YOLO's boxes are all wider than that, but their size does not follow their place.
    with np.errstate(all="ignore"):
        return min(canvas_hw) >= 256 or bool(np.corrcoef(boxes.T).diagonal(2).min() > 0.5)


def _share_outside(corners: Array) -> float:
    """Of normalised boxes, those that reach well past the edge."""
    return float((np.abs(corners - 0.5) > 0.53).any(axis=1).mean())


def has_heaps(layout: Layout, canvas_hw: tuple[int, int], runs: Runs) -> bool:
    """Whether most confident boxes repeat a better one, as they do before NMS."""
    repeats: list[bool] = []
    for arrays in runs:
        best = _best(compute_candidates(layout, arrays), 100, _CONFIDENT)
        corners = corners_of(best.boxes, layout.box_format, canvas_hw)
        twins = (box_iou(corners, corners) > _HEAP_IOU) & (best.classes[:, None] == best.classes)
        repeats += np.tril(twins, -1).any(axis=1).tolist()
    return sum(repeats) >= 3 and sum(repeats) > len(repeats) / 2


def axes_agree(layout: Layout, canvas_hw: tuple[int, int], runs: Runs, mirrored: Runs) -> bool | None:
    """Whether boxes follow a mirrored picture along x, as they must, or along y. None if the pictures do not show."""
    fit_x, fit_y, fit_still = _mirror_fits(layout, canvas_hw, runs, mirrored)
    has_moved = max(fit_x, fit_y) > max(0.65, fit_still + 0.15)  # some boxes stay where they are, whatever is shown
    return bool(fit_x > fit_y) if has_moved and abs(fit_x - fit_y) > 0.25 else None


def misread_origin(layout: Layout, canvas_hw: tuple[int, int], runs: Runs, mirrored: Runs) -> str | None:
    """A centre that is taken for a corner, or the reverse, puts a box a whole width away from its mirror image."""
    if layout.coding or layout.box_format not in _OTHER_ORIGIN:
        return None
    other = replace(layout, box_format=_OTHER_ORIGIN[layout.box_format])
    own_fit, other_fit = (_mirror_fits(one, canvas_hw, runs, mirrored)[0] for one in (layout, other))
    return _other_origin(layout.box_format) if own_fit < 0.3 and other_fit > 0.65 else None


def _other_origin(box_format: OutputBoxFormat) -> str:
    return f"its boxes begin with {'a corner' if layout_of(box_format)[0] == 'cxcywh' else 'their centre'}"


def _mirror_fits(layout: Layout, canvas_hw: tuple[int, int], runs: Runs, mirrored: Runs) -> Array:
    """How well the best boxes fit those of the mirrored pictures, once flipped along x, along y, and not at all."""
    width = canvas_hw[1]
    swapped_width = canvas_hw[0] if layout_of(layout.box_format)[1] else width  # an x that is taken for a y ends here
    weights, fits = [], []
    for arrays, other in zip(runs, mirrored, strict=False):
        before, after = (_best(compute_candidates(layout, one), most, 0.02) for one, most in ((arrays, 5), (other, 20)))
        boxes, moved = (corners_of(one.boxes, layout.box_format, canvas_hw) for one in (before, after))
        left, top, right, bottom = boxes.T
        along_x = np.column_stack([width - right, top, width - left, bottom])
        along_y = np.column_stack([left, swapped_width - bottom, right, swapped_width - top])
        same_class = before.classes[:, None] == after.classes
        fits.append([(box_iou(one, moved) * same_class).max(axis=1, initial=0) for one in (along_x, along_y, boxes)])
        weights.append(before.scores)
    if not (weights and np.concatenate(weights).size):
        return np.zeros(3)
    return np.asarray(np.average(np.concatenate(fits, axis=1), axis=1, weights=np.concatenate(weights) ** 2))


def _best(found: Candidates[Array], most: int, least_score: float) -> Candidates[Array]:
    order = np.argsort(-found.scores, kind="stable")[:most]
    order = order[found.scores[order] > least_score]
    return Candidates(found.boxes[order], found.scores[order], found.classes[order])
