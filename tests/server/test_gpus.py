"""Old drivers, old GPUs and several GPUs, with stand-ins for the driver and for nvidia-smi."""

import json
import os
import sys

import pytest

from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client.rpc.connection import Connection
from dalidet.client.rpc.dispatcher import default_concurrency
from dalidet.client.rpc.fleet import open_fleet
from dalidet.machine import gpu_count, gpus
from dalidet.pipelines import Recipe, build_repository
from dalidet.server.launching.sizes import pool_bytes
from tests.support.models.onnx_models import save_onnx
from tests.support.servers import ANY_PORTS, DALIDET, ROOT, copy_of, dalidet, run, started

# CUDA numbers the GPUs in the reverse order of their addresses.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("CUDA")); return 0; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("MAJORS")); return 0; }
int cuDeviceGetName(char *name, int room, int gpu) { return !snprintf(name, room, "GPU %c", 'A' + gpu); }
int cuDeviceGetPCIBusId(char *address, int room, int gpu) { return !snprintf(address, room, "0000:0%d", 9 - gpu); }
int cuDeviceComputeCapability(int *major, int *minor, int gpu) { *major = getenv("MAJORS")[gpu] - '0'; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { *bytes = 1ul << 34; return 0; }
"""
PREPARE = """
import json, sys
from dalidet.server.launching import launch
launch._check_gpu_libraries = lambda _: None
ready = launch.prepare(["--model-repository", sys.argv[1], "--allow-http=0", "--allow-grpc=0", "--allow-metrics=0"],
                       json.loads(sys.argv[2]))
pools = [flag.partition("=")[2].partition(":")[0] for flag in ready.flags if "pool" in flag]
print(json.dumps([ready.runtime.environment.get("CUDA_VISIBLE_DEVICES"), pools]))
"""


@pytest.fixture(scope="module")
def machine_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    assert run("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1", input=DRIVER).status == 0
    return lambda cuda, majors: os.environ | {"LD_LIBRARY_PATH": str(folder), "CUDA": str(cuda), "MAJORS": majors}


@pytest.fixture(scope="module")
def gpu_repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    recipe = Recipe(model=str(save_onnx(folder / "a.onnx", "raw")), device="gpu", engine="onnx", max_batch_size=16)
    return build_repository(recipe, folder / "repository")


@pytest.mark.parametrize(
    ("drivers", "capabilities", "extra", "said"),
    [
        ("580.65.06", "7.5", "all-gpu", ""),
        ("1000.1\n1000.1", "6.1\n12.0", "all-gpu", ""),
        ("575.57.08", "9.0", "all", "driver 575.57.08, and dalidet needs 580"),
        ("580.65.06", "7.0", "all", "capability 7.0, and dalidet needs 7.5"),
        ("NVIDIA-SMI has failed", "", "all", ""),
    ],
)
def test_setup_names_an_old_driver_or_gpu_and_goes_on_with_the_cpu(drivers, capabilities, extra, said, tmp_path):
    script = f"#!/bin/sh\ncase $1 in *driver_version) echo '{drivers}';; *compute_cap) echo '{capabilities}';; esac\n"
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    done = run(ROOT / "scripts/extra.sh", env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert (done.status, done.out, said in done.err, bool(done.err)) == (0, f"{extra}\n", True, bool(said))


@pytest.mark.parametrize(
    ("cuda", "majors", "cause"),
    [(12040, "9", "has CUDA 12.4, and dalidet needs CUDA 13.0, which is driver 580"), (13000, "7", "capability 7.0")],
)
def test_an_old_driver_or_gpu_gets_a_cpu_build_and_no_gpu_build_is_served(
    machine_with, gpu_repository, cuda, majors, cause
):
    choose = "from dalidet.pipelines.plan import _device_here; print(_device_here())"
    chosen = run(sys.executable, "-c", choose, env=machine_with(cuda, majors))
    assert (chosen.out, cause in chosen.err) == ("cpu\n", True)
    served = run(DALIDET, "serve", "--model-repository", gpu_repository, *ANY_PORTS, env=machine_with(cuda, majors))
    assert (served.status, cause in " ".join(served.err.split())) == (2, True), served.err


@pytest.mark.parametrize(
    ("majors", "visible", "wanted", "expected"),
    [
        ("999", {}, None, [None, ["0", "1", "2"]]),
        ("999", {}, [0, 1], ["2,1", ["0", "1"]]),
        ("99", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, [0], ["GPU-b", ["0"]]),
        ("969", {}, None, ["2,0", ["0", "1"]]),
    ],
    ids=["all", "chosen", "among the visible", "one too old"],
)
def test_triton_sees_the_chosen_gpus_and_has_a_pool_on_each(
    machine_with, gpu_repository, majors, visible, wanted, expected
):
    others = {name: value for name, value in machine_with(13000, majors).items() if name != "CUDA_VISIBLE_DEVICES"}
    done = run(sys.executable, "-c", PREPARE, gpu_repository, json.dumps(wanted), env=others | visible)
    assert json.loads(done.out or "null") == expected, done.err


def test_a_cpu_build_leaves_the_gpus_alone_and_versions_share_a_pool(machine_with, gpu_repository, tmp_path):
    recipe = Recipe(model=str(gpu_repository.with_name("a.onnx")), engine="onnx", device="cpu", name="small")
    done = run(
        sys.executable, "-c", PREPARE, build_repository(recipe, tmp_path / "r"), "null", env=machine_with(13000, "99")
    )
    assert json.loads(done.out or "null") == ["", []], done.err

    mine = build_repository(recipe, copy_of(gpu_repository, tmp_path))
    build_repository(recipe.model_copy(update={"device": "gpu", "name": ""}), mine, new_version=True)
    pixels = (4 * 32 + 256) * 3 * 64 * 96 * 4  # of a queue, and four batches of the version whose batches are larger
    assert pool_bytes(list(read_configs(mine).values())) == 2**26 + pixels


@pytest.mark.parametrize(("typed", "cause"), [("2", "0 (GPU B), 1 (GPU A)"), ("1,1", "once"), ("a", "such as 0,2")])
def test_a_gpu_that_is_not_there_is_refused(machine_with, gpu_repository, typed, cause):
    done = run(DALIDET, "serve", "--model-repository", gpu_repository, "--gpus", typed, env=machine_with(13000, "99"))
    assert (done.status, cause in " ".join(done.err.split())) == (2, True), done.err


@pytest.mark.no_gpu
def test_a_cpu_build_takes_no_gpus(repository):
    assert "built for the CPU" in dalidet("serve", "--model-repository", repository, "--gpus", "0").err


def test_the_client_sends_more_to_a_server_with_more_gpus(server, gpu_repository, monkeypatch):
    card, ask = cards_in(gpu_repository)[""], Connection._ask

    def on_three_gpus(self, method, request):
        answer = ask(self, method, request)
        if getattr(request, "name", "") == "detector":
            answer.config.instance_group[0].gpus[:] = [0, 1, 2]
        return answer

    monkeypatch.setattr(Connection, "_ask", on_three_gpus)
    monkeypatch.setattr(Connection, "card", lambda _: card)
    with open_fleet([server.grpc_url], "", None) as fleet:
        assert fleet.concurrencies() == [3 * default_concurrency(card)] == [192]
    assert default_concurrency(card, 8) == 256 + 7 * 16  # the queue, and what the other GPUs hold


@pytest.mark.gpu
def test_the_real_driver_and_server_tell_of_their_gpus(gpu_repository):
    listed = run("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader").out.splitlines()
    assert {"{}, {}.{}".format(gpu.name, *gpu.capability) for gpu in gpus()} <= set(listed)
    with (
        started(gpu_repository, only=["detect"], as_built=True) as server,
        open_fleet([server.grpc_url], "", None) as fleet,
    ):
        assert list(fleet.connections[0].config("detector").instance_group[0].gpus) == list(range(gpu_count()))
        assert fleet.connections[0].gpu_count(fleet.card) == gpu_count()
