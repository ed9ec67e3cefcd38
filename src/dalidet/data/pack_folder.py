"""Replaces the pack in a folder, so that no reader takes shards of two packs, or some of one, for a data set."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dalidet.data.shard import index_of, is_packed
from dalidet.data.store import UNFINISHED_PACK
from dalidet.errors import InputError
from dalidet.files import flush_to_disk, scratch_beside, sole_writer


@contextmanager
def replacing_pack(out: Path, shards: Sequence[Path]) -> Iterator[Path]:
    """A folder to write `shards` in. Before and after, it raises `InputError` if a file of the user's is in the way."""
    with sole_writer(out), scratch_beside(out / "partial") as new, scratch_beside(out / "replaced") as replaced:
        _earlier_files(out, shards)
        yield new
        flush_to_disk(new)
        # All of the old go first, and an index is never there without its shard.
        moves = [(path, replaced / path.name) for path in _earlier_files(out, shards)]
        moves += [(path, out / path.name) for path in sorted(new.iterdir(), reverse=True)]
        try:
            _move_all(moves, out / UNFINISHED_PACK)
        except KeyboardInterrupt:
            _move_all(moves, out / UNFINISHED_PACK)
            raise


def _move_all(moves: Sequence[tuple[Path, Path]], marker: Path) -> None:
    marker.touch()
    for source, target in moves:
        if not target.exists():
            source.rename(target)
    marker.unlink()


def _earlier_files(out: Path, shards: Sequence[Path]) -> list[Path]:
    earlier = sorted(out.glob("*.tar"))
    foreign = [shard for shard in earlier if not _is_as_packed(shard)]
    indexes = (shard.with_suffix(".idx") for shard in set(shards) - set(earlier))
    if foreign := foreign + sorted(index for index in indexes if index.exists() or index.is_symlink()):
        raise InputError(
            f"{out} holds {foreign[0].name}, which is not from an earlier pack, or has been changed since; "
            "move it away, or choose another --out"
        )
    return [path for shard in earlier for path in (shard.with_suffix(".idx"), shard) if path.exists()]


def _is_as_packed(shard: Path) -> bool:
    index = shard.with_suffix(".idx")
    if shard.is_symlink() or not (re.fullmatch(r"shard-\d{6}\.tar", shard.name) and is_packed(shard)):
        return False
    try:
        return not index.exists() or index.read_bytes() == index_of(shard).encode()
    except InputError:  # cut or damaged, which packing again mends
        return index.read_bytes().startswith(b"v1.2 ")
