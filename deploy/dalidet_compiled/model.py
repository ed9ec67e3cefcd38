"""The compiled engine's backend in NVIDIA's image. The engine runs in the environment `venv` beside this file."""

import json
from pathlib import Path

from dalidet.admit.versions import check_dali
from dalidet.server.backends import compiled_adapter

_VENV = Path(__file__).parent / "venv"
# The engine must share Triton's driver, but not the image's DALI on PYTHONPATH or its other libraries.
_DRIVER = "LD_LIBRARY_PATH=/usr/local/cuda/compat/lib:/usr/local/nvidia/lib64"


class TritonPythonModel(compiled_adapter.TritonPythonModel):
    command = ("env", "-u", "PYTHONPATH", _DRIVER, f"{_VENV}/bin/python3", "-m", "dalidet.server.engines.service")

    def load(self) -> None:
        packages = [str(folder) for folder in _VENV.glob("lib/*/site-packages")]
        check_dali(json.loads(self.parameter("rules", "{}"))["dali"], packages)
        super().load()
