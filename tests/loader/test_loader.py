"""The loader against the live server, and its epochs."""

import collections
import json
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from dalidet import InputError
from dalidet.client import pack
from dalidet.loader import Loader
from tests.support.loaders import sparing_loader
from tests.support.sample_cases import SAMPLES, assert_sample, members_for
from tests.support.samples import UNDECODABLE, boxes, jpeg, members_of, npy, write_tar
from tests.support.servers import ROOT, run


def on_host(tensor):
    return tensor.cpu().numpy()


def keys_of(loader):
    return [key for batch in loader for key in batch.keys]


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_equal_those_of_the_preprocess_ensemble(repository, detector, shards, labelled, workers):
    batches = list(Loader(shards, repository, batch_size=3, workers=workers))  # all kept while the later are made
    assert [len(batch) for batch in batches] == [3] * 13 + [1]
    assert keys_of(batches) == list(labelled)
    for batch in batches:
        for row, key in enumerate(batch.keys):
            served = detector.preprocess(labelled[key][0], npy(labelled[key][1]))
            np.testing.assert_equal({name: on_host(batch.tensors[name][row]) for name in served}, served)
            np.testing.assert_equal(on_host(batch.images[row]), served["PIXELS"])
            np.testing.assert_equal(on_host(batch.targets[row]), served["CANVAS_TARGETS"])
            np.testing.assert_equal(on_host(batch.scales[row]), served["GEOMETRY"][2:4])


def test_a_recipe_gives_what_its_repository_gives(recipe, repository, shards):
    first, second = (next(iter(Loader(shards, one, batch_size=4))) for one in (recipe, repository))
    assert torch.equal(first.images, second.images)


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_options_match_numpy_and_pillow(sample_repository, tmp_path, name):
    samples = {f"k{seed}": members_for(name, count, seed=seed) for seed, count in enumerate([0, 300, 1, 7, 0])}
    files = {f"{key}.{member}": file for key, members in samples.items() for member, file in members.items()}
    loader = sparing_loader(
        write_tar(tmp_path / "a.tar", files), sample_repository, name=name, batch_size=4, world_size=2, rank=1
    )
    [batch] = loader
    assert (batch.keys, batch.is_padding.tolist()) == (["k3", "k4", ""], [False, False, True])
    assert batch.tensors["TARGET_COUNT"][2] == 0
    for batch in Loader(tmp_path, sample_repository, name=name, batch_size=4):
        for row, key in enumerate(batch.keys):
            assert_sample({name: on_host(rows[row]) for name, rows in batch.tensors.items()}, name, samples[key])


def test_dicts_hold_the_real_boxes_and_the_data_sets_ids(repository, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(32, 64))
    rows = [([1, 2, 10, 20], 0), ([5, 5, 0, 9], 0), ([0, 0, 30, 30], 1)]
    coco = {
        "images": [{"id": 77, "file_name": "a.jpg", "width": 64, "height": 32}],
        "categories": [{"id": 9, "name": "cat"}],
        "annotations": [
            {"id": index, "image_id": 77, "category_id": 9, "bbox": box, "iscrowd": crowd}
            for index, (box, crowd) in enumerate(rows, 1)
        ],
    }
    (tmp_path / "a.json").write_text(json.dumps(coco))
    shards = pack(tmp_path / "a.json", tmp_path / "shards")
    for drop_crowds, expected in ((False, [[2, 4, 22, 44], [0, 0, 60, 60]]), (True, [[2, 4, 22, 44]])):
        loader = sparing_loader(shards, repository, batch_size=2, targets="dicts", drop_crowds=drop_crowds)
        [[target]] = [batch.targets for batch in loader]
        assert (target["boxes"].tolist(), target["image_id"], loader.class_names) == (expected, 77, {9: "cat"})
        assert (target["labels"].tolist(), target["labels"].dtype) == ([9] * len(expected), torch.int64)


def test_epochs_reshuffle_and_can_be_had_again(repository, shards, labelled):
    loader = sparing_loader(shards, repository, batch_size=16, shuffle=True, seed=3, sample={"augment": {"crop": 0.5}})
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 3
    assert sorted(keys_of(first)) == sorted(keys_of(second)) == list(labelled)
    assert len({tuple(keys) for keys in (keys_of(first), keys_of(second), labelled)}) == 3
    assert len({seed for batch in first + second for seed in batch.seeds}) == 80
    next(iter(loader))  # an epoch that is left early
    loader.set_epoch(1)
    assert all(torch.equal(again.images, batch.images) for again, batch in zip(loader, second, strict=True))


DISTRIBUTED = """
import json, sys, torch.distributed as dist
from dalidet.loader import Loader
shards, repository, store, rank = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
loader = Loader(shards, repository, batch_size=3, shuffle=True, rank=int(rank), world_size=2, on_error="skip")
epochs = [[], []]
for epoch in epochs:
    for batch in loader:
        both = [None, None]
        dist.all_gather_object(both, list(zip(batch.keys, batch.is_padding.tolist())))  # hangs if steps differ
        epoch.append(both)
print(json.dumps(epochs))
"""


def test_two_processes_cover_an_uneven_data_set_exactly_once(repository, labelled, tmp_path):

    samples = dict(list(labelled.items())[:18])
    shard = write_tar(tmp_path / "a.tar", members_of(samples | {"bad": (b"oops", boxes(1))}))
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", DISTRIBUTED, shard, repository, tmp_path / "store"]
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(lambda rank: run(*command, rank, timeout=120), range(2)))
    assert [one.status for one in done] == [0, 0], done
    epochs = json.loads(done[0].out.splitlines()[-1])
    assert epochs[0] != epochs[1]
    for steps in epochs:
        assert [[len(rows) for rows in step] for step in steps] == [[3, 3]] * 3 + [[1, 1]]
        rows = [row for step in steps for rank in step for row in rank]
        assert sorted(key for key, is_padding in rows if not is_padding) == list(samples)


