"""Finding a network's normalisation layers, and whether its output depends on the batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm


def find_batch_norms(network: nn.Module) -> list[nn.Module]:
    """Return the layers that hold running statistics of the training data."""
    return [
        layer
        for layer in network.modules()
        if all(
            isinstance(getattr(layer, key, None), Tensor) for key in ("running_mean", "running_var")
        )
        and not isinstance(layer, _InstanceNorm)
    ]


@torch.no_grad()
def requires_multiple_samples(network: nn.Module, images: Tensor) -> bool:
    """Return whether a batch norm receives one value per channel from an image.

    With batch_size=1 and batch statistics, that layer's output is constant.
    """
    is_single_value: list[bool] = []

    def inspect_input(layer: Any, arguments: tuple[Tensor, ...]) -> None:
        is_single_value.append(arguments[0].numel() <= 2 * layer.num_features)

    layers = (module for module in network.modules() if isinstance(module, _BatchNorm))
    hooks = [layer.register_forward_pre_hook(inspect_input) for layer in layers]
    network(images[[0, -1]])
    for hook in hooks:
        hook.remove()
    return any(is_single_value)


@torch.no_grad()
def depends_on_batch(network: nn.Module, images: Tensor) -> bool:
    """Return whether an image's logits depend on the other images of its batch."""
    if len(images) < 3:
        return False
    first, other = images[:2], torch.cat([images[:1], 1 - images[2:3]])
    return not torch.allclose(network(first)[0], network(other)[0], 1e-3, 1e-4)


NORM_TYPES = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def find_affine_norms(network: nn.Module) -> dict[str, Any]:
    """Return the norm layers that have affine parameters, by name."""
    layers = network.named_modules()
    return {
        name: layer
        for name, layer in layers
        if isinstance(layer, NORM_TYPES) and layer.weight is not None
    }
