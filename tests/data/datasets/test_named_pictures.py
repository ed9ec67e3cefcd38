"""Exports that name each picture by a path, where its name alone would be ambiguous."""

import shutil

import numpy as np
import pytest

from dalidet.admit.labels import read_npy
from dalidet.client import pack
from dalidet.data.shards.shard_set import ShardSet
from tests.support.data.layouts import assert_packed_as, data_yaml, decoys, named, random_set, write, yolo_files
from tests.support.samples import jpeg
from tests.support.servers import dalidet


@pytest.mark.parametrize("prefix", ["", "./", "../", "/another/machine/"])
@pytest.mark.parametrize("split", ["val", "night"])
def test_a_split_of_a_data_yaml_may_list_its_images(tmp_path, prefix, split):
    samples, root = random_set(tmp_path / "pictures", 0), tmp_path / "set"
    yolo_files(samples, root / f"images/{split}", root / f"labels/{split}")
    yolo_files(decoys(samples), root / "images/train", root / "labels/train")
    lists = {one: [f"{prefix}images/{one}/{named(sample)}" for sample in samples[:4]] for one in ("train", split)}
    pack(data_yaml(root, **(lists if split == "val" else {split: lists[split]}), path="."), tmp_path / "out")
    assert_packed_as(list(tmp_path.glob("out/*.tar")), samples[:4])


def test_listed_images_go_with_folders_and_a_missing_one_is_named(tmp_path):
    samples, root = random_set(tmp_path / "pictures", 1), tmp_path / "set"
    yolo_files(samples[:2], root / "images/val", root / "labels/val")
    yolo_files(samples[2:], root / "images/more", root / "labels/more")
    data_yaml(root, val=["images/val", f"images/more/{named(samples[2])}", "images/more/gone.jpg"])
    done = dalidet("pack", root, "--out", tmp_path / "out")
    assert (done.status, "gone.jpg" in done.err) == (1, True)
    assert_packed_as(list(tmp_path.glob("out/*.tar")), samples[:3])


def write_xml(path, header, width):
    """Its box ends at the width of the picture that it belongs to."""
    edges = f"<xmin>1</xmin><ymin>1</ymin><xmax>{width}</xmax><ymax>9</ymax>"
    write(path, f"<annotation>{header}<object><name>cat</name><bndbox>{edges}</bndbox></object></annotation>")


def packed(out):
    """Each picture with the right edge of its box."""
    with ShardSet.of(out) as shards, shards.open(str(next(out.glob("*.tar")))) as shard:
        samples = [shard[position] for position in range(len(shard))]
        return {one.read("jpg", 10**6): np.ravel(read_npy(one.read("label.npy", 10**6)))[2] for one in samples}


@pytest.mark.parametrize("stems", [("1", "2"), ("a", "a_1"), ("a_1", "a"), ("cam1_a", "cam2_a")])
@pytest.mark.parametrize(
    "header",
    [
        "<filename>{}/a.jpg</filename>",
        "<filename>{}\\a.jpg</filename>",
        "<filename>/another/machine/{}/a.jpg</filename>",
        "<folder>{}</folder><filename>a.jpg</filename>",
    ],
)
def test_a_subfolder_in_a_voc_file_tells_two_pictures_apart(tmp_path, stems, header):
    root = tmp_path / "set"
    for stem, camera, width in zip(stems, ("cam1", "cam2"), (41, 42), strict=True):
        write(root / f"JPEGImages/{camera}/a.jpg", jpeg(30, width))
        write_xml(root / f"Annotations/{stem}.xml", header.format(camera), width)
    assert dalidet("pack", root, "--out", tmp_path / "out").status == 0
    assert packed(tmp_path / "out") == {jpeg(30, 41): 41, jpeg(30, 42): 42}


def test_the_subfolder_wins_over_a_picture_beside_it(tmp_path):
    root = tmp_path / "set"
    for stem, name, width in [("a", "cam/a.jpg", 41), ("b", "a.jpg", 42)]:
        write(root / "JPEGImages" / name, jpeg(30, width))
        write_xml(root / f"Annotations/{stem}.xml", f"<filename>{name}</filename>", width)
    pack(root, tmp_path / "out")
    assert packed(tmp_path / "out") == {jpeg(30, 41): 41, jpeg(30, 42): 42}


def test_a_missing_picture_is_not_taken_from_another_split(tmp_path):
    root = tmp_path / "set"
    for stem, width in [("a", 41), ("b", 42)]:
        write(root / f"train/{stem}.jpg", jpeg(30, width))
        write_xml(root / f"train/{stem}.xml", f"<folder>images</folder><filename>{stem}.jpg</filename>", width)
    shutil.copytree(root / "train", root / "valid")
    (root / "valid/a.jpg").unlink()
    (root / "valid/loop").symlink_to("loop")
    assert dalidet("pack", root, "--out", tmp_path / "out").status == 1
    assert packed(tmp_path / "out") == {jpeg(30, 42): 42}
