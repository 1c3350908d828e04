from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from weatherproof.analysis import adapters, comparisons, cost, paper, robustness
from weatherproof.analysis.latex import escape_latex
from weatherproof.analysis.statistics import (
    AccuracySamples,
    SampleSummary,
    aggregate_seeds,
    apply_holm_correction,
    run_welch_test,
)
from weatherproof.analysis.tables import read_tables, write_tables
from weatherproof.config.loading import load_config

PAPER = pd.read_csv(Path(__file__).with_name("paper-welch.csv"), comment="#")


def make_rows(accuracies, adaptation="none"):
    """Make rows from {variant: {severity: [accuracy of each seed]}}."""
    return pd.DataFrame(
        {
            "variant": name,
            "method": name.rstrip("25").lower(),
            "run": f"{name}{seed}",
            "adaptation": adaptation,
            "corruption": "snow",
            "severity": severity,
            "seed": seed,
            "accuracy": accuracy,
            "ece": 100 - accuracy,
            "synthetic": False,
        }
        for name, by_severity in accuracies.items()
        for severity, seeds in by_severity.items()
        for seed, accuracy in enumerate(seeds)
    )


def summarise(metrics):
    return aggregate_seeds(
        metrics, ["variant", "method", *comparisons.CELL_KEYS, "synthetic"], ["accuracy", "ece"]
    )


def test_the_papers_table_2_is_reproduced():
    summary = []
    for corruption, published in PAPER.groupby("corruption", sort=False):
        for number, method in ((1, "mda"), (2, "mat")):
            row = {"method": method, "corruption": corruption, "severity": 5, "seeds": 5}
            row["synthetic"] = False
            for reference in published.to_dict("records"):
                row[reference["metric"]] = reference[f"mean_{number}"]
                row[reference["metric"] + "_sd"] = reference[f"sd_{number}"]
            summary += [row | {"variant": "worse", "accuracy": 1}, row | {"variant": method}]
    table = comparisons.compare_best_mda_and_mat(pd.DataFrame(summary).assign(adaptation="none"))
    numbers = ["mean_1", "mean_2", "ci_low", "ci_high", "p"]
    assert np.allclose(table[numbers], PAPER[numbers], rtol=0, atol=0.001)


