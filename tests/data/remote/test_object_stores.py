"""Files and shards in buckets, against the same ones on disk."""

import gzip
import json
import re
import tarfile
import tempfile
import uuid

import numpy as np
import pytest

from dalidet import DalidetError, InputError
from dalidet.client import merge, replay, verify
from dalidet.data.listing import Role, alternatives, search
from dalidet.data.remote import retries
from dalidet.data.remote.files import open_file, read_file
from dalidet.data.shards.shard import Shard, write_shard
from dalidet.data.shards.shard_set import ShardSet
from dalidet.data.stamp import DataChanged
from dalidet.data.store import find_shards
from dalidet.data.video import frames
from dalidet.loader.sources import ShardSource
from tests.data.shards.test_shards import web_server
from tests.support.data import buckets
from tests.support.data.videos import write_video
from tests.support.loaders import sparing_loader
from tests.support.samples import jpeg, npy, write_tar
from tests.support.servers import dalidet

NAMES = ["a/.hidden.tar", "a/0.tar", "a/1.tar", "a/1.tar.zst", "a/b/2.tar", "a/c [1] #+%20é.jpg", "ab/3.tar"]


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as monkeypatch:
        buckets.isolate(monkeypatch)
        import botocore.session

        server = buckets.S3()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        server.client = botocore.session.Session().create_client("s3")
        yield server
        server.stop()


@pytest.fixture
def upload(s3):
    """Puts files in a new bucket, or with None removes them, and returns its URL."""
    s3.client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))

    def put(files):
        for key, content in files.items():
            if content is None:
                s3.client.delete_object(Bucket=bucket, Key=key)
            else:
                s3.client.put_object(Bucket=bucket, Key=key, Body=content)
        s3.requests.clear()
        return f"s3://{bucket}"

    yield put
    s3.faults.clear()
    s3.wait()


@pytest.fixture
def upload_to_gcs(monkeypatch):
    buckets.isolate(monkeypatch)

    def put(files):
        objects.update(files)
        for name in [name for name in files if files[name] is None]:
            del objects[name]
        return "gs://data"

    with buckets.gcs(objects := {}) as address:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
        yield put


@pytest.fixture(params=["upload", pytest.param("upload_to_gcs", marks=pytest.mark.slow)])
def upload_to_either(request):
    return request.getfixturevalue(request.param)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def noise(count, size=20_000, seed=0):
    random = np.random.default_rng(seed)
    return [(f"k{key:03d}", {"jpg": random.bytes(size + key), "label.npy": npy([])}) for key in range(count)]


def flat(samples):
    return {f"{key}.{suffix}": file for key, members in samples for suffix, file in members.items()}


def contents(samples):
    return {f"{one.key}.{name}": one.read(name, 10**8) for one in samples for name in reversed(list(one.members))}


def by_tarfile(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.name != "__dalidet__"}


def list_files(source):
    searches = (search(pattern, deep=True) for pattern in alternatives(source))
    return [url for nodes in searches for url in sorted(node.path for node in nodes if node.role is Role.FILE)]


def test_prefixes_globs_and_braces(upload_to_either):
    bucket = upload_to_either({name: name.encode() for name in NAMES} | {"a/b/": b""})
    for find, pattern, expected in [
        (list_files, "", NAMES[1:]),
        (list_files, "/a", NAMES[1:-1]),
        (list_files, "/a/b/", ["a/b/2.tar"]),
        (list_files, "/a/0.tar", ["a/0.tar"]),
        (list_files, "/a*/?.tar", ["a/0.tar", "a/1.tar", "ab/3.tar"]),
        (list_files, "/a/**/[12].tar", ["a/1.tar", "a/b/2.tar"]),
        (list_files, "/{ab,a/b}", ["ab/3.tar", "a/b/2.tar"]),
        (list_files, f"/{NAMES[5]}", [NAMES[5]]),
        (find_shards, "/a", ["a/0.tar", "a/1.tar"]),
        (find_shards, "/a/{1..0}.tar", ["a/1.tar", "a/0.tar"]),
        (find_shards, "/a/?.tar", ["a/0.tar", "a/1.tar"]),
    ]:
        assert find(bucket + pattern) == [f"{bucket}/{name}" for name in expected]
    assert read_file(f"{bucket}/{NAMES[5]}", 99) == NAMES[5].encode()
    with pytest.raises(InputError, match=r"0\.tar has 7 bytes and the limit \(max_file_bytes\) is 6"):
        read_file(f"{bucket}/a/0.tar", 6)


