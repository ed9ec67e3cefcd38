"""Which files in a repository are a build's own, and who may change it now."""

from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from dalidet.files import sole_writer
from dalidet.outputs import Outputs

_COMMAND = "build"
_WAIT_S = 600  # a turn is the time to copy one set of weights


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


def check_own(
    repository: Path, models: Iterable[str], otherwise: str = "choose another --out", *, copied: Container[Path] = ()
) -> None:
    """Raises `InputError` if one of these models holds a file that a build did not write, or that was changed.

    The files in `copied` need no proof, as what they hold stays elsewhere.
    """
    found = [path for model in sorted(models) for path in _unproven_in(repository / model) if path not in copied]
    Outputs(repository, _COMMAND, otherwise).refuse(found)


def has_receipt(model: Path) -> bool:
    return Outputs(model, _COMMAND).receipt.exists()


def is_signed(model: Path) -> bool:
    return has_receipt(model) and not _unproven_in(model)


def _unproven_in(model: Path) -> list[Path]:
    if model.is_symlink():
        return [model]
    files = [path for path in model.rglob("*") if path.is_symlink() or not (path.is_dir() or _needs_no_proof(path))]
    return [path for path in sorted(files) if Outputs(path.parent, _COMMAND).unproven([path.name])]


def _needs_no_proof(path: Path) -> bool:
    is_placeholder = path.name == ".keep" and not path.stat().st_size
    return is_placeholder or path.match("__pycache__/*.pyc") or path == Outputs(path.parent, _COMMAND).receipt
