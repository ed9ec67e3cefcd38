"""A command replaces what it wrote, and nothing else."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from dalidet import InputError
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client import merge, replay, verify
from dalidet.client.report.pictures import publishing_pictures
from dalidet.files import scratch_beside
from dalidet.pipelines import build_repository, engines
from dalidet.pipelines.ensembles import rollout
from tests.support.samples import jpeg
from tests.support.servers import ROOT, copy_of, dalidet, editing, run

RESULTS = ["metrics.json", "detections.json", "ground_truth.json", "failures.jsonl", "report.html", "thresholds.json"]
NOT_OURS = "was not written by dalidet"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def refused_and_untouched(folder, cause):
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        yield
    assert contents(folder) == before


def no_work(*_):
    pytest.fail("the work began")


@pytest.fixture(scope="module")
def commands(server, shards, tmp_path_factory):
    options = {"url": server.grpc_url, "limit": 2}
    replay(shards, finished := tmp_path_factory.mktemp("finished"), **options)
    return {
        "replay": lambda out, **more: replay(shards, out, **options, **more),
        "verify": lambda out, **more: verify(shards, out, **options, **more),
        "merge": lambda out, **_: merge([finished], out),
    }


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, name) for command in ("replay", "merge") for name in RESULTS),
        ("verify", "verify.json"),
        ("verify", "report.html"),
    ],
)
def test_the_users_own_file_is_not_taken_for_a_result(commands, tmp_path, command, name):
    (tmp_path / name).write_text('{"version": 1, "images": []}')
    with refused_and_untouched(tmp_path, f"{name} {NOT_OURS} {command}"):
        commands[command](tmp_path, on_progress=no_work)


def test_the_users_own_database_is_not_taken_for_a_journal(commands, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "replay.sqlite")) as database:
        database.executescript("CREATE TABLE samples (name); INSERT INTO samples VALUES ('mine')")
    with refused_and_untouched(tmp_path, f"replay.sqlite {NOT_OURS}"):
        commands["replay"](tmp_path, restart=True)


@pytest.mark.parametrize("command", ["replay", "merge", "verify"])
def test_results_are_replaced_only_by_their_own_command_and_while_unchanged(commands, tmp_path, command):
    commands[command](out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    for other in commands.keys() - {command}:
        with refused_and_untouched(out, f"{NOT_OURS} {other}|holds a replay of its own"):
            commands[other](out, on_progress=no_work)
    written = commands[command](out)
    assert json.loads((out / ("verify.json" if command == "verify" else "metrics.json")).read_text()) == written
    assert (out / "notes.txt").read_text() == "mine"
    with (out / "report.html").open("a") as report:
        report.write("<p>My remarks</p>")
    with refused_and_untouched(out, r"report\.html .* has been changed since"):
        commands[command](out, on_progress=no_work)


def test_a_file_that_arrives_during_a_replay_stays_and_so_does_the_work(commands, tmp_path):
    with pytest.raises(InputError, match=NOT_OURS):
        commands["replay"](tmp_path, on_progress=lambda *_: (tmp_path / "report.html").write_text("mine"))
    assert (tmp_path / "report.html").read_text() == "mine"
    (tmp_path / "report.html").unlink()
    assert commands["replay"](tmp_path, on_progress=no_work)["samples"] == 2


def test_two_commands_do_not_write_one_folder_at_once(commands, tmp_path):
    def meanwhile(*_):
        with pytest.raises(InputError, match="another dalidet command is writing to"):
            commands["verify"](tmp_path)

    assert commands["replay"](tmp_path, on_progress=meanwhile)["samples"] == 2


def test_draw_replaces_only_its_own_pictures(server, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    picture = tmp_path / "a.boxes.jpg"

    def draw():
        return dalidet("detect", tmp_path / "a.jpg", "--url", server.grpc_url, "--draw", tmp_path)

    assert [draw().status, draw().status] == [0, 0]
    assert Image.open(picture).getbbox()
    for mine in (picture.read_bytes() + b"edited", jpeg()):
        picture.write_bytes(mine)
        done = draw()
        assert (done.status, NOT_OURS in done.err, picture.read_bytes()) == (2, True, mine)


def test_several_commands_draw_into_one_folder_at_once(server, tmp_path):
    images = [tmp_path / f"{number}.jpg" for number in range(8)]
    for image in images:
        image.write_bytes(jpeg())

    def draw(image):
        with publishing_pictures([image, images[0]], tmp_path / "out") as paths:
            for path in paths:
                path.write_bytes(jpeg())
            all_have_drawn.wait(30)

    all_have_drawn = threading.Barrier(len(images) - 1)
    with ThreadPoolExecutor(len(images)) as pool:
        list(pool.map(draw, images[1:]))
    assert len(list((tmp_path / "out").glob("*.boxes.jpg"))) == len(images)
    assert dalidet("detect", *images, "--url", server.grpc_url, "--draw", tmp_path / "out").status == 0


def add_file(repository):
    (repository / "detector/labels.txt").write_text("mine")


def add_version(repository):
    shutil.copytree(repository / "detector/1", repository / "detector/2", ignore=shutil.ignore_patterns(".*"))


def replace_weights(repository):
    next(repository.glob("detector/1/model.[op]*")).write_bytes(b"mine")


def edit_config(repository):
    with editing(repository / "detector") as config:
        config.instance_group[0].count = 3


@pytest.mark.parametrize("change", [add_file, add_version, replace_weights, edit_config])
def test_a_build_that_the_user_has_changed_is_not_replaced(recipe, repository, tmp_path, monkeypatch, change):
    change(mine := copy_of(repository, tmp_path))
    monkeypatch.setattr(engines, "export_detector", no_work)
    with refused_and_untouched(tmp_path, f"detector/.* {NOT_OURS} build"):
        build_repository(recipe, mine)


def test_the_users_model_under_one_of_our_names_is_not_replaced(recipe, tmp_path, monkeypatch):
    (tmp_path / "out/detector").mkdir(parents=True)
    (tmp_path / "out/detector/config.pbtxt").write_text('name: "detector"')
    monkeypatch.setattr(engines, "export_detector", no_work)
    with refused_and_untouched(tmp_path, "detector already exists and does not belong to this build"):
        build_repository(recipe, tmp_path / "out")


def test_the_committed_repository_is_replaced(recipe, repository, tmp_path):
    add_file(mine := copy_of(ROOT / "model_repository", tmp_path))
    with refused_and_untouched(tmp_path, rf"labels\.txt {NOT_OURS}"):
        build_repository(recipe, mine)
    (mine / "detector/labels.txt").unlink()
    assert cards_in(build_repository(recipe, mine)) == cards_in(repository)


def test_a_rollout_removes_no_file_of_the_users(recipe, repository, tmp_path):
    mine = build_repository(recipe, copy_of(repository, tmp_path), new_version=True)
    for folder, flags in (("v2_detector", ["--remove"]), ("detect", [])):
        (mine / folder / "notes.txt").write_text("mine")
        before, done = contents(mine), dalidet("rollout", 2, *flags, "--model-repository", mine)
        assert (done.status, f"notes.txt {NOT_OURS}" in done.err, contents(mine)) == (2, True, before)


def test_a_rollout_keeps_a_live_config_that_no_version_holds(recipe, repository, tmp_path):
    mine = build_repository(recipe, copy_of(repository, tmp_path), new_version=True)
    with (mine / "detect/config.pbtxt").open("a") as file:
        file.write("# mine")
    with refused_and_untouched(mine, rf"detect/config\.pbtxt {NOT_OURS}"):
        rollout.roll_out(mine, "", 2)
    (mine / "detect/.dalidet-build.json").unlink()
    with editing(mine / "detect") as config:
        config.parameters["mine"].string_value = "yes"
    with refused_and_untouched(mine, rf"detect/config\.pbtxt {NOT_OURS}"):
        rollout.roll_out(mine, "", 2)


def test_a_version_that_a_killed_build_left_half_added_is_built_again(recipe, repository, tmp_path):
    mine = build_repository(recipe, copy_of(repository, tmp_path), new_version=True)
    for name, config in read_configs(mine, "v2_*").items():
        if config.platform == "ensemble":
            shutil.rmtree(mine / name)
    assert list(rollout.versions_of(build_repository(recipe, mine, new_version=True), "")) == [1, 2]


BUILD = """
import sys, time
from pathlib import Path
from dalidet.builds.inventory import cards_in
from dalidet.pipelines import repository
source, out, name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
swap_in = repository.swap_in
def slowly(*paths):
    print(flush=True)
    time.sleep(1.5)
    swap_in(*paths)
