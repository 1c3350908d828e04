"""Store a pretrained network with its classes and framing, so that later jobs run offline."""

import torch
from torch import nn

from weatherproof.config.checkpoints import (
    HubCheckpoint,
    is_sha256,
    pin_checkpoint,
    resolve_checkpoint,
)
from weatherproof.data.image_set import ImageSet
from weatherproof.models.checkpoints import load_user_network
from weatherproof.models.pretrained import Timm, load_from_hub
from weatherproof.models.weights import TrainedClassifier
from weatherproof.pipeline.job import Job
from weatherproof.schema.jobs import PretrainedSettings
from weatherproof.schema.weights import WeightsSource


def main(job: Job[PretrainedSettings]) -> None:
    spec, framing, weights = job.settings.classifier, job.settings.framing, job.settings.weights
    torch.manual_seed(0)
    network: nn.Module
    if weights and is_sha256(weights):
        current = resolve_checkpoint(job.study_directory, spec.name)
        revision = current.revision if current.sha256 == weights else None
        network, classes = load_from_hub(spec.name, weights, framing.size, revision, **spec.options)
        pin_checkpoint(job.study_directory, spec.name, HubCheckpoint(weights, revision))
        job.write_record(revision=revision)
    else:
        source = WeightsSource.parse(weights) if weights else None
        dataset_classes = ImageSet.load(job.get_input_path("classes")).classes.tolist()
        network, classes = load_user_network(spec, framing.size, source, dataset_classes)
        if isinstance(network, Timm) and network.pools_patches:
            spec = spec.model_copy(update={"options": spec.options | {"pools_patches": True}})
        job.write_record()
    TrainedClassifier(network, classes, framing, 0).save(job.output, spec)
