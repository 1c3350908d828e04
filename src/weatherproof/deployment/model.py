"""The model argument of the deployment functions."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path

from weatherproof.errors import UserError
from weatherproof.models.weights import TrainedClassifier, load_classifier

type ModelSource = str | Path | TrainedClassifier


def resolve_model(model: ModelSource, allow: str | Collection[str] = ()) -> TrainedClassifier:
    """Return `model`, or what `load_classifier` loads from that path. It must name its classes."""
    if isinstance(model, TrainedClassifier):
        return model
    if not isinstance(model, str | PathLike):
        raise UserError(
            "model must be the path of a stored model, or what load_classifier returns, since "
            f"those state their classes and preprocessing. Got {type(model).__name__}."
        )
    if not (trained := load_classifier(model, allow)).classes:
        raise UserError(f"{model} has no named classes, so it can only be fine-tuned.")
    return trained
