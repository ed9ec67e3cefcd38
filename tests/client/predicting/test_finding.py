"""`predict` reads or names every file that it finds, by the same rules on disk and in a bucket."""

import json
import os
import socket
import wave

import av
import pytest

from dalidet import InputError
from dalidet.client import predict
from dalidet.client.predicting.catalogue import Catalogue
from dalidet.data.image_folder import ImageFolder
from dalidet.data.media import NO_MEDIA, Kind, identify
from dalidet.data.store import find_shards
from tests.client.runs.test_predict import decoded, lines
from tests.data.remote.test_object_stores import s3, upload, upload_to_either, upload_to_gcs  # noqa: F401
from tests.data.shards.test_shards import web_server
from tests.support.samples import jpeg, picture
from tests.support.servers import dalidet

REPEATED = "another name for what is read"
TREE = [
    *("trip [2024]/a.jpg", "trip [2024]/day/b.jpg", "trip [2024]/notes.txt", "trip 2/c.jpg", "{a,b}/d.jpg", "e[1].jpg"),
    *("trip 2/.e.jpg", "trip 2/.cache/f.jpg", "trip 2/.cache/g.jpg", "trip 2/__MACOSX/h.jpg", "e1.jpg", "trip 2/plain"),
]
IN_TRIP_2 = {"trip 2/.cache": "hidden", "trip 2/.e.jpg": "hidden", "trip 2/__MACOSX": "hidden"}
SEARCHES = [
    ("trip [2024]/", TREE[:2], {TREE[2]: NO_MEDIA}),
    ("trip [2024]", TREE[:2], {TREE[2]: NO_MEDIA}),
    ("trip [2024]/*.jpg", TREE[:1], {}),
    ("trip [2024]/**/*.jpg", TREE[:2], {}),
    ("trip [2024]/**", TREE[:2], {TREE[2]: NO_MEDIA}),
    ("trip [23]", ["trip 2/c.jpg", "trip 2/plain"], IN_TRIP_2),
    ("trip 2", ["trip 2/c.jpg", "trip 2/plain"], IN_TRIP_2),
    ("trip*/day/", ["trip [2024]/day/b.jpg"], {}),
    ("trip 2/.cache", ["trip 2/.cache/f.jpg", "trip 2/.cache/g.jpg"], {}),
    ("trip 2/.*.jpg", ["trip 2/.e.jpg"], {}),
    ("**/[b-h].jpg", ["trip 2/c.jpg", "trip [2024]/day/b.jpg", "{a,b}/d.jpg"], {}),
    ("{a,b}", ["{a,b}/d.jpg"], {}),
    ("e[1].jpg", ["e[1].jpg"], {}),
]


def listed(top, source=""):
    with Catalogue([f"{top}/{source}"]) as catalogue:
        passed = {name.removeprefix(f"{top}/"): reason for name, reason in catalogue.passed_over()}
        return [entry.name.removeprefix(f"{top}/") for entry in catalogue.entries()], passed


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(jpeg(8, 8))


def write_clip(path, container, codec):
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec, 25, width=96, height=64)
        for seed in range(4):
            file.mux(stream.encode(av.VideoFrame.from_image(picture(64, 96, seed))))
        file.mux(stream.encode())


def test_the_rules_on_disk(tmp_path):
    write_files(tmp_path, TREE)
    for source, files, passed in SEARCHES:
        assert listed(tmp_path, source) == (files, passed), source


def test_the_same_rules_in_a_bucket_with_markers(upload_to_either):  # noqa: F811
    markers = dict.fromkeys(["trip 2", "trip [2024]", "trip [2024]/", "trip [2024]/day", "trip 2/old_$folder$"], b"")
    bucket = upload_to_either(dict.fromkeys(TREE, jpeg(8, 8)) | markers)
    for source, files, passed in SEARCHES:
        assert listed(bucket, source) == (files, passed), source


def test_shards_are_found_by_those_rules_too(upload_to_either, tmp_path):  # noqa: F811
    names = ["set [1]/0.tar", "set [1]/.1.tar", "set 1/2.tar", "set 1/more/3.tar"]
    write_files(tmp_path, names)
    for top in (tmp_path, upload_to_either(dict.fromkeys(names, b"tar") | {"set 1": b""})):
        for source, found in [("set [1]", [0]), ("set [1]/*.tar", [0]), ("set 1", [2]), ("**/*.tar", [2, 3, 0])]:
            assert find_shards(f"{top}/{source}") == [f"{top}/{names[index]}" for index in found]


def test_links_give_no_file_twice_and_stop_nothing(tmp_path):
    write_files(tmp_path, ["in/z/a.jpg", "outside/b.jpg", "beside.jpg"])
    top = tmp_path / "in"
    links = {"first": "z", "z/up": "..", "z/here": ".", "above": "..", "0.jpg": "z/a.jpg", "out": "../outside"}
    for name, target in (links | {"self": "self", "out2": "../outside"}).items():
        (top / name).symlink_to(target)
    repeated = dict.fromkeys([*links.keys() - {"out"}, "out2"], REPEATED)
    assert listed(top) == (["out/b.jpg", "z/a.jpg"], repeated | {"self": "a link that leads nowhere"})
    assert listed(top, "**/*.jpg") == (["out/b.jpg", "z/a.jpg"], repeated)
    assert listed(top, "**/first/*.jpg")[0] == ["first/a.jpg"]
    assert ImageFolder(str(top)).paths == [top / "out/b.jpg", top / "z/a.jpg"]


