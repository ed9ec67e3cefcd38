"""Every answer is tied to the build that gave it."""

import time
from contextlib import ExitStack

import pytest

from dalidet import ServerError
from dalidet.admit import OTHER_BUILD
from dalidet.client import Detector, replay
from dalidet.client.rpc.connection import Connection
from dalidet.pipelines import Recipe, build_repository
from tests.support.models.onnx_models import USUAL, save_onnx
from tests.support.samples import jpeg
from tests.support.servers import started


def test_a_server_that_returns_with_other_weights_ends_a_replay_and_is_followed_by_a_detector(shards, tmp_path):
    def build(form, names):
        path = save_onnx(tmp_path / f"{form}.onnx", form, metadata=USUAL | {"names": str(list(names))})
        return build_repository(Recipe(model=str(path), engine="onnx", device="cpu"), tmp_path / "repository")

    def swap(done, _):
        if done == 5:  # with nothing in flight, as while a slow shard arrives
            serving.close()
            port = int(server.grpc_url.rpartition(":")[2])
            serving.enter_context(started(build("objectness", "vwxyz"), only=roles, grpc_port=port))
            time.sleep(1.5)  # for the replay's channel to connect again unnoticed

    serving, roles = ExitStack(), ["detect", "evaluate"]
    server = serving.enter_context(started(build("raw", "abcde"), only=roles))
    with serving, Detector(server.grpc_url) as detector:
        with pytest.raises(ServerError, match="came back with another model"):
            replay(shards, tmp_path / "out", url=server.grpc_url, concurrency=1, on_progress=swap, min_ap=0)
        assert not (tmp_path / "out/metrics.json").exists()
        assert len(detector.detect(jpeg())) > 0
        assert detector.class_names[0] == "v"


def test_the_server_refuses_a_request_that_names_another_build(server):
    connection = Connection(server.grpc_url)
    own = connection.card().fingerprint()
    calls = [
        connection.infer("detect", {"IMAGE": jpeg()}, 20, build=build) for build in (f"1:{own}", "1:other", "2:other")
    ]
    assert [call.exception() and connection.details(call.exception()) for call in calls] == [None, OTHER_BUILD, None]
    connection.close()
