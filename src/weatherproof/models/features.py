"""Splitting any network's forward pass into its pooled features and its linear head."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.errors import UserError
from weatherproof.models.outputs import ClassSubset, get_logits


class ForwardPass(NamedTuple):
    logits: Tensor  # (batch, classes)
    features: Tensor  # (batch, width): the input of the head
    head: Callable[[Tensor], Tensor]  # from any (count, width) features to (count, classes) logits


def forward_with_features(network: nn.Module, images: Tensor) -> ForwardPass:
    """Run `network` once, in its current mode, and return `(logits, features, head)`.

    `head(features)` equals `logits`, and gradients flow through all three. The two heads of a
    distilled timm network count as one, whose features are their concatenated inputs.

    Args:
        network: Any module whose logits are the output of an `nn.Linear` or of a 1x1 convolution
            of pooled features.
        images: One batch, as `network` takes it.

    Raises:
        UserError: If `network` computes its logits in another way.
    """
    if isinstance(network, ClassSubset):
        logits, features, head = forward_with_features(network.network, images)
        indices = network.indices
        return ForwardPass(logits[:, indices], features, lambda inputs: head(inputs)[:, indices])
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record_call(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments and arguments[0].numel() == len(images) * layer.weight.shape[1]:
            inputs[layer], outputs[layer] = arguments[0].flatten(1), output

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(record_call))
        logits = get_logits(network(images))
    layers = [layer for layer, output in outputs.items() if _is_view(logits, output)]
    layers = layers or _find_distilled_heads(network)
    if not layers or any(layer not in inputs for layer in layers):
        raise UserError(
            f"Cannot find the pooled features of {type(network).__name__}: its logits must be the "
            "unchanged output of an nn.Linear that receives one vector for each image."
        )
    features = torch.cat([inputs[layer] for layer in layers], 1)
    return ForwardPass(logits, features, partial(_apply_head, layers))


def _is_view(logits: Tensor, output: Tensor) -> bool:
    return logits is output or (
        logits.numel() == output.numel() and logits.data_ptr() == output.data_ptr()
    )


def _find_distilled_heads(network: nn.Module) -> list[nn.Module]:
    """Return the output layers of a timm network that averages two of them."""
    for module in network.modules():
        names = getattr(module, "pretrained_cfg", {}).get("classifier")
        if isinstance(names, tuple | list) and len(names) == 2:
            return [module.get_submodule(name) for name in names]
    return []


def _apply_head(layers: Sequence[Any], features: Tensor) -> Tensor:
    blocks = features.split([layer.weight.shape[1] for layer in layers], 1)
    outputs = [
        F.linear(block, layer.weight.flatten(1), layer.bias)
        for layer, block in zip(layers, blocks, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)
