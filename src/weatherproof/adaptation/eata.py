"""EATA (Niu et al. 2022): Tent on confident, non-redundant images, with a Fisher penalty.

Without the penalty it is ETA.
"""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.defaults import get_eata_defaults
from weatherproof.adaptation.gradient import (
    GradientAdapter,
    compute_entropy,
    compute_entropy_margin,
    flatten_tensors,
)
from weatherproof.schema.jobs import Stream

log = logging.getLogger(__name__)


class Eata(GradientAdapter):
    fisher: Tensor
    average: Tensor  # of the selected images' probabilities; zero until one is selected

    def __init__(
        self,
        network: nn.Module,
        beta: float | None = None,
        similarity: float | None = None,
        **options: Any,
    ) -> None:
        """None is the published value for the number of classes. See also `GradientAdapter`."""
        super().__init__(network, **options)
        self.requested = {"beta": beta, "similarity": similarity}
        self.register_buffer("fisher", torch.zeros_like(flatten_tensors(self.weights)))

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        super().build_state(sample, stream)
        values = get_eata_defaults(self.class_count)
        values |= {key: value for key, value in self.requested.items() if value is not None}
        self.beta, self.similarity = values["beta"], values["similarity"]
        self.register_state("average", sample.new_zeros(self.class_count, dtype=torch.float32))
        if self.beta and not self.fisher.any():
            log.warning(
                "EATA has no Fisher information, so it runs as ETA. Call "
                "weatherproof.prepare_adapter(adapter, clean_dataset) first, or pass beta=0."
            )

    def prepare(self, batches: Iterable[Tensor]) -> None:
        """Estimate the Fisher information: the mean squared gradient of the pseudo-label loss."""
        for batch_count, images in enumerate(batches, 1):
            logits = self.compute_logits(images.clone())  # which may be an inference tensor
            gradients = self.compute_gradients(F.cross_entropy(logits, logits.argmax(1)))
            self.fisher.lerp_(flatten_tensors(gradients).square(), 1 / batch_count)

    def adapt_batch(self, images: Tensor) -> Tensor:
        logits = self.compute_logits(images)
        entropies, probabilities = compute_entropy(logits), logits.detach().softmax(1)
        margin, is_first = compute_entropy_margin(logits), not self.average.any()
        selected = entropies < margin
        selected &= F.cosine_similarity(probabilities, self.average[None]) < self.similarity
        if selected.any():
            self.average.lerp_(probabilities[selected].mean(0), 1 if is_first else 0.1)
            loss = (entropies * (margin - entropies.detach()).exp())[selected].mean()
            displacement = flatten_tensors(self.weights) - flatten_tensors(self.source)
            self.step(
                self.compute_gradients(
                    loss + self.beta * (self.fisher * displacement.square()).sum()
                )
            )
        return logits
