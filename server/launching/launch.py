"""Turns Triton's flags into a command that will work, or says in one sentence why none can."""

import argparse
import contextlib
import difflib
import importlib.util
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from dalidet.admit import Refusal
from dalidet.admit.formats.scan import checks_scans, compiled_check
from dalidet.admit.versions import check_dali
from dalidet.builds.engines import DALI_BACKENDS, ENGINES
from dalidet.builds.inventory import card_of, cards_of, models_of_build, read_configs
from dalidet.errors import InputError, ServerError
from dalidet.files import cache_folder
from dalidet.machine import listen
from dalidet.server.launching.gpus import NO_GPUS, choose_gpus, showing_only
from dalidet.server.launching.restrictions import closing_flags, restricted_by
from dalidet.server.launching.runtime import Runtime, find_runtime
from dalidet.server.launching.sizes import pool_bytes, request_bytes
from dalidet.server.launching.workspace import is_plain, plain_copy, plain_link

DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
NOT_FOR_A_GPU = "--gpus is for a GPU build, and this repository was built for the CPU"
_HTTP_LIMIT = "--http-max-input-size"  # newer servers have one, of 64 MiB
_AUTO_COMPLETE_FLAGS = {"--disable-auto-complete-config", "--strict-model-config"}
_TRIAL_FLAGS = ("backend-directory", "backend-config", "cuda-memory-pool-byte-size", "model-load-thread-count")
_MODEL_FILES = dict.fromkeys(DALI_BACKENDS, "model.dali") | {"python": "model.py"}
_MODEL_FILES |= {engine.backend: engine.model_file for engine in ENGINES.values()}
_MODEL_KINDS = dict.fromkeys(DALI_BACKENDS, "pipeline") | {"python": "code"}


@dataclass(frozen=True)
class TritonCommand:
    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Launch:
    """All that it takes to start one server, as often as needed."""

    runtime: Runtime
    repositories: list[Path]
    flags: list[str]  # the caller's, but for the repositories, after our defaults
    shared: list[str]  # those that a trial of new models also gets
    polls: bool
    probe_address: str | None  # where real requests must watch over native backends

    def command(self, repositories: Sequence[Path], workspace: Path) -> TritonCommand:
        """With `repositories` in place of the caller's."""
        return self._command([*(f"--model-repository={one}" for one in repositories), *self.flags], workspace)

    def trial_command(self, repository: Path, workspace: Path, http_port: int) -> TritonCommand:
        ports = ["--http-address=127.0.0.1", f"--http-port={http_port}", "--allow-grpc=0", "--allow-metrics=0"]
        closing = closing_flags([], loads_on_request=False)
        return self._command([f"--model-repository={repository}", *ports, *closing, *self.shared], workspace)

    def _command(self, flags: list[str], workspace: Path) -> TritonCommand:
        backends = f"--backend-directory={plain_copy(self.runtime.backends, workspace / 'backends')}"
        environment = os.environ | self.runtime.environment | {"PYTHONDONTWRITEBYTECODE": "1"}
        if not is_plain(cache_folder()):  # Inductor passes its paths to a compiler, unquoted
            cache_folder().mkdir(parents=True, exist_ok=True)
            environment["DALIDET_CACHE"] = str(plain_link(cache_folder(), workspace / "cache"))
        return TritonCommand([str(self.runtime.binary), backends, *flags], environment)


def prepare(flags: Sequence[str], gpus: Sequence[int] | None = None, *, supervised: bool = True) -> Launch:
    """Checks the repository, the machine and the ports. The caller's flags win over our defaults."""
    options, finder = _parse(flags), _parser()
    configs = [config for folder in options.model_repository for config in checked_configs(folder)]
    _check_folders(options)
    on_gpu = [config for config in configs if needs_gpu(config)]
    runtime = find_runtime({config.backend for config in configs if config.backend}, supervised=supervised)
    if gpus is not None and not on_gpu:
        raise InputError(NOT_FOR_A_GPU)
    chosen = choose_gpus(gpus, native=runtime.native) if on_gpu else []
    if on_gpu and not runtime.native:
        _check_gpu_libraries(configs)
    if on_gpu and checks_scans("gpu"):
        compiled_check()  # a worker's warning of a missing compiler would be seen only in Triton's log
    _check_dali(configs)
    check_ports(flags)

    given, added = {flag.partition("=")[0] for flag in flags}, []
    if on_gpu and "--cuda-memory-pool-byte-size" not in given:
        added += [f"--cuda-memory-pool-byte-size={gpu}:{pool_bytes(configs)}" for gpu in range(len(chosen))]
    only_adapters = not runtime.native and all(map(_is_all_ours, options.model_repository))
    if only_adapters and not given & _AUTO_COMPLETE_FLAGS:
        added.append("--disable-auto-complete-config")  # it starts every Python model twice, and ours are complete
    shared = [*added, *(f"--{name}={value}" for name in _TRIAL_FLAGS for value in getattr(options, name))]
    added += [f"--{service}-address={getattr(options, f'{service}_address')}" for service in DEFAULT_PORTS]
    if runtime.native and _HTTP_LIMIT not in given and _HTTP_LIMIT in runtime.help():
        added.append(f"{_HTTP_LIMIT}={max([64 << 20, *map(request_bytes, cards_of(configs))])}")
    added += closing_flags(flags, loads_on_request=options.model_control_mode.lower() == "explicit")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.http_address, options.http_address)
    bars_probes = options.allow_http or restricted_by(flags, "http") & {"inference", "statistics"}
    probes = runtime.native and on_gpu and not bars_probes
    polls = options.model_control_mode.lower() == "poll"
    visible = NO_GPUS if only_adapters and not on_gpu and not polls else showing_only(chosen)
    return Launch(
        replace(runtime, environment=runtime.environment | visible),
        options.model_repository,
        [*added, *finder.parse_known_args(flags)[1]],
        shared,
        polls=polls,
        probe_address=f"{f'[{host}]' if ':' in host else host}:{options.http_port}" if probes else None,
    )