repository.swap_in = slowly
card = cards_in(source)[""].model_copy(update={"name": name})
repository.install(card, next(source.glob("detector/1/model.[op]*")), out)
"""


def test_builds_and_a_rollout_beside_another_build_all_arrive(recipe, repository, tmp_path):
    mine = build_repository(recipe, copy_of(repository, tmp_path), new_version=True)
    with subprocess.Popen([sys.executable, "-c", BUILD, repository, mine, "a"], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor() as pool:
            switch = pool.submit(rollout.roll_out, mine, "", 2)
            build_repository(recipe.model_copy(update={"name": "b"}), mine)
            switch.result()
    versions = {name: card.model_version for name, card in cards_in(mine).items()}
    assert (other.returncode, versions) == (0, {"": 2, "a": 1, "b": 1, "v1": 1, "v2": 2})
    assert [path.name for path in tmp_path.iterdir()] == ["repository"]


def test_two_new_versions_get_two_numbers(recipe, repository, tmp_path, monkeypatch):
    mine, export = copy_of(repository, tmp_path), engines.export_detector

    def overtaken(*given):
        monkeypatch.setattr(engines, "export_detector", export)
        build_repository(recipe.model_copy(update={"max_boxes": 2}), mine, new_version=True)
        return export(*given)

    monkeypatch.setattr(engines, "export_detector", overtaken)
    assert "It is version 3" in dalidet("build", "--out", mine, "--new-version", "--max-boxes", 3).out
    assert [card.limits.max_boxes for card in rollout.versions_of(mine, "").values()] == [300, 2, 3]


def test_a_build_does_not_replace_a_version_that_arrived_during_its_export(recipe, repository, tmp_path, monkeypatch):
    mine, export = copy_of(repository, tmp_path), engines.export_detector

    def overtaken(*given):
        monkeypatch.setattr(engines, "export_detector", export)
        build_repository(recipe, mine, new_version=True)
        return export(*given)

    monkeypatch.setattr(engines, "export_detector", overtaken)
    with pytest.raises(InputError, match="holds versions of this build"):
        build_repository(recipe, mine)
    assert list(rollout.versions_of(mine, "")) == [1, 2]


KILLED = """
import os, sys
from pathlib import Path
from dalidet.client.report.pictures import publishing_pictures
from dalidet.files import scratch_beside
with scratch_beside(Path(sys.argv[1])) as scratch:
    (scratch / "weights").write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_only_the_scratch_of_this_users_killed_runs_is_cleared(tmp_path, monkeypatch):
    (tmp_path / ".out.backup").mkdir()
    with scratch_beside(tmp_path / "out") as live:
        assert run(sys.executable, "-c", KILLED, tmp_path / "other").status == -signal.SIGKILL
        [left] = tmp_path.glob(".*/*/weights")
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
            with scratch_beside(tmp_path / "out"):
                assert left.exists()
        with scratch_beside(tmp_path / "out"):
            assert (left.parents[1].exists(), live.exists()) == (False, True)
    assert [path.name for path in tmp_path.iterdir()] == [".out.backup"]
