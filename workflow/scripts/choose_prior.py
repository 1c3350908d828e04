"""Select the batch norm prior for one classifier and batch size on the holdout corruptions."""

import time

from weatherproof.evaluation.model import remap_labels
from weatherproof.evaluation.prior import compute_errors_by_prior
from weatherproof.pipeline.inputs.image_sets import drop_duplicates, load_scored_sets
from weatherproof.pipeline.inputs.model import load_model
from weatherproof.pipeline.job import Job
from weatherproof.runtime.files import write_json
from weatherproof.schema.jobs import PriorSettings


def main(job: Job[PriorSettings]) -> None:
    model = load_model(job)
    sets = drop_duplicates(job, load_scored_sets(job))
    holdout = [
        remap_labels(images.take_subset(job.settings.images or len(images)), model.classes)
        for images in sets
    ]
    start_time = time.perf_counter()
    minutes = job.compute.checkpoint_minutes
    errors = compute_errors_by_prior(
        model, holdout, job.settings.batch_size, job.directory, minutes
    )
    job.write_record(seconds=time.perf_counter() - start_time)
    write_json(job.output, {"prior": min(errors, key=errors.__getitem__), "errors": errors})
