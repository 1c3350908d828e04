"""Store one model's predictions for several image sets, with or without adaptation."""

from contextlib import nullcontext
from dataclasses import asdict

import numpy as np

from weatherproof.evaluation.model import remap_labels
from weatherproof.evaluation.scoring import score_sets
from weatherproof.pipeline.inputs.image_sets import load_prediction_sets
from weatherproof.pipeline.inputs.model import load_model
from weatherproof.pipeline.job import Job
from weatherproof.runtime.files import read_json, write_atomically
from weatherproof.runtime.gpus import lock_gpu
from weatherproof.runtime.tensors import read_tensors
from weatherproof.schema.jobs import PredictionSettings
from weatherproof.schema.spec import Spec

MAX_STORED_LOGITS = 100  # classes


def main(job: Job[PredictionSettings]) -> None:
    settings, model = job.settings, load_model(job)
    spec, stream = settings.adaptation, settings.stream
    sets = load_prediction_sets(job)
    sets = {key: remap_labels(images, model.classes) for key, images in sets.items()}

    if spec and "prior" in job.inputs:
        spec = Spec(
            name=spec.name, options={"prior": read_json(job.get_input_path("prior"))["prior"]}
        )
    adapter = model.build_adapter(spec, sets[settings.keys[0]])
    if "state" in job.inputs:
        adapter.load_state_dict(read_tensors(job.get_input_path("state"))[0], strict=False)
    # Temperature scaling and model selection need the full logits.
    is_validation = "validation" in (*sets, settings.split) or settings.validation
    stores_logits = (
        job.stage == "predictions" or is_validation or len(model.classes) <= MAX_STORED_LOGITS
    )
    with lock_gpu(model.engine.device) if job.stage == "evaluations" else nullcontext():
        checkpoint_minutes = job.compute.checkpoint_minutes
        arrays = score_sets(
            adapter,
            sets,
            stream,
            model.seed,
            model.engine,
            bool(stores_logits),
            job.directory,
            checkpoint_minutes,
        )
    adaptation_options = spec.options | stream.model_dump() if spec and stream else None
    seconds = sum(arrays[f"seconds_{key}"] for key in sets)
    job.write_record(adaptation=adaptation_options, seconds=seconds, engine=asdict(model.engine))
    with write_atomically(job.output) as temporary_path:
        np.savez(temporary_path, classes=np.array(model.classes), **arrays)
