import io
import json
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy import ndimage, stats

from support import SIGNS, Study, create_fit_context, create_variation, encode_image, write_files
from weatherproof import load_variation
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.schema.spec import Spec
from weatherproof.variation.fitted import chain, operations
from weatherproof.variation.fitted.auto import CandidateScore, select_candidates
from weatherproof.variation.fitted.catalogue import MAX_PARAMETER_COUNT, OPERATIONS
from weatherproof.variation.fitted.chain import Chain, Link
from weatherproof.variation.fitted.jpeg import apply_jpeg
from weatherproof.variation.fitted.layers import Layers
from weatherproof.variation.fitted.loop import fit_resumably
from weatherproof.variation.fitted.probe import compute_mutual_information
from weatherproof.variation.fitted.signals import convolve_by_fft, displace_pixels, rotate_noise
from weatherproof.variation.weights import save_variation

IMAGES = convert_to_tensor(SIGNS.images[:6])
CLEAN, OTHERS = (draw_signs("train", 280, 32, seed) for seed in (1, 2))


def broadcast_value(value):
    return torch.full([len(IMAGES), 1, 1, 1], float(value))


def apply_with_pillow(change, images=SIGNS.images[:6]):
    return np.stack([change(Image.fromarray(image)) for image in images])


def pixelate_with_pillow(image):
    return image.resize((8, 8), Image.Resampling.BOX).resize((32, 32), Image.Resampling.NEAREST)


def test_blur_matches_scipy():
    expected = ndimage.gaussian_filter(IMAGES, (0, 0, 1.5, 1.5), mode="nearest", truncate=8)
    assert np.allclose(
        operations.apply_gaussian_blur(IMAGES, broadcast_value(1.5)), expected, atol=1e-5
    )


def test_each_image_is_convolved_with_its_own_kernel():
    torch.manual_seed(0)
    images, kernels = torch.rand(2, 1, 17, 21), torch.rand(2, 1, 5, 5)
    expected = [
        ndimage.convolve(*pair, mode="nearest") for pair in zip(images, kernels, strict=True)
    ]
    assert np.allclose(convolve_by_fft(images, kernels), expected, atol=1e-4)


def test_displacement_matches_scipy():
    torch.manual_seed(0)
    image, shifts = torch.rand(1, 1, 12, 15), torch.randn(1, 2, 12, 15)
    coordinates = np.indices((12, 15)) + shifts[0].flip(0).numpy()
    expected = ndimage.map_coordinates(image[0, 0], coordinates, order=1, mode="reflect")
    assert np.allclose(displace_pixels(image, shifts)[0, 0], expected, atol=1e-4)


def test_pixelation_matches_pillow():
    expected = convert_to_tensor(apply_with_pillow(pixelate_with_pillow))
    assert (
        operations.pixelate_images(IMAGES, broadcast_value(0.25)) - expected
    ).abs().max() < 1.1 / 255


def test_tone_curve_matches_numpy_interpolation():
    torch.manual_seed(0)
    levels = torch.rand(len(IMAGES), 7)
    expected = [np.interp(x, np.linspace(0, 1, 7), y) for x, y in zip(IMAGES, levels, strict=True)]
    knots = levels.view(-1, 7, 1, 1).split(1, 1)
    assert np.allclose(operations.apply_tone_curve(IMAGES, *knots), expected, atol=1e-5)


def test_hue_rotation_by_120_degrees_maps_red_to_green():
    assert torch.allclose(
        operations.rotate_hue(IMAGES, broadcast_value(120)), IMAGES[:, [2, 0, 1]], atol=1e-5
    )


def test_rotation_matches_scipy():
    expected = ndimage.rotate(IMAGES, 20, (2, 3), reshape=False, order=1, mode="reflect")
    assert np.allclose(
        operations.transform_view(IMAGES, *map(broadcast_value, (20, 1, 0, 0, 0))),
        expected,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("pixels", "rank", "size"), [(2, ndimage.maximum_filter, 5), (-1, ndimage.minimum_filter, 3)]
)
def test_dilation_matches_scipy(pixels, rank, size):
    assert np.allclose(
        operations.dilate_images(IMAGES, broadcast_value(pixels)), rank(IMAGES, (1, 1, size, size))
    )


def test_denoising_smooths_grain_and_keeps_an_edge():
    torch.manual_seed(0)
    edge = (torch.arange(32) >= 16).float().expand_as(IMAGES)
    noisy = edge + 0.03 * torch.randn_like(IMAGES)
    error = operations.denoise_images(noisy, broadcast_value(1), broadcast_value(0.7)) - edge
    assert error[..., :10].std() < 0.015 and error[..., 15:17].abs().mean() < 0.05


@pytest.mark.parametrize("quality", [7, 30, 70])
def test_jpeg_matches_pillow(quality):
    def compress_image(image):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    expected = convert_to_tensor(apply_with_pillow(compress_image))
    error = (apply_jpeg(IMAGES, broadcast_value(quality)).clamp(0, 1) - expected).abs().mean()
    assert error < 0.25 * (IMAGES - expected).abs().mean()


