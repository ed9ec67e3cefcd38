"""A `data.yaml` gives the images and boxes that Ultralytics' own reader gives."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.data.datasets.test_pack import unpacked
from tests.support.data.layouts import NAMES, named, random_set, write, yolo_files
from tests.support.models.yolo_models import ultralytics

from ultralytics.data import YOLODataset, utils  # isort: skip

from dalidet.client import pack

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

ROW = "1 0.5 0.5 0.2 0.2"
CASES = {  # what differs in the settings, and the rows of one label file
    "plain": ({}, None),
    "validation": ({"val": ..., "validation": "images/val", "test": None}, None),
    "nc alone": ({"names": ..., "nc": 5}, None),
    "numbered names": ({"names": dict(enumerate(NAMES)), "nc": "5"}, None),
    "several folders": ({"val": ["images/val", "more/images"]}, None),
    "a list": ({"val": "few.txt"}, None),
    "a list and a folder": ({"val": ["few.txt", "more/images"]}, None),
    "needless dots": ({"val": "../more/images"}, None),
    "a link": ({"val": "linked"}, None),
    "path from the working folder": ({"path": "set/more", "val": "images"}, None),
    "path from the folder of data sets": ({"path": "other", "val": "images"}, None),
    "keypoints": ({"kpt_shape": [2, 2]}, f"{ROW} 0.1 0.1 0.9 0.9\n"),
    "keypoints with flags": ({"kpt_shape": [1, 3]}, f"{ROW} 0.1 0.1 2\n{ROW}5\n"),
    "a turned box": ({}, "2 0.5 0.1 0.9 0.5 0.5 0.9 0.1 0.5\n"),
    "repeated rows": ({}, f"{ROW}\n1.0 .5 .50 0.2 2e-1\n"),
    "just over the edge": ({}, "1 0.5 0.5 1.005 0.2\n"),
    "far over the edge": ({}, f"{ROW}\n1 1.2 0.5 0.2 0.2\n"),
    "a class too many": ({}, f"{ROW}\n5 0.5 0.5 0.2 0.2\n"),
    "a confidence": ({}, f"{ROW} 0.9\n"),
}


@pytest.mark.parametrize("case", CASES)
def test_pack_agrees_with_ultralytics(case, tmp_path, monkeypatch):
    samples, root, (changes, rows) = random_set(tmp_path / "pictures", 0, 7), tmp_path / "set", CASES[case]
    yolo_files(samples[:3], root / "images/val", root / "labels/val")
    yolo_files(samples[3:4], root / "images/val/deeper", root / "labels/val/deeper")
    for folder in (root / "more", tmp_path / "sets/other"):
        yolo_files(samples[4:], folder / "images", folder / "labels")
    (root / "linked").symlink_to(root / "more/images")
    write(root / "few.txt", f"./images/val/{named(samples[1])}\n{root}/images/val/{named(samples[2])}\n")
    if rows:
        (root / "labels/val" / named(samples[1])).with_suffix(".txt").write_text(rows)
    settings = {"train": "images/val", "val": "images/val", "names": NAMES} | changes
    file = write(root / "data.yaml", yaml.safe_dump({key: one for key, one in settings.items() if one is not ...}))
    write(tmp_path / "config/Ultralytics/settings.json", {"datasets_dir": str(tmp_path / "sets")})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setattr(utils, "DATASETS_DIR", tmp_path / "sets")
    monkeypatch.setattr(utils, "check_font", lambda _: None)  # it would download one

    data = utils.check_det_dataset(str(file), autodownload=False)
    theirs = YOLODataset(data["val"], data=data, augment=False).labels
    ours = unpacked(pack(file, tmp_path / "out"))
    assert sorted(ours) == sorted(Path(one["im_file"]).name for one in theirs)
    for one in theirs:
        boxes, classes, _ = ours[Path(one["im_file"]).name]
        expected = ultralytics.utils.ops.xywhn2xyxy(one["bboxes"], *one["shape"][::-1])
        np.testing.assert_allclose(np.sort(boxes, axis=0), np.sort(expected, axis=0), atol=1e-3)
        assert sorted(classes) == sorted(data["names"][int(number)] for number in one["cls"].ravel())
