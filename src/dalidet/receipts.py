"""Receipts: how a command proves that it wrote a file, and that no one has changed it, before replacing it.

A receipt is a hidden file with the checksum of each file that one command wrote in its folder.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import xxhash

from dalidet.errors import InputError

RECEIPT_VERSION = 1


def receipt_in(folder: Path, command: str) -> Path:
    return folder / f".dalidet-{command}.json"


def write_receipt(folder: Path, command: str, files: Iterable[Path]) -> None:
    document = {"version": RECEIPT_VERSION, "xxh3_128": {path.name: _checksum(path) for path in sorted(files)}}
    receipt_in(folder, command).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def unproven(files: Iterable[Path], command: str, recognise: Callable[[Path], bool]) -> list[Path]:
    """Those that exist and are not as `command` wrote them. Release 1 left no receipts: `recognise` knows its files."""

    def is_proven(path: Path) -> bool:
        checksums = _read_receipt(receipt_in(path.parent, command))
        return recognise(path) if checksums is None else checksums.get(path.name) == _checksum(path)

    return [path for path in files if path.is_symlink() or (path.exists() and not (path.is_file() and is_proven(path)))]


def refuse_to_replace(files: Sequence[Path], command: str, otherwise: str = "choose another --out") -> None:
    """Raises `InputError` if there are any."""
    if files:
        more = f" (and {len(files) - 1} more, such as {files[1].name})" if len(files) > 1 else ""
        raise InputError(
            f"{files[0]}{more} was not written by dalidet {command}, or has been changed since; "
            f"move it away, or {otherwise}"
        )


def _read_receipt(path: Path) -> dict[str, str] | None:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > RECEIPT_VERSION:
            raise InputError(f"{path} has the newer format {document['version']}; upgrade dalidet")
        return dict(document["xxh3_128"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        return {}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())
