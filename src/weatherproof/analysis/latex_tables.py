"""The tables that a paper needs, with their rows grouped, their best cells marked and a footer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from weatherproof.analysis import by_corruption, sweeps
from weatherproof.analysis.cell_formatting import format_cells, get_best_mask
from weatherproof.analysis.collect import PASSES
from weatherproof.analysis.display_names import DisplayNames
from weatherproof.analysis.latex import MAX_ROWS, MAX_UPRIGHT_HEADINGS, format_tabular
from weatherproof.analysis.naming import (
    CONTROLS,
    METHODS,
    RECIPE_KEYS,
    format_origin,
    format_severities,
)
from weatherproof.analysis.pivoting import (
    MAX_LISTED_CLASSES,
    mark_best,
    pivot_metric,
    select_gain_conditions,
)
from weatherproof.analysis.row_filters import Tables, select_matched_corruption, select_unadapted
from weatherproof.analysis.statistics import aggregate_seeds
from weatherproof.analysis.tables import simplify_table
from weatherproof.formatting import format_count, format_list
from weatherproof.runtime.files import write_text
from weatherproof.schema.conditions import SITE

DESCRIPTIONS = {
    "table1-cost": "Passes are counted in one batch. Minutes are steady-state training time.",
    "table2-welch": "Welch's test over seeds. Each pair is selected post hoc.",
    "table3-mrr": "Mean reciprocal rank by accuracy and ECE.",
    "mce": "Error (%), as the mean over corruptions and severities.",
    "adaptation": "Accuracy (%) and the points gained by adapting.",
    "gains": "Points of accuracy gained by adapting. A number in a heading is the severity.",
    "adapters": "Means over the corrupted conditions. Error and ECE are percentages.",
    "transfer": "Unadapted accuracy (%) at the highest severity.",
    "sweep": "Accuracy and ECE are percentages.",
    "per-class": "Unadapted accuracy (%) by class.",
    "accuracy": "Accuracy (%).",
    "error": "Error (%).",
    "ece": "Expected calibration error (%).",
}
GROUP_NOUNS = {"origin": "kind of image", "classifier": "network", "stream": "stream"}
HIDDEN_COLUMNS = ["group", "classifier", "stream", "corruptions"]


def write_latex_tables(output_directory: Path, tables: Tables) -> None:
    """Write a `.tex` file for each table that has data. `tables` are as in their CSV files."""
    for name, text in _TableFormatter(tables).format_tables():
        write_text(output_directory / f"{name}.tex", text)


class _TableFormatter:
    def __init__(self, tables: Tables) -> None:
        self.names = DisplayNames(tables)
        self.tables = self.names.apply(tables)
        self.metrics = select_matched_corruption(self.tables["metrics"])
        self.variants = self.tables["runs"].drop_duplicates("variant").set_index("variant")
        self.seed_count = self.tables["runs"].seed.nunique()

    def format_tables(self) -> Iterator[tuple[str, str]]:
        tables = self.tables
        for value in by_corruption.VALUES if "accuracy" in tables else ():
            yield value, self._format_by_corruption(value)
        for name in ("table1-cost", "mce", "adapters", "transfer"):
            if name in tables:
                yield name, self._format_recipes(name)
        if "adaptation" in tables:
            yield "adaptation", self._format_gains(tables["adaptation"])
        if (ranks := tables.get("table3-mrr")) is not None:
            ranks = ranks.assign(method=ranks.variant.map(self.variants.method))
            ranks = mark_best(ranks, "mrr", ["adaptation"]).assign(group=ranks.adaptation)
            bold = "the best" + " under each adaptation" * (ranks.adaptation.nunique() > 1)
            yield "table3-mrr", self._format_table("table3-mrr", ranks, bold)
        if (pairs := tables.get("table2-welch")) is not None:
            notes = ["There is no test without variance over seeds."] * bool(pairs.p.hasnans)
            pairs = pairs.assign(
                metric=pairs.metric.replace({"accuracy": "Accuracy", "ece": "ECE"})
            )
            yield "table2-welch", self._format_table("table2-welch", pairs, notes=notes)
        if (points := tables.get("sweep")) is not None:
            groups = points.groupby(["question", "recipe"], sort=False).ngroup()
            shown = sweeps.mark_best_values(points).assign(group=groups)
            shown = shown.sort_values("group", kind="stable")
            shown.insert(0, "recipe", shown.pop("recipe"))
            bold = "each recipe's best value, selected without the test images"
            yield "sweep", self._format_table("sweep", shown, bold)
        if "per-class" in tables and (text := self._format_by_class(tables["per-class"])):
            yield "per-class", text

    def _group_recipes(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """Sort `rows` into groups. Return them, and the keys within which scores compete."""
        rows = rows.assign(
            **{key: rows.variant.map(self.variants[key]) for key in ("classifier", "method")}
        )
        if "adaptation" in rows:
            rows["stream"] = rows.adaptation.map(self.metrics.groupby("label").stream.first())
        keys = [key for key in GROUP_NOUNS if key in rows and rows[key].nunique() > 1]
        recipe_count = len(rows.filter(RECIPE_KEYS).drop_duplicates())
        if "classifier" in keys and recipe_count == rows.classifier.nunique():
            keys.remove("classifier")  # the networks themselves are compared
        families = rows.method.map(
            lambda name: (
                "control" if name in CONTROLS else name in METHODS and METHODS[name].trains_on
            )
        )
        if families.nunique() == rows.method.nunique():
            families = rows.method.isin(CONTROLS)
        codes = [
            pd.factorize(column)[0]
            for column in (*map(rows.get, keys), families, *map(rows.get, rows.filter(RECIPE_KEYS)))
        ]
        order = list(zip(*codes, strict=True))
        rows["group"] = [key[: len(keys) + 1] for key in order]
        return rows.iloc[sorted(range(len(rows)), key=order.__getitem__)], keys

    def _format_recipes(self, name: str) -> str:
        rows, keys = self._group_recipes(self.tables[name])
        rows = rows.drop(columns=[key for key in PASSES if key in rows and not rows[key].any()])
        for column in list(rows):
            is_transfer = name == "transfer" and column.startswith("on ")
            rows = mark_best(rows, column, keys, "accuracy" if is_transfer else column)
        if name == "transfer":
            rows.attrs["names"] = dict.fromkeys(self.tables[name].columns[2:], "accuracy")
        notes = [f"Reference: {rows.reference.iloc[0]}."] if "reference" in rows else []
        return self._format_table(name, rows, _describe_bold(keys), notes)

    def _format_by_corruption(self, value: str) -> str:
        rows, keys = self._group_recipes(self.tables["accuracy"])
        headings = rows.corruption.map(self.names.typeset_corruption)
        # The trailing space keeps these apart from a site that is called `mean`.
        rows["heading"] = headings.mask(rows.scope != "corruption", rows.scope.str.title() + " ")
        rows, notes = mark_best(rows, value, [*keys, "heading"]), list(self._describe_conditions())
        if rows.heading.nunique() > MAX_UPRIGHT_HEADINGS and rows[f"{value}_sd"].notna().any():
            rows[f"{value}_sd"] = rows[f"{value}_sd"].where(rows.scope == "mean")
            notes.append("Only the mean's deviation is shown.")
        row_keys = [key for key in ("origin", "variant", "adaptation", "group") if key in rows]
        table = pivot_metric(rows, value, row_keys, "heading")
        columns = sorted(table, key=lambda name: (name not in row_keys, name.startswith("Mean ")))
        return self._format_table(value, table[columns], _describe_bold(keys), notes)

    def _format_gains(self, rows: pd.DataFrame) -> str:
        """A table of many conditions has a column for each, with the gains alone."""
        rows, _ = self._group_recipes(select_gain_conditions(rows))
        if len(rows) <= MAX_ROWS or rows.condition.nunique() <= 2:
            table = rows.drop(columns=["corruption", "severity", "synthetic"])
            return self._format_table("adaptation", table)
        rows = rows.drop(columns=["gain_low", "gain_high"])
        rows["condition"] = rows.condition.str.replace(" at severity ", ", ")
        table = pivot_metric(rows, "gain", [*RECIPE_KEYS, "group"], "condition")
        return self._format_table("gains", table)

    def _format_by_class(self, rows: pd.DataFrame) -> str:
        """Return the table of the study's sites, or an empty string if it has none."""
        rows = select_matched_corruption(select_unadapted(rows[rows.severity == SITE]))
        if not 0 < rows["class"].nunique() <= MAX_LISTED_CLASSES:
            return ""
        keys = ["corruption", "class", "images"]
        means = aggregate_seeds(rows, [*keys, "variant", "method"], ["accuracy"])
        table = pivot_metric(mark_best(means, "accuracy", keys), "accuracy", keys, "variant")
        sites = table.pop("corruption").map(self.names.typeset_corruption)
        table.insert(0, "site", sites)
        table["group"] = sites
        return self._format_table("per-class", table, "the best in each row")

    def _describe_conditions(self) -> Iterator[str]:
        rows = self.metrics[self.metrics.severity.between(1, SITE - 1)]
        groups = rows.groupby(["corruption", "synthetic"]).severity
        if len(level_sets := {tuple(sorted(set(levels))) for _, levels in groups}) > 1:
            yield "Each corruption's value is the mean over its scored severities."
        elif level_sets:
            levels = level_sets.pop()
            relation = "averaged over" if len(levels) > 1 else "at"
            yield f"Corruptions are {relation} {format_severities(levels)}."
        tested = set(self.metrics.corruption[self.metrics.severity > 0])
        if untested := [name for name in self.metrics.corruption if name not in tested]:
            yield f"There are no labelled test images of {format_list(untested)}."
        networks = self.variants.classifier.unique()
        if len(networks) == 1 and networks[0] not in self.variants.index:
            yield f"Network: {networks[0]}."

    def _format_table(
        self, name: str, table: pd.DataFrame, bold: str = "", notes: Sequence[str] = ()
    ) -> str:
        """`bold` describes the marked cells. The footer explains only what the table shows."""
        if name != "sweep":
            table = simplify_table(table)
        groups = list(table.get("group", []))
        table = table.drop(columns=HIDDEN_COLUMNS, errors="ignore")
        if {*RECIPE_KEYS} <= set(table) and len(self.variants) == 1:
            notes = [*notes, f"Model: {table.pop('variant').iloc[0]}."]
        converters = {
            "origin": lambda origin: format_origin(origin).capitalize(),
            "adaptation": self.names.typeset_adapter,
            "corruption": self.names.typeset_corruption,
        }
        for key in converters.keys() & set(table):
            table[key] = table[key].map(converters[key])
        if "origin" in table:
            table.insert(0, "origin", table.pop("origin"))
        sentences = [DESCRIPTIONS[name], *notes, *self._describe_cells(table, bold)]
        if name != "table1-cost":
            sentences += self._describe_images()
        return format_tabular(table, " ".join(sentences), groups)

    def _describe_cells(self, table: pd.DataFrame, bold: str) -> Iterator[str]:
        def has_companion(suffix: str) -> bool:
            companions = table.filter([f"{name}{suffix}" for name in table])
            return bool(companions.notna().any(axis=None))

        seeds = format_count(self.seed_count, "seed")
        if has_companion("_sd"):
            yield f"Mean ± standard deviation over {seeds}."
        else:
            yield f"Means over {seeds}." if self.seed_count > 1 else "One seed."
        if has_companion("_low"):
            yield f"Brackets are 95% intervals over {'seeds and ' * (self.seed_count > 1)}images."
        if get_best_mask(table).any():
            shown = set(format_cells(table).to_numpy().flat) | set(table.columns)
            controls = self.variants.index[self.variants.method.isin(CONTROLS)].intersection(shown)
            yield f"Bold is {bold}{f', {format_list(controls)} aside' if len(controls) else ''}."

    def _describe_images(self) -> Iterator[str]:
        if "validation" in set(self.metrics.split):
            yield "Scores are on validation images."
        is_synthetic = self.metrics.synthetic[self.metrics.severity > 0]
        if len(is_synthetic) and is_synthetic.all():
            subject = "images" if self.metrics.synthetic.all() else "corruptions"
            yield f"The {subject} are synthetic."


def _describe_bold(keys: list[str]) -> str:
    nouns = " and ".join(GROUP_NOUNS[key] for key in keys)
    return f"the best in each column{f', for each {nouns}' if keys else ''}"
