"""The model that a recipe names: its weights, its class names and how it expects its images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dalidet.card import EdgeRule, Preprocessing
from dalidet.errors import InputError
from dalidet.hub import hash_weights, locate
from dalidet.pipelines.families import Family, family_of
from dalidet.pipelines.onnx_models.inspection import OnnxFile, open_onnx
from dalidet.pipelines.recipe import Recipe, is_onnx

_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True)
class Checkpoint:
    source: str  # a Hugging Face id, or an absolute path
    path: Path
    weights_sha256: str
    class_names: dict[int, str]
    preprocessing: Preprocessing
    kind: Family | OnnxFile


def open_checkpoint(recipe: Recipe) -> Checkpoint:
    if is_onnx(recipe.model):
        path = Path(recipe.model).expanduser().resolve()
        file = open_onnx(path, recipe)
        return Checkpoint(str(path), path, file.sha256, file.class_names, file.preprocessing, file)
    if recipe.onnx:
        raise InputError(f"the recipe has an [onnx] table, but {recipe.model} is no .onnx file")
    return _open_pretrained(recipe.model)


def _open_pretrained(model: str) -> Checkpoint:
    from transformers import AutoConfig, AutoImageProcessor

    source, folder = locate(model)
    for needed, holders in (("model", ["config"]), ("image processor", ["preprocessor_config", "processor_config"])):
        if not any((folder / f"{name}.json").exists() for name in holders):
            raise InputError(f"{source} has no {holders[0]}.json; call save_pretrained on the {needed} too")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        family = family_of(config.model_type)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the checkpoint {model}: {str(error).splitlines()[0]}") from None
    names = {int(index): name for index, name in sorted(config.id2label.items()) if name != "N/A"}
    settings = Preprocessing(**_sizing(processor, family), **_normalisation(processor))
    return Checkpoint(source, folder, hash_weights(folder), names, settings, family)


def _sizing(processor: Any, family: Family) -> dict[str, Any]:
    size, padded = processor.size, processor.pad_size if processor.do_pad else None
    canvas_hw = (padded["height"], padded["width"]) if padded else None
    rule: dict[str, Any] = {"resize": "letterbox" if canvas_hw else "checkpoint", "canvas_hw": canvas_hw}
    rule["interpolation"] = _INTERPOLATIONS.get(int(processor.resample))
    if processor.do_resize and rule["interpolation"]:
        if size.get("shortest_edge") and size.get("longest_edge"):
            edges = EdgeRule(
                shortest=size["shortest_edge"], longest=size["longest_edge"], multiple=family.size_multiple
            )
            if edges.longest <= min(canvas_hw or [edges.longest]):
                return rule | {"edges": edges}
        elif size.get("max_height") and size.get("max_width"):
            fit_hw = (size["max_height"], size["max_width"])
            if np.less_equal(fit_hw, canvas_hw or fit_hw).all():
                return rule | {"fit_hw": fit_hw, "rounding": "down"}
        elif canvas_hw in (None, fixed_hw := (size.get("height"), size.get("width"))) and all(fixed_hw):
            return rule | {"resize": "stretch", "canvas_hw": fixed_hw}
    raise InputError(
        f"the checkpoint's image processor has do_resize {processor.do_resize}, resample {int(processor.resample)}, "
        f"size {dict(size)} and pad_size {canvas_hw}; dalidet needs a bilinear or bicubic resize that fits the padding"
    )


def _normalisation(processor: Any) -> dict[str, Any]:
    full_scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {key: (np.full(3, value) / full_scale).round(12).tolist() for key, value in (("mean", mean), ("std", std))}
