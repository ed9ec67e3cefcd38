"""Joins what overlapping views of one picture have found, so that each object has one box and one shape.

Two views show one object if they agree, by the task's own overlap, within the region of the picture that both hold.
The views then vote on its sides, shape and score, each with a weight for how well it could see the object.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dalidet.boxes import box_area, box_iou, intersection
from dalidet.detections import Detections
from dalidet.tasks import NO_SHAPES
from dalidet.tasks.boxes import Shapes, Sightings

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the picture
Reals = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

# Chosen with benchmarks/tiles.py on another layout than it reports; see docs/tiles.md.
_SAME_OBJECT_IOU = np.nextafter(0.5, 1)  # more than half
_AT_THE_EDGE = 0.01  # of a tile's side; a box that ends this near a seam is taken to be cut by it
_CUT_WEIGHT = 0.5  # of a view that cuts the object
_SHARE_POWER = 2  # a view's weight falls with this power of the share of the object that it holds
_CLEAR_SIDE = 0.1  # of the whole picture's longer side; its view of a smaller object has less weight
_TINY = 1e-9  # a box without area has no weight


@dataclass(frozen=True)
class View:
    window: Window
    found: Detections  # in the window's own pixels


def join(whole: View, tiles: Sequence[View]) -> Detections:
    """The objects in the picture's pixels, best first. Two boxes of one view are never joined.

    An object has the further columns of its view with the most say, as that view gave them.
    """
    views = [whole, *tiles]
    found = Detections.concatenate([_with_shapes_moved(view, whole.window) for view in views])
    if not found:
        return found
    windows = np.array([view.window for view in views], np.float64)
    owners = np.repeat(np.arange(len(views)), [len(view.found) for view in views])
    boxes, scores = found.boxes_xyxy + np.tile(windows[owners, :2], 2), found.scores.astype(np.float64)

    objects = _grouped(_matches(boxes, scores, found, owners, windows), owners)
    hulls = _hulls(boxes, objects)
    say = scores * _weights(hulls[objects], windows[owners], windows[0])
    is_cut = _cut_sides(boxes, windows[owners], windows[0])
    joined = _voted_sides(boxes, say[:, None] * ~is_cut, objects, hulls)
    # A view that holds the object and did not report it votes for a score of 0.
    votes = np.bincount(objects, scores * _weights(joined[objects], windows[owners], windows[0]))
    voted = votes / np.maximum(_turnout(joined, windows), _TINY)
    by_say = np.argsort(-say, kind="stable")
    _, firsts = np.unique(objects[by_say], return_index=True)
    best = replace(found[by_say[firsts]], boxes_xyxy=joined.astype(np.float32), scores=voted.astype(np.float32))
    if found.shapes.name != NO_SHAPES.name:
        shown = _without_seams(windows, windows[0])[owners]
        rows_of = np.split(by_say[np.argsort(objects[by_say], kind="stable")], np.bincount(objects).cumsum()[:-1])
        each = (
            Sightings(say[rows], is_cut[rows].any(axis=1), shown[rows], hull)
            for rows, hull in zip(rows_of, hulls, strict=True)
        )
        shapes = found.shapes.concatenate(list(map(_joined_shape, (found.shapes[rows] for rows in rows_of), each)))
        around = shapes.boxes_around(joined).clip(0, np.tile(windows[0, 2:], 2))
        best = replace(best, boxes_xyxy=around.astype(np.float32), shapes=shapes)
    return best[np.argsort(-voted, kind="stable")]


def _with_shapes_moved(view: View, picture: Window) -> Detections:
    shapes = view.found.shapes.moved((1, 1), view.window[:2], (picture[3], picture[2]))
    return replace(view.found, shapes=shapes.compact())


def _joined_shape(shapes: Shapes, sightings: Sightings) -> Shapes:
    return shapes.joined(sightings) if len(sightings.say) > 1 else shapes


def _matches(boxes: Reals, scores: Reals, found: Detections, owners: Indices, windows: Reals) -> list[list[int]]:
    """Pairs of rows that may show one object, the surest first."""
    pairs, strengths = [np.zeros((0, 2), np.intp)], [np.zeros(0)]
    rows = np.split(np.arange(len(owners)), np.searchsorted(owners, np.arange(1, len(windows))))
    for first, second, shared in _overlaps(windows):
        ones, others = (some[box_area(intersection(boxes[some], shared)) > 0] for some in (rows[first], rows[second]))
        iou = box_iou(intersection(boxes[ones], shared), intersection(boxes[others], shared))
        is_near = (iou > 0) & (found.class_ids[ones, None] == found.class_ids[others])
        if not is_near.any():
            continue
        ones, others, near = (
            ones[is_near.any(axis=1)],
            others[is_near.any(axis=0)],
            np.ix_(is_near.any(1), is_near.any(0)),
        )
        iou = found.shapes[ones].overlap_within(found.shapes[others], shared, iou[near])
        fits = is_near[near] & (iou >= _SAME_OBJECT_IOU)
        left, right = np.nonzero(fits)
        pairs.append(np.column_stack([ones[left], others[right]]))
        strengths.append(iou[fits] * np.sqrt(scores[pairs[-1]].prod(axis=1)))
    return list(np.concatenate(pairs)[np.argsort(-np.concatenate(strengths), kind="stable")].tolist())


def _overlaps(windows: Reals) -> Iterator[tuple[int, int, Reals]]:
    for first, window in enumerate(windows):
        shared = intersection(windows, window)
        for second in np.flatnonzero(box_area(shared)).tolist():
            if second > first:
                yield first, second, shared[second]


def _grouped(pairs: list[list[int]], owners: Indices) -> Indices:
    """The object of each row. An object takes at most one box from a view."""
    labels = list(range(len(owners)))
    members = [{owner: row} for row, owner in enumerate(owners.tolist())]
    for one, other in pairs:
        kept, merged = labels[one], labels[other]
        if members[kept].keys().isdisjoint(members[merged]):
            members[kept] |= members[merged]
            for row in members[merged].values():
                labels[row] = kept
    return np.unique(labels, return_inverse=True)[1]


def _hulls(boxes: Reals, objects: Indices) -> Reals:
    outwards = np.array([-1, -1, 1, 1])
    hulls = np.full((objects.max() + 1, 4), -np.inf)
    np.maximum.at(hulls, objects, boxes * outwards)
    return np.asarray(hulls * outwards)


def _voted_sides(boxes: Reals, say: Reals, objects: Indices, hulls: Reals) -> Reals:
    """The weighted mean of each side. The hull stands in for a side that every view cuts."""
    sums, totals = np.zeros_like(hulls), np.zeros_like(hulls)
    np.add.at(sums, objects, boxes * say)
    np.add.at(totals, objects, say)
    sides = np.divide(sums, totals, out=hulls.copy(), where=totals > 0)
    return np.where(box_area(sides)[:, None] > 0, sides, hulls)


def _turnout(boxes: Reals, windows: Reals) -> Reals:
    """The weight of all views for each box."""
    total, (x1, y1, x2, y2) = np.zeros(len(boxes)), boxes.T.copy()
    for window in windows:
        near = np.flatnonzero((x1 < window[2]) & (y1 < window[3]) & (x2 > window[0]) & (y2 > window[1]))
        total[near] += _weights(boxes[near], window[None], windows[0])
    return total


def _weights(boxes: Reals, windows: Reals, picture: Reals) -> Reals:
    """How well each window shows its box, from 0 to 1."""
    share = box_area(intersection(boxes, windows)) / np.maximum(box_area(boxes), _TINY)
    of_tile = share**_SHARE_POWER * np.where(_cut_sides(boxes, windows, picture).any(axis=1), _CUT_WEIGHT, 1)
    of_whole = ((boxes[:, 2:] - boxes[:, :2]).min(axis=1) / (_CLEAR_SIDE * picture.max())).clip(0, 1) ** 2
    return np.where((windows == picture).all(axis=1), of_whole, of_tile)


def _without_seams(windows: Reals, picture: Reals) -> Reals:
    margins = _AT_THE_EDGE * np.tile(windows[:, 2:] - windows[:, :2], 2) * (windows != picture)
    return np.asarray(windows + margins * [1, 1, -1, -1])


def _cut_sides(boxes: Reals, windows: Reals, picture: Reals) -> NDArray[np.bool_]:
    """(n, 4): whether a side reaches an edge of its window that is not the picture's own."""
    gaps = (boxes - windows) * [1, 1, -1, -1]
    return np.asarray((gaps < _AT_THE_EDGE * np.tile(windows[:, 2:] - windows[:, :2], 2)) & (windows != picture))
