"""What the user asked to pack."""

import codecs
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from dalidet.boxes import BoxFormat
from dalidet.data.datasets.finder import Finder
from dalidet.data.datasets.splits import kind_of, matching
from dalidet.errors import InputError
from dalidet.files import read_text


@dataclass(frozen=True)
class PackSource:
    path: Path
    images: Path | None = None
    split: str | None = None
    box_format: BoxFormat | None = None

    @functools.cached_property
    def document(self) -> Any:
        """The content of a JSON file; None for any other."""
        is_json = self.path.suffix.lower() == ".json" or self.start.startswith(b"{")
        is_json &= self.path.suffix.lower() not in _NOT_JSON and self.path.is_file()
        return read_json(self.path) if is_json else None

    @functools.cached_property
    def start(self) -> bytes:
        """The first bytes of a file that are not blank."""
        if not self.path.is_file():
            return b""
        with self.path.open("rb") as file:
            return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()

    def check_is_one_split(self) -> None:
        """For annotations that know no splits: `split` may only repeat what their name or folder says."""
        if self.split and not matching(self.split, self.path.absolute().parts[-2:]):
            raise InputError(f"{self.path} has no split {self.split}, nor any other; leave out --split")

    def finder(self, usual: Sequence[str] = ("", "images", "data")) -> Finder:
        """For the pictures of one annotation file. `usual` are their folders, from the data set's own."""
        here = self.path.parent
        is_apart = here.absolute().name.lower().startswith(("annotation", "labels"))
        split = self.split or kind_of(self.path.stem, loosely=True) or kind_of(here.absolute().name)
        if self.images:
            return Finder(self.images, [self.images, *(self.images / one for one in usual)], split, only_root=True)
        above = here.absolute().parent
        bases = [here / one for one in usual] + [above / one for one in usual if one or is_apart]
        return Finder(above if is_apart else here, bases, split)


_NOT_JSON = (".jsonl", ".yaml", ".yml")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def read_xml(path: Path) -> Element:
    """With its tags in lower case, since tools differ in that."""
    try:
        root = ElementTree.fromstring(path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip())
    except ElementTree.ParseError as error:
        read_text(path)  # raises if the cause is that this is not UTF-8, or no text at all
        raise InputError(f"{path} is not valid XML: {error}") from None
    except (ValueError, LookupError):
        raise InputError(f"{path} declares an encoding that is not read; save it as UTF-8, and declare that") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
