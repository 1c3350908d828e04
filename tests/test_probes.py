"""Heads on frozen features: their parts against independent answers, and their safety."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch.nn import functional as F

from support import SIGNS, create_fit_context
from weatherproof.data.image_set import UNLABELLED
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.evaluation.proportions import estimate_log_ratios, match_proportions
from weatherproof.probes import logistic, neighbours
from weatherproof.probes.adaptation import fit_adapted_probe, score_in_distribution
from weatherproof.probes.linear import Samples, fit_linear_probe
from weatherproof.probes.neighbours import NeighbourGraph
from weatherproof.variation.spectrum import Spectrum

CLASS_COUNT, WIDTH = 5, 32
CLASS_MEANS = 3 * torch.eye(WIDTH)[: CLASS_COUNT + 2]  # the last two are unknown to the source
# A domain shift that moves every class towards class 0, and also out of the classes' subspace.
SHIFT = CLASS_MEANS[0] + 3 * torch.eye(WIDTH)[-1]


def draw_samples(counts, seed, shift=0.0, deviation=0.5):
    labels = torch.repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed))
    return Samples(CLASS_MEANS[labels] + deviation * noise + shift, labels)


def hide_labels(samples):
    return samples._replace(labels=torch.full_like(samples.labels, UNLABELLED))


def measure_accuracy(head, samples):
    is_known = samples.labels < CLASS_COUNT
    return 100 * float(
        (head(samples.features).argmax(1) == samples.labels)[is_known].float().mean()
    )


SOURCE = draw_samples([40] * CLASS_COUNT, 0)
PROBE = fit_linear_probe(SOURCE, CLASS_COUNT)


def test_logistic_regression_matches_statsmodels(monkeypatch):
    monkeypatch.setattr(logistic, "WEIGHT_DECAY", 0)
    features, labels = draw_samples([60] * 3, 1, deviation=3)
    features, weights = features[:, :4].double(), 1 + torch.arange(180) % 2
    head = logistic.fit_logistic_regression(features, F.one_hot(labels).double(), weights, 100)
    repeated = sm.add_constant(features.repeat_interleave(weights, 0).numpy())
    reference = sm.MNLogit(labels.repeat_interleave(weights).numpy(), repeated).fit(disp=False)
    expected = reference.predict(sm.add_constant(features.numpy()))
    assert np.allclose(head(features).softmax(1), expected, atol=1e-3)


def test_probe_is_invariant_to_each_blocks_offset_and_scale():
    scale = torch.tensor([100.0, 0.1]).repeat_interleave(WIDTH // 2)
    rescaled = SOURCE._replace(features=(SOURCE.features + 2) * scale)
    expected = fit_linear_probe(SOURCE, CLASS_COUNT, (1, 2))(SOURCE.features)
    actual = fit_linear_probe(rescaled, CLASS_COUNT, (1, 2))(rescaled.features)
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1), atol=0.01, rtol=0)


@given(st.integers(2, 40), st.integers(1, 8), st.integers(0, 99))
def test_graph_has_the_nearest_other_rows(row_count, neighbour_count, seed):
    features = torch.randn(row_count, 6, generator=torch.Generator().manual_seed(seed))
    graph = NeighbourGraph.from_features(features, neighbour_count)
    centred = features - features.mean(0)
    distances = cdist(centred, centred, "cosine") + 9 * np.eye(row_count)
    expected = np.sort(distances)[:, : min(neighbour_count, row_count - 1)]
    assert np.allclose(np.take_along_axis(distances, graph.indices.numpy(), 1), expected, atol=1e-5)
    torch.testing.assert_close(graph.weights.sum(1), torch.ones(row_count))


def test_graph_of_a_large_set_with_duplicates_has_no_self_loops(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_KEY_COUNT", 100)
    graph = NeighbourGraph.from_features(SOURCE.features.repeat(3, 1), 4)
    assert (graph.indices != torch.arange(600)[:, None]).all()
    assert graph.measure_agreement(SOURCE.labels.repeat(3)).mean() > 0.95


def test_em_recovers_class_proportions_from_exact_posteriors():
    labels = torch.repeat_interleave(torch.tensor([9000, 1000]))
    values = 2.0 * labels - 1 + torch.randn(10000, generator=torch.Generator().manual_seed(0))
    source = torch.tensor([0.25, 0.75])
    logits = torch.stack([-values, values], 1) + source.log()  # unit Gaussians at -1 and 1
    estimate = source * estimate_log_ratios(logits, source).exp()
    assert estimate.tolist() == pytest.approx([0.9, 0.1], abs=0.015)


def test_sinkhorn_offsets_give_the_requested_proportions():
    logits = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    proportions = torch.tensor([0.6, 0.3, 0.1])
    actual = (logits + match_proportions(logits, proportions)).softmax(1).mean(0)
    torch.testing.assert_close(actual, proportions, atol=1e-3, rtol=0)


def test_unknown_classes_get_low_weights():
    features, labels = draw_samples([20] * 7, 2, deviation=0.3)
    weights = score_in_distribution(features, SOURCE.features)
    assert weights[labels >= CLASS_COUNT].max() < weights[labels < CLASS_COUNT].min()


def test_adaptation_undoes_a_shift_that_biases_the_probe():
    site, test = (draw_samples([40] * CLASS_COUNT, seed, SHIFT) for seed in (1, 2))
    head = fit_adapted_probe(SOURCE, hide_labels(site), CLASS_COUNT)
    assert measure_accuracy(PROBE, test) < 85
    assert measure_accuracy(head, test) > 95


@pytest.mark.parametrize("shift", [0 * SHIFT, SHIFT / 2], ids=["unshifted", "shifted"])
@pytest.mark.parametrize(
    "counts",
    [[0, 100, 100], [100, 40, 16, 6, 3], [20] * 5 + [50, 50], [6] * 5, [200], [1, 1], [1]],
    ids=[
        "two-classes",
        "long-tail",
        "unknown",
        "30-images",
        "one-class",
        "two-images",
        "one-image",
    ],
)
def test_adaptation_does_no_harm(counts, shift):
    site, test = draw_samples(counts, 1, shift), draw_samples([10 * x for x in counts], 2, shift)
    head = fit_adapted_probe(SOURCE, hide_labels(site), CLASS_COUNT)
    assert measure_accuracy(head, test) >= measure_accuracy(PROBE, test) - 1


def test_site_labels_teach_what_unlabelled_images_cannot():
    """At this site, classes 3 and 4 have the appearance of the two unknown classes."""
    site, test = (draw_samples([40, 40, 40, 0, 0, 40, 40], seed) for seed in (1, 2))
    site, test = (x._replace(labels=x.labels - 2 * (x.labels > 4)) for x in (site, test))
    partial = site.labels.where(torch.arange(200) % 40 < 3, UNLABELLED)
    label_free = fit_adapted_probe(SOURCE, hide_labels(site), CLASS_COUNT)
    head = fit_adapted_probe(SOURCE, site._replace(labels=partial), CLASS_COUNT)
    assert measure_accuracy(head, test) > measure_accuracy(label_free, test) + 8


def test_generated_features_teach_the_corruption():
    permutation = torch.arange(WIDTH).roll(10)
    site = draw_samples([40] * CLASS_COUNT, 1)
    site = site._replace(features=site.features[:, permutation])
    head = fit_adapted_probe(
        SOURCE, hide_labels(site), CLASS_COUNT, [1], SOURCE.features[:, permutation]
    )
    assert measure_accuracy(PROBE, site) < 50 < 90 < measure_accuracy(head, site)


def test_spectrum_reproduces_a_linear_haze():
    """With one image at the site, a hazy copy of the clean one, the answer is that copy."""
    clean = SIGNS[:1]
    hazy = (clean.images[:] * 0.4 + [130, 120, 90]).round().astype(np.uint8)
    model, evidence = Spectrum(), create_fit_context(SIGNS)
    evidence.site.pixels, evidence.site.labels = torch.from_numpy(hazy), torch.zeros(1)
    model.fit(evidence)
    images, z = convert_to_tensor(clean.images), torch.zeros(1, 2, requires_grad=True)
    result = model.decode(images, z, model.noise(images))
    torch.testing.assert_close(result, convert_to_tensor(hazy), atol=0.01, rtol=0)
    assert torch.autograd.grad(result.square().sum(), z)[0].abs().min() > 0
