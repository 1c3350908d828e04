"""A convolution that is fast at batch size 1, where weights far outnumber pixels."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_MATMUL_PIXELS = 256


def apply_convolution(
    features: Tensor, kernel: Tensor, bias: Tensor | None, stride: int = 1
) -> Tensor:
    """Convolve with zero padding. `kernel` is (out, size, size, in).

    The CPU's convolution routine repacks the kernel on every call. For a few pixels that costs
    more than the arithmetic, so patches are gathered and multiplied as one matrix instead.
    """
    batch_size, channel_count, height, width = features.shape
    size = kernel.shape[1]
    padding = (size - 1) // 2
    pixel_count = batch_size * height * width // stride**2
    if pixel_count > MAX_MATMUL_PIXELS or features.device.type != "cpu" or not kernel.requires_grad:
        return F.conv2d(features, kernel.permute(0, 3, 1, 2), bias, stride, padding)
    rows = F.pad(features.permute(0, 2, 3, 1).reshape(-1, channel_count), (0, 0, 1, 0))
    patch_indices = _build_patch_indices(batch_size, height, width, size, stride)
    patches = rows.index_select(0, patch_indices.flatten()).view(*patch_indices.shape[:3], -1)
    return F.linear(patches, kernel.flatten(1), bias).permute(0, 3, 1, 2)


@cache
def _build_patch_indices(
    batch_size: int, height: int, width: int, size: int, stride: int
) -> Tensor:
    """Return the 1-based indices of the pixels in each patch. Index 0 denotes padding."""
    pixel_indices = torch.arange(1, batch_size * height * width + 1).view(batch_size, height, width)
    padded = F.pad(pixel_indices, [(size - 1) // 2] * 4)
    return padded.unfold(1, size, stride).unfold(2, size, stride).contiguous()


class Convolution(nn.Module):
    """Initial weights are normal with deviation `weight_std`, by default He's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int = 1,
        *,
        bias: bool = True,
        weight_std: float | None = None,
    ) -> None:
        super().__init__()
        self.stride = stride
        if weight_std is None:
            weight_std = (2 / (in_channels * size**2)) ** 0.5
        self.kernel = nn.Parameter(weight_std * torch.randn(out_channels, size, size, in_channels))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, features: Tensor) -> Tensor:
        return apply_convolution(features, self.kernel, self.bias, self.stride)
