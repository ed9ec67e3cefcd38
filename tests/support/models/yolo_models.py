"""Models and exports made by Ultralytics itself."""

import ast
import os
import shutil
import warnings
from pathlib import Path

os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false")

import onnx
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

PHOTOS = sorted((Path(__file__).parents[3] / "pipelines/models/onnx/photos").glob("*.jpg"))
_open = Image.open

import ultralytics.utils.nms  # noqa: E402

Image.open = _open  # Ultralytics replaces it with one that installs packages


def random_yolo(architecture, side=96, classes=None, damping=1):
    """Its batch norms are fitted to real photos, so that the answer depends on the image, and some scores are high."""
    torch.manual_seed(0)
    yolo = (ultralytics.RTDETR if "rtdetr" in architecture else ultralytics.YOLO)(f"{architecture}.yaml")
    if classes:
        arguments, yolo.model = yolo.model.args, type(yolo.model)(yolo.model.yaml, nc=classes, verbose=False)
        yolo.model.args, yolo.model.task = arguments, yolo.task
    pixels = torch.stack([to_tensor(Image.open(photo).resize((side, side))) for photo in PHOTOS])

    def fit(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        floor = damping * inputs[0].var()  # so that no channel magnifies rounding
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + floor)

    norms = [module for module in yolo.model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    with torch.no_grad():
        yolo.model.eval()(torch.cat([pixels, pixels.flip(2, 3)]))
        for name, bias in yolo.model.named_parameters():
            if "cv3" in name and name.endswith(".2.bias") and ".cv3." not in name[: name.index("cv3")]:
                bias.normal_(-4, 1)
    for hook in hooks:
        hook.remove()
    return yolo


def trained_yolo(path):
    """The weights of an ONNX export, back in their architecture."""
    file, yolo = onnx.load(path), ultralytics.YOLO(f"{Path(path).stem}.yaml")
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    if metadata["end2end"] == "True":
        yolo.model.end2end = True
    model = yolo.model.eval().fuse(verbose=False)
    weights = {one.name: torch.tensor(onnx.numpy_helper.to_array(one)) for one in file.graph.initializer}
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    model.names = ast.literal_eval(metadata["names"])
    return yolo


def export(yolo, path, **options):
    yolo.model.pt_path = str(Path(path).with_suffix(".pt"))  # the export goes beside it
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Path(shutil.move(yolo.export(format="onnx", **{"device": "cpu"} | options), path))
