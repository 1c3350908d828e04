"""Substituting faster layers in a classifier that trains on a CPU."""

from typing import TypeGuard

from torch import Tensor, nn

from weatherproof.runtime import image_convolution
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.image_convolution import ImageConv2d, is_float32_cpu
from weatherproof.runtime.pooling import FusedMaxPool, fuse_pooling
from weatherproof.runtime.winograd import layers as winograd
from weatherproof.runtime.winograd import pooled
from weatherproof.runtime.winograd.layers import WinogradConv2d

CONVOLUTION_TYPES = (nn.Conv2d, ImageConv2d, WinogradConv2d)


def accelerate_training(network: nn.Module, engine: Engine) -> None:
    """Convert the layers of `network` in place, as far as `engine` gains.

    The state dict is unchanged, and outputs and gradients differ by float32 rounding at most.
    """
    if engine.compiled and engine.device == "cpu":
        fuse_pooling(network)
    winograd.convert_if_supported(network, engine)
    if not winograd.is_float32_avx2(engine):
        return
    for layer in network.modules():
        if image_convolution.supports_layer(layer):
            layer.__class__ = ImageConv2d
        elif type(layer) is nn.Sequential and any(type(x) in CONVOLUTION_TYPES for x in layer):
            layer.__class__ = FusedSequential


class FusedSequential(nn.Sequential):
    """Runs a convolution together with a frozen batch norm and a max-pooling that follow it."""

    def forward(self, features: Tensor) -> Tensor:
        layers = [layer for layer in self if type(layer) is not nn.Identity or _is_modified(layer)]
        while layers:
            layer = layers.pop(0)
            if not (_is_convolution(layer) and is_float32_cpu(features)):
                features = layer(features)
                continue
            weights, bias = layer.weight, layer.bias
            if layers and _is_frozen_batch_norm(norm := layers[0]):
                weights, bias = _fold_batch_norm(layer, norm)
                del layers[0]
            if layers and _can_pool(layer, layers[0], features):
                features = pooled.convolve_and_pool(features, weights, bias)
                del layers[0]
            else:
                features = layer._conv_forward(features, weights, bias)
        return features


def _is_modified(layer: nn.Module) -> bool:
    """Whether `layer` has hooks or its own `forward`, which a fused computation would skip."""
    return "forward" in vars(layer) or any(
        (
            layer._forward_pre_hooks,
            layer._forward_hooks,
            layer._backward_pre_hooks,
            layer._backward_hooks,
        )
    )


def _is_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return type(layer) in CONVOLUTION_TYPES and not _is_modified(layer)


def _is_frozen_batch_norm(layer: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    return (
        type(layer) is nn.BatchNorm2d
        and not (layer.training or _is_modified(layer))
        and all(x is not None for x in (layer.running_var, layer.weight, layer.bias))
    )


def _fold_batch_norm(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of `norm(convolution(x))`, differentiably in both layers'."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    offset = (0 if convolution.bias is None else convolution.bias) - norm.running_mean
    return convolution.weight * scale.view(-1, 1, 1, 1), norm.bias + scale * offset


def _can_pool(convolution: nn.Conv2d, successor: nn.Module, features: Tensor) -> bool:
    return (
        (type(convolution), type(successor)) == (WinogradConv2d, FusedMaxPool)
        and (convolution.padding == (0, 0) and not _is_modified(successor))
        and winograd.supports_input(features, 0, winograd.MIN_PIXELS)
        and all(side % 4 == 2 for side in features.shape[2:])
    )
