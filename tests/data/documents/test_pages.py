"""The pages of PDFs and TIFFs, against pixels that are known from how the files were written."""

import io
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from dalidet import InputError
from dalidet.builds.card import Limits, Preprocessing
from dalidet.data.documents import is_document, open_document
from dalidet.data.documents.single import several_in
from tests.support.data.documents import PROTECTED, animation, fax, pdf, pdf_page, scanned_page, stream, tiff
from tests.support.samples import encode, picture

THREE = [picture(60, 80, 1), picture(90, 50, 2), picture(30, 40, 3)]


def card(canvas=640, max_file_bytes=2**27):
    limits = Limits(max_file_bytes=max_file_bytes, max_pixels=2**28, max_boxes=1)
    return SimpleNamespace(limits=limits, preprocessing=Preprocessing(resize="stretch", canvas_hw=(canvas, canvas)))


def pages(file, dpi=None, **settings):
    """Each page, or its error's text."""

    def read(document, number):
        try:
            return document.page(number)
        except InputError as error:
            return str(error)

    with open_document(io.BytesIO(file), card(**settings), dpi) as document:
        return [read(document, number) for number in range(1, len(document) + 1)]


def ink(page):
    """The box around what is not paper."""
    return page.image().getchannel("G").point(lambda level: level < 128).getbbox()


def assert_same(found, expected):
    assert len(found) == len(expected)
    for page, image in zip(found, expected, strict=True):
        np.testing.assert_array_equal(page.image(), image.convert("RGB"))


@pytest.mark.parametrize(
    ("entries", "size", "box"),
    [
        ("", (100, 150), (0, 0, 50, 50)),
        ("/Rotate 90", (150, 100), (100, 0, 150, 50)),
        ("/Rotate 180", (100, 150), (50, 100, 100, 150)),
        ("/Rotate -90", (150, 100), (0, 50, 50, 100)),
        ("/CropBox [18 36 72 108]", (75, 100), (0, 0, 25, 50)),
    ],
)
def test_a_page_is_turned_and_cropped_as_a_viewer_shows_it(entries, size, box):
    [page] = pages(pdf([pdf_page(entries=entries)]), dpi=100)
    assert (page.number, page.dpi, (page.width, page.height), ink(page)) == (1, 100, size, box)
    assert page.image().getpixel((box[0] + 5, box[1] + 5)) == (255, 0, 0)


@pytest.mark.parametrize(("canvas", "dpi"), [(640, 150), (1344, 150), (2048, 200)])
def test_the_default_resolution_fills_the_models_input(canvas, dpi):
    [page] = pages(pdf([pdf_page(size=(612, 792))]), canvas=canvas)
    assert (page.dpi, page.width, page.height) == (dpi, 8.5 * dpi, 11 * dpi)


def test_threads_get_each_page_of_their_own_pdfs():
    images = [[picture(20, 30, 20 * file + page) for page in range(20)] for file in range(4)]
    with ThreadPoolExecutor(4) as threads:
        read = threads.map(lambda own: pages(pdf(list(map(scanned_page, own))), dpi=72), images)
    for found, expected in zip(read, images, strict=True):
        assert_same(found, expected)


def test_a_page_whose_bitmap_is_too_large_to_send_is_compressed():
    [usual], [small] = pages(pdf([pdf_page()])), pages(pdf([pdf_page()]), max_file_bytes=5000)
    assert len(small.file) < 5000 < len(usual.file)
    assert_same([small], [usual.image()])


@pytest.mark.parametrize(("flags", "box"), [(4, (18, 54, 54, 90)), (2, None)])
def test_annotations_show_unless_they_are_hidden(flags, box):
    look = stream("0 0 36 36 re f", "/Subtype /Form /BBox [0 0 36 36]")
    stamp = f"/Annots [<</Subtype /Stamp /F {flags} /Rect [18 18 54 54] /AP <</N 3 0 R>>>>]"
    assert ink(*pages(pdf([pdf_page("", stamp)], others=[look]), dpi=72)) == box


