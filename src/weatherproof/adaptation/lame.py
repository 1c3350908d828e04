"""LAME (Boudiaf et al. 2022): give images with similar features similar probabilities."""

import logging

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.base import Adapter, BatchSize
from weatherproof.models.features import forward_with_features
from weatherproof.schema.jobs import Stream

MAX_ITERATIONS = 100
TOLERANCE = 1e-6  # of the change in any probability

log = logging.getLogger(__name__)


def compute_affinities(features: Tensor, neighbour_count: int) -> Tensor:
    """Return the (batch, batch) Gaussian kernel of the features, scaled to unit length."""
    unit = F.normalize(features)
    distances = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
    bandwidth = distances.kthvalue(min(neighbour_count, len(unit))).values.mean()
    return (-0.5 * (distances / bandwidth.clamp(min=1e-12)).square()).exp()


def smooth_logits(logits: Tensor, affinities: Tensor) -> Tensor:
    """Iterate Y = softmax(log p + W Y), and return the last argument of that softmax."""
    log_probabilities = logits.log_softmax(1)
    assignments = log_probabilities.exp()
    for _ in range(MAX_ITERATIONS):
        logits = torch.addmm(log_probabilities, affinities, assignments)
        previous, assignments = assignments, logits.softmax(1)
        if (assignments - previous).abs().max() < TOLERANCE:
            break
    return logits


class Lame(Adapter):
    """The kernel's bandwidth is the mean distance to the nearest `neighbours`, self included."""

    resumable = stateless = True
    takes_snapshot = False

    def __init__(
        self, network: nn.Module, neighbours: int = 5, batch_size: BatchSize = "auto"
    ) -> None:
        super().__init__(network, batch_size)
        self.neighbour_count = neighbours

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        if (stream.shuffle or stream.across == "mixed") and stream.batch_size != 1:
            log.warning(
                "LAME pulls each batch towards one class, which raises the error on a shuffled "
                "stream. It is meant for the stream `sorted`."
            )

    def reset(self) -> None:
        """It has no state."""

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        logits, features, _ = forward_with_features(self.network, images)
        if len(images) == 1:  # it has no neighbour, and no bandwidth
            return logits.float()
        with torch.autocast(images.device.type, enabled=False):
            affinities = compute_affinities(features.float(), self.neighbour_count)
            return smooth_logits(logits.float(), affinities)
