"""Reading the input of a network's output layers, and writing a linear classifier into them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from weatherproof.models.modes import freeze_temporarily


def capture_head_inputs(
    network: nn.Module, layers: Sequence[Any], images: Tensor
) -> dict[Any, Tensor]:
    """Run `network`, and return the (batch, width) input of each of its output `layers`.

    A layer that is not called, or that is applied to every token (VOLO's auxiliary head), is
    omitted.
    """
    inputs: dict[Any, Tensor] = {}

    def store_input(layer: Any, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].numel() == len(images) * layer.weight.shape[1]:
            inputs[layer] = arguments[0].flatten(1)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(store_input))
        network(images)
    return {layer: inputs[layer] for layer in layers if layer in inputs}


def extract_head_features(network: nn.Module, layers: Sequence[Any], images: Tensor) -> Tensor:
    """Return the concatenated inputs of the output `layers`, as (batch, width)."""
    inputs = list(capture_head_inputs(network, layers, images).values())
    return torch.cat(inputs, 1) if inputs else images.new_empty(len(images), 0)


@torch.no_grad()
def assign_head(
    network: nn.Module, layers: Sequence[Any], weight: Tensor, bias: Tensor, sample: Tensor
) -> None:
    """Make the logits `extract_head_features(...) @ weight.T + bias`.

    Args:
        network: A network whose logits are a weighted sum of the outputs of `layers`.
        layers: Linear layers or 1x1 convolutions. They are resized to `len(bias)` outputs.
        weight: (classes, width).
        bias: (classes,).
        sample: One valid input of the network, as (1, 3, size, size).
    """
    coefficients = _measure_coefficients(network, layers, sample)
    widths = [layer.weight.shape[1] for layer in coefficients]
    if weight.shape != (len(bias), sum(widths)):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, expected {(len(bias), sum(widths))}."
        )
    blocks = dict(zip(coefficients, weight.split(widths, 1), strict=True))
    for layer in layers:
        _resize_layer(layer, len(bias))
        if layer in blocks:
            layer.weight.copy_((blocks[layer] / coefficients[layer]).view_as(layer.weight))
            layer.bias.copy_(bias / sum(coefficients.values()))
        else:
            layer.weight.zero_()
            layer.bias.zero_()


def _measure_coefficients(
    network: nn.Module, layers: Sequence[Any], sample: Tensor
) -> dict[Any, float]:
    """Return the factor of each pooled layer's output in the logits: 0.5 if two are averaged."""
    if len(layers) == 1:
        return {layers[0]: 1.0}

    def replace_output(index: int, _layer: Any, _arguments: Any, output: Tensor) -> Tensor:
        one_hot = torch.zeros_like(output)
        one_hot[index] = 1
        return one_hot

    with (
        freeze_temporarily(network),
        torch.autocast(sample.device.type, enabled=False),
        ExitStack() as hooks,
    ):
        pooled = capture_head_inputs(network, layers, sample)
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(replace_output, index)))
        factors = network(sample.expand(len(layers), -1, -1, -1))[:, 0].tolist()
    return {layer: factor for layer, factor in zip(layers, factors, strict=True) if layer in pooled}


def _resize_layer(layer: Any, class_count: int) -> None:
    if len(layer.weight) != class_count:
        layer.weight = nn.Parameter(layer.weight.new_empty(class_count, *layer.weight.shape[1:]))
        layer.bias = nn.Parameter(layer.bias.new_empty(class_count))
        size_attribute = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
        setattr(layer, size_attribute, class_count)
