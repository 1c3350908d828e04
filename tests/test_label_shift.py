"""Batch-norm alignment, and the variation models' distance, under label shift."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from support import create_fit_context, create_variation
from weatherproof.adaptation.batchnorm import BatchNorm
from weatherproof.adaptation.label_shift import (
    AlignedClassifier,
    estimate_proportions,
    resample_indices,
)
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import DeviceImages
from weatherproof.variation.fitted import chain

CLEAN, OTHERS = (draw_signs("train", 420, 16, seed) for seed in (1, 2))


def make_colour_images(labels, offset=(0, 0, 0)):
    """Class k is brighter in colour channel k. `offset` is a covariate shift in grey levels."""
    noise = np.random.default_rng(len(labels)).normal(0, 6, (len(labels), 1)) * [1, -1, 0.5]
    colours = 60 + 60 * np.eye(3)[labels] + noise + offset
    pixels = np.broadcast_to(colours[:, None, None], (len(labels), 2, 2, 3)).astype(np.uint8)
    images = replace(CLEAN[: len(labels)], images=pixels, labels=labels, classes=CLEAN.classes[:3])
    return DeviceImages(images, "cpu")


def measure_accuracies(site):
    """Return the accuracy with no adaptation, with plain batch-norm adaptation, and aligned."""
    torch.manual_seed(0)
    source, indices = make_colour_images(np.arange(300) % 3), torch.arange(len(site))
    network = nn.Sequential(nn.BatchNorm2d(3, momentum=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network(source[:])
    classifier = AlignedClassifier(network.eval(), source, prior=16)
    aligned = classifier.predict_logits(site, indices, classifier.select_reference(site))
    all_logits = network(site[:]), BatchNorm(network, 16)(site[:]), aligned
    return [float((logits.argmax(1) == site.labels).float().mean()) for logits in all_logits]


def test_alignment_keeps_the_accuracy_that_batch_norm_adaptation_loses_to_label_shift():
    unadapted, adapted, aligned = measure_accuracies(make_colour_images(np.zeros(200, np.int64)))
    assert unadapted == aligned == 1 and adapted < 0.8


def test_alignment_corrects_a_covariate_shift_that_resembles_label_shift():
    site = make_colour_images(np.arange(240) % 3, offset=(100, 0, 0))
    unadapted, _, aligned = measure_accuracies(site)
    assert unadapted < 0.4 and aligned > 0.99


def test_alignment_corrects_covariate_shift_under_label_shift():
    site = make_colour_images(np.arange(240) % 2, offset=(50, 0, 0))
    unadapted, _, aligned = measure_accuracies(site)
    assert unadapted < 0.95 and aligned > 0.99


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 300))
def test_resampled_class_counts_are_within_one_of_their_expectation(seed, count):
    torch.manual_seed(seed)
    labels = torch.cat([torch.arange(5), torch.randint(5, (40,))])
    proportions = torch.rand(5) * torch.tensor([1, 0, 1, 1, 0])
    proportions /= proportions.sum()
    counts = labels[resample_indices(labels, proportions, count)].bincount(minlength=5)
    assert (counts - count * proportions).abs().max() < 1.001 and not counts[[1, 4]].any()


@pytest.mark.parametrize(("count", "expected"), [(65, 0.5), (80, 0.65), (95, 0.95)])
def test_small_estimates_of_label_shift_shrink_to_the_source_proportions(count, expected):
    logits = torch.eye(2)[(torch.arange(100) >= count).long()]
    estimate = estimate_proportions(logits, torch.tensor([0.5, 0.5]))
    assert estimate.tolist() == pytest.approx([expected, 1 - expected])


@pytest.fixture(scope="module")
def two_class_evidence():
    return create_fit_context(OTHERS[OTHERS.labels < 2], CLEAN, batch_size=64)


def test_site_proportions_are_recovered_without_a_trained_classifier(two_class_evidence):
    assert two_class_evidence.has_only_label_shift
    first, second, third, *_ = two_class_evidence.proportions.tolist()
    # An untrained network's statistics do not separate the second class from the similar third.
    assert [first, second + third] == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize("name", ["auto", "chain", "filter"])
def test_label_shift_alone_fits_no_corruption(two_class_evidence, name):
    (model := create_variation(name, effort=0.02)).fit(two_class_evidence)
    images = two_class_evidence.clean[:8]
    assert model.description == "left as it is"
    torch.testing.assert_close(model(images), images, rtol=0, atol=1e-6)
    assert name != "auto" or "class proportions" in model.warning


def test_a_corruption_is_found_under_label_shift(monkeypatch):
    site = OTHERS[OTHERS.labels < 2]
    noisy = site.images + np.random.default_rng(0).normal(0, 0.1 * 255, site.images.shape)
    evidence = create_fit_context(
        replace(site, images=noisy.clip(0, 255).astype(np.uint8)), CLEAN, 8
    )
    monkeypatch.setattr(chain, "MAX_LINKS", 1)
    (model := create_variation("chain", effort=0.05)).fit(evidence)
    assert not evidence.has_only_label_shift and model.description.startswith("colour noise")
