"""`dalidet pack`, read back with `tarfile`, `webdataset` and DALI."""

import io
import json
import re
import tarfile
from xml.etree import ElementTree

import numpy as np
import pytest
import webdataset
from nvidia.dali import Pipeline, fn

from dalidet import InputError
from dalidet.client import pack
from tests.support.samples import jpeg
from tests.support.servers import dalidet

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def unpacked(shards):
    """By file name: boxes, class names and the notes."""
    with tarfile.open(shards[0]) as tar:
        names = json.load(tar.extractfile("__dalidet__"))["categories"]
    samples = {}
    for sample in webdataset.WebDataset(list(map(str, shards)), shardshuffle=False):
        rows, notes = np.load(io.BytesIO(sample["label.npy"])), json.loads(sample["json"])
        samples[notes["file_name"]] = rows[:, :4], [names[f"{number:.0f}"] for number in rows[:, 4]], notes
    return samples


def test_coco_keeps_every_annotation(data, tmp_path):
    truth = json.loads((data / "coco/instances.json").read_text())
    samples = unpacked(pack(data / "coco/instances.json", tmp_path, shard_size=64))
    assert len(samples) == 200
    for image in truth["images"]:
        objects = [one for one in truth["annotations"] if one["image_id"] == image["id"]]
        boxes, _, notes = samples[image["file_name"]]
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        np.testing.assert_allclose(xywh, np.reshape([one["bbox"] for one in objects], (-1, 4)), atol=1e-3)
        assert notes["image_id"] == image["id"]
        assert (notes["iscrowd"], notes["area"]) == tuple([one[key] for one in objects] for key in ("iscrowd", "area"))


def test_the_images_in_both_coco_and_yolo_pack_to_the_same_boxes(data, tmp_path):
    coco = unpacked(pack(data / "coco/instances.json", tmp_path / "coco"))
    yolo = unpacked(pack(data / "yolo/config.yaml", tmp_path / "yolo"))
    assert (len(yolo), len(coco.keys() & yolo.keys())) == (32, 7)
    for name in coco.keys() & yolo.keys():
        (boxes, classes, notes), (other_boxes, other_classes, other_notes) = coco[name], yolo[name]
        kept = range(len(boxes)) if len(boxes) == len(other_boxes) else np.flatnonzero(np.equal(notes["iscrowd"], 0))
        assert [classes[row] for row in kept] == other_classes
        np.testing.assert_allclose(boxes[kept], other_boxes, atol=0.01)  # YOLO's files have six decimals
        assert notes["image_id"] == other_notes["image_id"]


def test_voc_keeps_difficult_objects_as_ignored(data, tmp_path):
    samples = unpacked(pack(data / "voc", tmp_path))
    assert len(samples) == 16
    for path in (data / "voc/Annotations").iterdir():
        objects = ElementTree.parse(path).findall("object")
        boxes, classes, notes = samples[f"{path.stem}.jpg"]
        edges = [[float(one.find("bndbox").findtext(e)) for e in ("xmin", "ymin", "xmax", "ymax")] for one in objects]
        np.testing.assert_array_equal(boxes, np.subtract(edges, [1, 1, 0, 0]))
        assert classes == [one.findtext("name") for one in objects]
        assert notes["iscrowd"] == [int(one.findtext("difficult")) for one in objects]
    assert any(any(notes["iscrowd"]) for *_, notes in samples.values())


