"""Estimates of each job's work, time and memory, from the settings alone.

They size resource requests and decide whether to compile. Memory is the peak in float32 on a CPU,
with a margin.
"""

from typing import Any, NamedTuple

from weatherproof.config.networks import get_input_size
from weatherproof.models.architectures import describe_architecture, profile_architecture
from weatherproof.pipeline.job import Cost, Job
from weatherproof.pipeline.stages import STAGES
from weatherproof.registry import get_entry
from weatherproof.registry.entries import (
    Adaptation,
    Classifier,
    Network,
    TrainingMethod,
    VariationModel,
)
from weatherproof.schema.fields import is_on_hub
from weatherproof.schema.jobs import RunSettings
from weatherproof.schema.spec import Spec

PROCESS_MB = 850
START_SECONDS = {"data": 1, "page": 1.5, "model": 4, "derived": 2.5}  # mostly imports
TIMM_SECONDS = 3  # more, to import timm and build its network
ACTIVATION_MARGIN = 1.4  # for the gradients of activations, and the allocator's fragmentation
READ_SECONDS = 2e-4  # per small image


class PassCost(NamedTuple):
    """The cost of one image's pass through one network."""

    seconds: float = 0
    megabytes: float = 0


def estimate_startup_seconds(job: Job[Any]) -> float:
    uses_timm = "classifiers/timm" in job.code.components
    return START_SECONDS[STAGES[job.stage].role] + TIMM_SECONDS * uses_timm


def estimate_pass_cost(kind: type[Network], spec: Spec, size: int) -> PassCost:
    size = get_input_size(spec, size) if is_on_hub(spec.name) else size
    entry, area, measured_mb = get_entry(kind, spec.name), (size / 32) ** 2, 0.0
    width = get_relative_size(entry, spec, "width")
    seconds = entry.pass_ms / 1000
    megabytes = entry.image_mb
    if is_on_hub(spec.name):
        architecture = describe_architecture(spec.name)
        measured_mb = ACTIVATION_MARGIN * profile_architecture(spec.name, size).activation_mb
        width = (architecture.parameters / 25e6) ** 0.5
        if architecture.batch_norm:  # a small convolutional network is slow for its weights
            width = max(0.77, width)
        else:  # a transformer, as measured on ViT-Tiny and ViT-Small
            seconds, megabytes = 2 * seconds, 0.8 * megabytes
    else:  # a narrow layer fills no vector unit, so its time falls only as its width does
        seconds /= min(1, width)
    return PassCost(seconds * area * width**2, max(measured_mb, megabytes * area * width))


def estimate_pixels_mb(set_sizes: list[int], size: int, trains: bool = False) -> float:
    """Only small sets are held in memory. Training copies them, and holds larger ones once."""
    sizes_mb = [3e-6 * count * size**2 for count in set_sizes]
    return sum(
        2 * min(size_mb, 70) + min(size_mb, 270) if trains else min(size_mb, 70)
        for size_mb in sizes_mb
    )


def estimate_data_cost(image_count: int, size: int) -> Cost:
    return Cost(
        image_count, READ_SECONDS * size / 32, 600 + 2 * estimate_pixels_mb([image_count], size)
    )


def count_training_passes(method: TrainingMethod) -> int:
    """Return the passes per clean image, with pseudo-labelling but without a search."""
    return 3 * method.batches + method.unlabelled


def estimate_training_cost(
    settings: RunSettings, variation: Spec | None, image_count: int, size: int
) -> Cost:
    method = get_entry(TrainingMethod, settings.method.name)
    searches, network = method.search_passes(settings.method.options), settings.classifier
    classifier_pass = estimate_pass_cost(Classifier, network, size)
    generator = estimate_pass_cost(VariationModel, variation, size) if variation else PassCost()
    seconds = (count_training_passes(method) + searches) * classifier_pass.seconds
    seconds += (1 + searches) * generator.seconds
    megabytes = settings.training.batch_size * (
        method.batches * classifier_pass.megabytes + generator.megabytes
    )
    megabytes += get_entry(VariationModel, variation.name).resident_mb if variation else 0
    megabytes += PROCESS_MB + _estimate_dense_mb(network, size)
    return Cost(settings.training.epochs * image_count, seconds, megabytes)


def estimate_inference_cost(
    network: Spec,
    image_count: float,
    batch_size: int,
    size: int,
    adaptation: Adaptation | None = None,
) -> Cost:
    image_pass = estimate_pass_cost(Classifier, network, size)
    activation_factor = 0.25 if is_on_hub(network.name) else 0.6  # relative to training
    if adaptation and adaptation.learns:
        activation_factor = 1.6 * adaptation.memory
    megabytes = (
        PROCESS_MB
        + _estimate_dense_mb(network, size)
        + max(batch_size, 64) * activation_factor * image_pass.megabytes
    )
    return Cost(
        image_count, 2 * image_pass.seconds * (adaptation.passes if adaptation else 1), megabytes
    )


def _estimate_dense_mb(network: Spec, size: int) -> float:
    if is_on_hub(network.name):
        return 300 + 16e-6 * describe_architecture(network.name).parameters
    entry = get_entry(Classifier, network.name)
    widths = get_relative_size(entry, network, "width") * get_relative_size(
        entry, network, "hidden"
    )
    return entry.dense_mb * widths * (size / 32) ** 2


def get_relative_size(entry: Network, spec: Spec, option: str) -> float:
    """Return the ratio of `option` to its default, or 1 if the network has no such option."""
    default = getattr(entry.section(), option, None) if entry.section else None
    return spec.options[option] / default if default else 1
