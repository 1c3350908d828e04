"""ImageNet-C's reference values: AlexNet's errors, which normalise mCE, and published scores."""

from pathlib import Path

import pandas as pd

from weatherproof.analysis.naming import RECIPE_KEYS
from weatherproof.analysis.statistics import aggregate_seeds
from weatherproof.schema.conditions import IMAGENET_C

NETWORK = "timm/resnet50.tv_in1k"
# Schneider et al. 2020: the mCE of torchvision's ResNet-50, over the 15 test corruptions.
PUBLISHED = {"none": 76.7, "batchnorm-full": 62.2}


def read_alexnet_errors() -> pd.Series:
    """Return AlexNet's error in percent, indexed by corruption and severity."""
    table = pd.read_csv(Path(__file__).with_name("alexnet.csv"), comment="#", index_col=0)
    return 100 * table.rename(columns=int).rename_axis(columns="severity").stack()


def compute_mce(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return each recipe's mean ratio of error to AlexNet's, at the severities that were scored."""
    rows = metrics[metrics.severity > 0].join(
        read_alexnet_errors().rename("reference_error"), ["corruption", "severity"]
    )
    rows = rows.assign(error=100 - rows.accuracy)
    means = rows.groupby([*RECIPE_KEYS, "seed", "corruption"], sort=False)[
        ["error", "reference_error"]
    ].mean()
    ratios = means.assign(
        mean_error=means.error, mce=100 * means.error / means.reference_error
    ).reset_index()
    return aggregate_seeds(ratios, RECIPE_KEYS, ["mean_error", "mce"]).assign(reference="AlexNet")


def compare_with_paper(metrics: pd.DataFrame) -> pd.DataFrame:
    """Compare with Schneider et al. 2020, if NETWORK was scored on all 75 complete conditions."""
    rows = metrics[(metrics.classifier == NETWORK) & (metrics.images == 50_000)]
    rows = rows[
        rows.corruption.isin(IMAGENET_C[:15])
        & rows.way.isin(PUBLISHED)
        & (rows.adaptation == rows.way_label)  # no point of a sweep
        & (rows.severity > 0)
    ]
    if len(rows.drop_duplicates(["corruption", "severity"])) < 75:
        return pd.DataFrame()
    table = compute_mce(rows)
    paper = table.adaptation.map(rows.groupby("adaptation").way.first()).map(PUBLISHED)
    return table[RECIPE_KEYS].assign(
        metric="mCE", paper=paper, ours=table.mce, difference=table.mce - paper
    )
