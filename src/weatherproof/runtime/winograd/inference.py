"""Winograd convolutions for a network whose weights no longer change."""

from functools import cached_property

import torch
from torch import Tensor, nn

from weatherproof.runtime.winograd import kernels, layers

MIN_PIXELS = 384  # in a batch; below that, reading the transformed weights dominates


class InferenceConv2d(nn.Conv2d):
    @cached_property
    def packed_weights(self) -> Tensor:
        return kernels.pack_weights(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        padding = int(self.padding[0])
        if torch.is_grad_enabled() or not layers.supports_input(features, padding, MIN_PIXELS):
            return super().forward(features)
        if torch.compiler.is_compiling():  # Inductor's freezing transforms the weights once
            return kernels.convolve(features, kernels.pack_weights(self.weight), self.bias, padding)
        return layers.convolve_in_chunks(features, self.packed_weights, self.bias, padding)


def accelerate_inference(network: nn.Module) -> None:
    """Convert the wide 3x3 convolutions of `network` in place, if the CPU has AVX2 alone.

    The state dict is unchanged, and the outputs differ by float32 rounding. A converted layer
    transforms its weights once, at its first large float32 batch on the CPU with gradients
    disabled, so they must not change afterwards. For any other input it calls `conv2d`.
    """
    if layers.has_avx2_only():
        for layer in network.modules():
            if layers.is_plain_convolution(layer) and layers.supports_weights(layer.weight):
                layer.__class__ = InferenceConv2d
