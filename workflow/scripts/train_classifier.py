"""Train one classifier with one method from one seed."""

from dataclasses import asdict
from pathlib import Path

from weatherproof.data.image_set import UNLABELLED, ImageSet, concatenate_sets
from weatherproof.data.split import ValidationSplit
from weatherproof.evaluation.reference import build_reference
from weatherproof.models.weights import TrainedClassifier
from weatherproof.pipeline.job import Job, get_output_path, is_finished
from weatherproof.registry import get_entry
from weatherproof.registry.entries import TrainingMethod
from weatherproof.runtime.tensors import read_tensors
from weatherproof.schema.jobs import DataSettings, RunSettings
from weatherproof.training.arguments import COMPUTE_KEYS
from weatherproof.training.fitting import fit
from weatherproof.training.site_labels import add_site_labels
from weatherproof.training.step import InitialNetwork
from weatherproof.variation.weights import load_variation

MAX_VALIDATION_COUNT = 1000  # scored after each epoch, for the curve only


def main(job: Job[RunSettings]) -> None:
    settings, inputs = job.settings, job.inputs
    split = ValidationSplit(ImageSet.load(job.get_input_path("clean")), settings.validation)
    sites = [split.load_training(path) for path in job.list_input_paths("corrupted")]
    labelled = add_site_labels(split.clean, sites)
    uses_sites = get_entry(TrainingMethod, settings.method.name).reads_corrupted
    variation = None
    if "variation" in inputs:
        variation = load_variation(job.get_input_path("variation"), job.custom_classes)
    validation = split.clean_validation
    if job.curve_data and is_finished(directory := job.study_directory / job.curve_data):
        validation = ImageSet.load(get_output_path(directory))
        validation = validation[validation.labels != UNLABELLED]
    network, head, _ = build_network(job, labelled)
    result = fit(
        network,
        labelled,
        settings.method,
        target=concatenate_sets(sites) if uses_sites else None,
        variation=variation,
        validation=validation.take_subset(MAX_VALIDATION_COUNT) or None,
        pretrained=head is not None,
        head=head,
        output_directory=job.directory,
        job_seconds=job.cost.seconds,
        **{"augment": None, **settings.training.model_dump()},
        **job.compute.model_dump(include={*COMPUTE_KEYS}),
    )
    job.write_record(
        engine=asdict(result.engine),
        class_counts=split.clean.count_by_class(),
        history=result.history,
        passes=result.passes,
    )
    classes = split.clean.classes.tolist()
    data_settings = job.read_record(inputs["clean"][0])["settings"]
    framing = job.framing or DataSettings(**data_settings).framing
    reference = None
    if job.stage == "runs":
        sites = sites or [split.load_training(path) for path in list_imitated_paths(job)]
        domains = [split.clean, *([concatenate_sets(sites)] if sites else [])]
        reference = build_reference(network, len(classes), domains, validation or None)
    TrainedClassifier(network, classes, framing, settings.seed, reference=reference).save(
        job.output, settings.classifier
    )


def list_imitated_paths(job: Job[RunSettings]) -> list[Path]:
    """List the sets that the job's variation model was trained on, if they are still stored."""
    records = map(job.read_record, job.inputs.get("variation", []))
    addresses = (address for record in records for address in record["inputs"]["corrupted"])
    directories = (job.study_directory / address for address in addresses)
    return [get_output_path(directory) for directory in directories if is_finished(directory)]


def build_network(job: Job[RunSettings], images: ImageSet) -> InitialNetwork:
    state, header = (
        read_tensors(job.get_input_path("pretrained")) if "pretrained" in job.inputs else ({}, {})
    )
    return InitialNetwork.build(job.settings, images, state, header.get("classes", ()))
