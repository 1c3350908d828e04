import pytest
import timm
import torch

from weatherproof.runtime.initialisation import ZeroInitialisation


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "levit_128s"])
def test_zero_initialised_network_samples_nothing_and_loads_the_same_function(name):
    """LeViT computes buffers that are not in its state dict."""
    expected, images = timm.create_model(name).eval(), torch.rand(1, 3, 224, 224)
    images = images[:, :, : (side := expected.pretrained_cfg["input_size"][1]), :side]
    rng_state = torch.get_rng_state()
    with ZeroInitialisation():
        actual = timm.create_model(name).eval()
    assert torch.equal(torch.get_rng_state(), rng_state)
    actual.load_state_dict(expected.state_dict())
    assert torch.equal(actual(images), expected(images))
    assert all(parameter.requires_grad for parameter in actual.parameters())
