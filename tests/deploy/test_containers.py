"""`serve --docker`. With DALIDET_TEST_BASE_IMAGE, the images are built and run on the engine at DOCKER_HOST."""

import json
import os
import re
import shutil
import subprocess
import time
from unittest import mock

import docker
import pytest
import yaml

from dalidet.client import replay
from dalidet.pipelines import Recipe, build_repository
from dalidet.server.containers import container_options, images_for
from dalidet.server.launching.launch import DEFAULT_PORTS, prepare
from dalidet.server.launching.runtime import find_runtime
from tests.support.models.onnx_models import save_onnx
from tests.support.servers import ANY_PORTS, DALIDET, ROOT, copy_of, dalidet, editing, run, started, wait_for
from tests.test_install import source_copy

NETWORK = os.environ.get("DALIDET_TEST_NETWORK", "bridge")


@pytest.fixture
def gpu_repository(repository, tmp_path):
    copy = copy_of(repository, tmp_path)
    with editing(copy / "detector") as config:
        config.instance_group[0].kind = "KIND_GPU"
    return copy


def test_no_engine_is_one_message(repository, tmp_path):
    done = run(
        DALIDET,
        "serve",
        "--docker",
        "--model-repository",
        repository,
        *ANY_PORTS,
        env={"DOCKER_HOST": f"unix://{tmp_path}/none"},
    )
    assert (done.status, done.err.count("\n"), "needs a container engine" in done.err) == (2, 1, True)


def test_a_gpu_build_asks_for_a_gpu_and_publishes_only_on_the_given_host(gpu_repository):
    options = container_options(gpu_repository, None, None, "127.0.0.1", {"grpc": 1, "http": 2, "metrics": 3})
    assert options["ports"] == {"8001/tcp": ("127.0.0.1", 1), "8002/tcp": ("127.0.0.1", 3)}
    assert (options["image"], options["device_requests"][0]["Capabilities"]) == ("dalidet:gpu", [["gpu"]])
    assert "--grpc-address=0.0.0.0" in options["command"]


@pytest.mark.parametrize(
    ("flags", "is_published", "is_named"),
    [([], False, False), (["--network", "host"], False, True), (["--", "--http-address=0.0.0.0"], True, True)],
)
def test_tritons_http_stays_in_the_container_unless_it_is_opened(repository, flags, is_published, is_named):
    engine = mock.MagicMock()
    container = engine.containers.create.return_value
    container.logs.return_value, container.wait.return_value = [b"Started Metrics Service\n"], {"StatusCode": 0}
    with mock.patch("docker.from_env", return_value=engine), mock.patch("signal.signal"):
        done = dalidet("serve", "--docker", "--model-repository", repository, *ANY_PORTS, *flags)
    options = engine.containers.create.call_args.kwargs
    assert (done.status, "8000/tcp" in options["ports"], "HTTP" in done.out) == (0, is_published, is_named), done.err
    assert any(flag.startswith("--http-address") for flag in options["command"]) == is_published
    assert f"--http-port={options['environment']['HTTP_PORT']}" in options["command"]


def test_the_images_command_opens_only_grpc_and_metrics(repository, tmp_path):
    """Its `python3` here is one that prints its arguments, so that nothing listens."""
    (tmp_path / "python3").write_text('#!/bin/sh\nshift 2; echo "$@"')
    (tmp_path / "python3").chmod(0o755)
    flags = run(ROOT / "deploy/tritonserver", f"--model-repository={repository}", env={"PATH": str(tmp_path)}).out
    ports = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]
    assert {flag for flag in prepare([*flags.split(), *ports]).flags if "-address=" in flag} == {
        "--grpc-address=0.0.0.0",
        "--http-address=127.0.0.1",
        "--metrics-address=0.0.0.0",
    }
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values()
    assert {port for service in services for port in service["ports"]} == {
        "127.0.0.1:8001-8002:8001-8002",
        "127.0.0.1:8003:8003",
        "127.0.0.1:8080:8080",
    }


def test_triton_gets_the_folder_in_which_gke_mounts_the_driver(monkeypatch):
    stage = (ROOT / "Dockerfile").read_text().partition(" AS gpu\n")[2].partition("\nFROM")[0]
    monkeypatch.setenv("LD_LIBRARY_PATH", re.search(r"ENV LD_LIBRARY_PATH=(\S+)", stage)[1])
    assert "/usr/local/nvidia/lib64" in find_runtime({"dalidet_compiled"}).environment["LD_LIBRARY_PATH"].split(":")


@pytest.mark.parametrize(
    ("gpus", "asked"), [(None, (1, [])), ("all", (-1, [])), ([2, 0], (0, ["2", "0"]))], ids=["one", "all", "chosen"]
)
def test_the_container_gets_the_chosen_gpus(gpu_repository, gpus, asked):
    [request] = container_options(gpu_repository, None, None, "127.0.0.1", DEFAULT_PORTS, gpus)["device_requests"]
    assert (request["Count"], request["DeviceIDs"]) == asked


