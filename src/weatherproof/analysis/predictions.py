"""Reading the output of one prediction job."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weatherproof.evaluation import metrics
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.pipeline.job import get_output_path


class SetPredictions(NamedTuple):
    """Predictions for one set: logits (count, classes) or, with many classes, their summary."""

    indices: np.ndarray  # indices of these images in their set
    labels: np.ndarray
    logits: np.ndarray | None
    summary: np.ndarray | None
    seconds: float

    def get_outcomes(self) -> Outcomes | None:
        """Return per-image outcomes, or None if the images have no labels."""
        if self.labels.min() < 0:
            return None
        if self.summary is not None:
            return Outcomes.from_summary(self.summary, self.labels)
        return Outcomes.from_logits(self._logits, self.labels)

    def compute_unlabelled_metrics(self) -> dict[str, float]:
        return {
            "mutual_information": metrics.compute_mutual_information(self._logits),
            "collapsed": metrics.is_single_class(self._logits.argmax(1)),
        }

    def fit_temperature(self) -> float | None:
        return metrics.fit_temperature(self._logits, self.labels)

    def compute_scaled_metrics(self, temperature: float, bins: int) -> dict[str, float]:
        scores = Outcomes.from_logits(
            self._logits.astype(float) / temperature, self.labels
        ).compute_scores(bins)
        scaled = {f"{name}_scaled": scores[name] for name in ("ece", "nll", "brier")}
        return {"temperature": temperature, **scaled}

    @property
    def _logits(self) -> np.ndarray:
        assert self.logits is not None
        return self.logits


class StoredPredictions:
    def __init__(self, directory: Path) -> None:
        with np.load(get_output_path(directory)) as stored:
            self.arrays = dict(stored)
        self.classes: list[str] = self.arrays["classes"].tolist()

    def __contains__(self, key: str) -> bool:
        return f"labels_{key}" in self.arrays

    def get_set(self, key: str, excluded_indices: Sequence[int] = ()) -> SetPredictions:
        """Return the predictions for the set `key`, without the images at `excluded_indices`."""
        labels = self.arrays[f"labels_{key}"]
        mask = ~np.isin(np.arange(len(labels)), excluded_indices)
        logits, summary = (
            self.arrays[name][mask] if name in self.arrays else None
            for name in (f"logits_{key}", f"scores_{key}")
        )
        seconds = float(self.arrays.get(f"seconds_{key}", np.nan) * mask.mean())
        return SetPredictions(np.flatnonzero(mask), labels[mask], logits, summary, seconds)
