from copy import deepcopy
from unittest.mock import patch

import torch
from convolutions import assert_close, assert_equal_derivatives, make_features
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from benchmarks.plain_networks import PlainAutoencoder
from support import SIGNS, create_variation, make_trainer
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.winograd import kernels, pooled
from weatherproof.runtime.winograd.inference import InferenceConv2d, accelerate_inference
from weatherproof.runtime.winograd.layers import (
    FrozenConvolution,
    WinogradConv2d,
    convert_convolutions,
    supports_engine,
)


@given(
    batch_size=st.integers(1, 9),
    channels=st.tuples(*[st.sampled_from([1, 5, 48])] * 2),
    sides=st.tuples(*[st.integers(3, 14)] * 2),
    padding=st.integers(0, 2),
)
def test_kernels_match_float64_convolution(batch_size, channels, sides, padding):
    torch.manual_seed(0)
    shapes = [(batch_size, channels[0], *sides), (channels[1], channels[0], 3, 3), (channels[1],)]
    features, weights, bias = (torch.randn(shape) for shape in shapes)
    references = [x.double().requires_grad_() for x in (features, weights)]
    expected = F.conv2d(*references, bias.double(), padding=padding)
    gradient = torch.randn(expected.shape)
    expected_gradients = torch.autograd.grad(expected, references, gradient.double())
    with patch.object(kernels, "TILES_PER_THREAD", 8):  # several chunks
        results = [
            kernels.convolve(features, kernels.pack_weights(weights), bias, padding),
            kernels.convolve(gradient, kernels.pack_adjoint_weights(weights), None, 2 - padding),
            kernels.compute_weight_gradient(features, gradient, padding),
        ]
    for result, reference in zip(results, [expected, *expected_gradients], strict=True):
        assert_close(result, reference)


def test_converted_network_keeps_state_dict_outputs_and_gradients():
    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Conv2d(32, 128, 3),  # only its weight gradient is Winograd's
        nn.Conv2d(128, 128, 3, padding=1, bias=False),
        nn.SiLU(inplace=True),
        nn.Conv2d(128, 32, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(32, 64, 3, dilation=2),
        nn.Conv2d(64, 32, 3, stride=2),
        nn.Conv2d(32, 3, 3),
    )
    converted, features = deepcopy(original), make_features(5, 32, 17, 18)
    convert_convolutions(converted)
    assert [i for i, x in enumerate(converted) if isinstance(x, WinogradConv2d)] == [0, 1]
    assert converted.state_dict().keys() == original.state_dict().keys()
    assert all("Trainable" in converted[:end](features).grad_fn.name() for end in (1, 2))
    assert_equal_derivatives(converted, original, features)


def test_accelerated_network_transforms_weights_once_and_keeps_outputs(avx2_engine):
    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Conv2d(8, 128, 3), nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 3, stride=2)
    )
    accelerate_inference(converted := deepcopy(original))
    assert [isinstance(layer, InferenceConv2d) for layer in converted] == [False, True, False]
    features = make_features(9, 8, 9, 9)
    with patch.object(kernels, "pack_weights", wraps=kernels.pack_weights) as pack:
        assert torch.equal(converted(features), original(features))  # gradients are enabled
        with torch.no_grad():
            assert torch.equal(converted(features[:1]), original(features[:1]))
            assert pack.call_count == 0
            for batch in (features, features[1:]):
                assert_close(converted(batch), original(batch))
            assert pack.call_count == 1
    with torch.no_grad():
        traced = torch.compile(converted, backend="eager", fullgraph=True)
        assert_close(traced(features), original(features))
    assert converted.state_dict().keys() == original.state_dict().keys()


def test_converted_layer_uses_torch_for_other_layouts_precisions_and_small_maps():
    original, features = nn.Conv2d(128, 128, 3), make_features(4, 128, 18, 18)
    convert_convolutions(converted := deepcopy(original))
    assert torch.equal(converted(features.contiguous()), original(features.contiguous()))
    for small in (make_features(1, 128, 10, 10), make_features(24, 128, 7, 7)):
        assert torch.equal(converted(small), original(small))
    with torch.autocast("cpu"):
        assert torch.equal(converted(features), original(features))
    assert torch.equal(converted.double()(features.double()), original.double()(features.double()))


def test_only_compiled_float32_cpu_engines_are_supported(avx2_engine):
    others = [Engine(), Engine("cpu", "bfloat16", True), Engine("cuda:0", compiled=True)]
    assert supports_engine(avx2_engine)
    assert not any(map(supports_engine, others))


def test_winograd_decoder_matches_plain_decoder(avx2_engine):
    torch.manual_seed(0)
    model, images = create_variation("munit", mlp_width=16), convert_to_tensor(SIGNS.images[:2])
    for weights in model.parameters():
        weights.data += 0.01 * torch.randn_like(weights)
    z = torch.empty(2, 8).uniform_(-1, 1).requires_grad_()
    content = PlainAutoencoder(model.clean).content(2 * images - 1)
    expected = (PlainAutoencoder(model.corrupted).decode(content, z) + 1) / 2
    model.freeze()
    optimised, code = model.optimise_for_engine(avx2_engine), model.encode(images)
    counts = [sum(type(x) is FrozenConvolution for x in m.modules()) for m in (model, optimised)]
    assert counts == [0, 9]
    actual, gradient = optimised.decode(code, z, model.noise(code)), torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x, z, gradient)[0] for x in (actual, expected)), 2e-3)


def test_trainer_uses_winograd_for_classifier_and_decoder(avx2_engine, eager_kernels, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    munit = create_variation("munit", width=32, blocks=1, mlp_width=8)
    trainer, _ = make_trainer("mda", engine=avx2_engine, variation=munit, cnn={"width": 32})
    with (
        patch.object(kernels, "convolve", wraps=kernels.convolve) as convolve,
        patch.object(pooled, "convolve_and_pool", wraps=pooled.convolve_and_pool) as fused,
    ):
        assert trainer.step(torch.arange(4)).isfinite()
    assert [call.args[0].shape[1] for call in convolve.call_args_list] == [128, 128]
    assert [call.args[0].shape[1] for call in fused.call_args_list] == [32]


def test_frozen_convolution_traces_as_one_graph():
    torch.manual_seed(0)
    weights, bias, features = torch.randn(4, 3, 3, 3), torch.randn(4), make_features(2, 3, 8, 7)
    layer = torch.compile(FrozenConvolution(weights, bias), backend="aot_eager", fullgraph=True)
    outputs = layer(features), F.conv2d(features, weights, bias, padding=1)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), features)[0] for output in outputs))
