"""Pascal VOC: an XML file for each image."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

from dalidet.data.datasets.dataset import (
    NO_LABELS,
    ODD_BOX,
    ODD_LABELS,
    Box,
    Dataset,
    corners,
    enclosing,
    image_ids,
    numbered,
    rotated,
)
from dalidet.data.datasets.finder import Finder, as_path, files_under, images_under
from dalidet.data.datasets.formats import Format
from dalidet.data.datasets.source import PackSource, read_xml
from dalidet.data.datasets.splits import choose_split, in_split, kind_of_path, sibling_splits
from dalidet.data.datasets.voc_origins import FROM_ZERO, Origin, origins
from dalidet.data.shards.keys import is_image
from dalidet.errors import InputError
from dalidet.files import read_text

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_XML_FOLDERS = ("annotations", "labels", "xmls", "xml")
_IMAGE_FOLDERS = ("jpegimages", "images", "data")


def read_voc(source: PackSource) -> Dataset:
    """Classes are numbered in the order of their names, over all the splits."""
    dataset, folder = Dataset(), _subfolder(source.path, _XML_FOLDERS, ".xml") or source.path
    is_apart = folder != source.path or not images_under(folder)
    home = folder.absolute().parent if is_apart else folder
    files = {_stem(file.relative_to(folder)): file for file in _xml_files(folder)}
    numbers = numbered(_class_names(home, folder, list(files.values())))
    dataset.name_classes(numbers)
    stems, is_whole = _chosen(source, home, folder, files, dataset.remarks)
    roots = {}
    for stem in stems:
        with dataset.leaving_out(ODD_LABELS, files.get(stem), images=1):
            roots[stem] = _parse(files[stem]) if stem in files else Element("annotation")
    if unlabelled := [stem for stem in stems if stem not in files]:
        dataset.doubts.append(f"listed images without XML have no objects: {len(unlabelled)}, as {unlabelled[0]}")
    above = (
        _subfolder(one, _IMAGE_FOLDERS) for one in ([home, home.parent] if folder == source.path != home else [home])
    )
    images = source.images or next(filter(None, above), None)
    finder = Finder(images or folder, split=kind_of_path(source.path.absolute().parts[-2:]))
    found = _pictures(finder, {stem: roots.get(stem, Element("annotation")) for stem in stems})
    counted = _counting(source, roots, dataset.remarks)
    for (stem, root), number in zip(roots.items(), image_ids([as_path(stem).name for stem in roots]), strict=True):
        boxes, where = [], files.get(stem, stem)
        for item in root.findall("object"):
            with dataset.leaving_out(ODD_BOX, where, boxes=1):
                boxes.append(_box(item, numbers, counted[stem]))
        dataset.add(found[stem], number, boxes, where, (_text(root, "size/height"), _text(root, "size/width")))
    for file in finder.unclaimed() if is_whole and dataset.pictures else ():
        dataset.leave_out(NO_LABELS, f"{file} has no XML file", images=1)
    return dataset


def _counting(source: PackSource, roots: dict[str, Element], remarks: list[str]) -> dict[str, Origin]:
    if source.box_format == "xyxy":
        return dict.fromkeys(roots, FROM_ZERO)
    if source.box_format:
        raise InputError(f"{source.path} is Pascal VOC, whose --box-format can only be xyxy, to count pixels from 0")
    counted = origins(roots)
    uses = Counter(counted[stem].name for stem, root in roots.items() if root.find("object") is not None)
    remarks += [f"XML files that count pixels {name}: {count}" for name, count in uses.items()]
    return counted


def _subfolder(folder: Path, names: tuple[str, ...], holding: str = "") -> Path | None:
    found = {path.name.lower(): path for path in sorted(folder.iterdir(), reverse=True) if path.is_dir()}
    return next((found[name] for name in names if name in found and (not holding or _xml_files(found[name]))), None)


def _xml_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() == ".xml"]


def _stem(path: Path) -> str:
    return path.with_suffix("").as_posix()


def _class_names(home: Path, folder: Path, files: list[Path]) -> set[str]:
    names = set()
    if (listing := home / "labelmap.txt").is_file():  # CVAT's, which has the classes that no image shows too
        names = set(re.findall(r"(?m)^([^#:\n][^:\n]*):", read_text(listing))) - {"background"}
    for file in files + [file for other in sibling_splits(folder) for file in _xml_files(other)]:
        with suppress(InputError):  # it is listed if it belongs to this split
            names |= {_text(item, "name") for item in _parse(file).findall("object")}
    return names - {""}


def _chosen(
    source: PackSource, home: Path, folder: Path, files: dict[str, Path], remarks: list[str]
) -> tuple[list[str], bool]:
    """The stems to pack, and whether those are all."""
    listings = {file.stem: file for file in sorted(home.glob("ImageSets/Main/[!.]*.txt"))}
    splits = [name for name in listings if name.rpartition("_")[2] not in listings.keys() - {name}]  # not cat_val
    if source.split and listings:
        name = source.split if source.split in listings else choose_split(splits, source.split, home, remarks)
        return list(dict.fromkeys(_listed(listings[name], files))), False
    if (some := in_split(list(files.values()), folder, source.split, remarks)) is not None:
        return [_stem(file.relative_to(folder)) for file in some], False
    source.check_is_one_split()
    if len(splits) > 1:
        remarks.append(f"These are the images of every split; --split takes {', '.join(splits)}")
    return list(dict.fromkeys([*files, *(stem for name in splits for stem in _listed(listings[name], files))])), True


def _listed(listing: Path, files: dict[str, Path]) -> list[str]:
    by_name = defaultdict(list)
    for stem in files:
        by_name[stem.rpartition("/")[2]].append(stem)
    return [_meant_by(line.strip(), files, by_name) for line in read_text(listing).split("\n") if line.strip()]


def _meant_by(line: str, files: dict[str, Path], by_name: dict[str, list[str]]) -> str:
    """A line may have an extension, a class's flag, or lack its folder."""
    if (stem := line.replace("\\", "/")) in files:
        return stem
    stem = re.sub(r"( -1|\s\s+[01])$", "", stem)  # a name may itself end in a space and a digit
    stem = stem[:-2] if stem.endswith((" 0", " 1")) and stem[:-2] in files else stem
    stem = stem.rpartition(".")[0] if is_image(stem) or stem.endswith(".xml") else stem
    if stem in files:
        return stem
    alike = [one for one in by_name[stem.rpartition("/")[2]] if one.endswith(f"/{stem}") or stem.endswith(f"/{one}")]
    if len(alike) > 1:
        raise InputError(f"the split lists {line}, which may be {files[alike[0]]} or {files[alike[1]]}")
    return alike[0] if alike else stem


