"""Measure how much of the gap between Vanilla and the oracle closes without target labels.

    python -m benchmarks.corruptions GTSRB DIRECTORY
    python -m benchmarks.corruptions GTSRB DIRECTORY --kinds development set-aside

GTSRB contains `{train,test}/<class>/`, with training files named `<track>_<frame>`. DIRECTORY
caches the images and models, so a second command can resume the first or run concurrently.
`albumentations` generates the development corruption types, on whose validation images the
hyperparameters were tuned, and the set-aside types, which were not used for tuning.
"""

import argparse
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from weatherproof.config.loading import load_config
from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import remove_labels
from weatherproof.data.synthetic import imagenet_c
from weatherproof.data.tensors import DeviceImages, convert_to_tensor
from weatherproof.evaluation.inference import predict_logits
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.models.weights import TrainedClassifier, load_classifier
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.pipeline.plan.variations import make_judge_settings
from weatherproof.registry import build_component, get_entry
from weatherproof.registry.entries import TrainingMethod, VariationModel
from weatherproof.runtime.files import read_json, write_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.machine import choose_engine, prepare_process
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import RunSettings
from weatherproof.training.loop import train_classifier
from weatherproof.training.step import Trainer
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.weights import load_variation, save_variation

CONFIG = {
    "resnet": {"width": 16},
    "training": {
        "epochs": 10,
        "optimiser": "adamw",
        "rate": 0.006,
        "weight_decay": 0.05,
        "schedule": "one-cycle",
    },
}
IMAGE_SIZE = 32
MIN_ACCURACY_DROP = 20  # the points of validation accuracy that Vanilla must lose
# fmt: off
KNOWN = [
    "gaussian-noise", "shot-noise", "impulse-noise", "defocus-blur", "glass-blur", "motion-blur",
    "zoom-blur", "snow", "frost", "fog", "brightness", "contrast", "elastic-transform", "pixelate",
    "jpeg-compression",
]
# An albumentations class, and its arguments at a strength from 0.2 to 1.
Transforms = dict[str, tuple[str, Callable[[float], dict[str, Any]]]]
DEVELOPMENT: Transforms = {
    "chromatic-aberration": ("ChromaticAberration", lambda s: {
        "primary_distortion_limit": (s, 2 * s), "secondary_distortion_limit": (s, 2 * s)}),
    "coarse-dropout": ("CoarseDropout", lambda s: {
        "num_holes_range": (round(5 * s), round(15 * s))}),
    "emboss": ("Emboss", lambda s: {"alpha": (0.8 * s, s), "strength": (s, 2 * s)}),
    "plasma-shadow": ("PlasmaShadow", lambda s: {"shadow_intensity_range": (0.8 * s, s)}),
    "solarize": ("Solarize", lambda s: {"threshold_range": (1 - 0.9 * s, 1.1 - 0.9 * s)}),
    "superpixels": ("Superpixels", lambda s: {"p_replace": (0.8 * s, s)}),
}
HELD_OUT: Transforms = {
    "dead-lines": ("XYMasking", lambda s: {
        "num_masks_x": (1, round(5 * s)), "num_masks_y": (1, round(5 * s)),
        "mask_x_length": (1, 2), "mask_y_length": (1, 2)}),
    "erosion": ("Morphological", lambda s: {
        "scale": (round(1 + 5 * s),) * 2, "operation": "erosion"}),
    "fisheye": ("OpticalDistortion", lambda s: {"distort_limit": (0.8 * s, s), "mode": "fisheye"}),
    "posterize": ("Posterize", lambda s: {"num_bits": round(6 - 5 * s)}),
    "ringing": ("RingingOvershoot", lambda s: {"cutoff": (1.9 - 1.4 * s, 2.1 - 1.4 * s)}),
    "sun-flare": ("RandomSunFlare", lambda s: {
        "src_radius": round(20 + 30 * s), "method": "physics_based"}),
}
# fmt: on
GROUPS = {"known": KNOWN, "development": DEVELOPMENT, "set-aside": HELD_OUT}


def read_images(directory: Path) -> ImageSet:
    files = sorted(directory.glob("*/*.*"))
    classes, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    images = [Image.open(file).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)) for file in files]
    names = np.array([f"{file.parent.name}/{file.stem}" for file in files])
    return ImageSet(images=np.array(images), labels=labels, names=names, classes=classes)


