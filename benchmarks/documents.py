"""Documents: the client's memory for a short and a long PDF, or Table Transformer's answers beside poppler's pages.

    python benchmarks/documents.py
    python benchmarks/documents.py --tables PDF --url HOST:PORT

The first serves a tiny model, and predicts on Letter pages that each hold a JPEG scan of their own. The second needs
`pdftoppm` and a server with microsoft/table-transformer-detection. It predicts on the PDF, and on its pages as PNGs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import machine
import numpy as np
from PIL import Image
from pycocotools import mask

from dalidet.client import predict
from dalidet.pipelines import Recipe, build_repository

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from tests.support.data.documents import pdf, pdf_page, stream
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import encode
from tests.support.servers import started

_PAGE_COUNTS = (10, 100, 1000)
_COMMAND = """import atexit, sys
from pathlib import Path
from dalidet.cli.main import main
atexit.register(lambda: print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]))
main(sys.argv[1:])
"""


def scans(count: int) -> bytes:
    noise = np.random.default_rng(0).integers(0, 256, (275, 212, 3), np.uint8)
    jpeg = encode(Image.fromarray(noise).resize((1275, 1650)), "JPEG", quality=30)
    entries = "/Subtype /Image /Width 1275 /Height 1650 /BitsPerComponent 8 /ColorSpace /DeviceRGB /Filter /DCTDecode"
    resources = (f"/Resources <</XObject <</Scan {3 + index} 0 R>>>>" for index in range(count))
    pages = [pdf_page("612 0 0 792 0 0 cm /Scan Do", own, (612, 792)) for own in resources]
    return pdf(pages, others=[stream(jpeg, entries)] * count)


def memory(scratch: Path) -> dict[str, object]:
    runs = []
    repository = build_repository(Recipe(model=str(save_onnx(scratch / "tiny.onnx", "raw"))), scratch / "repository")
    with started(repository, only=["detect"]) as server:
        for count in _PAGE_COUNTS:
            size = (scratch / "scans.pdf").write_bytes(scans(count))
            arguments = ["predict", scratch / "scans.pdf", "--out", scratch / "out", "--url", server.grpc_url]
            printed = subprocess.check_output([sys.executable, "-c", _COMMAND, *arguments], text=True)
            pages = json.loads((scratch / "out/predict.json").read_text())["items"]
            runs.append({"pages": pages, "file_mib": round(size / 2**20), "peak_mib": int(printed.split()[-1]) // 1024})
    return {"machine": machine.describe(), "runs": runs}


def tables(document: Path, url: str, scratch: Path) -> dict[str, object]:
    def lines_of(source: Path) -> list[dict]:
        predict(source, scratch / "out", url=url)
        return [json.loads(line) for line in (scratch / "out/predictions.jsonl").read_text().splitlines()]

    def boxes_xywh(line: dict) -> list[list[float]]:
        return [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in (one["box_xyxy"] for one in line["detections"])]

    ours, ious = lines_of(document), []
    (scratch / "pages").mkdir()
    subprocess.check_call(["pdftoppm", "-png", "-cropbox", "-r", str(ours[0]["dpi"]), document, scratch / "pages/page"])
    theirs = lines_of(scratch / "pages")
    for first, second in zip(map(boxes_xywh, ours), map(boxes_xywh, theirs), strict=True):
        if first and second:
            ious += mask.iou(first, second, [0] * len(second)).max(axis=1).round(3).tolist()
    counts = [[len(line["detections"]) for line in lines] for lines in (ours, theirs)]
    return {"tables_by_page": dict(zip(("pdf", "pictures"), counts, strict=True)), "ious": ious}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=Path, metavar="PDF")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.tables:
            print(json.dumps(tables(options.tables, options.url, Path(name))))
            return
        report = json.dumps(memory(Path(name)), indent=1)
    (options.out / "documents.json").write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    main()