@given(st.integers(0, 999), st.integers(2, 8), st.integers(2, 8))
def test_welch_agrees_with_scipy(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(70, 1, first_count), rng.normal(71, 3, second_count)
    expected = stats.ttest_ind(first, second, equal_var=False)
    actual = run_welch_test(
        *(
            SampleSummary(values.mean(), values.std(ddof=1), len(values))
            for values in (first, second)
        )
    )
    assert actual[1:] == pytest.approx([*expected.confidence_interval(), expected.pvalue])


def test_zero_variance_gives_no_p_value():
    assert np.isnan(run_welch_test(SampleSummary(1, 0, 3), SampleSummary(2, 0, 3)).p)
    assert np.isnan(run_welch_test(SampleSummary(1, np.nan, 1), SampleSummary(2, np.nan, 1)).p)


@settings(max_examples=10)  # statsmodels collects garbage on every call
@given(st.lists(st.floats(0, 1, allow_subnormal=False), min_size=1, max_size=12))
def test_holm_agrees_with_statsmodels_and_skips_nans(p_values):
    actual = apply_holm_correction(np.array([np.nan, *p_values]))
    assert np.isnan(actual[0])
    assert actual[1:] == pytest.approx(multipletests(p_values, method="holm")[1])


def test_sd_is_the_sample_deviation():
    assert summarise(make_rows({"A": {5: [1, 2, 6]}})).accuracy_sd[0] == pytest.approx(7**0.5)


def test_mrr_shares_tied_ranks_and_ranks_adaptations_separately():
    """Accuracy ranks A, B, C at 1.5, 1.5, 3 and then 3, 2, 1; ECE at 3, 1, 2 and then 1, 3, 2."""
    baseline_rows = make_rows(
        {"A": {0: [90], 5: [50]}, "B": {0: [90], 5: [60]}, "C": {0: [80], 5: [70]}}
    )
    baseline_rows["ece"] = [9, 1, 2, 8, 5, 4]
    metrics = pd.concat([baseline_rows, make_rows({"A": {0: [99], 5: [99]}}, "batchnorm")])
    table = comparisons.compute_mrr(summarise(metrics))
    expected_mrr = [(2 / 3 + 1 / 2 + 1 + 1 / 3) / 4, (2 / 3 + 1 / 3 + 1 / 3 + 1) / 4]
    assert table.variant.tolist() in (["B", "A", "C", "A"], ["B", "C", "A", "A"])
    assert table.mrr.tolist() == pytest.approx([*expected_mrr, (1 / 3 + 1 + 1 / 2 + 1 / 2) / 4, 1])


def test_holms_families_are_one_condition_and_one_metric():
    rng = np.random.default_rng(0)
    scores = {
        name: {severity: rng.normal(mean, 1, 3) for severity in (1, 5)}
        for name, mean in zip("ABC", (50, 52, 56), strict=True)
    }
    metrics = make_rows(scores).assign(ece=rng.normal(5, 1, 18))
    families = comparisons.compare_all_pairs(summarise(metrics)).groupby(["severity", "metric"])
    assert families.size().tolist() == [3] * 4
    for _, family in families:
        assert family.p_holm.tolist() == pytest.approx(multipletests(family.p, method="holm")[1])


def test_mce_matches_manual_values():
    metrics = make_rows(
        {"Vanilla": {0: [90], 1: [80], 2: [60]}, "MDA5": {0: [88], 1: [86], 2: [84]}}
    )
    table = robustness.compute_mce(metrics)
    assert table.mce.tolist() == pytest.approx([100, 100 * 30 / 60])
    assert table.relative_mce.tolist() == pytest.approx([100, 100 * 6 / 40])
    alone = robustness.compute_mce(metrics[metrics.method == "mda"])
    assert "mce" not in alone
    assert alone.mean_error.tolist() == [15]


def make_samples(is_correct, name="A"):
    """Make samples from a boolean (seeds, images) array of correct predictions."""
    seeds = range(len(is_correct))
    table = {"hits": list(is_correct), "seed": seeds, "accuracy": 100 * is_correct.mean(1)}
    return AccuracySamples.from_rows(
        pd.DataFrame(table | {"run": [f"{name}{seed}" for seed in seeds]})
    )


@given(st.integers(1, 400), st.floats(0, 1))
def test_one_models_interval_is_wilsons(images, accuracy_fraction):
    correct_count = round(accuracy_fraction * images)
    actual = make_samples(np.arange(images)[None] < correct_count).compute_interval()
    expected = proportion_confint(correct_count, images, method="wilson")
    assert np.array(actual[1:]) / 100 == pytest.approx(expected, abs=1e-9)


def test_a_gap_between_two_models_is_paired_by_image():
    """Only the 30 + 10 images on which they disagree count, as in McNemar's test."""
    counts = [500, 30, 10, 460]
    first, second = (
        np.repeat(values, counts)[None] == 1 for values in ([1, 1, 0, 0], [1, 0, 1, 0])
    )
    margin = stats.norm.ppf(0.975) * np.sqrt(30 + 10 + 2 - 20**2 / 1000) / 10
    assert make_samples(first).compute_gap(make_samples(second, "B")) == pytest.approx(
        [2, 2 - margin, 2 + margin]
    )


def test_gap_converges_to_welch_or_paired_t_with_many_images():
    before, after = np.array([50, 60, 70]), np.array([61, 72, 83])
    first, second = (np.arange(10**6) < 10**4 * values[:, None] for values in (after, before))
    unpaired = stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    assert make_samples(first).compute_gap(make_samples(second, "B"))[1:] == pytest.approx(
        unpaired, abs=0.01
    )
    metrics = pd.concat([make_rows({"A": {5: after}}, "batchnorm"), make_rows({"A": {5: before}})])
    (row,) = adapters.tabulate_gains(metrics.assign(hits=[*first, *second])).itertuples()
    paired = stats.ttest_rel(after, before).confidence_interval()
    assert (row.gain_low, row.gain_high) == pytest.approx(paired, abs=0.01)


@pytest.mark.parametrize(
    ("seeds", "images", "seed_sd"), [(3, 300, 0.3), (5, 50, 0.1), (2, 1000, 0.02)]
)
def test_intervals_have_nominal_coverage_under_resampling(seeds, images, seed_sd):
    """A prediction is correct if skill + seed effect + noise exceeds the image's difficulty."""
    rng, skills, covered = np.random.default_rng(0), np.array([1.2, 1.0]), []
    truth = 100 * stats.norm.cdf(skills / np.sqrt(1 + seed_sd**2 + 0.25))
    for _ in range(200):
        strength = skills[:, None, None] + rng.normal(0, seed_sd, (2, seeds, 1))
        is_correct = strength + rng.normal(0, 0.5, (2, seeds, images)) > rng.normal(size=images)
        first, second = map(make_samples, is_correct, "AB")
        intervals = {
            truth[0]: first.compute_interval(),
            truth[0] - truth[1]: first.compute_gap(second),
        }
        covered.append(
            [interval.low <= value <= interval.high for value, interval in intervals.items()]
        )
    assert (np.mean(covered, axis=0) >= 0.93).all()


def test_pareto_frontier_excludes_dominated_methods_and_controls():
    scores = {"Vanilla": 40, "AT": 30, "MDA5": 70, "MAT5": 80, "Oracle": 99}
    metrics = make_rows({name: {1: [99], 5: [score]} for name, score in scores.items()})
    costs = pd.DataFrame({"variant": list(scores), "minutes": [1, 9, 3, 30, 2]})
    assert cost.compute_pareto_frontier(metrics, costs).unbeaten.tolist() == [
        True,
        False,
        True,
        True,
        False,
    ]


def test_paper_comparison_lists_every_departure():
    summary = summarise(make_rows({"MDA5": {5: [77.1]}})).assign(train_severity="5")
    (row,) = (
        paper.compare_with_paper(summary, comparisons.compute_mrr(summary))
        .query("metric == 'accuracy'")
        .itertuples()
    )
    assert (row.paper, row.difference) == (76.1, pytest.approx(1))
    assert not list(paper.list_departures(load_config({})))
    explicit = {"epochs": 100, "optimiser": "adadelta", "rate": 1, "augment": ["none"]}
    assert not list(
        paper.list_departures(load_config({"training": explicit}).with_validation_fraction(0.0))
    )
    changed = load_config({"training": {"epochs": 8}})
    assert list(paper.list_departures(changed)) == ["training.epochs is 8, not 100"]


def test_names_stay_text_in_tables(tmp_path):
    names = ["007", "NA", "=1+1", "'=quoted", 'a,"b"', "-5", "café"]
    write_tables(tmp_path, {"per-class": pd.DataFrame({"class": names, "accuracy": 1.0})}, [])
    assert "\n'=1+1," in (tmp_path / "per-class.csv").read_text()
    assert read_tables(tmp_path)["per-class"]["class"].tolist() == names
    assert escape_latex(r"a_b & 5% \x") == r"a\_b \& 5\% \textbackslash{}x"
