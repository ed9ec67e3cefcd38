"""Label files as people have them, sent to the live server by a plain `tritonclient` caller."""

import io
import os
import pickle

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.samples import boxes, npy, png
from tests.support.servers import plain_call

ROWS = np.array([[10, 20, 50, 60, 1], [0, 0, 120, 90, 4], [7, 8, 9, 10, 0]])
IMAGE = png()
FORMS = {
    **{
        kind: (npy(ROWS, kind), ROWS)
        for kind in ("u1", "i1", "<u2", ">i2", ">i4", "<i8", ">u8", "f2", ">f4", "f8", "g")
    },
    "Fortran order": (npy(np.asfortranarray(ROWS), None), ROWS),
    "format 2": (npy(ROWS, version=(2, 0)), ROWS),
    "format 3": (npy(ROWS, version=(3, 0)), ROWS),
    "trailing padding": (npy(ROWS) + b"\0" * 37, ROWS),
    "rows of -1 at the end": (npy([*ROWS, [-1] * 5]), ROWS),
    "np.array([])": (npy(np.array([]), None), ROWS[:0]),
    "no rows": (npy(ROWS[:0]), ROWS[:0]),
    "one row of shape (5,)": (npy(ROWS[0]), ROWS[:1]),
    "overhanging": (npy([[-5, -1, 500, 91, 2]]), [[0, 0, 120, 90, 2]]),
}


def targets(server, labels):
    outputs = plain_call(server, "evaluate", IMAGE=IMAGE, LABELS=labels)
    return outputs["TARGETS"][0, : outputs["TARGET_COUNT"][0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_every_form_gives_the_clean_result_in_any_order(server, seed):
    for name in np.random.default_rng(seed).permutation(list(FORMS)):
        file, expected = FORMS[name]
        np.testing.assert_array_equal(targets(server, file), expected, err_msg=name)


def npz():
    file = io.BytesIO()
    np.savez(file, ROWS)
    return file.getvalue()


REFUSED = {
    r"shape \(3, 6\); expected \(n, 5\)": npy(np.ones((3, 6))),
    r"shape \(3, 4\)": npy(ROWS[:, :4]),
    r"shape \(1, 3, 5\)": npy(ROWS[None]),
    r"row 1 \(1, 2, nan, 4, 0\) holds NaN": npy([ROWS[0], [1, 2, np.nan, 4, 0]]),
    "NaN or infinity": npy([[1, 2, 1e300, 4, 0]], "f8"),
    "row 0 .* swapped corners": npy([[50, 20, 10, 60, 1]]),
    "fractional class": npy([[10, 20, 50, 60, 0.5]]),
    "class outside 0 to": npy([[10, 20, 50, 60, -1]]),
    r"301 boxes and the limit \(max_boxes\) is 300": npy(boxes(301)),
    "look normalised": npy([[0.1, 0.2, 0.5, 0.6, 3]]),
    "cut short": npy(ROWS)[:-1],
    "header is damaged": npy(ROWS).replace(b"'shape'", b"'shape "),
    "holds <U1": npy(np.array([list("12345")]), None),
    ".npz archive": npz(),
    "the file is empty": b"",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_labels_are_refused_with_the_reason(server, cause):
    with pytest.raises(InferenceServerException, match=f"LABELS: .*{cause}") as refusal:
        targets(server, REFUSED[cause])
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_nothing_is_unpickled(server, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    for file in (npy(np.array([MakesAFolder()]), None, allow_pickle=True), pickle.dumps(MakesAFolder())):
        with pytest.raises(InferenceServerException, match=r"pickled objects|not a \.npy file"):
            targets(server, file)
    assert not (tmp_path / "unpickled").exists()


def test_numpys_own_old_files_get_their_reason(server, data):
    causes = {
        "py2-objarr": "pickled",
        "py3-objarr": "pickled",
        "python3": r"shape \(2,\)",
        "win64python2": r"shape \(2,\)",
    }
    for name, cause in causes.items():
        with pytest.raises(InferenceServerException, match=cause):
            targets(server, (data / f"formats/npy/{name}.npy").read_bytes())
