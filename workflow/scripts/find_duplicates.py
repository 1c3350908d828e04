"""List the scored images that are also in a training set."""

from pathlib import Path

from weatherproof.data.duplicates import check_sets_not_empty, find_duplicates
from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.split import ValidationSplit
from weatherproof.pipeline.job import Job
from weatherproof.runtime.files import write_json
from weatherproof.schema.conditions import TRAIN, Condition
from weatherproof.schema.jobs import OverlapSettings


def main(job: Job[OverlapSettings]) -> None:
    def get_input_files(role: str) -> dict[Condition, Path]:
        conditions = (
            job.read_record(address)["settings"]["condition"] for address in job.inputs[role]
        )
        return {
            Condition(*c): file
            for c, file in zip(conditions, job.list_input_paths(role), strict=True)
        }

    training_files, fraction = get_input_files("train"), job.settings.validation
    split = ValidationSplit(ImageSet.load(training_files[TRAIN]), fraction) if fraction else None
    training = {
        c: split.load_training_sets([file]) if split else ImageSet.load(file)
        for c, file in training_files.items()
    }
    scored = {}
    for condition, file in get_input_files("test").items():
        if not (split and condition.split == "train"):
            scored[condition] = ImageSet.load(file)
        elif (
            UNLABELLED not in (held_out := split.load_validation(file)).labels
        ):  # or none is held out
            scored[condition._replace(split="validation")] = held_out
    rows = find_duplicates(training, scored)
    if job.settings.drops:
        check_sets_not_empty(rows, scored)
    job.write_record()
    write_json(job.output, rows)
