"""A rollout at the worst moment: Triton has read an ensemble's config, and waits for its step before it loads it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import CARD_PARAMETER
from dalidet.builds.inventory import cards_in
from dalidet.machine import free_ports
from dalidet.pipelines.ensembles import ownership, rollout
from dalidet.pipelines.ensembles.configs import Model, ensemble
from dalidet.server import serve
from dalidet.server.launching.launch import prepare
from dalidet.server.supervising.supervisor import Supervisor
from tests.support.servers import ROOT, editing, is_listening, plain_inputs, wait_for

STEP = """
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        gate = Path({gate!r})
        if gate.exists():
            gate.write_text(args["model_repository"])
        while gate.exists():
            time.sleep(0.02)

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", np.int32([[{number}]]))]) for _ in requests]
"""
TENSORS = {side: [{"name": side.upper(), "data_type": "TYPE_INT32", "dims": [1]}] for side in ("input", "output")}


@pytest.fixture
def versions(tmp_path):
    """Two versions, each of which answers with its number. Step N does not finish loading while `gateN` exists."""
    repository, live = tmp_path / "models", cards_in(ROOT / "model_repository")[""]
    for number in (1, 2):
        step = ModelConfig(name=f"step{number}", backend="python", max_batch_size=1, **TENSORS)
        step.instance_group.add(kind="KIND_CPU")
        code = STEP.format(gate=str(tmp_path / f"gate{number}"), number=number)
        Model(step, {"1/model.py": code.encode()}).write(repository)
    for card in (live, rollout.as_version(live, 1), rollout.as_version(live, 2)):
        config = ModelConfig(name=card.model_name("detect"), platform="ensemble", max_batch_size=1, **TENSORS)
        config.parameters[CARD_PARAMETER].string_value = card.model_dump_json()
        wiring = {"input_map": {"INPUT": "INPUT"}, "output_map": {"OUTPUT": "OUTPUT"}}
        config.ensemble_scheduling.step.add(model_name=f"step{card.model_version}", model_version=1, **wiring)
        ensemble(config, card.model_version).write(repository)
    ownership.sign(repository)
    return repository


def roll_out_behind(gate, repository, number):
    try:
        seen_by_triton = Path(wait_for(gate.read_text)).parent
        rollout.roll_out(repository, "", number)
        wait_for(lambda: f'"step{number}"' in (seen_by_triton / "detect/config.pbtxt").read_text())
    finally:
        gate.unlink()


def answers_until(url, number):
    """Each pair of the version that an answer names and the version that gave it."""
    heard = set()
    with triton.InferenceServerClient(url) as client:

        def ask():
            result = client.infer("detect", plain_inputs(INPUT=np.int32([[0]])))
            heard.add((int(result.get_response().model_version), result.as_numpy("OUTPUT").item()))
            return (number, number) in heard

        wait_for(ask)
    return heard


def roll_out_during_a_reload(url, repository, live, number):
    answers_until(url, live)
    (gate := repository.with_name(f"gate{live}")).touch()
    (repository / f"step{live}/1/model.py").touch()
    roll_out_behind(gate, repository, number)
    return answers_until(url, number)


def test_an_answer_names_the_version_that_gave_it(versions, monkeypatch):
    monkeypatch.setattr(Supervisor, "_try_out", lambda *_: None)  # a trial would send these models a picture
    for model in versions.glob("*detect"):
        with editing(model) as config:
            config.ClearField("version_policy")  # as in a repository of release 2
    ownership.sign(versions)
    (gate := versions.with_name("gate1")).touch()
    with ThreadPoolExecutor() as pool:
        during_the_start = pool.submit(roll_out_behind, gate, versions, 2)
        with serve(versions, grpc_port=0, http_port=0, metrics_port=0, watch=True) as server:
            during_the_start.result()
            assert answers_until(server.grpc_url, 2) <= {(1, 1), (2, 2)}
            assert roll_out_during_a_reload(server.grpc_url, versions, 2, 1) <= {(1, 1), (2, 2)}


@pytest.mark.slow
def test_so_it_does_on_a_plain_triton(versions, tmp_path):
    [port] = free_ports("127.0.0.1", 1)
    flags = ["--model-control-mode=poll", "--repository-poll-secs=1", "--allow-http=0", "--allow-metrics=0"]
    launch = prepare([f"--model-repository={versions}", f"--grpc-port={port}", *flags])
    command = launch.command([versions], tmp_path)
    with subprocess.Popen(command.arguments, env=command.environment) as process:
        try:
            wait_for(lambda: is_listening(port))
            assert roll_out_during_a_reload(f"127.0.0.1:{port}", versions, 1, 2) <= {(1, 1), (2, 2)}
        finally:
            process.terminate()