def test_rotated_noise_is_gaussian_and_uncorrelated():
    torch.manual_seed(0)
    noise = torch.randn(1, 3, 33, 33)
    rotated = rotate_noise(noise, torch.ones(1)).flatten()
    assert stats.kstest(rotated, "norm").pvalue > 0.01
    assert abs(np.corrcoef(rotated, noise.flatten())[0, 1]) < 0.05


@pytest.mark.parametrize("side", [16, 35])
def test_operations_and_gradients_are_valid_at_parameter_bounds(side):
    torch.manual_seed(0)
    images = torch.rand(3, 3, side, side) * torch.tensor([0, 1, 1]).view(3, 1, 1, 1)
    for kind, operation in enumerate(OPERATIONS):
        link = Link(kind, torch.full([2, MAX_PARAMETER_COUNT], 0.5))
        z = torch.tensor([[-1.0], [1], [-3]]).repeat(1, MAX_PARAMETER_COUNT + 1).requires_grad_()
        noise = torch.randn(3, operation.noise_channels, side, side)
        generated = link(images.requires_grad_(), z, noise)
        gradients = torch.autograd.grad(generated.sum(), [images, z], materialize_grads=True)
        assert generated.shape == images.shape and 0 <= generated.min() <= generated.max() <= 1, (
            operation.template
        )
        assert all(x.isfinite().all() for x in gradients), operation.template


def test_information_is_high_only_for_confident_diverse_predictions():
    confident = 50 * torch.eye(4)
    actual = [
        compute_mutual_information(logits, torch.full([4], 0.25))
        for logits in (confident, confident[[0] * 4], 0 * confident)
    ]
    assert actual == pytest.approx([np.log(4), 0, 0], abs=1e-6)


def test_errors_that_scatter_over_rare_classes_add_no_information():
    proportions, confident = torch.tensor([0.75, 0.25]), 50 * torch.eye(2)
    right, scattered = (
        compute_mutual_information(confident[x], proportions) for x in ([0, 0, 0, 1], [0, 0, 1, 1])
    )
    assert right == scattered == pytest.approx(stats.entropy(proportions))


@pytest.mark.parametrize(
    ("candidates", "expected_indices"),
    [
        ([(0.01, 2.2), (0.1, 2.5)], [1]),  # the first overfits the distance
        ([(0.1, 2.5), (0.2, 2.49), (0.1, 2.3)], [0, 1]),
        ([(0.01, 1.8)], []),  # it does harm
        ([(0.9, 2.02)], []),
        ([(0.9, 2.3)], [0]),
        ([(0.1, 2.0)], [0]),  # thumbnails do not show what it does
    ],
)
def test_auto_selects_candidates_by_probe_score(candidates, expected_indices):
    assert (
        select_candidates(
            CandidateScore(1, 2), dict(enumerate(CandidateScore(*x) for x in candidates))
        )
        == expected_indices
    )


@pytest.mark.parametrize(
    ("verdict", "warns"), [((0.07, 2.01), True), ((0.07, 2.2), False), ((0.01, 2.01), False)]
)
def test_auto_warns_if_probe_does_not_confirm_fit(verdict, warns):
    model = create_variation("auto")
    model.kept[0], model.distances[:] = True, torch.tensor([1, verdict[0]])
    model.verdicts[[0, -1]] = torch.tensor([verdict, (1, 2)])
    assert ("did not clearly help" in str(model.warning)) == warns


def test_interrupted_fit_resumes_to_identical_weights(tmp_path, monkeypatch):
    def fit(name):
        (tmp_path / name).mkdir(exist_ok=True)
        evidence = create_fit_context(
            replace(OTHERS, images=OTHERS.images[:, ::-1] // 2)[:48], CLEAN[:48]
        )
        fit_resumably(model := create_variation("auto", effort=0.02), evidence, tmp_path / name)
        return model.state_dict()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        chain, "search_chain", lambda *_: [Link(0, torch.rand(2, MAX_PARAMETER_COUNT))]
    )
    write_files(tmp_path, {"whole/checkpoint.safetensors": b"cut short"})
    whole = fit("whole")
    assert [file.read_bytes() for file in tmp_path.glob("whole/*damaged*")] == [b"cut short"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Layers, "fit", interrupt)
        fit("parts")
    monkeypatch.setattr(Chain, "fit", interrupt)
    torch.testing.assert_close(fit("parts"), whole, rtol=0, atol=0, equal_nan=True)


def fit_single_link(site, effort, batch_size):
    """A chain whose search stops after a link, to be quick."""
    model = create_variation("chain", effort=effort)
    evidence = create_fit_context(site, CLEAN, batch_size)
    with mock.patch.object(chain, "MAX_LINKS", 1):
        model.fit(evidence)
    return model


