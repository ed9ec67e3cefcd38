"""The files that `detect --draw` writes."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dalidet.files import scratch_beside, sole_writer
from dalidet.outputs import Outputs

_MAX_NAME_BYTES = 255
_WAIT_S = 600  # a turn is the time to check or move one command's pictures


@contextmanager
def publishing_pictures(images: Sequence[Path], folder: Path, suffixes: Sequence[str] = ()) -> Iterator[list[Path]]:
    """Gives a path to save each image's picture at. Those that are saved move to `folder` if the block ends well.

    Each image's suffix follows its name, and tells a document's pages apart. Raises `InputError` if a file of the
    user's is in the way.
    """
    outputs = Outputs(folder, "detect", "choose another folder for --draw")
    names = _names_for(images, suffixes or [""] * len(images), folder)
    with _turn_in(folder):
        outputs.check(names)
    with scratch_beside(outputs.receipt) as scratch:
        yield [scratch / name for name in names]
        with _turn_in(folder):
            outputs.publish(scratch, [name for name in names if (scratch / name).exists()])


def _turn_in(folder: Path) -> AbstractContextManager[None]:
    """Several commands may draw into one folder, and they share its receipt."""
    return sole_writer(folder, lock=folder / ".dalidet-detect-lock", wait_s=_WAIT_S)


def _names_for(images: Sequence[Path], suffixes: Sequence[str], folder: Path) -> list[str]:
    """One for each image, and none that of an input."""
    taken, names = {image.resolve() for image in images}, []
    for image, suffix in zip(images, suffixes, strict=True):
        endings = (f"-{copy}.boxes.jpg" if copy > 1 else ".boxes.jpg" for copy in itertools.count(1))
        candidates = (folder / _shortened(image.stem, suffix + ending) for ending in endings)
        free = next(path for path in candidates if path.resolve() not in taken)
        taken.add(free.resolve())
        names.append(free.name)
    return names


def _shortened(stem: str, ending: str) -> str:
    while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending
