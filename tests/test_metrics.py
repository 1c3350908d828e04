import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import multiclass_calibration_error

from weatherproof.evaluation import metrics


def make_random_logits(seed, count=300):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 2, (count, 5)), rng.integers(0, 5, count)


@given(st.integers(0, 999), st.integers(1, 30))
def test_scores_agree_with_libraries(seed, bins):
    logits, labels = make_random_logits(seed)
    actual = metrics.Outcomes.from_logits(logits, labels).compute_scores(bins)
    inputs, targets = map(torch.tensor, (logits, labels))
    expected = multiclass_calibration_error(inputs.softmax(1), targets, 5, bins)
    assert actual["ece"] == pytest.approx(100 * expected.item(), abs=1e-3)
    assert actual["nll"] == pytest.approx(torch.nn.functional.cross_entropy(inputs, targets).item())
    assert actual["brier"] == pytest.approx(
        (inputs.softmax(1) - torch.eye(5)[targets]).square().sum().item() / 300
    )


def test_a_confidence_of_one_is_in_the_last_bin():
    logits = np.array([[np.log(0.95), np.log(0.05)], [1000, 0]])
    actual = metrics.Outcomes.from_logits(logits, np.array([0, 1])).compute_scores(bins=10)
    assert (actual["accuracy"], actual["ece"]) == (50, pytest.approx(47.5))
    assert np.isfinite(actual["nll"])


def test_bin_includes_its_lower_edge():
    indices = metrics.assign_equal_width_bins(np.array([0, 0.299, 0.3, 0.7, 1]), 10)
    assert indices.tolist() == [0, 2, 3, 7, 9]


def test_equal_mass_ece_matches_manual_values():
    confidence, correct = np.array([0.9, 0.6, 0.8, 0.7]), np.array([0, 1, 1, 1])
    actual = metrics.compute_ece(confidence, correct, metrics.assign_equal_mass_bins(confidence, 2))
    assert actual == pytest.approx(100 * (abs(0.65 - 1) + abs(0.85 - 0.5)) / 2)


def test_temperature_corrects_known_overconfidence():
    logits, _ = make_random_logits(0, 20_000)
    labels = (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    assert metrics.fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.03)


def test_no_temperature_is_fitted_at_a_bound():
    logits, _ = make_random_logits(0)
    assert metrics.fit_temperature(logits, logits.argmax(1)) is None
    assert metrics.fit_temperature(100 * logits, logits.argmax(1)) is None
    assert metrics.fit_temperature(logits, logits.argmin(1)) is None


def test_balanced_accuracy_and_collapse_match_manual_values():
    def compute_balance(labels, predicted):
        return metrics.Outcomes.from_logits(
            np.eye(3)[predicted], np.array(labels)
        ).compute_balance()

    actual = compute_balance([0] * 18 + [2] * 2, [0] * 19 + [2])
    assert actual == {"balanced_accuracy": 75, "majority": 90, "collapsed": False}
    assert compute_balance([0] * 18 + [2] * 2, [0] * 20)["collapsed"]
    assert not compute_balance([0] * 20, [0] * 19 + [1])["collapsed"]
    assert not compute_balance([0, 1] * 10, [1, 0] * 10)["collapsed"]


def test_mutual_information_is_that_of_the_joint_distribution():
    logits = np.random.default_rng(0).normal(0, 3, (40, 5))
    joint = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) / 40
    independent = np.outer(joint.sum(1), joint.sum(0))
    expected_bits = (joint * np.log2(joint / independent)).sum()
    assert metrics.compute_mutual_information(logits) == pytest.approx(expected_bits)


@pytest.mark.parametrize(
    ("losses", "classes", "diverged"),
    [
        ([4.6, 4.6], 10, False),  # no progress, but no divergence
        ([0.05, 0.08], 10, False),  # pretrained
        ([3, 4], 10, True),
        ([90, 12], 10, True),
        ([90, 120], None, False),
        ([1, np.nan], None, True),
    ],
)
def test_divergence(losses, classes, diverged):
    assert metrics.has_diverged(np.array(losses), classes) == diverged