def test_chain_identifies_pixelation():
    evidence = create_fit_context(
        replace(OTHERS, images=apply_with_pillow(pixelate_with_pillow, OTHERS.images)), CLEAN, 32
    )
    (model := create_variation("chain", effort=0.2)).fit(evidence)
    assert model.description == "pixelated to 0.25 of the width"


@pytest.fixture(scope="module")
def dimmed():
    """A chain for a site whose light is between 0.2 and 0.6 of the clean images'."""
    light = np.random.default_rng(0).uniform(0.2, 0.6, (len(OTHERS), 1, 1, 1))
    site = replace(OTHERS, images=(light * OTHERS.images).round().astype(np.uint8))
    return fit_single_link(site, 0.5, 32)


def test_z_spans_site_brightness_range_and_preserves_content(dimmed):
    torch.manual_seed(0)
    median_indices = np.argsort(CLEAN.images.mean((1, 2, 3)))[[len(CLEAN) // 2] * 64]
    sign = convert_to_tensor(CLEAN.images[median_indices])
    z, noise = dimmed.draw(sign)
    corners = dimmed.decode(sign, z.sign(), noise)
    light = corners.mean((1, 2, 3)) / sign.mean()
    assert 0.1 < light.min() < 0.33 and 0.47 < light.max() < 0.8
    assert np.corrcoef(torch.cat([sign[:1], corners]).flatten(1))[0].min() > 0.9


def test_chain_fits_non_monotonic_tone_curve():
    solarised = apply_with_pillow(partial(ImageOps.solarize, threshold=128), OTHERS.images)
    model = fit_single_link(replace(OTHERS, images=solarised), 0.2, 16)
    ramp = torch.tensor([0.1, 0.5, 0.9]).view(3, 1, 1, 1).expand(3, 3, 32, 32)
    assert model(ramp).mean((1, 2, 3)).tolist() == pytest.approx([0.1, 0.5, 0.1], abs=0.12)


def test_filter_learns_corruption_outside_catalogue():
    def add_ghosting(images):
        return sum(
            ndimage.shift(images // 2, (0, 0, x, 0), order=0, mode="nearest") for x in (-2, 2)
        )

    evidence = create_fit_context(replace(OTHERS, images=add_ghosting(OTHERS.images)), CLEAN)
    (model := create_variation("filter", effort=0.4)).fit(evidence)
    expected = convert_to_tensor(add_ghosting(SIGNS.images[:6])).diff()
    before, after = ((x.diff() - expected).abs().mean().item() for x in (IMAGES, model(IMAGES)))
    assert after < 0.6 * before


@pytest.mark.parametrize("side", [32, 17])
def test_mixture_round_trips_with_batch_independent_members(dimmed, side, tmp_path):
    model = create_variation("auto")
    model.chain.load_state_dict(dimmed.state_dict())
    model.kept[:] = True
    save_variation(tmp_path / "file", model, Spec(name="auto", options={"effort": 1.0}))
    loaded, images = load_variation(tmp_path / "file"), IMAGES.repeat(4, 1, 1, 1)[..., :side, :side]
    z, noise = loaded.draw(images)
    generated = loaded.decode(images, z.requires_grad_(), noise)
    assert torch.equal(generated, model.decode(images, z, noise))
    assert torch.allclose(
        generated[5:9], loaded.decode(images[5:9], z[5:9], noise[5:9]), atol=0.005
    )
    assert (
        loaded.description.startswith(dimmed.description) and loaded.description.count("; or") == 3
    )
    assert torch.autograd.grad(generated.sum(), z)[0].any(1).all()


def test_auto_warns_and_is_identity_if_nothing_fits(tmp_path):
    signs = {f"{number}.png": image for number, image in enumerate(CLEAN.images[:128])}
    files = {
        f"{directory}/{label % 2}/{name}": encode_image(image)
        for directory in ("train", "train-calm")
        for label, (name, image) in zip(CLEAN.labels, signs.items(), strict=False)
    }
    files |= {
        f"{x}/{n}/0.png": encode_image(OTHERS.images[n])
        for x in ("test", "test-calm")
        for n in (0, 1)
    }
    dataset = {"kind": "folder", "path": str(write_files(tmp_path / "photographs", files))}
    study = Study(tmp_path, dataset=dataset, corruptions=["calm"], variations=["auto"])
    output = study.run("variations", methods=["mat"], auto={"effort": 0.05})
    (diagnostics_path,) = study.results.glob("diagnostics/*/diagnostics.json")
    assert (
        "Nothing fits" in output
        and "Nothing fits" in json.loads(diagnostics_path.read_text())["warning"]
    )
    model = load_variation(*study.results.glob("variations/*"))
    z, noise = model.draw(IMAGES)
    generated = model.decode(IMAGES, z.requires_grad_(), noise)
    assert torch.equal(generated, IMAGES) and not torch.autograd.grad(generated.sum(), z)[0].any()
