"""From Python, `max_pixels` is the limit, and Pillow's own stays as the caller has set it."""

import json

import pytest
from PIL import ExifTags, Image

from dalidet.client import pack, verify
from dalidet.loader import Loader
from tests.support.samples import encode, picture


def packed_photo(image, folder):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    (folder / "a.jpg").write_bytes(encode(image, "JPEG", exif=exif))
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, image.width / 2, image.height / 2]}],
    }
    (folder / "a.json").write_text(json.dumps(coco))
    return pack(folder / "a.json", folder / "shards")


def test_an_image_over_pillows_limit_is_packed_loaded_verified_and_shown(server, repository, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300_000)
    shards = packed_photo(picture(750, 1000), tmp_path)
    [batch] = Loader(shards, repository, batch_size=1)
    assert batch.targets[0, 0].tolist() == pytest.approx([0, 0, 64, 48, 1])
    assert "cannot read" not in str(verify(shards, tmp_path / "out", url=server.grpc_url)["warnings"])
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text()
    assert Image.MAX_IMAGE_PIXELS == 300_000


@pytest.mark.slow
def test_a_photo_of_200_megapixels_is_loaded(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 89_478_485)  # Pillow's default, which the command line lifts
    [batch] = Loader(packed_photo(Image.new("L", (16320, 12240), 200), tmp_path), repository, batch_size=1)
    assert batch.targets[0, 0].tolist() == pytest.approx([0, 0, 64, 48, 1])
