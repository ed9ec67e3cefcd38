"""The lines of the recipe that `verify` gives do mend the build."""

import tomllib

import pytest

from dalidet.builds.inventory import cards_in
from dalidet.client.metrics.verdicts.verdict import StageFault
from dalidet.client.verification.references.exported import OnnxReference
from dalidet.client.verification.remedies import with_remedy
from dalidet.pipelines import Recipe
from dalidet.pipelines.models.onnx.file import open_onnx
from tests.support.models.onnx_models import save_onnx
from tests.support.servers import ROOT

FAULT = StageFault("normalisation", "the pixels differ", "a.jpg")
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_onnx(tmp_path_factory.mktemp("remedies") / "yolo.onnx", "raw")


@pytest.mark.parametrize(
    ("built", "meant", "keys"),
    [
        ({}, {}, []),
        ({"channels": "bgr"}, {}, ["channels"]),
        ({}, {"channels": "bgr", "std": [1 / 255] * 3}, ["channels", "std"]),
        (IMAGENET, {}, ["mean", "std"]),
        ({}, IMAGENET | {"channels": "bgr", "antialias": True}, ["channels", "mean", "std", "antialias"]),
        ({"antialias": True, "pad_level": 0}, {}, ["antialias", "pad_level"]),
        ({"resize": "stretch"}, {"resize": "letterbox", "channels": "bgr"}, ["resize", "channels"]),
        ({}, {"resize": "stretch"}, ["resize"]),
    ],
)
def test_the_lines_give_the_build_the_references_preprocessing(model, built, meant, keys):
    def opened(settings):
        onnx = {key: value for key, value in settings.items() if key != "resize"}
        return open_onnx(model, Recipe(model=str(model), resize=settings.get("resize"), onnx=onnx | {"probe": False}))

    file = opened(built)
    card = cards_in(ROOT / "model_repository")[""]
    card = card.model_copy(update={"preprocessing": file.preprocessing, "onnx": file.settings})
    fault = with_remedy(FAULT, card, OnnxReference(model, opened(meant), trust_recipe=True))
    lines = tomllib.loads(fault.recipe)
    Recipe(**lines)  # each key is in its table
    lines |= lines.pop("onnx", {})
    assert (list(lines), "the recipe does not explain this" in fault.remedy) == (keys, not keys)
    mended, expected = (opened(one).preprocessing.model_dump() for one in (built | lines, meant))
    assert mended.pop("std") == pytest.approx(expected.pop("std"), rel=1e-4)
    assert mended == expected
