"""`serve --docker`. With DALIDET_TEST_BASE_IMAGE, the CPU image is built and run on the engine at DOCKER_HOST."""

import json
import os
import re
import shutil
import subprocess

import docker
import pytest
from servers import ANY_PORTS, DALIDET, ROOT, copy_of, editing, run
from test_install import source_copy

from dalidet.client import replay
from dalidet.server.containers import container_options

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
    assert options["ports"] == {
        "8001/tcp": ("127.0.0.1", 1),
        "8000/tcp": ("127.0.0.1", 2),
        "8002/tcp": ("127.0.0.1", 3),
    }
    assert (options["image"], options["device_requests"][0]["Capabilities"]) == ("dalidet:production", [["gpu"]])
    assert "--grpc-address=0.0.0.0" in options["command"]


@pytest.fixture(scope="module")
def image(request, tmp_path_factory):
    if not (base := os.environ.get("DALIDET_TEST_BASE_IMAGE")):
        pytest.skip("DALIDET_TEST_BASE_IMAGE does not name an image with Python 3.11 or 3.12")
    context = source_copy(tmp_path_factory.mktemp("image") / "context")
    shutil.copytree(request.getfixturevalue("repository"), context / "built")
    for name in ("Dockerfile", "constraints.txt"):
        shutil.copy(ROOT / name, context)
    arguments = {"PYTHON_IMAGE": base, "REPOSITORY": "built"}
    options = {"target": "cpu", "tag": "dalidet:test", "buildargs": arguments, "network_mode": "host"}
    docker.from_env(timeout=1800).images.build(path=str(context), **options)
    return "dalidet:test"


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


def test_the_cpu_image_answers_as_the_pip_route_does(image, repository, server, shards, tmp_path):
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(serve_command(repository, image), stdout=subprocess.PIPE, stderr=log, text=True)
    with process:
        try:
            ready = re.search(r"gRPC ([^,]+)", process.stdout.readline())
            assert ready, (tmp_path / "log").read_text()
            for name, url in (("pip", server.grpc_url), ("image", ready[1])):
                replay(shards, tmp_path / name, url=url, concurrency=1)
            [container] = containers_of(image)
            assert container.exec_run(["id", "-u"]).output.strip() == b"10001"
            assert container.exec_run(["sh", "-c", container.attrs["Config"]["Healthcheck"]["Test"][1]]).exit_code == 0
            assert not re.search(rb"torch|transformers|onnxscript", container.exec_run(["pip", "list"]).output)
        finally:
            process.terminate()
    pip, contained = (json.loads((tmp_path / name / "detections.json").read_text()) for name in ("pip", "image"))
    assert contained == pip != []
    assert (process.returncode, containers_of(image)) == (0, [])
    assert "Started GRPCInferenceService" in (tmp_path / "log").read_text()


@pytest.mark.no_gpu
def test_no_image_and_no_gpu_runtime_are_named(image, repository, gpu_repository):
    for command, cause in (
        (serve_command(repository, "dalidet:none"), "docker build --target cpu --tag dalidet:none"),
        (serve_command(gpu_repository, image), "cannot give the container a GPU"),
    ):
        done = run(*command)
        assert (done.status, cause in done.err, containers_of(image)) == (2, True, []), done.err
