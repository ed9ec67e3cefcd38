"""Other people's shards whose boxes are in JSON or apart from their class ids, written by `webdataset`."""

import json

import numpy as np
import pytest
import webdataset
from torch import from_numpy
from torchvision.ops import box_convert

from dalidet import InputError
from dalidet.client import replay, verify
from tests.support import references
from tests.support.loaders import sparing_loader
from tests.support.samples import boxes, jpeg
from tests.support.servers import dalidet

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

IMAGE = jpeg()
ROWS = {f"cam.{count}": boxes(count, seed=count).astype(float).round(1) for count in (5, 0, 1, 4, 2)}
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def in_layout(rows, layout):
    return box_convert(from_numpy(rows[:, :4]), "xyxy", layout).numpy()


def listed(rows, layout="xyxy"):
    return in_layout(rows, layout).tolist()


def ids(rows):
    return rows[:, 4].astype(int).tolist()


def annotations(rows, layout="xywh", **more):
    return [{"bbox": box, "category_id": one, **more} for box, one in zip(listed(rows, layout), ids(rows), strict=True)]


def hugging_face(rows, layout="xywh", **more):
    return {"json": {"width": 120, "objects": {"bbox": listed(rows, layout), "category": ids(rows), **more}}}


FORMS = {
    "two arrays": lambda rows: {"boxes.npy": rows[:, :4], "labels.npy": rows[:, 4].astype(int)},
    "bbox and classes": lambda rows: {"bbox.npy": rows[:, :4], "classes.npy": rows[:, 4:], "depth.npy": np.eye(4)},
    "a layout in the member's name": lambda rows: {"boxes_cxcywh.npy": in_layout(rows, "cxcywh"), "npy": rows[:, 4]},
    "two lists": lambda rows: {"boxes.json": listed(rows), "labels.json": ids(rows)},
    "JSON and an array": lambda rows: {"json": {"boxes": listed(rows)}, "labels.npy": rows[:, 4].astype(int)},
    "torchvision's target": lambda rows: {"json": {"boxes": listed(rows), "labels": ids(rows), "name": "007"}},
    "COCO annotations": lambda rows: {"json": annotations(rows)},
    "nested annotations": lambda rows: {"meta.json": {"url": "x"}, "json": {"gt": {"annotations": annotations(rows)}}},
    "Detectron2's": lambda rows: {"json": {"annotations": annotations(rows, "xyxy", bbox_mode=0)}},
    "a layout in the key": lambda rows: {"json": {"bbox_xywh": listed(rows, "xywh"), "class_ids": ids(rows)}},
    "named corners": lambda rows: {
        "json": {"objects": [{"box": dict(zip(CORNERS, row, strict=False)), "label": row[4]} for row in rows.tolist()]}
    },
    "flat corners": lambda rows: {
        "json": {"boxes": [dict(zip((*CORNERS, "class"), row, strict=True)) for row in rows.tolist()]}
    },
}


def write(path, form, samples=ROWS, changes=None):
    with webdataset.TarWriter(str(path)) as writer:
        for key, rows in samples.items():
            members = {"jpg": IMAGE} | form(rows) | (changes or {}).get(key, {})
            writer.write({"__key__": key} | {name: one for name, one in members.items() if one is not None})
    return path


def assert_truth(out, expected):
    truth = json.loads((out / "ground_truth.json").read_text())
    assert [image["file_name"] for image in truth["images"]] == list(expected)
    for image, rows in zip(truth["images"], expected.values(), strict=True):
        found = [[*one["bbox"], one["category_id"]] for one in truth["annotations"] if one["image_id"] == image["id"]]
        wanted = np.column_stack([in_layout(rows, "xywh"), rows[:, 4]])
        np.testing.assert_allclose(np.reshape(found, (-1, 5)), wanted, atol=2e-3)  # the file has three decimals


def targets_of(shard, recipe, **options):
    with sparing_loader(shard, recipe, batch_size=len(ROWS), **options) as loader:
        [batch] = loader
    return batch.targets.cpu().numpy()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_boxes(server, tmp_path, form):
    metrics = replay(write(tmp_path / "a.tar", FORMS[form]), tmp_path, url=server.grpc_url)
    assert metrics["failed"] == 0
    assert_truth(tmp_path, ROWS)


def test_the_loader_reads_boxes_in_the_builds_stated_format(recipe, repository, tmp_path):
    expected = targets_of(write(tmp_path / "rows.tar", lambda rows: {"npy": rows}), repository)
    assert (expected[..., 4] >= 0).sum() == 12
    np.testing.assert_array_equal(targets_of(write(tmp_path / "a.tar", FORMS["two arrays"]), repository), expected)
    for layout in ("xyxy", "xywh"):
        stated = recipe.model_copy(update={"label_format": layout})
        shard = write(tmp_path / "b.tar", lambda rows, layout=layout: hugging_face(rows, layout))
        np.testing.assert_allclose(targets_of(shard, stated), expected, atol=1e-3)
    np.testing.assert_allclose(
        targets_of(write(tmp_path / "c.tar", FORMS["flat corners"]), stated), expected, atol=1e-3
    )
    with pytest.raises(InputError, match="cannot be xywh: a box then runs far out of the image"):
        targets_of(write(tmp_path / "d.tar", lambda rows: hugging_face(rows, "xyxy")), stated)


