"""Folders in which one module adds one thing: a family, an engine or a data format."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any


def module_names(folder: str | Path) -> list[str]:
    """In alphabetical order. Nothing is imported."""
    return sorted(found.name for found in pkgutil.iter_modules([str(folder)]))


def definitions(package: str, name: str) -> dict[str, Any]:
    """What each module of `package` defines as `name`, by the module's own name."""
    [folder] = importlib.import_module(package).__path__
    return {module: getattr(importlib.import_module(f"{package}.{module}"), name) for module in module_names(folder)}
