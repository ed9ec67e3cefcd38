"""The entry point. Exit status: 0 all well, 1 samples failed or a gate was missed, 2 it could not run."""

# ruff: noqa: E402
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # read when gRPC is imported; we report its errors ourselves
gc.disable()  # until the imports are done: searching what they make would take a fifth of a short command

from PIL import Image
from typer import Exit, Option, Typer

from dalidet import __version__
from dalidet.cli.commands import (
    build,
    cameras,
    capacity,
    compare,
    detect,
    pack,
    predict,
    replay,
    rollout,
    serve,
    verify,
)
from dalidet.cli.console import print_error, show_library_messages
from dalidet.errors import DalidetError

gc.freeze()
gc.enable()

_EXTRAS = {
    "docker": "docker",
    "ray": "ray",
    "av": "video",
    **dict.fromkeys(
        ("fastapi", "httptools", "prometheus_client", "python_multipart", "starlette", "uvicorn"), "gateway"
    ),
    **dict.fromkeys(("huggingface_hub", "nvidia", "onnx", "onnxruntime", "torch", "transformers"), "all"),
}

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(build.build)
app.command(context_settings={"allow_extra_args": True})(serve.serve)
app.command()(detect.detect)
app.command()(predict.predict)
app.command()(cameras.cameras)
app.command()(serve.gateway)
app.command()(pack.pack)
app.command()(replay.replay)
app.command()(replay.merge)
app.command()(verify.verify)
app.command(cls=compare.CompareCommand)(compare.compare)
app.command()(capacity.capacity)
app.command()(rollout.rollout)
app.command()(build.serialize)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dalidet {__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve an object detector on Triton with DALI, and prove that it is as accurate as its checkpoint."""


def main(arguments: Sequence[str] | None = None) -> None:
    show_library_messages()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    Image.MAX_IMAGE_PIXELS = None  # the server's max_pixels takes its place
    try:
        app(arguments, prog_name="dalidet")
    except DalidetError as error:
        print_error(error)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        if not extra:
            raise
        print_error(f"this command needs the Python module {error.name!r}; install dalidet with its [{extra}] extra")
    sys.exit(2)
