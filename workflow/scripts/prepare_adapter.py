"""Prepare an adapter on clean images, once for all its streams."""

from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import ValidationSplit
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.evaluation.datasets import prepare_adapter
from weatherproof.pipeline.inputs.model import load_model
from weatherproof.pipeline.job import Job
from weatherproof.runtime.tensors import write_tensors
from weatherproof.schema.jobs import AdapterSettings


def main(job: Job[AdapterSettings]) -> None:
    settings, model = job.settings, load_model(job)
    clean = ValidationSplit(ImageSet.load(job.get_input_path("clean")), settings.validation).clean
    adapter = prepare_adapter(
        model.build_adapter(settings.adaptation, clean),
        clean,
        settings.batch_size,
        seed=model.seed,
        max_image_count=settings.images,
        precision=model.engine.precision,
    )
    with model.engine.autocast():  # creates the remaining buffers, which the file also stores
        sample = convert_to_tensor(clean.images[:2], model.engine.device)
        adapter.start_stream(sample, adapter.default_stream)
    job.write_record()
    write_tensors(job.output, dict(adapter.named_buffers(recurse=False)), {})
