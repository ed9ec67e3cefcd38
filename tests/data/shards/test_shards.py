"""Shards as people write them, replayed through the live server."""

import contextlib
import http.server
import json
import lzma
import re
import tarfile
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest

from dalidet import DalidetError, InputError
from dalidet.client import replay, verify
from dalidet.data.remote import retries
from dalidet.data.shards import shard_set
from dalidet.data.shards.shard import write_shard
from tests.support import references
from tests.support.loaders import sparing_loader
from tests.support.models.detectors import CLASS_NAMES
from tests.support.samples import jpeg, members_of, npy, write_tar
from tests.support.servers import dalidet

ZSTD = b"\x28\xb5\x2f\xfd\x24\0\x01\0\0\x99\xe9\xd8\x51"  # a whole, empty frame


@pytest.fixture
def read(server, tmp_path):
    """Replays shards. Gives the x1 of each sample's one box by key, and the failures by key."""

    def reader(*shards):
        replay(shards, tmp_path / "out", url=server.grpc_url, restart=True)
        truth = json.loads((tmp_path / "out/ground_truth.json").read_text())
        keys = {image["id"]: image["file_name"] for image in truth["images"]}
        failures = map(json.loads, (tmp_path / "out/failures.jsonl").read_text().splitlines())
        marks = [(keys[one["image_id"]], one["bbox"][0]) for one in truth["annotations"]]
        return marks, {failure["key"]: failure["error"] for failure in failures}

    return reader


def sample(key, mark, image="jpg", labels="label.npy"):
    return {f"{key}.{image}": jpeg(), f"{key}.{labels}": npy([[mark, 5, 100, 50, 1]])}


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_kind_of_key_in_every_kind_of_tar(read, tmp_path, form, mode):
    keys = ["plain", "a/b/nested", "c/nested", "with space", "cam.1", "cam.2", "v1.0/in", "写真 é", "$(id);'x'"]
    keys += ["folder" * 20 + "/" + "long" * 20] + ["x" * 300] * (form != tarfile.USTAR_FORMAT)
    members = {name: data for mark, key in enumerate(keys) for name, data in sample(key, mark).items()}
    members |= sample("./dot", 50) | sample("UPPER", 51, "JPG", "NPY")
    members |= {"._plain.jpg": b"mac", "a/b/._nested.label.npy": b"mac", "README.txt": b"words"}
    names = np.random.default_rng(0).permutation(list(members)).tolist()  # no sample's members are adjacent
    marks, failures = read(write_tar(tmp_path / "a.tar", {name: members[name] for name in names}, mode, form))
    assert failures == {}
    assert sorted(marks) == sorted([*zip(keys, range(50), strict=False), ("dot", 50), ("UPPER", 51)])


def test_a_tar_of_a_folder_with_links(read, tmp_path):
    (tmp_path / "set").mkdir()
    for name, content in sample("a", 1).items():
        (tmp_path / "set" / name).write_bytes(content)
    (tmp_path / "set/b.jpg").hardlink_to(tmp_path / "set/a.jpg")
    (tmp_path / "set/b.label.npy").symlink_to("a.label.npy")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "set", ".")
    assert read(tmp_path / "a.tar") == ([("a", 1), ("b", 1)], {})


def test_a_key_repeated_across_shards_is_two_samples(read, tmp_path):
    shards = [write_tar(tmp_path / f"{mark}.tar", sample("001", mark)) for mark in (1, 2)]
    assert read(*shards) == ([("001", 1), ("001", 2)], {})
    with pytest.raises(InputError, match=r"1\.tar is given twice"):
        read(*shards, shards[0])


def test_a_missing_or_ambiguous_member_is_a_failure_and_not_an_empty_image(read, tmp_path):
    members = [*sample("good", 1).items(), ("bare.jpg", jpeg()), ("blind.npy", npy([[2, 5, 100, 50, 1]]))]
    members += [*sample("twice", 3).items(), ("twice.jpg", jpeg()), *sample("two", 4).items(), ("two.png", jpeg())]
    marks, failures = read(write_tar(tmp_path / "a.tar", members))
    assert failures == {
        "bare": "the sample has no .npy, only jpg",
        "blind": "the sample has no image, only npy",
        "twice": "twice.jpg is in the shard twice",
        "two": "the sample has more than one image: jpg, png; pick one with --member",
    }
    assert marks == [("good", 1), ("blind", 2), ("twice", 3), ("two", 4)]


def test_doubled_or_ambiguous_labels_count_once_as_missed(read, tmp_path):
    members = [*sample("twice", 1).items(), *list(sample("twice", 1).items())[1:]]
    members += (sample("two", 2, labels="a.npy") | sample("two", 2, labels="b.npy")).items()
    marks, failures = read(write_tar(tmp_path / "a.tar", members))
    assert (marks, list(failures)) == ([("twice", 1), ("two", 2)], ["twice", "two"])


