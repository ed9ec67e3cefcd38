"""PDFs written by hand and TIFFs written by tifffile, whose pixels are known without dalidet's readers."""

import io

import numpy as np
import tifffile
from PIL import Image

from tests.support.samples import encode, picture

PROTECTED = f"/Encrypt <</Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}>>> /ID [<01> <01>]"


def stream(content, entries=""):
    data = content if isinstance(content, bytes) else content.encode()
    return f"<<{entries} /Length {len(data)}>>\nstream\n".encode() + data + b"\nendstream"


def pdf_page(content="1 0 0 rg 0 72 36 36 re f", entries="", size=(72, 108)):
    """By default 1 x 1.5 inches, with a red square of half an inch at the top left."""
    return content, f"/MediaBox [0 0 {size[0]} {size[1]}] {entries}"


def scanned_page(image):
    """A point for each pixel, as a lossless picture."""
    width, height = image.size
    head = f"q {width} 0 0 {height} 0 0 cm BI /W {width} /H {height} /BPC 8 /CS /RGB /F /AHx ID"
    return pdf_page(f"{head} {image.tobytes().hex()}> EI Q", size=image.size)


def pdf(pages, *, others=(), catalog="", trailer="", count=None):
    """`others` are the objects from number 3 on."""
    first = 3 + len(others)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    tree = f"<</Type /Pages /Kids [{kids}] /Count {len(pages) if count is None else count}>>"
    objects = [f"<</Type /Catalog /Pages 2 0 R {catalog}>>", tree, *others]
    for content, entries in pages:
        objects += [f"<</Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R {entries}>>", stream(content)]
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, one in enumerate(objects, 1):
        table += f"{len(file):010d} 00000 n \n"
        file += b"%d 0 obj\n%s\nendobj\n" % (number, one if isinstance(one, bytes) else one.encode())
    ending = f"trailer\n<</Size {len(objects) + 1} /Root 1 0 R {trailer}>>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + f"xref\n0 {len(objects) + 1}\n{table}{ending}".encode()


def tiff(*pictures, **options):
    """Each picture is an image or array, alone or with its options for `TiffWriter.write`."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for one in pictures:
            pixels, own = one if isinstance(one, tuple) else (one, {})
            writer.write(np.asarray(pixels), metadata=None, **own)
    return file.getvalue()


def fax(pages=1, dpi=(204, 98), **options):
    """Each page has 204 x 98 pixels, of which the top left quarter is black."""
    page = Image.new("1", (204, 98), 1)
    page.paste(0, (0, 0, 102, 49))
    return encode(
        page, "TIFF", compression="group3", dpi=dpi, save_all=True, append_images=[page] * (pages - 1), **options
    )


def animation(kind):
    return encode(picture(), kind, save_all=True, append_images=[picture(seed=5)])
