"""`pack` never guesses between two readings, and never leaves anything out unsaid."""

import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from dalidet import InputError
from dalidet.client import pack
from tests.data.datasets.test_pack import unpacked
from tests.support.data.layouts import (
    NAMES,
    coco,
    copy_images,
    data_yaml,
    decoys,
    named,
    random_set,
    voc_files,
    write,
    yolo_files,
)
from tests.support.data.layouts import hugging_face_parquet as parquet
from tests.support.samples import encode, jpeg
from tests.support.servers import dalidet

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def samples(tmp_path):
    return random_set(tmp_path / "pictures", 0)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def packed(source, **options):
    out = next(folder for folder in source.parents if (folder / "pictures").exists()) / "out"
    return unpacked(pack(source, out, **options))


def test_the_account_adds_up_and_the_status_tells_of_a_loss(samples, root, tmp_path):
    yolo_files(samples, root / "images/val", root / "labels/val")
    counts, command = [len(one["boxes"]) for one in samples], ["pack", data_yaml(root, val="images/val")]
    labels = [root / f"labels/val/{named(one).rpartition('.')[0]}.txt" for one in samples]
    labels[1].write_text(labels[1].read_text() * 2)
    assert dalidet(*command, "--out", tmp_path / "out").status == 0
    (root / "images/val" / named(samples[2])).write_bytes(b"not a picture")
    (root / "images/val" / named(samples[3])).unlink()
    done = dalidet(*command, "--out", tmp_path / "out")
    assert {row[0]: (int(row[1]), int(row[2])) for row in re.findall(r"(\w.*?) +(\d+) +(\d+) *\n", done.out)} == {
        "Found": (4, sum(counts) + counts[1]),
        "Packed": (3, counts[1] + counts[4]),
        "Left out: an exact repeat": (0, counts[1]),
        "Left out: an image that cannot be read": (1, counts[2]),
        "Left out: no image file": (0, counts[3]),
    }
    assert (done.status, named(samples[2]) in done.err, labels[3].name in done.err) == (1, True, True)


@pytest.mark.parametrize("entry", ["val.txt", "/content/set/images/val", "../gone/val"])
def test_the_images_flag_keeps_to_the_split(samples, root, entry):
    yolo_files(samples[:2], root / "images/val", root / "labels/val")
    yolo_files(decoys(samples), root / "images/train", root / "labels/train")
    write(root / "val.txt", "".join(f"/content/set/images/val/{named(one)}\n" for one in samples[:2]))
    found = packed(data_yaml(root, train="images/train", val=entry), images=root / "images")
    assert {name: len(boxes) for name, (boxes, *_) in found.items()} == {
        named(one): len(one["boxes"]) for one in samples[:2]
    }
    with pytest.raises(InputError) as refusal:
        packed(root / "data.yaml", images=root / "images/train")
    assert "--images" not in str(refusal.value)


@pytest.mark.parametrize("prefix", ["", "D:/mine/val/"])
def test_a_missing_picture_is_not_taken_from_another_split(samples, root, prefix):
    write(root / "annotations/instances_val.json", coco(samples, prefix))
    copy_images(samples[1:], root / "images/val"), copy_images(samples, root / "images/train")
    assert sorted(packed(root)) == sorted(map(named, samples[1:]))


def test_two_pictures_of_one_name_are_told_apart_by_their_folders_or_not_at_all(samples, root, caplog):
    document = coco(samples[1:4])
    for image, name in zip(document["images"], ("E:/x/north/a.jpg", "E:/x/south/a.jpg", "b.jpg"), strict=True):
        image |= {"file_name": name, "height": None}
    for name, height in (("north/a", 50), ("south/a", 60), ("north/b", 70), ("south/b", 80)):
        write(root / f"{name}.jpg", jpeg(height))
    pack(write(root / "a.json", document), root / "out", shard_size=1)
    assert [unpacked([shard])["a.jpg"][2]["height"] for shard in sorted(root.glob("out/*.tar"))] == [50, 60]
    assert re.search("b.jpg may be .*north/b.jpg or .*south/b.jpg", caplog.text)


def test_a_stale_filename_does_not_take_anothers_picture(samples, root, caplog):
    voc_files(samples, root / "JPEGImages", root / "Annotations")
    copied = (root / "Annotations" / named(samples[1])).with_suffix(".xml").read_text()
    write(root / "Annotations/copy.xml", copied), write(root / "JPEGImages/unlabelled.jpg", jpeg())
    assert sorted(packed(root)) == sorted(map(named, samples))
    assert re.search(r"(?s)copy.xml: .* is not in.*unlabelled.jpg has no XML", caplog.text)


