"""The masks, keypoints and oriented boxes that `pack` keeps, read back with `webdataset` and pycocotools."""

import io
import json

import numpy as np
import pytest
import webdataset
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from dalidet import InputError
from dalidet.client import pack
from tests.support.data.layouts import write
from tests.support.servers import dalidet

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")

TRIANGLE = [10, 5, 50, 5, 10, 30]


def picture(path, orientation=1):
    """60 wide and 40 high, as it is stored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (60, 40)).save(path, exif=exif)


def members(shards):
    """Of each sample, without its image."""
    return [
        {name.removesuffix(".json"): json.loads(data) for name, data in sample.items() if name.endswith("json")}
        | {"rows": np.load(io.BytesIO(sample["label.npy"])).tolist()}
        for sample in webdataset.WebDataset(list(map(str, shards)), shardshuffle=False)
    ]


def pixels(shape, size_hw=(40, 60)):
    runs = shape if isinstance(shape, dict) else coco_mask.merge(coco_mask.frPyObjects(shape, *size_hw))
    return coco_mask.decode(runs)


def coco(folder, annotations, orientation=1, **category):
    picture(folder / "a.jpg", orientation)
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 40, "width": 60}],
        "categories": [{"id": 1, "name": "cat", **category}],
        "annotations": [{"image_id": 1, "category_id": 1, **one} for one in annotations],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"


def yolo(folder, rows, settings=""):
    for name, text in {"a": rows, "empty": ""}.items():
        picture(folder / f"images/val/{name}.jpg")
        write(folder / f"labels/val/{name}.txt", text)
    write(folder / "data.yaml", f"val: images/val\nnames: [cat]\n{settings}")
    return folder / "data.yaml"


def test_real_coco_keeps_every_mask_and_keypoint(data, tmp_path):
    truth = json.loads((data / "coco/person_keypoints.json").read_text())
    compared = 0
    for sample in members(pack(data / "coco/person_keypoints.json", tmp_path)):
        notes = sample["json"]
        objects = [one for one in truth["annotations"] if one["image_id"] == notes["image_id"]]
        assert sample["keypoints"]["shapes"] == [one["keypoints"] if one["num_keypoints"] else None for one in objects]
        assert sample["keypoints"]["areas"] == sample["masks"]["areas"] == [one["area"] for one in objects]
        for shape, one in zip(sample["masks"]["shapes"], objects, strict=True):
            given, compared = one["segmentation"], compared + 1
            if one["iscrowd"]:
                assert shape["counts"].encode() == coco_mask.frPyObjects(given, *given["size"])["counts"]
            else:
                assert shape == given
    assert compared == len(truth["annotations"])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_shapes_turn_with_the_picture_as_pillow_turns_it(orientation, tmp_path):
    def upright(array):
        image = Image.fromarray(np.ascontiguousarray(array, np.uint8))
        image.getexif()[0x0112] = orientation
        return np.array(ImageOps.exif_transpose(image))

    corner = [10, 5, 50, 5, 50, 12, 20, 12, 20, 30, 10, 30]
    mask, dot = pixels([corner]), np.zeros((40, 60))
    dot[7, 45] = 1
    runs = {"size": [40, 60], "counts": coco_mask.encode(mask)["counts"].decode()}
    annotations = [
        {"segmentation": [corner], "keypoints": [45.5, 7.5, 2, 0, 0, 0]},
        {"segmentation": runs},
        {"obb": [20, 15, 24, 6, 0.5]},
    ]
    (sample,) = members(pack(coco(tmp_path, annotations, orientation), tmp_path / "out"))
    for shape in sample["masks"]["shapes"][:2]:
        np.testing.assert_array_equal(pixels(shape, (60, 40)), upright(mask))
    assert sample["rows"][0] == sample["rows"][1]
    y, x = np.argwhere(upright(dot))[0] + 0.5
    assert sample["keypoints"]["shapes"] == [[x, y, 2, 0, 0, 0], None, None]
    stored = complex(20, 15) + np.array([-12 - 3j, 12 - 3j, 12 + 3j, -12 + 3j]) * np.exp(0.5j)
    expected = upright(pixels([stored.view(float).tolist()]))
    turned = pixels(sample["oriented"]["shapes"][2:], (60, 40))
    assert (turned & expected).sum() > 0.9 * (turned | expected).sum()  # pycocotools rounds the two ways differently


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ([[10, 5, 50, 5, 10, 30, 7]], "not pairs"),
        ([[10, 5, 50, 5, 1e9, 30]], "far outside"),
        ([[0.1, 0.1, 0.5, 0.1, 0.1, 0.7]], "fractions"),
        ({"size": [60, 40], "counts": [2400]}, "another size"),
        ({"size": [40, 60], "counts": [2400, 9]}, "COCO's form"),
        ({"size": [40, 60], "counts": "é!"}, "COCO's form"),
        ({"counts": "0"}, "COCO's form"),
        ("none", "COCO's form"),
    ],
)
def test_an_object_whose_shape_cannot_be_read_keeps_its_box(shape, cause, tmp_path, caplog):
    annotations = [
        {"bbox": [10, 5, 40, 25], "segmentation": one} for one in (shape, [TRIANGLE], TRIANGLE, [], [[1, 2]])
    ]
    (sample,) = members(pack(coco(tmp_path, annotations), tmp_path / "out"))
    assert sample["masks"]["shapes"] == [None, [TRIANGLE], [TRIANGLE], None, None]
    assert sample["masks"]["areas"] == [1000, *[pixels([TRIANGLE]).sum()] * 2, 1000, 1000]
    assert "keeps only its box" in caplog.text
    assert cause in caplog.text


def test_a_set_of_boxes_gets_no_further_member(tmp_path):
    annotation = {"bbox": [10, 5, 40, 25], "segmentation": [], "keypoints": [], "attributes": {"rotation": 0}}
    assert members(pack(coco(tmp_path, [annotation]), tmp_path / "out"))[0].keys() == {"json", "rows"}


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ("0 .5 .5 .5 .5\n0 .1 .1 .5 .1 .1 .5", "", {"masks": [None, [[6, 4, 30, 4, 6, 20]]]}),
        (
            "0 .5 .1 .9 .5 .5 .9 .1 .5",
            "",
            {"masks": [[[30, 4, 54, 20, 30, 36, 6, 20]]], "oriented": [[30, 4, 54, 20, 30, 36, 6, 20]]},
        ),
        (
            "0 .5 .5 .5 .5 .5 .5 1 .3 .3 0\n0 .5 .5 .5 .5 0 0 0 0 0 0\n0 .5 .5 .2 .2",
            "kpt_shape: [2, 3]",
            {"keypoints": [[30, 20, 1, 0, 0, 0], None, None]},
        ),
        ("0 .5 .5 .5 .5 -1 -1 .4 .6", "kpt_shape: [2, 2]", {"keypoints": [[0, 0, 0, 24, 24, 2]]}),
    ],
)
def test_yolo_shapes_become_pixels_and_an_empty_file_has_none(rows, settings, expected, tmp_path):
    sample, empty = members(pack(yolo(tmp_path, rows, settings), tmp_path / "out"))
    assert sample.keys() == empty.keys() == {"json", "rows", *expected}
    assert {task: sample[task]["shapes"] for task in expected} == expected
    assert all(empty[task]["shapes"] == [] for task in expected)


def test_sigmas_come_from_the_flag_or_else_the_file(tmp_path):
    source = yolo(tmp_path, "0 .5 .5 .5 .5 .5 .5 .4 .6", "kpt_shape: [2, 2]\nkpt_oks_sigmas: [0.1, 0.2]")
    labels = members(pack(source, tmp_path / "out"))[0]["keypoints"]
    assert (labels["sigmas"], labels["areas"]) == ([0.1, 0.2], [0.53 * 30 * 20])
    done = dalidet("pack", source, "--out", tmp_path / "out", "--sigmas", "0.3, 0.4")
    assert "with their keypoints" in done.out
    assert members((tmp_path / "out").glob("*.tar"))[0]["keypoints"]["sigmas"] == [0.3, 0.4]
    with pytest.raises(InputError, match=r"have 2 keypoints and need a positive sigma for each, not 0\.1$"):
        pack(source, tmp_path / "out", sigmas=[0.1])
    source = coco(tmp_path / "coco", [{"keypoints": [5, 5, 2, 9, 20, 1]}], sigmas=[0.5, 0.6])
    (sample,) = members(pack(source, tmp_path / "out"))
    assert (sample["keypoints"]["sigmas"], sample["rows"]) == ([0.5, 0.6], [[5, 5, 9, 20, 1]])


def test_cvat_keeps_each_kind_of_shape(tmp_path):
    picture(tmp_path / "images/a.jpg")
    labels = "".join(f"<label><name>{name}</name><parent>cat</parent></label>" for name in ("nose", "ear", "tail"))
    write(
        tmp_path / "annotations.xml",
        f"""<annotations><meta><task><labels><label><name>cat</name></label>{labels}</labels></task></meta>
        <image id="0" name="a.jpg" width="60" height="40">
          <polygon label="cat" points="10,5;50,5;10,30"/>
          <mask label="cat" rle="1, 3, 2" left="4" top="7" width="3" height="2"/>
          <ellipse label="cat" cx="30" cy="20" rx="15" ry="5" rotation="90"/>
          <box label="cat" xtl="20" ytl="15" xbr="40" ybr="25" rotation="90"/>
          <skeleton label="cat">
            <points label="tail" outside="0" occluded="1" points="30,31"/>
            <points label="ear" outside="1" occluded="0" points="1,1"/>
            <points label="nose" outside="0" occluded="0" points="10,11"/>
          </skeleton>
        </image></annotations>""",
    )
    (sample,) = members(pack(tmp_path, tmp_path / "out"))
    polygon, mask, ellipse, *rest = sample["masks"]["shapes"]
    assert (polygon, rest) == ([TRIANGLE], [None, None])
    assert np.argwhere(pixels(mask)).tolist() == [[7, 5], [7, 6], [8, 4]]
    x, y = np.reshape(ellipse, (-1, 2)).T
    np.testing.assert_allclose(np.hypot((x - 30) / 5, (y - 20) / 15), 1, atol=1e-4)
    assert sample["oriented"]["shapes"][3] == [35, 10, 35, 30, 25, 30, 25, 10]
    assert sample["keypoints"]["shapes"][4] == [10, 11, 2, 0, 0, 0, 30, 31, 1]
    assert sample["rows"][4] == [10, 11, 30, 31, 0]


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}"])
def test_dota_is_read_by_split_with_its_difficult_objects(layout, tmp_path):
    rows = "imagesource:GF\r\ngsd:null\r\n30 4 54 20 30 36 6 20 small-vehicle 1\r\n1 1 9 1 9 5 1 5 tennis court\r\n"
    for split, text in {"train": "1 1 9 1 9 5 1 5 plane 0", "val": f"\ufeff{rows}1 2 3 ship 0\n"}.items():
        picture(tmp_path / layout.format(split=split, kind="images") / "P1.jpg")
        write(tmp_path / layout.format(split=split, kind="labelTxt") / "P1.txt", text)
    picture(tmp_path / layout.format(split="val", kind="images") / "P2.jpg")
    done = dalidet("pack", tmp_path, "--out", tmp_path / "out")
    assert (done.status, "P1.txt, line 5" in done.err, "P2.jpg has no label file" in done.err) == (1, True, True)
    (sample,) = members((tmp_path / "out").glob("*.tar"))
    assert sample["oriented"]["shapes"] == [[30, 4, 54, 20, 30, 36, 6, 20], [1, 1, 9, 1, 9, 5, 1, 5]]
    assert (sample["rows"], sample["json"]["iscrowd"]) == ([[6, 4, 54, 36, 1], [1, 1, 9, 5, 2]], [1, 0])
    assert "masks" not in sample
