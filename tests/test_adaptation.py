from copy import deepcopy
from inspect import signature

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from support import SIGNS, have_equal_weights, make_trainer
from weatherproof import adapted
from weatherproof.adaptation.batchnorm import BatchNorm
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits
from weatherproof.schema.jobs import Stream

IMAGES = convert_to_tensor(SIGNS.images)


@pytest.fixture(scope="module", params=["cnn-bn", "resnet"])
def network(request):
    trainer, _ = make_trainer("vanilla", request.param, resnet={"width": 4})
    for _ in range(5):
        trainer.step(torch.arange(42))
    return trainer.network.eval().requires_grad_(False)


def test_blended_statistics_match_manual_calculation():
    """Source mean 10 and variance 4 with N = 6; target 1 and 3, so mean 2 and variance 1."""
    layer = nn.BatchNorm1d(1, eps=1e-12)
    layer.running_mean.fill_(10)
    layer.running_var.fill_(4)
    layer.weight.data.fill_(2)
    layer.bias.data.fill_(1)
    actual = adapted(layer, prior=6)(torch.tensor([[1.0], [3.0]]))
    assert actual.flatten().tolist() == pytest.approx([2 * (x - 8) / 3.25**0.5 + 1 for x in (1, 3)])


def test_n_counts_images_not_pixels():
    layer = nn.BatchNorm2d(1, eps=1e-12, affine=False)
    actual = adapted(layer, prior=1)(torch.full((1, 1, 5, 3), 4.0))
    assert torch.allclose(actual, torch.tensor((4 - 2) / 0.5**0.5))


def test_zero_prior_matches_torch_batch_statistics(network):
    reference = deepcopy(network)
    for layer in reference.modules():
        layer.training = isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    assert torch.allclose(adapted(network, 0)(IMAGES), reference(IMAGES), atol=1e-3)


def test_large_prior_matches_unadapted_network(network):
    assert torch.allclose(adapted(network, 1e12)(IMAGES), network(IMAGES), atol=1e-4)


@pytest.mark.parametrize("prior", [1, 16])
def test_one_image_stays_finite(network, prior):
    assert np.isfinite(
        predict_logits(BatchNorm(network, prior), SIGNS.images, Stream(batch_size=1))
    ).all()


@given(st.integers(1, 50), st.sampled_from([1, 16]))
def test_batches_adapt_independently_including_short_last_batch(network, n, prior):
    expected = torch.cat([adapted(network, prior)(batch) for batch in IMAGES.split(n)])
    actual = predict_logits(
        BatchNorm(network, prior), SIGNS.images, Stream(batch_size=n, shuffle=False)
    )
    assert np.allclose(actual, expected, atol=1e-3)


def test_shuffle_is_seeded_and_preserves_row_order(network):
    def predict_shuffled(n, seed, shuffle=True):
        return predict_logits(
            BatchNorm(network, 4), SIGNS.images, Stream(batch_size=n, shuffle=shuffle), seed
        )

    assert np.array_equal(predict_shuffled(8, 1), predict_shuffled(8, 1))
    assert not np.allclose(predict_shuffled(8, 1), predict_shuffled(8, 2), atol=1e-3)
    assert np.allclose(
        predict_shuffled(None, 1), predict_shuffled(None, 1, shuffle=False), atol=1e-3
    )


def test_no_state_persists_between_batches(network):
    before, adaptive = deepcopy(network), adapted(network)
    first = adaptive(IMAGES)
    adaptive(1 - IMAGES)
    assert torch.equal(adaptive(IMAGES), first)
    assert have_equal_weights(network, before)


def test_network_without_batch_norm_raises():
    with pytest.raises(UserError, match="no batch norm"):
        adapted(nn.Linear(2, 2))


class ManualBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        mean, variance = self.running_mean[:, None, None], self.running_var[:, None, None]
        return ((x - mean) / (variance + self.eps).sqrt()).tanh()


class IrregularNetwork(nn.Module):
    """Flattens with `view`, and has a norm whose first axis counts rows of all the images."""

    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm, self.rows = nn.Conv2d(3, 4, 3, 4), norm, nn.BatchNorm1d(32)
        self.head = nn.Linear(256, 5)

    def forward(self, images):
        features = self.norm(self.conv(images)).view(len(images), 8, 32)
        rows = self.rows(features.transpose(0, 1).reshape(-1, 32))
        return self.head(rows.view(8, len(images), 32).transpose(0, 1).flatten(1))


IRREGULAR_NORMS = {
    "timm's": lambda: BatchNormAct2d(4),
    "no bias": lambda: (
        nn.BatchNorm2d(4, affine=False)
        if "bias" not in signature(nn.BatchNorm2d).parameters
        else nn.BatchNorm2d(4, bias=False)
    ),
    "by hand": lambda: ManualBatchNorm(4),
    "frozen": lambda: FrozenBatchNorm2d(4),
}


@pytest.fixture(params=IRREGULAR_NORMS)
def irregular_network(request):
    torch.manual_seed(0)
    return IrregularNetwork(IRREGULAR_NORMS[request.param]()).eval().requires_grad_(False)


def test_infinite_prior_preserves_logits(irregular_network):
    assert torch.allclose(
        adapted(irregular_network, float("inf"))(IMAGES), irregular_network(IMAGES), atol=1e-5
    )


def test_irregular_network_adapts_to_each_batch_independently(irregular_network):
    expected = []
    for batch in IMAGES.split(6):
        copy, features = deepcopy(irregular_network), irregular_network.conv(batch)
        copy.norm.running_var, copy.norm.running_mean = torch.var_mean(
            features, (0, 2, 3), correction=0
        )
        copy.rows.train()
        expected.append(copy(batch))
    actual = predict_logits(
        BatchNorm(irregular_network, 0), SIGNS.images, Stream(batch_size=6, shuffle=False)
    )
    assert np.allclose(actual, torch.cat(expected), atol=1e-4)


def test_n_counts_images_whatever_a_layers_first_axis_counts():
    network = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(1, eps=1e-12, affine=False))
    actual = adapted(network, prior=1)(torch.full((1, 7, 1), 4.0))
    assert torch.allclose(actual, torch.tensor((4 - 2) / 0.5**0.5))


def test_single_image_batch_never_gives_constant_output():
    network = make_trainer("vanilla", "cnn-bn")[0].network
    with pytest.raises(UserError, match="cannot depend on the image"):
        predict_logits(BatchNorm(network, 0), SIGNS.images, Stream(batch_size=1))
    last = predict_logits(BatchNorm(network, 0), SIGNS.images, Stream(batch_size=41))
    assert np.allclose(last, adapted(network, 0)(IMAGES).detach(), atol=1e-3)
