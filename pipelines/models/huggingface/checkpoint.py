"""A checkpoint's files: its weights, its class names and how it expects its images."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalidet.builds.card import Card, EdgeRule, Preprocessing
from dalidet.errors import InputError
from dalidet.hub import hash_weights, locate
from dalidet.pipelines.ensembles.tensors import DETECTOR_INPUTS, detector_outputs
from dalidet.pipelines.models import ModelSource, in_whole_cells
from dalidet.pipelines.models.huggingface.families import Family, family_of
from dalidet.pipelines.models.huggingface.network import trace
from dalidet.pipelines.recipe import Recipe
from dalidet.pipelines.tracing import without_stack_traces

_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ModelSource):
    folder: Path
    family: Family

    def program(self, card: Card) -> torch.export.ExportedProgram:
        return trace(self.folder, self.family, card)

    def save_onnx(self, card: Card, path: Path) -> None:
        for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
            logging.getLogger(chatty).setLevel(logging.ERROR)
        names = {"input_names": DETECTOR_INPUTS, "output_names": detector_outputs(card)}
        with without_stack_traces():
            exported = torch.onnx.export(self.program(card), **names, opset_version=18, verbose=False)  # type: ignore[arg-type]
        assert exported
        for node in exported.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        exported.save(path, external_data=False)


def open_checkpoint(recipe: Recipe) -> Checkpoint:
    from transformers import AutoConfig, AutoImageProcessor

    if recipe.onnx:
        raise InputError(f"the recipe has an [onnx] table, but {recipe.model} is not an .onnx file")
    source, folder = locate(recipe.model)
    for needed, holders in (("model", ["config"]), ("image processor", ["preprocessor_config", "processor_config"])):
        if not any((folder / f"{name}.json").exists() for name in holders):
            raise InputError(f"{source} has no {holders[0]}.json; call save_pretrained on the {needed} too")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        family = family_of(config.model_type)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the checkpoint {recipe.model}: {str(error).splitlines()[0]}") from None
    names = {int(index): name for index, name in sorted(config.id2label.items()) if name != "N/A"}
    own = Preprocessing(**_sizing(processor, family), **_normalisation(processor), antialias=_antialiases(processor))
    if family.window_step:
        _check_windows(recipe.canvas or own.canvas_hw, family.window_step(config), config.model_type)
    preprocessing = _with_box_frame(_preprocessing(recipe, own, family), recipe, own, processor, family)
    return Checkpoint(
        name=source,
        weights_sha256=hash_weights(folder),
        class_names=names,
        max_detections=family.top_k or _queries(config),
        finds_more=family.top_k is not None,
        preprocessing=preprocessing,
        libraries=("onnx", "torch", "transformers"),
        definition=(folder / "config.json").read_bytes().hex(),
        masks_padding=family.masked and not (own.canvas_hw or family.window_step or preprocessing.boxes_relative_to),
        folder=folder,
        family=family,
    )


def _preprocessing(recipe: Recipe, own: Preprocessing, family: Family) -> Preprocessing:
    """The processor's own, on the canvas that the recipe chooses or that batching needs."""
    if recipe.resize == "checkpoint":
        if recipe.canvas:
            raise InputError("resize = checkpoint takes its sizes from the checkpoint; leave out the canvas")
        return own
    if own.canvas_hw and recipe.canvas in (None, own.canvas_hw) and recipe.resize in (None, own.resize):
        return own
    if not recipe.resize and not recipe.canvas:
        if not family.masked:  # padding that it has not seen in training would change its answers
            return own
        canvas_hw = in_whole_cells(own.largest_hw())
        return own.model_copy(update={"resize": "letterbox", "canvas_hw": canvas_hw, "hides_padding": True})
    canvas_hw = recipe.canvas or own.canvas_hw or own.fit_hw or _canvas_for_edges(own)
    resize = recipe.resize or (own.resize if own.canvas_hw else "letterbox")
    return own.model_copy(update={"resize": resize, "canvas_hw": canvas_hw, "edges": None, "fit_hw": None})


