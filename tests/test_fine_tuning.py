"""Training from pretrained weights, with augmentation, on sets that stay on disk."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support import SIGNS, create_tiny_config, have_equal_weights, make_trainer, run_training
from weatherproof.config.checkpoints import resolve_checkpoint
from weatherproof.data import tensors
from weatherproof.data.augmentation import augment_images
from weatherproof.data.tensors import DeviceImages, convert_to_tensor
from weatherproof.models.pretrained import load_from_hub
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.runtime.engine import Engine
from weatherproof.training.fine_tuning import initialise_head
from weatherproof.training.step import InitialNetwork, Trainer

SMALL = "timm/test_resnet.r160_in1k"
IMAGES = convert_to_tensor(SIGNS.images)


def make_fine_tuner(**training):
    state = load_from_hub(
        SMALL, resolve_checkpoint(create_tiny_config().directory, SMALL).sha256, 32
    )[0].state_dict()
    settings = get_run_settings(create_tiny_config(training=training), SMALL, "vanilla", 0)
    return Trainer(
        settings, Engine(), SIGNS, initial=InitialNetwork.build(settings, SIGNS, state)
    ), state


def test_auto_selects_default_or_fine_tuning_recipe():
    training = create_tiny_config(
        training={"epochs": "auto", "per_classifier": {"resnet": {"epochs": 7}}}
    ).training
    paper, tuned = training.resolve_recipe("cnn"), training.resolve_recipe(SMALL, fine_tunes=True)
    assert (paper.epochs, paper.optimiser, paper.augment) == (100, "adadelta", None)
    assert (tuned.optimiser, tuned.augment, tuned.batch_size) == ("adamw", ["colour", "crop"], 16)
    assert training.resolve_recipe("resnet", fine_tunes=True).epochs == 7
    other = create_tiny_config(
        training={"optimiser": "sgd", "augment": ["auto", "flip"]}
    ).training.resolve_recipe(SMALL, True)
    assert (other.rate, other.augment) == (None, ["colour", "crop", "flip"])
    assert (
        create_tiny_config(training={"augment": "none"})
        .training.resolve_recipe(SMALL, True)
        .augment
        is None
    )


def test_backbone_is_loaded_and_uses_learning_rate_multiplier():
    trainer, state = make_fine_tuner(backbone_rate=0.1, rate=0.01, weight_decay=0)
    body, key = trainer.network.body, "body.conv1.0.weight"
    assert body.fc.out_features == 14
    assert torch.equal(trainer.network.state_dict()[key], state[key])
    head = body.fc.weight.detach().clone()
    trainer.step(torch.arange(16))  # Adam's first step is the rate itself
    assert (trainer.network.state_dict()[key] - state[key]).abs().max() == pytest.approx(
        1e-3, rel=0.01
    )
    assert (body.fc.weight.detach() - head).abs().max() == pytest.approx(1e-2, rel=0.01)


def test_initialised_head_fits_separable_features():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 14))
    initialise_head(network, [network[1]], DeviceImages(SIGNS, "cpu"))
    assert (network(IMAGES).argmax(1).numpy() == SIGNS.labels).all()
    assert network.training


def test_flip_mirrors_or_preserves_each_image():
    torch.manual_seed(0)
    flipped = augment_images(IMAGES, ["flip"])
    unchanged, mirrored = (
        (flipped - x).abs().amax((1, 2, 3)) < 1e-4 for x in (IMAGES, IMAGES.flip(3))
    )
    assert (unchanged | mirrored).all()
    assert 10 < unchanged.sum() < 32


@given(st.integers(0, 1000))
def test_crop_does_not_mirror_or_exceed_bounds(seed):
    torch.manual_seed(seed)
    ramp = torch.linspace(0, 1, 32).expand(8, 3, 32, 32)
    cropped = augment_images(ramp, ["crop"])
    assert (cropped.diff(dim=3)[..., 1:-1] > 0).all()
    assert (cropped[..., -1] - cropped[..., 0] > 0.6).all()


def test_colour_scales_brightness_contrast_and_saturation_and_keeps_hue():
    images = 0.3 + 0.2 * IMAGES
    torch.manual_seed(0)
    factors = torch.empty(3, 42, 1, 1, 1).uniform_(0.7, 1.3)
    torch.manual_seed(0)
    actual = augment_images(images, ["colour"])
    grey, level = images.mean(1, keepdim=True), images.mean((1, 2, 3), keepdim=True)
    expected = factors[0] * level.lerp(grey.lerp(images, factors[2]), factors[1])
    torch.testing.assert_close(actual, expected)


def test_codes_are_of_the_augmented_images():
    trainer, _ = make_trainer("mda", training={"augment": ["crop"]})
    batches, objective = [], trainer.method.objective
    trainer.method.objective = lambda batch: batches.append(batch) or objective(batch)
    trainer.step(torch.arange(8))
    assert not torch.allclose(batches[0].images, IMAGES[:8], atol=0.01)
    code = trainer.method.generator.code
    assert torch.equal(code(batches[0]), code(batches[0]._replace(indices=batches[0].indices + 8)))
    assert not torch.allclose(code(batches[0]), code(batches[0]._replace(images=IMAGES[:8])))


def test_streamed_dataset_trains_identical_weights(tmp_path, monkeypatch):
    resident = run_training(tmp_path / "a", "oracle")[0]
    monkeypatch.setattr(tensors, "MAX_RESIDENT_CPU_BYTES", 0)
    streamed = run_training(tmp_path / "b", "oracle")[0]
    assert (resident.data.is_resident, streamed.data.is_resident) == (True, False)
    assert have_equal_weights(resident.network, streamed.network)