def split_by_track(images: ImageSet) -> tuple[ImageSet, ImageSet, ImageSet]:
    """Return the clean, the site's and the validation photographs. No sign is in two of them."""
    track_groups = np.array([int(Path(name).name.partition("_")[0]) % 7 for name in images.names])
    clean, site, validation = (np.isin(track_groups, part) for part in ([0, 2, 4], [1, 3, 5], [6]))
    return images[clean], images[site], images[validation]


def corrupt_images(images: ImageSet, corruption: str, severity: int) -> ImageSet:
    if corruption in KNOWN:
        generated = imagenet_c.apply_corruption(images, Condition("test", corruption, severity))
        return replace(images, images=generated.images[:])
    import albumentations

    name, arguments = (DEVELOPMENT | HELD_OUT)[corruption]
    transform = getattr(albumentations, name)(p=1, **arguments(severity / 5))
    transform.set_random_seed(zlib.crc32(f"{corruption} {images.names[0]}".encode()))
    return replace(images, images=np.stack([transform(image=x)["image"] for x in images.images[:]]))


class Benchmark:
    """Creates each image set and model once, and caches it in `directory`."""

    def __init__(self, gtsrb: Path, directory: Path) -> None:
        self.gtsrb, self.directory, self.config = gtsrb, directory, load_config(CONFIG)
        self.engine = choose_engine(self.config.compute)
        directory.mkdir(parents=True, exist_ok=True)
        self.create_if_missing("test.npz", self._write_splits)
        self.clean = ImageSet.load(directory / "clean.npz")

    def create_if_missing(self, name: str, write_file: Callable[[Path], None]) -> Path:
        with hold_lock(self.directory / f".{name}.lock"):
            if not (file := self.directory / name).exists():
                write_file(file)
        return file

    def _write_splits(self, _: Path) -> None:
        parts = (
            *split_by_track(read_images(self.gtsrb / "train")),
            read_images(self.gtsrb / "test"),
        )
        for name, images in zip(("clean", "site", "validation", "test"), parts, strict=True):
            images.save(self.directory / f"{name}.npz")

    def get_images(self, part: str, corruption: str) -> ImageSet:
        def write_images(file: Path) -> None:
            clean = ImageSet.load(self.directory / f"{part}.npz")
            corrupt_images(clean, corruption, self.get_severity(corruption)).save(file)

        return ImageSet.load(self.create_if_missing(f"{part}-{corruption}.npz", write_images))

    def get_severity(self, corruption: str) -> int:
        """Return the lowest severity that lowers Vanilla's accuracy by MIN_ACCURACY_DROP, or 5."""

        def choose_severity(file: Path) -> None:
            network = self.get_network("vanilla", corruption, 0)
            images = self.directory / "validation.npz"
            clean = ImageSet.load(images)
            threshold = score_network(network, clean)["accuracy"] - MIN_ACCURACY_DROP
            severities = (
                s
                for s in range(1, 5)
                if score_network(network, corrupt_images(clean, corruption, s))["accuracy"]
                <= threshold
            )
            write_json(file, next(severities, 5))

        return int(
            read_json(self.create_if_missing(f"severity-{corruption}.json", choose_severity))
        )

    def get_trained_network(self, name: str, settings: RunSettings, corruption: str) -> nn.Module:
        def train_network(file: Path) -> None:
            method = get_entry(TrainingMethod, settings.method.name)
            model = (
                load_variation(self.get_variation_path(corruption))
                if method.trains_on == "variation"
                else None
            )
            site = None if method.trains_on == "clean" else self.get_images("site", corruption)
            trainer = Trainer(settings, self.engine, self.clean, model, site)
            with tempfile.TemporaryDirectory() as temporary_directory:
                train_classifier(trainer, settings, Path(temporary_directory), 60)
            classes = self.clean.classes.tolist()
            TrainedClassifier(trainer.network, classes, Framing(IMAGE_SIZE), settings.seed).save(
                file, settings.classifier
            )

        return load_classifier(
            self.create_if_missing(f"{name}.safetensors", train_network)
        ).network.to(self.engine.device)

    def get_variation_path(self, corruption: str) -> Path:
        def fit_variation(file: Path) -> None:
            judge = make_judge_settings(self.config, len(self.clean), thumbnails=True)
            reference = self.get_trained_network("judge", judge, corruption)
            spec = self.config.make_spec(get_entry(VariationModel, "auto"))
            sets = (self.clean, remove_labels(self.get_images("site", corruption)))
            clean, site = (DeviceImages(images, self.engine.device) for images in sets)
            torch.manual_seed(0)
            model = build_component(VariationModel, spec).to(self.engine.device)
            start_time = time.process_time()
            model.fit(FitContext(clean, site, reference, self.engine))
            write_json(file.with_suffix(".json"), time.process_time() - start_time)
            save_variation(file, model, spec)

        return self.create_if_missing(f"auto-{corruption}.safetensors", fit_variation)

    def get_network(self, method: str, corruption: str, seed: int) -> nn.Module:
        name = f"{method}-{seed}" if method == "vanilla" else f"{method}-{corruption}-{seed}"
        return self.get_trained_network(
            name, get_run_settings(self.config, "resnet", method, seed), corruption
        )