def test_balanced_batches_have_p_classes_of_k_samples(repository):
    classes = [[0]] * 30 + [[1]] * 4 + [[2, 0]] * 3 + [[3]] + [[]] * 2
    samples = [(jpeg(8, 8), [[0, 0, 5, 5, number] for number in numbers]) for numbers in classes]
    ranks = [list(sparing_loader(samples, repository, balance=(2, 3), rank=rank, world_size=2)) for rank in range(2)]
    assert [len(batches) for batches in ranks] == [4, 4]
    seen = collections.defaultdict(list)
    for batch in ranks[0] + ranks[1]:
        assert sorted(collections.Counter(batch.drawn_for).values()) == [3, 3]
        for key, number, targets in zip(batch.keys, batch.drawn_for, batch.targets, strict=True):
            assert number in targets[:, 4]
            seen[number].append(key)
    assert [len(keys) for keys in seen.values()] == [12] * 4
    assert [len(set(seen[number])) for number in range(4)] == [12, 4, 3, 1]
    with pytest.raises(InputError, match="asks for 5 classes in a batch, and the data has 4"):
        next(iter(sparing_loader(samples, repository, balance=(5, 1))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_raises_with_its_key_or_is_skipped(repository, labelled, tmp_path, workers):
    good = dict(list(labelled.items())[:3])
    bad = {"deep": (UNDECODABLE, boxes(1)), "cut": (jpeg()[:900], boxes(1)), "nan": (jpeg(), boxes(1) * np.nan)}
    shard = write_tar(tmp_path / "a.tar", members_of(good | bad))
    with pytest.raises(InputError, match=r"a\.tar: sample deep: the file is damaged"):
        list(Loader(shard, repository, batch_size=2, workers=workers))
    loader = Loader(shard, repository, batch_size=2, on_error="skip", workers=workers)
    for _ in range(2):
        assert keys_of(loader) == list(good)
        assert [key for key, _ in loader.skipped] == list(bad)


def test_more_shards_than_open_files(repository, tmp_path):
    for index in range(600):
        write_tar(
            tmp_path / f"{index:03d}.tar",
            {f"{index}.jpg": jpeg(8, 8), f"{index}.npy": npy([])},
            "w:gz" if index % 9 else "w",
        )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 400, limits[1]))
    try:
        assert keys_of(sparing_loader(tmp_path, repository, batch_size=100)) == list(map(str, range(600)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


WITHOUT_TORCH = """
import sys, jax
from dalidet.loader import Loader
batch = next(iter(Loader(sys.argv[1], sys.argv[2], batch_size=4, framework="dlpack")))
images, targets = jax.dlpack.from_dlpack(batch.images), jax.dlpack.from_dlpack(batch.targets)
print("torch" in sys.modules, float(abs(images).mean()), float(targets.max()))
"""


@pytest.mark.no_gpu
def test_jax_takes_a_batch_through_dlpack_with_no_torch(repository, shards):
    done = run(sys.executable, "-c", WITHOUT_TORCH, shards, repository)
    assert done.status == 0, done.err
    torch_imported, *found = done.out.split()
    batch = next(iter(Loader(shards, repository, batch_size=4)))
    assert torch_imported == "False"
    assert list(map(float, found)) == pytest.approx(
        [batch.images.abs().mean().item(), batch.targets.max().item()], rel=1e-4
    )


@pytest.mark.slow
def test_the_training_example_learns(repository, shards):
    done = run(sys.executable, ROOT / "examples/train.py", shards, repository)
    assert done.status == 0, done.err
    losses = list(map(float, re.findall(r"loss (\S+)", done.out)))
    assert losses[-1] < 0.85 * losses[0]


@pytest.mark.gpu
def test_batches_are_safe_on_a_busy_stream(repository, shards):
    loader = Loader(shards, repository, batch_size=2)
    expected = [tensor.clone() for batch in loader for tensor in (batch.images, batch.targets)]
    with torch.cuda.stream(torch.cuda.Stream()):
        late = []
        for batch in loader:  # each is dropped long before the stream gets to read it
            assert batch.images.is_cuda and batch.targets.is_cuda
            torch.cuda._sleep(30_000_000)
            late += [batch.images.clone(), batch.targets.clone()]
    torch.cuda.synchronize()
    assert all(map(torch.equal, late, expected))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "batch_size must be"),
        ({"batch_size": 4, "balance": (2, 3)}, "their product"),
        ({"batch_size": 1, "rank": 2, "world_size": 2}, "rank counts from 0"),
        ({"batch_size": 1, "rank": "0"}, "rank must be a whole number, not '0'"),
        ({"batch_size": 1, "targets": "list"}, "'padded' or 'dicts'"),
        ({"batch_size": 1, "device": "cuda:99"}, 'pass device="cpu"'),
        ({"batch_size": 1, "name": "other"}, "no build called 'other'"),
        ({"batch_size": 1, "sample": {"flip": 1}}, "sample.flip"),
    ],
)
def test_bad_options_are_named(repository, shards, options, cause):
    with pytest.raises(InputError, match=cause):
        Loader(shards, repository, **options)