@pytest.mark.parametrize(
    ("device", "engine", "targets"),
    [
        ("gpu", "onnx", ["gpu", "production"]),
        ("gpu", "compiled", ["gpu", "production"]),
        ("gpu", "tensorrt", ["production"]),
        ("cpu", "onnx", ["cpu", "gpu"]),
    ],
)
def test_each_engine_gets_an_image_that_runs_it(device, engine, targets, tmp_path):
    recipe = Recipe(model=str(save_onnx(tmp_path / "a.onnx", "raw")), device=device, engine=engine)
    assert images_for(build_repository(recipe, tmp_path / "r")) == [f"dalidet:{target}" for target in targets]


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def built(request, recipe, tmp_path_factory):
    """An image, and the CPU build that it holds: for the gpu image, a compiled one."""
    if not (base := os.environ.get("DALIDET_TEST_BASE_IMAGE")):
        pytest.skip("DALIDET_TEST_BASE_IMAGE does not name an image with Python 3.11 or 3.12")
    context, target = source_copy(tmp_path_factory.mktemp("image") / "context"), request.param
    options = {"device": "cpu", "engine": "compiled" if target == "gpu" else "onnx"}
    repository = build_repository(recipe.model_copy(update=options), context / "built")
    shutil.copytree(ROOT / "deploy", context / "deploy")
    for name in ("Dockerfile", "constraints.txt"):
        shutil.copy(ROOT / name, context)
    arguments = {"PYTHON_IMAGE": base, "REPOSITORY": "built"}
    options = {"target": target, "tag": f"dalidet:test-{target}", "buildargs": arguments, "network_mode": "host"}
    docker.from_env(timeout=3600).images.build(path=str(context), **options)
    return options["tag"], repository


def containers_of(image):
    containers = docker.from_env().containers.list(all=True)
    return [container for container in containers if container.attrs["Config"]["Image"].endswith(image)]


def serve_command(repository, image):
    return [
        DALIDET,
        "serve",
        "--docker",
        "--image",
        image,
        "--network",
        NETWORK,
        "--model-repository",
        repository,
        *ANY_PORTS,
    ]


def test_an_image_answers_as_the_pip_route_does(built, shards, tmp_path):
    image, repository = built
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(serve_command(repository, image), stdout=subprocess.PIPE, stderr=log, text=True)
    with process, started(repository, only=["evaluate"]) as server:
        try:
            ready = re.search(r"gRPC ([^,]+)", process.stdout.readline())
            assert ready, (tmp_path / "log").read_text()
            for name, url in (("pip", server.grpc_url), ("image", ready[1])):
                replay(shards, tmp_path / name, url=url, concurrency=1)
            [container] = containers_of(image)
            assert container.exec_run(["id", "-u"]).output.strip() == b"10001"
            assert container.exec_run(["sh", "-c", container.attrs["Config"]["Healthcheck"]["Test"][1]]).exit_code == 0
            heavy = re.findall(rb"(?m)^(torch|transformers|onnxscript) ", container.exec_run(["pip", "list"]).output)
            assert heavy == ([b"torch"] if image.endswith("gpu") else [])
        finally:
            process.terminate()
    pip, contained = (json.loads((tmp_path / name / "detections.json").read_text()) for name in ("pip", "image"))
    assert contained == pip != []
    assert (process.returncode, containers_of(image)) == (0, [])
    assert "Started GRPCInferenceService" in (tmp_path / "log").read_text()


def test_an_images_own_command_needs_no_network_or_writable_root_and_heals(built):
    limits = {"network_mode": "none", "read_only": True, "tmpfs": {"/tmp": ""}, "shm_size": "1g"}
    container = docker.from_env().containers.run(built[0], detach=True, **limits)

    def is_healthy():
        time.sleep(0.5)
        return container.exec_run(["sh", "-c", container.attrs["Config"]["Healthcheck"]["Test"][1]]).exit_code == 0

    try:
        wait_for(is_healthy)
        workers = "for p in /proc/[0-9]*; do case $(readlink $p/exe) in *_stub) kill -9 ${p#/proc/}; break; esac; done"
        assert container.exec_run(["sh", "-c", workers]).exit_code == 0
        wait_for(lambda: time.sleep(0.5) or b"the server is back" in container.logs())
        assert is_healthy()
    finally:
        container.remove(force=True, v=True)


@pytest.mark.no_gpu
def test_no_image_and_no_gpu_runtime_are_named(built, repository, gpu_repository):
    image, _ = built
    for command, cause in (
        (serve_command(repository, "dalidet:none"), "docker build --target cpu --tag dalidet:none"),
        (serve_command(gpu_repository, image), "cannot give the container a GPU"),
    ):
        done = run(*command)
        assert (done.status, cause in done.err, containers_of(image)) == (2, True, []), done.err
