"""However a replay is spread, it gives the metrics of one process."""

import contextlib
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import InferenceServerClient, service_pb2_grpc

from dalidet import InputError, ServerError
from dalidet.client import merge, replay
from dalidet.machine import free_ports
from tests.support.samples import jpeg, members_of, write_tar
from tests.support.servers import (
    ROOT,
    dalidet,
    descendants,
    executions,
    killed_under_a_request,
    proc_text,
    run,
    started,
)


def assert_same(metrics, baseline):
    assert [metrics[key] for key in ("samples", "answered", "failed")] == [40, 40, 0]
    assert metrics["data"]["fingerprint"] == baseline["data"]["fingerprint"]
    scores = [key for key in baseline if key.startswith(("ap", "ar"))]
    assert [metrics[key] for key in scores] == pytest.approx([baseline[key] for key in scores], abs=1e-6)


def replay_parts(shards, folder, server, count, **options):
    for index in range(count):
        replay(shards, folder / str(index), url=server.grpc_url, part=f"{index}/{count}", **options)
    return [folder / str(index) for index in range(count)]


@pytest.fixture(scope="module")
def parts(server, shards, tmp_path_factory):
    return replay_parts(shards, tmp_path_factory.mktemp("parts"), server, 3)


def test_three_merged_parts(parts, baseline, tmp_path):
    done = dalidet("merge", *reversed(parts), "--out", tmp_path, "--min-ap", 1)
    assert (done.status, "Gate MISSED" in done.out) == (1, True)
    assert_same(json.loads((tmp_path / "metrics.json").read_text()), baseline)
    assert [json.loads((part / "metrics.json").read_text())["samples"] for part in parts] == [19, 18, 3]
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") >= 8


@pytest.mark.parametrize(("samples", "count"), [(40, 3), (2, 3)])
def test_more_parts_than_shards(server, labelled, tmp_path, samples, count):
    shard = write_tar(tmp_path / "a.tar", members_of(dict(list(labelled.items())[:samples])))
    whole = replay(shard, tmp_path / "whole", url=server.grpc_url)
    merged = merge(replay_parts(shard, tmp_path, server, count), tmp_path / "merged")
    assert (merged["data"], merged["ap"]) == (whole["data"], pytest.approx(whole["ap"], abs=1e-6))


