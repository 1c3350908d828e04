"""The defining property of each training method."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn import functional as F

from support import (
    METHODS,
    SIGNS,
    SNOWY,
    create_batch,
    create_small_overlay,
    have_equal_weights,
    make_trainer,
)
from weatherproof import Method
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.methods import augmix
from weatherproof.models.modes import freeze_temporarily


def compute_counterpart(trainer, batch):
    with freeze_temporarily(trainer.network):
        return trainer.method.counterpart(batch)


def compute_losses(trainer, images, batch):
    with freeze_temporarily(trainer.network):
        return trainer.method.tools.losses(images, batch.labels)


def record_decode_calls(trainer):
    """Return a list that records each (z, images) that the method decodes."""
    calls, generator = [], trainer.method.generator

    def decode(code, z, noise):
        images = generator.decode(code, z, noise)
        calls.append((z.detach(), images.detach()))
        return images

    trainer.method.tools = replace(
        trainer.method.tools, generator=replace(generator, decode=decode)
    )
    return calls


def test_at_increases_loss_within_radius_and_pixel_range():
    trainer, _ = make_trainer("at")
    batch = create_batch(trainer)
    batch = batch._replace(images=(3 * batch.images - 1).clamp(0, 1))
    result = compute_counterpart(trainer, batch)
    assert (result - batch.images).abs().max().item() == pytest.approx(8 / 255, abs=1e-6)
    assert 0 <= result.min() <= result.max() <= 1
    assert (
        compute_losses(trainer, result, batch) > compute_losses(trainer, batch.images, batch)
    ).all()


@pytest.mark.parametrize("method", ["mda", "mrt", "mat", "mdat", "mrat", "mat-fast"])
def test_z_spans_and_respects_radius(method):
    trainer, _ = make_trainer(method, search={"radius": 0.25, "steps": 4})
    calls = record_decode_calls(trainer)
    for _ in range(2):
        trainer.step(torch.arange(42))
    all_z = torch.cat([z for z, _ in calls])
    assert -0.25 <= all_z.min() < -0.24
    assert 0.24 < all_z.max() <= 0.25
    assert (calls[0][0] == 0).all() == (method == "mat")


def test_worst_of_k_is_chosen_for_each_image():
    trainer, _ = make_trainer("mrt", search={"samples": 5})
    calls, batch = record_decode_calls(trainer), create_batch(trainer)
    result = compute_counterpart(trainer, batch)
    worst_indices = torch.stack(
        [compute_losses(trainer, images, batch) for _, images in calls]
    ).argmax(0)
    assert len(calls) == 5
    assert len(worst_indices.unique()) > 1
    assert torch.equal(
        result, torch.stack([calls[k][1][index] for index, k in enumerate(worst_indices)])
    )


def test_mrat_ascends_from_highest_loss_sample():
    trainer, _ = make_trainer("mrat")
    calls, batch = record_decode_calls(trainer), create_batch(trainer)
    compute_counterpart(trainer, batch)
    worst_indices = torch.stack(
        [compute_losses(trainer, images, batch) for _, images in calls[:3]]
    ).argmax(0)
    assert torch.equal(
        calls[3][0], torch.stack([calls[k][0][index] for index, k in enumerate(worst_indices)])
    )


@pytest.mark.parametrize("method", ["mat", "mdat", "mrat"])
def test_ascent_increases_loss_by_sign_steps(method):
    trainer, _ = make_trainer(method, search={"steps": 3})
    calls, batch = record_decode_calls(trainer), create_batch(trainer)
    result = compute_counterpart(trainer, batch)
    (start, first), (second, _) = calls[-4:-2]
    assert (
        compute_losses(trainer, result, batch).mean() > compute_losses(trainer, first, batch).mean()
    )
    assert (second - start).abs().median().item() == pytest.approx(0.1)


@pytest.mark.parametrize("method", ["at", "mat"])
def test_ascent_does_not_depend_on_the_batch(method):
    trainer, _ = make_trainer(method, "cnn-bn")
    small_batch, large_batch = (
        compute_counterpart(trainer, create_batch(trainer, range(n))) for n in (2, 42)
    )
    assert torch.allclose(small_batch, large_batch[:2], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_classifier_is_frozen_only_during_search(method):
    trainer, _ = make_trainer(method, "cnn-bn")
    network, search, calls = trainer.network, trainer.method.counterpart, []
    network.head[3].eval()
    before = deepcopy(network)

    def record_search(batch):
        result = search(batch)
        calls.append(have_equal_weights(network, before))
        calls.append(not any(m.training for m in network.modules()))
        calls.append(not any(p.requires_grad or p.grad is not None for p in network.parameters()))
        return result

    trainer.method.counterpart = record_search
    trainer.step(torch.arange(8))
    assert calls == ([] if method == "vanilla" else [True, True, True])  # Vanilla has no search
    assert [m.training for m in network.modules()] == [m.training for m in before.modules()]
    assert network.features[1].num_batches_tracked == 1
    assert all(p.grad is not None for p in network.parameters())


class Shrinking(Method):
    def objective(self, batch):
        return self.tools.classify(batch.images).square().mean()

    def after_step(self):
        self.tools.network.head[-1].bias.data.fill_(0.5)


def test_method_can_override_objective_and_after_step():
    trainer, _ = make_trainer("test_methods:Shrinking")
    expected = trainer.network.eval()(trainer.data[:8]).square().mean()
    assert trainer.step(torch.arange(8)) == pytest.approx(expected.item())
    assert (trainer.network.head[-1].bias == 0.5).all()


def test_the_loss_is_clean_plus_counterpart():
    trainer, _ = make_trainer("mat")
    batch = create_batch(trainer)
    trainer.network.eval()
    both = (batch.images, compute_counterpart(trainer, batch))
    expected = sum(F.cross_entropy(trainer.network(images), batch.labels) for images in both)
    assert torch.allclose(trainer.method.objective(batch), expected)


def test_mat_fast_updates_only_batch_z_and_increases_loss():
    trainer, _ = make_trainer("mat-fast", search={"fast_step_size": 0.05})
    trainer.network.eval()
    batch, start = create_batch(trainer, range(20)), trainer.method.z.clone()
    before = trainer.method.objective(batch)
    before.backward()
    assert (trainer.method.z != start).any(1).tolist() == [True] * 20 + [False] * 22
    assert trainer.method.objective(batch) > before


def test_mat_fast_noise_is_constant_across_epochs():
    trainer, _ = make_trainer("mat-fast", variation=create_small_overlay())
    batch = create_batch(trainer)
    assert torch.equal(trainer.method.counterpart(batch), trainer.method.counterpart(batch))
    assert len(trainer.method.noise.unique(dim=0)) == len(trainer.data)


def test_oracle_returns_corrupted_images_with_matching_labels():
    trainer, _ = make_trainer("oracle")
    images, labels = compute_counterpart(trainer, create_batch(trainer))
    is_match = (images[:, None] == convert_to_tensor(SNOWY.images)).flatten(2).all(2)
    assert is_match.sum(1).tolist() == [1] * len(images)
    assert SNOWY.labels[is_match.int().argmax(1)].tolist() == labels.tolist()


def test_augmix_samples_per_image():
    trainer, _ = make_trainer("augmix")
    mixed = compute_counterpart(trainer, create_batch(trainer, [0] * 16))
    assert len(mixed.flatten(1).unique(dim=0)) == 16
    assert 0 <= mixed.min() <= mixed.max() <= 1


def make_pillow_affine(*coefficients):
    return lambda i: i.transform(i.size, Image.AFFINE, coefficients, Image.BILINEAR)


def make_warp(operation):
    return lambda images, level: augmix.warp_images(images, torch.tensor([operation]), level)


@pytest.mark.parametrize(
    ("operation", "pillow_operation"),
    [
        (augmix.COLOUR_OPERATIONS[0], ImageOps.autocontrast),
        (augmix.COLOUR_OPERATIONS[1], ImageOps.equalize),
        (augmix.posterize_images, lambda i: ImageOps.posterize(i, 3)),
        (augmix.solarize_images, lambda i: ImageOps.solarize(i, 256 - 74)),
        (make_warp(0), lambda i: i.rotate(8, Image.BILINEAR)),
        (make_warp(1), make_pillow_affine(1, 0.087, 0, 0, 1, 0)),
        (make_warp(2), make_pillow_affine(1, 0, 0, 0.087, 1, 0)),
        (make_warp(3), make_pillow_affine(1, 0, 3, 0, 1, 0)),
        (make_warp(4), make_pillow_affine(1, 0, 0, 0, 1, 3)),
    ],
)
def test_augmix_operations_match_pillow_at_level_2_9(operation, pillow_operation):
    pixels = max(SIGNS.images, key=np.max)
    result = operation(torch.tensor(pixels).permute(2, 0, 1)[None], torch.tensor([0.29]))
    difference = result[0].permute(1, 2, 0).numpy().astype(int) - pillow_operation(
        Image.fromarray(pixels)
    )
    assert np.abs(difference[5:-5, 5:-5]).max() <= 1
