"""Loading the classifier of an inference job."""

from weatherproof.data.image_set import ImageSet
from weatherproof.evaluation.model import Model, select_safe_precision
from weatherproof.models.outputs import ClassSubset
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.job import Job
from weatherproof.schema.jobs import PredictionSettings, PriorSettings


def load_model(job: Job[PredictionSettings] | Job[PriorSettings]) -> Model:
    """Load the job's input `run`, with the seed, precision and classes of its settings."""
    settings = job.settings
    trained = load_classifier(job.get_input_path("run"), job.custom_classes)
    seed = trained.seed if settings.seed is None else settings.seed
    precision = select_safe_precision(
        settings.precision, trained, job.get_input_path("run"), job.compute
    )
    network, classes = trained.network, list(trained.classes)
    if settings.class_subset:
        files = job.list_input_paths("sets") or job.list_input_paths("clean")
        names = {name for file in files for name in ImageSet.load(file).classes.tolist()}
        # `remap_labels` reports the names that the network lacks.
        if indices := [index for index, name in enumerate(classes) if name in names]:
            network = ClassSubset(network, indices)
            classes = [classes[index] for index in indices]
    return Model(network, classes, seed, precision, job.compute, job.cost.seconds)
