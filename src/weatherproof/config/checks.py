"""Validating combinations of settings that are each valid alone."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from weatherproof.config.networks import (
    get_classifier_spec,
    get_framing,
    get_input_size,
    get_traits,
)
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.layout import DATASET_SCAN_FILE
from weatherproof.models.architectures import list_timm_names, suggest_timm_name
from weatherproof.registry import get_built_in_entries, get_entry
from weatherproof.registry.adaptations import BatchnormSettings
from weatherproof.registry.entries import (
    Adaptation,
    Classifier,
    Component,
    TrainingMethod,
    Traits,
    VariationModel,
)
from weatherproof.schema.fields import is_custom, is_on_hub, suggest_nearest
from weatherproof.schema.weights import WeightsSource


def find_conflicts(config: Config) -> Iterator[str]:
    """Yield an error message for each conflict between settings."""
    yield from _check_dataset(config)
    yield from _check_corruptions(config)
    yield from _check_overrides(config)
    yield from _check_style(config.report.style)
    if errors := list(_check_custom_classes(config)):
        yield from errors
    else:
        yield from (*_check_combinations(config), *_check_networks(config))


def supports_adaptation(traits: Traits, adaptation: str) -> bool:
    """Return whether a network with `traits` has the layers that `adaptation` requires."""
    requirement = get_entry(Adaptation, adaptation).needs
    return requirement is None or bool(getattr(traits, requirement))


def list_network_notices(config: Config) -> Iterator[str]:
    """Yield notices on how each network is scored, adapted and resized."""
    if "nothing" in config.training_data_kinds and config.evaluation.logits == "dataset":
        yield "Pretrained networks are scored over the logits of the dataset's classes only."
    elif "nothing" in config.training_data_kinds:
        yield (
            "Pretrained networks are scored over all their logits (ImageNet's 1,000 classes), even "
            "if the dataset has fewer. For ImageNet-R or -A, set evaluation.logits: dataset."
        )
    for name in config.classifiers:
        traits = get_traits(config, name)
        if skipped := [
            adaptation
            for adaptation in config.evaluation.adapted
            if not supports_adaptation(traits, adaptation)
        ]:
            yield f"{name} lacks the norm layers for {', '.join(skipped)}, which it runs without."
        if is_on_hub(name):
            size = get_framing(config, name).size
            if size != (input_size := get_input_size(get_classifier_spec(config, name), size)):
                yield f"{name} resizes the images from {size} to {input_size} pixels."


def _check_dataset(config: Config) -> Iterator[str]:
    source = config.source
    yield from (errors := list(source.list_config_errors()))
    is_scanned = (config.directory / DATASET_SCAN_FILE).exists()
    for root in (root for root in source.roots if not (errors or is_scanned or root.exists())):
        yield f"dataset.{'path' if root == source.path else 'clean'}: {root} does not exist."


def _check_corruptions(config: Config) -> Iterator[str]:
    tested, holdouts = config.corruptions, config.evaluation.holdout_corruptions
    trained = [name for entry in config.train_corruptions or [] for name in entry.split("+")]
    for key, names in (("corruptions", tested), ("evaluation.holdout_corruptions", holdouts)):
        for name in names:
            if "+" in name:
                yield f"{key}: a set such as {name} belongs in train_corruptions."
            elif (choices := config.source.corruptions) is not None and name not in choices:
                yield f"{key}: {name!r} is not valid. {suggest_nearest(name, choices)}"
    for name in (name for name in trained if name not in tested):
        yield f"train_corruptions: {name!r} is not in corruptions. {suggest_nearest(name, tested)}"
    for name in (name for name in holdouts if name in tested):
        yield f"evaluation.holdout_corruptions: {name} is also tested, so it may not choose N."
    if config.get_section(BatchnormSettings).prior == "auto" and not holdouts:
        yield "batchnorm.prior: auto needs evaluation.holdout_corruptions to choose on."


def _check_style(style: str | None) -> Iterator[str]:
    if style and not Path(style).expanduser().is_file():
        from matplotlib.style import available

        if style not in (choices := ["default", *available]):
            suggestion = suggest_nearest(style, choices)
            yield f"report.style: {style!r} is no file, nor matplotlib's. {suggestion}"


def _check_overrides(config: Config) -> Iterator[str]:
    choices = [*get_built_in_entries(Classifier), *config.classifiers]
    for name in (name for name in config.training.per_classifier if name not in choices):
        suggestion = suggest_nearest(name, choices)
        yield f"training.per_classifier.{name}: no such classifier. {suggestion}"
    used = [*config.methods, *config.classifiers, *config.variations, *config.evaluation.adapted]
    for key, names in (("custom", config.custom), ("reads", config.reads)):
        for name in (name for name in names if not (name in used and is_custom(name))):
            yield f"{key}.{name}: is no class of yours that this study uses."
    for name, paths in config.reads.items():
        for path in (path for path in paths if not Path(path).expanduser().exists()):
            yield f"reads.{name}: {Path(path).expanduser().absolute()} does not exist."


def _check_custom_classes(config: Config) -> Iterator[str]:
    calls: list[tuple[type[Component], list[str], list[str], dict[str, int]]] = [
        (TrainingMethod, config.methods, ["tools"], {}),
        (Classifier, config.classifiers, [], {"classes": 2, "size": 32}),
        (VariationModel, config.variations, [], {}),
        (Adaptation, config.evaluation.adaptations, ["network"], {}),
    ]
    job_options = {VariationModel: "iterations", Adaptation: "batch_size"}  # not passed on
    for kind, names, arguments, keywords in calls:
        for name in filter(is_custom, names):
            if kind is Classifier and re.match(r"(hf[-_]hub|timm):", name):
                advice = suggest_timm_name(name) or "Name timm/ARCHITECTURE.TAG, and set weights."
                yield f"classifiers: {name!r} is not valid. {advice}"
                continue
            options = dict(config.custom.get(name, {}))
            options.pop(job_options.get(kind, ""), None)
            try:
                signature = inspect.signature(get_entry(kind, name).load())
                takes_classes = kind is Adaptation and "classes" in signature.parameters
                signature.bind(
                    *arguments, **({"classes": 2} if takes_classes else keywords), **options
                )
            except UserError as error:
                yield f"{kind.kind}: {error}"
            except TypeError as error:
                yield f"{kind.kind}: {name} does not fit its arguments: {error}."


def _check_combinations(config: Config) -> Iterator[str]:
    """Check methods against classifiers, and both against the dataset."""
    evaluates_pretrained = "nothing" in config.training_data_kinds
    for name in config.classifiers:
        on_hub, file = get_entry(Classifier, name).on_hub, config.weights.get(name)
        for method in (
            entry.name for entry in config.method_entries if entry.is_probe and not on_hub
        ):
            yield f"methods: {method} needs a timm/NAME in classifiers, which {name} is not."
        if evaluates_pretrained and not (on_hub or file or is_custom(name)):
            yield f"methods: pretrained needs timm/NAME in classifiers, or weights for {name}."
        elif file:
            yield from _check_weights(config, name, WeightsSource.parse(file).path)
        elif on_hub and "." not in name and name[5:] in _list_architectures():
            yield f"classifiers: {name} needs the tag of its weights. {suggest_timm_name(name)}"
    for name in (name for name in config.weights if name not in config.classifiers):
        yield f"weights.{name}: is not among classifiers."
    if config.evaluation.logits == "dataset" and not evaluates_pretrained:
        yield "evaluation.logits: dataset needs pretrained in methods."
    if config.has_training_split and not config.source.has_training_images:
        yield f"methods: {config.dataset.kind} has no training images, so only pretrained can run."


def _list_architectures() -> set[str]:
    return {name.partition(".")[0] for name in list_timm_names()}


def _check_weights(config: Config, classifier: str, path: Path) -> Iterator[str]:
    if not path.is_file():
        yield f"weights.{classifier}: {path.absolute()} is not a file."
    elif path.resolve().is_relative_to((config.directory / "best").resolve()):
        yield (
            f"weights.{classifier}: this study replaces {path}, so each run would train again. "
            "Change the setting study, or copy the file."
        )


def _check_networks(config: Config) -> Iterator[str]:
    try:
        sizes = {get_framing(config, name).size for name in config.classifiers}
        traits = [get_traits(config, name) for name in config.classifiers]
    except UserError as error:
        yield str(error)
        return
    for name in config.variations if "variation" in config.training_data_kinds else []:
        entry = get_entry(VariationModel, name)
        min_size, size_multiple = entry.size_constraints(
            entry.section and config.get_section(entry.section)
        )
        for size in (size for size in sizes if size < min_size or size % size_multiple):
            requirement = f"a multiple of {size_multiple} that is at least {min_size}"
            yield f"dataset.size: {entry.name} needs {requirement}, not {size}."
    names = config.evaluation.adapted
    # A timm name does not show which layers it has, so planning only reports what is skipped.
    required = [] if any(map(is_on_hub, config.classifiers)) else names
    for name in (
        name for name in required if not any(supports_adaptation(entry, name) for entry in traits)
    ):
        layer = "batch norm" if get_entry(Adaptation, name).needs == "batch_norm" else "norm layer"
        yield (
            f"evaluation.adaptations: nothing can be adapted by {name}, since "
            f"{' and '.join(config.classifiers)} has no {layer}. cnn-bn has."
        )
    has_batch_norm = any(entry.batch_norm for entry in traits)
    if config.get_section(BatchnormSettings).curve and not (names and has_batch_norm):
        yield "batchnorm.curve: needs batchnorm in evaluation.adaptations."
    if config.evaluation.streams != ["reset"] and not names:
        yield "evaluation.streams: needs an adaptation in evaluation.adaptations."