@pytest.mark.parametrize(
    "damaged", [b'{"dalidet": 1, "ima', b"[]", b'{"dalidex": 1}', b'{"dalidet": 1, "iscrowd": [0, 0], "area": [5]}']
)
def test_a_damaged_json_member_lowers_the_ap_as_a_damaged_image_does(server, labelled, baseline, tmp_path, damaged):
    victim = max(labelled, key=lambda key: len(labelled[key][1]))

    def replayed(name, change):
        samples = {
            key: {"jpg": image, "label.npy": npy(rows), "json": b'{"dalidet": 1, "image_id": %d}' % int(key)}
            for key, (image, rows) in labelled.items()
        }
        samples[victim] |= change
        write_shard(tmp_path / f"{name}.tar", CLASS_NAMES, samples.items())
        return replay(tmp_path / f"{name}.tar", tmp_path / name, url=server.grpc_url)

    metrics, expected = replayed("json", {"json": damaged}), replayed("image", {"jpg": b"oops"})
    assert f"{victim}.json is damaged" in (tmp_path / "json/failures.jsonl").read_text()
    assert metrics["ap"] == pytest.approx(expected["ap"], abs=1e-4)
    assert metrics["ar100"] < baseline["ar100"]
    stats = references.coco_stats(tmp_path / "json/ground_truth.json", tmp_path / "json/detections.json")
    assert metrics["ap"] == pytest.approx(stats[0], abs=5e-4)


def test_xz_and_bz2_are_known_by_content_and_found_in_folders(read, repository, tmp_path):
    (folder := tmp_path / "set").mkdir()
    modes = {"a.tar.xz": "w:xz", "b.tar.bz2": "w:bz2", "c.tar": "w:xz", "d.tbz2": "w:bz2", "e.txz": "w"}
    for mark, (name, mode) in enumerate(modes.items()):
        write_tar(folder / name, sample(f"BZh91AY&SY{mark}", mark), mode)  # the key is bzip2's signature
    (folder / "c.tar.zst").write_bytes(ZSTD)  # which c.tar was decompressed from
    keys = [f"BZh91AY&SY{mark}" for mark in range(5)]
    assert read(folder) == (list(zip(keys, range(5), strict=True)), {})
    with sparing_loader(folder, repository, batch_size=5) as loader:
        assert [batch.keys for batch in loader] == [keys]


def test_a_sound_file_of_another_kind_is_refused_by_its_name(read, tmp_path):
    shard = write_tar(tmp_path / "whole.tar", sample("k", 1))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(shard, "whole.tar")
    files = {
        "compressed with zstd": ZSTD,
        "compressed with lz4": b"\x04\x22\x4d\x18\x64\x40\xa7\0\0\0\0\x05\x5d\xcc\x02",
        "a zip archive": (tmp_path / "a.zip").read_bytes(),
        "compressed twice": lzma.compress(lzma.compress(shard.read_bytes())),
        "several tars joined": shard.read_bytes() * 2,
        "not a tar file": jpeg(),
    }
    for kind, content in files.items():
        (tmp_path / "other.tar").write_bytes(content)
        with pytest.raises(InputError, match=rf"other\.tar is {kind}") as refusal:
            read(shard, tmp_path / "other.tar")
        assert not re.search("damaged|cut short", str(refusal.value))
    (tmp_path / "other.tar").unlink()
    (tmp_path / "z.tar.zst").write_bytes(ZSTD)
    with pytest.raises(InputError, match=r"z\.tar\.zst is compressed with zstd"):
        read(tmp_path)


@pytest.mark.parametrize("mode", ["w:gz", "w:xz", "w:bz2"])
def test_a_changed_byte_in_a_compressed_shard_is_damage(read, tmp_path, mode):
    content = bytearray(write_tar(tmp_path / "a.tar", sample("k", 1), mode).read_bytes())
    content[len(content) // 2] ^= 0xFF
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.tar is cut short or damaged"):
        read(tmp_path / "a.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz", "w:bz2"])
def test_a_shard_cut_anywhere_is_refused_and_scores_nothing(read, labelled, tmp_path, mode):
    whole = write_tar(tmp_path / "whole.tar", members_of(labelled), mode)
    with tarfile.open(whole) as tar:
        last = tar.getmembers()[-1]
        lengths = [0, 100, 512, last.offset, last.offset + 100, last.offset_data + 9, tar.getmembers()[40].offset]
    for length in lengths if mode == "w" else [100, 5000, -4]:
        (tmp_path / "cut.tar").write_bytes(whole.read_bytes()[:length])
        with pytest.raises(InputError, match=r"cut\.tar is .*cut short"):
            read(tmp_path / "cut.tar")
        assert not (tmp_path / "out/metrics.json").exists()


def test_a_damaged_header_is_refused_with_the_key_before_it(read, tmp_path):
    shard = write_tar(tmp_path / "a.tar", sample("first", 1) | sample("second", 2))
    shard.write_bytes(shard.read_bytes().replace(b"second.jpg", b"secxnd.jpg"))
    with pytest.raises(InputError, match=r"a\.tar is damaged after first\.label\.npy"):
        read(shard)


