"""The file of cameras: what it may hold, what its errors say, and which part gets a camera."""

import json
from collections import Counter

import pytest

from dalidet import InputError
from dalidet.client.cameras.settings import read_cameras
from dalidet.client.runs.parts import Part
from tests.support.servers import ROOT, blocks

GATE = '[cameras.gate]\nurl = "rtsp://me:SECRET@host/a"\n'


@pytest.fixture
def read(tmp_path):
    def run(text, part="0/1"):
        (tmp_path / "cameras.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
        return read_cameras(tmp_path / "cameras.toml", Part.parse(part, 1))

    return run


def test_the_manuals_file_gets_its_password_from_the_environment(read, monkeypatch):
    monkeypatch.setenv("GATE_PASSWORD", "p@ss/wörd#1%")
    cameras = read(blocks("cameras.md", "toml")[0])
    assert cameras["gate"].url == "rtsp://viewer:p%40ss%2Fw%C3%B6rd%231%25@camera.example/stream"
    assert (cameras["gate"].lines, cameras["yard"].rate) == ({"entry": ((0, 300), (960, 300))}, 5)
    assert "viewer" not in repr(cameras)


@pytest.mark.parametrize(
    ("url", "secret", "expected"),
    [
        ("rtsp://me:${file:key}@host/a", "a:b\r\n", "rtsp://me:a%3Ab@host/a"),
        ("rtsp://${file:key}@host/a", "me:a/b", "rtsp://me:a%2Fb@host/a"),
        ("http://host/a?token=${file:key}", "a&b", "http://host/a?token=a%26b"),
        ("rtsp://me:pw@${file:key}/a", "host:554", "rtsp://me:pw@host:554/a"),
        ("${file:key}", "rtsp://me:a%2Fb@host/a\n", "rtsp://me:a%2Fb@host/a"),
    ],
)
def test_a_secret_is_encoded_only_where_it_is_one_value(read, tmp_path, url, secret, expected):
    (tmp_path / "key").write_text(secret)
    assert read(f'[cameras."Front door"]\nurl = "{url}"')["Front door"].url == expected


def test_a_variable_from_a_windows_file_and_names_in_any_script(read, monkeypatch):
    monkeypatch.setenv("KEY", "abc\r")
    names = ["मुख्य द्वार", "ประตู", "Cafe\u0301", "东门 2"]
    cameras = read("".join(f'[cameras."{name}"]\nurl = "rtsp://me:${{KEY}}@host/a"\n' for name in names))
    assert {name: one.url for name, one in cameras.items()} == dict.fromkeys(names, "rtsp://me:abc@host/a")


def test_a_cameras_own_line_leaves_it_the_other_default_lines(read):
    shared = "[defaults]\nlines.a = [[0, 5], [9, 5]]\nlines.b = [[0, 6], [9, 6]]\n"
    lines = read(f"{shared}{GATE}lines.b = [[0, 7], [9, 7]]")["gate"].lines
    assert lines == {"a": ((0, 5), (9, 5)), "b": ((0, 7), (9, 7))}


def test_defaults_and_a_file_of_thresholds(read, tmp_path):
    (tmp_path / "thresholds.json").write_text(json.dumps({"min_score": 0.3, "classes": {"car": 0.6}}))
    cameras = read(f'[defaults]\nrate = 2\nthresholds = "thresholds.json"\n{GATE}{GATE.replace("gate", "b")}rate = 7')
    assert [(one.rate, one.min_score, one.thresholds) for one in cameras.values()] == [
        (2, 0.3, {"car": 0.6}),
        (7, 0.3, {"car": 0.6}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a table for each camera"),
        ('[[cameras]]\nurl = "rtsp://me:SECRET@host"', "needs a table for each camera"),
        ("[cameras.gate]\nurl = rtsp://me:SECRET@host", r"not valid TOML.*line 2"),
        (GATE + 'password = "SECRET"', "camera gate: password is not a setting"),
        (GATE + 'rate = "SECRET"', "rate: Input should be a valid number"),
        (GATE + "min_score = 50", "min_score: Input should be less than or equal to 1"),
        (GATE + "lines.a = [[0, 5]]", "lines.a: a line has two points, not 1"),
        (GATE + 'thresholds = "absent.json"', "cannot read .*absent.json"),
        (GATE + GATE.replace("gate", "Gate"), "differs from another only in capitals"),
        (GATE.replace("gate", '"../SECRET"'), "the name of camera 1 must be"),
        (GATE.replace("SECRET", "SECRET/SECRET"), "write / as %2F"),
        (GATE.replace("SECRET", "${UNSET_PASSWORD}"), "UNSET_PASSWORD, which is not set"),
        (GATE.replace("rtsp://", ""), "url is not a live address"),
        ("[cameras.gate]\nrate = 1", "url: Field required"),
        (GATE.replace("url", "URL"), "URL is not a setting"),
        (GATE.replace("gate", "10.0.0.5"), "put a name that has a dot in quotes"),
        (GATE.replace("SECRET", "${file:~nobody-at-all/key}"), "cannot read .*nobody-at-all/key"),
        (GATE + 'thresholds = "~nobody-at-all/a.json"', "cannot read .*nobody-at-all/a.json"),
        ("rate = 1\n" + GATE, r"put what all cameras share under \[defaults\]"),
        ("version = 2\n" + GATE, "has the newer format 2"),
    ],
)
def test_a_wrong_file_is_refused_without_its_secrets(read, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read(text)
    assert "SECRET" not in str(caught.value)


def test_each_camera_has_one_part_which_no_edit_changes(read):
    def parts(names):
        text = "".join(GATE.replace("gate", name) for name in names) + GATE + "part = 2\n"
        return [(name, index) for index in range(3) for name in read(text, f"{index}/3")]

    names = [f"cam{number:02d}" for number in range(60)]
    before = parts(names)
    assert sorted(dict(before)) == [*names, "gate"]
    assert Counter(index for _, index in before) == {0: 20, 1: 20, 2: 21}
    assert set(parts(names[7:])) < set(before) < set(parts(["north", *names]))


def test_the_file_of_the_manifests_needs_only_its_secret():
    with pytest.raises(InputError, match="cannot read /secrets/gate"):
        read_cameras(ROOT / "deploy/cameras/cameras.toml", Part())
