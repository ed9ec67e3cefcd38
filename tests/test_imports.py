"""Imports run one way: see docs/development.md."""

import ast
import collections
import graphlib

from tests.support.servers import ROOT

PACKAGES = ("cli", "loader", "client", "pipelines", "server")
MAY_IMPORT = {"cli": PACKAGES, "loader": ("pipelines",)}
# verify reads a recipe, and the head, canvas and class names of an ONNX file.
EXCEPTIONS = {"client.verification": ("pipelines.recipe", "pipelines.models.onnx.file")}
CLIENT_LAYERS = ("gateway", "verification", "comparison", "sizing", "predicting", "replaying", "report", "metrics")
CLIENT_LAYERS += ("async_detector", "detector", "cameras", "tracking", "runs", "tiles", "seams", "frames")
CLIENT_LAYERS += ("full_answers", "rpc", "children")


def modules():
    """Each module's file, by its name without `dalidet.`; a package's name stands for its `__init__`."""
    files = {path.relative_to(ROOT): path for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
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
            parent = name if path.stem == "__init__" else name.rpartition(".")[0]
            base = f"{parent}.{node.module or ''}" if node.level else node.module.removeprefix("dalidet")
            for alias in node.names:
                module = f"{base.strip('.')}.{alias.name}".strip(".")
                yield module if module in known else base.strip(".")


def graph():
    known = modules()
    # The script `pipelines/build.py` is the command under another name, and nothing imports it.
    return {name: set(imports_of(name, path, known)) for name, path in known.items() if name != "pipelines.build"}


def is_allowed(name, imported):
    package, other = name.partition(".")[0], imported.partition(".")[0]
    if other in PACKAGES and other != package and other not in MAY_IMPORT.get(package, ()):
        return any(name.startswith(prefix) and imported in allowed for prefix, allowed in EXCEPTIONS.items())
    if package == other == "client" and name != "client":
        upper, lower = (CLIENT_LAYERS.index(one.split(".")[1]) for one in (name, imported))
        return upper <= lower
    return True


def test_imports_run_downwards():
    found = graph()
    assert "client.rpc.connection" in found["client.detector"]
    assert [(name, one) for name, imported in found.items() for one in imported if not is_allowed(name, one)] == []
    assert not any(
        is_allowed(*pair) for pair in [("builds.card", "client"), ("server.supervising.log", "pipelines.plan")]
    )


def test_there_is_no_cycle():
    found = graph()
    assert len(list(graphlib.TopologicalSorter(found).static_order())) >= len(found)  # raises at a cycle


def test_no_folder_has_more_than_about_a_dozen_loose_modules():
    paths = [*modules().values(), *(ROOT / "tests").rglob("*.py")]
    counts = collections.Counter(path.parent for path in paths if not path.name.startswith("__"))
    one_file_each = ("families", "formats", "heads")
    assert {ROOT / "client", ROOT / "tests/support"} <= counts.keys()
    assert [folder for folder, count in counts.items() if count > 13 and folder.name not in one_file_each] == []
