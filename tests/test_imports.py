"""Imports run one way: see docs/development.md."""

import ast
import graphlib

from servers import ROOT

PARTS = ("cli", "loader", "client", "pipelines", "server")
MAY_IMPORT = {"cli": PARTS, "loader": ("pipelines",)}
# verify reads a recipe, and the head, canvas and class names of an ONNX file.
EXCEPTIONS = {"client.verification": ("pipelines.recipe", "pipelines.models.onnx.file")}
CLIENT_LAYERS = ("gateway", "verification", "comparison", "predicting", "replaying", "report", "metrics", "detector")
CLIENT_LAYERS += ("runs", "tiles", "seams", "frames", "rpc")


def modules():
    """Each module's file, by its name without `dalidet.`; a package's name stands for its `__init__`."""
    files = {path.relative_to(ROOT): path for part in PARTS for path in (ROOT / part).rglob("*.py")}
    shared = ROOT / "src/dalidet"
    files |= {path.relative_to(shared): path for path in shared.rglob("*.py")}
    return {
        ".".join(name.with_suffix("").parts).removesuffix("__init__").rstrip("."): path for name, path in files.items()
    }


def imports_of(name, path, known):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (one.name.removeprefix("dalidet.") for one in node.names if one.name.startswith("dalidet."))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("dalidet")):
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            base = f"{package}.{node.module or ''}" if node.level else node.module.removeprefix("dalidet")
            for alias in node.names:
                module = f"{base.strip('.')}.{alias.name}".strip(".")
                yield module if module in known else base.strip(".")


def graph():
    known = modules()
    # The script `pipelines/build.py` is the command under another name, and nothing imports it.
    return {name: set(imports_of(name, path, known)) for name, path in known.items() if name != "pipelines.build"}


def is_allowed(name, imported):
    part, other = name.partition(".")[0], imported.partition(".")[0]
    if other in PARTS and other != part and other not in MAY_IMPORT.get(part, ()):
        return any(name.startswith(package) and imported in allowed for package, allowed in EXCEPTIONS.items())
    if part == other == "client" and name != "client":
        upper, lower = (CLIENT_LAYERS.index(one.split(".")[1]) for one in (name, imported))
        return upper <= lower
    return True


def test_imports_run_downwards():
    found = graph()
    assert "client.rpc.connection" in found["client.detector"]
    assert [(name, one) for name, imported in found.items() for one in imported if not is_allowed(name, one)] == []
    assert not any(is_allowed(*pair) for pair in [("card", "client"), ("server.log", "pipelines.plan")])


def test_there_is_no_cycle():
    found = graph()
    assert len(list(graphlib.TopologicalSorter(found).static_order())) >= len(found)  # raises at a cycle


def test_the_client_has_few_loose_modules():
    assert len([path for path in (ROOT / "client").glob("*.py") if path.stem != "__init__"]) <= 8
