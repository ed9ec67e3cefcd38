"""How the ONNX detector's workers divide a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from dalidet.admit.pulse import PULSES
from dalidet.server.backends import onnx_sessions
from tests.support.models.onnx_models import CANVAS_HW, save_onnx


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threads": 0, "instances": 2}, [4, 2, 4]),
        ({"threads": 0, "instances": 1}, [4, 4, 4]),
        ({"threads": 3, "instances": 2}, [3, 3, 3]),
    ],
    ids=str,
)
def test_a_worker_takes_only_its_share_of_the_cores_while_another_runs(options, expected, tmp_path, monkeypatch):
    monkeypatch.setenv(PULSES, str(tmp_path))
    monkeypatch.setattr(onnx_sessions, "core_count", lambda: 4)
    file = save_onnx(tmp_path / "a.onnx", "raw")
    first, second = (onnx_sessions.CpuSessions(file, **options) for _ in range(2))
    threads, has_begun, may_end, run = [], threading.Event(), threading.Event(), onnxruntime.InferenceSession.run

    def held_at_first(session, *arguments):
        threads.append(session.get_session_options().intra_op_num_threads)
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(60)
        return run(session, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", held_at_first)
    call = ["output0"], {"images": np.random.default_rng(0).random((3, 3, *CANVAS_HW), np.float32)}
    with ThreadPoolExecutor(1) as other:
        alone = other.submit(first.run, *call)
        has_begun.wait(60)
        beside = second.run(*call)
        may_end.set()
    second.run(*call)
    assert threads == expected
    np.testing.assert_array_equal(beside, alone.result())
