"""What a build says of the way that it reads a file: refusals, warnings and what it has assumed."""

import logging
from pathlib import Path

import numpy as np

from dalidet.boxes import layout_of
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.pipelines.models.onnx.heads import doubts, signs
from dalidet.pipelines.models.onnx.heads.in_numpy import compute_candidates, values_at
from dalidet.pipelines.recipe import Recipe

log = logging.getLogger(__name__)

_NEVER_MEANT = (doubts.ALREADY_PROBABILITIES, doubts.HAS_BACKGROUND)


def review(file: OnnxFile, recipe: Recipe, path: Path) -> None:
    """Raises `InputError` for a reading that the file contradicts, or a key of the recipe that has no effect."""
    _check_reading(file, path)
    if idle := _idle_keys(file, recipe):
        causes = "; ".join(f"{key} has no effect, since {cause}" for key, cause in idle.items())
        raise InputError(f"{path}: {causes}. Leave {'it' if len(idle) == 1 else 'them'} out of the recipe")
    settings = file.preprocessing
    if file.inputs.is_grey and len({*zip(settings.mean, settings.std, strict=True)}) > 1:
        raise InputError(f"{path}: its input is grey, so mean and std must each repeat one value three times")
    if not file.outputs.metadata.head:
        nms = ", with NMS added" if file.reading.needs_nms else ""
        log.info("%s is read as %s, resized by %s%s", path, file.reading.summary(), settings.resize, nms)
    for warning in (_of_nms, _of_values, _of_axes, _of_class_ids, _of_colours):
        if not file.reading.doubt and (text := warning(file)):
            log.warning("%s %s", path, text)


def _check_reading(file: OnnxFile, path: Path) -> None:
    """A reading that the recipe states is the user's to keep. One that was assumed must make sense."""
    reading, given = file.reading, file.outputs.settings
    if not reading.doubt:
        return
    advice = "" if reading.doubt == doubts.ONE_SCALE else file.chooser.advice()
    is_stated = given.head and (given.box_format or given.head != "boxes") and reading.doubt not in _NEVER_MEANT
    if given.probe and not is_stated:
        raise InputError(f"{path}: {file.misreading}{advice}")
    log.warning("%s is built as the recipe says, but its answers will be wrong: %s%s", path, file.misreading, advice)


def _idle_keys(file: OnnxFile, recipe: Recipe) -> dict[str, str]:
    """Those of the recipe that change nothing, and why."""
    layout, has_one = file.reading.layout, len(file.reading.layout.outputs) == 1
    rules = [
        (not file.reading.needs_nms, "iou min_score val", "no NMS is added to this file (nms = true adds one)"),
        (bool(layout.classes), "val", "the file gives each box one class"),
        (has_one, "boxes scores classes", f"the file is read from the one output {layout.outputs[0]}"),
        (layout.scores[0].output != file.settings.scores, "scores", f"they lie in {layout.scores[0].output}"),
        (not has_one, "output row", f"the file is read from the outputs {', '.join(layout.outputs)}"),
        (not layout.classes, "classes count", "the file gives a score for each class"),
        (not layout.has_batch_axis, "count", "every row of the file is a detection"),
        (layout.coding == "distributions", "boxes scores box_format", "head = 'gfl' finds and decodes the boxes"),
        (file.preprocessing.resize == "stretch", "centred pad_level", "a stretched image has no padding"),
        (file.inputs.is_grey, "channels", "the file's input is grey"),
        (bool(file.settings.rect and file.why_whole_canvas), "rect", file.why_whole_canvas or ""),
        (True, "boxes_relative_to", "an ONNX file's boxes are always on the canvas"),
    ]
    given = file.outputs.settings.given | ({"boxes_relative_to"} if recipe.boxes_relative_to else set())
    given -= set() if file.settings.val else {"val"}
    return {key: cause for holds, keys, cause in rules if holds for key in keys.split() if key in given}


def _of_nms(file: OnnxFile) -> str | None:
    if file.outputs.metadata.has_nms:
        return (
            "was exported with nms=True, which drops every box under a fixed score, 0.25 unless conf was given. "
            "That costs AP; export it without nms=True, and dalidet adds its own"
        )
    if not file.reading.needs_nms and not file.outputs.metadata.head and file.reading.has_heaps:
        return "gives many confident boxes for one object, as a model does before NMS; set nms = true under [onnx]"
    return None


def _of_values(file: OnnxFile) -> str | None:
    if not file.probe.is_finite:
        return "gives NaN or infinity for an ordinary photo, and every such request will fail"
    layout, runs = file.reading.layout, file.reading.answers.plain
    scores = np.concatenate([values_at(layout.objectness or layout.scores, layout, arrays) for arrays in runs])
    if not file.outputs.settings.probe or signs.has_objectness_of_1(file.outputs, layout):
        return None
    if len(scores) >= 20 and not np.ptp(scores) and (scores.any() or not signs.has_nms(file.outputs)):
        return (
            f"gives every box of three test pictures the score {scores.flat[0]:g}. Its export or quantisation may "
            "have lost the scores; run verify with labels"
        )
    if not scores.any() and len(file.reading.exporter.box_formats) > 1 and not file.outputs.settings.box_format:
        return f"finds nothing in three test pictures, so its boxes are only assumed to be {layout.box_format}"
    return None


def _of_axes(file: OnnxFile) -> str | None:
    """Where the pictures settle nothing, the recipe's order of the axes is held against the exporter's."""
    reading = file.reading
    own, usual = (layout_of(one)[0] for one in (reading.layout.box_format, reading.exporter.box_formats[0]))
    if usual == "yxyx" and own != usual and reading.axes_agree is None:
        return (
            f"has the outputs of {reading.exporter.name}, which puts y before x, so the recipe probably swaps the "
            f'axes; set box_format = "{reading.exporter.box_formats[0]}"'
        )
    return None


def _of_class_ids(file: OnnxFile) -> str | None:
    if not file.reading.layout.classes:
        return None
    found = [compute_candidates(file.reading.layout, arrays) for arrays in file.reading.answers.plain]
    seen = {int(number) for one in found for number in one.classes[(one.scores > 0.3) & np.isfinite(one.classes)]}
    if nameless := sorted(seen - set(file.outputs.class_names)):
        return (
            f'gives the class id {nameless[0]}, which has no name; if ids begin at 1, write names = {{1 = "...", ...}}'
        )
    return None


def _of_colours(file: OnnxFile) -> str | None:
    is_stated = file.outputs.settings.given & {"channels", "mean", "std"}
    if file.reading.exporter.fixes_colours or is_stated or file.inputs.dtype == np.uint8:
        return None
    return (
        "does not say in which colours and scale it was trained, so it gets RGB from 0 to 1. Set channels, mean and "
        "std under [onnx] as in training, or let --check find them with labelled images"
    )
