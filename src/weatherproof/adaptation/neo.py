"""NEO: subtract the running mean of the pooled features. It takes no gradients."""

import torch
from torch import Tensor, nn

from weatherproof.adaptation.base import Adapter, BatchSize
from weatherproof.adaptation.defaults import IMAGENET_BATCH_SIZE, MIN_STATISTICS_IMAGES
from weatherproof.models.features import forward_with_features
from weatherproof.schema.jobs import Stream


class Neo(Adapter):
    """`momentum` is each batch's weight in the mean. With None, all images so far count equally,
    except in a continual stream, where it is 0.1 for a batch of 64."""

    resumable = True
    takes_snapshot = False
    mean: Tensor  # (width,)
    image_count: Tensor

    def __init__(
        self, network: nn.Module, momentum: float | None = None, batch_size: BatchSize = "auto"
    ) -> None:
        super().__init__(network, batch_size)
        self.network.requires_grad_(False)
        self.requested_momentum = momentum

    def build_state(self, sample: Tensor, stream: Stream) -> None:
        features = forward_with_features(self.network, sample).features
        self.register_buffer("mean", torch.zeros_like(features[0], dtype=torch.float32))
        self.register_buffer("image_count", self.mean.new_zeros((), dtype=torch.int64))
        self.momentum = self.requested_momentum
        if self.momentum is None and stream.across == "continual":
            self.momentum = 0.1 * min(1, (stream.batch_size or 1) / IMAGENET_BATCH_SIZE)

    def reset(self) -> None:
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        _, features, head = forward_with_features(self.network, images)
        self.image_count += len(images)
        self.mean.lerp_(features.float().mean(0), self.momentum or len(images) / self.image_count)
        # The mean of one image is that image, and would leave only the head's bias.
        return head(features - self.mean * (self.image_count >= MIN_STATISTICS_IMAGES)).float()
