"""Check and benchmark everything that uses a GPU. It needs neither Snakemake nor a network.

PYTHONPATH=src python -m benchmarks.gpu [tests] [jobs] [timings]

`tests` is tests/test_gpu.py, `jobs` is benchmarks.end_to_end, and `timings` is benchmarks.steps.
timm networks get seeded random weights. A phase that exceeds its timeout is killed, so the whole
check ends within ten minutes. It exits with 1 if any phase fails.
"""

import argparse
import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import end_to_end, pretrained
from weatherproof.deployment.distillation import DEFAULT_STUDENT
from weatherproof.runtime import nvidia

PROJECT_ROOT = Path(__file__).parents[1]
PHASES = {
    "tests": ["pytest", "-q", "-n", "4", "--tb=short", "tests/test_gpu.py"],
    "jobs": ["benchmarks.end_to_end"],
    "timings": ["benchmarks.steps", "vanilla", "at", "mda", "mrt", "mat", "munit", "resnet50"],
}
# Each group runs concurrently, until this many seconds after the start. Timings need an idle GPU.
DEADLINES = {("tests", "jobs"): 360, ("timings",): 580}
NETWORKS = (
    *(end_to_end.NETWORK, end_to_end.BACKBONE, pretrained.NETWORKS["resnet50"]),
    *(DEFAULT_STUDENT.removeprefix("timm/"), "test_resnet.r160_in1k"),
)


def wait_for_phase(process: subprocess.Popen[bytes], deadline: float) -> str:
    """Return "" if `process` succeeds before the monotonic time `deadline`, or else the cause."""
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        kill_phase(process)
        return "timed out"
    return f"exit status {status}" if status else ""


def kill_phase(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_phases(names: list[str], cache_directory: Path) -> dict[str, str]:
    """Return an error message, or "", for each phase in `names`."""
    start_time = time.monotonic()
    # Separate caches keep the random weights and their checksums away from the user's studies.
    environment = os.environ | {
        "HF_HUB_CACHE": str(cache_directory / "hub"),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(cache_directory),
        "PYTHONUNBUFFERED": "1",
    }

    def start_module(*arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, cwd=PROJECT_ROOT, env=environment, process_group=0)
        atexit.register(kill_phase, process)  # Ctrl-C does not reach its process group
        return process

    writer = start_module("benchmarks.random_hub", environment["HF_HUB_CACHE"], *NETWORKS)
    if error := wait_for_phase(writer, start_time + min(DEADLINES.values())):
        return {"random weights": error}
    errors = {}
    for group, seconds in DEADLINES.items():
        processes = {name: start_module(*PHASES[name]) for name in group if name in names}
        for name, process in processes.items():
            errors[name] = wait_for_phase(process, start_time + seconds)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phases", nargs="*", default=[*PHASES], help=", ".join(PHASES))
    phases = parser.parse_args().phases
    if unknown := set(phases) - set(PHASES):
        parser.error(f"unknown phases: {', '.join(unknown)}")
    if cuda_error := nvidia.get_cuda_error():
        sys.exit(f"benchmarks.gpu needs a GPU, but {cuda_error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the phases are killed
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as cache_directory:
        errors = run_phases(phases, Path(cache_directory))
    for name, error in errors.items():
        print(f"{name}: {f'FAILED, {error}' if error else 'passed'}")
    print(f"Total time: {time.monotonic() - start_time:.0f} s")
    sys.exit(any(errors.values()))


if __name__ == "__main__":
    main()