def test_parts_that_do_not_add_up_are_refused(server, shards, parts, tmp_path):
    def last_part(name, source=shards, part="2/3", **options):
        with contextlib.suppress(KeyboardInterrupt):
            replay(source, tmp_path / name, url=server.grpc_url, part=part, **options)
        return tmp_path / name

    def interrupt(*_):
        raise KeyboardInterrupt

    edited = Path(shutil.copytree(shards, tmp_path / "edited"))
    (edited / "val-20.tar").write_bytes((shards / "val-20.tar").read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    cases = {
        "part 2/3 is missing": [],
        "part 0/3 is given more than once": [parts[2], parts[0]],
        "numbers of parts differ": [last_part("a", part="2/4")],
        "options differ": [last_part("b", limit=1)],
        "class names differ": [last_part("c", classes="coco80")],
        "contents differ": [last_part("d", edited)],
        "is unfinished": [last_part("e", on_progress=interrupt)],
        "holds no replay": [tmp_path],
    }
    for cause, others in cases.items():
        with pytest.raises(InputError, match=cause):
            merge([*parts[:2], *others], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    with pytest.raises(InputError, match="counted from 0"):
        last_part("f", part="3/3")


def test_two_servers_with_one_killed_midway_and_a_third_that_never_answers(
    repository, server, shards, baseline, tmp_path
):
    with started(repository, only=["evaluate"]) as doomed:
        replay(shards, tmp_path, url=doomed.grpc_url, limit=1)  # a server's first answer is slow

        def check_that_it_has_helped():
            assert executions(doomed, "detector", at_least=2)[0] > 1

        urls = [f"127.0.0.1:{free_ports('127.0.0.1', 1)[0]}", doomed.grpc_url, server.grpc_url]
        with killed_under_a_request(doomed, after=4, before_the_kill=check_that_it_has_helped):
            metrics = replay(shards, tmp_path, url=urls, concurrency=6)
    assert_same(metrics, baseline)
    assert metrics["retries"] > 0


def test_a_server_that_fails_every_request_costs_no_sample(server, shards, baseline, tmp_path):
    class Sick(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelConfig(self, request, context):
            with InferenceServerClient(server.grpc_url) as healthy:
                return healthy.get_model_config(request.name)

        def ModelInfer(self, request, context):
            context.abort(grpc.StatusCode.INTERNAL, "CUDA error")

    sick = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Sick(), sick)
    port = sick.add_insecure_port("127.0.0.1:0")
    sick.start()
    try:
        assert_same(replay(shards, tmp_path, url=[server.grpc_url, f"127.0.0.1:{port}"]), baseline)
    finally:
        sick.stop(0)


@pytest.mark.slow
def test_a_two_node_ray_cluster_with_a_worker_killed(server, shards, baseline, tmp_path):
    done = run(sys.executable, "-m", "tests.support.programs.ray_cluster", shards, server.grpc_url, tmp_path, cwd=ROOT)
    assert done.status == 0, done.out + done.err
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["answered"] == 40 * 10
    assert_same(metrics | {"answered": 40}, baseline)


def test_tls_and_a_header_whose_secret_is_written_nowhere(repository, shards, baseline, tmp_path):
    cert, key, out = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "out"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    assert (
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject).status
        == 0
    )
    flags = [
        "--grpc-use-ssl-mutual=1",
        f"--grpc-server-cert={cert}",
        f"--grpc-server-key={key}",
        f"--grpc-root-cert={cert}",
    ]
    (tmp_path / "headers").write_bytes(b"\xef\xbb\xbfTriton-Grpc-Protocol-Token: s3cr3t-right\r\n\r\n")
    (tmp_path / "a.jpg").write_bytes(jpeg())
    tls, header = ["--ca-file", cert, "--cert-file", cert, "--key-file", key], ["--header", f"@{tmp_path}/headers"]
    flags += ["--grpc-restricted-protocol=inference:token=s3cr3t-right", "--allow-metrics=false", "--allow-http=0"]
    with started(repository, only=["detect", "evaluate"], flags=flags) as server:
        refusals = {
            "it may need --tls": header,
            "TLS with": ["--tls", *header],
            "refused the credentials": [*tls, "--header", "triton-grpc-protocol-token: s3cr3t-wrong"],
            "put quotes around": [*tls, "--header", "token:", "s3cr3t-right"],
            "NAME: VALUE": [*tls, "--header", "s3cr3t-right"],
        }
        for cause, options in refusals.items():
            done = dalidet("replay", shards, "--url", server.grpc_url, "--out", out, *options)
            assert (done.status, cause in done.err, "s3cr3t" in done.out + done.err) == (2, True, False), done.err
        assert dalidet("detect", tmp_path / "a.jpg", "--url", server.grpc_url, *tls, *header).status == 0
        done = dalidet("replay", shards, "--url", server.grpc_url, "--out", out, *tls, *header)
    assert_same(json.loads((out / "metrics.json").read_text()), baseline)
    assert not any(b"s3cr3t" in text for text in [(done.out + done.err).encode(), *map(Path.read_bytes, out.iterdir())])


def test_several_processes_give_the_same_result_and_resume(server, shards, baseline, tmp_path):
    def interrupt(done, _):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay(shards, tmp_path, url=server.grpc_url, processes=2, on_progress=interrupt)
    counts = []
    metrics = replay(
        shards, tmp_path, url=server.grpc_url, processes=3, repeat=2, on_progress=lambda done, _: counts.append(done)
    )
    assert (metrics["samples"], metrics["failed"], metrics["answered"]) == (40, 0, 80)
    assert counts == list(range(counts[0], 81)) and counts[0] > 3
    assert metrics["data"]["fingerprint"] == baseline["data"]["fingerprint"]
    assert metrics["ap"] == pytest.approx(baseline["ap"], abs=1e-6)


def test_with_several_processes_a_fault_is_still_named(server, shards, labelled, tmp_path):
    whole = write_tar(tmp_path / "a.tar", members_of(labelled) | {"00003.jpg": b"oops"})
    assert replay(whole, tmp_path / "out", url=server.grpc_url, processes=2)["failed"] == 1
    (tmp_path / "b.tar").write_bytes(whole.read_bytes()[:30_000])
    with pytest.raises(InputError, match=r"b\.tar is cut short"):
        replay([whole, tmp_path / "b.tar"], tmp_path / "out", url=server.grpc_url, processes=2)

    def kill_a_worker(done, _):
        if done == 1:
            [victim, *_] = (pid for pid in descendants(os.getpid()) if "runs.processes" in proc_text(pid, "cmdline"))
            os.kill(victim, signal.SIGKILL)

    with pytest.raises(ServerError, match="a sending process has died"):
        replay(shards, tmp_path / "other", url=server.grpc_url, processes=2, repeat=50, on_progress=kill_a_worker)
