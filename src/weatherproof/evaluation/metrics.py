"""Accuracy and calibration of (images, classes) logits, in float64. Rates are percentages."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, log_softmax, softmax

NORMAL_CRITICAL_VALUE = 1.959963984540054  # of a 95% interval
COLLAPSE_FRACTION = 0.9  # of the images, predicted as one class
CHANCE_MARGIN = 0.15  # as a fraction of the range from chance to 100%
MAX_LOSS_RISE = 1.1  # last loss / first loss; applies only above the loss of uniform predictions
MAX_LOSS_OVER_UNIFORM = 4  # last loss / loss of uniform predictions; most methods sum two terms


def assign_equal_width_bins(confidence: np.ndarray, bin_count: int) -> np.ndarray:
    """Return each confidence's bin index. A bin includes its lower edge; the last includes 1."""
    return np.searchsorted(np.arange(1, bin_count) / bin_count, confidence, side="right")


def assign_equal_mass_bins(confidence: np.ndarray, bin_count: int) -> np.ndarray:
    """Return each confidence's bin index. Ties share a bin, so image order has no effect."""
    rank = np.searchsorted(np.sort(confidence), confidence)
    return rank * bin_count // len(confidence)


def compute_ece(confidence: np.ndarray, correct: np.ndarray, bin_indices: np.ndarray) -> float:
    """Return the expected calibration error in percent. Each argument has shape (images,)."""
    gaps = np.bincount(bin_indices, weights=confidence - correct)
    return float(100 * np.abs(gaps).sum() / len(confidence))


def compute_wilson_interval(
    proportion: float, count: float, critical: float = NORMAL_CRITICAL_VALUE
) -> tuple[float, float]:
    """Return Wilson's interval in percent, of a `proportion` from 0 to 1 among `count` samples."""
    margin = critical * np.sqrt(proportion * (1 - proportion) / count + (critical / count / 2) ** 2)
    centre, scale = proportion + critical**2 / count / 2, 100 / (1 + critical**2 / count)
    return max(0.0, float(scale * (centre - margin))), min(100.0, float(scale * (centre + margin)))


class Outputs(NamedTuple):
    """A model's top prediction for each image of a set, whose labels may be unknown (negative)."""

    classes: list[str]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    training_counts: list[int] | None = None  # of the model's clean images in each class, if known


class Outcomes(NamedTuple):
    """Per-image results, each of shape (images,)."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> "Outcomes":
        log_probabilities = log_softmax(logits.astype(float), axis=1)
        label_indices = (np.arange(len(labels)), labels)
        errors = np.exp(log_probabilities)
        errors[label_indices] -= 1
        brier = np.square(errors).sum(1)
        return cls(
            labels,
            logits.argmax(1),
            np.exp(log_probabilities.max(1)),
            -log_probabilities[label_indices],
            brier,
        )

    @classmethod
    def from_summary(cls, summary: np.ndarray, labels: np.ndarray) -> "Outcomes":
        """Read the (images, 4) summary that an evaluation stores instead of logits."""
        predicted, confidence, nll, brier = summary.astype(float).T
        return cls(labels, predicted.astype(int), confidence, nll, brier)

    @property
    def correct(self) -> np.ndarray:
        return np.equal(self.predicted, self.labels)

    def compute_scores(self, bins: int) -> dict[str, float]:
        """Return accuracy, ECE with `bins` equal-width and equal-mass bins, NLL and Brier score."""
        confidence, correct = self.confidence, self.correct
        return {
            "accuracy": float(100 * correct.mean()),
            "ece": compute_ece(confidence, correct, assign_equal_width_bins(confidence, bins)),
            "ece_equal_mass": compute_ece(
                confidence, correct, assign_equal_mass_bins(confidence, bins)
            ),
            "nll": float(self.nll.mean()),
            "brier": float(self.brier.mean()),
        }

    def compute_class_recalls(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the labels that occur, the image count of each, and its recall in percent."""
        present, indices, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        return present, counts, 100 * np.bincount(indices, self.correct) / counts

    def compute_balance(self) -> dict[str, float]:
        """Return `balanced_accuracy`, the `majority`-class baseline, and `collapsed`.

        Predicting one class is correct if that class dominates the labels, so a collapse also
        requires a balanced accuracy near chance.
        """
        _, counts, recalls = self.compute_class_recalls()
        chance, balanced = 100 / max(2, len(counts)), float(recalls.mean())
        is_near_chance = balanced < chance + CHANCE_MARGIN * (100 - chance)
        return {
            "balanced_accuracy": balanced,
            "majority": 100 * counts.max() / len(self.labels),
            "collapsed": is_near_chance and is_single_class(self.predicted),
        }


def is_single_class(predicted: np.ndarray) -> bool:
    return bool(np.bincount(predicted).max() >= COLLAPSE_FRACTION * len(predicted))


def has_diverged(losses: np.ndarray, class_count: int | None) -> bool:
    """Test the epochs' mean `losses`. `class_count` is None for a custom loss of unknown scale."""
    if not np.isfinite(losses[-1]) or not class_count:
        return not np.isfinite(losses[-1])
    uniform_loss = np.log(max(2, class_count))
    return bool(
        losses[-1]
        > min(MAX_LOSS_OVER_UNIFORM * uniform_loss, max(MAX_LOSS_RISE * losses[0], uniform_loss))
    )


def compute_mutual_information(logits: np.ndarray) -> float:
    """Return I(image; predicted class) in bits: high for confident and diverse predictions."""
    probabilities = softmax(logits.astype(float), axis=1)
    return float(
        (entr(probabilities.mean(0)).sum() - entr(probabilities).sum(1).mean()) / np.log(2)
    )


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the temperature in (1/20, 20) that minimises NLL (Guo et al. 2017), or None.

    If every prediction is correct, NLL falls without bound as confidence grows, so no optimum
    exists.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and few studies need it

    logits64, bound = logits.astype(float), np.log(20)

    def compute_nll(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits64 / np.exp(log_temperature), axis=1)
        return float(-log_probabilities[np.arange(len(labels)), labels].mean())

    optimum = minimize_scalar(compute_nll, bounds=(-bound, bound)).x
    is_inside = abs(optimum) < bound - 0.01 and (logits.argmax(1) != labels).any()
    return float(np.exp(optimum)) if is_inside else None
