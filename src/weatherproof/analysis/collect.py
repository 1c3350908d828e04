"""Read a study's stored results into tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from weatherproof.analysis.naming import (
    METHODS,
    RUN_KEYS,
    append_details,
    append_stream,
    find_varying_keys,
    format_variant,
)
from weatherproof.analysis.predictions import SetPredictions, StoredPredictions
from weatherproof.analysis.sweeps import Sweep, append_point, format_point, format_value
from weatherproof.errors import UserError
from weatherproof.evaluation import metrics
from weatherproof.evaluation.metrics import Outcomes, Outputs
from weatherproof.pipeline.job import RETRAINING_PREFIX, Job, get_output_path, is_finished
from weatherproof.pipeline.plan.labels import Labels
from weatherproof.pipeline.stages import PredictionRow, ReportSettings, RunRow
from weatherproof.runtime.files import read_json
from weatherproof.runtime.syntax import hash_value
from weatherproof.schema.conditions import SITE, VALIDATION, Condition

Row = dict[str, Any]
PASSES = ["classifier_forward", "classifier_backward", "generator_forward", "generator_backward"]
SCORES = ["accuracy", "ece", "ece_equal_mass", "nll", "brier"]
SCALED_SCORES = ["temperature", "ece_scaled", "nll_scaled", "brier_scaled"]
METADATA_COLUMNS = [
    "images",
    "n",
    "N",
    "synthetic",
    "variant",
    "split",
    "run",
    "code_version",
    "stream",
]
METADATA_COLUMNS += ["seconds", "balanced_accuracy", "majority", "collapsed", "model"]
# Not written to CSV. `hits`: which images are correct. `stored`: the location of the scores.
# `label`: the adaptation's display name, with its swept values and stream. `family` and `way`: the
# variant and adaptation without swept values. `way_label`: the display name of `way`.
# `outputs`: per-image predictions, for selection and site reports.
INTERNAL_COLUMNS = ["hits", "stored", "label", "family", "way", "way_label", "outputs"]


def collect_tables(summary: Job[ReportSettings]) -> dict[str, pd.DataFrame]:
    """Return the tables by name. `metrics` and `validation` always exist, but may have no rows."""
    rows: dict[str, list[Row]] = defaultdict(list)
    rows["datasets"] = list(_list_dataset_rows(summary))
    rows["duplicates"] = list(_list_duplicate_rows(summary))
    rows["variations"] = list(read_variation_rows(summary))
    reader = _ResultReader(summary)
    for run in summary.settings.runs:
        for table, row in reader.read_rows(run):
            rows[table].append(row)
    rows["labels"] = list(reader.list_label_rows())
    tables = {name: pd.DataFrame(records) for name, records in rows.items() if records}
    columns = [*RUN_KEYS, "adaptation", "corruption", "severity", *SCORES]
    columns += [*SCALED_SCORES * summary.settings.config.evaluation.temperature, *METADATA_COLUMNS]
    for name, extra_columns in (("metrics", []), ("validation", ["mutual_information"])):
        tables[name] = pd.DataFrame(
            rows[name], columns=[*columns, *extra_columns, *reader.trailing_columns]
        )
    return tables


class _ResultReader:
    """Yields each result once, even if several points of a sweep list it."""

    def __init__(self, summary: Job[ReportSettings]) -> None:
        self.settings, self.evaluation = summary.settings, summary.settings.config.evaluation
        self.sweep, self.seen = Sweep(self.settings.runs), set[tuple[Any, ...]]()
        self.trailing_columns = [*self.sweep.settings, *INTERNAL_COLUMNS]
        self.varied = find_varying_keys(self.settings.runs)
        self.labels = Labels(self.settings.config, self.sweep.settings)
        self.adaptation_labels = dict(self.labels["adaptation"])  # with swept values and streams
        self.variant_keys: dict[str, tuple[str, ...]] = {}
        self.record_of = cache(summary.read_record)
        self.load_stored = lru_cache(4)(
            lambda job: StoredPredictions(summary.study_directory / job)
        )
        self.get_overlaps = cache(partial(_read_overlap_indices, summary.study_directory))
        self.get_temperature = cache(self._fit_temperature)
        self.synthetic = {row.condition: bool(row.drawn_by) for row in self.settings.data}

    def read_rows(self, run: RunRow) -> Iterator[tuple[str, Row]]:
        """Yield (table name, row) for every result of `run`."""
        columns = {key: getattr(run, key) for key in RUN_KEYS}
        family, point = self._format_family(run), self.sweep.get_affecting_values(run)
        blank = dict.fromkeys(self.sweep.settings, "")
        names = {"variant": append_details(family, point, self.labels)} | blank | point
        model = (*columns.values(), names["variant"])
        if self._is_new(*model):
            yield from (
                (table, columns | row | names) for table, row in self._read_training_rows(run)
            )
        record = self._read_record(run)
        provenance = {
            "run": run.job,
            "code_version": _format_code_version(record),
            "family": family,
        }
        for table, predictions in (("metrics", run.predictions), ("validation", run.validation)):
            for row in predictions:
                scoring_point = self.sweep.get_affecting_values(run, row.adaptation)
                adaptation_point = {
                    key: value for key, value in scoring_point.items() if key not in point
                }
                label = self._format_adaptation(row, adaptation_point)
                if self._is_new(*model, table, label, row.corruption, *row.stored.values()):
                    for name, values in self._read_scoring_rows(table, run, row, label):
                        extra = provenance | {"label": label} if "hits" in values else {}
                        yield name, columns | values | names | scoring_point | extra

    def list_label_rows(self) -> Iterator[Row]:
        """Yield the display names that differ from the config's, once all rows have been read."""
        for kind in ("classifier", "variation", "corruption", "setting", "adaptation"):
            labels = self.adaptation_labels if kind == "adaptation" else self.labels[kind]
            for name, label in labels.items():
                if label != name or name in self.labels.overrides:
                    yield {"kind": kind, "name": name, "display_name": label}

    def _format_family(self, run: RunRow) -> str:
        """Rows are grouped by this name, so two variants must not share it."""
        family = format_variant(run, self.varied, self.labels)
        keys = run.method, run.classifier, run.variation, run.train_severity
        if (other := self.variant_keys.setdefault(family, keys)) != keys:
            first, second = (" ".join(filter(None, names)) for names in (other, keys))
            raise UserError(f"labels: {first} and {second} would both be shown as {family!r}.")
        return family

    def _format_adaptation(self, row: PredictionRow, point: dict[str, str]) -> str:
        """`none` keeps its name, by which the baselines are selected."""
        name = append_stream(append_point(row.adaptation, point), row.stream)
        if name == "none":
            return name
        stem = self.labels["adaptation"].get(row.adaptation, row.adaptation)
        self.adaptation_labels[name] = append_details(stem, point, self.labels, row.stream)
        return self.adaptation_labels[name]

    def _is_new(self, *key: Any) -> bool:
        previous_count = len(self.seen)
        self.seen.add(key)
        return len(self.seen) > previous_count

    def _read_record(self, run: RunRow) -> Row:
        """Return the training record or, for a pretrained model, a scoring job's record."""
        record = self.record_of(run.job)
        return record if "history" in record else self.record_of(_get_scoring_job(run))

    def _read_training_rows(self, run: RunRow) -> Iterator[tuple[str, Row]]:
        record = self._read_record(run)
        history = record.get("history", [])
        yield from (("training", epoch) for epoch in history)
        values = {name: record.get("passes", {}).get(name, 0) for name in PASSES}
        variations = (
            model
            for model in self.settings.variations
            if model.job in record["inputs"].get("variation", [])
        )
        values["minutes"] = sum(epoch["seconds"] for epoch in history) / 60
        values["variation_minutes"] = (
            sum(self.record_of(model)["seconds"] for model in {model.job for model in variations})
            / 60
        )
        job = _get_scoring_job(run) if history and run.method in METHODS else ""
        class_count = len(self.load_stored(job).classes) if job else None
        losses = np.array([epoch["loss"] for epoch in history], float)
        values["diverged"] = bool(history) and metrics.has_diverged(losses, class_count)
        yield "runs", values | _get_provenance(run.job, record)

    def _read_scoring_rows(
        self, table: str, run: RunRow, row: PredictionRow, label: str
    ) -> Iterator[tuple[str, Row]]:
        split = self.evaluation.split if table == "metrics" else "validation"
        bin_count, overlaps = self.evaluation.ece_bins, tuple(run.overlaps)
        for severity, (job, key) in row.stored.items():
            condition = Condition(split, row.corruption if severity else "", severity)
            is_synthetic = self._is_synthetic(condition)
            excluded = self.get_overlaps(overlaps)[
                str(Condition(split) if is_synthetic else condition)
            ]
            stored, adaptation = self.load_stored(job), self.record_of(job)["adaptation"]
            predicted = stored.get_set(key, excluded)
            outcomes, image_count = predicted.get_outcomes(), len(predicted.labels)
            batch_size = adaptation and min(
                adaptation.get("batch_size") or np.inf, image_count + len(excluded)
            )
            keys = {"corruption": row.corruption, "severity": severity, "synthetic": is_synthetic}
            values = {
                "images": image_count,
                "n": batch_size,
                "N": adaptation and adaptation.get("prior"),
                "split": split,
                "stream": row.stream,
                "seconds": predicted.seconds,
                "model": row.model or "",
                "hits": outcomes and outcomes.correct,
                "stored": (job, key, excluded),
                "way": append_stream(row.adaptation, row.stream),
                "way_label": self._format_adaptation(row, {}),
            }
            if table == "validation" or severity == SITE:
                outputs = _get_outputs(predicted, outcomes, stored.classes)
                counts = self.record_of(run.job).get("class_counts")
                values["outputs"] = outputs._replace(training_counts=counts)
            if not outcomes:
                values |= predicted.compute_unlabelled_metrics()
            else:
                values |= outcomes.compute_scores(bin_count) | outcomes.compute_balance()
                if temperature := self.get_temperature(job, overlaps):
                    values |= predicted.compute_scaled_metrics(temperature, bin_count)
            name = "curve-metrics" if row.on_curve else table
            yield name, {"adaptation": row.adaptation} | keys | values
            if outcomes and name == "metrics" and severity == max(row.stored):
                keys = {"adaptation": label} | keys
                yield from (
                    ("per-class", keys | entry)
                    for entry in _tabulate_classes(outcomes, stored.classes)
                )
                yield from (
                    ("reliability", keys | entry) for entry in _tabulate_bins(outcomes, bin_count)
                )

    def _is_synthetic(self, condition: Condition) -> bool:
        """Validation images may be held out of the training images."""
        return self.synthetic.get(
            condition, self.synthetic.get(condition._replace(split="train"), False)
        )

    def _fit_temperature(self, job: str, overlaps: tuple[str, ...]) -> float | None:
        stored, excluded = self.load_stored(job), self.get_overlaps(overlaps)[str(VALIDATION)]
        if self.evaluation.temperature and "validation" in stored:
            return stored.get_set("validation", excluded).fit_temperature()
        return None


