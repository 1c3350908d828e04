import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional as F

from benchmarks.plain_networks import PlainAutoencoder
from support import (
    SIGNS,
    SNOWY,
    create_small_munit,
    create_small_overlay,
    create_variation,
    have_equal_weights,
    needs_compiler,
)
from weatherproof import Variation
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.tensors import DeviceImages, convert_to_tensor
from weatherproof.models.cnn import Cnn
from weatherproof.report.page import list_concerns
from weatherproof.runtime.engine import Engine
from weatherproof.schema.conditions import Condition
from weatherproof.variation.appearance import compute_energy_distance
from weatherproof.variation.convolution import apply_convolution
from weatherproof.variation.diagnostics import compute_diagnostics
from weatherproof.variation.loop import train_learner
from weatherproof.variation.munit import objective
from weatherproof.variation.munit.decoder import fold_kernel, interleave_cells
from weatherproof.variation.overlay import TAP_COUNT, blur_images, quantise_images, shuffle_pixels


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 4))
def test_folding_equals_upsampling_then_convolving(height, width, channels):
    torch.manual_seed(0)
    maps, kernel = torch.randn(2, channels, height, width), torch.randn(3, 5, 5, channels)
    plain = F.conv2d(F.interpolate(maps, scale_factor=2), kernel.permute(0, 3, 1, 2), padding=2)
    assert torch.allclose(
        interleave_cells(apply_convolution(maps, fold_kernel(kernel), None)), plain, atol=1e-4
    )


@given(st.sampled_from([(1, 1), (3, 1), (7, 1), (4, 2)]), st.integers(2, 9), st.integers(2, 9))
def test_matmul_convolution_matches_conv2d(shape, height, width):
    size, stride = shape
    torch.manual_seed(0)
    dimensions = [(2, 3, height, width), (4, size, size, 3), (4,)]
    maps, kernel, bias = inputs = [torch.randn(s).double().requires_grad_() for s in dimensions]
    actual = apply_convolution(maps, kernel, bias, stride)
    plain = F.conv2d(maps, kernel.permute(0, 3, 1, 2), bias, stride, (size - 1) // 2)
    assert torch.allclose(actual, plain)
    gradients = (torch.autograd.grad(result.square().sum(), inputs) for result in (actual, plain))
    assert all(map(torch.allclose, *gradients))


@pytest.mark.parametrize(
    ("dimensions", "compiled"),
    [
        ({}, False),
        pytest.param({"width": 4, "blocks": 1, "halvings": 1}, True, marks=needs_compiler),
    ],
    ids=["paper size", "compiled"],
)
def test_tuned_decoder_matches_plain_decoder(dimensions, compiled):
    torch.manual_seed(0)
    model, images = create_variation("munit", **dimensions), convert_to_tensor(SIGNS.images[:2])
    for weights in model.parameters():
        weights.data += 0.01 * torch.randn_like(weights)
    content = PlainAutoencoder(model.clean).content(2 * images - 1)
    z = torch.empty(2, 8).uniform_(-1, 1).requires_grad_()
    plain = (PlainAutoencoder(model.corrupted).decode(content, z) + 1) / 2
    model.freeze()
    code = model.encode(images)
    tuned = Engine(compiled=compiled).compile_function(model.decode, 2)(code, z, model.noise(code))
    assert torch.allclose(tuned, plain, atol=1e-4)
    border = F.pad(torch.zeros(30, 30), [1] * 4, value=1)
    weights = torch.randn_like(plain) * torch.stack([border, 1 - 0 * border])[:, None]
    actual, expected = (torch.autograd.grad(result, z, weights)[0] for result in (tuned, plain))
    assert ((actual - expected).norm(dim=1) < 2e-3 * expected.norm(dim=1)).all()


def test_munit_autoencoders_share_initial_weights_only(tmp_path):
    model, images = create_small_munit(), DeviceImages(SIGNS, "cpu")
    assert have_equal_weights(model.clean, model.corrupted)
    train_learner(model.learner(), Engine(), (images, images), 2, tmp_path, 9)
    assert not have_equal_weights(model.clean, model.corrupted)


def test_blur_matches_convolution_with_replicate_padding():
    torch.manual_seed(0)
    images, taps = torch.rand(1, 3, 20, 24), torch.rand(1, 2, TAP_COUNT)
    kernel = torch.outer(*taps[0]).expand(3, 1, -1, -1)
    plain = F.conv2d(F.pad(images, [TAP_COUNT // 2] * 4, "replicate"), kernel, groups=3)
    assert torch.allclose(blur_images(images, taps), plain, atol=1e-4)


@pytest.mark.parametrize("size", [16, 33, 64])
def test_overlay_is_initialised_near_identity(size):
    torch.manual_seed(0)
    images = F.interpolate(convert_to_tensor(SIGNS.images), size, mode="bilinear")
    assert (create_small_overlay()(images) - images).abs().mean() < 0.05


def test_quantising_gives_8_bit_levels_and_passes_gradients_inside_the_range():
    pixels = torch.tensor([-0.2, 0.101, 0.501, 1.3], requires_grad=True)
    levels = quantise_images(pixels)
    assert (255 * levels).tolist() == pytest.approx([0, 26, 128, 255])
    assert torch.autograd.grad(levels.sum(), pixels)[0].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (2, 12, 3, 5), (3, 20, 4, 1)])
def test_shuffled_pixels_and_their_gradient_match_torch(shape, layout):
    maps = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    actual, expected = shuffle_pixels(maps), F.pixel_shuffle(maps, 2)
    assert torch.equal(actual, expected)
    gradient = torch.randn(expected.shape)
    assert torch.equal(*(torch.autograd.grad(x, maps, gradient)[0] for x in (actual, expected)))


@pytest.mark.parametrize("kind", ["haze", "darkening"])
def test_overlay_learns_a_corruption_without_overshooting_or_erasing(kind, tmp_path):
    torch.manual_seed(0)
    model = create_variation("overlay", batch_size=8)
    real = apply_corruption(SIGNS, Condition("train", kind, 5))
    domains = (DeviceImages(SIGNS, "cpu"), DeviceImages(real, "cpu"))
    train_learner(model.learner(), Engine(), domains, 400, tmp_path, 9)
    result = compute_diagnostics(model, Cnn(14, 32, 4, 128).eval(), SIGNS, real)
    assert result["distance_generated"] < 0.3 * result["distance_clean"]
    assert 0.7 < model(domains[0][:]).mean() / domains[1][:].mean() < 1.4
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * model.z_size)
    sign = domains[0][:1].expand(len(corners), -1, -1, -1)
    edges = (model.decode(sign, corners, model.noise(sign)).diff() * sign.diff()).sum((1, 2, 3))
    assert edges.min() > edges.mean() / 4 > 0


def test_energy_distance_matches_scipy_in_one_dimension():
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 1, 40), rng.normal(1, 2, 30)
    result = compute_energy_distance(torch.tensor(first)[:, None], torch.tensor(second)[:, None])
    assert result.item() == pytest.approx(stats.energy_distance(first, second) ** 2)


