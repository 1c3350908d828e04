"""Statistics over seeds, and over seeds and images together. Confidence intervals are 95%."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr, stdtrit  # much faster to import than scipy.stats

from weatherproof.evaluation.metrics import compute_wilson_interval


class SampleSummary(NamedTuple):
    mean: float
    sd: float
    seeds: int


class WelchResult(NamedTuple):
    difference: float
    ci_low: float
    ci_high: float
    p: float


def run_welch_test(first: SampleSummary, second: SampleSummary) -> WelchResult:
    """Return the two-sided test. It is NaN without two seeds each and a positive variance."""
    difference = first.mean - second.mean
    first_variance, second_variance = first.sd**2 / first.seeds, second.sd**2 / second.seeds
    if min(first.seeds, second.seeds) < 2 or not first_variance + second_variance > 0:
        return WelchResult(difference, np.nan, np.nan, np.nan)
    df = (first_variance + second_variance) ** 2 / (
        first_variance**2 / (first.seeds - 1) + second_variance**2 / (second.seeds - 1)
    )
    standard_error = np.sqrt(first_variance + second_variance)
    margin = stdtrit(df, 0.975) * standard_error
    p_value = 2 * stdtr(df, -abs(difference) / standard_error)
    return WelchResult(difference, difference - margin, difference + margin, p_value)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return the adjusted `p_values`. NaNs are preserved, and do not count as tests."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(
        max=1
    )
    return corrected


def aggregate_seeds(rows: pd.DataFrame, keys: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """Return, by `keys`, the mean of each of `values`, its sample SD `<value>_sd`, and `seeds`.

    Rows that share the keys and a seed are averaged first.
    """
    per_seed = rows.groupby([*keys, "seed"], sort=False)[list(values)].mean()
    groups = per_seed.groupby(list(keys), sort=False)
    table = pd.concat([groups.mean(), groups.std().add_suffix("_sd")], axis=1)
    ordered = [column for value in values for column in (value, f"{value}_sd")]
    return table[ordered].assign(seeds=groups.size()).reset_index()


def get_sample_summary(row: pd.Series | dict[str, float], value: str) -> SampleSummary:
    """Read the column `value` from a row of `aggregate_seeds`."""
    return SampleSummary(row[value], row[f"{value}_sd"], int(row["seeds"]))


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


class AccuracySamples(NamedTuple):
    """One recipe's accuracy over some conditions, as fractions, by seed and by image."""

    seeds: np.ndarray
    # Conditions of one size have the same photographs, so they are averaged image by image. Each
    # size's values are weighted, so that their means add up to the accuracy.
    images: dict[int, np.ndarray]
    runs: frozenset[str]

    @classmethod
    def from_rows(cls, rows: pd.DataFrame) -> "AccuracySamples":
        """Pool `rows` of a metrics table, whose column `hits` marks the correct images."""
        images: dict[int, np.ndarray] = {}
        for hits in rows.hits:
            images[len(hits)] = images.get(len(hits), 0) + hits / len(rows)
        _, seed_indices = np.unique(rows.seed, return_inverse=True)
        seeds = np.bincount(seed_indices, rows.accuracy) / np.bincount(seed_indices) / 100
        return cls(seeds, images, frozenset(rows.run))

    def pool_seeds(self) -> "AccuracySamples":
        return self._replace(seeds=self.seeds.mean(keepdims=True))

    def compute_interval(self) -> Interval:
        """Return Wilson's interval in percent, at the sample size that gives the total variance."""
        accuracy = self.seeds.mean()
        image_variance = sum(values.var() / len(values) for values in self.images.values())
        variance, critical = _combine_variances(image_variance, [self.seeds])
        bernoulli_variance = accuracy * (1 - accuracy)
        count = (
            bernoulli_variance / variance
            if min(bernoulli_variance, variance) > 1e-12
            else sum(self.images)
        )
        return Interval(100 * accuracy, *compute_wilson_interval(accuracy, count, critical))

    def compute_gap(self, other: "AccuracySamples") -> Interval:
        """Return self - other in points, paired by image, and by seed for the same models."""
        sizes = sorted({*self.images, *other.images})
        gaps = [np.subtract(self.images.get(size, 0), other.images.get(size, 0)) for size in sizes]
        # Add a discordant image to each side (Bonett and Price), so the variance is never 0.
        image_variance = sum(values.var() / len(values) for values in gaps) + 2 / sum(sizes) ** 2
        seeds = [self.seeds - other.seeds] if self.runs == other.runs else [self.seeds, other.seeds]
        variance, critical = _combine_variances(image_variance, seeds)
        gap, margin = self.seeds.mean() - other.seeds.mean(), critical * np.sqrt(variance)
        return Interval(100 * gap, *100 * np.clip([gap - margin, gap + margin], -1, 1))


def make_sample_lookup(
    rows: pd.DataFrame, keys: list[str]
) -> Callable[[tuple[Any, ...]], AccuracySamples]:
    """Return a function from values of `keys` to that group's samples.

    Its cache is bounded, as all of ImageNet-C's groups would take a gigabyte.
    """
    indices, rows = rows.groupby(keys).indices, rows[["hits", "seed", "accuracy", "run"]]
    return lru_cache(256)(lambda key: AccuracySamples.from_rows(rows.iloc[indices[key]]))


def _combine_variances(image_variance: float, samples: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the total variance, and the interval's half-width in standard errors.

    The images' normal interval and the seeds' Welch interval add in quadrature. One Satterthwaite t
    for both covers only 90% with three seeds.
    """
    parts = [
        (values.var(ddof=1) / len(values), len(values) - 1) for values in samples if len(values) > 1
    ]
    seed_variance, z = sum(part for part, _ in parts), ndtri(0.975)
    if seed_variance < 1e-20:
        return image_variance, z
    t = stdtrit(seed_variance**2 / sum(part**2 / df for part, df in parts), 0.975)
    variance = image_variance + seed_variance
    return variance, np.sqrt((z**2 * image_variance + t**2 * seed_variance) / variance)
