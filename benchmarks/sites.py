"""The site study on a real domain shift, and its adaptation at harder variants of that site.

python -m benchmarks.sites DATASET SITE [--site-images N ...]

DATASET is a directory with train/, train-SITE/ and test-SITE/. The study runs in results/SITE/, on
a copy in which train-SITE/ is flattened. The variants reuse its stored features, so their generated
images are still those of the whole site.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from weatherproof.data.image_set import UNLABELLED
from weatherproof.data.split import ValidationSplit
from weatherproof.pipeline.job import Job
from weatherproof.probes.adaptation import fit_adapted_probe
from weatherproof.probes.backbone import POOLING_WEIGHTS
from weatherproof.probes.linear import Samples, fit_linear_probe
from weatherproof.probes.logistic import Head
from weatherproof.probes.storage import load_features

DRAW_COUNT = 3  # of each variant
TAIL_RATIO = 20  # of the commonest class's keep rate to the rarest one's


class Problem(NamedTuple):
    source: Samples
    generated: Tensor | None
    site: Samples  # with the labels that adaptation may see
    test: Samples
    class_weights: Tensor | None = None  # of the test images, to match the site's proportions


def run_study(dataset: Path, site: str) -> None:
    copy = Path("results", f".{site}-images")
    if not copy.exists():
        shutil.copytree(dataset, copy)
        for file in list(copy.glob(f"train-{site}/*/*")):
            file.rename(file.parents[1] / file.name)
        for directory in list(copy.glob(f"train-{site}/*/")):
            directory.rmdir()
    settings = [f"study={site}", f"dataset={{path: {copy}}}", f"corruptions=[{site}]"]
    command = ["-m", "snakemake", "--cores", "all", "--configfile", "studies/site.yaml"]
    subprocess.run([sys.executable, *command, "--config", *settings], check=True)


def select_rows(samples: Samples, rows: Tensor) -> Samples:
    return Samples(samples.features[rows], samples.labels[rows])


def hide_labels(samples: Samples) -> Samples:
    return samples._replace(labels=torch.full_like(samples.labels, UNLABELLED))


def fit_heads(problem: Problem) -> tuple[Head, Head]:
    """Return the linear probe and the adapted probe."""
    arguments = int(problem.source.labels.max()) + 1, POOLING_WEIGHTS
    adapted = fit_adapted_probe(problem.source, problem.site, *arguments, problem.generated)
    return fit_linear_probe(problem.source, *arguments), adapted


def measure_accuracy(head: Head, problem: Problem) -> float:
    features, labels = problem.test
    weights = torch.ones(len(labels))
    if problem.class_weights is not None:
        weights = problem.class_weights[labels]
    return 100 * float((weights * (head(features).argmax(1) == labels)).sum() / weights.sum())


def load_problem(dataset: Path, site: str, choice: dict[str, str]) -> tuple[Problem, Samples]:
    """Return the study's problem with the site's labels, and the clean images that it scored."""
    job = Job.load(Path("results", site, choice["run"]))
    fraction, features = job.settings.validation, job.study_directory / "features"
    source, generated = (
        Samples.from_sets(ValidationSplit(load_features(job.get_input_path(role)), fraction).clean)
        for role in ("clean", "generated")
    )
    stored = {Job.load(x.parent).settings.condition: x for x in features.glob("*/features.npz")}
    by_name = {str(condition): file for condition, file in stored.items()}
    test = Samples.from_sets(load_features(by_name[f"test-{site}"]))
    clean = Samples.from_sets(load_features(by_name.get("test") or by_name["validation"]))
    images = load_features(job.get_input_path("corrupted"))
    problem = Problem(source, generated.features, Samples.from_sets(images), test)
    classes = {x.stem: x.parent.name for x in dataset.glob(f"train-{site}/*/*")}
    if classes:
        labels = torch.tensor([[*images.classes].index(classes[name]) for name in images.names])
    else:  # a site without labels is divided by the adapted probe's predictions
        labels = fit_heads(problem)[1](problem.site.features).argmax(1)
    return problem._replace(site=problem.site._replace(labels=labels)), clean


def draw_variants(problem: Problem, clean: Samples) -> Iterator[tuple[str, Problem]]:
    source, generated, site, test, _ = problem
    class_count = int(source.labels.max()) + 1
    ranks = torch.randperm(class_count)
    for name, rates in {
        "2 classes": (ranks < 2).float(),
        "Long tail": TAIL_RATIO ** (-ranks / (class_count - 1)),
    }.items():
        kept = select_rows(site, torch.rand(len(site.labels)) < rates[site.labels])
        yield name, problem._replace(site=hide_labels(kept), class_weights=rates)

    relabelled = ranks.where(ranks < (class_count + 1) // 2, UNLABELLED)
    known_source, known_test = (
        select_rows(x._replace(labels=relabelled[x.labels]), relabelled[x.labels] >= 0)
        for x in (source, test)
    )
    assert generated is not None
    known_generated = generated[relabelled[source.labels] >= 0]
    yield (
        "Half unknown classes",
        Problem(known_source, known_generated, hide_labels(site), known_test),
    )

    few = select_rows(site, torch.randperm(len(site.labels))[:30])
    yield "30 images", problem._replace(site=hide_labels(few))

    is_site = torch.rand(len(source.labels)) < 1 / 3
    unshifted = hide_labels(select_rows(source, is_site))
    yield "No shift", Problem(select_rows(source, ~is_site), None, unshifted, clean)

    labels = hide_labels(site).labels
    for label in range(class_count):
        rows = (site.labels == label).nonzero()[:, 0]
        labels[rows[torch.randperm(len(rows))[:3]]] = label
    yield "3 labels a class", problem._replace(site=site._replace(labels=labels))


def print_fit_cost(problem: Problem, image_count: int) -> None:
    """Time the adaptation to `image_count` noisy copies of the site's features."""
    site = select_rows(problem.site, torch.randint(len(problem.site.labels), [image_count]))
    site.features.add_(0.3 * site.features.std(0) * torch.randn_like(site.features))
    start_time = time.process_time()
    fit_heads(problem._replace(site=hide_labels(site)))
    seconds = time.process_time() - start_time
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{image_count:,} site images: {seconds:.0f} s, peak memory {peak_gb:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("site")
    parser.add_argument("--site-images", type=int, nargs="+", help="time a fit at these sizes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the problems are too small for more
    run_study(arguments.dataset, arguments.site)
    study = Path("results", arguments.site)
    choice = json.loads((study / "best/choice.json").read_text())
    metrics = pd.read_csv(study / "tables/metrics.csv")
    at_site = metrics[metrics.severity.isna()]
    at_site = at_site.assign(is_best=at_site.run == choice["run"])
    print(
        at_site[["variant", "seed", "accuracy", "ece", "is_best"]].round(1).to_string(index=False)
    )

    problem, clean = load_problem(arguments.dataset, arguments.site, choice)
    if arguments.site_images:
        for image_count in sorted(arguments.site_images):
            print_fit_cost(problem, image_count)
        return
    scores = defaultdict(list)
    for seed in range(DRAW_COUNT):
        torch.manual_seed(seed)
        for name, variant in draw_variants(problem, clean):
            scores[name].append([measure_accuracy(x, variant) for x in fit_heads(variant)])
    print("| Variant | Linear probe | Adapted | Gain in each draw |\n| --- |" + " ---: |" * 3)
    for name, pairs in scores.items():
        probe, adapted = torch.tensor(pairs).T
        gains = " ".join(f"{x:+.1f}" for x in adapted - probe)
        print(f"| {name} | {probe.mean():.1f} | {adapted.mean():.1f} | {gains} |")


if __name__ == "__main__":
    main()
