"""From what the user typed to files, each with its kind or the reason why it is passed over."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from dalidet.client.predicting.stamps import NO_STAMP, stamp_of
from dalidet.data.listing import Node, Role, alternatives, search
from dalidet.data.media import Kind, identify
from dalidet.data.remote.bucket import is_in_bucket, side_by_side
from dalidet.data.store import UNFINISHED_PACK, is_url, unfinished_pack
from dalidet.data.video import is_live
from dalidet.errors import InputError
from dalidet.interfaces import Returned

File = TypeVar("File")

REPEATED = "another name for what is read"

_PASSED_OVER = {Role.HIDDEN: "hidden", Role.REPEATED: REPEATED}
_BATCH = 256  # remote files that are asked about side by side


class Found(NamedTuple):
    node: Node
    is_named: bool  # rather than matched, or found in a folder


def patterns_in(source: str) -> Iterable[str]:
    return [source] if is_live(source) or os.path.lexists(source) else map(os.path.expanduser, alternatives(source))


def find(pattern: str, outputs: Sequence[Path]) -> Iterator[Found]:
    """In no order. `outputs` are the real paths of the results, which are not searched."""
    if is_live(pattern) or (is_url(pattern) and not is_in_bucket(pattern)):
        yield Found(Node(pattern, pattern, Role.FILE), is_named=True)
        return
    if "://" in pattern and not is_in_bucket(pattern):
        raise InputError(
            f"{pattern.partition(':')[0]}:// addresses are not supported; give http(s), s3, gs or rtsp URLs"
        )
    barred = tuple(f"{path}{os.sep}" for path in outputs)

    def is_result(real: str) -> bool:
        return (real + os.sep).startswith(barred)

    if os.path.lexists(pattern) and is_result(os.path.realpath(pattern)):
        raise InputError(f"{pattern} lies among the results, which would replace it; choose another --out")
    for node in search(pattern, deep=True, is_barred=is_result):
        if node.role is Role.HIDDEN and node.name == UNFINISHED_PACK:
            raise unfinished_pack(node.real.removesuffix(f"/{UNFINISHED_PACK}"))
        yield Found(node, is_named=node.path == pattern)


def examine(found: Found, *, is_alone: bool) -> tuple[Kind | str, int]:
    """Its kind or the reason why it is passed over, and its stamp.

    What is named or cannot be opened is never passed over. It counts as an image, and reading it says what is wrong.
    """
    node = found.node
    kind: Kind | str = _PASSED_OVER.get(node.role, Kind.IMAGE)
    with suppress(InputError, OSError):
        if node.role is Role.FILE:
            kind = identify(node.path, is_named=found.is_named, is_alone=is_alone)
        if found.is_named and isinstance(kind, str):
            kind = Kind.IMAGE
        if isinstance(kind, Kind):
            return kind, stamp_of(node.path, kind, node.version)
    return kind, NO_STAMP


def asked_in_turn(
    ask: Callable[[File], Returned], files: Iterable[File], is_remote: Callable[[File], bool]
) -> Iterator[tuple[File, Returned]]:
    """Each with its answer. The requests about remote files overlap."""
    for are_remote, alike in itertools.groupby(files, is_remote):
        if are_remote:
            while batch := list(itertools.islice(alike, _BATCH)):
                yield from zip(batch, side_by_side(ask, batch), strict=True)
        else:
            yield from ((file, ask(file)) for file in alike)
