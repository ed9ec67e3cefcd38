"""What each engine needs. The build, the server and the containers all read this one table."""

from dataclasses import dataclass

PROGRESS_MARK = "[dalidet] "  # starts a line of Triton's log that is meant for the person who waits


@dataclass(frozen=True)
class Engine:
    backend: str  # Triton's name for it
    adapter: str  # the module of `server/backends` that is this backend for Triton from pip
    model_file: str
    gpu_batch_sizes: tuple[int, int]  # on a canvas of up to 640 x 640, and on a larger one; see docs/performance.md
    runs_program: bool = False  # takes a PyTorch program, whose precision, batch and shapes are ours to choose
    decodes: bool = False  # runs the image pipeline in its own process
    picture_backend: str = "dali"  # of the DALI steps that decode pictures. NVIDIA's `dali` does not check JPEGs
    needs_gpu: bool = False
    needs_fixed_canvas: bool = False
    on_pip_route: bool = True
    images: tuple[str, ...] = ("cpu", "gpu", "production")  # the Dockerfile's targets that run it


ENGINES = {
    "onnx": Engine("onnxruntime", "onnx_adapter", "model.onnx", (32, 16)),
    "tensorrt": Engine(
        "onnxruntime",
        "onnx_adapter",
        "model.onnx",
        (16, 16),
        needs_gpu=True,
        on_pip_route=False,
        images=("production",),
    ),
    "compiled": Engine(
        "dalidet_compiled",
        "compiled_adapter",
        "model.pt2",
        (32, 32),
        runs_program=True,
        decodes=True,
        picture_backend="dalidet_dali",
        needs_fixed_canvas=True,
        images=("gpu", "production"),
    ),
}
DALI_BACKENDS = sorted({"dali", *(engine.picture_backend for engine in ENGINES.values())})


def known_engine(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(f"Input should be {' or '.join(map(repr, ENGINES))}")
    return name


def padded_batch_sizes(max_batch_size: int) -> list[int]:
    """Those that the ONNX engine runs on a GPU, smallest first."""
    return sorted({min(2**power, max_batch_size) for power in range(9)})
