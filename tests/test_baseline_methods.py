"""Mixup, CutMix, RandAugment, DANN and Deep CORAL, against their papers' formulas."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F
from torchvision.transforms import v2

from support import create_batch, have_equal_weights, make_trainer, run_training, send_sigterm
from weatherproof.errors import UserError

NAMES = ["mixup", "cutmix", "randaugment", "dann", "coral"]
SMALL = {"dann": {"hidden": 8, "weight": 0.7}, "coral": {"weight": 1e8}, "mixup": {"alpha": 4}}


def run_objective(name, progress=None):
    """Return the trainer, its batch, the loss, and the network's input."""
    trainer, _ = make_trainer(name, **SMALL)
    inputs, batch = [], create_batch(trainer)
    if progress:
        trainer.method.before_epoch(*progress)
    with trainer.network.eval().register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
        return trainer, batch, trainer.method.objective(batch), inputs[0]


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_labels_are_mixed_in_the_proportion_of_the_pixels(name):
    trainer, batch, loss, mixed = run_objective(name)
    partners = batch.images.roll(1, 0)
    if name == "mixup":
        difference = batch.images - partners
        ratio = ((mixed - partners) * difference).sum() / difference.square().sum()
        torch.testing.assert_close(mixed, ratio * batch.images + (1 - ratio) * partners)
    else:
        is_pasted = (mixed != batch.images).any(0).any(0)
        assert torch.equal(mixed, torch.where(is_pasted, partners, batch.images))
        ratio = 1 - is_pasted.float().mean()
    assert 0.02 < ratio < 0.98
    own, partner = (
        F.cross_entropy(trainer.network(mixed), labels)
        for labels in (batch.labels, batch.labels.roll(1))
    )
    torch.testing.assert_close(loss, ratio * own + (1 - ratio) * partner)


def test_randaugment_gives_each_image_torchvisions_distribution():
    trainer, batch, loss, augmented = run_objective("randaugment")
    torch.testing.assert_close(loss, F.cross_entropy(trainer.network(augmented), batch.labels))
    image, transform = batch.images[:1], v2.RandAugment()
    expected = torch.cat([transform((255 * image).round().byte()) / 255 for _ in range(320)])
    actual = torch.cat(
        [trainer.method.augment_images(image.repeat(16, 1, 1, 1)) for _ in range(20)]
    )
    distances = [(x - image).abs().mean((1, 2, 3)) for x in (actual, expected)]
    assert stats.ks_2samp(*distances).statistic < 0.12
    assert len(distances[0][:16].unique()) > 8  # one call of torchvision's would give 1


def test_dann_gradients_follow_the_saddle_point_updates():
    """Equations 13 to 15 of Ganin et al. 2016, at p = 1/4."""
    trainer, batch, loss, images = run_objective("dann", progress=(1, 4))
    loss.backward()
    network, discriminator, count = trainer.network, trainer.method.discriminator, len(batch.labels)
    features = network.head[:-1](network.features(images).permute(0, 2, 3, 1).flatten(1))
    label_loss = F.cross_entropy(network.head[-1](features[:count]), batch.labels)
    source, target = discriminator(features).sigmoid().split(count)
    domain_loss = -((1 - source).log().mean() + target.log().mean()) / 2
    scale = 0.7 * (2 / (1 + math.exp(-10 / 4)) - 1)
    for module, value in [
        (network, label_loss - scale * domain_loss),
        (discriminator, domain_loss),
    ]:
        expected = torch.autograd.grad(value, [*module.parameters()], retain_graph=True)
        actual = tuple(parameter.grad for parameter in module.parameters())
        torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-4)
    assert trainer.method.progress.item() == pytest.approx(1 / 4 + count / 42 / 4)
    site = trainer.method.tools.corrupted[:]
    assert all((site == image).flatten(1).all(1).any() for image in images[count:])


def test_coral_loss_matches_numpy_covariances():
    trainer, batch, loss, images = run_objective("coral")
    source, target = trainer.network(images).detach().split(len(batch.labels))
    expected = np.linalg.norm(np.cov(source.numpy().T) - np.cov(target.numpy().T)) ** 2 / (
        4 * 14**2
    )
    assert trainer.method.logged_scalars["coral_loss"].item() / expected == pytest.approx(1, 1e-3)
    label_loss = F.cross_entropy(source, batch.labels).item()
    assert (loss.item() - label_loss) / expected == pytest.approx(1e8, 1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_method_resumes_exactly(name, tmp_path):
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "resumed", name, send_sigterm, dann=SMALL["dann"])
    resumed, whole = (
        run_training(tmp_path / x, name, dann=SMALL["dann"])[0] for x in ("resumed", "whole")
    )
    assert have_equal_weights(resumed, whole)
