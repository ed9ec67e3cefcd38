"""`dalidet detect`."""

import itertools
import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from dalidet.admit import Refusal
from dalidet.builds.card import Card
from dalidet.cli import options
from dalidet.cli.console import err, out, print_error, print_table, printable
from dalidet.client import Detections, Detector
from dalidet.client.detector import opened_document, page_answers
from dalidet.client.full_answers import advice_when_full
from dalidet.client.report.drawing import save_drawn
from dalidet.client.report.pictures import publishing_pictures
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.client.tiles import advice_to_tile
from dalidet.data.documents import Page, check_dpi, is_document, is_picture
from dalidet.data.media import Kind, identify
from dalidet.data.picture_size import upright_size
from dalidet.errors import DalidetError, InputError
from dalidet.thresholds import Thresholds, thresholds_for

log = logging.getLogger(__name__)


class _Answer(NamedTuple):
    """For an image, for a page, or for a document that cannot be opened."""

    index_of_file: int
    found: Detections | DalidetError
    where: dict[str, Any] = {}  # noqa: RUF012 - what the result of a page says of it
    page: Page | None = None


@options.with_access
def detect(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, PDFs or faxes.")],
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    min_score: options.MinScore = None,
    thresholds: options.ThresholdsPath = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Save each image or page with its boxes.")] = None,
    dpi: options.Dpi = None,
    tile: options.Tile = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    access: options.Access | None = None,
) -> None:
    """Detect objects in a few images or documents, and print them."""
    check_dpi(dpi)
    for image in images:
        _check(image)
    results: list[dict[str, Any]] = []
    has_warned, advice = False, None
    with Detector(url, name=name, timeout_s=timeout, access=access) as detector, ExitStack() as stack:
        least = thresholds_for(detector.card, min_score, thresholds)
        pictures = stack.enter_context(_pictures(images, detector.card, draw)) if draw else {}
        for index, answer, where, page in _answers(detector, images, dpi, tile):
            image, result = images[index], {"image": str(images[index]), **where}
            results.append(result)
            if not isinstance(answer, Detections):
                print_error(f"{_shown(result)}: {answer}")
                result["error"] = str(answer)
                continue
            if min_score is None and thresholds is None:
                least = detector.thresholds  # which a rollout may have changed
            warning = None if has_warned else advice_when_full(answer, detector.card, least)
            if warning:
                has_warned = True
                log.warning("%s: %s", _shown(result), warning)
            if not (tile or advice) and (sentence := _advice(page or image, answer, detector.card)):
                advice = f"{_shown(result)}: {sentence}"
            found = answer.above(least)
            result["detections"] = found.to_dicts()
            path = pictures.get((index, where.get("page", 1)))
            if draw and (problem := _try_to_draw(page or image, found, path, detector.card)):
                print_error(f"{_shown(result)}: {problem}")
                result["error"] = problem
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        _print(results, least)
    if advice:
        err.print(printable(advice))
    if any("error" in result for result in results):
        raise Exit(1)


def _answers(detector: Detector, files: list[Path], dpi: int | None, tile: bool) -> Iterator[_Answer]:
    """In the order of the files. Images that follow each other are sent side by side."""
    for are_documents, alike in itertools.groupby(range(len(files)), lambda index: _is_document(files[index])):
        indices = list(alike)
        if are_documents:
            for index in indices:
                yield from _page_answers(detector, index, files[index], dpi, tile)
        else:
            yield from map(_Answer, indices, detector.detect_many([files[index] for index in indices], tile=tile))


def _page_answers(detector: Detector, index: int, file: Path, dpi: int | None, tile: bool) -> Iterator[_Answer]:
    try:
        with opened_document(file, detector.card, dpi) as document:
            for number, answer in enumerate(page_answers(detector, document, tile=tile), 1):
                if isinstance(answer, DalidetError):
                    yield _Answer(index, answer, {"page": number})
                else:
                    page, found = answer
                    where = {"page": number, "dpi": page.dpi, "width": page.width, "height": page.height}
                    yield _Answer(index, found, where, page)
    except InputError as error:
        yield _Answer(index, error)


@contextmanager
def _pictures(files: list[Path], card: Card, folder: Path) -> Iterator[dict[tuple[int, int], Path]]:
    """Where to save each drawing, by its file's index and its page. An image is its own page 1."""
    suffixes = {
        (index, number): suffix
        for index, file in enumerate(files)
        for number, suffix in enumerate(_suffixes(file, card), 1)
    }
    with publishing_pictures([files[index] for index, _ in suffixes], folder, list(suffixes.values())) as paths:
        yield dict(zip(suffixes, paths, strict=True))


def _suffixes(file: Path, card: Card) -> list[str]:
    if _is_document(file):
        with suppress(InputError), opened_document(file, card) as document:  # sending it says why
            return [document.suffix_of(number) for number in range(1, len(document) + 1)]
    return [""]


def _check(image: Path) -> None:
    if image.is_dir() or (image.is_file() and _is_video(image)):
        kind, command = "folder" if image.is_dir() else "video", f"dalidet predict {shlex.quote(str(image))} --out DIR"
        raise InputError(f"{image} is a {kind}, and detect takes image files; run: {command}")
    if not image.is_file():
        raise InputError(f"there is no file {image}")


def _is_video(file: Path) -> bool:
    with suppress(OSError):  # sending it says why
        return identify(str(file), is_named=True) == Kind.VIDEO
    return False


def _is_document(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # sending it says why
        return is_document(file) or (path.suffix.lower() == ".pdf" and not is_picture(file))
    return False


def _advice(picture: Path | Page, found: Detections, card: Card) -> str | None:
    if isinstance(picture, Page):
        return advice_to_tile((picture.height, picture.width), card, found, is_page=True)
    with suppress(OSError, Refusal):
        return advice_to_tile(upright_size(picture.read_bytes()), card, found)
    return None


def _try_to_draw(picture: Path | Page, found: Detections, path: Path | None, card: Card) -> str | None:
    """Returns why it could not, since one picture must not cost the detections of all."""
    if path is None:
        return "cannot draw it: the document has changed since its pages were counted"
    try:
        save_drawn(picture.file if isinstance(picture, Page) else picture.read_bytes(), found, path, card.skeleton)
    except (OSError, ValueError, SyntaxError) as error:
        return f"cannot draw it as {path.name}: {getattr(error, 'strerror', None) or error}"
    return None


def _print(results: list[dict[str, Any]], least: Thresholds) -> None:
    rows = [
        (Path(_shown(result)).name, one["class_name"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box_xyxy"]))
        for result in results
        for one in result.get("detections", [])
    ]
    if rows:
        print_table(("image", "class", "score", "x1", "y1", "x2", "y2"), rows, text_columns=2)
    for result in results:
        if result.get("detections") == []:
            out.print(printable(f"{_shown(result)}: nothing scores {least} or more"))
    if resolutions := sorted({result["dpi"] for result in results if result.get("dpi") and result.get("detections")}):
        out.print(f"Boxes are in pixels of the pages at {' or '.join(f'{dpi:g}' for dpi in resolutions)} dpi")


def _shown(result: dict[str, Any]) -> str:
    return f"{result['image']}, page {result['page']}" if "page" in result else str(result["image"])
