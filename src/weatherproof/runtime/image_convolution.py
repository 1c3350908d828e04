"""A frozen first convolution whose gradient for the pixels is one matrix product.

torch vectorises that gradient over the input channels, and an image's three fill no SIMD register.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_IN_CHANNELS = 3
CHUNK_VALUE_COUNT = 2**21


def supports_layer(layer: nn.Module) -> bool:
    """Whether `layer` is a dense `nn.Conv2d` of an image, with explicit zero padding."""
    return (
        type(layer) is nn.Conv2d
        and (0 < layer.in_channels <= MAX_IN_CHANNELS and layer.groups == 1)
        and (layer.padding_mode == "zeros" and not isinstance(layer.padding, str))
    )


class ImageConv2d(nn.Conv2d):
    """Uses torch's convolution unless only a batch of float32 images needs a gradient."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_frozen = not any(x is not None and x.requires_grad for x in (weight, bias))
        if not (is_frozen and input.requires_grad and input.ndim == 4 and is_float32_cpu(input)):
            return super()._conv_forward(input, weight, bias)
        return _FrozenFunction.apply(input, weight, bias, self)


def is_float32_cpu(features: Tensor) -> bool:
    """Whether a layer computes on `features` in float32, on the CPU."""
    is_float32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return features.is_cpu and is_float32


class _FrozenFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, weights: Tensor, bias: Tensor | None, layer: nn.Conv2d) -> Tensor:
        return nn.Conv2d._conv_forward(layer, images, weights, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        images, weights, _, ctx.layer = inputs
        ctx.image_size = images.shape[2:]
        ctx.save_for_backward(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weights,), layer = ctx.saved_tensors, ctx.layer
        geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        # One image's patches are many times its size, so chunks keep them in the cache.
        patch_value_count = weights[0].numel() * gradient.shape[2:].numel()
        chunks = gradient.flatten(2).split(max(1, CHUNK_VALUE_COUNT // patch_value_count))
        matrix = weights.flatten(1).T
        images = [F.fold(matrix @ chunk, ctx.image_size, *geometry) for chunk in chunks]
        return torch.cat(images), None, None, None
