"""Self-training, and AugMix with its own loss."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from support import (
    SIGNS,
    SNOWY,
    create_small_overlay,
    create_tiny_config,
    make_trainer,
    run_training,
    send_sigterm,
)
from weatherproof.data.split import remove_labels
from weatherproof.errors import UserError
from weatherproof.methods.augmix import compute_jensen_shannon
from weatherproof.methods.base import Batch
from weatherproof.methods.self_training import (
    MAX_REPEATS,
    apply_mixup,
    compute_sampling_weights,
    get_in_distribution_mask,
)
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.runtime.engine import Engine
from weatherproof.training.loop import train_classifier
from weatherproof.training.step import Trainer


def same_weights(first, second):
    pairs = zip(
        first.network.state_dict().values(), second.network.state_dict().values(), strict=True
    )
    return all(torch.equal(*pair) for pair in pairs)


def test_confident_images_are_weighted_to_source_proportions():
    first = torch.tensor([0.9, 0.6, 0.8, 0.7, 0.55, 0.95, 0.3, 0.1])
    weights = compute_sampling_weights(
        torch.stack([first, 1 - first], 1), 0.5, torch.tensor([0.6, 0.4])
    )
    assert weights.tolist() == pytest.approx([0.8, 0, 0.8, 0, 0, 0.8, 0, 1.6])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(0.05, 1), st.floats(0, 6))
def test_class_weight_is_bounded_by_its_proportion(seed, selected_fraction, class_bias):
    torch.manual_seed(seed)
    probabilities = (torch.randn(400, 5) + torch.tensor([class_bias, 0, 0, 0, 0])).softmax(1)
    proportions = torch.rand(5).softmax(0)
    weights = compute_sampling_weights(probabilities, selected_fraction, proportions)
    class_weights = torch.bincount(probabilities.argmax(1), weights, minlength=5)
    assert (class_weights <= selected_fraction * 400 * proportions + MAX_REPEATS + 1e-3).all()
    assert weights.any()


def test_low_logit_margin_is_out_of_distribution_despite_confident_softmax():
    logits = 20 * torch.tensor([[1, 0, 0], [0, 0.8, 0], [0, 0, 0.9], [0.3, 0, 0], [0, 0.25, 0]])
    assert logits.softmax(1).amax(1).min() > 0.98
    for shift in (0, -30):
        assert get_in_distribution_mask(logits + shift).tolist() == [True, True, True, False, False]


def test_class_with_low_margins_retains_its_best_image():
    logits = torch.tensor([[20.0, 0], [19, 0], [0, 3], [0, 4]])
    assert get_in_distribution_mask(logits).tolist() == [True, True, False, True]


def test_imbalanced_site_is_not_resampled_to_source_proportions():
    trainer, _ = make_trainer("self-training", "cnn")
    method = trainer.method
    method.site.pixels = torch.full_like(method.site.pixels, 255)  # the original aliases SNOWY
    method.site.pixels[:2] = 0
    trainer.network.forward = lambda x: 9 * torch.eye(14)[x.mean((1, 2, 3)).long()]
    method.before_epoch(9, 10)
    majority_weights = method.weights[method.targets.argmax(1) == 1]
    assert 0.5 < majority_weights.max() < 0.6  # the clean share would give 1 / 14


@pytest.mark.parametrize("batch_size", [8, len(SIGNS)])
def test_a_single_epoch_trains_on_the_site(batch_size, tmp_path):
    config = create_tiny_config(training={"epochs": 1, "batch_size": batch_size})
    run = get_run_settings(config, "cnn-bn", "self-training", 0)
    trainers = [Trainer(run, Engine(), SIGNS, None, site) for site in (SNOWY, SIGNS[: len(SNOWY)])]
    for index, trainer in enumerate(trainers):
        (output_directory := tmp_path / str(index)).mkdir()
        torch.manual_seed(0)
        train_classifier(trainer, run, output_directory, 9)
    assert not same_weights(*trainers)


def test_out_of_distribution_images_get_zero_weight():
    trainer, _ = make_trainer("self-training", "cnn")
    method, is_unknown = trainer.method, torch.arange(len(trainer.method.site)) % 3 > 0
    method.site.pixels = method.site.pixels.clone()
    method.site.pixels[:] = torch.where(is_unknown, 50, 250).view(-1, 1, 1, 1)
    trainer.network.forward = lambda x: 30 * x.mean((1, 2, 3))[:, None] * torch.eye(14)[0]
    method.before_epoch(9, 10)
    assert method.weights.any() and not method.weights[is_unknown[method.rows]].any()


def test_mixup_blends_labels_as_it_blends_images():
    torch.manual_seed(0)
    side = torch.arange(2000) % 2
    images, targets = apply_mixup(side.float().view(-1, 1, 1, 1), torch.eye(2)[side])
    torch.testing.assert_close(images.flatten(), targets[:, 1])
    assert stats.kstest(targets[::2, 0], stats.beta(0.5, 0.5).cdf).pvalue > 0.01


def test_training_uses_site_images_but_not_their_labels(tmp_path):
    def train_on_site(site, name):
        run = get_run_settings(create_tiny_config(), "cnn-bn", "self-training", 0)
        (tmp_path / name).mkdir()
        train_classifier(
            trainer := Trainer(run, Engine(), SIGNS, None, site), run, tmp_path / name, 9
        )
        return trainer

    labelled = train_on_site(SNOWY, "labelled")
    assert same_weights(labelled, train_on_site(remove_labels(SNOWY), "flat"))
    assert not same_weights(labelled, train_on_site(SIGNS[: len(SNOWY)], "other"))


@pytest.mark.parametrize("method", ["self-training", "mda-self-training"])
def test_resume_after_pseudo_labelling_gives_identical_weights(method, tmp_path):
    def run(name, stop=None):
        (tmp_path / name).mkdir(exist_ok=True)
        torch.manual_seed(0)
        return run_training(tmp_path / name, method, stop, variation=create_small_overlay())

    uninterrupted, outcome = run("whole")
    with pytest.raises(UserError, match="Stopped"):
        run("parts", send_sigterm)
    assert same_weights(uninterrupted, run("parts")[0])
    assert outcome["passes"]["classifier_backward"] == (2 if method == "self-training" else 3)


def test_pseudo_labelling_is_deferred_and_preserves_network_state():
    trainer, _ = make_trainer("self-training", "cnn-bn")
    before = {key: x.clone() for key, x in trainer.network.state_dict().items()}
    trainer.method.before_epoch(0, 10)
    assert not trainer.method.weights.any()
    trainer.method.before_epoch(5, 10)
    assert trainer.method.weights.any()
    assert trainer.network.training
    torch.testing.assert_close(trainer.network.state_dict(), before, rtol=0, atol=0)


def test_the_divergence_is_the_entropy_of_the_mixture_less_the_mean_entropy():
    torch.manual_seed(0)
    logits = 3 * torch.randn(3, 8, 5)
    p = logits.softmax(2).numpy()
    expected = stats.entropy(p.mean(0), axis=1) - stats.entropy(p, axis=2).mean(0)
    assert compute_jensen_shannon(logits).item() == pytest.approx(np.mean(expected), rel=1e-4)


def test_augmix_jsd_adds_twelve_times_the_divergence_to_the_clean_loss():
    trainer, _ = make_trainer("augmix-jsd")
    network, batch = trainer.network.eval(), Batch.from_indices(trainer.data, torch.arange(8))
    torch.manual_seed(1)
    views = [batch.images, trainer.method.counterpart(batch), trainer.method.counterpart(batch)]
    logits = torch.stack([network(view) for view in views])
    expected = torch.nn.functional.cross_entropy(logits[0], batch.labels)
    torch.manual_seed(1)
    loss = trainer.method.objective(batch)
    torch.testing.assert_close(loss, expected + 12 * compute_jensen_shannon(logits))
