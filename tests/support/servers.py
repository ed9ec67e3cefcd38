"""Starting and calling the product as a user does."""

import contextlib
import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import tritonclient.grpc as triton
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.cli.main import main
from dalidet.client.rpc.dispatcher import Dispatcher
from dalidet.server import serve
from dalidet.server.supervising import supervisor

ROOT = Path(__file__).resolve().parents[2]
DALIDET = str(Path(sys.executable).with_name("dalidet"))
ONLY_DETECT = ["--model-control-mode=explicit", "--load-model=detect"]
ANY_PORTS = ["--grpc-port", "0", "--http-port", "0", "--metrics-port", "0"]
# The device of builds that stand beside one on the GPU. There each would take gigabytes, however small its model is.
SPARING = None if os.environ.get("DALIDET_TEST_SLOW") else "cpu"
# Changes to the `recipe` fixture for the compiled engine. With the default sizes, all such builds share one export.
COMPILED = {"engine": "compiled", "resize": None}


@contextlib.contextmanager
def started(repository, *, only=(), flags=(), grpc_port=0, as_built=False):
    """A server on free loopback ports. `only` names the ensembles to load, which is quicker.

    So is one worker for each step, and a kill in the end. A test of workers, paths or stopping says `as_built`.
    """
    chosen = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in only)] if only else []
    options = {"grpc_port": grpc_port, "http_port": 0, "metrics_port": 0, "triton_flags": [*chosen, *flags]}
    with contextlib.ExitStack() as stack:
        if as_built:
            yield stack.enter_context(serve(repository, **options))
            return
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(serve(with_single_workers(Path(repository).absolute(), folder), **options))
        try:
            yield server
        finally:
            with mock.patch.object(supervisor, "STOP_TIMEOUT_S", 0):
                stack.close()


def killed_under_a_request(server, *, after, before_the_kill=lambda: None):
    """In this block, Triton is killed once, when it has been sent `after` samples and holds the next one unanswered.

    A kill at any other moment might fall between two requests, and then none would have to be sent again.
    """
    send, sent, was_killed = Dispatcher._send, 0, False

    def sending(dispatcher, bundle, target):
        nonlocal sent, was_killed
        is_its = target.connection.url == server.grpc_url
        if is_its and sent >= after and not was_killed:
            before_the_kill()
            os.killpg(server.pid, signal.SIGSTOP)
            send(dispatcher, bundle, target)
            os.killpg(server.pid, signal.SIGKILL)
            was_killed = True
        else:
            send(dispatcher, bundle, target)
            sent += len(bundle) if is_its else 0

    return mock.patch.object(Dispatcher, "_send", sending)


def with_single_workers(repository, folder):
    """Links to the repository's files, with configs of their own. The compiled engine keeps all its workers."""
    for model in (path.parent for path in repository.glob("*/config.pbtxt")):
        (folder / model.name).mkdir()
        for entry in model.iterdir():
            (shutil.copy if entry.name == "config.pbtxt" else os.symlink)(entry, folder / model.name / entry.name)
        with editing(folder / model.name) as config:
            for group in config.instance_group if config.backend != "dalidet_compiled" else ():
                group.count = 1
    return folder


@dataclass
class Finished:
    status: int
    out: str
    err: str


def dalidet(*arguments):
    """The command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            return Finished(exit.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def run(*command, timeout=300, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options)
    return Finished(done.returncode, done.stdout, done.stderr)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def plain_inputs(module=triton, **inputs):
    """Inputs for `tritonclient` itself: a file's bytes, or an array with its batch axis."""
    tensors = []
    for name, value in inputs.items():
        array = np.frombuffer(value, np.uint8)[None] if isinstance(value, bytes) else value
        tensor = module.InferInput(name, list(array.shape), triton.np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array)
        tensors.append(tensor)
    return tensors


def plain_call(server, model, **inputs):
    with triton.InferenceServerClient(server.grpc_url) as client:
        result = client.infer(model, plain_inputs(**inputs), client_timeout=20)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def executions(server, model, *, since=(0, 0), at_least=0):
    """How many requests a model has answered, and in how many batches.

    Triton counts a batch after it has sent the answers, so this waits for `at_least` requests and for steady counts.
    """
    with triton.InferenceServerClient(server.grpc_url) as client:

        def read():
            [stats] = client.get_inference_statistics(model).model_stats
            requests = stats.inference_stats.success.count + stats.inference_stats.fail.count
            return np.array([requests, stats.execution_count]) - since

        def steady():
            first = read()
            time.sleep(0.2)
            return first[0] >= at_least and (first == read()).all()

        wait_for(steady, 20)
        return read()


def copy_of(repository, folder):
    return Path(shutil.copytree(repository, folder / "repository"))


@contextlib.contextmanager
def editing(model_folder):
    path = model_folder / "config.pbtxt"
    config = text_format.Parse(path.read_text(), ModelConfig())
    yield config
    path.write_text(text_format.MessageToString(config))


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def proc_text(pid, name):
    """Empty for a process that has ended, as any may between two looks."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def descendants(pid):
    children = {}
    for one in (path.name for path in Path("/proc").iterdir() if path.name.isdigit()):
        if parent := re.search(r"PPid:\s+(\d+)", proc_text(one, "status")):
            children.setdefault(int(parent[1]), []).append(int(one))
    found = children.pop(pid, [])
    for one in found:
        found += children.pop(one, [])
    return found


@contextlib.contextmanager
def paused(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.02)


def is_running(pid):
    return proc_text(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clean_environment():
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
