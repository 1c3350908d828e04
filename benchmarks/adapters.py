"""Error, ECE and CPU time of every adapter, on a batch-norm and a layer-norm network.

python -m benchmarks.adapters OUTPUT [--gtsrb DIRECTORY] [--sites DIRECTORY ...]

`--gtsrb` has train/ and test/ in class directories, and its test images get synthetic corruptions.
Each of `--sites` is named SITE, and has train/ and test-SITE/. Trained networks and finished rows
are kept in OUTPUT, so the same command resumes. `--holdout` scores other corruptions of training
images, and train-SITE/, on which a default may be chosen.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

from weatherproof import adapt, fit, predict_dataset, prepare_adapter
from weatherproof.data.image_set import ImageSet
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.torch_dataset import wrap_dataset
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.models.layers import find_batch_norms
from weatherproof.models.resnet import ResNet
from weatherproof.runtime.machine import prepare_process
from weatherproof.schema.conditions import Condition

ADAPTERS = ["none", "batchnorm", "tent", "eata", "sar", "roid"]
ADAPTERS += ["cmf", "zerosiam", "spa", "neo", "lame"]
CORRUPTIONS = ["snow", "noise", "lens-blur", "shadow"]
HOLDOUT_CORRUPTIONS = ["rain", "dirty-lens"]
SEVERITY, IMAGES_PER_CORRUPTION, IMAGES_PER_SITE = 4, 2560, 384
STREAMS = ["reset", "continual", "mixed", "sorted", "single"]  # `single` is `reset` at a batch of 1
SINGLE_IMAGE_COUNTS = {"signs": 320, "sites": 96}  # of each condition
SITE_NETWORKS = {"batch-norm": "test_resnet.r160_in1k", "layer-norm": "convnext_atto.d2_in1k"}
SITE_IMAGE_SIZE = 96


class Problem(NamedTuple):
    group: str  # the table's rows average over a group's problems
    name: str
    norm: str
    network: nn.Module
    clean: ImageSet
    conditions: dict[str, ImageSet]


def load_images(directory: Path, transform: Any = None) -> ImageSet:
    images = wrap_dataset(ImageFolder(directory, transform))
    return ImageSet(images.images[:], images.labels, images.names, images.classes)


def sample_images(images: ImageSet, count: int) -> ImageSet:
    return images[np.sort(np.random.default_rng(0).permutation(len(images))[:count])]


def load_or_train(
    path: Path, build_network: Callable[[], nn.Module], clean: ImageSet, **settings: Any
) -> nn.Module:
    torch.manual_seed(0)
    network = build_network()
    if not path.exists():
        fit(network, clean, device="cpu", compile=False, **settings)
        save_file(network.state_dict(), path)
    network.load_state_dict(load_file(path))
    return network.eval()


def build_sign_network(norm: str, class_count: int) -> nn.Module:
    """Return the built-in `resnet` at width 16, with either kind of norm layer."""
    network = ResNet(class_count, 32, 16)
    for stage in list(network.modules()) if norm == "layer-norm" else []:
        for name, layer in stage.named_children():
            if isinstance(layer, nn.BatchNorm2d):
                setattr(stage, name, timm.layers.LayerNorm2d(layer.num_features))
    return network


def iterate_sign_problems(directory: Path, output: Path, is_holdout: bool) -> Iterator[Problem]:
    clean = load_images(directory / "train")
    images = clean if is_holdout else load_images(directory / "test")
    images = sample_images(images, IMAGES_PER_CORRUPTION)
    conditions = {
        name: apply_corruption(images, Condition("test", name, SEVERITY))
        for name in (HOLDOUT_CORRUPTIONS if is_holdout else CORRUPTIONS)
    }
    recipe = {"epochs": 8, "optimiser": "adamw", "rate": 0.005, "schedule": "one-cycle"}
    for norm in SITE_NETWORKS:
        build_network = partial(build_sign_network, norm, len(clean.classes))
        path = output / f"signs-{norm}.safetensors"
        network = load_or_train(path, build_network, clean, **recipe)
        yield Problem("signs", "signs", norm, network, clean, conditions)


def iterate_site_problems(directory: Path, output: Path, is_holdout: bool) -> Iterator[Problem]:
    """These are plain timm networks on normalised images, as in a user's script."""
    site = directory.name
    target = directory / f"{'train' if is_holdout else 'test'}-{site}"
    if not any(target.glob("*/")):
        print(f"{target} has no class directories, so it is skipped.")
        return
    framing = [transforms.Resize(SITE_IMAGE_SIZE), transforms.CenterCrop(SITE_IMAGE_SIZE)]
    for norm, name in SITE_NETWORKS.items():
        config: Any = timm.get_pretrained_cfg(name)
        normalise = transforms.Normalize(config.mean, config.std)
        transform = transforms.Compose([*framing, transforms.ToTensor(), normalise])
        clean = ImageFolder(directory / "train", transform)
        build_network = partial(timm.create_model, name, True, num_classes=len(clean.classes))
        path = output / f"{site}-{norm}.safetensors"
        network = load_or_train(path, build_network, clean, pretrained=True)
        network.to(memory_format=torch.channels_last)
        images = sample_images(load_images(target, transform), IMAGES_PER_SITE)
        yield Problem("sites", site, norm, network, clean, {site: images})


