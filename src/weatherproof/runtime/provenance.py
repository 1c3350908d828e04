"""The software and hardware that produced a result."""

import platform
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from weatherproof import __version__

LIBRARIES = ("torch", "torchvision", "numpy", "PIL", "scipy", "pandas", "safetensors")


def describe_cpu() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().split("\n\n")[0].splitlines() if cpuinfo.exists() else []
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    if "model name" not in fields:
        return platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def collect_provenance() -> dict[str, Any]:
    """Describe this process's hardware, and the versions of the libraries that it has imported."""
    hardware: dict[str, Any] = {"cpu": describe_cpu(), "system": platform.platform()}
    if torch := sys.modules.get("torch"):
        hardware["threads"] = torch.get_num_threads()
        if torch.cuda.is_initialized():
            hardware["gpu"] = torch.cuda.get_device_name()
    versions = {name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules}
    return {
        "version": __version__,
        "libraries": {"python": platform.python_version(), **versions},
        "hardware": hardware,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
