"""The settings that each kind of model is trained with, and the code that it runs."""

import os
from collections.abc import Iterator
from typing import Any

from weatherproof.config.checkpoints import resolve_checkpoint
from weatherproof.config.networks import get_classifier_spec, get_framing, get_traits
from weatherproof.config.settings import Config
from weatherproof.models.architectures import describe_architecture
from weatherproof.pipeline.job import Code
from weatherproof.pipeline.store.fingerprint import compute_fingerprints
from weatherproof.registry import get_entry
from weatherproof.registry.entries import (
    Classifier,
    Component,
    TrainingMethod,
)
from weatherproof.runtime.files import get_cached
from weatherproof.schema.fields import is_custom, is_on_hub
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import PretrainedSettings, RunSettings
from weatherproof.schema.weights import WeightsSource


def get_run_settings(config: Config, classifier: str, method: str, seed: int) -> RunSettings:
    return RunSettings(
        classifier=get_classifier_spec(config, classifier),
        method=config.make_spec(get_entry(TrainingMethod, method)),
        training=config.training.resolve_recipe(classifier, config.is_pretrained(classifier)),
        sets_train_mode=get_traits(config, classifier).arrives_in_eval or None,
        fits_complex_head=_has_complex_head(classifier) or None,
        trains_method=_has_method_parameters(config, classifier, method) or None,
        seed=seed,
        **get_shared_settings(config),
    )


def _has_complex_head(classifier: str) -> bool:
    return is_on_hub(classifier) and not describe_architecture(classifier).has_linear_head


def _has_method_parameters(config: Config, classifier: str, method: str) -> bool:
    if not is_custom(method):
        return False
    from weatherproof.training.method_parameters import has_trainable_parameters

    entries = [get_entry(TrainingMethod, method), get_entry(Classifier, classifier)]
    specs = config.make_spec(entries[0]), get_classifier_spec(config, classifier)
    size = get_framing(config, classifier).size
    code = sorted(
        compute_fingerprints("runs", [(entry.id, entry.target) for entry in entries]).items()
    )
    return bool(get_cached([specs, size, code], [], lambda: has_trainable_parameters(*specs, size)))


def uses_hub_weights(config: Config, classifier: str) -> bool:
    """Whether the weights come from Hugging Face. Any others need the dataset's class names."""
    return get_entry(Classifier, classifier).on_hub and classifier not in config.weights


def get_pretrained_settings(
    config: Config, classifier: str, framing: Framing
) -> PretrainedSettings:
    weights = config.weights.get(classifier)
    if uses_hub_weights(config, classifier):
        weights = resolve_checkpoint(config.directory, classifier).sha256
    spec = get_classifier_spec(config, classifier)
    return PretrainedSettings(classifier=spec, framing=framing, weights=weights)


def get_code(config: Config, *entries: Component) -> Code:
    """Return the components of `entries`, and the files in `reads`, `weights` and `custom`."""
    declared_paths = [path for entry in entries for path in config.reads.get(entry.name, [])]
    weights = [config.weights[entry.name] for entry in entries if entry.name in config.weights]
    declared_paths += [WeightsSource.parse(value).name for value in weights]
    named_paths = _find_named_files([config.custom.get(entry.name, {}) for entry in entries])
    components = {entry.id: entry.target for entry in entries}
    return Code(components=components, files=sorted({*declared_paths, *named_paths}))


def _find_named_files(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_named_files(item)
    elif isinstance(value, str) and os.path.isfile(os.path.expanduser(value)):
        yield value


def get_shared_settings(config: Config) -> dict[str, Any]:
    return {"validation": config.validation_fraction, "precision": config.compute.precision}