def test_diagnostics_detect_inversion_and_unused_z():
    class Inverting(Variation):
        def decode(self, code, z, noise):
            return 1 - code

    def classify_nearest_neighbour(images):
        reference_images = convert_to_tensor(SIGNS.images).flatten(1)
        return F.one_hot(
            torch.tensor(SIGNS.labels)[torch.cdist(images.flatten(1), reference_images).argmin(1)]
        )

    result = compute_diagnostics(Inverting(), classify_nearest_neighbour, SIGNS, SIGNS)
    assert (result["judge_on_clean"], result["z_response"]) == (100, 0)
    assert len(list(list_concerns(result))) == 3


def test_munit_objective_matches_equation_5(monkeypatch):
    """Huang et al.'s total loss and the discriminators', term by term, on the plain networks."""
    model, losses = create_small_munit(), []
    learner = model.learner()
    reals = [2 * convert_to_tensor(x.images[:2]) - 1 for x in (SIGNS, SNOWY)]
    monkeypatch.setattr(objective, "step_optimiser", lambda _, loss: losses.append(loss.item()))
    torch.manual_seed(1)
    learner.step(*((real + 1) / 2 for real in reals))

    domains = [model.clean, model.corrupted]
    plain, generator_loss, discriminator_loss = [PlainAutoencoder(x) for x in domains], 0, 0
    torch.manual_seed(1)
    for domain, other_domain in [(0, 1), (1, 0)]:
        random_style = torch.randn(2, 8)
        second_style = torch.randn(2, 8)
        discriminator = learner.discriminators[domain]
        style, content = domains[domain].style, plain[other_domain].content(reals[other_domain])
        reconstructed = plain[domain].decode(
            plain[domain].content(reals[domain]), style(reals[domain])
        )
        translated = plain[domain].decode(content, random_style)
        generator_loss += 10 * (reconstructed - reals[domain]).abs().mean()
        generator_loss += (plain[domain].content(translated) - content).abs().mean()
        generator_loss += (style(translated) - random_style).abs().mean()
        generator_loss += sum((scores - 1).square().mean() for scores in discriminator(translated))
        discriminator_loss += sum(
            (scores - 1).square().mean() for scores in discriminator(reals[domain])
        )
        discriminator_loss += sum(
            x.square().mean() for x in discriminator(plain[domain].decode(content, second_style))
        )
    assert losses == pytest.approx([discriminator_loss.item(), generator_loss.item()], rel=1e-4)
