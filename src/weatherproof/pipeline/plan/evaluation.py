"""Planning the jobs that score one model, for each adaptation, stream and corruption."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import inf
from typing import Any, NamedTuple, Protocol

from weatherproof.adaptation import defaults
from weatherproof.config.checks import supports_adaptation
from weatherproof.config.networks import get_traits
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.pipeline.job import Cost, Job
from weatherproof.pipeline.plan import costs
from weatherproof.pipeline.plan.data import DataJob, DataPlan, count_images
from weatherproof.pipeline.stages import PredictionRow
from weatherproof.pipeline.store.index import Inputs
from weatherproof.registry import get_entry
from weatherproof.registry.adaptations import BatchnormSettings
from weatherproof.registry.entries import Adaptation, Classifier, Component
from weatherproof.schema.conditions import SEVERITIES, SITE, TEST, TRAIN
from weatherproof.schema.fields import Section
from weatherproof.schema.jobs import (
    ADAPTED_PIXELS,
    PRIORS,
    AdapterSettings,
    PredictionSettings,
    PriorSettings,
    Stream,
)
from weatherproof.schema.spec import Spec

DataJobLookup = Callable[[list[str]], list[DataJob]]  # from names of corruptions to their sets

MAX_HOLDOUT_IMAGES = 2500  # of each condition, when a pretrained network's N is chosen


class AddJob(Protocol):
    def __call__[S: Section](
        self,
        stage: str,
        name: str,
        settings: S,
        inputs: Inputs,
        code: list[Component],
        cost: Cost,
        /,
    ) -> Job[S]: ...


class EvaluationMode(NamedTuple):
    """An adaptation, and the stream in which it receives the test images."""

    label: str
    stream_name: str = "reset"
    adaptation: Spec | None = None
    stream: Stream | None = None
    on_curve: bool = False
    frozen: Spec | None = None  # adapts the model once, beforehand


class EvaluationPlan:
    def __init__(
        self, config: Config, add: AddJob, data: DataPlan, model: Job[Any], seed: int | None
    ) -> None:
        """`seed` is None for a trained model, which has its own."""
        self.config, self.add, self.data, self.model, self.seed = config, add, data, model, seed
        self.network: Spec = model.settings.classifier
        self.traits = get_traits(config, self.network.name)
        self.is_pretrained, self.validation_fraction = seed is not None, config.validation_fraction
        self.common_settings: dict[str, Any] = {"validation": self.validation_fraction}
        self.is_large = self.is_pretrained or get_entry(Classifier, self.network.name).on_hub
        if self.is_large:  # float32 for a fine-tuned one, so that its export gives the same labels
            self.common_settings["precision"] = (
                config.compute.precision if self.is_pretrained else "float32"
            )
        if self.is_pretrained and config.evaluation.logits == "dataset":
            self.common_settings["class_subset"] = True

    def plan_rows(self, corruptions: list[str], draws_curve: bool) -> list[PredictionRow]:
        """Add the evaluation jobs, and return where each result will be stored."""
        modes = [*self._list_modes(), *(self._list_curve_modes() if draws_curve else ())]
        split = self.config.evaluation.split
        return list(
            self._plan_rows(modes, corruptions, split, partial(self.data.list_scored_jobs, split))
        )

    def plan_validation_rows(self, corruptions: list[str]) -> list[PredictionRow]:
        """Add the jobs that score the validation split, for model selection."""
        modes = [mode for mode in self._list_modes() if mode.stream_name == "reset"]
        return list(
            self._plan_rows(modes, corruptions, "validation", self.data.list_selection_jobs)
        )

    def _plan_rows(
        self,
        modes: list[EvaluationMode],
        corruptions: list[str],
        split: str,
        get_sets: DataJobLookup,
    ) -> Iterator[PredictionRow]:
        locations_by_mode = [
            (mode, self._plan_scoring(mode, corruptions, split, get_sets)) for mode in modes
        ]
        for corruption, (mode, locations) in product(corruptions, locations_by_mode):
            if locations[corruption]:
                is_fixed = mode.adaptation is None
                yield PredictionRow(
                    adaptation=mode.label,
                    stream=mode.stream_name,
                    corruption=corruption,
                    stored=dict(sorted(locations[corruption].items())),
                    on_curve=mode.on_curve,
                    model=self._get_weights_job(mode, corruption).address if is_fixed else None,
                )

    def _list_modes(self) -> Iterator[EvaluationMode]:
        """Yield the unadapted mode, then each adaptation in each stream."""
        fixed_stream = Stream(batch_size=64) if self.traits.depends_on_batch else None
        yield EvaluationMode("none", stream=fixed_stream)
        evaluation = self.config.evaluation
        entries = [
            get_entry(Adaptation, name)
            for name in evaluation.adapted
            if supports_adaptation(self.traits, name)
        ]
        for entry in (entry for entry in entries if entry.frozen):
            yield EvaluationMode(
                entry.name, stream=fixed_stream, frozen=self.config.make_spec(entry)
            )
        for entry, name in product(
            (entry for entry in entries if not entry.frozen), evaluation.streams
        ):
            spec, batch_size = self._resolve_spec(entry)
            if self._has_constant_output(spec, batch_size):
                raise UserError(
                    f"evaluation.adaptations: under {entry.name}, batch_size=1 makes the output of "
                    f"{self.network.name} constant, because a batch norm receives one value per "
                    "channel from a lone image. Raise its batch_size, or batchnorm.prior."
                )
            # Without state, continual is the same as reset, and shares its jobs.
            across = name if name == "mixed" or (name == "continual" and entry.learns) else None
            shuffle = entry.shuffle and name != "sorted"
            yield EvaluationMode(
                entry.name,
                name,
                spec,
                Stream(batch_size=batch_size, shuffle=shuffle, across=across),
            )

    def _list_curve_modes(self) -> Iterator[EvaluationMode]:
        settings = self.config.get_section(BatchnormSettings)
        priors = {"curve-zero": 0, "curve-prior": settings.prior}
        for batch_size, (label, prior) in product(settings.curve, priors.items()):
            spec = Spec(name="batchnorm", options={"prior": prior})
            if self.traits.batch_norm and not self._has_constant_output(spec, batch_size):
                yield EvaluationMode(
                    label, "reset", spec, Stream(batch_size=batch_size), on_curve=True
                )

    def _has_constant_output(self, spec: Spec, batch_size: int | None) -> bool:
        entry = get_entry(Adaptation, spec.name)
        uses_only_batch_statistics = spec.options.get("prior") == 0 or (
            entry.needs == "affine_norm" and entry.name not in defaults.SMALL_BATCH_METHODS
        )
        return (
            batch_size == 1 and self.traits.requires_multiple_samples and uses_only_batch_statistics
        )

    def _resolve_spec(self, entry: Adaptation) -> tuple[Spec, int | None]:
        """Split an adaptation's settings into its constructor's arguments and its batch size."""
        options = dict(self.config.make_spec(entry).options)
        requested_size = options.pop("batch_size", 64)
        batch_size = entry.batch_size(
            self._get_default_batch_size(entry) if requested_size == "auto" else requested_size
        )
        if batch_size and entry.section and "optimiser" in options:
            options = self._fill_gradient_defaults(entry.name, options, batch_size)
        return Spec(name=entry.name, options=options), batch_size

    def _get_default_batch_size(self, entry: Adaptation) -> int:
        if entry.needs == "batch_norm" or not entry.section:
            return 64 if self.is_large else 256
        is_cifar = self.config.dataset.kind.startswith("cifar")
        return defaults.CIFAR_BATCH_SIZE if is_cifar else defaults.IMAGENET_BATCH_SIZE

    def _fill_gradient_defaults(
        self, name: str, requested: dict[str, Any], batch_size: int
    ) -> dict[str, Any]:
        """The values become part of the address, so a corrected default reruns only its users."""
        options = dict(requested)
        options["optimiser"], options["rate"] = defaults.resolve_optimiser(
            name,
            options["optimiser"],
            options["rate"],
            self.data.size,
            batch_size,
            self.traits,
        )
        if name in defaults.ROID_METHODS and options["optimiser"] == "sgd":
            options["nesterov"] = True
        if (name, self.config.dataset.kind) == ("eata", "cifar-100-c"):
            options |= {
                key: value for key, value in defaults.EATA_CIFAR_100.items() if options[key] is None
            }
        return options

    def _plan_scoring(
        self, mode: EvaluationMode, corruptions: list[str], split: str, get_sets: DataJobLookup
    ) -> dict[str, dict[int, tuple[str, str]]]:
        """Add the jobs. Return each corruption's (address, key) of scores, by severity."""
        locations: dict[str, dict[int, tuple[str, str]]] = {name: {} for name in corruptions}
        for title, sets, clean_for in self._group_sets(mode, corruptions, get_sets):
            if not sets:
                continue
            model = self._get_weights_job(mode, title)
            title = title if split == self.config.evaluation.split else f"{split}-{title}"
            job = self._add_prediction_job(f"{model.name}-on-{title}", model, sets, mode, split)
            for key, data in zip(job.settings.keys, sets, strict=True):
                _, corruption, severity = data.settings.condition
                for name in [corruption] if corruption else clean_for:
                    locations[name][severity] = job.address, key
        return locations

    def _group_sets(
        self, mode: EvaluationMode, corruptions: list[str], get_sets: DataJobLookup
    ) -> Iterator[tuple[str, list[DataJob], list[str]]]:
        """Yield each job's title, its sets, and the corruptions whose severity 0 it gives."""
        if mode.stream and mode.stream.across:
            sets = [job for name in corruptions for job in get_sets([name])]
            for severity in (*SEVERITIES, SITE):
                level_sets = [job for job in sets if job.settings.condition.severity == severity]
                yield (
                    f"{mode.stream_name}-{'sites' if severity == SITE else severity}",
                    level_sets,
                    [],
                )
        elif self.is_pretrained and not mode.frozen:  # expensive: score the clean set once
            if not mode.on_curve:
                yield "clean", get_sets([""]), corruptions
            yield from ((name, get_sets([name]), []) for name in corruptions)
        else:
            yield from ((name, get_sets(["", name]), [name]) for name in corruptions)

    def _get_weights_job(self, mode: EvaluationMode, corruption: str) -> Job[Any]:
        """Return the model's job, or that of a copy with the statistics of `corruption`."""
        if not mode.frozen:
            return self.model
        site_set = self.data.jobs[self.data.conditions.get_adaptation_condition(corruption)]
        settings = AdapterSettings(adaptation=mode.frozen, batch_size=None, **self.common_settings)
        cost = costs.estimate_inference_cost(
            self.network, count_images([site_set]), 128, self.data.size
        )
        name, inputs = f"{self.model.name}-at-{corruption}", self._get_inputs([site_set])
        return self.add("sites", name, settings, inputs, self._get_components(mode.frozen), cost)

    def _add_prediction_job(
        self, name: str, model: Job[Any], sets: list[DataJob], mode: EvaluationMode, split: str
    ) -> Job[PredictionSettings]:
        spec, stream = mode.adaptation, mode.stream
        inputs, code = self._get_inputs(sets) | {"run": [model]}, self._get_components(spec)
        if self.config.evaluation.temperature and not self.validation_fraction:
            inputs["validation"] = self.data.list_scored_jobs("validation", [""])
        entry = get_entry(Adaptation, spec.name) if spec else None
        batch_size = self._get_effective_batch_size(mode, sets)
        if spec and stream and entry:
            suffix = f"{f'-{spec.name}' * entry.learns}-n{stream.batch_size or 'all'}"
            name += suffix
            if entry.section and spec.options.get("prior") == "auto":
                inputs["prior"] = [
                    self._add_prior_job(self.model.name + suffix, entry, stream, batch_size)
                ]
            if entry.prepares(spec.options):
                inputs["state"] = [
                    self._add_preparation_job(self.model.name + suffix, spec, batch_size)
                ]
        settings = PredictionSettings(
            split=split,
            severities=[job.settings.condition.severity for job in sets],
            adaptation=spec,
            stream=stream,
            seed=self.seed if stream else None,
            **self.common_settings,
        )
        image_count = self._count_scored_images(sets)
        cost = costs.estimate_inference_cost(
            self.network, image_count, batch_size, self.data.size, entry
        )
        stage = "evaluations" if self.is_large or (entry and entry.learns) else "predictions"
        return self.add(stage, name, settings, inputs, code, cost)

    def _count_scored_images(self, sets: list[DataJob]) -> float:
        training_sets = [job for job in sets if job.settings.condition.split == "train"]
        return count_images(sets) - count_images(training_sets) * (
            1 - (self.validation_fraction or 1)
        )

    def _get_effective_batch_size(self, mode: EvaluationMode, sets: list[DataJob]) -> int:
        """Return the number of images that are in memory at once."""
        if mode.stream is None:
            return 64
        largest = (
            count_images(sets) if mode.stream.across else max(count_images([job]) for job in sets)
        )
        limit = ADAPTED_PIXELS // self.data.size**2
        if (batch_size := min(largest, mode.stream.batch_size or limit)) > limit:
            raise UserError(
                f"evaluation.adaptations: {mode.label} would adapt {batch_size:,} images "
                f"together. At this dataset.size the limit is {limit:,}. Lower its batch_size."
            )
        return batch_size

    def _add_prior_job(
        self, name: str, entry: Adaptation, stream: Stream, batch_size: int
    ) -> Job[Any]:
        split = self.config.holdout_split
        max_images = MAX_HOLDOUT_IMAGES if self.is_pretrained else None
        holdout_sets = self.data.list_scored_jobs(split, self.config.holdouts)
        settings = PriorSettings(
            batch_size=stream.batch_size, images=max_images, seed=self.seed, **self.common_settings
        )
        image_count = min(
            self._count_scored_images(holdout_sets), len(holdout_sets) * (max_images or inf)
        )
        cost = costs.estimate_inference_cost(
            self.network, len(PRIORS) * image_count, batch_size, self.data.size, entry
        )
        stage = "searches" if self.is_large else "priors"
        inputs = self._get_inputs(holdout_sets) | {"duplicates": [*self.data.get_exclusions(split)]}
        return self.add(stage, name, settings, inputs, self._get_components(None), cost)

    def _add_preparation_job(self, name: str, spec: Spec, batch_size: int) -> Job[Any]:
        """Use the clean training images or else, as EATA's authors do, the clean test images."""
        if not (clean := self.data.jobs.get(TRAIN) or self.data.jobs.get(TEST)):
            raise UserError(
                f"evaluation.adaptations: {spec.name} needs clean images. Set dataset.clean, or "
                f"{spec.name}.beta to 0."
            )
        image_count = min(defaults.MAX_FISHER_IMAGES, count_images([clean]))
        settings = AdapterSettings(
            adaptation=spec,
            batch_size=batch_size,
            images=image_count,
            seed=self.seed,
            **self.common_settings,
        )
        cost = costs.estimate_inference_cost(
            self.network, image_count, batch_size, self.data.size, get_entry(Adaptation, spec.name)
        )
        inputs = {"run": [self.model], "clean": [clean]}
        return self.add("adapters", name, settings, inputs, self._get_components(spec), cost)

    def _get_inputs(self, sets: list[DataJob]) -> dict[str, list[Job[Any]]]:
        return {
            "run": [self.model],
            "sets": sets,
            "clean": [self.data.clean] if self.validation_fraction else [],
        }

    def _get_components(self, adaptation: Spec | None) -> list[Component]:
        network = get_entry(Classifier, self.network.name)
        return [network, get_entry(Adaptation, adaptation.name)] if adaptation else [network]
