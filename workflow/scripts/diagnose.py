"""Measure a variation model on training images, and draw its sample sheet."""

import torch

from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import ValidationSplit
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.job import Job
from weatherproof.runtime.files import write_json
from weatherproof.schema.jobs import SplitSettings
from weatherproof.variation.diagnostics import compute_diagnostics, render_sample_sheet
from weatherproof.variation.weights import load_variation


def main(job: Job[SplitSettings]) -> None:
    split = ValidationSplit(ImageSet.load(job.get_input_path("clean")), job.settings.validation)
    corrupted = split.load_training_sets(job.list_input_paths("corrupted"))
    model = load_variation(job.get_input_path("variation"), job.custom_classes)
    judge = load_classifier(job.get_input_path("judge")).network
    torch.manual_seed(0)
    render_sample_sheet(model, split.clean, corrupted).save(job.directory / "samples.png")
    diagnostics = compute_diagnostics(model, judge, split.clean, corrupted)
    job.write_record()
    write_json(job.output, diagnostics)
