"""Process settings, and engine selection for the hardware and the job's length."""

import ctypes
import logging
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from weatherproof.errors import UserError
from weatherproof.runtime import nvidia
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import get_node_local_directory, read_optional_json, write_json
from weatherproof.runtime.gpus import reserve_slot
from weatherproof.schema.settings import Compute

# Compilation is amortised above these single-core job durations, in seconds.
CPU_COMPILE_THRESHOLD_SECONDS = 120
GPU_COMPILE_THRESHOLD_SECONDS = 7200

log = logging.getLogger(__name__)


def disable_malloc_trimming() -> None:
    """Make glibc retain freed memory: page faults otherwise take up to a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def prepare_process() -> None:
    """Set process-wide options. Call it once, before any computation."""
    disable_malloc_trimming()
    torch.set_flush_denormal(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False  # TF32 would reduce float32's precision
    # Inductor's cache breaks on NFS, and its kernels are built for one processor.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_node_local_directory() / "compiled"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(torch.get_num_threads()))


def choose_engine(compute: Compute, estimated_seconds: float = 0) -> Engine:
    """Return the engine that the `compute` settings select for a job of `estimated_seconds`."""
    nvidia.require_gpu(compute.device)
    device, precision, compiled = choose_device(compute.device), compute.precision, compute.compile
    if precision == "auto":
        precision = "bfloat16" if has_fast_bfloat16(device) else "float32"
    if compiled == "auto":
        compiled = estimated_seconds > (
            CPU_COMPILE_THRESHOLD_SECONDS if device == "cpu" else GPU_COMPILE_THRESHOLD_SECONDS
        )
    if compute.compile is True and not has_compiler():
        log.warning("compute.compile is true, but there is no C++ compiler with Python's headers")
    uses_graphs = compute.cuda_graphs and device != "cpu"
    return Engine(device, precision, compiled and has_compiler(), uses_graphs)


def run_with_resumable_engine[Result](
    function: Callable[[Engine], Result],
    job_directory: Path,
    compute: Compute,
    estimated_seconds: float,
) -> Result:
    """Return `function(engine)`. A resumed job keeps its saved precision and compilation."""

    def record_and_run(engine: Engine) -> Result:
        write_json(engine_path, asdict(engine))
        log.info("training on %s in %s", engine.device, engine.precision)
        return function(engine)

    engine, engine_path = choose_engine(compute, estimated_seconds), job_directory / "engine.json"
    if (job_directory / "checkpoint.safetensors").exists() and (
        saved_engine := read_optional_json(engine_path)
    ):
        compiled = saved_engine["compiled"] and compute.compile is not False and has_compiler()
        engine = replace(engine, precision=saved_engine["precision"], compiled=compiled)
    return run_with_eager_fallback(record_and_run, engine, compute)


def run_with_eager_fallback[Result](
    function: Callable[[Engine], Result], engine: Engine, compute: Compute
) -> Result:
    """Return `function(engine)`. Under `compile: auto`, retry eagerly if the compiled run fails."""
    try:
        return function(engine)
    except Exception as error:
        if not engine.compiled or isinstance(error, UserError):
            raise
        cause = next(
            (line for line in str(error).splitlines() if "error:" in line), repr(error)[:200]
        )
        if compute.compile is True:
            raise UserError(f"Compiling failed: {cause}. Set compute.compile to auto.") from error
        log.warning("compiling failed (%s), so this job runs uncompiled, and slower", cause)
    return function(replace(engine, compiled=False))


def has_fast_bfloat16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_compiler() -> bool:
    header_path = Path(sysconfig.get_path("include"), "Python.h")
    return shutil.which(os.environ.get("CXX", "g++")) is not None and header_path.exists()


def choose_device(requested_device: str) -> str:
    if requested_device == "cpu" or nvidia.get_cuda_error():
        return "cpu"
    index, _ = reserve_slot()
    torch.cuda.set_device(index)
    return f"cuda:{index}"