@pytest.mark.parametrize("listed", [True, False], ids=["ImageSets", "folders"])
def test_voc_numbers_its_classes_alike_in_every_split(samples, root, tmp_path, listed):
    for split, one, label in (("train", samples[1], 1), ("val", samples[2], 3)):
        place = root if listed else root / split
        voc_files([one | {"boxes": [[1, 1, 9, 9, label]]}], place / "JPEGImages", place / "Annotations")
        if listed:
            write(root / f"ImageSets/Main/{split}.txt", f"{named(one).rpartition('.')[0]}  1\n")
    for split in ("train", "val"):
        [shard] = pack(root, tmp_path / split, split=split)
        assert json.dumps({0: NAMES[1], 1: NAMES[3]}).encode() in shard.read_bytes()


def test_voc_as_old_tools_write_it(samples, root, caplog):
    box = "<bndbox><xmin>9</xmin><ymin>9</ymin><xmax>30</xmax><ymax>32</ymax></bndbox>"
    xml = f"<annotation><object><name>砖</name><Difficult>1</Difficult>{box}</object></annotation>"
    write(root / "Annotations/a.xml", xml)
    write(root / "Annotations/c.xml", f'<?xml version="1.0" encoding="gb2312"?>{xml}'.encode("gb2312"))
    write(root / "ImageSets/Main/val.txt", "a\nb\nc\n")
    for stem in "abc":
        write(root / f"JPEGImages/{stem}.jpg", jpeg())
    assert {name: notes["iscrowd"] for name, (*_, notes) in packed(root, split="val").items()} == {
        "a.jpg": [1],
        "b.jpg": [],
    }
    assert "c.xml declares an encoding that is not read; save it as UTF-8" in caplog.text


@pytest.mark.parametrize("orientation", range(5, 9))
def test_boxes_on_the_stored_size_turn_with_the_picture(samples, root, orientation):
    stored, exif = Image.new("L", (64, 48)), Image.Exif()
    stored.paste(255, (8, 4, 40, 20))
    exif[ExifTags.Base.Orientation] = orientation
    file = write(root / "a.png", encode(stored, exif=exif))
    write(root / "a.json", coco([{"path": file, "height": 48, "width": 64, "boxes": [[8, 4, 40, 20, 0]]}]))
    with Image.open(file) as image:
        assert packed(root)["a.png"][0].tolist() == [list(ImageOps.exif_transpose(image).getbbox())]


def test_turned_boxes_and_outlines_become_the_box_around_them(samples, root):
    write(root / "a.jpg", jpeg(50, 100))
    document = coco([{"path": "a.jpg", "height": 50, "width": 100, "boxes": [[20, 10, 60, 30, 0]] * 2}])
    document["annotations"][0]["attributes"] = {"rotation": 90}
    document["annotations"][1] |= {"bbox": [], "segmentation": [[30, 0, 40, 9, 31, 5], [50, 40, 45, 30, 44, 33]]}
    shapes = '<box label="a" xtl="20" ytl="10" xbr="60" ybr="30" rotation="90"/>'
    shapes += '<polygon label="a" points="30,0;50,40;40,9"/>'
    shapes += '<ellipse label="a" cx="40" cy="20" rx="20" ry="10" rotation="270"/>'
    turned = {"x": 50, "y": 0, "width": 40, "height": 40, "rotation": 90, "rectanglelabels": ["a"]}
    results = [{"value": turned, "original_width": 100, "original_height": 50}]
    results += [{"value": {"points": [[30, 0], [50, 80], [40, 9]], "polygonlabels": ["a"]}}]
    for name, content, count in (
        ("coco.json", document, 2),
        ("cvat.xml", f'<annotations><image name="a.jpg">{shapes}</image></annotations>', 3),
        ("tasks.json", [{"data": {"image": "s3://bucket/a.jpg"}, "annotations": [{"result": results}]}], 2),
    ):
        np.testing.assert_allclose(packed(write(root / name, content))["a.jpg"][0], [[30, 0, 50, 40]] * count)


