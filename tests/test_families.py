"""Each Hugging Face family through the live server, against the library's processor and post-processing."""

import shutil

import numpy as np
import pytest
import references
import transformers
from detectors import CLASS_NAMES, save_tiny
from samples import picture, png
from servers import plain_call, started

from dalidet import InputError
from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository


@pytest.mark.parametrize("kind", ["conditional_detr", "rt_detr", "rt_detr_v2", "d_fine", "yolos"])
def test_a_family_matches_its_library(kind, tmp_path):
    folder = save_tiny(kind, tmp_path / "checkpoint")
    processor = references.library_model(folder)[1]
    repository = build_repository(Recipe(model=str(folder), precision="fp32", engine="onnx"), tmp_path / "repository")
    with started(repository, only=["detect"]) as server, Detector(server.grpc_url) as detector:
        assert detector.class_names == CLASS_NAMES
        for size_hw in [(90, 120), (203, 151), (70, 333)]:
            step = plain_call(server, "decode_image", IMAGE_FILE=png(*size_hw), SIZE=np.int32([size_hw]))
            pixels, scale_xy = step["PIXELS"][0], step["GEOMETRY"][0, 2:4]
            own = processor(images=picture(*size_hw), return_tensors="pt")["pixel_values"][0].numpy()
            height, width = own.shape[1:]
            assert pixels.shape == ((3, 96, 128) if kind == "conditional_detr" else own.shape)
            level = 1 / 255 / (min(processor.image_std) if processor.do_normalize else 1)
            assert np.abs(pixels[:, :height, :width] - own).mean() < 0.5 * level

            inputs, frame_hw = {"pixel_values": pixels}, None
            if kind == "conditional_detr":
                inputs["pixel_mask"] = np.pad(np.ones((height, width), int), [(0, 96 - height), (0, 128 - width)])
            if kind == "rt_detr_v2":  # trained with padding, it measures boxes against the padded image
                frame_hw = (height / scale_xy[1], width / scale_xy[0])
            expected = references.library_detections(folder, size_hw, frame_hw, **inputs)
            assert np.ptp(expected[1]) > 0.02
            references.assert_same_detections(detector.detect(png(*size_hw)), expected, pixels=0.5, score=2e-3)


def test_a_folder_that_cannot_be_built_says_why(checkpoint, tmp_path):
    def refusal():
        with pytest.raises(InputError) as error:
            build_repository(Recipe(model=str(folder)), tmp_path / "out")
        return str(error.value)

    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    transformers.DetrImageProcessor(do_resize=False).save_pretrained(folder)
    assert "has do_resize False" in refusal()
    transformers.ViTConfig().save_pretrained(folder)
    assert "is a vit model; dalidet builds conditional_detr, detr, rt_detr" in refusal()
    (folder / "preprocessor_config.json").unlink()
    assert "call save_pretrained on the image processor" in refusal()
