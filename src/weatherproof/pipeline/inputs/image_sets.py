"""Loading the image sets of an inference job."""

from typing import Any

import numpy as np

from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import Loader, ValidationSplit, remove_labels
from weatherproof.pipeline.job import Job
from weatherproof.runtime.files import read_json
from weatherproof.schema.conditions import Condition


def load_split(job: Job[Any], load: Loader = ImageSet.load) -> ValidationSplit | None:
    fraction = job.settings.validation
    return ValidationSplit(load(job.get_input_path("clean")), fraction, load) if fraction else None


def load_scored_sets(job: Job[Any], load: Loader = ImageSet.load) -> list[ImageSet]:
    """Load the job's `sets`. Of a training condition, only the validation images are returned."""
    split = load_split(job, load)
    sets = [
        split.load_validation(file)
        if split and file.parent.name.startswith("train")
        else load(file)
        for file in job.list_input_paths("sets")
    ]
    return [remove_labels(images) if images.is_partly_labelled else images for images in sets]


def drop_duplicates(job: Job[Any], sets: list[ImageSet]) -> list[ImageSet]:
    """Remove from the job's `sets` the images that its `duplicates` inputs list."""
    rows = [row for file in job.list_input_paths("duplicates") for row in read_json(file)]
    remaining = []
    for address, images in zip(job.inputs["sets"], sets, strict=True):
        settings = job.read_record(address)["settings"]
        condition = Condition(*settings["condition"])
        if settings["source"] == "corrupt":  # synthesised from the clean set, in the same order
            condition = Condition(condition.split)
        if condition.split == "train":
            condition = condition._replace(split="validation")
        indices = [row["place"] for row in rows if row["test_set"] == str(condition)]
        remaining.append(images[np.delete(np.arange(len(images)), indices)] if indices else images)
    return remaining


def load_prediction_sets(job: Job[Any], load: Loader = ImageSet.load) -> dict[str, ImageSet]:
    """Return a prediction job's sets under their output keys.

    Unless its stream crosses sets, they start with the `validation` set for temperature scaling.
    """
    sets, stream = {}, job.settings.stream
    if not (stream and stream.across):
        if split := load_split(job, load):
            sets["validation"] = split.clean_validation
        elif "validation" in job.inputs:
            sets["validation"] = load(job.get_input_path("validation"))
    return sets | dict(zip(job.settings.keys, load_scored_sets(job, load), strict=True))