def test_label_studio_tasks_need_one_annotation(samples, root, caplog):
    copy_images(samples, root)
    mine, box = {"result": []}, {"value": {"x": 1, "y": 1, "width": 5, "height": 5, "rectanglelabels": ["a"]}}
    each = [[], [mine, mine], [mine, {"result": [box], "ground_truth": True}]]
    tasks = [{"id": n, "data": {"img": named(samples[n])}, "annotations": some} for n, some in enumerate(each)]
    assert [len(boxes) for boxes, *_ in packed(write(root / "a.json", tasks)).values()] == [1]
    assert re.search("(?s)task 0 has no annotation.*task 1 has 2 annotations", caplog.text)


def test_lvis_keeps_its_lists(samples, root):
    document = coco(samples)
    document["images"][0]["neg_category_ids"] = [2]
    copy_images(samples, root)
    first, second, *_ = (notes for *_, notes in packed(write(root / "a.json", document)).values())
    assert (first["neg_category_ids"], first["not_exhaustive_category_ids"]) == ([2], [])
    assert "neg_category_ids" not in second


def test_the_form_of_a_box_is_stated_and_never_guessed(samples, root):
    parquet(root, samples)
    for stated, cause in ((None, "give --box-format"), ("xyxy_normalized", "are pixels"), ("corners", "'xyxy'")):
        with pytest.raises(InputError, match=cause):
            packed(root, box_format=stated)
    document = coco([samples[1] | {"boxes": [[0.25, 0.5, 0.75, 1, 0]]}])
    copy_images(samples, root)
    with pytest.raises(InputError, match="are fractions of the image"):
        packed(write(root / "a.json", document))
    [(boxes, *_)] = packed(root / "a.json", box_format="xywh_normalised").values()
    np.testing.assert_allclose(boxes / ([samples[1]["width"], samples[1]["height"]] * 2), [[0.25, 0.5, 0.75, 1]])


def test_keypoints_without_flags_are_not_read_as_polygons(samples, root):
    yolo_files(samples[:1], root / "images/val", root / "labels/val")
    rows = "".join(f"0 0.5 0.5 0.4 0.{size} 0.4 0.45 0.6 0.55\n" for size in range(30, 42))
    next(root.glob("labels/val/*")).write_text(rows)
    with pytest.raises(InputError, match="kpt_shape"):
        packed(data_yaml(root, val="images/val"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", jpeg(), "is not a text file"),
        ("data.yaml", jpeg(), "is not a text file"),
        ("a.tfrecord", jpeg(), "a format that dalidet reads: COCO JSON, CVAT"),
        ("a.json", b'[{"image_id": 1, "score": 0.5}]', "a format that dalidet reads"),
        ("a.zip", b"PK\x03\x04\xff", "is an archive; unpack it"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xml", b'<annotations><track id="0"/></annotations>', "CVAT for video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_called_what_it_is(samples, root, name, content, cause):
    with pytest.raises(InputError, match=cause):
        packed(write(root / name, content))


def test_folders_that_only_sound_like_splits_are_all_packed(samples, root):
    voc_files(samples[:2], root / "train station", root / "train station")
    voc_files(samples[2:], root / "test_track", root / "test_track")
    assert sorted(packed(root)) == sorted(map(named, samples))


def test_a_second_set_of_annotations_and_twin_classes_are_mentioned(samples, root, caplog):
    document = coco(samples)
    document["categories"][1]["name"] = "Traffic\xa0light"
    write(root / "mine.json", document), write(root / "annotations/older.json", coco(samples[:1]))
    copy_images(samples, root)
    with caplog.at_level("INFO", "dalidet"):
        assert len(packed(root)) == len(samples)
    assert re.search(
        "(?s)older.json was not read.*differ only in case, spaces, punctuation or Unicode form", caplog.text
    )


@pytest.mark.parametrize(
    ("other", "is_alike"),
    [("cafe\u0301 1.5", True), ("\uff43afé 1.5", True), ("café 1.5.", True), ("café_1.5", True), ("café 15", False)],
)
def test_classes_that_only_look_alike_are_packed_apart_with_a_warning(samples, root, caplog, other, is_alike):
    document, names = coco(samples), [*NAMES[:3], "café 1.5", other]
    document["categories"][3]["name"], document["categories"][4]["name"] = names[3:]
    write(root / "mine.json", document), copy_images(samples, root)
    _, classes, _ = packed(root)[named(samples[-1])]
    assert classes == [names[label] for *_, label in samples[-1]["boxes"]]
    assert {*names[3:]} <= {*classes}
    assert (f"'café 1.5' and {other!r} differ only in" in caplog.text) == is_alike
