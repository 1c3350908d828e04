"""Time an epoch of fine-tuning ResNet-18 at 224 pixels against a plain float32 DataLoader loop, on
synthetic JPEG files of 500 x 375. Run as a module, this is the plain loop."""

import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.pretrained import run_jobs, run_module
from weatherproof.config.loading import load_config
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.pipeline.plan.study import Plan

NETWORK, BATCH_SIZE = "resnet18.tv_in1k", 32
IMAGE_COUNT = 2800 if torch.cuda.is_available() else 280


def time_plain_epoch(directory: str) -> float:
    """Return the seconds of the second epoch. On a CPU, workers would take the model's cores."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    preprocessing = [
        transforms.RandomResizedCrop(224, (0.5, 1)),
        transforms.ColorJitter(0.3, 0.3, 0.3),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    images = datasets.ImageFolder(directory, transforms.Compose(preprocessing))
    worker_count = 4 * (device == "cuda")
    loader = DataLoader(
        images,
        BATCH_SIZE,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )
    network = timm.create_model(NETWORK, pretrained=True, num_classes=14).to(device)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4)
    for _ in range(2):
        start_time = time.perf_counter()
        for batch, labels in loader:
            loss = F.cross_entropy(network(batch.to(device)), labels.to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()
    return time.perf_counter() - start_time


def print_report(threads: int) -> None:
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for split, count in (("train", IMAGE_COUNT), ("test", 14)):
            signs = draw_signs(split, count, 224, 0)
            for index, label in enumerate(signs.labels):
                (directory := Path("images", split, str(label))).mkdir(parents=True, exist_ok=True)
                Image.fromarray(signs.images[index]).resize((500, 375)).save(
                    directory / f"{index}.jpg"
                )
        settings = {
            "dataset": {"kind": "folder", "path": "images"},
            "classifiers": f"timm/{NETWORK}",
            "methods": "vanilla",
            "seeds": 0,
            "training": {"epochs": 2},
        }
        plan = Plan(load_config(settings))
        (job,) = plan.list_stage_jobs("runs")
        run_jobs(plan, plan.index.list_pending([job]), threads)
        job_seconds = job.read_record(job.address)["history"][-1]["seconds"]
        plain = float(run_module(threads, "benchmarks.fine_tuning", "images/train"))
    print("\n| Fine-tuning, per image | Plain (ms) | Job (ms) | Ratio |\n| --- |" + " ---: |" * 3)
    print(
        f"| resnet18 | {1000 * plain / IMAGE_COUNT:.3g} | {1000 * job_seconds / IMAGE_COUNT:.3g} "
        f"| {plain / job_seconds:.1f}x |"
    )


if __name__ == "__main__":
    print(time_plain_epoch(sys.argv[1]))
