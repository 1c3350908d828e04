"""Run a small study of each kind through the job runner, without Snakemake, and then the commands
on the model that `probes` selects.

python -m benchmarks.end_to_end [--device cpu] [--processes N] [STUDY ...]

The images are synthetic. It exits with 1 if a job or a command fails, or if a job runs on another
device.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from threading import Semaphore
from typing import Any

from PIL import Image

from benchmarks import commands
from benchmarks.pretrained import run_job, write_imagenet_c
from weatherproof.config.loading import load_config
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import Adaptation
from weatherproof.schema.conditions import Condition

NETWORK, BACKBONE = "resnet18.tv_in1k", "vit_small_patch14_dinov2.lvd142m"
BASELINE_METHODS = ("mixup", "cutmix", "randaugment", "dann", "coral")
COMMANDS = ("predict", "evaluate", "monitor", "suggest", "distil", "adapt", "fit")
STUDIES: dict[str, dict[str, Any]] = {
    "paper": {
        "dataset": {"kind": "drawn"},
        "drawn": {"train": 420, "test": 140},
        "corruptions": ["rain"],
        "train_severities": [5],
        "munit": {"iterations": 100},
        "training": {"epochs": 2},
    },
    "imagenet-c": {
        "dataset": {"kind": "imagenet-c", "path": "imagenet-c", "clean": "clean"},
        "corruptions": ["fog"],
        "classifiers": [f"timm/{NETWORK}"],
        "methods": ["pretrained"],
        "evaluation": {
            "adaptations": [
                "none",
                *(k for k, x in get_built_in_entries(Adaptation).items() if not x.frozen),
            ]
        },
    },
    "site": {
        "dataset": {"kind": "folder", "path": "photographs", "size": 64},
        "corruptions": ["site"],
        "classifiers": [f"timm/{NETWORK}"],
        "methods": ["vanilla", "self-training", "mda-self-training", *BASELINE_METHODS],
        "variations": ["auto"],
        "auto": {"effort": 0.05},
        "training": {"epochs": 2},
    },
    "probes": {
        "dataset": {"kind": "folder", "path": "photographs", "size": 56},
        "corruptions": ["site"],
        "classifiers": [f"timm/{BACKBONE}"],
        "methods": ["linear-probe", "mda-adapted-probe"],
        "variations": ["spectrum"],
    },
}


def write_site_dataset(directory: Path) -> None:
    """Write labelled source images in `train/`, and darker unlabelled ones in `train-site/`."""
    source = draw_signs("train", 280, 64, 0)
    target = apply_corruption(draw_signs("train", 140, 64, 1), Condition("train", "darkening", 3))
    paths = [directory / f"train/{label}/{index}.png" for index, label in enumerate(source.labels)]
    paths += [directory / f"train-site/{index}.png" for index in range(len(target))]
    for path, pixels in zip(paths, [*source.images[:], *target.images[:]], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def run_when_ready(
    job: Job[Any], dependencies: list[Future[str]], slots: Semaphore, device: str
) -> str:
    """Run `job` after its `dependencies`. Return an error message, or "" on success."""
    if any(dependency.result() for dependency in dependencies):
        return "skipped because an input job failed"
    with slots:
        try:
            run_job(job, threads=1)
        except subprocess.CalledProcessError as error:
            return f"exit status {error.returncode}"
    if not STAGES[job.stage].uses_gpu:
        return ""
    actual_device = job.read_record(job.address).get("engine", {}).get("device", device)
    return "" if actual_device.startswith(device) else f"ran on {actual_device}, expected {device}"


def run_command(name: str, tables: Job[Any], dependency: Future[str], slots: Semaphore) -> str:
    """Run a case of `commands` on the best model of `tables`. Return an error message or ""."""
    if dependency.result():
        return "skipped because an input job failed"
    paths = {"model": get_public_directory(tables) / "best", "images": "photographs/train"}
    with slots:
        arguments = [x.format(**paths, output=name) for x in commands.CASES[name]]
        return commands.measure_process(arguments)[1]


def run_studies(names: list[str], device: str, process_count: int) -> bool:
    """Run the studies concurrently in the working directory. Return whether all jobs succeeded."""
    write_imagenet_c(Path("imagenet-c"), 1024 if device == "cuda" else 16)
    shutil.copytree("imagenet-c/fog/3", "clean")  # EATA needs clean images
    write_site_dataset(Path("photographs"))
    jobs: list[Job[Any]] = []
    plans: dict[str, Plan] = {}
    for name in names:
        settings = {"study": name, "seeds": [0], "compute": {"device": device}, **STUDIES[name]}
        plan = plans[name] = Plan(load_config(settings))
        plan.index.commit_jobs(pending := plan.list_pending_jobs())
        jobs += pending
    results: dict[Path, Future[str]] = {}
    slots = Semaphore(process_count)
    with ThreadPoolExecutor(len(jobs) + len(COMMANDS)) as pool:
        for job in jobs:
            inputs = (
                job.study_directory / x for addresses in job.inputs.values() for x in addresses
            )
            dependencies = [results[x] for x in inputs if x in results]
            results[job.directory] = pool.submit(run_when_ready, job, dependencies, slots, device)
        for name in COMMANDS if "probes" in plans else ():
            tables = plans["probes"].tables
            dependency = results[tables.directory]
            results[Path(name)] = pool.submit(run_command, name, tables, dependency, slots)
    errors = {directory: x.result() for directory, x in results.items() if x.result()}
    for directory, message in errors.items():
        print(f"FAILED {directory}: {message}")
    print(f"{len(results) - len(errors)} of {len(results)} jobs and commands succeeded")
    return not errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=[*STUDIES], help=", ".join(STUDIES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--processes", type=int, default=8)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"unknown studies: {', '.join(unknown)}")
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        succeeded = run_studies(arguments.studies, arguments.device, arguments.processes)
    print(f"End-to-end time: {time.monotonic() - start_time:.0f} s")
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