YAML = "path: /elsewhere\nval: ../valid/images\nnames:\n  0: no\n  1: café ☕\n"
ROWS = "1 0.5 0.5 0.5 0.2\n0 0.1 0.2 0.5 0.2 0.3 0.8\n"
OBJECT = (
    "<object><name>{}</name>\n<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
)
XML = (
    '<?xml version="1.0"?>\n<annotation>\n<filename>stale.jpg</filename>\n'
    f"{OBJECT.format('café ☕', 31, 37, 90, 54)}{OBJECT.format('no', 13, 19.0, 60, 72)}</annotation>\n"
)
COCO = {
    "images": [{"id": 1, "file_name": "valid/images/a.b.JPG"}, {"id": 2, "file_name": "valid/images/bare.jpg"}],
    "categories": [{"id": 0, "name": "no"}, {"id": 7, "name": "café ☕"}],
    "annotations": [
        {"image_id": 1, "category_id": 7, "bbox": [30, 36, 60, 18]},
        {"image_id": 1, "category_id": 0, "bbox": [12, 18, 48, 54]},
    ],
}
LAYOUTS = {
    "data.yaml": {"data.yaml": YAML, "valid/labels/a.b.txt": ROWS},
    "valid": {"valid/Annotations/a.b.xml": XML, "valid/Annotations/bare.xml": "<annotation/>"},
    "coco.json": {"coco.json": json.dumps(COCO, indent=1, ensure_ascii=False)},
}


def data_set(folder, files, save=str.encode):
    images = {"a.b.JPG": jpeg(), "bare.jpg": jpeg(), "._a.b.JPG": b"macOS"}
    contents = {f"valid/images/{name}": content for name, content in images.items()}
    for name, content in (contents | {name: save(text) for name, text in files.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
        lambda text: text.replace(" 0.", "\t0.").rstrip().encode(),
    ],
    ids=["clean", "BOM and CRLF", "blank lines", "tabs"],
)
def test_annotations_as_people_save_them(tmp_path, source, save):
    samples = unpacked(pack(data_set(tmp_path, LAYOUTS[source], save) / source, tmp_path / "out"))
    assert sorted(samples) == ["a.b.JPG", "bare.jpg"]
    np.testing.assert_allclose(samples["a.b.JPG"][0], [[30, 36, 90, 54], [12, 18, 60, 72]], atol=1e-4)
    assert samples["a.b.JPG"][1] == ["café ☕", "no"]
    assert samples["bare.jpg"][0].shape == (0, 4)


@pytest.mark.parametrize(
    ("source", "old", "new", "cause", "images", "boxes"),
    [
        ("data.yaml", "1 0.5", "2 0.5", "a.b.txt, line 1: class 2 is not among the names", 1, 0),
        ("data.yaml", "0.5 0.2\n", "0.5 0.2 0.9\n", "line 1: .* not 6 values; remove the confidence", 1, 0),
        ("data.yaml", "0.5 0.2\n", "0.5 0.2 0.5 0.5 2 0 0 0\n", "line 1: .* box and keypoints", 1, 0),
        ("data.yaml", "0.5 0.5", "60 45", "line 1: coordinates must be fractions", 1, 0),
        ("data.yaml", "0.1", "0,1", "line 2: .*'0,1'", 1, 0),
        ("data.yaml", "0.1", "nan", "line 2: coordinates", 1, 0),
        ("valid", ">31<", ">95<", "a.b.xml: the box .* swapped", 2, 1),
        ("valid", "</annotation>", "", "a.b.xml is not valid XML", 1, 0),
        ("valid", "<filename>", "<size><width>90</width><height>120</height></size><filename>", "for 90 x 120", 1, 0),
        ("coco.json", '"category_id": 7', '"category_id": 8', "unlisted category 8", 2, 1),
        ("coco.json", '"category_id": 7', '"category_id": null', "annotation 0: category_id", 2, 1),
        ("coco.json", "    60,", "    -60,", "negative size", 2, 1),
        ("coco.json", "    60,", "    NaN,", "four finite numbers", 2, 1),
        ("coco.json", '"image_id": 1', '"image_id": 5', "image 5, which is not listed", 2, 0),
        ("coco.json", "bare.jpg", "gone.jpg", "gone.jpg is not in", 1, 2),
    ],
)
def test_an_odd_annotation_is_left_out_and_named(tmp_path, caplog, source, old, new, cause, images, boxes):
    data_set(tmp_path, LAYOUTS[source], lambda text: text.replace(old, new).encode())
    samples = unpacked(pack(tmp_path / source, tmp_path / "out"))
    assert (len(samples), sum(len(one[0]) for one in samples.values())) == (images, boxes)
    assert re.search(f"left out: .*{cause}", caplog.text)


