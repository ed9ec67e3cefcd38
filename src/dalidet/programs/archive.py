"""Saves and loads an exported program, several times as fast as PyTorch does alone.

A program states a few symbolic sizes thousands of times, and PyTorch prints or parses each statement anew.
"""

import typing
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize
from torch.export import ExportedProgram


def save_program(program: ExportedProgram, path: Path) -> None:
    def key(size: Any) -> object:
        expression = getattr(getattr(size, "node", None), "expr", size)
        return type(expression), expression

    with mock.patch.object(serialize, "_print_sympy", _remembering(serialize._print_sympy, key)):
        torch.export.save(program, path)


def load_program(path: Path) -> ExportedProgram:
    """Nodes whose results are alike share one example, `meta["val"]`."""
    reader = serialize.GraphModuleDeserializer
    sizes = _remembering(reader._parse_sym_expr, lambda self, text, hint=None: (self, type(text), text, hint))
    tensors = _remembering(reader.deserialize_tensor_meta, lambda self, meta: (self, repr(meta)))
    hints = _remembering(typing.get_type_hints, lambda kind, **_: kind)
    with (
        mock.patch.multiple(reader, _parse_sym_expr=sizes, deserialize_tensor_meta=tensors),
        mock.patch.object(serialize, "typing", SimpleNamespace(**vars(typing) | {"get_type_hints": hints})),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about the archive's buffers being read-only
        return torch.export.load(path)


def _remembering(function: Callable[..., Any], key_of: Callable[..., object]) -> Callable[..., Any]:
    results: dict[object, Any] = {}

    def call(*arguments: Any, **options: Any) -> Any:
        if (key := key_of(*arguments, **options)) not in results:
            results[key] = function(*arguments, **options)
        return results[key]

    return call
