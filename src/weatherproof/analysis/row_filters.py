"""Row filters that tables and figures share."""

from collections.abc import Iterator

import pandas as pd

from weatherproof.schema.conditions import SITE

Tables = dict[str, pd.DataFrame]


def select_matched_corruption(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep baselines, and models under a corruption that they were trained for."""
    pairs = zip(rows.train_corruption, rows.corruption, strict=True)
    return rows.loc[[not trained or f"+{tested}+" in f"+{trained}+" for trained, tested in pairs]]


def select_common_corruptions(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the corruptions under which every variant was scored."""
    return rows[rows.groupby("corruption").variant.transform("nunique") == rows.variant.nunique()]


def split_by_origin(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield (origin, rows) for real and for synthetic corruptions, each with its clean rows.

    If only one origin occurs, its name is empty.
    """
    corrupted = rows.severity > 0
    if rows.synthetic[corrupted].nunique() < 2:
        yield "", rows
        return
    for name, is_synthetic in (("real", False), ("drawn", True)):
        mask = corrupted & (rows.synthetic == is_synthetic)
        yield name, rows[mask | (~corrupted & rows.corruption.isin(rows.corruption[mask]))]


def select_graded(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the corruptions that come in severities, with their clean rows."""
    return rows[rows.corruption.isin(rows.corruption[rows.severity.between(1, SITE - 1)])]


def select_unadapted(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.adaptation == "none"]


def is_highest_severity(rows: pd.DataFrame) -> pd.Series:
    """Mark each corruption's highest severity, among its real images if it has any."""
    order = (rows.severity - 10 * rows.synthetic).where(rows.severity > 0)
    return order == order.groupby(rows.corruption).transform("max")


def select_severity_extremes(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the clean rows, and each corruption's highest severity."""
    return rows[(rows.severity == 0) | is_highest_severity(rows)]
