"""Exports by the real tools. DALIDET_TEST_EXPORTERS_PYTHON has those."""

import os

import pytest

from dalidet.client import pack
from tests.support.data.layouts import NAMES, assert_packed_as, random_set, write
from tests.support.servers import ROOT, run

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.mark.parametrize(("tool", "count"), [("datumaro", 5), ("fiftyone", 7), ("label_studio", 5), ("datasets", 1)])
def test_a_tools_exports_give_back_its_boxes(tool, count, tmp_path):
    if not (python := os.environ.get("DALIDET_TEST_EXPORTERS_PYTHON")):
        pytest.skip("DALIDET_TEST_EXPORTERS_PYTHON does not name a Python with the exporting tools")
    samples = random_set(tmp_path / "pictures", 1, 8)
    write(tmp_path / "truth.json", {"names": NAMES, "samples": samples})
    done = run(python, ROOT / "tests/support/programs/exporters.py", tmp_path, tool)
    exports = sorted(tmp_path.glob("exports/*"))
    assert (done.status, len(exports)) == (0, count), done.err
    for export in exports:
        shards = pack(export, tmp_path / "out", box_format="xyxy" if tool == "datasets" else None)
        shown = samples[export.name == "label-studio-VOC" :]  # it writes no XML for an image without objects
        cuts_to_whole_pixels = export.name in ("fiftyone-VOCDetection", "label-studio-VOC")
        assert_packed_as(shards, shown, pixels=1 if cuts_to_whole_pixels else 0.01)
