"""The jobs of the methods on frozen features: extraction, fitting a head, and its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weatherproof.config.settings import Config
from weatherproof.pipeline.job import Cost, Job
from weatherproof.pipeline.plan import costs
from weatherproof.pipeline.plan.data import DataJob, DataPlan, count_images
from weatherproof.pipeline.plan.evaluation import AddJob, EvaluationMode, EvaluationPlan
from weatherproof.pipeline.store.index import Inputs
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Classifier, Component, TrainingMethod, VariationModel
from weatherproof.schema.jobs import (
    FeatureSettings,
    PredictionSettings,
    PretrainedSettings,
    ProbeSettings,
    VariationSettings,
)

FEATURE_MB = 0.004  # of one image's features
FIT_COPY_COUNT = 8  # of the features, while a head is adapted
FIT_SECONDS, READOUT_SECONDS = 1e-3, 1e-5  # for one image


@dataclass(frozen=True)
class ProbePlan:
    config: Config
    add: AddJob
    data: DataPlan
    pretrained: Job[PretrainedSettings]

    def add_features(
        self, images: DataJob, variation: Job[VariationSettings] | None = None, seed: int = 0
    ) -> Job[FeatureSettings]:
        """Add the extraction job for `images`. Equal requests, from any method, share one job."""
        network, condition = self.pretrained.settings.classifier, images.settings.condition
        name, inputs = f"{condition}-{network.name}", {"pretrained": [self.pretrained]}
        code: list[Component] = [get_entry(Classifier, network.name)]
        if variation:
            name += f"-{variation.name.rpartition('-seed')[0]}-seed{seed}"
            code.append(get_entry(VariationModel, variation.settings.variation.name))
        settings = FeatureSettings(condition=condition, seed=seed if variation else None)
        cost = costs.estimate_inference_cost(network, count_images([images]), 1, self.data.size)
        cost = cost._replace(megabytes=cost.megabytes + 3 * FEATURE_MB * cost.units)
        roles: Inputs = {
            **inputs,
            "images": [images],
            "variation": [variation] if variation else [],
        }
        return self.add("features", name, settings, roles, code, cost)

    def add_probe(
        self, name: str, method: TrainingMethod, inputs: Inputs, seed: int
    ) -> Job[ProbeSettings]:
        """`inputs` has the `corrupted` images and the `variation` model, if the method uses them.

        Only a variation model's draws depend on `seed`. Without one, all seeds share one job.
        """
        network, variations = self.pretrained.settings.classifier, inputs.get("variation", [])
        features: Inputs = {
            "clean": [self.add_features(self.data.clean)],
            "corrupted": [self.add_features(job) for job in inputs.get("corrupted", [])],
            "generated": [self.add_features(self.data.clean, job, seed) for job in variations],
        }
        image_count = sum(job.cost.units for jobs in features.values() for job in jobs)
        megabytes = costs.estimate_inference_cost(network, 1, 1, self.data.size).megabytes
        cost = Cost(image_count, FIT_SECONDS, megabytes + FIT_COPY_COUNT * FEATURE_MB * image_count)
        spec = self.config.make_spec(method)
        settings = ProbeSettings(
            classifier=network, method=spec, validation=self.config.validation_fraction
        )
        name = name if variations else name.rpartition("-seed")[0]
        roles = {**features, "pretrained": [self.pretrained], "variation": variations}
        return self.add(
            "probes", name, settings, roles, [get_entry(Classifier, network.name), method], cost
        )


class ProbeEvaluationPlan(EvaluationPlan):
    """Unadapted predictions come from stored features. Test-time adapters run the whole network."""

    def __init__(self, probes: ProbePlan, model: Job[ProbeSettings]) -> None:
        super().__init__(probes.config, probes.add, probes.data, model, None)
        self.probes = probes

    def _add_prediction_job(
        self, name: str, model: Job[Any], sets: list[DataJob], way: EvaluationMode, split: str
    ) -> Job[PredictionSettings]:
        if way.adaptation or way.frozen:
            return super()._add_prediction_job(name, model, sets, way, split)
        images: dict[str, Sequence[DataJob]] = {"sets": sets}
        if self.validation_fraction:
            images["clean"] = [self.data.clean]
        elif self.config.evaluation.temperature:
            images["validation"] = self.data.list_scored_jobs("validation", [""])
        inputs = {role: list(map(self.probes.add_features, jobs)) for role, jobs in images.items()}
        severities = [job.settings.condition.severity for job in sets]
        settings = PredictionSettings(
            split=split, severities=severities, adaptation=None, validation=self.validation_fraction
        )
        image_count = sum(map(count_images, images.values()))
        cost = Cost(image_count, READOUT_SECONDS, 300 + 2 * FEATURE_MB * image_count)
        return self.add("readouts", name, settings, {**inputs, "run": [model]}, [], cost)
