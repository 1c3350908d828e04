"""The jobs that fit a variation model and evaluate it."""

from weatherproof.config.settings import Config
from weatherproof.pipeline.job import Cost, Job
from weatherproof.pipeline.plan import costs
from weatherproof.pipeline.plan.costs import PROCESS_MB, estimate_pass_cost, get_relative_size
from weatherproof.pipeline.plan.data import DataPlan, TrainingSet, count_images
from weatherproof.pipeline.plan.evaluation import AddJob
from weatherproof.pipeline.plan.models import get_shared_settings
from weatherproof.pipeline.store.index import Inputs
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Classifier, Component, TrainingMethod, VariationModel
from weatherproof.schema.jobs import RunSettings, SplitSettings, VariationSettings
from weatherproof.schema.settings import Recipe
from weatherproof.schema.spec import Spec

CUSTOM_ITERATIONS = 2000
THUMBNAIL_SIZE = 32  # pixels


def add_variation_jobs(
    config: Config, add: AddJob, data: DataPlan, trained_for: TrainingSet, name: str, seed: int
) -> tuple[Job[VariationSettings], Job[SplitSettings]]:
    """Add and return the training job and the diagnostics job of the variation model `name`."""
    title = "-".join([name, *trained_for, f"seed{seed}"])
    settings = make_variation_settings(config, name, seed)
    data_inputs: Inputs = {
        "clean": [data.clean],
        "corrupted": data.list_corrupted_jobs(trained_for),
    }
    entry = get_entry(VariationModel, name)
    code: list[Component] = [entry]
    judge: Inputs = {"judge": [_add_judge(config, add, data, entry.needs_reference)]}
    training_inputs = {**data_inputs, **judge} if entry.needs_reference else data_inputs
    model = add(
        "variations",
        title,
        settings,
        training_inputs,
        code,
        _estimate_training_cost(settings, data.size),
    )
    inputs = {**data_inputs, "variation": [model], **judge}
    split = SplitSettings(validation=settings.validation)
    cost = _estimate_diagnostics_cost(settings.variation, data.size)
    return model, add("diagnostics", title, split, inputs, code, cost)


def _add_judge(config: Config, add: AddJob, data: DataPlan, is_reference: bool) -> Job[RunSettings]:
    image_count = count_images([data.clean])
    settings = make_judge_settings(config, image_count, is_reference or data.size > THUMBNAIL_SIZE)
    code = [get_entry(Classifier, settings.classifier.name), get_entry(TrainingMethod, "vanilla")]
    cost = costs.estimate_training_cost(
        settings, None, image_count, min(data.size, 2 * THUMBNAIL_SIZE)
    )
    return add("judges", "judge", settings, {"clean": [data.clean]}, code, cost)


def make_judge_settings(config: Config, image_count: int, thumbnails: bool) -> RunSettings:
    """Return the settings of a small clean-trained classifier, independent of `config.training`."""
    thumbnail_spec = Spec(name="resnet-thumbnail", options={})
    epochs = min(50, max(1, round(40_000 / image_count)))
    return RunSettings(
        classifier=thumbnail_spec
        if thumbnails
        else Spec(name="cnn", options={"width": 16, "hidden": 128}),
        method=Spec(name="vanilla", options={}),
        training=Recipe(epochs=epochs, batch_size=64, optimiser="adamw", schedule="one-cycle"),
        seed=0,
        **get_shared_settings(config),
    )


def make_variation_settings(config: Config, name: str, seed: int) -> VariationSettings:
    options = dict(config.make_spec(entry := get_entry(VariationModel, name)).options)
    iterations = options.pop("iterations", 1 if entry.needs_reference else CUSTOM_ITERATIONS)
    spec = Spec(name=name, options=options)
    return VariationSettings(
        variation=spec, iterations=iterations, seed=seed, **get_shared_settings(config)
    )


def _estimate_training_cost(settings: VariationSettings, size: int) -> Cost:
    spec, entry = settings.variation, get_entry(VariationModel, settings.variation.name)
    effort = 1
    if entry.needs_reference:  # it uses fewer images as their size grows
        size, effort = min(size, 2 * THUMBNAIL_SIZE), spec.options.get("effort", 1)
    pass_cost = estimate_pass_cost(VariationModel, spec, size)
    batch_size = spec.options.get("batch_size", 32)
    seconds = entry.passes(batch_size) * pass_cost.seconds * effort
    working_mb = entry.learner_images * batch_size * pass_cost.megabytes
    resident_mb = entry.resident_mb * max(1, get_relative_size(entry, spec, "width")) ** 2
    return Cost(settings.iterations, seconds, PROCESS_MB + resident_mb + working_mb)


def _estimate_diagnostics_cost(spec: Spec, size: int) -> Cost:
    pass_cost = estimate_pass_cost(VariationModel, spec, size)
    return Cost(
        2000,
        2 * pass_cost.seconds,
        PROCESS_MB + 300 + 64 * pass_cost.megabytes + 10 * (size / 32) ** 2,
    )
