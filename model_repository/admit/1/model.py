"""Triton's entry point to the admission rules beside it."""

from admit.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
