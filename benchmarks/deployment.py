"""`monitor`, `suggest` and abstention on real domain shifts, after `benchmarks.sites` has run.

python -m benchmarks.deployment DATASET SITE [DATASET SITE ...]

It scores the study's `best/` and its linear probe, from stored features. Those of corrupted test
images are computed once, and kept in results/.monitoring/.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks.sites import Problem, fit_heads, hide_labels, load_problem, select_rows
from weatherproof import load_classifier
from weatherproof.data.image_set import ImageSet
from weatherproof.data.synthetic.imagenet_c import apply_corruption
from weatherproof.deployment.monitoring import assess_batches
from weatherproof.deployment.suggestion import Candidates, choose_images
from weatherproof.evaluation.abstention import RiskCoverage, round_confidence
from weatherproof.evaluation.inference import predict_logits
from weatherproof.evaluation.reference import Embedder, Embedding, Reference
from weatherproof.models.weights import TrainedClassifier
from weatherproof.pipeline.job import Job
from weatherproof.probes.linear import Samples
from weatherproof.probes.logistic import Head
from weatherproof.probes.storage import HEAD_FILE
from weatherproof.schema.conditions import Condition

type Row = dict[str, Any]

BATCH_SIZE, BATCH_COUNT = 200, 20  # a smaller set gives batches of four fifths of its images
LABEL_COUNT, DRAW_COUNT = 30, 5
TARGET_ERROR = 5
# None of these was used to set the constants of `monitor`.
CORRUPTIONS = {
    "site": {
        "gaussian-noise": 3,
        "motion-blur": 4,
        "snow": 4,
        "contrast": 5,
        "jpeg-compression": 4,
    },
    "source": {"shot-noise": 4, "defocus-blur": 4, "frost": 4, "pixelate": 5},
}


def load_corrupted(site: str, trained: TrainedClassifier) -> Iterator[tuple[str, str, Samples]]:
    """Yield the domain, the name and the features of each corrupted test set."""
    files = Path("results", site, "data").glob("*/images.npz")
    by_name = {str(Job.load(file.parent).settings.condition): file for file in files}
    tests = {
        "site": by_name[f"test-{site}"],
        "source": by_name.get("test") or by_name["validation"],
    }
    for domain, severities in CORRUPTIONS.items():
        images = ImageSet.load(tests[domain]).take_subset(BATCH_SIZE)
        for name, severity in severities.items():
            path = Path("results/.monitoring", site, f"{domain}-{name}-{severity}.npy")
            if not path.exists():
                corrupted = apply_corruption(images, Condition("test", name, severity))
                outputs = predict_logits(Embedder(trained.network), corrupted.images)
                path.parent.mkdir(parents=True, exist_ok=True)
                np.save(path, outputs[:, len(trained.classes) :])
            yield domain, name, Samples(torch.tensor(np.load(path)), torch.tensor(images.labels))


def draw_batch(samples: Samples) -> Samples:
    row_count = len(samples.labels)
    return select_rows(samples, torch.randperm(row_count)[: min(BATCH_SIZE, 4 * row_count // 5)])


def measure_accuracy(head: Head, samples: Samples) -> float:
    return 100 * float((head(samples.features).argmax(1) == samples.labels).float().mean())


def load_head(run: Path) -> Head:
    with np.load(run / HEAD_FILE) as stored:
        return Head(torch.tensor(stored["weight"]), torch.tensor(stored["bias"]))


def check_monitoring(site: str, run: Path, tests: dict[str, Samples], own: str) -> Iterator[Row]:
    """Assess batches with the probe in `run`, which was made for the domain `own`."""
    trained, head = load_classifier(run), load_head(run)
    reference = Reference.decode(str(trained.reference))
    batches = [("unshifted", own, "", draw_batch(tests[own])) for _ in range(BATCH_COUNT)]
    for _ in range(DRAW_COUNT):
        is_kept = torch.randperm(len(head.bias))[tests[own].labels] < 2
        batches.append(("2 classes", own, "", select_rows(tests[own], is_kept)))
    batches += [("shifted", *corrupted) for corrupted in load_corrupted(site, trained)]
    if own == "source":
        batches.append(("shifted", "site", "real", draw_batch(tests["site"])))
    for kind, domain, name, batch in batches:
        embedding = Embedding(head(batch.features), batch.features)
        result = assess_batches(reference, [embedding], len(batch.labels), trained.classes)
        accuracy = measure_accuracy(head, batch)
        yield {
            "site": site,
            "model": "best" if own == "site" else "linear probe",
            "kind": kind,
            "images": f"{domain} {name}",
            "loss": measure_accuracy(head, tests[own]) - accuracy,
            "accuracy": accuracy,
            "estimate": result.estimated_accuracy,
            "confidence": 100 * float(embedding.logits.softmax(1).amax(1).mean()),
            "shifted": bool(result.shifted),
            "mix_changed": result.class_mix_changed,
        }


def compare_labelling(problem: Problem, has_labels: bool) -> Row:
    """Label images among a random four fifths of the site's. If their true labels are unknown,
    half of the test images join them as the only candidates, and are not scored."""
    site, test, first_candidate = problem.site, problem.test, 0
    site = select_rows(site, torch.randperm(len(site.labels))[: 4 * len(site.labels) // 5])
    if not has_labels:
        pool, test = (select_rows(test, rows) for rows in torch.randperm(len(test.labels)).chunk(2))
        first_candidate, site = (
            len(site.labels),
            Samples(*map(torch.cat, zip(site, pool, strict=True))),
        )

    def fit_with_labels(rows: Tensor) -> Head:
        labels = hide_labels(site).labels
        labels[rows] = site.labels[rows]
        return fit_heads(problem._replace(site=site._replace(labels=labels)))[1]

    rows = torch.arange(first_candidate, len(site.labels))
    head, features = fit_with_labels(rows[:0]), site.features[rows]
    candidates = Candidates.from_embedding(rows, Embedding(head(features), features), 1)
    heads = {
        "none": head,
        "random": fit_with_labels(rows[torch.randperm(len(rows))[:LABEL_COUNT]]),
        "suggested": fit_with_labels(choose_images([candidates], LABEL_COUNT).rows),
    }
    return {name: measure_accuracy(head, test) for name, head in heads.items()}


def check_threshold(head: Head, test: Samples) -> Row:
    """Choose a threshold on half of the test images, and apply it to the other half."""
    confidences, labels = head(test.features).softmax(1).max(1)
    confidence, correct = confidences.numpy(), (labels == test.labels).numpy()
    first, second = (rows.numpy() for rows in torch.randperm(len(labels)).chunk(2))
    curve = RiskCoverage.from_predictions(confidence[first], correct[first])
    if (point := curve.find_point(TARGET_ERROR)) is None:
        return {"coverage": 0}
    is_kept = round_confidence(confidence[second]) >= curve.threshold[point]
    return {"coverage": 100 * is_kept.mean(), "error": 100 * (~correct[second][is_kept]).mean()}


def print_monitoring(table: pd.DataFrame) -> None:
    table = table.astype({"estimate": float})
    table["error"] = (table.estimate - table.accuracy).abs()
    table["confidence_error"] = (table.confidence - table.accuracy).abs().where(table.error.notna())
    table.loc[table.loss.ge(10) & table.kind.eq("shifted"), "kind"] = "shifted, costly"
    for keys in (["kind"], ["model", "kind"], ["site", "kind"]):
        groups = table.groupby(keys)
        counts = groups[["shifted", "mix_changed"]].sum().assign(batches=groups.size())
        errors = groups[["error", "confidence_error"]].mean().assign(estimates=groups.error.count())
        print(counts.join(errors).round(1).to_string(), end="\n\n")
    is_wrong = table.shifted != table.kind.str.startswith("shifted")
    misses = table[is_wrong | ~table.error.le(10)]
    print("Wrong flags, errors above 10 points, and withheld estimates:")
    print(misses.drop(columns=["error", "confidence_error"]).round(0).to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", metavar="DATASET SITE", nargs="+")
    pairs = parser.parse_args().pairs
    torch.set_num_threads(1)
    monitoring, labelling, thresholds = list[Row](), list[Row](), list[Row]()
    for dataset, site in zip(map(Path, pairs[::2]), pairs[1::2], strict=True):
        torch.manual_seed(0)
        study = Path("results", site)
        choice = json.loads((study / "best/choice.json").read_text())
        problem, clean = load_problem(dataset, site, choice)
        metrics = pd.read_csv(study / "tables/metrics.csv")
        runs = {
            "site": choice["run"],
            "source": metrics[metrics.method == "linear-probe"].run.iloc[0],
        }
        for own, run in runs.items():
            tests = {"site": problem.test, "source": clean}
            monitoring += check_monitoring(site, study / run, tests, own)
        has_labels, keys = any(dataset.glob(f"train-{site}/*/*")), {"site": site}
        labelling += [keys | compare_labelling(problem, has_labels) for _ in range(DRAW_COUNT)]
        head = load_head(study / choice["run"])
        thresholds += [keys | check_threshold(head, problem.test) for _ in range(BATCH_COUNT)]
    print_monitoring(pd.DataFrame(monitoring))
    titles = f"Accuracy with {LABEL_COUNT} labels", f"Abstaining for an error of {TARGET_ERROR}%"
    for title, rows in zip(titles, (labelling, thresholds), strict=True):
        means = pd.DataFrame(rows).groupby("site", sort=False).mean()
        means.loc["mean"] = means.mean()
        print(f"\n{title}:\n{means.round(1)}")


if __name__ == "__main__":
    main()
