"""Accuracy and CPU time of the baseline training methods on a real domain shift.

python -m benchmarks.baselines DATASET SITE

DATASET holds train/CLASS/, test/CLASS/, train-SITE/CLASS/ and test-SITE/CLASS/. All settings are
the defaults.
"""

import argparse
import logging
import statistics
import time
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import weatherproof

NETWORK, SIZE = "mobilenetv4_conv_small.e2400_r224_in1k", 96
# The control passes the target images through batch norm, as DANN and CORAL do, with no loss.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    name: (name, {}) for name in ("vanilla", "mixup", "cutmix", "randaugment", "dann", "coral")
}
CASES["control"] = ("coral", {"weight": 1e-12})


def load_images(directory: Path) -> TensorDataset:
    transform = timm.data.create_transform(SIZE, interpolation="bicubic")
    images, labels = zip(*ImageFolder(directory, transform), strict=True)
    return TensorDataset(torch.stack(images), torch.tensor(labels))


@torch.no_grad()
def measure_accuracy(network: torch.nn.Module, dataset: TensorDataset) -> float:
    images, labels = dataset.tensors
    predictions = torch.cat([network(batch).argmax(1) for batch in images.split(64)])
    return 100 * float((predictions == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("site")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    names = ["train", f"train-{arguments.site}", "test", f"test-{arguments.site}"]
    train, target, *tests = (load_images(arguments.dataset / name) for name in names)
    class_count = int(train.tensors[1].max()) + 1
    print("method, source accuracy, target accuracy, CPU seconds")
    for label, (method, options) in CASES.items():
        rows = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            network = timm.create_model(NETWORK, pretrained=True, num_classes=class_count)
            start_time = time.process_time()
            weatherproof.fit(
                network,
                train,
                method,
                target=target if method in ("dann", "coral") else None,
                normalisation=(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
                compile=False,
                **options,
            )
            seconds = time.process_time() - start_time
            rows.append([*(measure_accuracy(network, test) for test in tests), seconds])
        columns = zip(*rows, strict=True)
        cells = [f"{statistics.mean(x):.1f} ± {statistics.stdev(x):.1f}" for x in columns]
        print(label, *cells, sep=", ", flush=True)


if __name__ == "__main__":
    main()
