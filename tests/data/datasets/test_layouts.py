"""One random data set gives the same boxes in every layout, from its folder alone."""

import pytest

from dalidet.client import pack
from tests.support.data.layouts import LAYOUTS, assert_packed_as, random_set

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(layout, tmp_path, caplog, monkeypatch):
    for seed in range(3):
        samples, root = random_set(tmp_path / f"{seed}/pictures", seed), tmp_path / f"{seed}/export"
        options = layout(root, samples) or {}
        monkeypatch.chdir(root)
        assert_packed_as(pack([root, ".", "../export"][seed], tmp_path / "out", shard_size=2, **options), samples)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
