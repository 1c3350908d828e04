"""`predict`: labelling image files with a finished model."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from weatherproof.deployment.images import ImageFiles, Paths, list_image_files
from weatherproof.deployment.inference import iterate_outputs
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.errors import UserError
from weatherproof.evaluation.abstention import round_confidence
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.jobs import Stream
from weatherproof.schema.spec import Spec

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    file: str
    label: str | None  # None if the model abstains, or if the file is unreadable
    confidence: float | None  # in percent; None if the file is unreadable


def predict(
    model: ModelSource,
    images: Paths,
    min_confidence: float = 0,
    adapt: bool = False,
    batch_size: int = 256,
    prior: float = 16,
) -> Iterator[Prediction]:
    """Yield a prediction for each image, in file order, as it is computed.

    Args:
        model: A path that `load_classifier` takes, or what it returns.
        images: Image files, directories, archives, or tables with a column `file`.
        min_confidence: The model abstains below it. It is in percent or, up to 1, a probability.
        adapt: Whether to adapt batch norm to these images, in shuffled batches.
        batch_size: The size of those batches.
        prior: The number of images that the training statistics count as.
    """
    if not 0 <= min_confidence <= 100:
        raise UserError(f"The minimum confidence must be from 0 to 100, not {min_confidence:g}.")
    if 0 < min_confidence <= 1:
        percent = round(100 * min_confidence, 10)
        log.warning("The minimum confidence %g is read as %g%%.", min_confidence, percent)
        min_confidence = percent
    if batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {batch_size}.")
    if not 0 <= prior < float("inf"):
        raise UserError(f"The prior must be a finite number of at least 0, not {prior:g}.")
    trained = resolve_model(model)
    files = ImageFiles(list_image_files(images), trained.framing)
    adaptation = Spec(name="batchnorm", options={"prior": prior}) if adapt else None
    stream = Stream(batch_size=batch_size) if adapt else None
    return _iterate_predictions(trained, files, min_confidence, adaptation, stream)


def _iterate_predictions(
    trained: TrainedClassifier,
    images: ImageFiles,
    min_confidence: float,
    adaptation: Spec | None,
    stream: Stream | None,
) -> Iterator[Prediction]:
    pending, next_row = dict[int, Prediction](), 0
    for rows, logits in iterate_outputs(trained, images, None, adaptation, stream):
        confidences, labels = (logits.double() / trained.temperature).softmax(1).max(1)
        percentages = round_confidence(confidences.numpy()).tolist()
        for row, label, percent in zip(rows.tolist(), labels.tolist(), percentages, strict=True):
            name = trained.classes[label] if percent >= min_confidence else None
            pending[row] = Prediction(images.files[row].path, name, percent)
            if error := images.errors.get(row):
                if adaptation:
                    raise UserError(f"{error} With --adapt, every image must be readable.")
                log.warning("%s", error)
                pending[row] = pending[row]._replace(label=None, confidence=None)
        while next_row in pending:
            yield pending.pop(next_row)
            next_row += 1
