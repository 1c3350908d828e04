"""The selected model's risk-coverage curve, and its confidence thresholds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from weatherproof.analysis.answer import Answer
from weatherproof.analysis.predictions import StoredPredictions
from weatherproof.analysis.row_filters import Tables
from weatherproof.evaluation.abstention import RiskCoverage

TARGET_ERRORS = (1, 2, 5, 10)  # percent
MAX_POINT_COUNT = 100  # of one curve


def tabulate_abstention(answers: Sequence[Answer], study_directory: Path) -> Tables:
    """Return `risk-coverage` and `thresholds`, where they have rows.

    Thresholds are chosen on validation images. Curves, and the scores at a threshold, are on test
    images if there are any.
    """
    points, thresholds = [], []
    for answer in (answer for answer in answers if answer.saved):
        question = answer.question
        test, validation = (
            _compute_curve(answer, rows, study_directory)
            for rows in (question.test, question.validation)
        )
        if curve := test or validation:
            split = question.test.split.iloc[0] if test else "validation"
            keys = {"question": question.name, "split": split}
            targets = np.linspace(0, 100, MAX_POINT_COUNT + 1)[1:]
            indices = np.unique(np.searchsorted(curve.coverage, targets))
            points += [keys | _describe_point(curve, index) for index in indices]
            if validation:
                thresholds += [keys | row for row in _list_thresholds(validation, curve)]
    tables = {"risk-coverage": points, "thresholds": thresholds}
    return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}


def _compute_curve(answer: Answer, rows: pd.DataFrame, directory: Path) -> RiskCoverage | None:
    parts = []
    for job, key, excluded in answer.select_chosen_rows(rows).stored:
        predictions = StoredPredictions(directory / job).get_set(key, excluded)
        if predictions.logits is not None:
            predictions = predictions._replace(logits=predictions.logits / answer.temperature)
        if outcomes := predictions.get_outcomes():
            parts.append((outcomes.confidence, outcomes.correct))
    if not parts:
        return None
    return RiskCoverage.from_predictions(*map(np.concatenate, zip(*parts, strict=True)))


def _describe_point(curve: RiskCoverage, index: int) -> dict[str, float]:
    values = curve.threshold[index], curve.coverage[index], curve.error[index]
    return dict(zip(("min_confidence", "coverage", "error"), values, strict=True))


def _list_thresholds(validation: RiskCoverage, scored: RiskCoverage) -> Iterator[dict[str, Any]]:
    for target_error in TARGET_ERRORS:
        if (point := validation.find_point(target_error)) is not None:
            threshold, scores = validation.threshold[point], {"coverage": 0.0, "error": np.nan}
            if point_count := np.count_nonzero(scored.threshold >= threshold):
                scores = _describe_point(scored, int(point_count) - 1)
            row = {"target_error": target_error, "min_confidence": None} | scores
            yield row | {"min_confidence": threshold}
