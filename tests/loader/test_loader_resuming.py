"""The loader after a checkpoint, and after a fork."""

import itertools
import json
import sys

import pytest
import torch

from dalidet import InputError
from tests.support.loaders import sparing_loader
from tests.support.samples import boxes, jpeg, members_of, write_tar
from tests.support.servers import run

AUGMENTED = {"seed": 5, "sample": {"augment": {"crop": 0.5, "flip": 0.5}}}


def assert_same_batches(found, expected):
    assert [(batch.keys, batch.seeds) for batch in found] == [(batch.keys, batch.seeds) for batch in expected]
    for one, other in zip(found, expected, strict=True):
        assert torch.equal(one.images, other.images) and torch.equal(one.targets, other.targets)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 6, "shuffle": True, "workers": 2},
        {"batch_size": 3, "shuffle": True, "rank": 1, "world_size": 3},
        {"balance": (2, 3)},
    ],
    ids=["workers", "ranks", "balance"],
)
def test_a_state_from_any_step_gives_the_remaining_batches(repository, shards, options):
    first, batches, states = sparing_loader(shards, repository, **AUGMENTED, **options), [], []
    for _ in range(3):
        for batch in first:
            batches.append(batch)
            states.append(saved(first))
    steps, resumed = len(first), sparing_loader(shards, repository, **AUGMENTED, **options)
    for taken in (steps + 2, 2 * steps):
        resumed.load_state_dict(state := states[taken - 1])
        assert saved(resumed) == state
        rest = []
        for epoch in range(state["epoch"], 3):
            resumed.set_epoch(epoch)
            rest += resumed
        assert_same_batches(rest, batches[taken:])
    assert (saved(resumed)["epoch"], saved(resumed)["step"]) == (3, 0)


def test_one_ranks_state_serves_another(repository, shards):
    zero, one = (
        sparing_loader(shards, repository, batch_size=4, shuffle=True, rank=rank, world_size=2) for rank in range(2)
    )
    expected = list(one)
    assert len(list(itertools.islice(zero, 2))) == 2
    one.load_state_dict(saved(zero))
    assert_same_batches(list(one), expected[2:])


def test_a_generator_resumes_after_a_step_that_was_all_skipped(repository):
    def samples():
        return ((str(key), b"oops" if key in (2, 3) else jpeg(seed=key), boxes(1)) for key in range(8))

    first, resumed = (sparing_loader(samples, repository, batch_size=2, on_error="skip") for _ in range(2))
    assert [batch.keys for batch in itertools.islice(first, 2)] == [["0", "1"], ["4", "5"]]
    resumed.load_state_dict(saved(first))
    assert [batch.keys for batch in resumed] == [["6", "7"]]
    assert [key for key, _ in resumed.skipped] == ["2", "3"]


def test_a_state_of_other_steps_is_refused(repository, shards, labelled, tmp_path):
    loader = sparing_loader(shards, repository, batch_size=4)
    reordered = write_tar(tmp_path / "a.tar", members_of(dict(reversed(labelled.items()))))
    states = {
        "batch_size 5 and this loader has 4": saved(sparing_loader(shards, repository, batch_size=5)),
        "saved with keys": saved(sparing_loader(reordered, repository, batch_size=4)),
        "newer format 2": saved(loader) | {"version": 2},
        "not what a loader's state_dict returns": {"epoch": 1},
    }
    for cause, state in states.items():
        with pytest.raises(InputError, match=cause):
            loader.load_state_dict(state)


FORKED = """
import multiprocessing, os, signal, sys, zlib
from dalidet import InputError
from dalidet.loader import Loader

def made(workers):
    return Loader(*sys.argv[1:], batch_size=8, framework="dlpack", device="cpu", workers=workers)

def epoch(loader):
    signal.alarm(30)
    print(zlib.crc32(b"".join(batch.images.tobytes() for batch in loader)), flush=True)

for workers in (0, 1):
    loader = made(workers)
    epoch(loader)
    begun = iter(loader)
    next(begun)
    if not os.fork():
        epoch(loader)
        epoch(made(workers))
        try:
            next(begun)
        except InputError as error:
            print(error)
        sys.exit()
    assert os.wait()[1] == 0
    assert len(list(begun)) == 4
daemon = multiprocessing.get_context("fork").Process(target=epoch, args=[loader], daemon=True)
daemon.start()
daemon.join()
"""


def test_a_forked_child_gets_the_same_batches_and_exits(repository, shards):
    done = run(sys.executable, "-c", FORKED, shards, repository)
    assert done.status == 0, done.err
    lines = done.out.splitlines()
    refusal = "this loop began before the process was forked; start a new loop over the loader"
    assert lines == [lines[0], lines[0], lines[0], refusal] * 2 + [lines[0]]
