"""The loop that test-time methods are published with: float32, eager, a DataLoader over files.

python -m benchmarks.plain_adaptation NETWORK ADAPTATION DIRECTORY [--tuned]

It prints the steady seconds per image. `batchnorm` is torch's own train-mode batch norm, which is
faster than the published code's, as that also blends in a prior. `--tuned` applies the
library's allocator settings and, on a GPU, its worker count in place of four.
"""

import sys
import time

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from weatherproof.evaluation.reading import MAX_WORKER_COUNT
from weatherproof.runtime.machine import disable_malloc_trimming


def measure_seconds_per_image(
    name: str, adaptation: str, image_directory: str, worker_count: int
) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = timm.create_model(name, pretrained=True).to(device).eval().requires_grad_(False)
    norms = [
        module for module in network.modules() if isinstance(module, nn.BatchNorm2d | nn.LayerNorm)
    ]
    for norm in norms:
        norm.train(adaptation != "none").requires_grad_(adaptation == "tent")
    optimiser = torch.optim.SGD(
        [parameter for norm in norms for parameter in norm.parameters()], 2.5e-4, 0.9
    )
    data_config = timm.data.resolve_model_data_config(network)
    preprocessing = [
        transforms.ToTensor(),
        transforms.Normalize(data_config["mean"], data_config["std"]),
    ]
    images = datasets.ImageFolder(image_directory, transforms.Compose(preprocessing))
    end_times, worker_count = [], worker_count * (device == "cuda")
    for batch, labels in DataLoader(
        images, 64, True, num_workers=worker_count, pin_memory=worker_count > 0
    ):
        logits = network(batch.to(device))
        if adaptation == "tent":
            (-logits.softmax(1) * logits.log_softmax(1)).sum(1).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        (logits.argmax(1).cpu() == labels).sum().item()
        end_times.append(time.perf_counter())
    warm_up_batches = max(1, 2 * worker_count)  # the workers read that many ahead
    return (end_times[-1] - end_times[warm_up_batches - 1]) / (len(images) - 64 * warm_up_batches)


if __name__ == "__main__":
    name, adaptation, image_directory, *tuning_flags = sys.argv[1:]
    if tuning_flags:
        disable_malloc_trimming()
    print(
        measure_seconds_per_image(
            name, adaptation, image_directory, MAX_WORKER_COUNT if tuning_flags else 4
        )
    )
