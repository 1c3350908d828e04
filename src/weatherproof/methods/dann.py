"""DANN: domain-adversarial training (Ganin et al. 2016)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.methods.base import Batch, Method, Toolkit
from weatherproof.models.modes import freeze_temporarily

GAMMA = 10  # the steepness of the schedule of lambda


def reverse_gradient(features: Tensor, scale: Tensor) -> Tensor:
    """Return `features`, through which the gradient is multiplied by `-scale`."""
    output = features.view_as(features)
    if output.requires_grad:  # False if the backbone is frozen
        output.register_hook(lambda gradient: -scale.to(gradient.dtype) * gradient)
    return output


class Dann(Method):
    """A discriminator learns the domain of the pooled features, and the network to confuse it."""

    uses_unlabelled = True
    accepts_any_range = True
    capturable = True
    progress: Tensor  # from 0 to 1 over the training; on the device, so a CUDA graph advances it
    progress_per_image: Tensor

    def __init__(self, tools: Toolkit, weight: float, hidden: int) -> None:
        super().__init__(tools)
        self.weight = weight
        with torch.no_grad(), freeze_temporarily(tools.network):
            width = tools.classify_with_features(tools.clean[:2]).features.shape[1]
        self.discriminator = nn.Sequential(
            *(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()),
            nn.Linear(hidden, 1),
        )
        self.register_buffer("progress", torch.zeros(()))
        self.register_buffer("progress_per_image", torch.zeros(()))

    def before_epoch(self, epoch: int, epochs: int) -> None:
        self.progress.fill_(epoch / epochs)
        self.progress_per_image.fill_(1 / (epochs * len(self.tools.clean)))

    def objective(self, batch: Batch) -> Tensor:
        count = len(batch.labels)
        images = torch.cat([batch.images, self.tools.sample_target(count)])
        logits, features, _ = self.tools.classify_with_features(images)
        scale = self.weight * (2 * torch.sigmoid(GAMMA * self.progress) - 1)
        self.progress.add_(self.progress_per_image, alpha=count)
        domain_logits = self.discriminator(reverse_gradient(features, scale)).float()[:, 0]
        is_target = torch.arange(2 * count, device=images.device) >= count
        domain_loss = F.binary_cross_entropy_with_logits(domain_logits, is_target.float())
        self.log_scalar("domain_loss", domain_loss)
        return self.tools.compute_total_loss(logits[:count], batch.labels) / count + domain_loss
