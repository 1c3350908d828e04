"""The jobs of one config, or one point of a sweep: its data, its models and their scores."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from weatherproof.config.networks import get_framing
from weatherproof.config.sweep import SweepPoint
from weatherproof.pipeline import stages
from weatherproof.pipeline.job import Cost, Job
from weatherproof.pipeline.plan import costs, models
from weatherproof.pipeline.plan.conditions import Conditions, TrainingSet
from weatherproof.pipeline.plan.data import DataPlan, count_images
from weatherproof.pipeline.plan.dataset_scan import ScanCache
from weatherproof.pipeline.plan.evaluation import EvaluationPlan
from weatherproof.pipeline.plan.probes import ProbeEvaluationPlan, ProbePlan
from weatherproof.pipeline.plan.variations import add_variation_jobs
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store.index import Inputs, JobIndex
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Classifier, Component, TrainingMethod, VariationModel
from weatherproof.schema.conditions import SPLITS, Condition
from weatherproof.schema.fields import Section
from weatherproof.schema.jobs import RunSettings, VariationSettings


class Grid:
    """Adds the jobs of `point` to `index`. `runs` and `variations` list its models."""

    def __init__(self, point: SweepPoint, index: JobIndex, scans: ScanCache) -> None:
        self.conditions = Conditions(point.config, scans)
        self.index, self.swept = index, point.swept
        self.baselines = self._list_missing_baselines()
        methods = [*self.baselines, *point.config.methods]
        self.config = config = self.conditions.config.model_copy(update={"methods": methods})
        framings = {name: get_framing(config, name) for name in config.classifiers}
        data_plans = {
            framing: DataPlan(self.conditions, index, framing)
            for framing in dict.fromkeys(framings.values())
        }
        self.data = next(iter(data_plans.values())).jobs
        self.size = max(framing.size for framing in data_plans)
        self.variations: dict[str, stages.VariationRow] = {}
        self.runs = [
            row
            for classifier, method in product(config.classifiers, config.methods)
            for row in self._add_runs(data_plans[framings[classifier]], classifier, method)
        ]

    def _list_missing_baselines(self) -> list[str]:
        """A selection without labels must be able to fall back on the unadapted model.

        A study of one trained method selects no method, so its cost is not doubled.
        """
        conditions = self.conditions
        first, *others = conditions.config.method_entries
        if not (others or first.is_probe):
            return []
        contents = (
            conditions.available.get(condition) for condition in conditions.selection_conditions
        )
        if all(content is None or content.is_labelled for content in contents):
            return []
        trained = (
            entry for entry in conditions.config.method_entries if entry.trains_on != "nothing"
        )
        baselines = dict.fromkeys(
            "linear-probe" if entry.is_probe else "vanilla" for entry in trained
        )
        return [name for name in baselines if name not in conditions.config.methods]

    def _add_runs(self, data: DataPlan, classifier: str, method: str) -> Iterator[stages.RunRow]:
        config, entry = self.config, get_entry(TrainingMethod, method)
        trains_on = entry.trains_on
        variations = config.variations if trains_on == "variation" else [""]
        training_sets = (
            self.conditions.list_training_sets()
            if trains_on in ("variation", "corrupted")
            else [TrainingSet()]
        )
        draws_curve = method == ("vanilla" if "vanilla" in config.methods else config.methods[0])
        for variation, trained_for, seed in product(variations, training_sets, config.seeds):
            name = "-".join([method, classifier, variation, *trained_for, f"seed{seed}"])
            inputs = self._get_training_inputs(data, entry, variation, trained_for, seed)
            if config.is_pretrained(classifier) or trains_on == "nothing":
                inputs["pretrained"] = [self._add_pretrained(data, classifier)]
            if trains_on == "nothing":
                (run,) = inputs["pretrained"]
            elif entry.is_probe:
                probes = ProbePlan(config, self._add_job, data, *inputs["pretrained"])
                run = probes.add_probe(name, entry, inputs, seed)
            else:
                settings = models.get_run_settings(config, classifier, method, seed)
                run = self._add_classifier(data, name, settings, inputs)
            columns = self._get_model_columns(run, variation, trained_for, seed)
            tests_all = config.evaluation.transfer or not trained_for.corruptions
            tested = config.corruptions if tests_all else columns["train_corruption"].split("+")
            stream_seed = seed if trains_on == "nothing" else None
            scoring = (
                ProbeEvaluationPlan(probes, run)
                if entry.is_probe
                else EvaluationPlan(config, self._add_job, data, run, stream_seed)
            )
            predictions = scoring.plan_rows(tested, draws_curve)
            reports_validation = config.evaluation.split == "validation"
            validation = predictions if reports_validation else scoring.plan_validation_rows(tested)
            yield stages.RunRow(
                classifier=classifier,
                method=method,
                predictions=predictions,
                validation=validation,
                overlaps=[job.address for split in SPLITS for job in data.get_exclusions(split)],
                **columns,
            )

    def _get_training_inputs(
        self,
        data: DataPlan,
        method: TrainingMethod,
        variation: str,
        trained_for: TrainingSet,
        seed: int,
    ) -> dict[str, list[Job[Any]]]:
        """Every method that trains for a site receives the site's partial labels."""
        if not trained_for.corruptions:
            return {}
        contents = map(
            self.conditions.available.get, self.conditions.list_training_conditions(trained_for)
        )
        has_partial_labels = any(
            content and content.labelled_count and not content.is_labelled for content in contents
        )
        reads_corrupted = method.reads_corrupted or has_partial_labels
        return {
            "corrupted": data.list_corrupted_jobs(trained_for) if reads_corrupted else [],
            "variation": [self._add_variation(data, variation, trained_for, seed)]
            if variation
            else [],
        }

    def _add_pretrained(self, data: DataPlan, classifier: str) -> Job[Any]:
        entry = get_entry(Classifier, classifier)
        settings = models.get_pretrained_settings(self.config, classifier, data.framing)
        has_classes = models.uses_hub_weights(self.config, classifier)
        inputs = {} if has_classes else {"classes": [next(iter(data.jobs.values()))]}
        cost = costs.estimate_inference_cost(settings.classifier, 1, 1, data.size)
        return self._add_job("pretrained", classifier, settings, inputs, [entry], cost)

    def _add_classifier(
        self, data: DataPlan, name: str, settings: RunSettings, inputs: Inputs
    ) -> Job[RunSettings]:
        spec = next((job.settings.variation for job in inputs.get("variation", [])), None)
        code = [
            get_entry(Classifier, settings.classifier.name),
            get_entry(TrainingMethod, settings.method.name),
        ]
        code += [get_entry(VariationModel, spec.name)] if spec else []
        cost = costs.estimate_training_cost(settings, spec, count_images([data.clean]), data.size)
        inputs = {"clean": [data.clean], **inputs}
        framing = data.framing if self.conditions.source.fit == "crop" else None
        # The dataset's own validation set only adds a curve, so it is not an input.
        validation = None if settings.validation else data.jobs.get(Condition("validation"))
        fields = {"framing": framing, "curve_data": validation and validation.address}
        return self._add_job("runs", name, settings, inputs, code, cost, **fields)

    def _add_variation(
        self, data: DataPlan, name: str, trained_for: TrainingSet, seed: int
    ) -> Job[VariationSettings]:
        seed = seed if self.config.variation_seeds == "per-seed" else 0
        title = "-".join([name, *trained_for, f"seed{seed}"])
        if row := self.variations.get(key := f"{title} {data.framing}"):
            return self.index.jobs[row.job]
        model, diagnostics = add_variation_jobs(
            self.config, self._add_job, data, trained_for, name, seed
        )
        columns = self._get_model_columns(model, name, trained_for, seed)
        self.variations[key] = stages.VariationRow(diagnostics=diagnostics.address, **columns)
        return model

    def _add_job[S: Section](
        self,
        stage: str,
        name: str,
        settings: S,
        inputs: Inputs,
        code: list[Component],
        cost: Cost,
        **options: Any,
    ) -> Job[S]:
        data_jobs = [job for jobs in inputs.values() for job in jobs if job.stage == "data"]
        pixels_mb = costs.estimate_pixels_mb(
            [count_images([job]) for job in data_jobs], self.size, STAGES[stage].role == "model"
        )
        cost = cost._replace(megabytes=cost.megabytes + pixels_mb)
        return self.index.add_job(
            stage, name, settings, inputs, models.get_code(self.config, *code), cost, **options
        )

    def _get_model_columns(
        self, job: Job[Any], variation: str, trained: TrainingSet, seed: int
    ) -> dict[str, Any]:
        corruptions = [
            name for name in self.config.corruptions if name in trained.corruptions.split("+")
        ]
        columns = {"train_corruption": "+".join(corruptions), "train_severity": trained.severities}
        return {
            **columns,
            "variation": variation,
            "seed": seed,
            "job": job.address,
            "swept": self.swept,
        }
