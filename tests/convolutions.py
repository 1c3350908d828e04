"""Comparing a converted network with torch's."""

import torch


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def make_features(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def assert_equal_derivatives(network, reference, features):
    """Compare the outputs, their gradients, and the gradients of a gradient penalty."""

    def compute_derivatives(module):
        inputs = [features, *(x for x in module.parameters() if x.requires_grad)]
        outputs = module(features)
        first = torch.autograd.grad(outputs.square().sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(outputs.square().sum(), features, create_graph=True)
        return outputs, *first, *torch.autograd.grad(slope.square().sum(), inputs)

    for actual, expected in zip(*map(compute_derivatives, (network, reference)), strict=True):
        assert_close(actual, expected)
