"""Finds the ways in which an exporter's form can be laid over a file's outputs, by their shapes, types and names."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dalidet.pipelines.models.onnx.heads import Array, Layout, Part, Readout, signs
from dalidet.pipelines.models.onnx.heads.exporters import Exporter
from dalidet.pipelines.models.onnx.heads.grids import cells_of, strides_of
from dalidet.pipelines.models.onnx.heads.in_numpy import table_of, values_at

_KEYS = {"box": "boxes", "score": "scores", "scores": "scores", "class": "classes"}  # that name an output in a recipe
_USUAL_NAMES = {"boxes": "box|dets|loc", "scores": "score|conf|prob|logit", "classes": "class|label|cls|categor"}
_FEWEST_BINS = 4


class _Table(NamedTuple):
    output: str
    transposed: bool
    values: Array  # (rows, columns)

    def part(self, start: int = 0, stop: int | None = None) -> Part:
        return Part(self.output, start, stop or self.values.shape[1], self.transposed)


def layouts_of(exporter: Exporter, outputs: Readout) -> Iterator[Layout]:
    """Each has the exporter's first box format, and lacks nothing that the recipe names."""
    for found in _distributions(exporter, outputs) if exporter.coding == "distributions" else _rows(exporter, outputs):
        layout = replace(found, box_format=exporter.box_formats[0], coding=exporter.coding)
        if exporter.when(outputs, layout) and (scored := _with_scores(layout, exporter, outputs)):
            places = scored.boxes if exporter.coding else ()
            tables = [values_at((part,), scored, outputs.arrays) for part in places]
            strides = [stride for table in tables for stride in strides_of(len(table), outputs.canvas_hw)]
            yield (
                replace(scored, cells=cells_of(strides, outputs.canvas_hw, exporter.cell_offset)) if strides else scored
            )


def name_fit(layout: Layout, outputs: Readout) -> int:
    """Higher, the better the names of its outputs agree with what they are taken to hold."""
    if len(layout.outputs) == 1:
        return 0
    names = {key: place[0].output for key in _USUAL_NAMES if (place := getattr(layout, key))}
    usual = sum(bool(re.search(_USUAL_NAMES[key], name, re.IGNORECASE)) for key, name in names.items())
    return usual + sum(name == getattr(outputs.settings, key) for key, name in names.items())


def _tables(outputs: Readout, *, has_batch_axis: bool, may_transpose: bool) -> Iterator[_Table]:
    for name, array in outputs.arrays.items():
        if array.ndim in (2, 3, 4) and len(array) == outputs.batch if has_batch_axis else array.ndim in (1, 2):
            for transposed in (False, True)[: 1 + (may_transpose and array.ndim > 2)]:
                yield _Table(name, transposed, table_of(array, has_batch_axis=has_batch_axis, transposed=transposed))


def _rows(exporter: Exporter, outputs: Readout) -> Iterator[Layout]:
    """For a form whose outputs all have a row for each box."""
    groups = [group.split() for group in exporter.holds.split(",")]
    has_ids = any("class" in words for words in groups)
    # With an objectness, a transposed output is far likelier to be YOLOv8's with one name left out.
    may_transpose = not has_ids and ("objectness" not in groups[0] or bool(outputs.settings.row))
    for has_batch_axis in (True, False)[: 1 + (outputs.batch == 1)]:
        tables = list(_tables(outputs, has_batch_axis=has_batch_axis, may_transpose=may_transpose))
        choices = [[one for one in tables if _can_hold(one, words, outputs, len(groups))] for words in groups]
        for chosen in itertools.product(*choices):
            is_apart = len({one.output for one in chosen}) == len(chosen)
            has_rank = (outputs.arrays[chosen[0].output].ndim > 2) == has_batch_axis
            if is_apart and has_rank and len({len(one.values) for one in chosen}) == 1:
                layout = _laid_out(groups, chosen, outputs, has_batch_axis=has_batch_axis)
                yield replace(layout, count=_count(layout, outputs)) if has_ids and has_batch_axis else layout


def _width(word: str, outputs: Readout) -> int:
    return {"box": 4, "scores": outputs.classes}.get(word, 1)


def _can_hold(table: _Table, words: list[str], outputs: Readout, groups: int) -> bool:
    settings, shape = outputs.settings, outputs.shapes[table.output]
    if groups == 1:
        main = next((name for name, array in outputs.arrays.items() if array.size != outputs.batch), None)  # no count
        is_allowed = table.output == (settings.output or main)
    elif (key := _KEYS[words[0]]) in settings.given:
        is_allowed = table.output == getattr(settings, key)
    else:
        is_allowed = table.output not in settings.columns.values()
    is_feature_map = len(shape) == 4 and 1 not in shape[1:3]
    has_whole_scores = table.output in outputs.integers and words[0].startswith("score")
    is_as_wide = words == ["scores"] or table.values.shape[1] == sum(_width(word, outputs) for word in words)
    return is_allowed and is_as_wide and not is_feature_map and not has_whole_scores