def test_a_form_field_shows_its_value_on_plain_paper():
    field = "<</Subtype /Widget /FT /Tx /T (name) /V (WWW) /F 4 /Rect [6 60 66 84] /DA (/Helv 16 Tf 0 g)>>"
    fonts = "/DR <</Font <</Helv <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>>>>>>"
    form = f"/AcroForm <</Fields [3 0 R] /NeedAppearances true {fonts}>>"
    [page] = pages(pdf([pdf_page("", "/Annots [3 0 R]")], others=[field], catalog=form), dpi=72)
    left, top, right, bottom = ink(page)
    assert 6 <= left < 12 and 45 < right <= 66 and 24 <= top < bottom <= 48
    assert page.image().getpixel((63, 27)) == (255, 255, 255)


WHOLE = pdf([pdf_page()] * 3)
XFA = "/NeedsRendering true /AcroForm <</Fields [] /XFA 3 0 R>>"


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (pdf([pdf_page()], trailer=PROTECTED), "protected by a password"),
        (WHOLE[: len(WHOLE) // 2], "cut short"),
        (WHOLE + b"9 0 obj\n<</Type /Pa", "cut short"),  # within a later edit
        (WHOLE[:150] + WHOLE[550:], "a part of it is missing"),
        (b"%PDF-1.7\nnonsense\nstartxref\n9\n%%EOF\n", "damaged"),
        (pdf([]), "has no pages"),
        (pdf([pdf_page()], count=100_000), "damaged"),
        (pdf([pdf_page()], others=[stream("<xdp/>")], catalog=XFA), "XFA form"),
        (b"<html>Not found", "not a PDF"),
        (b"", "empty"),
    ],
    ids=range(10),
)
def test_a_pdf_that_cannot_be_read_is_refused_whole(file, cause):
    with pytest.raises(InputError, match=cause):
        pages(file)


def test_bytes_around_a_pdf_do_no_harm():
    assert list(map(ink, pages(b"<br>\n" + WHOLE + bytes(3000), dpi=72))) == [(0, 0, 36, 36)] * 3


def test_without_the_extra_a_pdf_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match="install dalidet's pdf extra"):
        pages(WHOLE)


def test_an_absurd_page_is_refused_before_it_is_rendered(monkeypatch):
    rendered, render = [], pypdfium2.PdfPage.render
    monkeypatch.setattr(pypdfium2.PdfPage, "render", lambda page, scale: rendered.append(page) or render(page, scale))
    huge, usual = pages(pdf([pdf_page(size=(14400, 14400)), pdf_page()]))
    assert "at 150 dpi it has 30,000 x 30,000 pixels" in huge
    assert (usual.number, len(rendered)) == (2, 1)


@pytest.mark.parametrize(
    ("options", "storage"),
    [
        ({}, {"rowsperstrip": 7}),
        ({"byteorder": ">"}, {"compression": "lzw", "predictor": True}),
        ({"bigtiff": True}, {"compression": "zlib", "rowsperstrip": 9}),
        ({"bigtiff": True, "byteorder": ">"}, {"tile": (16, 16), "subfiletype": 2}),
    ],
)
def test_each_page_of_a_tiff_has_its_own_pixels(options, storage):
    assert_same(pages(tiff(*((image, storage) for image in THREE), **options)), THREE)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_pages_may_differ_in_their_colours(compression):
    first, *rest = images = [THREE[0].quantize(16), THREE[1].convert("1"), THREE[2], THREE[0].convert("L")]
    assert_same(pages(encode(first, "TIFF", save_all=True, append_images=rest, compression=compression)), images)


def test_jpeg_pages_keep_their_tables():
    file = encode(THREE[0], "TIFF", save_all=True, append_images=THREE[1:], compression="jpeg")
    opened = Image.open(io.BytesIO(file))
    assert_same(pages(file), [opened.seek(index) or opened.convert("RGB") for index in range(3)])


