"""Write the images of one condition as an array."""

import pkgutil

from weatherproof.data.image_set import ImageSet
from weatherproof.pipeline.job import Job
from weatherproof.registry import build_component
from weatherproof.registry.entries import Dataset
from weatherproof.schema.jobs import DataSettings


def main(job: Job[DataSettings]) -> None:
    # Import by name, so that a reader's or backend's code affects only its own jobs' addresses.
    if job.source:
        images = build_component(Dataset, *job.source).read(job.settings)
        images = images.take_subset(job.settings.subset) if job.settings.subset else images
    else:
        (corrupt,) = map(pkgutil.resolve_name, job.code.components.values())
        images = corrupt(ImageSet.load(job.get_input_path("clean")), job.settings.condition)
    job.write_record(images=len(images))
    images.save(job.output)
