"""Instance norm and layer norm."""

import torch
from torch import Tensor, nn

EPSILON = 1e-5


def normalise_features(
    features: Tensor,
    shift: Tensor | float = 0.0,
    scale: Tensor | float = 1.0,
    dims: tuple[int, ...] = (2, 3),
) -> Tensor:
    """Instance norm, or layer norm over `dims=(1, 2, 3)`, with float32 statistics.

    On channels-last tensors this is several times faster than torch's own norms.
    """
    values = features.float()
    mean = values.mean(dims, keepdim=True)
    centred = values - mean.detach()  # the variance's gradient through the mean is exactly zero
    gain = scale * torch.rsqrt((centred * centred).mean(dims, keepdim=True) + EPSILON)
    return (values * gain + (shift - mean * gain)).to(features.dtype)


class InstanceNorm(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return normalise_features(features)
