"""The base of ZeroSiam and SPA, which also train a square matrix between features and head."""

from typing import Literal

import torch
from torch import Tensor, nn

from weatherproof.adaptation.base import BatchSize
from weatherproof.adaptation.gradient import GradientAdapter
from weatherproof.models.features import forward_with_features
from weatherproof.schema.jobs import Stream

Family = Literal["batch-norm", "group-norm", "layer-norm", "transformer", "wide-transformer"]
MIN_WIDE_FEATURES = 768  # as in ViT-B


def compute_kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return the (batch,) KL(softmax `first` || softmax `second`)."""
    return (first.softmax(1) * (first.log_softmax(1) - second.log_softmax(1))).sum(1)


class ProjectionAdapter(GradientAdapter):
    """`rate` and `projection_rate` are SGD's learning rates for the norm layers and for the
    matrix. None is the default for the network's family and the batch size."""

    projection: nn.Parameter  # P: (width, width)

    def __init__(
        self,
        network: nn.Module,
        rate: float | None = None,
        projection_rate: float | None = None,
        batch_size: BatchSize = "auto",
    ) -> None:
        super().__init__(network, "sgd", rate, batch_size=batch_size)
        self.projection_rate = projection_rate

    def get_default_rates(self, batch_size: int) -> tuple[float, float]:
        """Return the defaults of `rate` and `projection_rate`."""
        raise NotImplementedError

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        with torch.no_grad():
            width = forward_with_features(self.network, sample).features.shape[1]
        self.register_state("projection", nn.Parameter(torch.eye(width, device=sample.device)))
        super().build_state(sample, stream)

    def build_optimiser(self, sample: Tensor, batch_size: int) -> torch.optim.Optimizer:
        rate, projection_rate = self.get_default_rates(batch_size)
        groups = [
            {"params": self.weights, "lr": self.rate or rate},
            {"params": [self.projection], "lr": self.projection_rate or projection_rate},
        ]
        return torch.optim.SGD(groups, momentum=0.9)

    @property
    def family(self) -> Family:
        if self.traits.is_transformer:
            is_wide = len(self.projection) >= MIN_WIDE_FEATURES
            return "wide-transformer" if is_wide else "transformer"
        if self.batch_norms:
            return "batch-norm"
        has_group_norm = any(isinstance(layer, nn.GroupNorm) for layer in self.network.modules())
        return "group-norm" if has_group_norm else "layer-norm"

    def compute_logit_pair(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return g(z), without gradients, and g(Pz), where z is the features and g the head."""
        logits, features, head = forward_with_features(self.network, images)
        with torch.autocast(images.device.type, enabled=False):  # which would round P to I
            projected = features.float() @ self.projection.T
        return logits.detach().float(), head(projected).float()
