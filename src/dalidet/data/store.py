"""From what the user typed to a list of shards."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from dalidet.data.addresses import shown
from dalidet.data.listing import Node, Role, children, is_glob, search
from dalidet.data.remote.bucket import expand_braces, is_in_bucket
from dalidet.errors import InputError

Shards = str | Path | Iterable[str | Path]

UNFINISHED_PACK = ".dalidet-pack-unfinished"  # lies beside shards while `pack` replaces them

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.lzma", ".tar.bz2", ".tbz2", ".tbz")
_UNREAD_SUFFIXES = (".tar.zst", ".tar.zstd", ".tzst", ".tar.lz4", ".tar.lz", ".tar.lzo", ".tar.z", ".tar.sz", ".tar.br")
_ARCHIVES = (".zip", ".7z", ".rar")


def find_shards(patterns: Shards, expand: Callable[[str], list[str]] | None = None) -> list[str]:
    """Files, folders, brace patterns, globs and URLs, in the order given. A name is never run as a command."""
    typed = [patterns] if isinstance(patterns, str | Path) else patterns
    shards = [shard for pattern in typed for shard in (expand or _expand)(str(pattern))]
    if not shards:
        raise InputError("no shards were given")
    seen = set()
    for shard in shards:
        if shard in seen:
            raise InputError(f"{shown(shard)} is given twice, which would count its samples twice")
        seen.add(shard)
    return shards


def is_url(shard: str) -> bool:
    return shard.startswith(("http://", "https://")) or is_in_bucket(shard)


def shards_in(folder: Path) -> list[str]:
    return _shards_among(set(map(str, folder.iterdir())))


def check_pack_finished(folder: Path) -> None:
    if (folder / UNFINISHED_PACK).exists():
        raise unfinished_pack(str(folder))


def unfinished_pack(folder: str) -> InputError:
    if is_in_bucket(folder):
        return InputError(f"{folder} holds part of a pack: it was copied before dalidet pack had finished")
    return InputError(f"{folder} holds part of a pack: dalidet pack is writing it, or was killed and must run again")


def _shards_among(names: Collection[str]) -> list[str]:
    """With those whose compression is not read, so that they are refused, unless the plain tar lies beside them."""
    unread = _ending_in(names, _UNREAD_SUFFIXES)
    alone = [name for name in unread if name.rpartition(".")[0].removesuffix(".tar") + ".tar" not in names]
    return sorted(_ending_in(names, _SUFFIXES) + alone)


def _ending_in(names: Iterable[str | Path], suffixes: tuple[str, ...]) -> list[str]:
    visible = (name for name in map(str, names) if not name.rpartition("/")[2].startswith("."))
    return sorted(name for name in visible if name.lower().endswith(suffixes))


def _expand(pattern: str) -> list[str]:
    if not is_url(pattern) and Path(pattern).exists():
        return _shards_at(pattern)
    names = expand_braces(pattern)
    if is_in_bucket(pattern):
        return [shard for name in names for shard in _shards_in_bucket(name)]
    if is_url(pattern):
        return names
    if re.match(r"pipe:|\w+://", pattern):
        raise InputError(
            f"{pattern.partition(':')[0]}: addresses are not supported; give files, folders, or http(s), s3 or gs URLs"
        )
    shards = []
    for name in map(str, (Path(name).expanduser() for name in names)):
        matches = _matches(name)
        if not matches:
            raise InputError(f"there is no shard at {name}")
        shards += [shard for match in matches for shard in _shards_at(match.path)]
    return shards


def _matches(pattern: str) -> list[Node]:
    nodes = sorted(search(pattern, deep=False), key=lambda node: node.path)
    for node in nodes:
        if node.role is Role.UNLISTED:
            raise InputError(f"cannot list {node.path}, where {shown(pattern)} may match")
    return [node for node in nodes if node.role in (Role.FILE, Role.FOLDER)]


def _shards_in_bucket(url: str) -> list[str]:
    if url.lower().endswith(_SUFFIXES) and not is_glob(url):
        return [url]  # which needs no right to list the bucket
    matches = _matches(url)
    if not matches:
        raise InputError(f"{'no object matches' if is_glob(url) else 'there is no object at'} {shown(url)}")
    return [shard for node in matches for shard in ([node.path] if node.role is Role.FILE else _shards_under(node))]


def _shards_under(prefix: Node) -> list[str]:
    urls = {node.path for node in children(prefix) if node.role is Role.FILE}
    if f"{prefix.path}/{UNFINISHED_PACK}" in urls:
        raise unfinished_pack(prefix.path)
    if not (shards := _shards_among(urls)):
        raise InputError(f"{prefix.path} holds no .tar, .tar.gz, .tar.xz or .tar.bz2 object; dalidet pack makes them")
    return shards


def _shards_at(name: str) -> list[str]:
    path = Path(name).resolve()
    check_pack_finished(path if path.is_dir() else path.parent)
    if not path.is_dir():
        return [str(Path(name).absolute().parent.resolve() / Path(name).name)]
    shards = shards_in(path) or _ending_in(path.iterdir(), _ARCHIVES)  # an archive is then refused by its kind
    if not shards:
        raise InputError(f"{name} holds no .tar, .tar.gz, .tar.xz or .tar.bz2 file; dalidet pack makes them")
    return shards
