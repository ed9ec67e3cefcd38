"""dalidet works away from its checkout, installed from a wheel or from a git URL."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.servers import ANY_PORTS, ROOT, clean_environment, run

SOURCES = ("cli", "client", "loader", "pipelines", "server", "src", "pyproject.toml", "README.md")


def source_copy(folder):
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            skipped = shutil.ignore_patterns("__pycache__", "*.egg-info")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def succeed(*command, **options):
    done = run(*command, env=clean_environment(), **options)
    assert done.status == 0, done.out + done.err
    return done.out


def wheel(source):
    succeed(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the source archive
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    succeed("git", "init", "-q", source)
    succeed("git", "add", ".", cwd=source)
    succeed("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "all", cwd=source)
    return f"git+file://{source}"


@pytest.mark.no_gpu
@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_build_serve_and_replay_once_installed(package, checkpoint, shards, baseline, tmp_path):
    source, home = source_copy(tmp_path / "source"), tmp_path / "venv"
    venv.create(home, symlinks=True)
    # The libraries of this environment, but not its editable dalidet: a path's own .pth files are not read.
    next(home.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = [home / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    succeed(*pip, "--ignore-installed", package(source))
    shutil.rmtree(source)
    where = succeed(home / "bin/python", "-c", "import dalidet.client as c; print(c.__file__)", cwd=tmp_path)
    assert where.startswith(str(home))

    command = home / "bin/dalidet"
    succeed(command, "build", "--model", checkpoint, "--resize", "letterbox", cwd=tmp_path)
    only = ["--", "--model-control-mode=explicit", "--load-model=detect", "--load-model=evaluate"]
    options = {"cwd": tmp_path, "env": clean_environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([command, "serve", *ANY_PORTS, *only], **options) as server:
        try:
            url = re.search(r"gRPC ([^,]+)", server.stdout.readline())[1]
            succeed(command, "replay", shards, "--url", url, "--out", "results", cwd=tmp_path)
        finally:
            server.terminate()
    metrics = json.loads((tmp_path / "results/metrics.json").read_text())
    assert metrics["ap"] == pytest.approx(baseline["ap"], abs=1e-3)
