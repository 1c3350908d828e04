from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from convolutions import assert_close, assert_equal_derivatives, make_features
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from weatherproof.runtime import image_convolution
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.fusion import accelerate_training
from weatherproof.runtime.winograd import kernels, pooled


def make_batch_norm(channel_count):
    norm = nn.BatchNorm2d(channel_count, eps=0.1).eval()
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    nn.init.uniform_(norm.running_var, 0.1, 2)
    return norm


def convert_eagerly(original):
    with patch.object(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2"):
        accelerate_training(converted := deepcopy(original), Engine())
    return converted


@pytest.mark.parametrize("sides", [(14, 14), (10, 26), (6, 6)])
@pytest.mark.parametrize("bias", [True, False])
def test_pooled_convolution_matches_torch(avx2_engine, eager_kernels, sides, bias):
    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Conv2d(32, 64, 3, bias=bias), nn.Identity(), nn.MaxPool2d(2), nn.Tanh()
    )
    accelerate_training(converted := deepcopy(original), avx2_engine)
    assert converted.state_dict().keys() == original.state_dict().keys()
    features = make_features(1024 // (sides[0] * sides[1]) + 2, 32, *sides)
    with (
        patch.object(kernels, "TILES_PER_THREAD", 32),  # several chunks
        patch.object(pooled, "convolve_and_pool", wraps=pooled.convolve_and_pool) as fused,
    ):
        assert_equal_derivatives(converted, original, features)
        assert fused.call_count == 1
        networks = [network.requires_grad_(False) for network in (converted, original)]
        assert_equal_derivatives(*networks, features)


def test_pooled_convolution_is_not_used_with_hooks_padding_or_partial_tiles(
    avx2_engine, eager_kernels
):
    outputs = []
    for padding, side, is_hooked in [(0, 18, True), (1, 18, False), (0, 16, False)]:
        original = nn.Sequential(nn.Conv2d(32, 64, 3, padding=padding), nn.MaxPool2d(2))
        accelerate_training(converted := deepcopy(original), avx2_engine)
        if is_hooked:
            converted[0].register_forward_hook(lambda _, __, output: outputs.append(output.shape))
        features = make_features(5, 32, side, side)
        assert torch.equal(converted(features), original(features))
    assert outputs == [(5, 64, 16, 16)]


def make_pair(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


@given(
    in_channels=st.integers(1, 3),
    geometry=st.tuples(make_pair(1, 4), make_pair(1, 3), make_pair(0, 3), make_pair(1, 2)),
    sides=make_pair(7, 12),
    has_bias=st.booleans(),
)
def test_pixel_gradient_matches_torch(in_channels, geometry, sides, has_bias):
    torch.manual_seed(0)
    original = nn.Conv2d(in_channels, 5, *geometry, bias=has_bias).requires_grad_(False)
    converted, images = convert_eagerly(original), make_features(3, in_channels, *sides)
    assert "Frozen" in converted(images).grad_fn.name()
    with patch.object(image_convolution, "CHUNK_VALUE_COUNT", 500):  # several chunks
        assert_equal_derivatives(converted, original, images)


def test_first_convolution_supports_training_single_images_and_functional_transforms():
    torch.manual_seed(0)
    original, images = nn.Conv2d(3, 4, 3), make_features(2, 3, 6, 6)
    assert_equal_derivatives(convert_eagerly(original), original, images)
    converted = convert_eagerly(original.requires_grad_(False))
    assert_equal_derivatives(converted, original, images[0])
    assert_close(
        *(
            torch.func.vmap(torch.func.grad(lambda x, f=layer: f(x[None]).square().sum()))(images)
            for layer in (converted, original)
        )
    )


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_trained", [True, False])
def test_frozen_batch_norm_is_folded(has_bias, is_trained):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(3, 8, 3, bias=has_bias), make_batch_norm(8), nn.Tanh())
    converted = convert_eagerly(original.requires_grad_(is_trained))
    images = make_features(4, 3, 7, 9)
    with patch.object(F, "batch_norm", side_effect=AssertionError):
        converted(images)
    assert_equal_derivatives(converted, original, images)


def test_folded_batch_norm_joins_the_pooled_convolution(avx2_engine, eager_kernels):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(32, 64, 3), make_batch_norm(64), nn.MaxPool2d(2))
    accelerate_training(converted := deepcopy(original.requires_grad_(False)), avx2_engine)
    with patch.object(pooled, "convolve_and_pool", wraps=pooled.convolve_and_pool) as fused:
        assert_equal_derivatives(converted, original, make_features(6, 32, 14, 14))
    assert fused.call_count == 1


@pytest.mark.parametrize(
    "modify",
    [
        lambda norm: norm.train(),
        lambda norm: norm.register_forward_hook(lambda _, __, output: 2 * output),
        lambda norm: setattr(norm, "forward", torch.neg),
        lambda norm: norm.__init__(8, affine=False) or norm.eval(),
        lambda norm: norm.__init__(8, track_running_stats=False) or norm.eval(),
    ],
)
def test_other_batch_norms_run_unchanged(modify):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(3, 8, 3), make_batch_norm(8))
    networks, images = (convert_eagerly(original), original), torch.rand(4, 3, 7, 9)
    for network in networks:
        modify(network[1])
    assert torch.equal(*(network(images) for network in networks))


@pytest.mark.parametrize(
    ("capability", "engine"),
    [("AVX512", Engine()), ("AVX2", Engine("cpu", "bfloat16")), ("AVX2", Engine("cuda:0"))],
)
def test_other_hardware_keeps_torch_layers(monkeypatch, capability, engine):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    network = nn.Sequential(nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3))
    accelerate_training(network, engine)
    assert {type(layer) for layer in network.modules()} == {nn.Sequential, nn.Conv2d}
