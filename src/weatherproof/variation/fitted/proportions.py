"""The class proportions that bring clean images' statistics closest to a site's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from weatherproof.variation.fitted.distance import DISTANCE_TOLERANCE, Distance

ITERATION_COUNT = 300
# Photographs come in correlated bursts. Uncorrupted two-class samples of GTSRB, with six frames of
# each sign, lie at 8 to 16 / effective sample size from each other.
SAMPLING_ERROR = 25
MAX_TOLERANCE = 0.1  # half the distance of the benchmark's mildest corruption


@torch.no_grad()
def fit_proportions(
    distance: Distance, batches: Iterable[Tensor], labels: Tensor, class_count: int
) -> Tensor:
    """Return the (class_count,) mixture of class means that is nearest the site's mean.

    `batches` hold clean images with these `labels`. This is least squares on the simplex, by
    Frank-Wolfe with exact line search, and it needs no accurate classifier.
    """
    groups = zip(
        distance.whiten_groups(distance.compute_statistics(batches)),
        distance.variances,
        strict=True,
    )
    # Whitening centres on the site, so the site's mean is the origin.
    features = torch.cat(
        [group / (variance * len(variance)).sqrt() for group, variance in groups], 1
    )
    classes = labels.unique()
    means = torch.stack([features[labels == label].mean(0) for label in classes]).cpu()
    gram = (means @ means.T).double()
    weights = torch.full([len(classes)], 1 / len(classes), dtype=torch.float64)
    for _ in range(ITERATION_COUNT):
        # The pairwise variant moves weight from the worst class in use to the best one.
        gradient = gram @ weights
        best, worst = gradient.argmin(), gradient.masked_fill(weights <= 0, -torch.inf).argmax()
        curvature = gram[best, best] - 2 * gram[best, worst] + gram[worst, worst]
        step = ((gradient[worst] - gradient[best]) / (curvature + 1e-12)).minimum(weights[worst])
        weights[worst] -= step
        weights[best] += step
    return features.new_zeros(class_count).index_put((classes,), weights.to(features))


def compute_tolerance(sampling_weights: Tensor) -> float:
    """Return the distance that counts as explained if clean images have these probabilities.

    Resampling lowers the effective sample size, and so adds sampling error to the distance.
    """
    added_variance = float(sampling_weights.square().sum()) - 1 / len(sampling_weights)
    return min(MAX_TOLERANCE, DISTANCE_TOLERANCE + SAMPLING_ERROR * added_variance)
