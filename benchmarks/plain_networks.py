"""The paper's networks in standard torch layers, with none of the library's tuning.

They take their weights from the tuned ones, so the tests can also use them as a reference.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weatherproof.variation.convolution import Convolution
from weatherproof.variation.munit.norms import InstanceNorm


def build_classifier(class_count: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout2d(0.25), nn.Flatten()),
        *(nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, class_count)),
    )


class TorchInstanceNorm(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.instance_norm(features)


def convert_to_torch_layers(module: Any) -> Any:
    """Copy a module, with torch's own convolutions and norms in place of the library's."""
    if isinstance(module, InstanceNorm):
        return TorchInstanceNorm()
    if isinstance(module, Convolution):
        out_channels, size, _, in_channels = module.kernel.shape
        conv = nn.Conv2d(in_channels, out_channels, size, module.stride, (size - 1) // 2)
        conv.weight = nn.Parameter(module.kernel.detach().permute(0, 3, 1, 2).contiguous())
        conv.bias = deepcopy(module.bias)
        return conv
    copy = deepcopy(module)
    for name, child in module.named_children():
        setattr(copy, name, convert_to_torch_layers(child))
    return copy


class PlainAutoencoder(nn.Module):
    """One of MUNIT's two autoencoders, as Huang et al. describe it. Images are in [-1, 1]."""

    def __init__(self, tuned: Any) -> None:
        super().__init__()
        self.content = convert_to_torch_layers(tuned.content)
        self.style = convert_to_torch_layers(tuned.style)
        self.decoder = convert_to_torch_layers(tuned.decoder)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.content(images), self.style(images)

    def decode(self, features: Tensor, z: Tensor) -> Tensor:
        decoder = self.decoder
        styles = decoder.mlp(z).view(len(z), len(decoder.convs), 2, -1)

        def apply_adain(index: int, inputs: Tensor) -> Tensor:
            maps = decoder.convs[index](inputs)
            shift, scale = styles[:, index].flatten(2).transpose(0, 1).flatten(1)
            merged_batch = maps.view(1, -1, *maps.shape[2:])
            return F.instance_norm(merged_batch, weight=scale, bias=shift).view_as(maps)

        for index in range(0, len(decoder.convs), 2):
            features = features + apply_adain(index + 1, apply_adain(index, features).relu())
        for stage in decoder.doublings:
            features = stage.conv(F.interpolate(features, scale_factor=2))
            features = F.group_norm(features, 1, stage.scale, stage.shift).relu()
        return torch.tanh(decoder.paint(features))
