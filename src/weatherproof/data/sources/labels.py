"""Choosing the label tables of a user's dataset, and reconciling their labels."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import Member
from weatherproof.data.sources.table import (
    MISSING_LABELS,
    Table,
    has_label_name,
    map_spellings,
    read_table,
)
from weatherproof.errors import UserError
from weatherproof.formatting import format_list

_TABLE_WORDS = re.compile(r"[-_ ]?(labels?|annotations?|metadata)[-_ ]?|^_classes$")
MIN_MEDIAN_CLASS_SIZE = 5  # above which a class of one image is reported as a possible typo


def get_set_name(table: Member) -> str:
    """Return what a table's name has besides words such as `labels`: `test` in test_labels.csv."""
    return _TABLE_WORDS.sub("", posixpath.basename(table.path)[:-4].lower())


class LabelTables:
    """`tables` has those of `members` that hold labels, with one spelling for each class and
    without unlabelled rows. `notes` reports all that was skipped or changed."""

    def __init__(self, members: Sequence[Member], dataset: DatasetConfig) -> None:
        tables = {member: read_table(member, dataset) for member in members}
        self.notes = [_explain_unused(*item) for item in tables.items() if not item[1].label_column]
        if dataset.label_column and not any(
            table.has_requested_column for table in tables.values()
        ):
            headings = [heading for table in tables.values() for heading in table.headings]
            raise UserError(
                f"dataset.label_column: no table has a file column and {dataset.label_column!r}. "
                + (f"The columns are {format_list(headings, 10)}. " if headings else "")
                + " ".join(self.notes)
            )
        missing_labels = (
            MISSING_LABELS if dataset.missing_labels is None else dataset.missing_labels
        )
        labels = [row.label for table in tables.values() for row in table.rows]
        spellings = map_spellings(labels, missing_labels)
        self.tables: dict[Member, Table] = {}
        for member, table in tables.items():
            if table.label_column:
                rows = [row._replace(label=spellings[row.label]) for row in table.rows]
                self.tables[member] = table._replace(rows=[row for row in rows if row.label])
                self.notes += _describe_changes(member, table, spellings)
        class_sizes = Counter(row.label for table in self.tables.values() for row in table.rows)
        singletons = [repr(name) for name, size in class_sizes.items() if size == 1]
        if singletons and median(class_sizes.values()) >= MIN_MEDIAN_CLASS_SIZE:
            paths = [member.path for member in self.tables]
            self.notes.append(
                f"These classes have only one row in {format_list(paths, 3)}, "
                f"and may be typos: {format_list(singletons, 10)}."
            )


def _explain_unused(member: Member, table: Table) -> str:
    """Return a note, or raise UserError if the table is evidently intended to hold labels."""
    if not table.has_file_column:
        return (
            f"{member.path} is not used, since it has no header with a file column such as file or "
            "image. dataset.file_column names another."
        )
    headings = [heading for heading in table.headings if heading]
    message = (
        f"{member.path} has no label column among {format_list(headings, 10)}. To use one of them "
        "as the label, name it in dataset.label_column."
    )
    is_metadata = "metadata" in posixpath.basename(member.path).lower()
    if has_label_name(member) or (len(headings) == 2 and not is_metadata):
        raise UserError(f"{message} If it holds no labels, move it out of the dataset.")
    return message


def _describe_changes(member: Member, table: Table, spellings: dict[str, str]) -> Iterator[str]:
    if not any(row.label for row in table.rows):
        yield f"{member.path} is not used, since its column {table.label_column} has no labels."
    changed = sorted({row.label for row in table.rows if spellings[row.label] != row.label})
    if markers := [repr(label) for label in changed if not spellings[label]]:
        yield (
            f"In {member.path}, rows with {format_list(markers, 10)} have no label. "
            "dataset.missing_labels lists such values; set it to [] if these are classes."
        )
    if merged := [f"{label!r} as {spellings[label]!r}" for label in changed if spellings[label]]:
        changes = format_list(merged, 10)
        yield f"In {member.path}, these labels are read as another spelling: {changes}."