def _get_outputs(
    predicted: SetPredictions, outcomes: Outcomes | None, classes: list[str]
) -> Outputs:
    if outcomes is None:
        assert predicted.logits is not None
        outcomes = Outcomes.from_logits(predicted.logits, np.zeros_like(predicted.labels))
    return Outputs(classes, predicted.labels, outcomes.predicted, outcomes.confidence)


def _read_overlap_indices(study_directory: Path, jobs: Iterable[str]) -> dict[str, list[int]]:
    """Return, for each set, the indices of its images that also occur in an earlier set."""
    indices = defaultdict(list)
    for duplicate in _read_duplicates(study_directory, jobs):
        indices[duplicate["test_set"]].append(duplicate["place"])
    return indices


def _read_duplicates(study_directory: Path, jobs: Iterable[str]) -> Iterator[Row]:
    return (row for job in jobs for row in read_json(get_output_path(study_directory / job)))


def _get_scoring_job(run: RunRow) -> str:
    rows = (*run.predictions, *run.validation)
    return next((job for row in rows for job, _ in row.stored.values()), "")


def read_variation_rows(page: Job[ReportSettings]) -> Iterator[Row]:
    """Yield a row for each variation model. `swept` has only the values that affect it."""
    models = page.settings.variations
    for model in {row.diagnostics: row for row in models}.values():
        record = page.read_record(model.job)
        same_job = [row for row in models if row.job == model.job]
        affecting_keys = (
            key
            for key in model.swept
            if all(row.swept[key] == model.swept[key] for row in same_job)
        )
        yield {
            **model.model_dump(exclude={"job"}),
            "swept": format_point({key: format_value(model.swept[key]) for key in affecting_keys}),
            **read_json(get_output_path(page.study_directory / model.diagnostics)),
            "seconds": record["seconds"],
            **_get_provenance(model.job, record),
        }


