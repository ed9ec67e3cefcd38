"""What mends a fault that `verify` found. Where a setting is the cause, that is lines of the recipe."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from dalidet.builds.card import Card
from dalidet.client.metrics.verdicts.verdict import StageFault
from dalidet.client.verification.references.reference import Reference

SET_THIS = "to mend it, put this in the recipe (the file of dalidet build --recipe), and build again:"

_BUILD_AGAIN = (
    "the recipe does not explain this. Build again into an empty folder, in case the repository's files were changed, "
    "and check that --reference names the model that is served"
)
_ONNX_KEYS = ("channels", "mean", "std", "antialias", "pad_level")  # a checkpoint's come from its image processor
_SMOOTHED = 0.35  # of noise's spread is left at most, once it is shrunk to an eighth with antialiasing


def recipe_lines(**settings: Any) -> str:
    """The settings as TOML, each in its table."""
    lines = {key: f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()}
    of_onnx = [lines.pop(key) for key in _ONNX_KEYS if key in lines]
    return "\n".join([*lines.values(), *(["[onnx]"] if of_onnx else []), *of_onnx])


def with_remedy(fault: StageFault, card: Card, reference: Reference) -> StageFault:
    """Gives a remedy to a fault of the stages that has none yet."""
    if fault.remedy:
        return fault
    if fault.stage in ("resize", "normalisation") and (changes := _changes_to_pixels(card, reference)):
        if card.onnx or changes.keys() == {"resize"}:
            return replace(fault, remedy=SET_THIS, recipe=recipe_lines(**changes))
        remedy = f"the two checkpoints' image processors differ in {' and '.join(changes)}. Build from the reference"
        return replace(fault, remedy=remedy)
    if fault.stage == "decoding":
        return replace(
            fault, remedy="look at the two inputs in the report, and save such files again as plain JPEG or PNG"
        )
    if fault.stage == "network" and card.weights_sha256 != reference.origin.weights_sha256:
        remedy = (
            "the server was built from other files than the reference. Build from the reference, or name the right one"
        )
        return replace(fault, remedy=f"{remedy} with --reference")
    if fault.stage == "network" and card.precision != "fp32":
        remedy = "fp16 may be too coarse for this model. Put this in the recipe, or give --precision, and build again:"
        return replace(fault, remedy=remedy, recipe=recipe_lines(precision="fp32"))
    if fault.stage == "classes" and card.class_names != reference.class_names:
        return replace(fault, remedy="the build's class names are not the reference's. Check names in the recipe")
    if card.onnx and (
        given := sorted(card.recipe.get("onnx", {}).keys() & {"head", "box_format", "activation", "row"})
    ):
        return replace(fault, remedy=f"check {' and '.join(given)} under [onnx] in the recipe, or leave that out")
    return replace(fault, remedy=_BUILD_AGAIN)


def _changes_to_pixels(card: Card, reference: Reference) -> dict[str, Any]:
    """The settings in which the build is not the reference, with the reference's values. All are given, since one
    wrong setting hides the next.
    """
    built = card.preprocessing.model_dump()
    if built["resize"] == "checkpoint":
        built["resize"] = "letterbox"
    tolerances = {"mean": 1e-3, "std": 1e-3, "pad_level": 0}

    def differs(key: str, value: Any) -> bool:
        if key in tolerances and built[key] is not None:
            return not np.allclose(built[key], value, rtol=tolerances[key], atol=tolerances[key] / 10)
        return bool(built[key] != value)

    return {key: value for key, value in settings_of(reference).items() if differs(key, value)}


def settings_of(reference: Reference) -> dict[str, Any]:
    """A reference's preprocessing in the recipe's words, found by trying it on plain pictures."""
    black, white, red = (
        reference.pixels_at(Image.new("RGB", (8, 8), name), (8, 8))[:, 0, 0].astype(float)
        for name in ("black", "white", "red")
    )
    std = 1 / (white - black)
    wide, tall = (reference.prepare(Image.new("RGB", size)) for size in ((300, 200), (200, 300)))
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    spread = reference.pixels_at(Image.fromarray(noise), (32, 32))[0].std() * std[0] * 255 / noise.std()
    settings = {
        "resize": "stretch" if wide.content_hw == tall.content_hw else "letterbox",
        "channels": "rgb" if np.argmax((red - black) * std) == 0 else "bgr",
        "mean": [round(float(one), 5) + 0.0 for one in -black * std],  # adding 0 turns -0.0 into 0.0
        "std": [float(f"{one:.5g}") for one in std],
        "antialias": bool(spread < _SMOOTHED),
    }
    levels = np.round(255 * (reference.padding - black) * std).astype(int)
    is_grey = len(set(levels.tolist())) == 1 and (reference.padding.any() or not black.any())
    return settings | ({"pad_level": int(levels[0])} if settings["resize"] == "letterbox" and is_grey else {})