def _pictures(finder: Finder, roots: dict[str, Element]) -> dict[str, Path | str]:
    """By the XML file's own name first: files are often renamed after labelling, which leaves <filename> stale.

    The subfolder in <filename>, or else <folder>, tells pictures of one name apart.
    """
    written = {stem: as_path(_text(root, "filename")) for stem, root in roots.items()}
    own = {stem: stem + (name.suffix if is_image(name.name) else ".*") for stem, name in written.items()}
    for stem, name in written.items():
        if name.stem == stem and str(name.parent / stem) not in roots and finder.holds(name):
            own[stem] = str(name)
    by_own = finder.find(own.values(), any_extension=True)
    found = {stem: by_own[name] for stem, name in own.items()}

    def seek(names: dict[str, PurePosixPath]) -> None:
        """For the XML files that still have no picture, unless two give one name."""
        wanted = {stem: str(name) for stem, name in names.items() if isinstance(found[stem], str)}
        by_name, uses = finder.find(wanted.values()), Counter(wanted.values())
        for stem, name in wanted.items():
            if isinstance(by_name[name], Path) and uses[name] == 1:
                found[stem] = by_name[name]

    named = {stem: (as_path(stem).parent, name) for stem, name in written.items() if name.name}
    folders = {
        stem: name.parent.name or as_path(_text(roots[stem], "folder")).name for stem, (_, name) in named.items()
    }
    seek({stem: name for stem, (_, name) in named.items() if name.parent.name and finder.holds(name)})
    seek({stem: home / name.name for stem, (home, name) in named.items() if name.stem != as_path(stem).name})
    seek({stem: home / folders[stem] / name.name for stem, (home, name) in named.items() if folders[stem]})
    return found


def _parse(path: Path) -> Element:
    if (root := read_xml(path)).tag != "annotation":
        raise InputError(f"{path} is not a Pascal VOC file: its root is <{root.tag}>, not <annotation>")
    return root


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _box(item: Element, numbers: dict[str, int], origin: Origin) -> Box:
    name, difficult = _text(item, "name"), _text(item, "difficult").lower()
    texts = [_text(item, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    if not name or not all(texts):
        raise ValueError("an object lacks its <name>, or one of <xmin>, <ymin>, <xmax> and <ymax>")
    if difficult not in _FLAGS:
        raise ValueError(f"<difficult> of {name} must be 0 or 1, not {difficult}")
    box = origin.from_zero(corners([float(text) for text in texts]))
    degrees = float(_text(item, "attributes/attribute[name='rotation']/value") or 0)  # CVAT's
    turned = rotated(box, degrees)
    return Box(enclosing(turned) if turned else box, numbers[name], _FLAGS[difficult], turned=turned)


def _are_voc(files: list[Path]) -> bool:
    return any(not re.search(rb"<annotations\b", PackSource(file).start) for file in files[:2])  # those are CVAT's


def _is_voc(source: PackSource) -> bool:
    if not source.path.is_dir():
        return False
    folder = _subfolder(source.path, _XML_FOLDERS, ".xml")
    return _are_voc(_xml_files(folder) if folder else sorted(source.path.glob("[!.]*.[xX][mM][lL]")))


def _lies_in_subfolders(source: PackSource) -> bool:
    """Each XML file beside its picture."""
    files = _xml_files(source.path)
    return _are_voc(files) and not any(file.parent.name.lower() in _XML_FOLDERS for file in files)


FORMAT = Format("Pascal VOC", read_voc, _is_voc, _lies_in_subfolders, has_splits=True, takes_box_format=True)
