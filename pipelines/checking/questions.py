"""What a file leaves open, and the values that are tried for each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dalidet.boxes import OutputBoxFormat
from dalidet.builds.card import Preprocessing, Triple
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads.choice import Chooser
from dalidet.pipelines.models.onnx.heads.reading import Reading
from dalidet.pipelines.recipe import Recipe, toml_value


class Scale(NamedTuple):
    """Of red, green and blue, whatever the order of the channels."""

    mean: Triple
    std: Triple


_LEVELS = Scale((0.0, 0.0, 0.0), (1 / 255,) * 3)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_SCALES = {
    Scale((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)): "values from 0 to 1",
    _LEVELS: "values from 0 to 255",
    Scale((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)): "values from -1 to 1",
    Scale(_IMAGENET_MEAN, (0.229, 0.224, 0.225)): "ImageNet's mean and std",
    Scale(_IMAGENET_MEAN, _LEVELS.std): "values from 0 to 255 less ImageNet's mean",
}
_OTHER_AXES: dict[OutputBoxFormat, OutputBoxFormat] = {"xyxy": "yxyx", "xyxy_normalised": "yxyx_normalised"}
_OTHER_AXES |= {swapped: plain for plain, swapped in _OTHER_AXES.items()}


@dataclass(frozen=True)
class Setting:
    """A value for each question."""

    reading: Reading
    channels: str
    scale: Scale
    resize: str
    centred: bool
    pad_level: int | None
    antialias: bool

    def pixel_keys(self) -> dict[str, Any]:
        """Those under [onnx] that have an effect."""
        order = -1 if self.channels == "bgr" else 1
        keys: dict[str, Any] = {} if self.reading.outputs.inputs.is_grey else {"channels": self.channels}
        keys |= {"mean": self.scale.mean[::order], "std": self.scale.std[::order], "antialias": self.antialias}
        if self.resize == "letterbox":
            keys |= {"centred": self.centred} | ({} if self.pad_level is None else {"pad_level": self.pad_level})
        return keys

    def with_value(self, question: "Question", value: Any) -> "Setting":
        return replace(self, **{question.name: value})


@dataclass(frozen=True)
class Question:
    name: str  # a field of `Setting`
    values: list[Any]  # the first is the recipe's, or else the usual one
    allowed: list[Any]  # by the recipe
    is_known: bool  # whether the first value is more than a guess
    # The lead, in standard errors, at which one value is clearly better. Wrong colours always cost something, so a
    # small lead shows the right ones. Many a model does not mind another resize, and a small lead is then luck.
    clear_lead: float = 1.65
    is_detail: bool = False  # it matters little, so it changes only on a clear lead, and a tie is not reported

    def describe(self, value: Any) -> str:
        if isinstance(value, Scale):
            return _SCALES.get(value) or f"mean {np.round(value.mean, 3)} and std {np.round(value.std, 3)}"
        keys: Mapping[str, Any] = value.keys if isinstance(value, Reading) else {self.name: value}
        return ", ".join(f"no {key}" if one is None else f"{key} = {toml_value(one)}" for key, one in keys.items())


def questions_of(chooser: Chooser, recipe: Recipe) -> list[Question]:
    """In the order in which they are settled."""
    allowed, is_known = _allowed_readings(chooser)
    first = allowed[0]
    inputs, exporter, given = first.outputs.inputs, first.exporter, first.outputs.settings.given
    resize = recipe.resize or ("letterbox" if given & {"centred", "pad_level"} else None)
    if resize == "checkpoint":
        raise InputError("an ONNX file has no sizes of its own; set resize to letterbox or stretch, or leave it out")
    usual = first.preprocessing(resize or str(exporter.preprocessing.get("resize", "stretch")))

    def question(name: str, own: Any, others: list[Any], *, is_given: bool, is_known: bool, **more: Any) -> Question:
        values = [own, *(value for value in others if value != own)]
        return Question(name, values, values[:1] if is_given else values, is_known or is_given, **more)

    def detail(name: str, *others: Any) -> Question:
        options = {"clear_lead": 3.0, "is_detail": True}
        return question(name, getattr(usual, name), [*others], is_given=name in given, is_known=True, **options)

    own_scale, knows_colours = _scale_of(usual), is_known and exporter.fixes_colours
    knows_resize = is_known and "resize" in exporter.preprocessing
    scales = [_LEVELS] if inputs.dtype == np.uint8 else [one for one in _SCALES if not _are_alike(one, own_scale)]
    scales = [one for one in scales if not inputs.is_grey or len(set(one.mean)) == 1]
    orders = [] if inputs.is_grey else ["rgb", "bgr"]
    rivals = [] if first.outputs.metadata.head and not given & {"head", "box_format"} else chooser.unprompted()
    return [
        Question("reading", _distinct([*allowed, *_with_other_axes(rivals + allowed)]), allowed, is_known),
        question(
            "resize",
            usual.resize,
            ["stretch", "letterbox"],
            is_given=bool(resize),
            is_known=knows_resize,
            clear_lead=2.3,
        ),
        detail("centred", True, False),
        detail("pad_level", 114, 0),
        detail("antialias", True, False),
        question("scale", own_scale, scales, is_given=bool(given & {"mean", "std"}), is_known=knows_colours),
        question("channels", usual.channels, orders, is_given="channels" in given, is_known=knows_colours),
    ]


def _allowed_readings(chooser: Chooser) -> tuple[list[Reading], bool]:
    """The likeliest first, and whether a build would take it unasked. Labels overrule what test pictures suggest."""
    readings, is_known = chooser.left(), False
    try:
        readings, is_known = [chooser.choose(), *readings], True
    except InputError:
        if not readings:
            raise
    return _distinct(readings if readings[0].outputs.settings.box_format else _with_other_axes(readings)), is_known


def _with_other_axes(readings: list[Reading]) -> list[Reading]:
    swapped = [
        replace(one, places=replace(one.places, box_format=_OTHER_AXES[one.places.box_format]))
        for one in readings
        if one.places.box_format in _OTHER_AXES and not one.places.coding
    ]
    return readings + swapped


def _distinct(readings: list[Reading]) -> list[Reading]:
    """Those that differ only in their usual pixels are one here."""
    firsts: dict[object, Reading] = {}
    for reading in readings:
        firsts.setdefault(reading.places, reading)
    return list(firsts.values())


def _scale_of(settings: Preprocessing) -> Scale:
    mean, std = settings.mean, settings.std
    return Scale(mean[::-1], std[::-1]) if settings.channels == "bgr" else Scale(mean, std)


def _are_alike(first: Scale, second: Scale) -> bool:
    return bool(np.allclose(first.mean, second.mean, atol=0.01) and np.allclose(first.std, second.std, rtol=0.03))
