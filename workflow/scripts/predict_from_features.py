"""Store a linear probe's logits for some sets of images, from their stored features."""

from typing import Any

import numpy as np

from weatherproof.pipeline.inputs.image_sets import load_prediction_sets
from weatherproof.pipeline.job import Job
from weatherproof.probes.storage import HEAD_FILE, load_features
from weatherproof.runtime.files import write_atomically
from weatherproof.schema.jobs import PredictionSettings


def main(job: Job[PredictionSettings]) -> None:
    sets = load_prediction_sets(job, load_features)
    record = job.read_record(job.inputs["sets"][0])
    arrays: dict[str, Any] = {"classes": sets[job.settings.keys[0]].classes}
    with np.load(job.get_input_path("run").with_name(HEAD_FILE)) as head:
        for key, features in sets.items():
            arrays[f"logits_{key}"] = features.images[:] @ head["weight"].T + head["bias"]
            arrays[f"labels_{key}"] = features.labels
            arrays[f"seconds_{key}"] = len(features) * record["seconds"] / record["images"]
    job.write_record(adaptation=None)
    with write_atomically(job.output) as temporary_path:
        np.savez(temporary_path, **arrays)
