"""The backend, in NVIDIA's image, of a compiled build's steps that decode pictures. It runs that image's DALI."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "dali" / "wheel" / "dali"))

from dalidet.server.backends import dali_adapter


class TritonPythonModel(dali_adapter.TritonPythonModel):
    def uses_torch(self) -> bool:
        """The image's Python has no PyTorch."""
        return False
