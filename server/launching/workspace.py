"""A server's temporary folder, which gives Triton only paths that it can take."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dalidet.files import scratch_beside


def is_plain(path: Path) -> bool:
    """Triton starts its workers through a shell, unquoted, and NVIDIA's DALI backend is as strict."""
    return re.fullmatch(r"[A-Za-z0-9_./-]+", str(path)) is not None


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    usual = Path(tempfile.gettempdir())
    with scratch_beside((usual if is_plain(usual) else Path("/tmp")) / "dalidet-server") as folder:
        yield folder


def plain_link(path: Path, link: Path) -> Path:
    """The absolute `path` itself if it will do."""
    if is_plain(path.absolute()):
        return path.absolute()
    if not link.is_symlink():
        link.symlink_to(path.absolute())
    return link


def plain_copy(folder: Path, copy: Path) -> Path:
    """For backends, which Triton refuses behind a link."""
    if not is_plain(folder) and not copy.exists():
        shutil.copytree(folder, copy)
    return folder if is_plain(folder) else copy
