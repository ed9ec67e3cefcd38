"""Chooses how a file is read: by the recipe, then by what the file declares, then by its shapes and behaviour."""

import functools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from dalidet.boxes import OutputBoxFormat, layout_of
from dalidet.builds.card import OnnxSettings, Preprocessing
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Layout, Readout, signs
from dalidet.pipelines.models.onnx.heads.exporters import GENERAL, KNOWN, Exporter, any_exporter
from dalidet.pipelines.models.onnx.heads.matching import layouts_of, name_fit
from dalidet.pipelines.models.onnx.heads.reading import Reading
from dalidet.pipelines.models.onnx.probes import Answers
from dalidet.pipelines.models.onnx.session import SessionRunner

# Where a file's answers allow several, the first is advised, and few exporters give a corner and a size.
_ALL_FORMATS: list[OutputBoxFormat] = sorted(
    get_args(get_args(OutputBoxFormat)[0]), key=lambda one: layout_of(one)[0] == "xywh"
)
_READING_KEYS = {"head", "row", "output", "boxes", "scores", "classes", "count", "box_format", "activation", "nms"}
_NEEDS_METADATA = (
    ". A model of masks, keypoints or oriented boxes must be an export of Ultralytics that still has its metadata"
)


class Chooser:
    def __init__(self, outputs: Readout, run: SessionRunner) -> None:
        self._outputs, self.run = outputs, run
        self._answers_in: Callable[[Preprocessing], Answers] = functools.cache(
            lambda colours: Answers(run, colours, outputs.inputs.fixed_batch)
        )
        settings = outputs.settings
        for key in settings.given & {"output", "boxes", "scores", "classes", "count"}:
            if key in ("output", "count") or settings.head in (None, "boxes", "detr"):
                outputs.shape(key, getattr(settings, key))  # raises if there is none
        if settings.count and outputs.arrays[settings.count].size != outputs.batch:
            shape = list(outputs.shapes[settings.count])
            raise InputError(f"the output {settings.count} has shape {shape}; count must be [{outputs.batch}]")

    def choose(self) -> Reading:
        """If the file contradicts every reading that the recipe allows, the likeliest of them, with its `doubt`."""
        fitting = self._fitting(self._outputs)
        if not fitting:
            raise InputError(f"{self._misfit()}{self.advice()}")
        left = _likeliest([one for one in fitting if not _is_unasked(one)]) or _likeliest(fitting)
        if not left:
            return min(fitting, key=_is_far_fetched)
        if len(left) > 1:
            raise InputError(f"its outputs can be read in {len(left)} ways{_offer(left)}")
        if _is_unasked(left[0]):
            raise InputError(
                f"its outputs look like those of {left[0].exporter.name}, but not for certain{_offer(left)}"
            )
        return left[0]

    def left(self) -> list[Reading]:
        """Every reading that the recipe allows and the file does not contradict, the likeliest first."""
        fitting = self._fitting(self._outputs)
        sound = [*_likeliest(fitting), *(one for one in fitting if not one.doubt)]
        return [one for index, one in enumerate(sound) if one.keys not in [other.keys for other in sound[:index]]]

    def advice(self) -> str:
        """The end of a message: the lines of the readings that fit, whatever the recipe says."""
        if left := self.unprompted():
            return _offer(left)
        if counts := " or ".join(map(str, self._class_counts())):
            return (
                f"; with {self._outputs.classes} classes, no reading fits, but one would with {counts}. Where ids have "
                'gaps, as COCO\'s do, give names as a table: {1 = "person", ...}'
            )
        return ". No reading that dalidet knows fits them; see docs/models.md" + (
            "" if "task" in self._outputs.metadata.entries else _NEEDS_METADATA
        )

    def unprompted(self) -> list[Reading]:
        """The likeliest readings if the recipe chose none, with any box format or activation if need be."""
        kept = self._outputs.settings.model_dump(include=self._outputs.settings.given - _READING_KEYS)
        for activation in (None, "sigmoid", "softmax"):
            outputs = replace(self._outputs, settings=OnnxSettings(**kept, activation=activation))
            for formats in ((), _ALL_FORMATS):
                left = _likeliest(self._fitting(outputs, formats))
                if left := [one for one in left if not activation or _suits_its_logits(one)]:
                    return left
        return []

    def _fitting(self, outputs: Readout, more_formats: Sequence[OutputBoxFormat] = ()) -> list[Reading]:
        """By their shapes, in the order of the tables."""
        settings = outputs.settings
        found = [(exporter, layout) for exporter in _exporters(settings) for layout in layouts_of(exporter, outputs)]
        if "classes" in settings.given and settings.head in (None, "boxes"):
            found = [(exporter, layout) for exporter, layout in found if layout.classes or len(layout.outputs) == 1]
        found = [pair for pair in found if pair[0].head == outputs.metadata.head] or found
        best = max((_fit(layout, outputs) for _, layout in found), default=None)
        return [
            Reading(exporter, replace(layout, box_format=box_format), outputs, self._answers_in)
            for exporter, layout in found
            if _fit(layout, outputs) == best
            for box_format in _formats(exporter, settings, more_formats)
        ]

    def _misfit(self) -> str:
        outputs, settings = self._outputs, self._outputs.settings
        shapes = "; ".join(f"the output {name} has shape {list(shape)}" for name, shape in outputs.shapes.items())
        if self.unprompted():
            keys = ", ".join(sorted(settings.given & _READING_KEYS))
            return f"{shapes}. That does not fit what the recipe says under {keys}"
        if outputs.batch > 1 and all(len(shape) < 3 for shape in outputs.shapes.values()):
            raise InputError(
                f"{shapes}, for all {outputs.batch} images of its fixed batch; export it with a batch of 1"
            )
        return shapes

    def _class_counts(self) -> Iterator[int]:
        """The numbers of class names with which the file could be read."""
        lengths = {length for shape in self._outputs.shapes.values() for length in shape[1:]}
        for count in sorted({length - more for length in lengths for more in (0, 4, 5) if 0 < length - more < 2000}):
            outputs = replace(self._outputs, class_names=dict.fromkeys(range(count), ""))
            if any(not one.doubt and one.places.rows > count for one in self._fitting(outputs)):
                yield count


