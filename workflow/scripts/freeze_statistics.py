"""Store a copy of a model with the batch-norm statistics of a site's training images."""

from weatherproof.adaptation.factory import adapt
from weatherproof.data.image_set import ImageSet
from weatherproof.evaluation.datasets import prepare_adapter
from weatherproof.evaluation.reference import build_reference, read_temperature
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.inputs.image_sets import load_split
from weatherproof.pipeline.job import Job
from weatherproof.runtime.machine import choose_device
from weatherproof.runtime.tensors import read_tensors, write_tensors
from weatherproof.schema.jobs import AdapterSettings


def main(job: Job[AdapterSettings]) -> None:
    trained, split = load_classifier(job.get_input_path("run"), job.custom_classes), load_split(job)
    site = (
        split.load_training_sets(job.list_input_paths("sets"))
        if split
        else ImageSet.load(job.get_input_path("sets"))
    )
    spec = job.settings.adaptation
    adapter = adapt(trained.network, spec.name, **spec.options)
    prepare_adapter(adapter.to(choose_device(job.compute.device)), site)
    job.write_record(images=len(site))
    header = read_tensors(job.get_input_path("run"))[1]
    class_count, temperature = len(trained.classes), read_temperature(trained.reference)
    header["reference"] = build_reference(adapter.network, class_count, [site], None, temperature)
    write_tensors(job.output, adapter.network.state_dict(), header)
