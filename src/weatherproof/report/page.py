"""Render the report's templates. Images are embedded, so the page works offline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import yaml

from weatherproof.analysis import label_free, paper, sweeps
from weatherproof.analysis.cell_formatting import format_cells, get_best_mask, get_numeric_mask
from weatherproof.analysis.collect import read_variation_rows
from weatherproof.analysis.display_names import DisplayNames
from weatherproof.analysis.embedding import encode_data_uri
from weatherproof.analysis.naming import format_severities, slugify
from weatherproof.analysis.row_filters import (
    select_common_corruptions,
    select_graded,
    select_matched_corruption,
)
from weatherproof.analysis.tables import read_tables, simplify_table
from weatherproof.formatting import format_count
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.plan.labels import Labels
from weatherproof.pipeline.stages import ReportSettings
from weatherproof.report import glossary, views

MIN_Z_RESPONSE = 1.0  # grey levels
MIN_JUDGE_RATIO = 0.5
PROVENANCE_COLUMNS = ["code_version", "hardware", "threads", "precision", "compiled", "torch"]


def render_study_page(page: Job[ReportSettings], directory: Path) -> str:
    """Return the report's HTML, from the `tables/` and `figures/` in `directory`."""
    tables, config = read_tables(directory / "tables"), page.settings.config
    swept = sweeps.get_swept_settings(tables["sweep"]) if "sweep" in tables else []
    names, verdicts = DisplayNames(tables), list(sweeps.describe_best_values(tables))
    tables = names.apply(tables)
    (summary,) = map(page.read_record, page.inputs["tables"])
    # The URL may hold a password.
    public_settings = config.model_dump(exclude={"compute": True, "dataset": {"url"}})
    common = select_common_corruptions(select_graded(select_matched_corruption(tables["metrics"])))
    methods = tables["runs"][["variant", "method"]].drop_duplicates()
    tables |= {
        name: tables[name].merge(methods) for name in ("mce", "table3-mrr") if name in tables
    }
    return _render_template(
        "report.html",
        page,
        names,
        tables=tables,
        figures={path.stem: _embed_png(path) for path in directory.glob("figures/[!.]*.png")},
        **{key: summary[key] for key in ("faults", "limits")},
        mistakes={names.label_corruptions(key): item for key, item in summary["mistakes"].items()},
        views=views,
        max_overturned=label_free.MAX_OVERTURNED,
        trains="training" in tables,
        severities=sorted({*select_graded(tables["metrics"]).severity} - {0}),
        common_corruptions=list(common.corruption.unique()),
        is_paper_study=paper.is_paper_study(config),
        departures=list(paper.list_departures(config)),
        verdicts=verdicts,
        swept=swept,
        numbered_variants=[
            run.variant
            for run in tables["runs"].itertuples()
            if run.train_severity and run.train_severity in run.variant
        ],
        terms=list(glossary.list_terms(config, Labels(config, swept))),
        provenance=tables["runs"].groupby(PROVENANCE_COLUMNS).size().rename("runs").reset_index(),
        settings=yaml.safe_dump(
            public_settings, sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
    )


def render_variations_page(preview: Job[ReportSettings]) -> str:
    return _render_template("variations.html", preview, DisplayNames({}))


def list_concerns(diagnostics: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each suspect value in a variation model's `diagnostics`."""
    if warning := diagnostics.get("warning"):
        yield warning
    reference_accuracy = diagnostics["judge_on_corrupted"] or diagnostics["judge_on_clean"]
    if diagnostics["judge_on_generated"] < MIN_JUDGE_RATIO * reference_accuracy:
        yield (
            "It may not preserve labels: the judge fails on far more generated images than others."
        )
    if diagnostics["z_response"] < MIN_Z_RESPONSE:
        yield "It hardly responds to z, so a search over z has little to find."
    if diagnostics["distance_generated"] >= diagnostics["distance_clean"]:
        yield "Its images are no nearer the corrupted ones than the clean images are."


def _render_template(
    template: str, publication: Job[ReportSettings], names: DisplayNames, **values: Any
) -> str:
    def format_labelled_cells(table: pd.DataFrame) -> pd.DataFrame:
        cells = format_cells(table).replace({"Adaptation": {"none": names.unadapted}})
        return cells.rename(columns={"none": names.unadapted})

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        format_cells=format_labelled_cells,
        mark_best_values=sweeps.mark_best_values,
        get_best_mask=get_best_mask,
        get_numeric_mask=get_numeric_mask,
        simplify_table=simplify_table,
        slugify=slugify,
        format_count=format_count,
        format_severities=format_severities,
    )
    models = [
        {
            **row,
            "variation": names.get_label("variation", row["variation"]),
            "train_corruption": names.label_corruptions(row["train_corruption"], "+"),
            "sheet": _embed_png(publication.study_directory / row["diagnostics"] / "samples.png"),
            "concerns": list(list_concerns(row)),
        }
        for row in read_variation_rows(publication)
    ]
    common = {"config": publication.settings.config, "published": publication.settings.published}
    return environment.get_template(template).render(models=models, names=names, **common, **values)


def _embed_png(png: Path) -> str:
    return encode_data_uri(png.read_bytes())