def test_crowds_are_kept_in_replay_verify_and_the_loader(server, repository, labelled, tmp_path):
    samples = dict(list(labelled.items())[:10])
    truth = references.coco_truth(samples)
    for one in truth["annotations"][::3]:
        one["iscrowd"] = 1
    with webdataset.TarWriter(str(shard := tmp_path / "a.tar")) as writer:
        for key, (image, _) in samples.items():
            own = [one for one in truth["annotations"] if one["image_id"] == int(key)]
            writer.write({"__key__": key, "jpg": image, "json": {"annotations": own}})
    metrics = replay(shard, tmp_path / "out", url=server.grpc_url, processes=2)
    assert metrics["ap"] == pytest.approx(references.coco_stats(truth, tmp_path / "out/detections.json")[0], abs=5e-4)
    objects = sum(not one["iscrowd"] for one in truth["annotations"])
    assert sum(entry["objects"] for entry in metrics["per_class"]) == objects
    verdict = verify(shard, tmp_path / "verified", url=server.grpc_url)
    assert (verdict["unlabelled"], verdict["ap"]["served"]) == (0, pytest.approx(metrics["ap"], abs=1e-3))
    with sparing_loader(shard, repository, batch_size=10, drop_crowds=True) as loader:
        assert [int((batch.targets[..., 4] >= 0).sum()) for batch in loader] == [objects]


SMALL = {f"k{index}": np.array([[8, 8, 40, 32 + index, 0.0]]) for index in range(3)}  # xywh reads as sound corners
REFUSED = {
    "objects.bbox in the .json may hold xyxy or xywh or cxcywh boxes, and the build states no": hugging_face,
    "its areas are those of another layout": lambda rows: {
        "json": {"boxes": listed(rows, "xywh"), "labels": [0], "area": [in_layout(rows, "xywh")[0, 2:].prod()]}
    },
    "ends before it begins": lambda rows: {"boxes.npy": np.array([[50, 50, 10, 10]]), "labels.npy": rows[:, 4]},
    "are normalised": lambda rows: {"boxes.npy": rows[:, :4] / 120, "labels.npy": rows[:, 4]},
    "both annotations.bbox .* and predictions.bbox": lambda rows: {
        "json": {"annotations": annotations(rows), "predictions": annotations(rows)}
    },
    "class names, such as 'cat'": lambda rows: {"json": {"boxes": listed(rows), "labels": ["cat"]}},
    "different class ids": lambda rows: {"json": annotations(rows, label=3)},
    "has no class ids": lambda rows: {"boxes.npy": rows[:, :4], "track_ids.npy": np.array([7])},
    "either may hold the classes": lambda rows: {"boxes.npy": np.tile(rows, (5, 1)), "labels.npy": np.arange(5)},
    "list of 5 numbers": lambda rows: {"class_ids.npy": np.array([0, 0, 2, 2, 1])},
    "only from .npy and .json": lambda rows: {"boxes.txt": "8 8 40 32", "labels.npy": np.array([0, 0, 2, 2, 1])},
    "no boxes under a known key": lambda rows: {"json": {"rects": listed(rows)}},
    "more than one .npy": lambda rows: {"a.npy": rows, "b.npy": rows},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_for_certain_is_refused_once(server, repository, tmp_path, cause):
    shard = write(tmp_path / "a.tar", REFUSED[cause], SMALL)
    done = dalidet("replay", shard, "--url", server.grpc_url, "--out", tmp_path / "out")
    assert (done.status, done.err.count("sample k")) == (2, 1)
    assert not (tmp_path / "out/metrics.json").exists()
    with pytest.raises(InputError, match=rf"a\.tar: sample k0: .*{cause}"):
        sparing_loader(shard, repository, batch_size=1, on_error="skip")


def test_one_bad_sample_fails_alone_and_five_class_ids_are_no_box(server, tmp_path):
    changes = {"cam.5": {"boxes.npy": None}, "cam.4": {"labels.npy": np.arange(3)}}
    replay(write(tmp_path / "a.tar", FORMS["two arrays"], changes=changes), tmp_path, url=server.grpc_url)
    failures = {one["key"]: one["error"] for one in map(json.loads, (tmp_path / "failures.jsonl").open())}
    assert failures == {
        "cam.5": "the sample has no boxes in any of jpg, labels.npy",
        "cam.4": "boxes.npy has 4 boxes, but there are 3 class ids",
    }
    assert_truth(tmp_path, {key: rows[:0] if key in changes else rows for key, rows in ROWS.items()})


def test_json_labels_without_their_image_count_as_missed(server, tmp_path):
    shard = write(tmp_path / "a.tar", FORMS["COCO annotations"], SMALL, changes={"k1": {"jpg": None}})
    assert replay(shard, tmp_path, url=server.grpc_url)["failed"] == 1
    assert_truth(tmp_path, SMALL)


def test_rows_win_over_json_and_their_repeats_are_named(server, tmp_path):
    doubled = {key: np.vstack([rows, rows[:1]]) for key, rows in ROWS.items()}
    shard = write(tmp_path / "a.tar", lambda rows: {"npy": rows, "json": {"bbox": [[1, 2, 3, 4]]}}, doubled)
    warnings = replay(shard, tmp_path, url=server.grpc_url)["warnings"]
    assert [one for one in warnings if one.startswith("4 of the 16 label rows repeat another") and "caps the AP" in one]
    assert_truth(tmp_path, doubled)
