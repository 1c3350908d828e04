"""Optimising any network for inference, and verifying that its logits are unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.adaptation.batchnorm import BatchNormInterceptor
from weatherproof.adaptation.unadapted import Unadapted
from weatherproof.models.layers import depends_on_batch, find_batch_norms
from weatherproof.models.pretrained import unfuse_attention
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.winograd.inference import accelerate_inference

CACHED_PIXELS = 16 * 224**2  # on a CPU, the activations of this many stay in its cache


class BatchNormBypass(BatchNormInterceptor):
    def batch_norm(self, features: Tensor, *statistics: Tensor, **options: Any) -> Tensor:
        return features


@torch.no_grad()
def optimise_for_inference(network: nn.Module, sample: Tensor, engine: Engine) -> Unadapted:
    """Return `network` with batch norms folded, and compiled if `engine` requests it."""
    can_chunk = sample.is_cpu and not depends_on_batch(network, sample)
    chunk_size = max(1, CACHED_PIXELS // sample[0, 0].numel()) if can_chunk else None
    folded_network = fold_batch_norms(network, sample[:2])
    is_equivalent = not find_batch_norms(network) or torch.allclose(
        folded_network(sample[:2]), network(sample[:2]), 1e-3, 1e-3
    )
    accelerate_inference(folded_network)
    eager = folded_network if is_equivalent else network
    return Unadapted(
        _Compiled(network, eager, sample, chunk_size, engine)
        if engine.compiled and chunk_size
        else eager,
        chunk_size,
    )


class _Compiled(nn.Module):
    """Inductor fuses each convolution with its successors. A short last chunk runs eagerly."""

    def __init__(
        self, network: nn.Module, eager: nn.Module, sample: Tensor, chunk_size: int, engine: Engine
    ) -> None:
        super().__init__()
        self.eager, self.shape = eager, (chunk_size, *sample.shape[1:])
        unfuse_attention(network := deepcopy(network).requires_grad_(False))
        accelerate_inference(network)
        self.compiled = torch.compile(network.__call__, dynamic=False)
        with torch._inductor.config.patch(freezing=True), engine.autocast():
            self.compiled(sample.new_zeros(self.shape))

    def forward(self, images: Tensor) -> Tensor:
        return (self.compiled if images.shape == self.shape else self.eager)(images)


@torch.no_grad()
def fold_batch_norms(network: nn.Module, sample: Tensor) -> nn.Module:
    """Return a copy with each batch norm folded into the preceding convolution.

    That is incorrect if the convolution's output has another consumer, so the caller verifies it.
    """
    network, last_call = deepcopy(network), dict[str, Any]()
    if not find_batch_norms(network):
        return network
    pairs: dict[Any, Any] = {}

    def record_pair(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0] is last_call.get("output"):
            pairs[norm] = last_call["conv"]

    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    hooks = [
        layer.register_forward_hook(
            lambda conv, _, output: last_call.update(conv=conv, output=output)
        )
        for layer in convolutions
    ]
    hooks += [
        layer.register_forward_pre_hook(record_pair)
        for layer in find_batch_norms(network)
        if isinstance(layer, nn.BatchNorm2d)
    ]
    network(sample)
    for hook in hooks:
        hook.remove()
    for norm, conv in pairs.items():
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        BatchNormBypass().attach(norm)
    return network


@torch.no_grad()
def measure_rounding_error(network: nn.Module, images: Tensor) -> float:
    """Return the mean total variation between the bfloat16 and float32 probabilities."""
    rounded = optimise_for_inference(
        deepcopy(network), images, Engine(str(images.device))
    ).requires_grad_(False)
    convert_to_bfloat16(rounded)
    with torch.autocast(images.device.type, torch.bfloat16):
        logits = rounded(images).float()
    return float((logits.softmax(1) - network(images).softmax(1)).abs().sum(1).mean() / 2)


def convert_to_bfloat16(module: nn.Module) -> None:
    """Cast frozen convolutions and linear layers once, so that autocast need not on each call.

    Norm layers and trainable layers stay in float32.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not layer.weight.requires_grad:
            for parameter in layer.parameters(recurse=False):
                layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
                parameter.data = parameter.data.to(torch.bfloat16, memory_format=layout)
            if _is_depthwise(layer) and layer.weight.is_cpu:
                layer.forward = partial(_Depthwise.apply, layer)  # type: ignore[method-assign]
    unfuse_attention(module)


@contextmanager
def convert_temporarily(module: nn.Module) -> Iterator[None]:
    """Call `convert_to_bfloat16`, and restore the exact weights and the layers on exit."""
    weights = {parameter: parameter.data for parameter in module.parameters()}
    attributes = [
        (vars(layer), key, vars(layer).get(key))
        for layer in module.modules()
        for key in ("forward", "fused_attn")
    ]
    convert_to_bfloat16(module)
    try:
        yield
    finally:
        for parameter, data in weights.items():
            if parameter.dtype != data.dtype:
                parameter.data = data
        for namespace, key, value in attributes:
            namespace.pop(key, None)
            namespace.update({} if value is None else {key: value})


def _is_depthwise(layer: nn.Module) -> bool:
    """Return whether `layer` is a plain depthwise convolution that preserves the input size."""
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros":
        return False
    preserves_size = (layer.stride, layer.dilation, layer.kernel_size) == (
        (1, 1),
        (1, 1),
        tuple(2 * padding + 1 for padding in layer.padding if not isinstance(padding, str)),
    )
    return preserves_size and 1 < layer.groups == layer.in_channels == layer.out_channels


class _Depthwise(torch.autograd.Function):
    """Computes the input gradient as a convolution with the flipped kernel.

    On a CPU that is several times faster than torch's backward pass.
    """

    @staticmethod
    def forward(ctx: Any, layer: nn.Conv2d, features: Tensor) -> Tensor:
        ctx.layer = layer
        return nn.Conv2d.forward(layer, features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        layer, gradient = ctx.layer, gradient.contiguous(memory_format=torch.channels_last)
        return None, F.conv2d(
            gradient, layer.weight.flip(2, 3), None, 1, layer.padding, 1, layer.groups
        )
