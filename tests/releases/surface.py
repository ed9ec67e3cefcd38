"""Lists what a program may rely on, through public names alone, so that it runs on any release."""

import dataclasses
import importlib
import inspect

import typer
from google.protobuf import text_format
from pydantic import BaseModel
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

PACKAGES = ("dalidet", "dalidet.client", "dalidet.loader", "dalidet.pipelines", "dalidet.server")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__")
ENSEMBLES = ("detect", "detect_video", "evaluate", "preprocess", "sample")


def python_names():
    """One line for each name, attribute and argument. An argument's line holds its place and its default."""
    lines = []
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            lines += _described(f"{package.__name__}.{name}", getattr(package, name))
    return sorted(set(lines))


def _described(name, value):
    if inspect.isclass(value):
        return [name, *_members(name, value)]
    return [name, *_arguments(name, value)] if callable(value) else [name]


def _members(name, kind):
    if issubclass(kind, Exception):
        return [f"{name} is a {base.__name__}" for base in kind.__mro__[1:]]
    lines = list(_keys(name, kind)) if issubclass(kind, BaseModel) else _arguments(name, kind)
    if dataclasses.is_dataclass(kind):
        lines += [f"{name}.{field.name}" for field in dataclasses.fields(kind)]
    for base in (base for base in kind.__mro__ if base.__module__.startswith("dalidet")):
        for member in vars(base):
            if member in PROTOCOLS:
                lines.append(f"{name}.{member}")
            elif not member.startswith(("_", "model_")):
                lines += _described(f"{name}.{member}", getattr(kind, member))
    return lines


def _arguments(name, function):
    lines = []
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if argument.kind == argument.KEYWORD_ONLY else f"at {place}"
        default = "" if argument.default is argument.empty else f" = {argument.default!r}"
        lines.append(f"{name}({argument.name} {where}{default})")
    return lines


def _keys(name, model):
    """Of a recipe, and of the tables in it."""
    for key, field in model.model_fields.items():
        yield f"{name}.{key}"
        for kind in getattr(field.annotation, "__args__", ()):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _keys(f"{name}.{key}", kind)


def flags():
    from dalidet.cli.main import app

    root = typer.main.get_command(app)
    commands = {"dalidet": root} | {f"dalidet {name}": command for name, command in root.commands.items()}
    return sorted(
        f"{name} {flag}" for name, command in commands.items() for option in command.params for flag in option.opts
    )


def tensors(repository):
    """Every model's name, and each ensemble's tensors with their types and shapes."""
    lines = []
    for path in repository.glob("*/config.pbtxt"):
        config = text_format.Parse(path.read_text(), ModelConfig())
        lines.append(config.name)
        if config.name.endswith(ENSEMBLES) and config.platform == "ensemble":
            for side in ("input", "output"):
                lines += [
                    f"{config.name} {side} {one.name} {DataType.Name(one.data_type)} {list(one.dims)}"
                    for one in getattr(config, side)
                ]
    return sorted(lines)
