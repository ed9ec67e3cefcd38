"""One way to read a file: an exporter's form laid over its outputs, and what its answers say of that."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dalidet.boxes import layout_of
from dalidet.builds.card import OnnxSettings, Preprocessing
from dalidet.pipelines.models.onnx.heads import Layout, Readout, doubts, signs
from dalidet.pipelines.models.onnx.heads.exporters import GENERAL, KNOWN, Exporter
from dalidet.pipelines.models.onnx.heads.in_numpy import values_at
from dalidet.pipelines.models.onnx.probes import Answers

_CHOOSING = frozenset({"TopK", "NonZero"})


@dataclass(frozen=True, eq=False)
class Reading:
    exporter: Exporter
    places: Layout  # with each box under its best class
    outputs: Readout
    answers_in: Callable[[Preprocessing], Answers]

    @property
    def is_known(self) -> bool:
        """Whether the file has its exporter's own sign."""
        return self.exporter in KNOWN

    @property
    def colours(self) -> Preprocessing:
        """Only the channels, mean and std of the preprocessing."""
        chosen = self.preprocessing()
        return Preprocessing(resize="stretch", **chosen.model_dump(include={"canvas_hw", "channels", "mean", "std"}))

    def preprocessing(self, resize: str = "stretch") -> Preprocessing:
        usual, inputs = dict(self.exporter.preprocessing), self.outputs.inputs
        if inputs.is_grey:
            usual |= {key: (np.mean(np.array(usual[key])),) * 3 for key in ("mean", "std") if key in usual}
            usual |= {"channels": "rgb"}
        if inputs.dtype == np.uint8:
            usual |= {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
        chosen = self.outputs.settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
        return Preprocessing.model_validate(usual | chosen | {"resize": resize, "canvas_hw": inputs.canvas_hw})

    @property
    def answers(self) -> Answers:
        return self.answers_in(self.colours)

    @functools.cached_property
    def axes_agree(self) -> bool | None:
        if self.outputs.metadata.head and not self.outputs.settings.box_format:
            return True
        return doubts.axes_agree(self.places, self.outputs.canvas_hw, self.answers.plain, self.answers.mirrored)

    @functools.cached_property
    def doubt(self) -> str | None:
        """Why the file's behaviour contradicts it."""
        doubt = doubts.doubt_of(self.places, self.outputs, self.answers.plain) or self._misread_logits()
        if doubt or self.axes_agree:
            return doubt
        origin = doubts.misread_origin(self.places, self.outputs.canvas_hw, self.answers.plain, self.answers.mirrored)
        return origin or (doubts.SWAPPED_AXES if self.axes_agree is False else None)

    @property
    def misreading(self) -> str | None:
        return self.doubt and f"read as {self.exporter.name} with {self.places.box_format} boxes, {self.doubt}"

    def _misread_logits(self) -> str | None:
        is_stated = self.outputs.settings.activation or "activation" in self.exporter.settings
        if is_stated or self.places.activation != "sigmoid" or self.places.classes:
            return None
        return doubts.HAS_BACKGROUND if signs.has_background(self.outputs, self.places) else None

    @functools.cached_property
    def has_heaps(self) -> bool:
        return doubts.has_heaps(self.places, self.outputs.canvas_hw, self.answers.plain)

    @functools.cached_property
    def needs_nms(self) -> bool:
        """As the recipe or the exporter says. Otherwise it does, unless something shows that its boxes are chosen."""
        outputs, layout = self.outputs, self.places
        for stated in (outputs.settings.nms, self.exporter.nms):
            if stated is not None:
                return stated
        if signs.has_nms(outputs) or outputs.metadata.head or signs.has_queries(outputs, layout):
            return False
        if self.has_heaps or (signs.is_dense(outputs, layout) and not self._is_ranked()):
            return True
        has_last_step = outputs.operators & _CHOOSING or layout.count or (layout.classes and outputs.inputs.further)
        return not (has_last_step or self.exporter.head == "detr" or "imgsz" in outputs.metadata.entries)

    def _is_ranked(self) -> bool:
        scores = values_at(self.places.scores, self.places, self.answers.plain[0])
        return bool(self.places.classes and (np.diff(scores[:, 0]) <= 0).all() and scores.any())

    @property
    def rows_may_vary(self) -> bool:
        """With the image, so that no run shows how many there can be."""
        has_own_nms = signs.has_nms(self.outputs) and not self.outputs.metadata.head
        return bool(self.places.classes) and (self.exporter.head == "boxes" or has_own_nms)

    @functools.cached_property
    def layout(self) -> Layout:
        if self.places.classes:
            return self.places
        if self.needs_nms:
            return replace(self.places, pairs=self.exporter.val_pairs if self.settings.val else 0)
        # A sigmoid DETR may give a box several classes, and keeps as many pairs as it has queries.
        has_pairs = self.exporter.head == "detr" and self.places.activation == "sigmoid"
        return replace(self.places, pairs=self.places.rows if has_pairs else 0)

    @functools.cached_property
    def settings(self) -> OnnxSettings:
        """The recipe's, with all that it left open settled."""
        given = self.outputs.settings
        settled = {key: value for key, value in self.exporter.settings.items() if key not in given.given} | self.keys
        if len(self.places.outputs) == 1:
            settled["output"] = self.places.outputs[0]
        return given.model_copy(update=settled)

    @functools.cached_property
    def keys(self) -> dict[str, Any]:
        """The keys under [onnx] that choose it."""
        exporter, layout = self.exporter, self.places
        keys: dict[str, Any] = {"head": exporter.head}
        if len(layout.outputs) == 1 and exporter.head == "boxes":
            keys["row"] = tuple(exporter.holds.split())
        elif len(layout.outputs) > 1 and not layout.coding:
            places = {"boxes": layout.boxes, "scores": layout.scores, "classes": layout.classes}
            keys |= {key: place[0].output for key, place in places.items() if place and not place[0].start}
        if layout.count:
            keys["count"] = layout.count
        usual = next(one for one in GENERAL if one.head == exporter.head)
        if usual.box_formats != (layout.box_format,):
            keys["box_format"] = layout.box_format
        if layout.activation:
            keys["activation"] = layout.activation
        if self.needs_nms and not exporter.nms:
            keys["nms"] = True
        return keys

    def lines(self) -> str:
        """For a recipe."""
        pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in self.keys.items())
        return "\n".join([f"# {self.summary()}", *pairs])

    def summary(self) -> str:
        colours = self.colours
        low, high = ((level - colours.mean[0]) / colours.std[0] for level in (0, 1))
        channels = "grey" if self.outputs.inputs.is_grey else colours.channels.upper()
        axes = ", y before x" if layout_of(self.places.box_format)[0] == "yxyx" else ""
        return f"{self.exporter.name}{axes}, for {channels} from {low:.3g} to {high:.3g}"
