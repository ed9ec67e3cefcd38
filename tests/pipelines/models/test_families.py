"""Each Hugging Face family through the live server, against the library's processor and post-processing."""

import dataclasses
import shutil

import numpy as np
import pytest
import transformers

from dalidet import InputError
from dalidet.client import Detector
from dalidet.client.verification.pixel_stages import framed_by_server
from dalidet.client.verification.references.pretrained import PretrainedReference
from dalidet.pipelines import Recipe, build_repository
from tests.support import references
from tests.support.models.detectors import CLASS_NAMES, save_tiny, tiny_windowed
from tests.support.samples import picture, png
from tests.support.servers import plain_call, started

LATER_KINDS = ["rf_detr", "lw_detr", "deimv2_dinov3", "deformable_detr_two_stage", "dab_detr", "table_transformer"]
SLOW_KINDS = [
    pytest.param(kind, marks=pytest.mark.slow) for kind in ("conditional_detr", "rt_detr", "rt_detr_v2", "d_fine")
]


@pytest.mark.parametrize("kind", ["yolos", *SLOW_KINDS])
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

            inputs, frame_hw = {"pixel_values": pixels[:, :height, :width]}, None
            if kind == "rt_detr_v2":  # trained with padding, it measures boxes against the padded image
                frame_hw = (height / scale_xy[1], width / scale_xy[0])
            expected = references.library_detections(folder, size_hw, frame_hw, **inputs)
            assert np.ptp(expected[1]) > 0.02
            references.assert_same_detections(detector.detect(png(*size_hw)), expected, pixels=0.5, score=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LATER_KINDS)
def test_a_later_family_matches_its_library(kind, tmp_path):
    folder = save_tiny(kind, tmp_path / "checkpoint")
    processor = references.library_model(folder)[1]
    sizing = {"size": {"shortest_edge": 128, "longest_edge": 128}} if kind == "table_transformer" else {}
    repository = build_repository(Recipe(model=str(folder), precision="fp32", engine="onnx"), tmp_path / "repository")
    reference = PretrainedReference(str(folder))
    with started(repository, only=["detect"]) as server, Detector(server.grpc_url) as detector:
        assert detector.class_names == CLASS_NAMES
        for size_hw in [(90, 120), (203, 151), (150, 533)]:
            step = plain_call(server, "decode_image", IMAGE_FILE=png(*size_hw), SIZE=np.int32([size_hw]))
            served = framed_by_server({name: batch[0] for name, batch in step.items()})
            image, (height, width) = picture(*size_hw), served.content_hw
            own = processor(images=image, return_tensors="np", do_pad=False, **sizing)["pixel_values"][0]
            assert reference.prepare(image).content_hw == own.shape[1:]
            assert served.content_hw == own.shape[1:]
            level = 1 / 255 / (min(processor.image_std) if processor.do_normalize else 1)
            assert np.abs(served.pixels[:, :height, :width] - own).mean() < 0.5 * level

            frame_hw = None
            if kind == "lw_detr":  # trained with padding, it measures boxes against the padded image
                frame_hw = tuple(np.divide(served.pixels.shape[1:], served.content_hw) * size_hw)
            else:
                served = dataclasses.replace(served, pixels=served.pixels[:, :height, :width])
            mask = np.zeros(served.pixels.shape[1:], int)
            mask[:height, :width] = 1
            expected = references.library_detections(
                folder, size_hw, frame_hw, pixel_values=served.pixels, pixel_mask=mask
            )
            found = detector.detect(png(*size_hw))
            references.assert_same_detections(found, expected, pixels=0.5, score=2e-3)
            np.testing.assert_allclose(reference.detect(served).scores, found.scores, atol=2e-3)

            mirrored = served.pixels[..., ::-1]
            other = references.library_detections(folder, size_hw, frame_hw, pixel_values=mirrored, pixel_mask=mask)
            with pytest.raises(AssertionError):
                references.assert_same_detections(found, other, pixels=0.5, score=2e-3)


@pytest.mark.slow
def test_rf_detr_with_the_processor_of_detr_still_scores_by_sigmoid(tmp_path):
    folder = save_tiny("rf_detr", tmp_path)
    framed = PretrainedReference(str(folder)).prepare(picture(90, 120))
    expected = references.library_detections(folder, (90, 120), pixel_values=framed.pixels)
    transformers.DetrImageProcessor(size={"height": 96, "width": 128}).save_pretrained(folder)
    np.testing.assert_allclose(PretrainedReference(str(folder)).detect(framed).scores, expected[1], atol=1e-5)


def test_the_reference_keeps_as_many_detections_as_a_build_that_asks_for_more(tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_tiny("conditional_detr", tmp_path), num_queries=80)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(tmp_path)
    both = [PretrainedReference(str(tmp_path), max_detections=limit) for limit in (20, 150)]
    own, more = (one.detect(one.prepare(picture(90, 120))) for one in both)
    assert (len(own), len(more)) == (100, 150)
    np.testing.assert_array_equal(own.scores, more.scores[:100])


def test_a_canvas_that_windows_do_not_divide_is_refused(tmp_path):
    tiny_windowed("rf_detr")[0].save_pretrained(tmp_path)
    transformers.RfDetrImageProcessor().save_pretrained(tmp_path)
    for canvas, cause in [(None, "and its image processor has no fixed size"), ((96, 112), "not 96x112")]:
        with pytest.raises(InputError, match=f"multiples of 32, {cause}; set the canvas"):
            build_repository(Recipe(model=str(tmp_path), canvas=canvas), tmp_path / "out")


def test_a_folder_that_cannot_be_built_says_why(checkpoint, tmp_path):
    def refusal():
        with pytest.raises(InputError) as error:
            build_repository(Recipe(model=str(folder)), tmp_path / "out")
        return str(error.value)

    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    transformers.DetrImageProcessor(do_resize=False).save_pretrained(folder)
    assert "has do_resize False" in refusal()
    transformers.ViTConfig().save_pretrained(folder)
    assert "is a vit model; dalidet builds conditional_detr, dab-detr, deformable_detr" in refusal()
    (folder / "preprocessor_config.json").unlink()
    assert "call save_pretrained on the image processor" in refusal()
