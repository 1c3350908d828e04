"""CMF (Lee and Chang 2024): ROID, with a Kalman filter of the weights in place of the source."""

import torch
from torch import Tensor

from weatherproof.adaptation.gradient import flatten_tensors
from weatherproof.adaptation.roid import Roid
from weatherproof.schema.jobs import Stream


class Cmf(Roid):
    method_name = "cmf"
    hidden: Tensor  # h: the filter's estimate of the weights
    variance: Tensor  # v: of that estimate

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        super().build_state(sample, stream)
        self.register_state("hidden", flatten_tensors(self.source))
        self.register_state("variance", self.hidden.new_zeros(()))

    @torch.no_grad()
    def ensemble_weights(self) -> None:
        weights, noise = flatten_tensors(self.weights), 0.005 * len(self.hidden) / 38_400
        self.hidden.lerp_(self.initial_state["hidden"], 0.01)
        variance = 0.99**2 * self.variance + noise
        retention = ((1 - noise) / (variance + 1 - noise)).clamp(min=0.89)
        retention = torch.where(retention > 0.9999, 1, retention)
        self.variance.copy_(retention * variance)
        self.hidden.lerp_(weights, 1 - retention)
        self.assign_vector(weights.lerp(self.hidden, 0.01))