def measure_adapter(
    problem: Problem, method: str, stream: str, **options: Any
) -> dict[str, float] | None:
    """Return the mean error and ECE of the conditions, or None if `method` does not apply."""
    if method == "batchnorm" and not find_batch_norms(problem.network):
        return None
    conditions, batch_size = problem.conditions, 1 if stream == "single" else 64
    if stream == "single":
        count = SINGLE_IMAGE_COUNTS[problem.group]
        conditions = {key: sample_images(images, count) for key, images in conditions.items()}
    model: Any = problem.network if method == "none" else adapt(problem.network, method, **options)
    if method == "eata":
        prepare_adapter(model, problem.clean, batch_size, max_image_count=4 * batch_size)
    start_time = time.process_time()
    order = "reset" if stream == "single" else stream
    logits, labels = predict_dataset(model, conditions, batch_size, stream=order)
    milliseconds = 1000 * (time.process_time() - start_time) / len(labels)
    parts = zip(*(np.split(array, len(conditions)) for array in (logits, labels)), strict=True)
    scores = pd.DataFrame(Outcomes.from_logits(*part).compute_scores(15) for part in parts).mean()
    return {"error": 100 - scores.accuracy, "ece": scores.ece, "ms": milliseconds}


def print_tables(rows: pd.DataFrame) -> None:
    """Print error / ECE under each stream, then milliseconds per image at batches of 64 and 1."""
    for (group, norm), part in rows.groupby(["group", "norm"], sort=False):
        means = part.groupby(["adapter", "stream"])[["error", "ece", "ms"]].mean()
        streams = [stream for stream in STREAMS if stream in set(part.stream)]
        timed = [stream for stream in ("reset", "single") if stream in streams]
        header = [f"{group}, {norm}", *streams, *(f"ms, {stream}" for stream in timed)]
        print("\n|", " | ".join(header), "|\n| --- |" + " ---: |" * (len(header) - 1))
        for adapter in (name for name in ADAPTERS if name in set(part.adapter)):
            scores = means.loc[adapter].reindex(streams)
            cells = [f"{score.error:.1f} / {score.ece:.0f}" for score in scores.itertuples()]
            cells += [f"{scores.ms[stream]:.1f}" for stream in timed]
            print(f"| `{adapter}` |", " | ".join(cells), "|")


def run_benchmark(arguments: argparse.Namespace) -> None:
    prepare_process()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / ("holdout.jsonl" if arguments.holdout else "test.jsonl")
    path.touch()
    rows = list(map(json.loads, path.read_text().splitlines()))
    sources = [(iterate_sign_problems, arguments.gtsrb)] if arguments.gtsrb else []
    sources += [(iterate_site_problems, directory) for directory in arguments.sites]
    for iterate_problems, directory in sources:
        for problem in iterate_problems(directory, arguments.output, arguments.holdout):
            for stream in arguments.streams:
                if stream in ("continual", "mixed") and len(problem.conditions) == 1:
                    continue
                for method in arguments.adapters:
                    key = {"group": problem.group, "name": problem.name, "norm": problem.norm}
                    key |= {"adapter": method, "stream": stream}
                    is_done = any(key.items() <= row.items() for row in rows)
                    if not is_done and (scores := measure_adapter(problem, method, stream)):
                        rows.append(key | scores)
                        with path.open("a") as file:
                            print(json.dumps(rows[-1]), file=file)
    print_tables(pd.DataFrame(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--gtsrb", type=Path)
    parser.add_argument("--sites", type=Path, nargs="+", default=[])
    parser.add_argument("--adapters", nargs="+", choices=ADAPTERS, default=ADAPTERS)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=STREAMS)
    parser.add_argument("--holdout", action="store_true")
    run_benchmark(parser.parse_args())