def _tabulate_classes(outcomes: Outcomes, classes: list[str]) -> Iterator[Row]:
    for label, count, accuracy in zip(*outcomes.compute_class_recalls(), strict=True):
        yield {"class": classes[label], "images": count, "accuracy": accuracy}


def _tabulate_bins(outcomes: Outcomes, bin_count: int) -> Iterator[Row]:
    bin_indices = metrics.assign_equal_width_bins(outcomes.confidence, bin_count)
    for bin_index in np.unique(bin_indices):
        mask = bin_indices == bin_index
        yield {
            "bin": bin_index,
            "images": mask.sum(),
            "confidence": 100 * outcomes.confidence[mask].mean(),
            "accuracy": 100 * outcomes.correct[mask].mean(),
        }


def _list_dataset_rows(summary: Job[ReportSettings]) -> Iterator[Row]:
    for row in summary.settings.data:
        image_count = row.images
        if image_count is None and is_finished(summary.study_directory / row.job):
            image_count = summary.read_record(row.job)["images"]
        values = {
            "images": image_count,
            "synthetic": bool(row.drawn_by),
            "identity": row.identity,
            "drawn_by": row.drawn_by,
        }
        yield row.condition._asdict() | values


def _list_duplicate_rows(summary: Job[ReportSettings]) -> Iterator[Row]:
    """Deduplicate, as each framing and each point of a sweep may report the same image."""
    duplicates = _read_duplicates(summary.study_directory, summary.inputs.get("duplicates", []))
    for row in {
        (duplicate["test_set"], duplicate["test_image"]): duplicate for duplicate in duplicates
    }.values():
        yield {key: value for key, value in row.items() if key != "place"}


def _format_code_version(record: Row) -> str:
    """Return the release, with a hash of the user's edits and classes (format 1: of all code)."""
    changes = {
        item: state
        for item, state in record.get("changes", {}).items()
        if not item.startswith(RETRAINING_PREFIX)
    }
    code = record.get("code") or (changes and hash_value(changes))
    return f"{record['version']}+{code}" if code else record["version"]


def _get_provenance(address: str, record: Row) -> Row:
    hardware = record["hardware"]
    return {
        "folder": address,
        "code_version": _format_code_version(record),
        "hardware": hardware.get("gpu", hardware["cpu"]),
        "threads": hardware["threads"],
        "precision": record["engine"]["precision"],
        "compiled": record["engine"]["compiled"],
        "torch": record["libraries"]["torch"],
    }
