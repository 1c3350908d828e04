"""A small `resnet` that downsamples its input, so that its cost is independent of image size."""

from torch import Tensor
from torch.nn import functional as F

from weatherproof.models.resnet import ResNet

THUMBNAIL_SIZE = 32


def make_thumbnails(images: Tensor) -> Tensor:
    """Downsample (batch, 3, size, size) images to at most `THUMBNAIL_SIZE` pixels."""
    return (
        F.adaptive_avg_pool2d(images, THUMBNAIL_SIZE)
        if images.shape[3] > THUMBNAIL_SIZE
        else images
    )


class ThumbnailResNet(ResNet):
    def __init__(self, classes: int, size: int) -> None:
        super().__init__(classes, size, width=16)

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(make_thumbnails(images))
