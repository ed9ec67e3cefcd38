"""Refuses a DALI that may give other pixels than the one that a repository was built with."""

import sys
from importlib.metadata import Distribution
from pathlib import Path

from . import Refusal

# DALI loads another version's pipeline without a word, and skips the arguments that it does not know.
# tests/deploy/test_nvidia_versions.py shows that these give the same pixels for our pipelines.
_ALIKE = {"2.1", "2.2", "2.3", "2.4"}
_IN_NVIDIAS_IMAGE = "/opt/tritonserver/backends/dali/wheel/dali"


def installed_dali(folders: list[str] | None = None) -> str | None:
    """In `folders`, or else where this Python and NVIDIA's image keep their packages."""
    for folder in folders or [*sys.path, _IN_NVIDIAS_IMAGE]:
        for found in Path(folder).glob("nvidia[_-]dali[_-]cuda*-info"):
            return Distribution.at(found).version
    return None


def check_dali(built_with: str, folders: list[str] | None = None) -> None:
    running = installed_dali(folders) or built_with
    series = {".".join(version.split(".")[:2]) for version in (built_with, running)}
    if len(series) > 1 and not series <= _ALIKE:
        raise Refusal(
            f"the pipelines were built with DALI {built_with}, but this server has DALI {running}, which may decode, "
            f"turn or resize differently; run dalidet serialize or build again here, or install DALI {built_with}"
        )
