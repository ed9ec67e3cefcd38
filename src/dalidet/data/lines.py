"""The end of a file of JSON lines that a killed process may have left unfinished."""

import json
import mmap
import os
from pathlib import Path
from typing import Any

from dalidet.errors import InputError


def last_line(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    text = _tail(path)[0].strip()
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"the last line of {path} is damaged; remove it, or choose another --out") from None


def mend(path: Path) -> None:
    """Ends a last line that is whole, and removes one that a kill or a full disk has torn."""
    rest = _tail(path)[1]
    if not rest:
        return
    try:
        json.loads(rest)
    except ValueError:
        os.truncate(path, path.stat().st_size - len(rest))
    else:
        with path.open("ab") as file:
            file.write(b"\n")


def _tail(path: Path) -> tuple[bytes, bytes]:
    """A file's last line that has an end, and what follows it."""
    if not path.is_file() or not path.stat().st_size:
        return b"", b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        return content[content.rfind(b"\n{", 0, end) + 1 : end], content[end:]
