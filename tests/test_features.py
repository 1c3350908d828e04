"""Splitting a network's forward pass into its pooled features and its head."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from weatherproof.errors import UserError
from weatherproof.models.cnn import BatchNormCnn
from weatherproof.models.features import forward_with_features
from weatherproof.models.outputs import ClassSubset
from weatherproof.models.pretrained import Timm
from weatherproof.models.resnet import ResNet


class HeadFirst(nn.Module):
    """Its head is neither its last registered layer nor its last called one."""

    def __init__(self):
        super().__init__()
        self.head, self.body, self.auxiliary = nn.Linear(6, 5), nn.Linear(3, 6), nn.Linear(6, 5)

    def forward(self, images):
        features = self.body(images.mean((2, 3)))
        return self.head(features), self.auxiliary(features)


def build_convolutional_head():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 5, 1), nn.Flatten())


NETWORKS = {
    "cnn-bn": (lambda: BatchNormCnn(5, 32, 2, 7), 7),
    "resnet": (lambda: ResNet(5, 32, 2), 8),
    "wrapped timm": (lambda: Timm("timm/test_resnet", 5, 32), 96),
    "plain timm": (lambda: timm.create_model("test_vit", num_classes=5, img_size=32), 64),
    "distilled": (
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
        2 * 192,
    ),
    "torchvision": (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5), 1024),
    "class subset": (lambda: ClassSubset(ResNet(5, 32, 2), [3, 1]), 8),
    "convolutional head": (build_convolutional_head, 3),
    "auxiliary output": (HeadFirst, 6),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_head_of_features_equals_logits(name):
    build_network, width = NETWORKS[name]
    network, images = build_network().eval(), torch.rand(3, 3, 32, 32, requires_grad=True)
    logits, features, head = forward_with_features(network, images)
    expected = network(images)
    assert torch.equal(logits, expected[0] if isinstance(expected, tuple) else expected)
    assert features.shape == (3, width)
    torch.testing.assert_close(head(features), logits)
    assert torch.autograd.grad(head(features).square().sum(), images)[0].any()
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("last_layer", [nn.LogSoftmax(1), nn.BatchNorm1d(5)])
def test_network_without_linear_head_is_rejected(last_layer):
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 5), last_layer)
    with pytest.raises(UserError, match="Cannot find the pooled features of Sequential"):
        forward_with_features(network, torch.rand(3, 3, 2, 2))
