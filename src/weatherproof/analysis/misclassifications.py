"""Examples of the selected model's misclassifications."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image

from weatherproof.analysis.answer import Answer
from weatherproof.analysis.embedding import encode_data_uri
from weatherproof.analysis.naming import format_condition, format_recipe
from weatherproof.analysis.predictions import StoredPredictions
from weatherproof.data.image_set import ImageSet
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.pipeline.job import Job, get_output_path, is_finished
from weatherproof.pipeline.stages import ReportSettings

MAX_EXAMPLES, THUMBNAIL_SIZE = 12, 128


def collect_misclassifications(
    answer: Answer, summary: Job[ReportSettings]
) -> dict[str, Any] | None:
    """Return examples from the selected model's worst condition, ready for JSON.

    Return None if there are no errors, no labels or no stored images.
    """
    scored = answer.question.test if len(answer.question.test) else answer.question.validation
    if not answer.chosen or (rows := answer.select_chosen_rows(scored)).empty:
        return None
    row = rows.sort_values("accuracy").iloc[0]
    (job, key, excluded), condition = row.stored, (row.split, row.corruption, row.severity)
    stored = StoredPredictions(summary.study_directory / job)
    predicted = stored.get_set(key, excluded)
    data_directories = [
        summary.study_directory / data.job
        for data in summary.settings.data
        if data.condition == condition
    ]
    if not (
        data_directories
        and is_finished(data_directories[0])
        and (outcomes := predicted.get_outcomes())
    ):
        return None
    images, classes = ImageSet.load(get_output_path(data_directories[0])), np.array(stored.classes)
    has_same_labels = np.array_equal(
        images.classes[images.labels], classes[stored.get_set(key).labels]
    )
    if outcomes.correct.all() or not has_same_labels:  # a sweep may have changed the set
        return None
    images, classes = images[predicted.indices], _get_display_names(stored.classes)
    return {
        "recipe": format_recipe(row.variant, row.adaptation),
        "seed": int(row.seed),
        "condition": format_condition(row.corruption, row.severity),
        "split": row.split,
        "images": len(images),
        "wrong": int((~outcomes.correct).sum()),
        "shown": [
            {
                "name": str(images.names[index]),
                "label": str(classes[outcomes.labels[index]]),
                "predicted": str(classes[outcomes.predicted[index]]),
                "confidence": float(100 * outcomes.confidence[index]),
                "alike": int(count),
                "source": _encode_thumbnail(images.images[[index]][0]),
            }
            for index, count in select_confusion_examples(outcomes)[:MAX_EXAMPLES]
        ],
    }


def select_confusion_examples(outcomes: Outcomes) -> list[tuple[int, int]]:
    """Return (most confident image's index, count) per (label, prediction), by falling count."""
    error_indices = np.flatnonzero(~outcomes.correct)
    error_indices = error_indices[np.argsort(-outcomes.confidence[error_indices], kind="stable")]
    confusions = np.stack([outcomes.labels[error_indices], outcomes.predicted[error_indices]])
    _, first_indices, counts = np.unique(confusions, axis=1, return_index=True, return_counts=True)
    return [
        (error_indices[first_indices[pair]], counts[pair])
        for pair in np.lexsort([first_indices, -counts])
    ]


def _get_display_names(classes: list[str]) -> np.ndarray:
    """Replace ImageNet's WordNet ids with their descriptions."""
    if all(re.fullmatch(r"n\d{8}", name) for name in classes):
        from timm.data import ImageNetInfo

        descriptions: Any = ImageNetInfo().label_descriptions(as_dict=True)
        classes = [descriptions.get(name, name).partition(",")[0] for name in classes]
    return np.array(classes)


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(file, "PNG")
    return encode_data_uri(file.getvalue())
