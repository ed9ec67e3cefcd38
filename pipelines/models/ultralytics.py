"""Ultralytics' `.pt` checkpoints, exported to ONNX by the user's own copy of that package."""

import dataclasses
import hashlib
import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from dalidet.errors import InputError
from dalidet.files import cache_folder, cached
from dalidet.hub import hash_files
from dalidet.pipelines.models import ModelSource, Opener
from dalidet.pipelines.recipe import Recipe
from dalidet.ultralytics_package import OFFLINE, installed_version

log = logging.getLogger(__name__)

# In a process of its own, since importing the package changes Pillow, OpenCV and PyTorch for everyone.
_EXPORT = """
import sys, ultralytics
size = {"imgsz": [int(side) for side in sys.argv[2:]]} if sys.argv[2:] else {}
ultralytics.YOLO("model.pt").export(format="onnx", device="cpu", dynamic=True, simplify=sys.argv[1] == "True", **size)
"""


def _open(recipe: Recipe) -> ModelSource:
    from dalidet.pipelines.models.onnx.file import open_onnx  # late: its libraries are slow to import
    from dalidet.pipelines.models.onnx.source import source_of

    path = Path(recipe.model).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    sha256 = hash_files([path])
    file = open_onnx(_exported(path, sha256, recipe.canvas), recipe, name=path)
    return dataclasses.replace(source_of(file, recipe, path), weights_sha256=sha256, definition=file.sha256)


def _exported(path: Path, sha256: str, canvas_hw: tuple[int, int] | None) -> Path:
    if not (version := installed_version()):
        raise InputError(
            f"{path.name} needs the ultralytics package, which is not installed beside dalidet. Where you trained it, "
            f"run: yolo export model={shlex.quote(str(path))} format=onnx\n"
            f"Then build with --model {shlex.quote(str(path.with_suffix('.onnx')))}"
        )
    options = [str(importlib.util.find_spec("onnxslim") is not None), *map(str, canvas_hw or ())]
    key = hashlib.sha256(repr((sha256, version, _EXPORT, options)).encode()).hexdigest()[:24]
    folder = cache_folder() / "ultralytics" / key
    if not folder.exists():
        log.info("Exporting %s to ONNX with Ultralytics %s", path, version)
        with cached(folder) as scratch:
            shutil.copyfile(path, scratch / "model.pt")  # the export is written beside it
            command = [sys.executable, "-c", _EXPORT, *options]
            done = subprocess.run(command, cwd=scratch, env=os.environ | OFFLINE, capture_output=True, text=True)
            if done.returncode:
                raise InputError(f"Ultralytics {version} cannot export {path}: {_last_error(done.stderr)}")
            (scratch / "model.pt").unlink()
    return folder / "model.onnx"


def _last_error(traceback: str) -> str:
    errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", traceback, re.MULTILINE)
    return str(errors[-1] if errors else traceback.strip()[-300:])[:400]


OPENER = Opener(".pt", _open)
