"""Predictions under other class proportions than the training set's."""

import torch
from torch import Tensor

PSEUDO_COUNT = 3  # images of each class that the estimate starts from, so that none reaches 0
EM_STEPS = 20
SINKHORN_STEPS = 10
TRANSPORT_SHARPNESS, TRANSPORT_ROUNDS = 3, 5  # an inverse temperature; runs of Sinkhorn's steps


def estimate_log_ratios(logits: Tensor, source_proportions: Tensor) -> Tensor:
    """Estimate log(target proportion / source proportion) by EM (Saerens et al. 2002).

    Args:
        logits: (count, classes), on unlabelled target images.
        source_proportions: (classes,), of the images that the classifier was trained on.

    Returns:
        (classes,) offsets that correct the logits for the label shift.
    """
    prior_counts = PSEUDO_COUNT * len(source_proportions) * source_proportions
    log_ratios = torch.zeros_like(source_proportions)
    for _ in range(EM_STEPS):
        counts = (logits + log_ratios).softmax(1).sum(0) + prior_counts
        log_ratios = (counts / counts.sum() / source_proportions).log()
    return log_ratios


def match_proportions(logits: Tensor, proportions: Tensor) -> Tensor:
    """Return the (classes,) offsets under which the mean prediction approaches `proportions`."""
    offsets = torch.zeros_like(proportions)
    for _ in range(SINKHORN_STEPS):
        offsets += proportions.log() - ((logits + offsets).softmax(1).mean(0) + 1e-9).log()
    return offsets


def bound_accuracy(logits: Tensor, proportions: Tensor) -> tuple[float, float]:
    """Return a low and a high estimate of accuracy, in percent, from (count, classes) `logits`.

    The high one is the mean confidence. The low one is the mean probability of the labels that
    optimal transport assigns under `proportions` (confidence optimal transport; Lu et al. 2023).
    """
    probabilities, sharpened = logits.softmax(1), TRANSPORT_SHARPNESS * logits
    for _ in range(TRANSPORT_ROUNDS):
        sharpened = sharpened + match_proportions(sharpened, proportions.clamp(min=1e-6))
    low = (sharpened.softmax(1) * probabilities).sum(1).mean()
    return 100 * float(low), 100 * float(probabilities.amax(1).mean())