def test_links_that_double_at_every_level_are_no_burden(tmp_path):
    write_files(tmp_path, ["40/a.jpg"])
    for level in range(40):
        (tmp_path / str(level)).mkdir()
        for name in "xy":
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    assert listed(tmp_path, "**/*.jpg")[0] == listed(tmp_path)[0] == ["40/a.jpg"]


def test_a_folder_that_cannot_be_listed_is_a_failure(server, tmp_path, monkeypatch):
    def scandir(path, plain=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError
        return plain(path)

    write_files(tmp_path, ["in/a.jpg", "in/locked/b.jpg"])
    monkeypatch.setattr(os, "scandir", scandir)
    assert predict(tmp_path / "in", tmp_path / "out", url=server.grpc_url)["items"] == 1
    assert [one["error"] for one in lines(tmp_path / "out", "failures.jsonl")] == ["the folder cannot be listed"]


def test_content_decides_where_an_ending_does_not_and_the_account_adds_up(server, tmp_path):
    clips = {
        "a.h264": ("h264", "h264"),
        "b.LRV": ("mp4", "h264"),
        "c.mxf": ("mxf", "mpeg2video"),
        "d.asf": ("asf", "wmv2"),
        "e.rec": ("h264", "h264"),
        "f": ("mp4", "h264"),
        "g.y4m": ("yuv4mpegpipe", "rawvideo"),
    }
    for name, form in clips.items():
        write_clip(tmp_path / name, *form)
    write_files(tmp_path, ["photo", "raw.NEF"])
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    others = {"notes.txt": b"words", "cars.nfo": b"BMW \x1b[1m" * 99, "noise.bin": bytes(range(256)) * 9, "empty": b""}
    for name, data in (others | {"bad.png": b"?", "new.jxl": b"\xff\x0a\0"}).items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    out = tmp_path / "out"
    for _ in range(2):  # the results of the first run are not among the files of the second
        done = dalidet("predict", tmp_path, "--out", out, "--url", server.grpc_url)
        account = json.loads((out / "predict.json").read_text())["account"]
        assert (done.status, account["found"], account["read"], account["failed"]) == (1, 17, 8, 1)
    frames = [name for name in clips for _ in decoded(tmp_path / name)]
    assert len(frames) == 4 * len(clips)
    assert [line["source"] for line in lines(out)] == [f"{tmp_path}/{name}" for name in ["photo", *frames]]
    passed = {one["source"].rpartition("/")[2]: one["reason"] for one in lines(out, "passed_over.jsonl")}
    unread = {"new.jxl": "a JPEG XL image", "raw.NEF": "a camera's raw image"}
    assert passed == dict.fromkeys([*others, "sound.wav", "pipe"], NO_MEDIA) | unread
    assert sum(group["files"] for group in account["passed_over"]) == len(passed)
    assert f"{tmp_path}/notes.txt" in done.out and f"and 1 more in {out}/passed_over.jsonl" in done.out
    with web_server(tmp_path) as site:
        assert [identify(f"{site}/{name}") for name in ("e.rec", "f", "photo")] == [Kind.VIDEO, Kind.VIDEO, Kind.IMAGE]
    assert "is a video" in dalidet("detect", tmp_path / "e.rec", "--url", server.grpc_url).err
    assert predict(tmp_path / "photo", out, url=server.grpc_url)["account"]["passed_over"] == []
    assert not (out / "passed_over.jsonl").exists()


def test_a_playlist_opens_nothing_that_it_lists(tmp_path):
    write_clip(tmp_path / "a.ts", "mpegts", "h264")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlists = {  # with letters beyond ASCII, so that FFmpeg is asked
            "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,é\n{address}\n#EXT-X-ENDLIST\n",
            "list.ffconcat": "ffconcat version 1.0\n# é\nfile a.ts\n",
            "art.ans": "é words\n" * 500,
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
        assert listed(tmp_path) == (["a.ts"], dict.fromkeys(playlists, NO_MEDIA))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_source_without_media_is_refused_with_what_it_holds(tmp_path):
    write_files(tmp_path, ["a.txt"])
    with pytest.raises(InputError, match=r"there is no image, video or shard at .*a\.txt is passed over"):
        listed(tmp_path)


def test_images_are_listed_without_being_opened(tmp_path, monkeypatch):
    write_files(tmp_path, ["a.jpg", "a.txt", "b.PNG"])
    monkeypatch.setattr("dalidet.data.media._by_content", None)
    assert listed(tmp_path) == (["a.jpg", "b.PNG"], {"a.txt": NO_MEDIA})
