"""Compare the loss that mat-fast's z reaches with MDA's and MAT's; report worst-case accuracy.

Run studies/search.yaml first. Then: python -m benchmarks.search results/search
"""

import argparse
import tempfile
from pathlib import Path
from typing import cast

import pandas as pd
import torch

from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import ValidationSplit
from weatherproof.data.tensors import DeviceImages
from weatherproof.methods.base import Batch, Method
from weatherproof.methods.model_based import Search
from weatherproof.models.modes import freeze_temporarily
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.study import Plan
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import read_json
from weatherproof.runtime.machine import prepare_process
from weatherproof.schema.conditions import Condition
from weatherproof.schema.jobs import RunSettings
from weatherproof.training.loop import train_classifier
from weatherproof.training.step import Trainer
from weatherproof.variation.diagnostics import subsample_evenly
from weatherproof.variation.weights import load_variation

IMAGE_COUNT = 1024


def load_trainer(run: Job[RunSettings]) -> Trainer:
    clean = ValidationSplit(
        ImageSet.load(run.get_input_path("clean")), run.settings.validation
    ).clean
    engine = Engine(**run.read_record(run.address)["engine"])
    return Trainer(run.settings, engine, clean, load_variation(run.get_input_path("variation")))


def evaluate_attack(
    trainer: Trainer, method: Method, images: DeviceImages, image_indices: torch.Tensor
) -> pd.Series:
    """Return the frozen classifier's mean loss and accuracy on a method's counterparts."""
    scores = []
    for indices in image_indices.split(64):
        batch = Batch.from_indices(images, indices)
        with freeze_temporarily(trainer.network), trainer.engine.autocast():
            result = cast(torch.Tensor, method.counterpart(batch)).detach()
            losses = method.tools.losses(result, batch.labels)
            is_correct = trainer.classify(result).argmax(1) == batch.labels
        scores.append(pd.DataFrame({"loss": losses.cpu(), "accuracy": 100.0 * is_correct.cpu()}))
    return pd.concat(scores).mean()


def compare_search_losses(trainer: Trainer) -> dict[str, float]:
    """Return the mean loss at mat-fast's stored z, at a random z and after MAT's ascent."""
    tools = trainer.method.tools
    image_indices = torch.randperm(len(trainer.data))[: 4 * IMAGE_COUNT]
    searches = {
        "mda": Search(tools, 1, 1),
        "mat-fast": trainer.method,
        "mat": Search(tools, 0, 1, 10, 0.1),
    }
    loss = {
        name: evaluate_attack(trainer, search, trainer.data, image_indices).loss
        for name, search in searches.items()
    }
    return loss | {"gap closed": (loss["mat-fast"] - loss["mda"]) / (loss["mat"] - loss["mda"])}


def measure_worst_case_accuracy(run: Job[RunSettings], test: ImageSet) -> float:
    """Attack the finished model with the paper's strongest search, MRAT."""
    trainer = load_trainer(run)
    trainer.network.load_state_dict(load_classifier(run.directory).network.state_dict())
    images = DeviceImages(subsample_evenly(test, IMAGE_COUNT), trainer.engine.device)
    attack = Search(trainer.method.tools, 10, 1, 10, 0.1)
    return evaluate_attack(trainer, attack, images, torch.arange(len(images))).accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a finished study with overlay alone")
    study = parser.parse_args().study
    prepare_process()
    report = Job.load(study / read_json(study / ".report.json")[0])
    plan = Plan(report.settings.config)
    test, rows = plan.data[Condition("test")].output, []
    for row in (row for row in plan.runs if row.variation):
        run = plan.index.jobs[row.job]
        result = {"worst-case accuracy": measure_worst_case_accuracy(run, ImageSet.load(test))}
        # A finished run keeps no z, so the first seed is trained again.
        if (row.method, row.seed) == ("mat-fast", plan.config.seeds[0]):
            trainer = load_trainer(run)
            with tempfile.TemporaryDirectory() as directory:
                train_classifier(trainer, run.settings, Path(directory), 60)
            result |= compare_search_losses(trainer)
        rows.append({"trained with": row.method, "seed": row.seed, **result})
    print(pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="%.3f"))


if __name__ == "__main__":
    main()
