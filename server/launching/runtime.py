"""Finds a tritonserver and its backends: NVIDIA's own, or the binary from pip with our adapters."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from dalidet.builds.engines import DALI_BACKENDS, ENGINES
from dalidet.errors import ServerError
from dalidet.files import cache_folder, cached
from dalidet.server.launching.patience import PATIENCE_S, make_patient

ADAPTERS = dict.fromkeys(DALI_BACKENDS, "dali_adapter") | {
    engine.backend: engine.adapter for engine in ENGINES.values()
}
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# What a worker imports lasts as long as it does, and collecting among that would take a third of its start.
_ENTRY = """import gc

gc.disable()
from dalidet.server.backends.{} import TritonPythonModel

gc.freeze()
gc.enable()
"""


@dataclass(frozen=True)
class Runtime:
    binary: Path
    backends: Path
    native: bool
    environment: dict[str, str] = field(default_factory=dict)

    def help(self) -> str:
        done = subprocess.run([self.binary, "--help"], capture_output=True, text=True, check=False)
        return done.stdout + done.stderr


def find_runtime(backends_needed: set[str], *, supervised: bool = True) -> Runtime:
    return _native_runtime(backends_needed) or _pip_runtime(supervised=supervised)


def _native_runtime(backends_needed: set[str]) -> Runtime | None:
    """In our images the first `tritonserver` on PATH is the supervisor, so NVIDIA's place is looked at too."""
    for found in filter(None, (shutil.which("tritonserver"), shutil.which("/opt/tritonserver/bin/tritonserver"))):
        binary = Path(found).resolve()
        backends = binary.parents[1] / "backends"
        if all(_is_backend(backends / name) for name in {"python", *backends_needed}):
            return Runtime(binary, backends, native=True)
    return None


def _is_backend(folder: Path) -> bool:
    """A library or, like the compiled engine's in the `production` image, a Python file."""
    return (folder / f"libtriton_{folder.name}.so").exists() or (folder / "model.py").exists()


def _pip_runtime(*, supervised: bool) -> Runtime:
    spec = importlib.util.find_spec("pytriton")  # importing it is slow and sets up a server of its own
    if spec is None or spec.origin is None:
        raise ServerError("no tritonserver is installed; install dalidet with its [all] extra")
    if int(version("numpy").partition(".")[0]) >= 2:
        raise ServerError("this tritonserver garbles tensors under NumPy 2; run: pip install 'numpy<2'")
    home = Path(spec.origin).parent / "tritonserver"
    libpython = _libpython_folder()
    # The system's own folder is searched anyway. Named here, its cuDNN would take the place of PyTorch's newer one.
    own_python = None if sys.base_prefix == "/usr" else libpython
    libraries = [home.parents[1] / "nvidia_pytriton.libs", own_python, os.environ.get("LD_LIBRARY_PATH")]
    environment = {
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in libraries if folder),
        # The stub ignores PYTHONPATH and takes its packages from the first python3 on PATH.
        "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}",
    }
    backends = _backend_folder(home, supervised=supervised)
    return Runtime(home / "bin" / "tritonserver", backends, native=False, environment=environment)


def _libpython_folder() -> Path:
    library = f"libpython{_PYTHON}.so.1.0"
    for folder in (Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix) / "lib"):
        if (folder / library).exists():
            return folder
    raise ServerError(
        f"Triton's Python backend needs {library}, which this Python lacks; install it (Debian and Ubuntu: "
        f"apt install libpython{_PYTHON}) or use a Python built with --enable-shared"
    )


def _backend_folder(home: Path, *, supervised: bool) -> Path:
    """Made of copies, since Triton refuses a backend that is a link."""
    stub = home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    if not stub.exists():
        raise ServerError(f"the tritonserver from pip does not support Python {_PYTHON}; use 3.11 or 3.12")
    contents = version("nvidia-pytriton"), _PYTHON, ADAPTERS, _ENTRY, supervised and PATIENCE_S
    key = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    folder = cache_folder() / "backends" / key
    if not folder.exists():
        with cached(folder) as scratch:
            shutil.copytree(home / "backends" / "python", scratch / "python")
            shutil.copy(stub, scratch / "python")
            if supervised:
                make_patient(scratch / "python" / "libtriton_python.so")
            for backend, module in ADAPTERS.items():
                (scratch / backend).mkdir()
                (scratch / backend / "model.py").write_text(_ENTRY.format(module), encoding="utf-8")
    return folder