def test_a_page_in_the_old_jpeg_of_early_scanners_is_read():
    jpeg = encode(picture(32, 48), "JPEG", subsampling=0)
    jpeg += bytes(len(jpeg) % 2)
    scan = jpeg.index(b"\xff\xda") + 14
    fields = {256: 48, 257: 32, 258: 8, 259: 6, 262: 6, 273: 108 + scan, 277: 3, 278: 32, 279: len(jpeg) - scan}
    fields |= {512: 1, 513: 108, 514: len(jpeg)}
    table = struct.pack("<H", len(fields)) + b"".join(struct.pack("<HHII", tag, 4, 1, fields[tag]) for tag in fields)
    file = b"II*\0" + struct.pack("<I", 108 + len(jpeg)) + bytes(100) + jpeg + table + bytes(4)
    [page] = pages(file)  # libtiff converts the colours, and rounds otherwise than libjpeg
    np.testing.assert_allclose(np.asarray(page.image(), int), Image.open(io.BytesIO(jpeg)), atol=2)


def test_thumbnails_masks_and_levels_are_not_pages():
    large, tiled = picture(128, 192), {"tile": (32, 32)}
    thumbnail, mask = (
        (large.reduce(8), {"subfiletype": 1}),
        (np.ones((128, 192), bool), {"subfiletype": 4, "photometric": 4}),
    )
    marked = tiff((large, tiled), mask, (large.reduce(2), tiled | {"subfiletype": 1}), thumbnail)
    unmarked = tiff((large, tiled), large.reduce(8), (large.reduce(2), tiled), (large.reduce(4), tiled))
    for file in (marked, unmarked):
        assert (is_document(io.BytesIO(file)), several_in(file)) == (False, None)
        assert_same(pages(file), [large])
    assert_same(pages(tiff(thumbnail, large, mask, thumbnail, large.reduce(2))), [large, large.reduce(2)])


@pytest.mark.parametrize(
    ("options", "size", "dpi", "box"),
    [
        ({}, (204, 204), 204, (0, 0, 102, 102)),
        ({"dpi": (204, 196)}, (204, 102), 204, (0, 0, 102, 51)),
        ({"dpi": (204, 392)}, (392, 98), 392, (0, 0, 196, 49)),
        ({"dpi": (200, 200)}, (204, 98), 200, (0, 0, 102, 49)),
        ({"dpi": (204, 392), "tiffinfo": {274: 6}}, (98, 392), 392, (49, 0, 98, 196)),
        ({"dpi": None, "tiffinfo": {282: 80, 283: 40, 296: 3}}, (204, 196), 203.2, (0, 0, 102, 98)),
        ({"dpi": None, "tiffinfo": {282: 2, 283: 1, 296: 1}}, (204, 196), None, (0, 0, 102, 98)),
        ({"dpi": (72, 1)}, (204, 98), 72, (0, 0, 102, 49)),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_fax_gets_square_pixels(count, options, size, dpi, box):
    file = fax(count, **options)
    assert is_document(io.BytesIO(file))
    assert [((page.width, page.height), page.dpi, ink(page)) for page in pages(file)] == [(size, dpi, box)] * count


def test_a_tiff_cut_anywhere_gives_its_whole_pages_and_says_so():
    file = tiff(*THREE)
    for end in range(len(file) // 3, len(file), 97):
        found = pages(file[:end])
        whole = [page for page in found if not isinstance(page, str)]
        assert "cut short" in found[-1]
        assert_same(whole, THREE[: len(whole)])


@pytest.mark.filterwarnings("ignore")
def test_damage_to_a_tiffs_directories_raises_only_input_errors():
    choice, file, read = random.Random(0), fax(3), 0
    for _ in range(400):
        damaged = bytearray(file)
        for _ in range(3):
            damaged[choice.randrange(4, len(file))] = choice.choice([0, 1, 5, 11, 12, 255, choice.randrange(256)])
        several_in(bytes(damaged))
        with suppress(InputError), open_document(io.BytesIO(damaged), small_card()) as document:
            read += sum(bool(document.page(number)) for number in range(1, len(document) + 1))
    assert read > 400


def small_card():
    return SimpleNamespace(limits=Limits(max_file_bytes=2**20, max_pixels=2**20, max_boxes=1))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_further_frames_are_noticed(kind):
    assert kind.lower() in several_in(animation(kind)).lower()
    assert several_in(encode(picture(), kind)) is None
    assert several_in(encode(picture(), kind, save_all=True)) is None


def test_a_phones_second_picture_is_no_frame():
    assert several_in(animation("MPO")) is None
