"""Compiles a build's Inductor kernels for an H100 on a machine without one: `python cuda_kernels.py PROGRAM LAYOUT`.

The engine's compiler, Inductor and Triton are the real ones, up to the point where a kernel would run. Only the GPU is
made up, by patches that last as long as the process. Prints how many kernels were compiled, or raises.
"""

import gc
import importlib.util
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":
    gc.set_threshold(100_000)  # as the compiler does

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dalidet.programs.network import BatchLayout, Program
from dalidet.server.engines import compiler

CPU, CUDA, TARGET = torch.device("cpu"), torch.device("cuda:0"), GPUTarget("cuda", 90, 32)
H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    warp_size=32,
)


def program_for_cuda(path, _device):
    def moved(value):
        return CUDA if isinstance(value, torch.device | str) and str(value) == "cpu" else value

    program = Program(path, CPU)
    for module in (one for one in program.modules() if isinstance(one, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        module.recompile()
    return program


class FakesOnCuda(FakeTensorMode):
    def from_tensor(self, *arguments, **options):
        fake = super().from_tensor(*arguments, **options)
        fake.fake_device = CUDA
        return fake


class ConstantsOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: CPU if name == "device" else value for name, value in (kwargs or {}).items()})


def fold_constants(folder, run=UniformValueConstantFolder.run):
    with ConstantsOnCpu():
        return run(folder)


def compile_kernels(wrapper):
    """In place of their tuning."""
    found = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", wrapper.kernel_autotune_defs.getvalue(), re.S)
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, source) in enumerate(found):
            path = Path(folder, f"kernel_{number}.py")
            path.write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            kernel = getattr(module, name)
            meta, config = kernel.triton_meta, kernel.configs[0]
            program = ASTSource(kernel.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0])
            triton.compile(program, TARGET, {"num_warps": config.num_warps, "num_stages": config.num_stages})
    print(len(found), flush=True)
    os._exit(0)


def main(path, layout):
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties, owner.current_device = lambda *_: H100, lambda: 0
    torch.cuda.get_device_capability, torch.cuda.get_device_name = lambda *_: (9, 0), lambda *_: H100.name
    CudaInterface.is_available = scheduler.has_triton = lambda: True
    triton.runtime.driver.set_active(mock.MagicMock(get_current_target=lambda: TARGET, get_current_device=lambda: 0))
    UniformValueConstantFolder.run = fold_constants
    PythonWrapperCodegen.generate_and_run_autotune_block = compile_kernels
    compiler.Program, compiler.FakeTensorMode = program_for_cuda, FakesOnCuda
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.shape_padding = False  # it would time matrix products
    max_batch_size, shapes_hw = json.loads(layout)
    compiler.compile_program(Path(path), BatchLayout(max_batch_size, tuple(map(tuple, shapes_hw))), CPU, Path())
    sys.exit("Inductor made no kernels for CUDA")


if __name__ == "__main__":
    main(*sys.argv[1:])
