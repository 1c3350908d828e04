"""Detecting a GPU that torch cannot use, and suggesting a fix. torch is imported lazily."""

import os
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from weatherproof.errors import UserError

DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")


class TorchBuild(NamedTuple):
    min_driver: int
    packages: str  # pip's arguments


CUDA_13 = TorchBuild(580, "'torch==2.16.*' 'torchvision==0.29.*'")  # pip's default build
# 2.14 is the last release with CUDA 12.6 builds.
CUDA_12 = TorchBuild(
    525,
    "'torch==2.14.*' 'torchvision==0.29.*' --index-url https://download.pytorch.org/whl/cu126",
)
MIN_CUDA_13_CAPABILITY = (7, 5)  # Turing
MIN_CUDA_13_ONLY_CAPABILITY = (10, 0)  # Blackwell, for which CUDA 12.6 has no kernels


def is_gpu_expected() -> bool:
    """Whether this process was allocated a GPU, or NVIDIA hardware is available to it."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible not in ("", "-1", "NoDevFiles")
    if "SLURM_JOB_ID" in os.environ:  # the node's other GPUs belong to other jobs
        return any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))
    return (
        any(DEVICE_FILES.glob("nvidia[0-9]*")) or bool(_query_nvidia_smi("name")) or _has_pci_gpu()
    )


def require_gpu(device: str) -> bool:
    """Return whether training uses a GPU under `compute.device` = `device`.

    Raise `UserError` for an unusable GPU: a silent CPU fallback would turn hours into weeks.
    """
    if device == "cpu" or (device == "auto" and not is_gpu_expected()):
        return False
    if reason := get_cuda_error():
        context = "compute.device is cuda" if device == "cuda" else "There is an NVIDIA GPU here"
        raise UserError(f"{context}, but {reason}\nTo train without it, set compute.device to cpu.")
    return True


def get_gpu_names() -> str:
    import torch

    return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))


def get_cuda_error() -> str | None:
    """Return why torch cannot use a GPU here and how to fix that, or None if it can."""
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            cause = "is built without CUDA"
            if torch.version.cuda:
                cause = f"is built for CUDA {torch.version.cuda} and finds no GPU"
        elif unsupported := _find_gpu_without_kernels():
            cause = f"has no kernels for the {unsupported}"
        else:
            return None
    warning_text = "".join(
        f" ({str(warning.message).strip().splitlines()[0]})" for warning in caught[:1]
    )
    version = torch.__version__.partition("+")[0]
    return f"torch {version} {cause}{warning_text}. {_format_remedy()}"


def _find_gpu_without_kernels() -> str | None:
    """Binary kernels run on later GPUs of the same major capability, and PTX on all later GPUs."""
    import torch

    architectures = [
        (name.startswith("compute"), int(name.split("_")[1].rstrip("af")))
        for name in torch.cuda.get_arch_list()
        if "_" in name
    ]
    for index in range(torch.cuda.device_count() if architectures else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(
            capability <= 10 * major + minor and (is_ptx or capability // 10 == major)
            for is_ptx, capability in architectures
        ):
            return f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"
    return None


def _format_remedy() -> str:
    """Name the driver and the torch build that the first GPU needs."""
    driver, capability = _query_nvidia_smi("driver_version"), _query_nvidia_smi("compute_cap")
    generation = tuple(map(_parse_major_version, capability.split(".")))
    can_use_cuda_13 = (
        _parse_major_version(driver) >= CUDA_13.min_driver and generation >= MIN_CUDA_13_CAPABILITY
    )
    needs_cuda_13 = generation >= MIN_CUDA_13_ONLY_CAPABILITY
    build = CUDA_13 if can_use_cuda_13 or needs_cuda_13 else CUDA_12
    status = f"The NVIDIA driver is {driver}." if driver else "nvidia-smi finds no working driver."
    if _parse_major_version(driver) < build.min_driver:
        status += f" Install version {build.min_driver} or later first."
    return (
        f"{status} This build of torch suits it:\n  pip install --force-reinstall {build.packages}"
    )


def _parse_major_version(version: str) -> int:
    major = version.partition(".")[0]
    return int(major) if major.isdecimal() else 0


def _query_nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        process = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return process.stdout.strip().partition("\n")[0]
    return ""


def _has_pci_gpu() -> bool:
    """Detect a GPU even without a driver. Vendor 0x10de is NVIDIA; class 0x03 is display."""
    devices = (
        device
        for device in PCI_DEVICES.glob("*")
        if (device / "vendor").read_text().startswith("0x10de")
    )
    return any((device / "class").read_text().startswith("0x03") for device in devices)
