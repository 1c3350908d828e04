"""Multinomial logistic regression with soft targets and sample weights."""

from typing import NamedTuple

import torch
from torch import Tensor

WEIGHT_DECAY = 3e-5  # for features of unit mean norm
BIAS_SCALE = 0.3  # the constant feature whose weight is the bias


class Head(NamedTuple):
    """An affine map from (count, width) features to (count, classes) logits."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)

    def compose(self, mean: Tensor, scale: Tensor) -> "Head":
        """Return the head that gives `self((features - mean) / scale)` from `features`."""
        weight = self.weight / scale
        return Head(weight, self.bias - weight @ mean)


def combine_heads(*terms: tuple[float, Head]) -> Head:
    """Return the head whose logits are the weighted sum of the (coefficient, head) `terms`."""
    weight = torch.stack([coefficient * head.weight for coefficient, head in terms]).sum(0)
    bias = torch.stack([coefficient * head.bias for coefficient, head in terms]).sum(0)
    return Head(weight, bias)


def fit_logistic_regression(
    features: Tensor,
    targets: Tensor,
    sample_weights: Tensor,
    iteration_count: int,
    initial_head: Head | None = None,
) -> Head:
    """Minimise the weighted mean cross-entropy plus an L2 penalty, by L-BFGS.

    Args:
        features: (count, width), with a mean norm near 1.
        targets: (count, classes) probabilities.
        sample_weights: (count,), not negative.
        iteration_count: The maximum number of L-BFGS iterations.
        initial_head: The starting point. None is zero.
    """
    parameters = features.new_zeros(targets.shape[1], features.shape[1] + 1)
    if initial_head:
        parameters = torch.cat([initial_head.weight, initial_head.bias[:, None] / BIAS_SCALE], 1)
    row_weights = (sample_weights / sample_weights.sum())[:, None]

    def get_head() -> Head:
        return Head(parameters[:, :-1], BIAS_SCALE * parameters[:, -1])

    def compute_loss() -> Tensor:
        """The gradient is explicit, which halves the time against autograd on small problems."""
        log_probabilities = get_head()(features).log_softmax(1)
        residuals = row_weights * (log_probabilities.exp() - targets)
        gradient = torch.cat([residuals.T @ features, BIAS_SCALE * residuals.sum(0)[:, None]], 1)
        parameters.grad = gradient + 2 * WEIGHT_DECAY * parameters
        cross_entropy = -(row_weights * targets * log_probabilities).sum()
        return cross_entropy + WEIGHT_DECAY * parameters.square().sum()

    optimiser = torch.optim.LBFGS(
        [parameters], max_iter=iteration_count, history_size=10, line_search_fn="strong_wolfe"
    )
    optimiser.step(compute_loss)
    return get_head()
