"""A repository as it was when the server started, so that a restart serves nothing that has arrived since."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from dalidet.errors import ServerError
from dalidet.server.supervising.outlet import log

_SMALL_BYTES = 1 << 20

_Stamp = tuple[int, int]  # a file's size, and the time of its last change


class Snapshot:
    """Small files are copied at once. Large ones are only held open, which keeps them if they are replaced."""

    def __init__(self, repository: Path, folder: Path, stack: ExitStack) -> None:
        """The copy is made in `folder`, and the files stay open as long as `stack`."""
        self._repository, self._folder = repository, folder
        self._stamps = self._stamps_now()
        self._held: dict[Path, BinaryIO] = {}
        folder.mkdir()
        for name, stamp in self._stamps.items():
            if not stamp:
                (folder / name).mkdir()
                continue
            with suppress(PermissionError):  # Triton cannot read it either
                if stamp[0] < _SMALL_BYTES:
                    shutil.copy(repository / name, folder / name)
                else:
                    self._held[name] = stack.enter_context((repository / name).open("rb"))

    def copy_if_changed(self) -> Path | None:
        """The folder with the earlier files, if the repository has changed. Raises `ServerError` if they are lost."""
        with suppress(OSError):
            if self._stamps_now() == self._stamps:
                return None
        for name, file in list(self._held.items()):
            try:
                file.seek(0)
                with (self._folder / name).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
                cause = "it was overwritten" if _stamp_of(os.fstat(file.fileno())) != self._stamps[name] else None
            except OSError as error:
                cause = str(error)
            if cause:
                raise ServerError(
                    f"{self._repository / name} cannot be served as it was ({cause}); "
                    "start the server yourself to serve what is there now"
                )
            del self._held[name]
        log.warning("%s has changed; the server keeps its earlier models until you start it again", self._repository)
        return self._folder

    def _stamps_now(self) -> dict[Path, _Stamp | None]:
        """Of all that the models hold. A folder has None, and comes before its files."""
        models = [one for one in self._repository.iterdir() if one.is_dir() and not one.name.startswith(".")]
        return {
            path.relative_to(self._repository): None if path.is_dir() else _stamp_of(path.stat())
            for model in models
            for path in _contents(model)
        }


def _contents(model: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(model, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield Path(parent)
        yield from filter(Path.is_file, (Path(parent, name) for name in files))


def _stamp_of(status: os.stat_result) -> _Stamp:
    return status.st_size, status.st_mtime_ns