@pytest.mark.parametrize(
    ("source", "old", "new", "cause"),
    [
        ("data.yaml", "names", "classes", "has no names"),
        ("data.yaml", "names", "nc: 3\nnames", "has 2 names, but nc is 3"),
        ("data.yaml", "../valid", "gone", "gone/images, which does not exist"),
        ("data.yaml", "  1", "\t1", "not valid YAML"),
        ("valid", "annotation", "other", "nothing of .* can be packed: .* not a Pascal VOC file"),
        ("coco.json", "images/", "images/x", "nothing of .* can be packed: .* with --images"),
        ("coco.json", '"categories"', "categories", "not valid JSON: .* line"),
    ],
)
def test_bad_annotations_are_named_and_an_earlier_pack_stays(tmp_path, source, old, new, cause):
    [shard] = pack(data_set(tmp_path, LAYOUTS[source]) / source, tmp_path / "out")
    before = shard.read_bytes()
    data_set(tmp_path, LAYOUTS[source], lambda text: text.replace(old, new).encode())
    with pytest.raises(InputError, match=cause):
        pack(tmp_path / source, tmp_path / "out")
    assert shard.read_bytes() == before
    names = sorted(path.name for path in shard.parent.iterdir())
    assert names == [".dalidet-pack.json", "shard-000000.idx", "shard-000000.tar"]


@pytest.mark.parametrize("source", ["data.yaml", "coco.json"])
def test_another_encoding_is_named(tmp_path, source):
    data_set(tmp_path, LAYOUTS[source], lambda text: text.encode("utf-16"))
    done = dalidet("pack", tmp_path / source, "--out", tmp_path / "out")
    assert (done.status, "save it as UTF-8" in done.err) == (2, True)


def test_a_split_may_be_a_list_of_images(tmp_path):
    files = LAYOUTS["data.yaml"] | {"data.yaml": YAML + "test: few.txt\n", "few.txt": ".\\valid\\images\\a.b.JPG\n"}
    assert list(unpacked(pack(data_set(tmp_path, files), tmp_path / "out", split="test"))) == ["a.b.JPG"]
    with pytest.raises(InputError, match="has no split train; it has val, test"):
        pack(tmp_path, tmp_path / "out", split="train")


def test_other_peoples_shards_are_not_overwritten(tmp_path):
    (data_set(tmp_path, LAYOUTS["coco.json"]) / "shard-000000.tar").write_bytes(b"mine")
    with pytest.raises(InputError, match="was not written by dalidet pack"):
        pack(tmp_path / "coco.json", tmp_path)


def test_dalis_own_reader_reads_the_index(tmp_path):
    data_set(tmp_path, LAYOUTS["data.yaml"])
    (tmp_path / f"valid/images/{'long name é.' * 12}jpg").write_bytes(jpeg(seed=3))
    shards = pack(tmp_path / "data.yaml", tmp_path / "out", shard_size=2)
    with Pipeline(batch_size=3, num_threads=1, device_id=None) as pipeline:
        indexes = [str(shard.with_suffix(".idx")) for shard in shards]
        members = fn.readers.webdataset(
            paths=list(map(str, shards)),
            index_paths=indexes,
            ext=["jpg", "label.npy"],
            missing_component_behavior="error",
        )
        pipeline.set_outputs(*members)
    images, labels = ([np.asarray(sample).tobytes() for sample in batch] for batch in pipeline.run())
    assert images == [jpeg(), jpeg(), jpeg(seed=3)]
    assert [len(np.load(io.BytesIO(file))) for file in labels] == [2, 0, 0]
