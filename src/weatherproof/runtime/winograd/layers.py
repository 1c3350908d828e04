"""Winograd convolutions as differentiable layers."""

import math
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from weatherproof.runtime.engine import Engine
from weatherproof.runtime.image_convolution import is_float32_cpu
from weatherproof.runtime.winograd import kernels

# Below these sizes the transforms cost more than they save. torch's weight gradient is slower than
# its convolution, so there Winograd gains on narrower layers.
MIN_CHANNELS = 128
MIN_WEIGHT_GRADIENT_CHANNEL_PAIRS = 32 * 64
MIN_PIXELS = 1024  # in a batch; a trainable layer transforms its weights on every call
MAX_TILE_OVERHEAD = 4 / 3  # the area of a map's 4x4 tiles, divided by its own


def has_avx2_only() -> bool:
    """Whether the CPU's widest vectors are AVX2, for which the size thresholds were measured."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_float32_avx2(engine: Engine) -> bool:
    """Whether `engine` computes in float32, on a CPU whose widest vectors are AVX2."""
    return (engine.device, engine.precision) == ("cpu", "float32") and has_avx2_only()


def supports_engine(engine: Engine) -> bool:
    """Whether `engine` uses Winograd convolutions to train and to adapt."""
    return engine.compiled and is_float32_avx2(engine)


def supports_weights(weights: Tensor) -> bool:
    """Whether (out, in, height, width) `weights` are 3x3, and wide enough for Winograd to gain."""
    return weights.shape[2:] == (3, 3) and min(weights.shape[:2]) >= MIN_CHANNELS


def supports_input(features: Tensor, padding: int, min_pixels: int) -> bool:
    """Whether `features` are float32 channels-last maps of `min_pixels` that tiles cover well."""
    sides = [side + 2 * padding - 2 for side in features.shape[2:]]
    tiled_area = math.prod([4 * math.ceil(side / 4) for side in sides])
    return (
        features.is_contiguous(memory_format=torch.channels_last)
        and is_float32_cpu(features)
        and features.numel() >= min_pixels * features.shape[1]
        and 0 < tiled_area <= MAX_TILE_OVERHEAD * math.prod(sides)
    )


def is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Whether `layer` is a dense 3x3 `nn.Conv2d` with stride 1 and zero padding of 0 or 1."""
    return (
        type(layer) is nn.Conv2d
        and layer.kernel_size == (3, 3)
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and (layer.padding in ((0, 0), (1, 1)) and layer.padding_mode == "zeros")
    )


class FrozenConvolution(nn.Module):
    """A size-preserving 3x3 convolution with constant weights, which are transformed once."""

    def __init__(self, weights: Tensor, bias: Tensor | None = None) -> None:
        """`weights` is (out, in, 3, 3), and `bias` is (out,)."""
        super().__init__()
        self.packed_weights = kernels.pack_weights(weights)
        self.adjoint_weights = kernels.pack_adjoint_weights(weights)
        self.bias = bias

    def forward(self, features: Tensor) -> Tensor:
        return _FrozenFunction.apply(features, self.packed_weights, self.adjoint_weights, self.bias)


class _FrozenFunction(torch.autograd.Function):
    """The backward pass is a convolution too, since the gradient of `unfold` is slow."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, packed: Tensor, adjoint: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(packed, adjoint)
        return kernels.convolve(features, packed, bias, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return kernels.convolve(gradient, ctx.saved_tensors[1], None, 1), None, None, None


class WinogradConv2d(nn.Conv2d):
    """Uses torch's convolution for inputs that are small, or not float32 and channels last."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        is_supported = supports_input(input, int(self.padding[0]), MIN_PIXELS) and (
            is_trained or supports_weights(weight)
        )
        if not is_supported:
            return super()._conv_forward(input, weight, bias)
        return _TrainableFunction.apply(input, weight, bias, self.padding[0])


class _TrainableFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weights: Tensor, bias: Tensor | None, padding: int
    ) -> Tensor:
        ctx.save_for_backward(features, weights)
        ctx.padding = padding
        if not supports_weights(weights):
            return torch.conv2d(features, weights, bias, padding=padding)
        return convolve_in_chunks(features, kernels.pack_weights(weights), bias, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weights), padding = ctx.saved_tensors, ctx.padding
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        results: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0] and supports_weights(weights):
            adjoint = kernels.pack_adjoint_weights(weights)
            results[0] = convolve_in_chunks(gradient, adjoint, None, 2 - padding)
        elif ctx.needs_input_grad[0]:
            results[0] = torch.conv_transpose2d(gradient, weights, padding=padding)
        if ctx.needs_input_grad[1]:
            results[1] = kernels.compute_weight_gradient(features, gradient, padding)
        if ctx.needs_input_grad[2]:
            results[2] = gradient.sum((0, 2, 3))
        return tuple(results)


def convolve_in_chunks(
    features: Tensor, packed_weights: Tensor, bias: Tensor | None, padding: int
) -> Tensor:
    """Bound the intermediate values, which are several times the size of `features`."""
    chunks = features.split(kernels.choose_chunk_size(features))
    return torch.cat([kernels.convolve(chunk, packed_weights, bias, padding) for chunk in chunks])


def convert_convolutions(network: nn.Module) -> None:
    """Convert each supported `nn.Conv2d` in place. The state dict is unchanged."""
    for layer in network.modules():
        if (
            is_plain_convolution(layer)
            and layer.in_channels * layer.out_channels >= MIN_WEIGHT_GRADIENT_CHANNEL_PAIRS
            and min(layer.in_channels, layer.out_channels) >= 32
        ):
            layer.__class__ = WinogradConv2d


def convert_if_supported(network: nn.Module, engine: Engine) -> None:
    """Call `convert_convolutions` if `engine` supports Winograd convolutions."""
    if supports_engine(engine):
        convert_convolutions(network)