def _parser() -> argparse.ArgumentParser:
    """For the repositories alone."""
    parser = argparse.ArgumentParser(prog="tritonserver", add_help=False, allow_abbrev=False)
    parser.add_argument("--model-repository", "--model-store", action="append", type=Path, default=[])
    return parser


def _parse(flags: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    parser.add_argument("--model-control-mode", default="none")
    for name in ("load-model", *_TRIAL_FLAGS):
        parser.add_argument(f"--{name}", dest=name, action="append", default=[])
    for service, port in DEFAULT_PORTS.items():
        parser.add_argument(f"--{service}-port", type=int, default=port)
        parser.add_argument(f"--{service}-address", default="127.0.0.1")
        parser.add_argument(f"--allow-{service}", f"--reuse-{service}-port", action="append", default=[])
    options, _ = parser.parse_known_args(flags)
    return options


def _check_folders(options: argparse.Namespace) -> None:
    """Triton would only say that it failed to load all models."""
    folders = {one.name: one for root in options.model_repository for one in root.iterdir() if one.is_dir()}
    wanted = getattr(options, "load-model")
    for name in set(wanted) - {"*", *folders}:
        near = difflib.get_close_matches(name, folders, 1)
        advice = f"did you mean {near[0]}?" if near else f"it has {', '.join(sorted(folders))}"
        raise InputError(f"--load-model names {name}, which the repository lacks; {advice}")
    loads_all = options.model_control_mode.lower() != "explicit" or "*" in wanted
    for name, folder in folders.items():
        is_model = (folder / "config.pbtxt").exists() or any(folder.glob("[0-9]*/model.*"))
        if not is_model and not name.startswith(".") and (loads_all or name in wanted):
            raise InputError(f"{folder} is not a model, and Triton loads every folder of a repository; move it out")


def checked_configs(repository: Path) -> list[ModelConfig]:
    if not repository.is_dir():
        raise InputError(f"there is no model repository at {repository}; run: dalidet build --out {repository}")
    configs = read_configs(repository)
    for name, config in configs.items():
        wanted = config.default_model_filename or _MODEL_FILES.get(config.backend)
        if wanted and not any((repository / name).glob(f"*/{wanted}")):
            what = _MODEL_KINDS.get(config.backend, "weights")
            raise InputError(
                f"{repository / name} has no {what} ({wanted} is missing); run: dalidet build --out {repository}"
            )
    return list(configs.values())


def _is_all_ours(repository: Path) -> bool:
    ours = models_of_build(repository)
    return all(folder.name in ours for folder in repository.iterdir() if folder.is_dir())


def needs_gpu(config: ModelConfig) -> bool:
    return any(group.kind == ModelInstanceGroup.KIND_GPU for group in config.instance_group)


def _check_gpu_libraries(configs: list[ModelConfig]) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ServerError("serving on a GPU without --docker needs PyTorch; install dalidet with its [all-gpu] extra")
    for card in cards_of(configs):
        if not ENGINES[card.engine].on_pip_route:
            raise ServerError(
                f"the {card.engine} engine runs only in NVIDIA's container; here, build with --engine compiled"
            )
    if any(config.backend == "onnxruntime" and needs_gpu(config) for config in configs):
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise ServerError(
                "this ONNX Runtime has no CUDA support, so the GPU build would run on the CPU; uninstall "
                "onnxruntime and install dalidet with its [all-gpu] extra"
            )


def _check_dali(configs: list[ModelConfig]) -> None:
    """`admit` does the same when it loads, which covers a tritonserver that we did not start."""
    try:
        for built_with in {card.libraries["dali"] for config in configs if (card := card_of(config))}:
            check_dali(built_with)
    except Refusal as refusal:
        raise ServerError(str(refusal)) from None


def check_ports(flags: Sequence[str]) -> None:
    options = _parse(flags)
    with contextlib.ExitStack() as listeners:
        for service in DEFAULT_PORTS:
            if getattr(options, f"allow_{service}"):
                continue  # switched off or shared on purpose: Triton is the judge
            host, port = getattr(options, f"{service}_address"), getattr(options, f"{service}_port")
            try:
                listeners.enter_context(listen(host.strip("[]"), port))
            except (OSError, OverflowError) as error:
                cause = str(error).partition(" (while")[0].rpartition("] ")[2].lower()
                raise ServerError(
                    f"cannot listen on {host} port {port} ({cause}); choose another with --{service}-port"
                ) from None


@contextlib.contextmanager
def reserving(flags: Sequence[str]) -> Iterator[None]:
    """Keeps the gRPC port from other servers of ours during a start, since Triton binds it only at the end."""
    options = _parse(flags)
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            if not options.allow_grpc:
                claim.bind(f"\0dalidet-{options.grpc_address[:60]}-{options.grpc_port}")
        except OSError:
            raise ServerError(f"another server is starting on port {options.grpc_port}") from None
        check_ports(flags)
        yield
