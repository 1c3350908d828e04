"""The linear probe: logistic regression on standardised features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.data.image_set import ImageSet
from weatherproof.probes.logistic import Head, fit_logistic_regression

ITERATION_COUNT = 40  # of L-BFGS, from zero


class Samples(NamedTuple):
    features: Tensor  # (count, width)
    labels: Tensor  # (count,); UNLABELLED where unknown

    @classmethod
    def from_sets(cls, *sets: ImageSet) -> "Samples":
        """Concatenate sets that `storage.load_features` has read."""
        features = torch.cat([torch.from_numpy(x.images[:]) for x in sets])
        return cls(features, torch.cat([torch.from_numpy(x.labels) for x in sets]).long())


class Standardiser(NamedTuple):
    """Centres features, and scales them to a mean norm of 1."""

    mean: Tensor  # (width,)
    scale: Tensor  # (width,)

    @classmethod
    def from_features(cls, features: Tensor, block_weights: Sequence[float]) -> "Standardiser":
        """Each of equally wide blocks of columns gets its weight's part of the squared norm."""
        mean, weights = features.mean(0), torch.tensor(block_weights)
        norms = (features - mean).unflatten(1, (len(weights), -1)).norm(dim=2).mean(0) + 1e-9
        scales = norms * (weights.sum() / weights).sqrt()
        return cls(mean, scales.repeat_interleave(len(mean) // len(weights)))

    @classmethod
    def from_centre(cls, features: Tensor, centre: Tensor) -> "Standardiser":
        return cls(centre, ((features - centre).norm(dim=1).mean() + 1e-9).expand_as(centre))

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale


def fit_linear_probe(
    source: Samples, class_count: int, block_weights: Sequence[float] = (1,)
) -> Head:
    """Fit a head to labelled features. `block_weights` weighs their concatenated poolings."""
    standardiser = Standardiser.from_features(source.features, block_weights)
    targets = F.one_hot(source.labels, class_count).float()
    weights = torch.ones(len(targets))
    head = fit_logistic_regression(standardiser(source.features), targets, weights, ITERATION_COUNT)
    return head.compose(*standardiser)
