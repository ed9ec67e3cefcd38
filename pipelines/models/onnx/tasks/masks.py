"""Masks. A row's extras weigh the prototypes, which gives a logit for each cell of the prototypes' lattice.

Each detection gets the cells under its box. Where they do not all fit in MASK_LOGITS, a grid takes every second or
third cell, and so on: first those of large boxes that score low.
"""

import math
from typing import NamedTuple

from dalidet.builds.card import Card
from dalidet.pipelines.models.onnx.tasks import Chosen, Functions, Outputs, Values

# docs/tasks.md has what these cost in accuracy.
_LOGITS_PER_ROW, _PIXELS_PER_LOGIT, _LEAST_PIXELS = 128, 8, 640 * 640
_RANK_OFFSET = 8  # a row's claim to cells is its score over its rank plus this
_LEVELS, _LEVELS_PER_OCTAVE = 160, 8  # of coarseness
_PROBES = 7  # along each side of a box: the cells that show how large its logits are


def logits_for(canvas_hw: tuple[int, int], rows: int) -> int:
    """The length of MASK_LOGITS: twice a usual lattice, and a little more for each row."""
    return max(math.prod(canvas_hw), _LEAST_PIXELS) // _PIXELS_PER_LOGIT + _LOGITS_PER_ROW * rows


class _Cells(NamedTuple):
    """Those of the lattice that each box needs along one axis."""

    first: Values  # (B, n)
    span: Values  # (B, n), from there to the last
    edge: Values  # (B, 1): the last cell of the picture
    origin: Values  # (B, 1): the centre of cell 0, in the picture's pixels
    pitch: Values  # (B, 1): from one centre to the next


def mask_outputs(functions: Functions, chosen: Chosen, card: Card, *, lattice_hw: tuple[int, int]) -> Outputs:
    """`lattice_hw` is that of the whole canvas."""
    canvas_hw, room = card.preprocessing.largest_hw(), card.mask_logits
    across, down = (_cells(chosen, "yx"[axis], canvas_hw[axis] / lattice_hw[axis]) for axis in (1, 0))
    is_real, step = chosen.scores > 0, _steps(functions, chosen, card, across.span, down.span)
    columns, rows = (_samples(cells.span, step).where(is_real, 0) for cells in (across, down))
    ends = (rows * columns).cumsum(1)
    starts, prototypes = ends - rows * columns, chosen.prototypes.flatten(2).permute(0, 2, 1)
    lines, per_line = [functions.length(chosen.prototypes, axis) for axis in (2, 3)] if card.shapes_hw else lattice_hw

    def prototypes_at(x: Values, y: Values) -> Values:
        cell = y.minimum(down.edge) * per_line + x.minimum(across.edge)
        return functions.rows_at(prototypes, cell.where(cell > 0, 0).clamp(max=lines * per_line - 1))  # no NaN

    # Only the sign of what lies between two cells matters, so each mask is scaled to use the whole of int8.
    probes = functions.arange(_PROBES**2)
    probe_row = ((probes + 0.5) / _PROBES).floor()
    probed = (
        (cells.first[..., None] + cells.span[..., None] * index / (_PROBES - 1)).round().flatten(1)
        for cells, index in ((across, probes - probe_row * _PROBES), (down, probe_row))
    )
    products = prototypes_at(*probed).unflatten(1, (card.max_detections, _PROBES**2)) * chosen.extras[..., None, :]
    reach = products.sum(-1, keepdim=True)[..., 0].abs().amax(-1, keepdim=True)
    weights = chosen.extras * 127 / reach.clamp(min=1e-9)

    places = functions.arange(room)
    owners = _owners(functions, starts, places, card.max_detections)
    own = functions.rows_at(_table(functions, starts, columns.clamp(min=1), step, across.first, down.first), owners)
    start, width, own_step, left, top = (own[..., column] for column in range(5))
    row = ((places - start + 0.5) / width).floor()
    features = prototypes_at(left + (places - start - row * width) * own_step, top + row * own_step)
    logits = (features * functions.rows_at(weights, owners)).sum(-1, keepdim=True)[..., 0]
    logits = logits.where(places < ends[..., -1:], 0)

    corner = (cells.origin + cells.first * cells.pitch for cells in (across, down))
    grids = _table(functions, starts, rows, columns, *corner, step * across.pitch, step * down.pitch)
    faults = 0 * logits.sum(-1, keepdim=True)[..., None]  # int8 would hide a NaN
    return {
        "MASK_SIZE": functions.cast(chosen.geometry[..., :2], "int32"),
        "MASK_GRIDS": grids.where(is_real[..., None], 0) + faults,
        "MASK_LOGITS": functions.cast(logits.clamp(-127, 127).round(), "int8"),
    }


def _cells(chosen: Chosen, axis: str, stride: float) -> _Cells:
    """Cells that hold only padding are left out."""
    side, scale, offset = chosen.along(axis)
    origin, pitch = (stride / 2 - offset) / scale, stride / scale
    lowest, edge = (offset / stride).floor(), ((offset + side * scale).round() / stride).ceil() - 1
    low, high = (chosen.boxes[..., "xy".index(axis) + corner].ceil() for corner in (0, 2))
    first = ((low + 0.5 - origin) / pitch).floor().maximum(lowest).minimum(edge)
    last = ((high - 0.5 - origin) / pitch).ceil().maximum(first).minimum(edge)
    return _Cells(first, last - first, edge, origin, pitch)


def _samples(span: Values, step: Values) -> Values:
    return ((span - 0.5) / step).floor() + 2  # the half keeps a GPU's rounded division from changing the count


def _steps(functions: Functions, chosen: Chosen, card: Card, across: Values, down: Values) -> Values:
    """(B, n): the cells from one sample to the next. Of all levels of coarseness, the finest that fits wins."""
    claims = chosen.scores.clamp(1e-6, 1) / (functions.arange(card.max_detections) + _RANK_OFFSET)
    wants, longest = ((across + 1) * (down + 1) / claims).sqrt(), across.maximum(down).clamp(min=1)

    def steps_at(levels: Values) -> Values:
        return (wants[..., None] * levels).ceil().minimum(longest[..., None])

    levels = (functions.arange(_LEVELS) * (-math.log(2) / _LEVELS_PER_OCTAVE)).exp()
    steps = steps_at(levels)  # (B, n, levels)
    sizes = _samples(across[..., None], steps) * _samples(down[..., None], steps)
    totals = sizes.where(chosen.scores[..., None] > 0, 0).sum(1, keepdim=True)
    return steps.where(totals < card.mask_logits + 0.5, longest[..., None]).amin(-1, keepdim=True)[..., 0]


def _owners(functions: Functions, starts: Values, places: Values, rows: int) -> Values:
    """(B, places): the last row that starts at or before each, by bisection."""
    owners = 0 * places + functions.cast(starts[..., :1] < 0, "float32")  # zeros, even from a NaN
    for bit in reversed(range((rows - 1).bit_length())):
        later = (owners + 2**bit).clamp(max=rows - 1)
        owners = owners.where(functions.rows_at(starts[..., None], later)[..., 0] > places, later)
    return owners


def _table(functions: Functions, *columns: Values) -> Values:
    return functions.cat([column[..., None] for column in columns], -1)
