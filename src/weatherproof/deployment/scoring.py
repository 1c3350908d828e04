"""`evaluate`: scoring a model on labelled images."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.torch_dataset import wrap_dataset
from weatherproof.deployment.images import ImageFiles
from weatherproof.deployment.inference import iterate_outputs
from weatherproof.deployment.labelled import list_labelled_files
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.errors import UserError
from weatherproof.evaluation.abstention import RiskCoverage
from weatherproof.evaluation.datasets import predict_dataset
from weatherproof.evaluation.metrics import Outcomes, compute_wilson_interval
from weatherproof.evaluation.model import remap_labels
from weatherproof.formatting import format_count
from weatherproof.models.weights import TrainedClassifier
from weatherproof.runtime.machine import choose_device

ECE_BIN_COUNT = 15

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    recall: float


@dataclass(frozen=True)
class Threshold:
    """A `min_confidence` for `predict`, with its coverage and error on the scored images."""

    min_confidence: float
    coverage: float
    error: float


@dataclass(frozen=True)
class Evaluation:
    """Rates are percentages. `accuracy_interval` is Wilson's, at 95%."""

    images: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    balanced_accuracy: float
    ece: float
    nll: float
    brier: float
    classes: list[ClassScore]  # those that have images
    target_error: float
    threshold: Threshold | None  # None if the images show no threshold to meet `target_error`

    @classmethod
    def from_outcomes(
        cls, outcomes: Outcomes, classes: Sequence[str], target_error: float
    ) -> "Evaluation":
        scores, image_count = outcomes.compute_scores(ECE_BIN_COUNT), len(outcomes.labels)
        labels, counts, recalls = (x.tolist() for x in outcomes.compute_class_recalls())
        curve = RiskCoverage.from_predictions(outcomes.confidence, outcomes.correct)
        threshold = None
        if (point := curve.find_point(target_error)) is not None:
            lowest = 0 if curve.coverage[point] == 100 else curve.threshold[point]
            threshold = Threshold(*map(float, (lowest, curve.coverage[point], curve.error[point])))
        return cls(
            images=image_count,
            accuracy_interval=compute_wilson_interval(scores["accuracy"] / 100, image_count),
            balanced_accuracy=float(np.mean(recalls)),
            classes=list(map(ClassScore, (classes[label] for label in labels), counts, recalls)),
            target_error=target_error,
            threshold=threshold,
            **{name: scores[name] for name in ("accuracy", "ece", "nll", "brier")},
        )

    def __str__(self) -> str:
        low, high = self.accuracy_interval
        width = max(len("Class"), *(len(score.name) for score in self.classes))
        lines = [
            f"Accuracy {self.accuracy:.1f}% (95% interval {low:.1f} to {high:.1f}) on "
            f"{format_count(self.images, 'image')}",
            f"Balanced accuracy {self.balanced_accuracy:.1f}%, ECE {self.ece:.1f}%, "
            f"NLL {self.nll:.3f}",
            "",
            f"{'Class':{width}}  Images  Recall",
            *(f"{x.name:{width}}  {x.images:6,}  {x.recall:5.1f}%" for x in self.classes),
            "",
        ]
        return "\n".join([*lines, self._describe_threshold()])

    def _describe_threshold(self) -> str:
        goal = f"an error rate of at most {self.target_error:g}%"
        if not (threshold := self.threshold):
            required_count = int(np.ceil(100 / self.target_error)) - 1
            return (
                f"These images show no threshold for {goal}. That takes at least "
                f"{required_count:,} confident predictions without an error."
            )
        if threshold.coverage == 100:
            return f"The model has {goal} without abstaining."
        return (
            f"For {goal}, predict with --min-confidence {threshold.min_confidence:g}. That labels "
            f"{threshold.coverage:.1f}% of these images, {threshold.error:.1f}% of them wrongly."
        )


