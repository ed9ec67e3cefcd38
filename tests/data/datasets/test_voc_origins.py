"""Each tool's way to count the pixels of a VOC file. test_exporters.py runs more of the tools themselves."""

import numpy as np
import pytest
import supervision as sv

from dalidet import InputError
from dalidet.client import pack
from tests.support.data.layouts import NAMES, assert_packed_as, copy_images, random_set, write

SOURCE = "<source><database>{}</database>{}</source>"
CVAT = SOURCE.format("Unknown", "<annotation>Unknown</annotation><image>Unknown</image>")
VOC = SOURCE.format("The VOC2007 Database", "<annotation>PASCAL VOC2007</annotation>")
# The header, what the tool adds to the near and the far edges, and the type of its numbers.
WRITERS = {
    "VOC": (VOC, 1, 0, int),
    "no header": ("", 1, 0, int),
    "labelImg": ("<path>C:\\a.jpg</path>" + SOURCE.format("Unknown", ""), 0, 0, int),
    "FiftyOne": ("<path>/a.jpg</path>" + SOURCE.format("", ""), 0, 0, int),
    "Label Studio": (SOURCE.format("MyDatabase", "") + "<owner><name>Label Studio</name></owner>", 0, 0, int),
    "CVAT": (CVAT, 0, 0, float),
    "Datumaro, told to count from 1": (CVAT, 1, 0, int),
    "Roboflow": ("<path>a.jpg</path>" + SOURCE.format("roboflow.com", ""), 1, 1, int),
}


def export(folder, samples, header, near, far, kind):
    for sample, image in zip(samples, copy_images(samples, folder), strict=True):
        edges = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        added = [near, near, far, far]
        objects = "".join(
            f"<object><name>{NAMES[label]}</name>{edges.format(*map(kind, np.add(box, added)))}</object>"
            for *box, label in sample["boxes"]
        )
        size = f"<size><width>{sample['width']}</width><height>{sample['height']}</height></size>"
        write(image.with_suffix(".xml"), f"<annotation>{header}{size}{objects}</annotation>")
    return folder


def cut_off(samples):
    """With an object that fills its picture."""
    return [one | {"boxes": [*one["boxes"], [0, 0, one["width"], one["height"], 0]]} for one in samples]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("change", [list, cut_off])
def test_each_tools_boxes_come_back_to_the_pixel(tmp_path, writer, change):
    samples = change(random_set(tmp_path / "pictures", 3))
    assert_packed_as(pack(export(tmp_path / "set", samples, *WRITERS[writer]), tmp_path / "out"), samples)


@pytest.mark.parametrize("header", ["", VOC, SOURCE.format("roboflow.ai", "")])
@pytest.mark.parametrize("added", [0, 1])
def test_objects_at_the_edge_show_how_an_unknown_script_counts(tmp_path, header, added):
    samples = cut_off(random_set(tmp_path / "pictures", 4))
    assert_packed_as(pack(export(tmp_path / "set", samples, header, added, added, int), tmp_path / "out"), samples)


def test_a_set_from_two_tools_is_read_by_each_ones_rule_and_says_so(tmp_path, caplog):
    samples = random_set(tmp_path / "pictures", 5, 6)
    export(tmp_path / "set", samples[:3], *WRITERS["VOC"])
    export(tmp_path / "set", samples[3:], *WRITERS["labelImg"])
    with caplog.at_level("INFO", "dalidet"):
        assert_packed_as(pack(tmp_path / "set", tmp_path / "out"), samples)
    assert "count pixels from 0: 3" in caplog.text
    assert "count pixels from 1, as in VOC's own sets: 2" in caplog.text


def test_box_format_takes_the_numbers_as_they_are(tmp_path):
    samples = random_set(tmp_path / "pictures", 6)
    folder = export(tmp_path / "set", samples, "", 0, 0, int)
    assert_packed_as(pack(folder, tmp_path / "out", box_format="xyxy"), samples)
    with pytest.raises(InputError, match="can only be xyxy"):
        pack(folder, tmp_path / "out", box_format="xywh")


def test_supervisions_own_export(tmp_path):
    samples = cut_off(random_set(tmp_path / "pictures", 7))
    rows = {one["path"]: np.array(one["boxes"]) for one in samples}
    found = {path: sv.Detections(one[:, :4].astype(float), class_id=one[:, 4]) for path, one in rows.items()}
    folder = tmp_path / "set"
    sv.DetectionDataset(NAMES, list(found), found).as_pascal_voc(f"{folder}/JPEGImages", f"{folder}/Annotations")
    assert_packed_as(pack(folder, tmp_path / "out"), samples)
