"""Freezes a release: `python -m tests.releases.freeze NUMBER`, with that release's code installed.

It writes `tests/releases/NUMBER.json`, the public names, and `NUMBER.tar.xz`, a small sample of every stored format.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import av

from dalidet.client import Detector, merge, pack, predict, replay, verify, watch_cameras
from dalidet.loader import Loader
from dalidet.pipelines import Recipe, build_repository
from tests.releases import surface
from tests.support.data.scenes import LINE, SceneCamera
from tests.support.data.videos import write_video
from tests.support.models.detectors import save_tiny_detr
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import jpeg, model_labelled, picture
from tests.support.servers import dalidet, started

MTIME_S = 1_700_000_000  # of every file: predict knows its sources by their times, and a tar keeps whole seconds
SOURCES = ["photos", "shards/shard-000002.tar", "clip.mp4"]
LOADER = {"batch_size": 2, "shuffle": True, "seed": 5, "sample": {"augment": {"crop": 0.5, "flip": 0.5}}}
CAMERAS = (
    'version = 1\n[defaults]\nrate = 5\nmin_score = 0.11\n[cameras.gate]\nurl = "${SCENE}"\nsize = [96, 64]\n'
    f"lines.middle = {LINE}\nzones.all = [[0, 0], [96, 0], [96, 64], [0, 64]]\n"
)
RECIPES = {
    "detr": 'version = 1\nmodel = "detr"\ndevice = "cpu"\nmax_batch_size = 4\nmax_boxes = 20\n',
    "detr-gpu": 'model = "detr"\ndevice = "gpu"\nengine = "onnx"\n',
    "yolo-gpu": 'model = "yolo.onnx"\ndevice = "gpu"\n',
    "yolo-sample": (
        'model = "yolo.onnx"\nname = "rig"\ndevice = "cpu"\nlabel_format = "cxcywh_normalized"\n'
        '[onnx]\nhead = "yolo"\niou = 0.6\n'
        '[sample]\ncameras = ["RGB", "LWIR"]\nmask = true\nimage_classes = 7\nbox_classes = 9\n'
        "augment = {crop = 0.5, flip = 0.5}\n"
    ),
}


def write_data_set(url):
    with Detector(url) as detector:
        samples, names = model_labelled(detector, 12), detector.class_names
    Path("data").mkdir()
    for key, (image, _) in samples.items():
        Path("data", f"{key}.jpg").write_bytes(image)
    labels = {
        "images": [{"id": int(key), "file_name": f"{key}.jpg"} for key in samples],
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": [
            {"image_id": int(key), "category_id": int(category), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for key, (_, rows) in samples.items()
            for x1, y1, x2, y2, category in rows.tolist()
        ],
    }
    Path("data/labels.json").write_text(json.dumps(labels))


def write_sources():
    Path("photos").mkdir()
    for seed, name in enumerate(("a.jpg", "b.jpg")):
        Path("photos", name).write_bytes(jpeg(60, 80, seed=seed))
    write_video("clip.mp4", pictures=[av.VideoFrame.from_image(picture(48, 64, seed)) for seed in range(4)])
    for path in Path().rglob("*"):
        os.utime(path, (MTIME_S, MTIME_S))


def interrupt_at(count):
    def interrupt(done, _):
        if done == count:
            raise KeyboardInterrupt

    return interrupt


def command(*arguments):
    done = dalidet(*arguments)
    assert done.status == 0, done.err


def write_replays(url):
    replay("shards", "replay", url=url)
    replay("shards", "replay-v2", url=url, name="v2")
    replay("shards", "tiled", url=url, tile=True)
    for index in range(2):
        replay("shards", f"part-{index}", url=url, part=f"{index}/2")
    merge(["part-0", "part-1"], "merged")
    for out, tile in (("interrupted", False), ("interrupted-tiled", True)):
        with contextlib.suppress(KeyboardInterrupt):
            replay("shards", out, url=url, tile=tile, on_progress=interrupt_at(5))
    verify("shards", "verification", url=url)
    command("compare", "replay", "replay-v2", "--out", "compared-replays", "--max-drop", 0.99)


def write_predictions(url):
    options = {"url": url, "thresholds": "replay/thresholds.json"}
    predict(SOURCES, "predicted", draw=True, **options)
    predict(SOURCES, "predicted-v2", name="v2", **options)
    predict(SOURCES[1:], "labelled", draw=True, labels="coco", **options)  # photos would be absolute links
    for out, count in (("interrupted-in-shard", 3), ("interrupted-in-video", 6)):
        with contextlib.suppress(KeyboardInterrupt):
            predict(SOURCES, out, draw=True, concurrency=1, on_progress=interrupt_at(count), **options)
    command("compare", "predicted", "predicted-v2", "--out", "compared-predictions")
    command("detect", "photos/a.jpg", "--draw", "detected", "--min-score", 0, "--url", url)


def watch_until_an_event(url):
    """Adds to `seen` by `cameras.toml`, and returns the lines."""
    lines = []
    with (
        SceneCamera() as scene,
        mock.patch.dict(os.environ, SCENE=scene.url),
        contextlib.closing(watch_cameras("cameras.toml", "seen", url=url, processes=1)) as found,
    ):
        while not lines or lines[-1]["type"] != "event":
            lines.append(next(found))
            assert len(lines) < 300, "the model finds nothing"
    return lines


def write_cameras(url):
    Path("cameras.toml").write_text(CAMERAS)
    watch_until_an_event(url)


def write_loader_state():
    with Loader("shards", "onnx", **LOADER) as loader:
        loader.set_epoch(1)
        batches = iter(loader)
        next(batches)
        next(batches)
        state = loader.state_dict()
        following = [{"keys": list(batch.keys), "seeds": list(batch.seeds)} for batch in batches]
    Path("loader.json").write_text(json.dumps({"options": LOADER, "state": state, "following": following}))


def anonymous(member):
    if member.name.endswith("__pycache__"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=MTIME_S, deep=False)


def main(number):
    target, folder = Path(__file__).resolve().parent, Path(tempfile.gettempdir(), f"release-{number}")
    folder.mkdir()
    with contextlib.chdir(folder):
        save_tiny_detr(Path("detr"))
        save_onnx(Path("yolo.onnx"), "raw", batch=1)
        tensors = {}
        for name, text in RECIPES.items():
            Path(f"{name}.toml").write_text(text)
            tensors[name] = surface.tensors(build_repository(Recipe.from_toml(f"{name}.toml"), f"built/{name}"))
        for engine in ("onnx", "compiled"):
            build_repository(Recipe.from_toml("detr.toml", engine=engine), engine)
        shutil.copytree("onnx", "versions")
        command("build", "--new-version", "--out", "versions", "--canvas", "96x128")
        with started("versions", as_built=True) as server:
            write_data_set(server.grpc_url)
            pack("data/labels.json", "shards", shard_size=5)
            write_sources()
            write_replays(server.grpc_url)
            write_predictions(server.grpc_url)
            write_cameras(server.grpc_url)
        with started("compiled", only=["evaluate"], as_built=True) as server:
            replay("shards", "replay-compiled", url=server.grpc_url)
        write_loader_state()
        shutil.rmtree("built")
        shutil.rmtree("data")
    with tarfile.open(target / f"{number}.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=anonymous)
    shutil.rmtree(folder)
    listed = {"python": surface.python_names(), "flags": surface.flags(), "tensors": tensors}
    (target / f"{number}.json").write_text(json.dumps(listed, indent=1) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