def evaluate(
    model: ModelSource | nn.Module,
    data: str | PathLike[str] | Dataset[Any],
    target_error: float = 5,
    **options: Any,
) -> Evaluation:
    """Score `model` on labelled images.

    Args:
        model: A path that `load_classifier` takes, or what it returns. With a dataset, also any
            network, or an adapter from `adapt`.
        data: A directory or archive of class directories, a label table, or a torch dataset.
        target_error: In percent. The result has the confidence threshold that meets it.
        **options: For files, `split`, `file_column` and `label_column`. For a dataset, those of
            `predict_dataset`, such as `batch_size` and `seed`.
    """
    if not 0 < target_error < 100:
        raise UserError(f"The target error is a percentage above 0, not {target_error:g}.")
    if not isinstance(data, str | PathLike):
        _check_options(options, predict_dataset, "a torch dataset")
        return Evaluation.from_outcomes(*_score_dataset(model, data, **options), target_error)
    if isinstance(model, nn.Module):
        raise UserError(
            "A network does not state its classes or its preprocessing, so it needs a torch "
            "dataset, such as torchvision's ImageFolder, and not a path."
        )
    _check_options(options, _score_files, "a path")
    trained = resolve_model(model)
    outcomes = _score_files(trained, Path(data), **options)
    return Evaluation.from_outcomes(outcomes, trained.classes, target_error)


def _check_options(options: Mapping[str, Any], function: Callable[..., Any], kind: str) -> None:
    """Raise unless `function` has each of `options` after its model and its data."""
    supported = [*inspect.signature(function).parameters][2:]
    if unknown := [name for name in options if name not in supported]:
        raise UserError(
            f"With {kind}, evaluate takes no {unknown[0]}=. Its options are {', '.join(supported)}."
        )


def _score_files(
    trained: TrainedClassifier,
    path: Path,
    split: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
) -> Outcomes:
    columns = DatasetConfig(file_column=file_column, label_column=label_column)
    files, labels = list_labelled_files(path, trained.classes, split, columns)
    images, parts = ImageFiles(files, trained.framing), []
    for rows, logits in iterate_outputs(trained, images):
        if images.errors:
            raise UserError(f"{images.errors[min(images.errors)]} Replace it or remove it.")
        scaled = logits.double().numpy() / trained.temperature
        parts.append(Outcomes.from_logits(scaled, labels[rows]))
    return Outcomes(*map(np.concatenate, zip(*parts, strict=True)))


def _score_dataset(
    model: ModelSource | nn.Module, dataset: Any, **options: Any
) -> tuple[Outcomes, Sequence[str]]:
    """Labels are matched to a stored model's classes by name, and are a network's own indices."""
    parts = dataset if isinstance(dataset, Mapping) and dataset else {"": dataset}
    sets = {name: wrap_dataset(part) for name, part in parts.items()}
    classes, temperature = max((x.classes.tolist() for x in sets.values()), key=len), 1.0
    if not isinstance(model, nn.Module):
        trained = resolve_model(model)
        sets = {name: _match_classes(images, trained) for name, images in sets.items()}
        model = trained.network.to(choose_device("auto"))
        classes, temperature = trained.classes, trained.temperature
    if unlabelled_count := sum(int((x.labels == UNLABELLED).sum()) for x in sets.values()):
        raise UserError(f"The dataset has {format_count(unlabelled_count, 'unlabelled image')}.")
    logits, labels = predict_dataset(model, sets, **options)
    if labels.max() >= (logit_count := logits.shape[1]):
        raise UserError(f"The dataset has the label {labels.max()}, but {logit_count} logits.")
    if len(classes) < logit_count and not _has_default_names(classes):
        log.warning(
            "The dataset names %d classes, and the network has %d logits. Its labels are read as "
            "the network's indices, which those of an ImageFolder of some classes are not.",
            len(classes),
            logit_count,
        )
    return Outcomes.from_logits(logits.astype(float) / temperature, labels), classes


def _has_default_names(classes: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(classes))


def _match_classes(images: ImageSet, trained: TrainedClassifier) -> ImageSet:
    if images.images.shape[1:] != (trained.size, trained.size, 3):
        raise UserError(
            f"The model takes RGB images of {trained.size}x{trained.size} pixels in [0, 1], but "
            f"the dataset's have the shape {images.images.shape[1:]}. Pass their directory instead."
        )
    if _has_default_names(names := images.classes.tolist()) and not {*names} <= {*trained.classes}:
        return images
    return remap_labels(images, trained.classes)
