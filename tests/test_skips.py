"""In CI nothing passes by being skipped."""

import os
import sys

import pytest

from tests.support.servers import ROOT, run


@pytest.mark.parametrize(
    ("code", "passes"),
    [
        ("def test_a(): pytest.skip('LACKING is not set')", True),
        ("@pytest.mark.skip(reason='needs a GPU')\ndef test_a(): pass", True),
        ("def test_a(): pytest.skip('OTHER is not set')", False),
        ("pytest.importorskip('no_such_module')", False),
    ],
)
def test_only_an_expected_skip_passes(tmp_path, code, passes):
    (tmp_path / "test_a.py").write_text(f"import pytest\n{code}\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DALIDET_TEST_MAY_LACK": "LACKING"}
    done = run(sys.executable, "-m", "pytest", "-p", "tests.support.skips", cwd=tmp_path, env=environment)
    assert (done.status == 0, "unexpected skip" in done.out) == (passes, not passes), done.out
