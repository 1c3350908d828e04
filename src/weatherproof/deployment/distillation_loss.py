"""The training method of `distil`: matching a teacher's stored probabilities and features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.methods.base import Batch, Method, Toolkit

FEATURE_WEIGHT = 4
RIDGE_PENALTY = 0.3  # for features of unit mean norm


class Distillation(Method):
    """Cross-entropy with the teacher's probabilities, plus the cosine distance from the teacher's
    features to a linear projection of the student's. Each augmented view has its image's targets.

    Args:
        probabilities: (count, classes), for each training image.
        features: (count, teacher width), centred.
        projection: From the student's features to the teacher's. It is trained too.
    """

    probabilities: Tensor
    features: Tensor

    def __init__(
        self, tools: Toolkit, probabilities: Tensor, features: Tensor, projection: nn.Module
    ) -> None:
        super().__init__(tools)
        self.register_buffer("probabilities", probabilities, persistent=False)
        self.register_buffer("features", features, persistent=False)
        self.projection = projection
        # The head was fitted to eval-mode features, and small batches would disturb batch norm.
        tools.network.eval()

    def objective(self, batch: Batch) -> Tensor:
        logits, features, _ = self.tools.classify_with_features(batch.images)
        cross_entropy = F.cross_entropy(logits.float(), self.probabilities[batch.indices])
        similarity = F.cosine_similarity(
            self.projection(features).float(), self.features[batch.indices].float()
        ).mean()
        self.log_scalar("feature_similarity", similarity)
        return cross_entropy + FEATURE_WEIGHT * (1 - similarity)


def fit_projection(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (target width, input width) ridge regression. `inputs` are centred."""
    gram = inputs.T @ inputs + RIDGE_PENALTY * torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ F.normalize(targets.float())).T
