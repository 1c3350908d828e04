"""Write and read a study's `tables/` directory."""

from pathlib import Path

import pandas as pd

from weatherproof.analysis import sweeps
from weatherproof.analysis.collect import INTERNAL_COLUMNS
from weatherproof.runtime.files import write_text
from weatherproof.runtime.spreadsheet import escape_formula, unescape_formula
from weatherproof.schema.conditions import SITE

# Read as text whatever they look like: a class may be called 007 or NA.
TEXT_COLUMNS = (
    *("classifier", "method", "variation", "train_corruption", "train_severity", "corruption"),
    *("variant", "class", "test_image", "train_image", "identity", "recipe", "flag", "origin"),
    *("question", "text", "swept", "test_set", "train_set", "description", "warning"),
    *("predicted", "name", "display_name", "adaptation"),
)
INTEGER_COLUMNS = ["seed", "seeds", "severity", "images", "corruptions", "epoch", "bin", "threads"]


def write_tables(output_directory: Path, tables: dict[str, pd.DataFrame], notes: list[str]) -> None:
    """Write each table as CSV, and `notes` to notes.txt."""
    for name, table in tables.items():
        cells = {
            key: table[key].map(escape_formula, na_action="ignore")
            for key in TEXT_COLUMNS
            if key in table
        }
        if "severity" in table:
            cells["severity"] = table.severity.mask(table.severity == SITE)
        published = table.assign(**cells).drop(columns=INTERNAL_COLUMNS, errors="ignore")
        write_text(
            output_directory / f"{name}.csv", published.to_csv(index=False, float_format="%.10g")
        )
    write_text(output_directory / "notes.txt", "".join(f"{note}\n" for note in notes))


def simplify_table(table: pd.DataFrame) -> pd.DataFrame:
    """Drop redundant columns."""
    redundant = ["adaptation"] if set(table.get("adaptation", [])) == {"none"} else []
    if "with_images_low" in table:
        redundant += ["severity", "with_images_low", "with_images_high"]
    return table.drop(columns=["method", "seeds", "reference", *redundant], errors="ignore")


def read_tables(directory: Path) -> dict[str, pd.DataFrame]:
    """Return the CSV tables in `directory` by name, with their column types restored."""
    return {path.stem: _read_table(path) for path in sorted(directory.glob("[!.]*.csv"))}


def _read_table(path: Path) -> pd.DataFrame:
    header = pd.read_csv(path, nrows=0)
    swept = sweeps.get_swept_settings(header) if "best_value" in header else []
    text_columns = [column for column in (*TEXT_COLUMNS, *swept) if column in header]
    converters = dict.fromkeys(text_columns, unescape_formula)
    table = pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""])
    if "severity" in table and path.stem != "paper":  # whose MRR has the severity "all"
        table["severity"] = table.severity.fillna(SITE).astype(int)
    table[text_columns] = table[text_columns].astype(object).fillna("").astype(str)
    # Floats that are integral.
    float_columns = table.select_dtypes(int).columns.difference(INTEGER_COLUMNS)
    return table.astype(dict.fromkeys(float_columns, float))
