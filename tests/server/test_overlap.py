"""The failures of overlapped batches that a real server cannot be made to show. `test_isolation.py` has the rest."""

import runpy
import sys
from unittest import mock


def test_a_response_that_cannot_be_made_or_sent_is_replaced_by_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", mock.Mock())
    overlap = runpy.run_module("dalidet.server.backends.overlap")["Overlap"](str)
    requests = [mock.Mock() for _ in range(4)]
    sends = [one.get_response_sender.return_value.send for one in requests]
    sends[2].side_effect = [MemoryError("full"), None]
    overlap.start(mock.Mock(side_effect=ValueError("not made")), requests[:2])
    overlap.start(lambda: ["large", "small"], requests[2:])
    overlap.close()
    assert [send.call_args.args[0] for send in sends] == ["not made", "not made", "full", "small"]
