"""Writes one shard, with the index that DALI's `fn.readers.webdataset` takes."""

import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path

from dalidet.client.shards import HEADER_NAME, SHARD_VERSION

Members = dict[str, bytes]


def write_shard(path: Path, categories: dict[int, str], samples: Iterable[tuple[str, Members]]) -> None:
    """Keys must be short, and free of dots and spaces. The same samples always give the same bytes."""
    lines = []
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        _add(tar, HEADER_NAME, json.dumps({"version": SHARD_VERSION, "categories": categories}).encode())
        for key, members in samples:
            fields = []
            for suffix, data in members.items():
                offset = _add(tar, f"{key}.{suffix}", data)
                fields.append(f"{suffix} {offset} {len(data)} {key}.{suffix}")
            lines.append(" ".join(fields) + "\n")
    path.with_suffix(".idx").write_text(f"v1.2 {len(lines)}\n{''.join(lines)}", encoding="ascii")


def is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER_NAME) + 1) == HEADER_NAME.encode() + b"\0"


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(info, io.BytesIO(data))
    return offset
