"""Batch-norm statistics that are estimated once, on a site's unlabelled images, and then frozen."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from weatherproof.adaptation.base import Adapter
from weatherproof.adaptation.batchnorm import BatchNorm, blend_statistics
from weatherproof.errors import UserError
from weatherproof.models.layers import find_batch_norms
from weatherproof.models.outputs import get_logits


class SiteStatistics(Adapter):
    """After `accumulate_statistics`, `network` is an ordinary network."""

    resumable = stateless = freezes_statistics = True
    takes_snapshot = False
    check = staticmethod(BatchNorm.check)

    def __init__(self, network: nn.Module, prior: float = 16) -> None:
        super().__init__(network)
        self.prior, self.has_statistics = prior, False

    def reset(self) -> None:
        """Keep the frozen statistics."""

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        if not self.has_statistics:
            raise UserError(
                "batchnorm-site has no statistics yet. Call "
                "weatherproof.prepare_adapter(adapter, target_dataset) first."
            )
        return get_logits(self.network(images))

    def accumulate_statistics(self, batches: Iterable[Tensor], image_count: int) -> None:
        pooling = BatchNorm(self.network, self.prior)
        calls: dict[Any, set[int]] = defaultdict(set)  # a layer may be called more than once
        for layer in find_batch_norms(pooling.network):
            layer.register_forward_hook(
                lambda module, *_: calls[module].add(pooling.statistics.call_index)
            )
        pooling.accumulate_statistics(batches, image_count)
        self.has_statistics = True
        pool: Any = pooling.statistics.pool
        layer_pairs: Any = zip(
            find_batch_norms(self.network), find_batch_norms(pooling.network), strict=True
        )
        for layer, pooling_layer in layer_pairs:
            if calls[pooling_layer]:
                sums = torch.stack([pool[call].flatten(1) for call in calls[pooling_layer]])
                sample_count, total, squares = sums.sum(0)
                mean = total / sample_count
                variance = squares / sample_count - (total / sample_count).square()
                for source, target in ((layer.running_mean, mean), (layer.running_var, variance)):
                    source.copy_(blend_statistics(source, target, self.prior, image_count))