def test_what_is_missing_is_named(upload_to_either):
    bucket = upload_to_either({"a/k.jpg": b"1"})
    scheme = bucket.partition(":")[0]
    for pattern, message in [
        (f"{bucket}/k.tar", f"there is no object at {bucket}/k.tar"),
        (f"{bucket}/a/*.tar", f"no object matches {bucket}/a/*.tar"),
        (f"{bucket}/a", f"{bucket}/a holds no .tar"),
        *[(f"{scheme}://absent/{key}", "there is no bucket called absent") for key in ("k.tar", "", "*.tar")],
        (f"{scheme}://me:s3/cret@b/k.tar", f"{scheme}://b/k.tar does not start with a bucket's name"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            ShardSet.of(pattern)


def test_missing_and_refused_credentials_are_named(s3, upload, monkeypatch):
    url = upload({"k": b"1"}) + "/k"
    s3.faults.append(403)
    with pytest.raises(InputError, match=f"cannot read {url}: Forbidden; check AWS_ACCESS_KEY_ID"):
        read_file(url, 9)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=f"cannot read {url}: Unable to locate credentials; check AWS_ACCESS_KEY_ID"):
        read_file(url, 9)


def test_passing_faults_are_waited_out_and_a_lasting_one_ends_the_run(s3, upload, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_DELAYS_S", [0] * 3)
    tar = write_tar(tmp_path / "a.tar", flat(noise(3))).read_bytes()
    url = upload({"a.tar": tar}) + "/a.tar"
    s3.faults += [503, None, "cut", 429, 500]
    assert read_file(url, len(tar)) == tar
    source = ShardSource(url)
    s3.faults += [503] * 5
    with pytest.raises(DalidetError, match=f"cannot read {url}: Service Unavailable") as caught:
        source.read([0])
    assert not isinstance(caught.value, InputError)  # which would count as one bad sample
    assert s3.faults == [503]


def test_a_file_reads_and_seeks_as_on_disk(upload_to_either, tmp_path):
    random = np.random.default_rng(0)
    content = random.bytes(3 * 10**6)
    write_video(tmp_path / "a.mp4")
    bucket = upload_to_either(files_in(tmp_path) | {"noise": content, "empty": b""})
    with open_file(f"{bucket}/noise") as file:
        for offset, size in [*random.integers(0, [len(content), 200_000], (12, 2)), (len(content) - 5, 9)]:
            assert (file.seek(offset), file.read(size)) == (offset, content[offset : offset + size])
    assert read_file(f"{bucket}/empty", 0) == b""
    np.testing.assert_equal(list(frames(f"{bucket}/a.mp4")), list(frames(tmp_path / "a.mp4")))


def test_a_web_file_is_read_whole_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_DELAYS_S", [0] * 2)
    content = write_video(tmp_path / "a.mp4").read_bytes()
    with web_server(tmp_path, ["cut", 503]) as site:
        url = site + "/a.mp4?signature=s3cret"
        assert read_file(url, len(content)) == content
        np.testing.assert_equal(list(frames(url)), list(frames(tmp_path / "a.mp4")))
        with pytest.raises(InputError, match=r"a\.mp4 has more bytes than the limit"):
            read_file(url, len(content) - 1)
        with pytest.raises(InputError, match=f"^{site}/a.mp4 is not a valid URL"):
            read_file(url.replace("//", "//me:s3cret@"), 9)


@pytest.mark.parametrize("layout", ["together", "apart", "indexed"])
def test_a_plain_tar_takes_few_requests_and_no_copy(s3, upload, tmp_path, monkeypatch, layout):
    samples, path = noise(200), tmp_path / "a.tar"
    if layout == "indexed":
        write_shard(path, {0: "cat"}, samples)
    else:
        write_tar(path, sorted(flat(samples).items(), key=lambda item: layout == "apart" and item[0][4:]))
    url, size = upload(files_in(tmp_path)) + "/a.tar", path.stat().st_size
    monkeypatch.delattr(tempfile, "TemporaryFile")
    with Shard(url) as shard:
        assert contents(shard[position] for position in range(len(shard))) == by_tarfile(path)
    assert len(s3.requests) <= 16
    assert sum(request.size for request in s3.requests) < size * (1.1 if layout == "indexed" else 2.1)


def test_the_loader_fetches_only_its_samples_with_one_request_for_neighbours(s3, upload, tmp_path):
    write_shard(tmp_path / "a.tar", {0: "cat"}, samples := noise(200))
    source = ShardSource(upload(files_in(tmp_path)))
    assert sum(request.size for request in s3.requests) < 120_000  # of 4 MB
    s3.requests.clear()
    wanted = [150, 7, 8, 9, 60, 7]
    items = source.read(wanted)
    assert [item.sample.key for item in items] == [samples[index][0] for index in wanted]
    assert contents(item.sample for item in items) == flat(samples[index] for index in wanted)
    assert sorted(request.size // 20_000 for request in s3.requests) == [1, 1, 3]


def test_a_wrong_index_or_a_cut_shard_gives_no_wrong_sample(upload, tmp_path):
    write_shard(tmp_path / "a.tar", {0: "cat"}, noise(4))
    tar, index = (tmp_path / "a.tar").read_bytes(), (tmp_path / "a.idx").read_bytes()
    for wrong in (b"\xff", b"", b"".join(index.splitlines(True)[:-1]), index.replace(b"20001", b"30001")):
        with Shard(upload({"a.tar": tar, "a.idx": wrong}) + "/a.tar") as shard:
            assert contents(shard.fetch(range(len(shard)))) == by_tarfile(tmp_path / "a.tar")
    with (
        Shard(upload({"a.idx": index.replace(b"k001", b"k999")}) + "/a.tar") as shard,
        pytest.raises(DalidetError, match=r"a\.idx is of another shard"),
    ):
        contents([shard[1]])
    with pytest.raises(InputError, match=r"a\.tar is cut short at k002\.jpg"):
        Shard(upload({"a.tar": tar[:50_000], "a.idx": index}) + "/a.tar")


@pytest.mark.parametrize("is_removed", [False, True])
def test_an_object_that_changes_in_use_is_named(upload_to_either, tmp_path, is_removed):
    old, new = (write_tar(tmp_path / "a.tar", flat(noise(3, seed=seed))).read_bytes() for seed in (0, 1))
    bucket = upload_to_either({"a.tar": old, "b.tgz": gzip.compress(old)})
    source, shard_set = ShardSource(bucket), ShardSet.of(bucket)
    assert contents(item.sample for item in source.read([1, 3])) == flat(noise(2))
    upload_to_either({"a.tar": None if is_removed else new, "b.tgz": None if is_removed else gzip.compress(new)})
    with pytest.raises(DataChanged, match=f"{bucket}/a.tar was changed or removed"):
        source.read([1])
    for use in (shard_set.open, shard_set.check):
        with pytest.raises(DataChanged, match=f"{bucket}/b.tgz was changed or removed"):
            use(f"{bucket}/b.tgz")
    source.close()


@pytest.mark.slow
def test_replay_and_verify_through_a_restart(s3, upload, server, shards, baseline, tmp_path, caplog):
    bucket = upload(files_in(shards))
    once = lambda done, _: s3.restart() if done == 1 else None  # noqa: E731
    metrics = replay(bucket, tmp_path / "replay", url=server.grpc_url, concurrency=1, on_progress=once)
    assert "trying again" in caplog.text
    assert (metrics["answered"], metrics["ap"]) == (40, pytest.approx(baseline["ap"], abs=1e-6))
    assert "data:image/jpeg" in (tmp_path / "replay/report.html").read_text()
    verdict = verify(f"{bucket}/val-0*.tar", tmp_path / "verify", url=server.grpc_url, limit=12)
    assert (verdict["samples"], verdict["failed"], verdict["findings"]) == (12, 0, [])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_through_a_restart(s3, upload, repository, shards, workers):
    options = {"batch_size": 4, "shuffle": True, "seed": 3}
    local = list(sparing_loader(shards, repository, **options))
    with sparing_loader(upload(files_in(shards)), repository, workers=workers, **options) as loader:
        if workers:
            s3.restart()  # before they are forked, as they would hold its socket open
        for batch, expected in zip(loader, local, strict=True):
            if not workers and expected is local[0]:
                s3.restart()
            assert batch.keys == expected.keys
            assert batch.images.equal(expected.images)
            np.testing.assert_equal(batch.targets.cpu().numpy(), expected.targets.cpu().numpy())


@pytest.mark.slow
def test_predict_through_a_restart(s3, upload, server, shards, tmp_path):
    def predicted(source, out):
        done = dalidet("predict", f"{source}/*", "--url", server.grpc_url, "--out", out, "--every", "9")
        assert done.status == 0, done.err
        lines = map(json.loads, (out / "predictions.jsonl").read_text().splitlines())
        return {(line["source"].removeprefix(source), line["frame"]): line["detections"] for line in lines}

    (folder := tmp_path / "in").mkdir()
    write_video(folder / "a.mkv")
    (folder / "b.jpg").write_bytes(jpeg())
    write_tar(folder / "c.tar", {"k.jpg": jpeg(seed=1)})
    local, bucket = predicted(str(folder), tmp_path / "local"), upload(files_in(folder))
    s3.restart()
    remote = predicted(bucket, tmp_path / "remote")
    assert (len(remote), remote.keys()) == (6, local.keys())
    for item, found in remote.items():  # batches differ, and with them the last digits
        assert [one["score"] for one in found] == pytest.approx([one["score"] for one in local[item]], abs=1e-3)


def test_parts_of_two_prefixes_with_equal_names_do_not_merge(upload, server, tmp_path):
    def shard(seed):
        return write_tar(tmp_path / "a.tar", {"0.jpg": jpeg(seed=seed), "0.npy": npy([[0, 0, 9, 9, 1]])}).read_bytes()

    def part(source, index):
        replay(source, out := tmp_path / uuid.uuid4().hex, url=server.grpc_url, part=f"{index}/2")
        return out

    bucket = upload(
        {name: shard(seed) for seed, name in enumerate(["val/0.tar", "val/1.tar", "train/0.tar", "train/1.tar"])}
    )
    first = part(f"{bucket}/val/", 0)
    assert merge([first, part(f"{bucket}/val/", 1)], tmp_path / "whole")["samples"] == 2
    with pytest.raises(InputError, match="their shards' URLs differ"):
        merge([first, part(f"{bucket}/train/", 1)], tmp_path / "mixed")
    upload({"val/0.tar": shard(9)})
    with pytest.raises(InputError, match="their shards' contents differ"):
        merge([first, part(f"{bucket}/val/", 1)], tmp_path / "mixed")

    with web_server(tmp_path) as site:  # which tells its shards apart by their queries alone
        parts = [shard(index) and part(f"{site}/a.tar?split={index}", index) for index in range(2)]
    with pytest.raises(InputError, match="their shards' contents differ"):
        merge(parts, tmp_path / "mixed")