def _laid_out(groups: list[list[str]], tables: Sequence[_Table], outputs: Readout, *, has_batch_axis: bool) -> Layout:
    places: dict[str, tuple[Part, ...]] = {}
    for words, table in zip(groups, tables, strict=True):
        edges = itertools.accumulate((_width(word, outputs) for word in words), initial=0)
        for word, (start, stop) in zip(words, itertools.pairwise(edges), strict=True):
            places[_KEYS.get(word, word)] = (table.part(start, stop) if len(words) > 1 else table.part(),)
    return Layout(
        rows=len(tables[0].values),
        has_batch_axis=has_batch_axis,
        boxes=places["boxes"],
        scores=places["scores"],
        classes=places.get("classes", ()),
        objectness=places.get("objectness", ()),
        image=places.get("image", ()),
    )


def _count(layout: Layout, outputs: Readout) -> str | None:
    """The recipe's, or else the one other output that has a whole number of rows for each image."""
    counts = [
        name
        for name, array in outputs.arrays.items()
        if name not in (*layout.outputs, *outputs.settings.columns.values())
        and array.size == outputs.batch
        and ((array % 1 == 0) & (array >= 0) & (array <= layout.rows)).all()
    ]
    return outputs.settings.count or (counts[0] if len(counts) == 1 else None)


def _distributions(exporter: Exporter, outputs: Readout) -> Iterator[Layout]:
    """For a form with each side's distance in bins. Each feature map may have outputs of its own."""
    classes = outputs.classes
    tables = _tables(outputs, has_batch_axis=True, may_transpose=True)
    maps = [one for one in tables if strides_of(len(one.values), outputs.canvas_hw)]
    maps.sort(key=lambda table: -len(table.values))
    for width, transposed in dict.fromkeys((one.values.shape[1], one.transposed) for one in maps):
        wide = [one for one in maps if (one.values.shape[1], one.transposed) == (width, transposed)]
        if exporter.holds == "scores box":
            by_class = [one for one in wide if signs.are_probabilities(one.values[:, :classes])]
            scores, boxes = [one.part(0, classes) for one in by_class], [one.part(classes) for one in wide]
        else:
            by_class = [one for one in maps if (one.values.shape[1], one.transposed) == (classes, transposed)]
            if width == classes:  # only their values tell the two apart
                by_class = [one for one in by_class if signs.are_probabilities(one.values)]
                wide = [one for one in wide if not signs.are_probabilities(one.values)]
            scores, boxes = [one.part() for one in by_class], [one.part() for one in wide]
        rows = [len(one.values) for one in wide]
        if rows and rows == [len(one.values) for one in by_class] and len(set(rows)) == len(rows):
            bins, rest = divmod(boxes[0].stop - boxes[0].start, 4)
            if bins >= _FEWEST_BINS and not rest:
                yield Layout(rows=sum(rows), boxes=tuple(boxes), scores=tuple(scores))


def _with_scores(layout: Layout, exporter: Exporter, outputs: Readout) -> Layout | None:
    """Settles what each column of the scores means. None if they do not fit the class names."""
    activation = outputs.settings.activation or exporter.activation
    if layout.classes:
        return replace(layout, activation=activation)
    if not layout.rows:
        return None
    scores, ids = values_at(layout.scores, layout, outputs.arrays), sorted(outputs.class_names)
    background = signs.background_column(scores) if exporter.head == "boxes" and activation != "sigmoid" else None
    spare = layout.score_columns - (ids[-1] + 1)
    if spare == 0 or (spare == 1 and (exporter.head == "detr" or background)):
        columns = ids
    elif layout.score_columns == len(ids) + (background is not None):
        columns = [column for column in range(layout.score_columns) if column != background]
    else:
        return None
    class_ids = tuple(pair for pair in zip(columns, ids, strict=True) if pair[0] != background)
    if exporter.head == "yolo" and _has_untrained_class(layout, scores, outputs):
        layout = replace(layout, scores=layout.objectness, objectness=())
    return replace(layout, activation=activation, class_ids=class_ids)


def _has_untrained_class(layout: Layout, scores: Array, outputs: Readout) -> bool:
    """With one class, YOLOv5 and YOLOv7 learn only the objectness. The class then scores high in empty places too."""
    if not layout.objectness or outputs.classes > 1 or signs.has_objectness_of_1(outputs, layout):
        return False
    return bool((scores > 0.2).mean() > 0.9)
