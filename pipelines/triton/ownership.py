"""Which files in a repository are a build's own, and who may change it now."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from dalidet.files import sole_writer
from dalidet.outputs import Outputs

_COMMAND = "build"
_WAIT_S = 600  # a turn is the time to copy one set of weights

# By the end of a model's name. Release 1 left no receipts, so its files are known only by their paths.
_RELEASE_1_FILES = {
    "admit|admit_sample": r"1/model\.py|1/admit/(__init__|images|labels|model|samples|versions)\.py",
    "decode_image|decode_npy|prepare_boxes|prepare_canvas_boxes|prepare_sample": r"1/model\.dali",
    "detector": r"1/(model\.(onnx|pt2)|(model|geometry|labels)\.dali)",
    "detect|evaluate|preprocess|sample": r"config\.pbtxt",
}
_RELEASE_1_SHARED = r"config\.pbtxt|warmup/[A-Z]\w*"


def changing(repository: Path) -> AbstractContextManager[None]:
    """Builds and rollouts take turns. The lock lies outside, as the folder is replaced or is watched by a server."""
    lock = repository.with_name(f".{repository.name[:200]}.dalidet-lock")
    return sole_writer(repository, lock=lock, wait_s=_WAIT_S)


def sign(new: Path) -> None:
    """Gives a receipt to each folder under `new`, where models were just written.

    One for each folder, so that those of the committed repository do not depend on the weights, which git lacks.
    """
    files = [path for path in new.rglob("*") if path.is_file() and not _needs_no_proof(path)]
    for folder in {path.parent for path in files}:
        Outputs(folder, _COMMAND).sign([path.name for path in files if path.parent == folder])


def check_own(repository: Path, models: Iterable[str], otherwise: str = "choose another --out") -> None:
    """Raises `InputError` if one of these models holds a file that a build did not write, or that was changed."""
    found = [path for model in sorted(models) for path in _strangers_in(repository / model)]
    Outputs(repository, _COMMAND, otherwise).refuse(found)


def is_signed(model: Path) -> bool:
    return Outputs(model, _COMMAND).receipt.exists() and not _strangers_in(model)


def _strangers_in(model: Path) -> list[Path]:
    if model.is_symlink():
        return [model]
    known = [
        f"{files}|{_RELEASE_1_SHARED}"
        for roles, files in _RELEASE_1_FILES.items()
        if re.fullmatch(f"(.*_)?({roles})", model.name)
    ]
    files = [path for path in model.rglob("*") if path.is_symlink() or not (path.is_dir() or _needs_no_proof(path))]
    return [
        path
        for path in sorted(files)
        if (outputs := Outputs(path.parent, _COMMAND)).unproven([path.name])
        if outputs.receipt.exists() or not any(re.fullmatch(one, str(path.relative_to(model))) for one in known)
    ]


def _needs_no_proof(path: Path) -> bool:
    is_placeholder = path.name == ".keep" and not path.stat().st_size
    return is_placeholder or path.match("__pycache__/*.pyc") or path == Outputs(path.parent, _COMMAND).receipt
