"""An export made by the `rfdetr` package, through the live server and against its own `predict`."""

import numpy as np
import pytest
import torch
from PIL import Image

from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from tests.support.models.yolo_models import PHOTOS
from tests.support.samples import encode
from tests.support.servers import started


@pytest.mark.slow
def test_the_compiled_engine_gives_the_packages_own_detections(tmp_path):
    from rfdetr import RFDETRNano

    torch.manual_seed(0)
    model = RFDETRNano(pretrain_weights=None, num_classes=3, resolution=320, device="cpu")
    with torch.no_grad():
        for name, weight in model.model.model.named_parameters():
            if "bbox_embed.layers.2" in name:  # untrained, they leave every box where it was proposed
                weight.normal_(0, 0.02)
            if name == "class_embed.bias":
                weight[-1] = -20  # the spare logit, as training leaves it
    images = [Image.open(photo).resize(size) for photo, size in zip(PHOTOS, [(960, 320), (320, 960)], strict=True)]
    expected = [model.predict(image, threshold=0) for image in images]
    path = model.export(output_dir=tmp_path, verbose=False)
    recipe = Recipe(model=str(path), engine="compiled", precision="fp32", onnx={"names": ["a", "b", "c"]})
    repository = build_repository(recipe, tmp_path / "repository")
    with started(repository, only=["detect"]) as server, Detector(server.grpc_url) as detector:
        for image, own in zip(images, expected, strict=True):
            found = detector.detect(encode(image))
            twins = np.abs(own.xyxy[:50, None].clip(0, image.size * 2) - found.boxes_xyxy).max(axis=2) < 0.5
            twins &= np.abs(own.confidence[:50, None] - found.scores) < 1e-3
            assert (twins & (own.class_id[:50, None] == found.class_ids)).any(axis=1).all()
    assert np.abs(expected[0].confidence - expected[1].confidence).max() > 5e-3
