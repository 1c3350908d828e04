"""Time real jobs on pretrained networks against the plain loop: 224 pixels, batches of 64, on JPEG
files in ImageNet-C's layout. The images are synthetic, and the networks come from Hugging Face."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from weatherproof.config.loading import load_config
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import STAGES

NETWORKS = {
    "resnet50": "resnet50.tv_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "mobilenet": "mobilenetv3_large_100.ra_in1k",
}
CLASSES = ("n01440764", "n01443537")
DISTINCT_IMAGE_COUNT = 384
IMAGE_COUNT = 25600 if torch.cuda.is_available() else DISTINCT_IMAGE_COUNT
PYTHON_PATH = os.pathsep.join(map(os.path.abspath, sys.path))  # jobs change directory


def run_module(threads: int, *arguments: object) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": PYTHON_PATH}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def run_job(job: Job[Any], threads: int) -> None:
    script = f"{STAGES[job.stage].script}.py"
    run_module(threads, "weatherproof.pipeline.runner", script, job.directory, os.devnull)


def run_jobs(plan: Plan, jobs: list[Job[Any]], threads: int) -> None:
    plan.index.commit_jobs(jobs)
    for job in jobs:
        run_job(job, threads)


def write_imagenet_c(directory: Path, image_count: int) -> None:
    """Write `image_count` synthetic JPEG files as ImageNet-C's fog at severity 3."""
    signs = draw_signs("test", min(image_count, DISTINCT_IMAGE_COUNT), 224, 0).images
    paths = [directory / f"fog/3/{CLASSES[index % 2]}/{index}.JPEG" for index in range(image_count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(signs):
            Image.fromarray(signs[index]).save(path, quality=85)
        else:
            shutil.copyfile(paths[index % len(signs)], path)


def measure_jobs(name: str, adaptations: list[str], threads: int) -> dict[str, float]:
    """Run the study's jobs as Snakemake would. Return the seconds per image of each adaptation."""
    settings = {
        "dataset": {"kind": "imagenet-c", "path": "images"},
        "corruptions": "fog",
        "seeds": 0,
        "classifiers": f"timm/{name}",
        "methods": "pretrained",
        "batchnorm": {"batch_size": 64},
        "compute": {"compile": True},  # as a job of ImageNet-C's length would
        "evaluation": {"adaptations": adaptations},
    }
    plan = Plan(load_config(settings))
    run_jobs(
        plan, [job for job in plan.list_pending_jobs() if STAGES[job.stage].role != "page"], threads
    )
    outputs = {
        x.adaptation: np.load(plan.index.jobs[x.stored[3][0]].output)
        for x in plan.runs[0].predictions
    }
    return {key: float(x["seconds_3"]) / len(x["labels_3"]) for key, x in outputs.items()}


def print_report(networks: list[str], threads: int, image_count: int) -> None:
    print("\n| Network | Adaptation | Plain (ms) | Plain, tuned | Job | Ratio | Ratio to tuned |")
    print("| --- | --- |" + " ---: |" * 5)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_imagenet_c(Path("images"), image_count)
        for network in networks:
            adaptations = ["none", *["batchnorm"] * (network != "vit"), "tent"]
            for adaptation, job_seconds in measure_jobs(
                NETWORKS[network], adaptations, threads
            ).items():
                plain_command = (
                    "benchmarks.plain_adaptation",
                    NETWORKS[network],
                    adaptation,
                    "images/fog/3",
                )
                plain, tuned = (
                    float(run_module(threads, *plain_command, *x)) for x in ([], ["--tuned"])
                )
                times = " | ".join(f"{1000 * x:.3g}" for x in (plain, tuned, job_seconds))
                ratios = " | ".join(f"{x / job_seconds:.1f}x" for x in (plain, tuned))
                print(f"| {network} | {adaptation} | {times} | {ratios} |", flush=True)
