"""Selective classification: a model abstains below a confidence threshold. Rates are percent."""

from typing import NamedTuple

import numpy as np

CONFIDENCE_DECIMALS = 2  # as `predict` prints and compares them


class RiskCoverage(NamedTuple):
    """One point for each distinct confidence, by falling threshold. Each is (points,)."""

    threshold: np.ndarray
    images: np.ndarray  # at or above the threshold
    errors: np.ndarray  # among those

    @classmethod
    def from_predictions(cls, confidence: np.ndarray, correct: np.ndarray) -> "RiskCoverage":
        """`confidence` is (images,), from 0 to 1."""
        values, indices = np.unique(-round_confidence(confidence), return_inverse=True)
        errors = np.bincount(indices[~correct], minlength=len(values))
        return cls(-values, np.bincount(indices).cumsum(), errors.cumsum())

    @property
    def coverage(self) -> np.ndarray:
        return 100 * self.images / self.images[-1]

    @property
    def error(self) -> np.ndarray:
        return 100 * self.errors / self.images

    def find_point(self, target_error: float) -> int | None:
        """Return the index of the lowest threshold that meets `target_error`, or None.

        One more error is counted than was observed, as in conformal risk control (Angelopoulos et
        al. 2024). Without it, the search would pick a point that met the target by chance.
        """
        (indices,) = np.nonzero(100 * (self.errors + 1) <= target_error * (self.images + 1))
        return int(indices[-1]) if len(indices) else None


def round_confidence(confidence: np.ndarray) -> np.ndarray:
    """Convert confidences from 0 to 1 to the percentages that thresholds are compared with."""
    return np.round(100 * confidence, CONFIDENCE_DECIMALS)