def _with_box_frame(
    settings: Preprocessing, recipe: Recipe, own: Preprocessing, processor: Any, family: Family
) -> Preprocessing:
    """A processor with a `pad_size` rescales the labels that it converts, so its model learns boxes on the canvas."""
    pads_labels = own.resize == "letterbox" and processor.do_convert_annotations
    frame = recipe.boxes_relative_to or ("canvas" if pads_labels else family.usual_box_frame)
    if frame == family.usual_box_frame:
        return settings
    if frame == "canvas" and not (own.canvas_hw or recipe.canvas):
        raise InputError("boxes_relative_to = canvas needs the canvas that the model was trained on; set the canvas")
    # With its padding masked, the model cannot tell that the image takes up another share of the canvas.
    if frame == "canvas" and own.resize == "letterbox" and not _is_to_scale(settings, own):
        height, width = own.largest_hw()
        raise InputError(
            f"the model learned its boxes on images padded to {height}x{width}, and would misplace them on this "
            "canvas; leave out canvas and resize, or set boxes_relative_to = image if it learned them on the image"
        )
    return settings.model_copy(update={"boxes_relative_to": frame})


def _is_to_scale(settings: Preprocessing, own: Preprocessing) -> bool:
    """Whether every image covers the same share of both canvases."""
    if settings == own:
        return True
    (height, width), (own_height, own_width) = settings.largest_hw(), own.largest_hw()
    fills_canvas = own.fit_hw == own.canvas_hw
    return settings.resize == "letterbox" and fills_canvas and height * own_width == width * own_height


def _queries(config: Any) -> int:
    return int(config.num_detection_tokens if config.model_type == "yolos" else config.num_queries)


def _check_windows(canvas_hw: tuple[int, int] | None, step: int, model_type: str) -> None:
    if canvas_hw is None or canvas_hw[0] % step or canvas_hw[1] % step:
        found = f"not {canvas_hw[0]}x{canvas_hw[1]}" if canvas_hw else "and its image processor has no fixed size"
        raise InputError(
            f"this {model_type} model takes only sides that are multiples of {step}, {found}; "
            "set the canvas to the size that it was trained at"
        )


def _canvas_for_edges(own: Preprocessing) -> tuple[int, int]:
    """A square that shows a 4:3 photo at nearly the checkpoint's own scale: 1024 for DETR's 800 to 1333."""
    assert own.edges
    side = max(32, int(min(own.edges.shortest * 4 / 3, own.edges.longest)))
    step = 64 if 256 <= side < own.edges.longest else 32
    return (side // step * step,) * 2


def _sizing(processor: Any, family: Family) -> dict[str, Any]:
    size, padded = processor.size, processor.pad_size if processor.do_pad else None
    canvas_hw = (padded["height"], padded["width"]) if padded else None
    rule: dict[str, Any] = {"resize": "letterbox" if canvas_hw else "checkpoint", "canvas_hw": canvas_hw}
    rule["interpolation"] = _INTERPOLATIONS.get(int(processor.resample))
    if processor.do_resize and rule["interpolation"]:
        if longest := size.get("longest_edge"):  # Table Transformer v1.1 gives no other
            shortest = size.get("shortest_edge") or longest
            edges = EdgeRule(shortest=shortest, longest=longest, multiple=family.size_multiple)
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


def _antialiases(processor: Any) -> bool:
    """No setting tells: RF-DETR's processor does in some versions. A resize that does not misses these thin lines."""
    lines = np.zeros((256, 256, 3), np.uint8)
    lines[:, ::8] = 255
    options = {"size": {"height": 32, "width": 32}, "do_normalize": False, "do_pad": False, "return_tensors": "pt"}
    return bool(processor(images=Image.fromarray(lines), **options)["pixel_values"].any())


def _normalisation(processor: Any) -> dict[str, Any]:
    full_scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {key: (np.full(3, value) / full_scale).round(12).tolist() for key, value in (("mean", mean), ("std", std))}
