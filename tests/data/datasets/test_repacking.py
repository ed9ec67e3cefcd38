"""Packing again, while it is interrupted or while the shards are in use."""

import io
import json
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import pytest

from dalidet import DalidetError, InputError
from dalidet.client import pack, replay, verify
from dalidet.data.shards import shard_set
from tests.support.loaders import sparing_loader
from tests.support.samples import jpeg
from tests.support.servers import run


def data_set(folder, first, count=6):
    """Image n has one box, whose x1 is n / 10. All files have one length, so that offsets fit any pack."""
    numbers = range(first, first + count)
    (folder / "a.jpg").write_bytes(jpeg(128, 128))
    coco = {
        "images": [{"id": number, "file_name": "a.jpg"} for number in numbers],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [n / 10, 1, 20, 20]} for n in numbers],
    }
    (folder / f"{first}.json").write_text(json.dumps(coco))
    return folder / f"{first}.json"


def ids_in(loader):
    return [target["image_id"] for batch in loader for target in batch.targets]


def loader_of(shards, repository, **options):
    return sparing_loader(shards, repository, batch_size=50, targets="dicts", **options)


@pytest.mark.parametrize("moves", [0, 1, 4, 7, 10, 12])
def test_ctrl_c_while_publishing_leaves_one_whole_pack(repository, tmp_path, monkeypatch, moves):
    pack(data_set(tmp_path, 10), tmp_path / "out", shard_size=2)
    source, countdown = data_set(tmp_path, 20, 4), iter(range(moves, -99, -1))

    def interrupting(move):
        def moved(*paths):
            if not next(countdown):
                raise KeyboardInterrupt
            return move(*paths)

        return moved

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupting(Path.rename))
        patch.setattr(Path, "replace", interrupting(Path.replace))
        pack(source, tmp_path / "out", shard_size=2)
    assert ids_in(loader_of(tmp_path / "out", repository)) == [20, 21, 22, 23]
    assert len(list((tmp_path / "out").iterdir())) == 5  # with the receipt


KILLED = """
import os, sys
from dalidet.client import pack
def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]) == sys.argv[2] + "/shard-000001.tar":
        os.kill(os.getpid(), 9)
sys.addaudithook(kill)
pack(*sys.argv[1:], shard_size=2)
"""


def test_a_pack_killed_while_publishing_is_refused_until_it_is_run_again(server, repository, tmp_path):
    out = tmp_path / "out"
    pack(data_set(tmp_path, 10), out, shard_size=2)
    assert run(sys.executable, "-c", KILLED, data_set(tmp_path, 20), out).status == -signal.SIGKILL
    for shards in (out, out / "*.tar"):
        for read in (replay, verify):
            with pytest.raises(InputError, match="holds part of a pack"):
                read(shards, tmp_path / read.__name__, url=server.grpc_url)
        with pytest.raises(InputError, match="holds part of a pack"):
            loader_of(shards, repository)
    pack(tmp_path / "20.json", out, shard_size=2)
    assert ids_in(loader_of(out, repository)) == list(range(20, 26))
    assert len(list(out.iterdir())) == 7


def test_a_live_loader_keeps_the_shards_that_it_holds_open_and_stops_at_any_other(repository, tmp_path):
    pack(data_set(tmp_path, 100, 260), tmp_path / "out", shard_size=1)
    few = loader_of(tmp_path / "out/shard-00000{0..3}.tar", repository)
    many = loader_of(tmp_path / "out", repository, on_error="skip")
    pack(data_set(tmp_path, 500, 260), tmp_path / "out", shard_size=1)
    assert ids_in(few) == [100, 101, 102, 103]
    with pytest.raises(DalidetError, match=r"shard-000256\.tar was changed or removed while it was in use"):
        ids_in(many)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_copied_over_in_place_stops_a_live_loader(repository, tmp_path, workers):
    [shard] = pack(data_set(tmp_path, 10), tmp_path / "out")
    loader = loader_of(shard, repository, on_error="skip", workers=workers)
    shutil.copyfile(pack(data_set(tmp_path, 20), tmp_path / "other")[0], shard)
    with pytest.raises(DalidetError, match="was changed or removed"):
        ids_in(loader)


@pytest.mark.parametrize(
    ("read", "options"), [(replay, {"concurrency": 1}), (replay, {"processes": 2, "repeat": 300}), (verify, {})]
)
def test_packing_again_stops_a_live_run(server, tmp_path, read, options):
    pack(data_set(tmp_path, 10), tmp_path / "shards", shard_size=1)

    def repack(done, _):
        if done == 1:
            pack(data_set(tmp_path, 20), tmp_path / "shards", shard_size=1)

    with pytest.raises(DalidetError, match="was changed or removed"):
        read(tmp_path / "shards", tmp_path / "out", url=server.grpc_url, on_progress=repack, **options)
    assert not list((tmp_path / "out").glob("*.json"))


def test_a_shard_that_goes_just_as_it_is_opened_counts_as_changed(tmp_path, monkeypatch):
    [shard] = pack(data_set(tmp_path, 10), tmp_path / "shards")
    shards, open_tar = shard_set.ShardSet.of(shard), shard_set.open_plain_tar
    monkeypatch.setattr(shard_set, "open_plain_tar", lambda *given: shard.unlink() or open_tar(*given))
    with pytest.raises(DalidetError, match="was changed or removed"):
        shards.open(str(shard))


def test_a_cut_shard_is_named_and_can_be_deleted_and_packed_again(repository, tmp_path):
    source, out = data_set(tmp_path, 10), tmp_path / "shards"
    _, cut, _ = pack(source, out, shard_size=2)
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"shard-000001\.tar was not written .* delete it if it is an old or damaged"):
        pack(source, out)
    cut.unlink()
    pack(source, out, shard_size=2)
    assert ids_in(loader_of(out, repository)) == list(range(10, 16))


def test_pack_replaces_nothing_of_the_users(tmp_path):
    source, out = data_set(tmp_path, 10), tmp_path / "shards"
    [shard] = pack(source, out)
    for name in ("shard-000001.idx", "other.tar"):
        (out / name).write_text("mine")
        with pytest.raises(InputError, match=f"{name} was not written by dalidet pack"):
            pack(source, out, shard_size=3, on_progress=lambda *_: pytest.fail("the work began"))
        (out / name).unlink()
    with pytest.raises(InputError, match=r"late\.tar was not written"):
        pack(source, out, on_progress=lambda *_: (out / "late.tar").write_text("mine"))
    assert sorted(path.name for path in out.iterdir()) == [
        ".dalidet-pack.json",
        "late.tar",
        "shard-000000.idx",
        shard.name,
    ]
    (out / "late.tar").unlink()
    with tarfile.open(shard, "a") as tar:
        tar.addfile(tarfile.TarInfo("mine.jpg"), io.BytesIO())
    with pytest.raises(InputError, match=r"shard-000000\.tar .* has been changed since"):
        pack(source, out)
