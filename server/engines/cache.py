"""Finds a program's compiled form in the cache, or has it compiled. Without one, the program runs as it is."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

import dalidet.nms
import dalidet.programs.kernels
from dalidet.files import cache_folder, cached
from dalidet.programs.network import BatchLayout, Network, Program

Tell = Callable[[str], object]  # gets a sentence for the person who waits

ARTIFACT, WEIGHTS = "kernels.bin", "weights.pt"

_HEARTBEAT_S = 15


class _NotCompiled(Exception):
    pass


def open_network(path: Path, layout: BatchLayout, device: torch.device, tell: Tell) -> tuple[Network, torch.dtype]:
    """The network, and the type of its pixels."""
    if os.environ.get("DALIDET_INDUCTOR", "1" if device.type == "cuda" else "0") != "0":
        try:
            configure_torch(device, has_compiler=True)
            return load_compiled(_compiled(path, layout, device, tell), device)
        except (_NotCompiled, OSError) as cause:
            tell(f"Running without Inductor, which is up to half as fast: {cause}")
    configure_torch(device, has_compiler=False)
    program = Program(path, device)
    return program, program.dtype


def configure_torch(device: torch.device, *, has_compiler: bool) -> None:
    for variable, name in (("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")):
        os.environ[variable] = str(cache_folder() / "kernels" / name)
    dalidet.nms.allow_gpu_kernels(has_compiler)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # it would round fp32 convolutions to fp16's ten bits
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for each shape, at every start


def load_compiled(folder: Path, device: torch.device) -> tuple[Network, torch.dtype]:
    from torch._inductor import CompiledArtifact, config

    with config.patch(compile_threads=1):  # nothing is left to compile, so no workers are wanted
        artifact = CompiledArtifact.load(path=str(folder / ARTIFACT))
    saved = torch.load(folder / WEIGHTS, map_location=device)

    def network(blocks: torch.Tensor, geometry: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(saved["names"], artifact(*saved["weights"], blocks, geometry), strict=True))

    return network, saved["dtype"]


def _compiled(path: Path, layout: BatchLayout, device: torch.device, tell: Tell) -> Path:
    entry = cache_folder() / "compiled" / _key(path, layout, device)
    if not entry.exists():
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise _NotCompiled("there is no C compiler; install gcc, or name one in CC")
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other instances wait for the first
            if not entry.exists():
                with cached(entry) as scratch:
                    arguments = [path, json.dumps([layout.max_batch_size, layout.shapes_hw]), device, scratch]
                    _run_compiler([str(argument) for argument in arguments], tell)
    return entry


def _key(path: Path, layout: BatchLayout, device: torch.device) -> str:
    digest = hashlib.sha256(path.read_bytes())
    for code in sorted(path for one in (__file__, dalidet.programs.__file__) for path in Path(one).parent.glob("*.py")):
        digest.update(code.read_bytes())
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    digest.update(repr((layout, str(device), hardware, torch.__version__, sys.version_info[:2])).encode())
    return digest.hexdigest()[:24]


def _run_compiler(arguments: list[str], tell: Tell) -> None:
    """In another process, whose memory goes when it ends."""
    began, steps = time.monotonic(), ["starting"]
    tell("Compiling for this machine, which takes a few minutes; later starts reuse the result")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_DEVICE_MAX_CONNECTIONS"}
    command = [sys.executable, "-m", "dalidet.server.engines.compiler", *arguments]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        reader = threading.Thread(target=steps.extend, args=[map(str.strip, process.stdout or ())])
        reader.start()
        reader.join(_HEARTBEAT_S)
        while reader.is_alive():
            tell(f"Compiling: {steps[-1]} ({time.monotonic() - began:.0f} s)")
            reader.join(_HEARTBEAT_S)
        if process.wait():
            errors.seek(0)
            log = cache_folder() / "compiled" / "failure.log"
            log.write_text(errors.read(), encoding="utf-8")
            raise _NotCompiled(f"the compiler failed while {steps[-1]}; {log} says why")
    tell(f"Compiled in {time.monotonic() - began:.0f} s")