def test_the_webdataset_projects_shards_are_read_and_lack_boxes(read, data):
    marks, failures = read(data / "shards/sample.tgz")
    with tarfile.open(data / "shards/sample.tgz") as tar:
        assert set(failures) == {name.partition(".")[0] for name in tar.getnames()}
    assert (marks, set(failures.values())) == ([], {"the sample has no .npy, only cls, png"})
    for name in ("testgz.tar", "compressed.tar"):
        with pytest.raises(InputError, match=f"{name} holds no samples"):
            read(data / "shards" / name)


@contextlib.contextmanager
def web_server(folder, faults=(), asked=None):
    """Answers the first requests with `faults`, and appends each request's path to `asked`."""
    faults = iter(faults)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            if asked is not None:
                asked.append(self.path)
            if (fault := next(faults, None)) is None:
                super().do_GET()
            elif fault == "cut":
                with self.send_head() as file:
                    self.wfile.write(file.read(2000))
            elif fault != "silence":
                self.send_error(fault)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


def test_http_urls_with_braces_keep_their_signature_out_of_the_results(read, tmp_path):
    for mark in (1, 2):
        write_tar(tmp_path / f"{mark}.tar.gz", sample(f"k{mark}", mark), "w:gz")
    with web_server(tmp_path) as site:
        assert read(site + "/{1..2}.tar.gz?signature=s3cret") == ([("k1", 1), ("k2", 2)], {})
        assert not [path for path in (tmp_path / "out").iterdir() if b"s3cret" in path.read_bytes()]
        with pytest.raises(InputError, match=r"3\.tar\.gz: HTTP Error 404"):
            read(site + "/3.tar.gz")


def test_a_passing_http_fault_is_waited_out_and_a_lasting_one_is_named(read, tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", sample("k", 1))
    monkeypatch.setattr(retries, "_DELAYS_S", [0] * 4)
    with web_server(tmp_path, [503, "cut", "silence", 429]) as site:
        assert read(site + "/a.tar") == ([("k", 1)], {})
    for status, tries in ((503, 5), (403, 1)):
        with (
            web_server(tmp_path, [status] * 9, asked := []) as site,
            pytest.raises(InputError, match=f"Error {status}"),
        ):
            read(site + "/a.tar")
        assert len(asked) == tries


@pytest.mark.parametrize(("command", "options"), [(replay, {"repeat": 3}), (verify, {"limit": 12})])
def test_a_remote_shard_is_downloaded_once(server, shards, tmp_path, command, options):
    with web_server(shards, asked=(asked := [])) as site:
        command(site + "/val-{00,09}.tar", tmp_path, url=server.grpc_url, **options)
    assert asked == ["/val-00.tar", "/val-09.tar"]
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


def test_a_remote_shard_with_no_room_to_keep_it_must_come_back_the_same(server, tmp_path, monkeypatch):
    def replayed(mark):
        write_tar(tmp_path / "a.tar", sample("k", 1))
        options = {"repeat": 2, "concurrency": 1, "restart": True}
        change = lambda *_: write_tar(tmp_path / "a.tar", sample("k", mark))  # noqa: E731
        return replay(site + "/a.tar", tmp_path / "out", url=server.grpc_url, on_progress=change, **options)

    monkeypatch.setattr(shard_set, "MAX_OPEN_FILES", 0)
    with web_server(tmp_path) as site:
        assert replayed(1)["answered"] == 2
        with pytest.raises(DalidetError, match=r"a\.tar was changed"):
            replayed(2)


def test_resuming_after_only_the_last_shard_holds_few_images_at_once(server, tmp_path):
    """Failures are sent again, so what stays recorded need not be the start of the data."""
    large = {f"{key}.{suffix}": file for key in range(60) for suffix, file in [("jpg", bytes(10**6)), ("npy", npy([]))]}
    shards = [write_tar(tmp_path / "a.tar", large), write_tar(tmp_path / "b.tar", sample("last", 1))]

    def interrupt(done, _):
        if done == 61:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay(shards, tmp_path / "out", url=server.grpc_url, on_progress=interrupt)
    counts = []
    tracemalloc.start()
    try:
        replay(shards, tmp_path / "out", url=server.grpc_url, concurrency=2, on_progress=lambda n, _: counts.append(n))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts == list(range(2, 62))
    assert peak_bytes < 20 * 10**6  # a third of the unsent images


def test_no_name_reaches_a_shell(read, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read(write_tar(tmp_path / "a; touch ran {b} [c].tar", sample("k", 1))) == ([("k", 1)], {})
    done = dalidet("replay", "pipe:touch ran", "--url", server.grpc_url, "--out", "out")
    assert (done.status, "pipe: addresses are not supported" in done.err) == (2, True)
    assert not (tmp_path / "ran").exists()