def score_network(network: nn.Module, images: ImageSet) -> dict[str, float]:
    return Outcomes.from_logits(
        predict_logits(network, images.images), images.labels
    ).compute_scores(15)


@torch.no_grad()
def describe_variation(benchmark: Benchmark, corruption: str) -> dict[str, Any]:
    """Describe `auto`'s fit. The oracle's accuracy measures whether it preserves labels."""
    model = load_variation(benchmark.get_variation_path(corruption))
    oracle = benchmark.get_network("oracle", corruption, 0)
    clean, device = ImageSet.load(benchmark.directory / "validation.npz"), benchmark.engine.device
    torch.manual_seed(0)
    z, noise = model.to(device).draw(images := convert_to_tensor(clean.images, device))
    generated, other, corners = (
        model.decode(images, x, noise) for x in (z, z.roll(1, 0), z.sign())
    )

    def compute_accuracy(images: torch.Tensor) -> float:
        return 100 * float(np.mean(oracle(images).argmax(1).cpu().numpy() == clean.labels))

    return {
        "kind": corruption,
        "severity": benchmark.get_severity(corruption),
        "seconds": read_json(benchmark.directory / f"auto-{corruption}.json"),
        "z response": 255 * float((generated - other).abs().mean()),
        "oracle on real": score_network(oracle, benchmark.get_images("validation", corruption))[
            "accuracy"
        ],
        "on generated": compute_accuracy(generated),
        "on corners": compute_accuracy(corners),
        "description": f"{model.description}. {model.warning or ''}",
    }


def summarise_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the percentage of the summed gap that each method closes, and its minimum gain."""
    accuracy = scores.pivot_table("accuracy", "kind", "method")
    gain = accuracy.sub(accuracy["vanilla"], axis=0)
    closed = 100 * gain.sum() / gain["oracle"].sum()
    means = scores.groupby("method")[["accuracy", "ece"]].mean()
    return means.assign(gap_closed=closed, least_gain=gain.min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gtsrb", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["known"], help=f"of {[*GROUPS]}, or names")
    parser.add_argument("--methods", nargs="+", default=["mda-self-training"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    arguments = parser.parse_args()
    prepare_process()
    benchmark = Benchmark(arguments.gtsrb, arguments.directory)
    corruptions = [
        corruption for name in arguments.kinds for corruption in GROUPS.get(name, [name])
    ]
    rows = []
    for seed, corruption, method in product(
        arguments.seeds, corruptions, ["vanilla", *arguments.methods, "oracle"]
    ):
        metrics = score_network(
            benchmark.get_network(method, corruption, seed),
            benchmark.get_images(arguments.split, corruption),
        )
        rows.append({"kind": corruption, "method": method, "seed": seed, **metrics})
        print(f"{corruption}, {method}, seed {seed}: {metrics['accuracy']:.1f}", flush=True)
    scores = pd.DataFrame(rows)
    table = scores.pivot_table(["accuracy", "ece"], "kind", "method", sort=False)
    print(table.round(1).to_string(), summarise_scores(scores).round(1).to_string(), sep="\n\n")
    if any(get_entry(TrainingMethod, name).trains_on == "variation" for name in arguments.methods):
        print(
            pd.DataFrame([describe_variation(benchmark, corruption) for corruption in corruptions])
            .round(1)
            .to_string()
        )


if __name__ == "__main__":
    main()
