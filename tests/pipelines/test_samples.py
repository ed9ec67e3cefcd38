"""Cameras, clips, masks, class lists and augmentation through the live server."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import webdataset
from PIL import Image
from tritonclient.utils import InferenceServerException

from dalidet import InputError
from dalidet.admit.samples import stack_files
from dalidet.builds.inventory import read_configs
from dalidet.client import Detector, replay
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.ensembles.configs import Model
from dalidet.pipelines.ensembles.layout import models_of
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from tests.support.models.onnx_models import save_onnx
from tests.support.sample_cases import CAMERAS, LISTS, SAMPLES, assert_sample, members_for
from tests.support.samples import encode, jpeg, npy, picture, png, write_tar
from tests.support.servers import copy_of, dalidet, editing, executions, plain_call, started


@pytest.fixture(scope="module")
def live(sample_repository, tmp_path_factory):
    repository = copy_of(sample_repository, tmp_path_factory.mktemp("live"))
    for name in SAMPLES:
        with editing(repository / f"{name}_prepare_sample") as config:
            config.dynamic_batching.max_queue_delay_microseconds = 30_000  # so that requests meet in a batch
            config.instance_group[0].count = 1
    wanted = ["cameras_evaluate", "cameras_detect", *(f"{name}_sample" for name in SAMPLES)]
    with started(repository, only=wanted) as server:
        yield server


@pytest.fixture(scope="module")
def clients(live):
    with ExitStack() as stack:
        yield {name: stack.enter_context(Detector(live.grpc_url, name=name)) for name in SAMPLES}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_option_matches_numpy_and_pillow_alone_and_in_a_mixed_batch(live, clients, name):
    cases = [(0, (83, 101)), (300, (200, 90)), (1, (40, 133)), (0, (64, 96)), (7, (151, 240)), (40, (30, 21))] * 2
    samples = [members_for(name, count, size_hw, seed) for seed, (count, size_hw) in enumerate(cases)]
    alone = [clients[name].sample(members, seed=seed) for seed, members in enumerate(samples)]
    for outputs, members in zip(alone, samples, strict=True):
        assert_sample(outputs, name, members)

    before = executions(live, f"{name}_prepare_sample")
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda seed: clients[name].sample(samples[seed], seed=seed), reversed(range(12))))
    requests, batches = executions(live, f"{name}_prepare_sample", since=before, at_least=12)
    assert batches < requests == 12
    for first, again in zip(alone, reversed(together), strict=True):
        np.testing.assert_equal(again, first)  # the same seed, whatever came before


def test_a_box_still_encloses_its_objects_pixels_over_200_seeds(clients):
    ids = np.zeros((120, 160), np.uint8)
    rows = np.array([[5, 8, 40, 50, 1], [60, 40, 110, 70, 2], [130, 90, 157, 118, 3]])
    for x1, y1, x2, y2, number in rows:
        ids[y1:y2, x1:x2] = number
    members = {f"{camera}.png": png(120, 160) for camera in CAMERAS} | {"mask.png": encode(Image.fromarray(ids))}
    members |= {
        "label.npy": npy(rows / [160, 120, 160, 120, 1]),
        "classes.npy": npy([]),
        "box_classes.npy": npy(rows[:, 4]),
    }
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda seed: clients["joined"].sample(members, seed=seed), range(200)))

    for outputs in answers:
        targets = outputs["CANVAS_TARGETS"][: outputs["TARGET_COUNT"][0]]
        assert outputs["BOX_MULTI_HOT"][: len(targets)].argmax(axis=1).tolist() == targets[:, 4].tolist()
        for number in set(np.unique(outputs["MASK"])) - {0, 255}:
            ys, xs = np.nonzero(outputs["MASK"] == number)
            [box] = targets[targets[:, 4] == number, :4]
            np.testing.assert_allclose([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], box, atol=0.501)
    geometries = np.array([outputs["GEOMETRY"] for outputs in answers])
    assert len(np.unique(geometries, axis=0)) == 199  # seeds 13 and 160 round to the same whole-pixel crop
    assert 75 < (geometries[:, 2] < 0).sum() < 125
    assert {outputs["TARGET_COUNT"][0] for outputs in answers} >= {2, 3}


def test_a_gpu_builds_warm_up_runs_under_small_limits_and_starts_with_a_full_batch(tmp_path):
    sample = SAMPLES["augmented_clip"] | LISTS | {"clip": {"max_frames": 6}}
    path = save_onnx(tmp_path / "yolo.onnx", "raw")
    recipe = Recipe(model=str(path), sample=sample, max_pixels=99, max_batch_size=3, engine="onnx")
    repository = build_repository(recipe.model_copy(update={"device": "cpu"}), tmp_path / "repository")
    first_batches = {}
    for role, model in models_of(plan(recipe.model_copy(update={"device": "gpu"}), open_source(recipe))).items():
        if model.config.model_warmup:
            config = read_configs(repository)[role]
            config.ClearField("model_warmup")
            config.model_warmup.extend(model.config.model_warmup)
            Model(config, {name: file for name, file in model.files.items() if "warmup" in name}).write(repository)
            first_batches[role] = (config.model_warmup[0].batch_size, config.max_batch_size)
    assert first_batches == {"decode_image": (3, 3), "prepare_sample": (2, 2), "detector": (3, 3)}
    with started(repository, only=["detect", "sample"]) as server:  # a warm-up that fails stops the start
        assert plain_call(server, "detect", IMAGE=jpeg(9, 9))["COUNT"].shape == (1, 1)


def test_every_bit_of_the_seed_counts(clients):
    members = members_for("augmented_clip", 1)
    seeds = [0, 1, -1, 2**31, 2**32, 2**40, 2**62, -(2**63)]
    assert len({clients["augmented_clip"].sample(members, seed=seed)["GEOMETRY"].tobytes() for seed in seeds}) == len(
        seeds
    )


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([jpeg()] * 6, r"6 frames; it needs from 1 to 5 \(max_frames\)"),
        ([jpeg(), jpeg(), jpeg(90, 121)], "frame 2: it is 121 x 90 pixels, and frame 0 is 120 x 90"),
        ([jpeg(), jpeg()[:999]], "frame 1: the JPEG file is cut short"),
    ],
    ids=["too many", "unequal", "cut"],
)
def test_a_bad_clip_is_refused_for_a_plain_caller(live, frames, cause):
    with pytest.raises(InferenceServerException, match=cause):
        plain_call(live, "clip_sample", FRAMES=stack_files(frames)[None], LABELS=npy([]))


@pytest.mark.parametrize(
    ("member", "content", "cause"),
    [
        ("mask.png", encode(Image.new("L", (83, 101))), "the mask is 83 x 101 pixels, and its image 101 x 83"),
        ("mask.png", png(83, 101), "the mask holds colours"),
        ("mask.png", encode(Image.new("L", (101, 83)), "JPEG"), "a lossy format would blur the ids"),
        ("classes.npy", npy([300]), "CLASS_IDS: 300 is no class id from 0 to 299"),
        ("box_classes.npy", npy([[1, 2]]), r"shape \(1, 2\); expected \(2, k\)"),
        ("SWIR.webp", b"", "IMAGE_SWIR: the file is empty"),
        ("LWIR.webp", None, "the sample has no image LWIR"),
    ],
    ids=range(7),
)
def test_a_bad_member_is_named(clients, member, content, cause):
    members = members_for("cameras", 2) | {member: content}
    with pytest.raises(InputError, match=cause):
        clients["cameras"].sample({name: file for name, file in members.items() if file is not None})


def test_three_webp_cameras_from_shardwriter_replay_with_no_conversion(live, clients, tmp_path):
    pictures = [{camera: picture(seed=3 * key + index) for index, camera in enumerate(CAMERAS)} for key in range(7)]
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=4, verbose=0) as writer:
        for key, cameras in enumerate(pictures):
            files = {f"{name}.webp": encode(image, "WEBP", lossless=True) for name, image in cameras.items()}
            found = clients["cameras"].detect(files["SWIR.webp"])
            rows = np.column_stack([found.boxes_xyxy / [120, 90, 120, 90], found.class_ids])[: key + 1]
            writer.write({"__key__": f"k{key}", **files, "label.npy": rows})
    scores = {}
    for flags in ([], ["--member", "SWIR"]):
        done = dalidet(
            "replay", tmp_path, "--url", live.grpc_url, "--name", "cameras", "--out", tmp_path / "out", *flags
        )
        metrics = json.loads((tmp_path / "out/metrics.json").read_text())
        assert (done.status, metrics["samples"]) == (0, 7), done.err
        scores[bool(flags)] = metrics["ar100"]
    assert scores[False] < scores[True] == 1  # the labels are SWIR's own detections


@pytest.mark.parametrize("name", SAMPLES)
def test_whole_samples_replay_from_shards(live, tmp_path, name):
    members = {f"k{seed}.{key}": file for seed in range(6) for key, file in members_for(name, seed, seed=seed).items()}
    shard = write_tar(tmp_path / "a.tar", members | {"k5.label.npy": b"oops"})
    metrics = replay(shard, tmp_path, url=live.grpc_url, name=name, ensemble="sample")
    assert [metrics[key] for key in ("samples", "answered", "failed", "ap", "warnings")] == [6, 5, 1, None, []]
    assert json.load(io.BytesIO((tmp_path / "failures.jsonl").read_bytes()))["key"] == "k5"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cameras": ["a", "A"]}, "different names"),
        ({"cameras": ["a"], "clip": {"max_frames": 2}}, "cameras or a clip"),
        ({"augment": {"crop": 0}}, "sample.augment.crop"),
        ({"box_classes": 3, "boxes": False}, "box_classes needs boxes"),
    ],
)
def test_options_that_do_not_fit_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Recipe(sample=settings)
