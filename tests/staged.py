"""Studies with fake results, to test tables and reports quickly against known values."""

import runpy
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jobs import run_jobs
from PIL import Image
from safetensors.numpy import save_file

from support import ROOT, create_tiny_config
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.runtime.files import write_json

ENGINE = {"precision": "float32", "compiled": False}
PASSING_DIAGNOSTICS = {"judge_on_clean": 90, "judge_on_corrupted": 60, "judge_on_generated": 70}
PASSING_DIAGNOSTICS |= {"z_response": 9, "distance_clean": 2, "distance_generated": 1}


@dataclass
class EvaluationCase:
    """The variables that a fake accuracy may depend on."""

    method: str
    options: dict
    seed: int
    adaptation: str
    split: str  # test, validation or unlabelled
    corruption: str
    severity: int


def create_logits(accuracy, labels, name):
    """Return logits with this accuracy in percent, or that always predict class 0 for None.

    The same images are difficult for every model.
    """
    class_count, rng = labels.max() + 1, np.random.default_rng(zlib.crc32(name.encode()))
    margins = np.random.default_rng(0).normal(size=len(labels)) + 0.3 * rng.normal(size=len(labels))
    is_correct = margins.argsort().argsort() < round((accuracy or 0) * len(labels) / 100)
    predictions = np.where(is_correct, labels, (labels + 1) % class_count) * (accuracy is not None)
    logits = np.zeros((len(labels), class_count), np.float32)
    logits[np.arange(len(labels)), predictions] = 1 + (accuracy or 0) / 25 * rng.random(len(labels))
    return logits


def run_stages(plan, *stages):
    """Compute these stages' real results and their dependencies, in this process."""
    run_jobs(plan, plan.list_stage_jobs(*stages))
    return plan.list_stage_jobs(*stages)


def finish_study(study, **changes):
    """Give a `Study` its results without Snakemake, whose jobs would import torch anew."""
    study.run_in_process(**changes)


class FakeStudy:
    """Plans a study in the working directory, fakes its results, and runs its page jobs."""

    def __init__(self, accuracy, targets=None, minutes=None, losses=None, findings=None, **changes):
        self.plan = Plan(create_tiny_config(**changes))
        self.labels = np.arange(400) % 4 if targets is None else targets
        self.accuracy, self.minutes, self.losses = accuracy, minutes or {}, losses or {}
        for job in self.plan.index.jobs.values():
            job.directory.mkdir(parents=True, exist_ok=True)
        for job in self.plan.list_stage_jobs("duplicates"):
            write_json(job.output, [])
        for job in self.plan.list_stage_jobs("variations"):
            job.write_record(seconds=0, engine=ENGINE)
        for job in self.plan.list_stage_jobs("diagnostics"):
            write_json(job.output, PASSING_DIAGNOSTICS | (findings or {}))
            Image.new("RGB", (8, 8)).save(job.directory / "samples.png")
        for run in self.plan.runs:
            self._write_training_record(run)
            self._write_predictions(run)
        self._run_script("tables", self.plan.tables)
        self.directory = get_public_directory(self.plan.tables)

    def read_table(self, name):
        return pd.read_csv(self.directory / "tables" / f"{name}.csv")

    def read_text(self, name):
        return (self.directory / "tables" / f"{name}.txt").read_text()

    def render_report(self):
        (plots,) = self.plan.list_stage_jobs("plots")
        self._run_script("plot", plots)
        self._run_script("report", self.plan.report)
        self.figures = {x.stem: x for x in get_public_directory(plots).glob("figures/*.png")}
        return (get_public_directory(self.plan.report) / "report.html").read_text()

    def _run_script(self, script, job):
        runpy.run_path(str(ROOT / f"workflow/scripts/{script}.py"))["main"](job)

    def _write_training_record(self, run):
        job, losses = self.plan.index.jobs[run.job], self.losses.get(run.method, [2, 1])
        epoch = {"steps": 1, "seconds": 60 * self.minutes.get(run.method, 1) / len(losses)}
        history = [{"epoch": n, **epoch, "loss": x} for n, x in enumerate(losses, 1)]
        trained = {"history": history, "passes": {"classifier_forward": 1}}
        job.write_record(engine=ENGINE, **trained if job.stage == "runs" else {})

    def _write_predictions(self, run):
        jobs, trained = self.plan.index.jobs, self.plan.index.jobs[run.job]
        options = trained.settings.method.options if trained.stage == "runs" else {}
        rows = [*run.predictions, *run.validation]
        for model in {row.model for row in rows} - {None}:
            save_file({}, jobs[model].output, {"address": model})
        for address, adaptation in {
            (x, row.adaptation) for row in rows for x, _ in row.stored.values()
        }:
            job, arrays = jobs[address], {}
            if job.output.exists():
                continue
            for key, data in zip(job.settings.keys, job.inputs["sets"], strict=True):
                condition = jobs[data].settings.condition
                dataset_entry = self.plan.conditions.available.get(condition)
                split = (
                    "unlabelled"
                    if dataset_entry and not dataset_entry.is_labelled
                    else job.settings.split
                )
                scoring = EvaluationCase(
                    run.method, options, run.seed, adaptation, split, *condition[1:]
                )
                arrays[f"logits_{key}"] = create_logits(
                    self.accuracy(scoring), self.labels, address
                )
                arrays[f"labels_{key}"] = self.labels - 9999 * (split == "unlabelled")
                arrays[f"seconds_{key}"] = 1 if adaptation == "none" else 2
            stream, spec = job.settings.stream, job.settings.adaptation
            job.write_record(adaptation=spec and spec.options | stream.model_dump(), engine=ENGINE)
            classes = [f"class {n}" for n in range(self.labels.max() + 1)]
            np.savez(job.output, classes=classes, **arrays)
