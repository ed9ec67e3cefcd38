"""The models that the serving benchmark runs, at full size. Those without trained weights get random ones."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

_MIN_SCORE = 0.001  # from which a box goes to NMS

# The widths and depths of D-FINE's largest size.
_D_FINE_X = {"encoder_in_channels": [512, 1024, 2048], "encoder_hidden_dim": 384, "encoder_ffn_dim": 2048}
_D_FINE_X |= {"decoder_in_channels": [384] * 3, "decoder_n_points": [3, 6, 3]}
_HGNET_B5 = {"stem_channels": [3, 32, 64], "stage_in_channels": [64, 128, 512, 1024], "out_indices": [2, 3, 4]}
_HGNET_B5 |= {"stage_mid_channels": [64, 128, 256, 512], "stage_out_channels": [128, 512, 1024, 2048]}
_HGNET_B5 |= {"stage_num_blocks": [1, 2, 5, 2], "stage_numb_of_layers": [6] * 4, "hidden_sizes": [128, 512, 1024, 2048]}


def prepare(model: Model, weights: Path, folder: Path) -> tuple[str, str]:
    """What `dalidet build --model` gets, and the same weights as their own library loads them."""
    folder.mkdir(parents=True, exist_ok=True)
    if model.kind == "yolo":
        from tests.support.models.yolo_models import export, random_yolo, trained_yolo

        file = weights / f"{model.source}.onnx"
        yolo = trained_yolo(file) if model.trained else random_yolo(model.source, 640)
        if not model.trained:
            _thin_out(yolo.model, trained_yolo(weights / "yolov8n.onnx").model)
        yolo.save(checkpoint := str(folder / f"{model.source}.pt"))
        return str(file if model.trained else export(yolo, folder / file.name)), checkpoint
    if model.trained:
        return model.source, model.source
    _save_random(model.source, folder / model.source)
    return str(folder / model.source), str(folder / model.source)


def _thin_out(random: Any, trained: Any) -> None:
    """Moves the scores of a random YOLO until its NMS gets as many boxes from two photos as a trained one's does."""
    import torch
    from PIL import Image
    from torchvision.transforms.functional import to_tensor

    from tests.support.models.yolo_models import PHOTOS

    pixels = torch.stack([to_tensor(Image.open(photo).resize((640, 640))) for photo in PHOTOS])
    with torch.no_grad():
        ours, theirs = (one.eval()(pixels)[0][:, 4:].amax(1).flatten().logit() for one in (random, trained))
        least = torch.tensor(_MIN_SCORE).logit()
        shift = least - ours.topk(int((theirs > least).sum())).values[-1]
        for scores in random.model[-1].cv3:
            scores[-1].bias += shift


def _save_random(model_type: str, folder: Path) -> None:
    import torch
    import transformers

    from dalidet.data.classes import COCO_80
    from tests.support.models.detectors import calibrate

    torch.manual_seed(0)
    sizes = _D_FINE_X | {"backbone_config": transformers.HGNetV2Config(**_HGNET_B5)} if model_type == "d_fine" else {}
    config = transformers.AutoConfig.for_model(model_type, id2label=COCO_80, **sizes)
    calibrate(transformers.AutoModelForObjectDetection.from_config(config).eval(), (640, 640)).save_pretrained(folder)
    transformers.RTDetrImageProcessor().save_pretrained(folder)
