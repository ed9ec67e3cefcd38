"""Receipts: the one proof that a command wrote a file, and that no one has changed it since.

A receipt is a hidden file with the checksum of each file that one command wrote in its folder.
"""

import hashlib
import json
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import xxhash

from dalidet.errors import InputError, check_version
from dalidet.files import scratch_beside, sole_writer

RECEIPT_VERSION = 1


@dataclass(frozen=True)
class Outputs:
    """What one command writes in one folder. A name is that of a file in it, or of a folder with all that it holds."""

    folder: Path
    command: str
    otherwise: str = "choose another --out"  # what to do about a file that is in the way, besides moving it

    @property
    def receipt(self) -> Path:
        return self.folder / f".dalidet-{self.command}.json"

    @property
    def staging(self) -> Path:
        """A folder for results that take several attempts to make. All in it is the command's own."""
        return self.folder / f".dalidet-{self.command}.unfinished"

    def unproven(self, names: Iterable[str]) -> list[Path]:
        """The files under these names that are not as this command wrote them."""
        noted = self._noted()
        paths = _files_in(self.folder, names)
        return [self.folder / path for path in paths if noted.get(path) != checksum_of(self.folder / path)]

    def check(self, names: Iterable[str]) -> None:
        """Raises `InputError` if there is an unproven file under these names."""
        self.refuse(self.unproven(names))

    def refuse(self, files: Sequence[Path]) -> None:
        """Raises `InputError` if there are any."""
        if files:
            more = f" (and {len(files) - 1} more, such as {files[1].name})" if len(files) > 1 else ""
            raise InputError(
                f"{files[0]}{more} was not written by dalidet {self.command}, or has been changed since; "
                f"move it away, or {self.otherwise}"
            )

    def sign(self, names: Collection[str]) -> None:
        """Notes in the receipt the files that this command has just written in place."""
        with scratch_beside(self.receipt) as scratch:
            self._write_receipt(scratch / "receipt", self.folder, names).replace(self.receipt)

    def publish(self, made: Path, names: Sequence[str], *, marker: str | None = None) -> None:
        """Replaces what is under `names` by what the folder `made` holds under them. Other results stay.

        The first name goes first and arrives last: where it exists, the others are whole and belong to it.
        An empty file called `marker` lies in the folder from before the first move until after the last.
        """
        with scratch_beside(self.receipt) as replaced:
            moves = deque((self.folder / name, replaced / str(index)) for index, name in enumerate(names))
            moves.append((self._write_receipt(replaced / "receipt", made, names), self.receipt))
            moves.extend((made / name, self.folder / name) for name in reversed(names))
            if marker:
                (replaced / marker).touch()
                moves.appendleft((replaced / marker, self.folder / marker))
                moves.append((self.folder / marker, replaced / marker))
            self.check(names)
            try:
                _move_all(moves)
            except KeyboardInterrupt:
                _move_all(moves)
                raise

    @contextmanager
    def publishing(self, names: Sequence[str]) -> Iterator[Path]:
        """An empty folder to write results in, which are published if the block ends well."""
        with scratch_beside(self.receipt) as scratch:
            yield scratch
            self.publish(scratch, names)

    def remove(self, names: Sequence[str]) -> None:
        with self.publishing(names):
            pass

    def _noted(self) -> dict[str, str]:
        try:
            document = json.loads(self.receipt.read_bytes())
            check_version(self.receipt, document["version"], RECEIPT_VERSION)
            return dict(document["xxh3_128"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}

    def _write_receipt(self, file: Path, made: Path, names: Collection[str]) -> Path:
        renewed = set(names)
        noted = {path: one for path, one in self._noted().items() if renewed.isdisjoint({path, path.split("/")[0]})}
        for path in sorted(_files_in(made, names)):
            _flush(made / path)
            noted[path] = checksum_of(made / path)
        file.write_text(json.dumps({"version": RECEIPT_VERSION, "xxh3_128": noted}, indent=1) + "\n", encoding="utf-8")
        _flush(file)
        return file


@contextmanager
def claim(folder: Path, command: str, names: Iterable[str] = ()) -> Iterator[Outputs]:
    """Raises `InputError` if another command is writing there, or if a file of the user's is under one of `names`."""
    with sole_writer(folder):
        outputs = Outputs(folder, command)
        outputs.check(names)
        yield outputs


def checksum_of(path: Path) -> str:
    """Of a file's content, or of where a link points."""
    if path.is_symlink():
        return f"link {xxhash.xxh3_128_hexdigest(bytes(path.readlink()))}"
    if not path.is_file():  # a pipe would never end
        return "special"
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())


def _files_in(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Their paths from `folder`. A link counts as a file."""
    for name in names:
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(folder, (f"{name}/{inner.name}" for inner in sorted(path.iterdir())))
        elif os.path.lexists(path):
            yield name


def _flush(path: Path) -> None:
    if not path.is_symlink():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _move_all(moves: deque[tuple[Path, Path]]) -> None:
    while moves:
        source, target = moves[0]
        if os.path.lexists(source):
            source.replace(target)
        moves.popleft()
