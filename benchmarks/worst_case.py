"""Compare searches over `auto`'s z on a corruption that varies between images.

    python -m benchmarks.worst_case GTSRB DIRECTORY

The arguments are those of benchmarks.corruptions. The worst case is accuracy on clean test images
under MRAT's search of the variation model.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
import torch

from benchmarks.corruptions import CONFIG, Benchmark, score_network
from benchmarks.search import IMAGE_COUNT, evaluate_attack
from weatherproof.config.loading import load_config, merge_configs
from weatherproof.data.image_set import ImageSet
from weatherproof.data.tensors import DeviceImages
from weatherproof.methods.model_based import Search
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.runtime.machine import prepare_process
from weatherproof.training.step import Trainer
from weatherproof.variation.diagnostics import subsample_evenly
from weatherproof.variation.weights import load_variation

CORRUPTION = "motion-blur"
SHORT_TRAINING = {
    "training": {"epochs": 6},
    "search": {"samples": 5, "steps": 4, "step_size": 0.25},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gtsrb", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    prepare_process()
    benchmark = Benchmark(arguments.gtsrb, arguments.directory)
    config = load_config(merge_configs(CONFIG, SHORT_TRAINING))
    model = load_variation(benchmark.get_variation_path(CORRUPTION))
    device = benchmark.engine.device
    clean = DeviceImages(
        subsample_evenly(ImageSet.load(arguments.directory / "test.npz"), IMAGE_COUNT), device
    )
    rows = []
    for seed, method in product(arguments.seeds, ["mda", "mrt", "mat", "mat-fast"]):
        settings = get_run_settings(config, "resnet", method, seed)
        network = benchmark.get_trained_network(
            f"short-{method}-{CORRUPTION}-{seed}", settings, CORRUPTION
        )
        trainer = Trainer(settings, benchmark.engine, benchmark.clean, model)
        trainer.network.load_state_dict(network.state_dict())
        attack = Search(trainer.method.tools, 10, 1, 10, 0.1)
        worst_case_accuracy = evaluate_attack(
            trainer, attack, clean, torch.arange(len(clean), device=device)
        ).accuracy
        real_accuracy = score_network(network, benchmark.get_images("test", CORRUPTION))["accuracy"]
        rows.append({"method": method, "real": real_accuracy, "worst case": worst_case_accuracy})
        print(
            f"{method}, seed {seed}: {real_accuracy:.1f}, at worst {worst_case_accuracy:.1f}",
            flush=True,
        )
    print(pd.DataFrame(rows).groupby("method", sort=False).agg(["mean", "std"]).round(1))


if __name__ == "__main__":
    main()
