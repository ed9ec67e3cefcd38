"""The models that the serving benchmark runs, at full size. Those without trained weights get random ones."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false")
sys.path.insert(1, str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Model:
    kind: str  # yolo or transformers
    source: str  # an Ultralytics architecture, a model_type or a Hugging Face id
    trained: bool


MODELS = {
    "YOLOv8n": Model("yolo", "yolov8n", trained=True),
    "YOLO26n": Model("yolo", "yolo26n", trained=True),
    "YOLO11m": Model("yolo", "yolo11m", trained=False),
    "RT-DETRv2-R50": Model("transformers", "rt_detr_v2", trained=False),
    "D-FINE-X": Model("transformers", "d_fine", trained=False),
    "DETR-R50": Model("transformers", "facebook/detr-resnet-50", trained=True),
}

_CANVAS = (640, 640)
_NMS_SCORE, _SHOWN_SCORE = 0.001, 0.25
_THINNING_PHOTOS = 16

# The widths and depths of D-FINE's largest size.
_D_FINE_X = {"encoder_in_channels": [512, 1024, 2048], "encoder_hidden_dim": 384, "encoder_ffn_dim": 2048}
_D_FINE_X |= {"decoder_in_channels": [384] * 3, "decoder_n_points": [3, 6, 3]}
_HGNET_B5 = {"stem_channels": [3, 32, 64], "stage_in_channels": [64, 128, 512, 1024], "out_indices": [2, 3, 4]}
_HGNET_B5 |= {"stage_mid_channels": [64, 128, 256, 512], "stage_out_channels": [128, 512, 1024, 2048]}
_HGNET_B5 |= {"stage_num_blocks": [1, 2, 5, 2], "stage_numb_of_layers": [6] * 4, "hidden_sizes": [128, 512, 1024, 2048]}


def prepare(model: Model, weights: Path, folder: Path, photos: Sequence[Path] = ()) -> tuple[str, str]:
    """What `dalidet build --model` gets, and the same weights as their own library loads them.

    Random weights are made to find as many boxes in `photos` as the trained YOLOv8n does. A random YOLO is also damped,
    since it would magnify fp16's rounding more than `verify` allows.
    """
    from tests.support.models.yolo_models import export, random_yolo, trained_yolo

    folder.mkdir(parents=True, exist_ok=True)
    if model.kind == "yolo":
        file = weights / f"{model.source}.onnx"
        yolo = trained_yolo(file) if model.trained else random_yolo(model.source, 640, damping=3)
        if not model.trained:
            _thin_yolo(yolo.model.eval(), trained_yolo(weights / "yolov8n.onnx").model, photos[:_THINNING_PHOTOS])
        yolo.save(checkpoint := str(folder / f"{model.source}.pt"))
        return str(file if model.trained else export(yolo, folder / file.name)), checkpoint
    if model.trained:
        return model.source, model.source
    _save_random(model.source, folder / model.source, trained_yolo(weights / "yolov8n.onnx"), photos[:_THINNING_PHOTOS])
    return str(folder / model.source), str(folder / model.source)


def _thin_yolo(random: Any, trained: Any, photos: Sequence[Path]) -> None:
    """By the boxes that go to NMS, and by those of them that score enough to be shown."""
    canvases = [to_tensor(ImageOps.pad(_rgb(photo), _CANVAS, color=(114,) * 3))[None] for photo in photos]

    def best_logits(model: Any) -> torch.Tensor:
        return torch.cat([model(canvas)[0][0, 4:].amax(0) for canvas in canvases]).logit(1e-7)

    with torch.no_grad():
        wanted, layers = best_logits(trained).sigmoid(), random.model[-1].cv3
        to_nms, shown = (int((wanted > score).sum()) for score in (_NMS_SCORE, _SHOWN_SCORE))
        logits = best_logits(random)
        spread = logits.topk(to_nms).values[-1] - logits.median()
        for scores in layers:  # with a wider spread, most scores would sink below float32's rounding
            scores[-1].weight /= spread.clamp(min=1)
        logits = best_logits(random)
        ranked = logits.topk(to_nms).values
        gain = torch.tensor([_NMS_SCORE, _SHOWN_SCORE]).logit().diff().item() / (ranked[shown - 1] - ranked[-1])
        shift = _shift_for(gain * logits, to_nms, _NMS_SCORE)
        for scores in layers:
            scores[-1].weight *= gain
            scores[-1].bias.mul_(gain).add_(shift)


def _thin_transformer(random: Any, trained: Any, photos: Sequence[Path]) -> None:
    """By the boxes that are shown and tracked."""
    count = sum(len(trained.predict(_rgb(photo), conf=_SHOWN_SCORE, device="cpu")[0]) for photo in photos)
    with torch.no_grad():
        logits = torch.cat([random(to_tensor(_rgb(photo).resize(_CANVAS))[None]).logits.flatten() for photo in photos])
        shift = _shift_for(logits, count, _SHOWN_SCORE)
        for scores in random.class_embed:
            scores.bias += shift


def _shift_for(logits: torch.Tensor, count: int, score: float) -> torch.Tensor:
    """What to add to `logits` so that `count` of them reach `score`."""
    return torch.tensor(score).logit() - logits.topk(count).values[-1]


def _rgb(photo: Path) -> Image.Image:
    return Image.open(photo).convert("RGB")


def _save_random(model_type: str, folder: Path, trained: Any, photos: Sequence[Path]) -> None:
    import transformers

    from dalidet.data.classes import COCO_80
    from tests.support.models.detectors import calibrate

    torch.manual_seed(0)
    sizes = _D_FINE_X | {"backbone_config": transformers.HGNetV2Config(**_HGNET_B5)} if model_type == "d_fine" else {}
    config = transformers.AutoConfig.for_model(model_type, id2label=COCO_80, **sizes)
    model = calibrate(transformers.AutoModelForObjectDetection.from_config(config).eval(), _CANVAS)
    _thin_transformer(model, trained, photos)
    model.save_pretrained(folder)
    transformers.RTDetrImageProcessor().save_pretrained(folder)