def _exporters(settings: OnnxSettings) -> list[Exporter]:
    exporters = [one for one in (*KNOWN, *GENERAL) if settings.head in (None, one.head)]
    if not settings.row:
        return exporters
    holds = " ".join(settings.row)
    known = [one for one in exporters if one.holds == holds and (one in KNOWN or one.head != "boxes")]
    return [one for one in known if settings.head or one.head == "boxes"] + (
        [any_exporter(holds)] if settings.head in (None, "boxes") else []
    )


def _formats(exporter: Exporter, settings: OnnxSettings, more: Sequence[OutputBoxFormat]) -> list[OutputBoxFormat]:
    if exporter.coding == "distributions":
        return list(exporter.box_formats)
    if settings.box_format:
        return [settings.box_format]
    is_yolo_twin = exporter.head == "rt_detr"  # with another box format, nothing would set it apart
    return list(dict.fromkeys([*exporter.box_formats, *(() if is_yolo_twin else more)]))


def _fit(layout: Layout, outputs: Readout) -> tuple[bool, int, int]:
    """A layout is likelier if it reads the recipe's `output`, then if it explains more outputs, then by their names."""
    return layout.outputs == [outputs.settings.output], len(layout.outputs), name_fit(layout, outputs)


def _is_unasked(reading: Reading) -> bool:
    named = (reading.outputs.settings.head, reading.outputs.metadata.head)
    return reading.exporter.must_be_named and reading.exporter.head not in named


def _is_far_fetched(reading: Reading) -> bool:
    """For a message, the plainest reading is better than a rare form of it."""
    return _is_unasked(reading) or (reading.is_known and reading.exporter.head in ("yolo", "rt_detr"))


def _suits_its_logits(reading: Reading) -> bool:
    return (reading.places.activation == "softmax") == signs.has_background(reading.outputs, reading.places)


def _likeliest(fitting: Sequence[Reading]) -> list[Reading]:
    """Of those that the file does not contradict: the first known exporter's, or else one for each general form."""
    known = next((one.exporter for one in fitting if one.is_known and not one.doubt), None)
    rivals = [one for one in fitting if known in (None, one.exporter) and not one.doubt]
    firsts: dict[tuple[Exporter, Layout], Reading] = {}
    left: list[Reading] = []
    for reading in rivals:
        first = firsts.setdefault((reading.exporter, replace(reading.places, box_format="xyxy")), reading)
        is_new = reading.keys not in [one.keys for one in left]
        if is_new and (reading is first or _may_have_y_first(reading, first)):
            left.append(reading)
    return left


def _may_have_y_first(reading: Reading, first: Reading) -> bool:
    """A file with its channels last may be TensorFlow's. With a named head, boxes in pixels have x first."""
    is_twin = reading.places.box_format.replace("yxyx", "xyxy") == first.places.box_format
    is_open = layout_of(first.places.box_format)[1] or not reading.outputs.settings.head
    return is_twin and is_open and reading.outputs.inputs.channels_last and not first.axes_agree


def _offer(readings: Sequence[Reading]) -> str:
    blocks = textwrap.indent("\n\n".join(reading.lines() for reading in readings), "    ")
    if len(readings) == 1:
        return f". These lines under [onnx] in a recipe fit it:\n\n{blocks}"
    return f". Put one of these under [onnx] in a recipe, or let --check choose with labelled images:\n\n{blocks}"
