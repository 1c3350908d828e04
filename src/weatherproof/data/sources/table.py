"""Labels from a CSV file, whose rows each name an image and its class."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import Member, normalise_unicode
from weatherproof.errors import UserError
from weatherproof.formatting import format_list

# Headings, by preference, without their case, spaces and underscores.
FILE_HEADINGS = (
    *("(file|image|img|photo)?path", "file(name)?", "(image|img|photo)(file)?(name|id|url)?"),
    *(".*path", "id(code)?"),
)
LABEL_HEADINGS = (
    "label",
    "class",
    "classname",
    "classid",
    "category",
    "labels",
    "target",
    "choice",
)
OTHER_SPLIT_HEADINGS = ("set", "subset", "partition", "usage", "dataset", "phase", "stage")
MISSING_LABELS = (
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "?", "-"),
    *("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"),
)
DELIMITERS = ",;\t|"
MAX_PREAMBLE_LINES = 20  # titles, comments or Excel's `sep=;` above the header
ROBOFLOW_TABLE = "_classes.csv"
_SPLIT_NAME = re.compile("train(ing)?|test(ing)?|val(id|idation)?", re.IGNORECASE)
_BINARY = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Row(NamedTuple):
    file: str
    label: str  # empty if there is none
    split: str


class Table(NamedTuple):
    headings: list[str]
    rows: list[Row]  # empty without a file column and a label column
    has_file_column: bool = False
    label_column: str | None = None  # a heading, or "one-hot"
    has_requested_column: bool = False  # that is `dataset.label_column`


def read_table(member: Member, dataset: DatasetConfig) -> Table:
    """Read a CSV file. `dataset` may name its columns, which are otherwise found by heading."""
    headings, records = _read_records(member, dataset.file_column)
    if (file := _find_column(headings, FILE_HEADINGS, dataset.file_column)) is None:
        return Table(headings, [])
    padded_rows = [cells + [""] * len(headings) for cells in records.values()]
    columns = [[cells[index] for cells in padded_rows] for index in range(len(headings))]
    split = _find_split_column(headings, columns)
    other_columns = [
        index for index, heading in enumerate(headings) if heading and index not in (file, split)
    ]
    label = _find_column(headings, LABEL_HEADINGS, dataset.label_column)
    is_roboflow = member.path.endswith(f"/{ROBOFLOW_TABLE}")
    is_binary = all(cell.lower() in _BINARY for index in other_columns for cell in columns[index])
    may_be_one_hot = label is None and len(other_columns) > 1 and has_label_name(member)
    if is_binary and (is_roboflow or may_be_one_hot):
        class_names = {index: headings[index] for index in other_columns}
        labels = [_decode_one_hot(member, *record, class_names) for record in records.items()]
        label_column = "one-hot"
    elif label is None:
        return Table(headings, [], has_file_column=True)
    else:
        labels, label_column = columns[label], headings[label]
    _check_field_counts(member, headings, records)
    for heading in (headings[index] for index in (file, label, split) if index is not None):
        if [*map(_normalise_heading, headings)].count(_normalise_heading(heading)) > 1:
            raise UserError(f"{member.path} has two columns named {heading!r}.")
    splits = [""] * len(records) if split is None else columns[split]
    rows = [*map(Row, columns[file], labels, splits)]
    for line_number, row in zip(records, rows, strict=True):
        if row.label.startswith(('{"', "[{")) or (row.label and not row.file):
            problem = f"has {row.label}, which is not one class" if row.file else "names no file"
            raise UserError(f"{member.path}: line {line_number} {problem}.")
    is_requested = _find_column(headings, [], dataset.label_column) is not None
    return Table(headings, rows, True, label_column, is_requested)


def read_file_column(member: Member) -> list[str]:
    """Return the files that a table lists. It needs no other column."""
    headings, records = _read_records(member, None, min_column_count=1)
    if (index := _find_column(headings, FILE_HEADINGS, None)) is None:
        raise UserError(f"{member.path} has no header with a file column, such as file or image.")
    _check_field_counts(member, headings, records)
    return [cells[index] for cells in records.values() if any(cells[index : index + 1])]


def has_label_name(member: Member) -> bool:
    """Whether a table's name states that it holds labels."""
    return bool(re.search("label|truth", member.path.rpartition("/")[2], re.IGNORECASE))


def get_label_key(label: str) -> str:
    """Return one key for the spellings of a class that spreadsheets produce: 1, 01 and 1.0, or
    names that differ in whitespace or invisible characters."""
    visible = "".join(
        char for char in label if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf")
    )
    key = " ".join(visible.split())
    return str(int(number[1])) if (number := re.fullmatch(r"(-?\d+)(\.0+)?", key)) else key


def map_spellings(labels: Iterable[str], missing_labels: Collection[str]) -> dict[str, str]:
    """Map each label to the most frequent spelling of its class, or to "" if it is missing."""
    spellings = defaultdict(list)
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        spellings[get_label_key(label)].append(label)
    missing_keys = {"", *map(get_label_key, missing_labels)}
    return {
        label: "" if key in missing_keys else group[0]
        for key, group in spellings.items()
        for label in group
    }


def _read_records(
    member: Member, file_column: str | None, min_column_count: int = 2
) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header, which is the first line with a file column, and the rows by line."""
    try:
        stream = io.StringIO(normalise_unicode(member.read().decode("utf-8-sig")), newline="")
    except UnicodeDecodeError as error:
        raise UserError(f"{member.path} is not UTF-8. In Excel, save it as CSV UTF-8.") from error
    line_count = 0
    try:
        for line_count, line in enumerate(islice(stream, MAX_PREAMBLE_LINES), 1):  # noqa: B007
            delimiter = max(DELIMITERS, key=line.count)
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            headings = [cell.strip() for cell in cells]
            if (
                sum(map(bool, headings)) >= min_column_count
                and _find_column(headings, FILE_HEADINGS, file_column) is not None
            ):
                break
        else:
            return [], {}
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
        records = {}
        for cells in reader:
            # Concatenated tables repeat the header, and Excel's byte order mark.
            cells = [cell.lstrip("\ufeff").strip() for cell in cells]
            if any(cells) and cells != headings:
                records[line_count + reader.line_num] = cells
    except csv.Error as error:
        raise UserError(f"Cannot read {member.path}: {error}. Check its quotes.") from error
    return headings, records


def _check_field_counts(member: Member, headings: list[str], records: dict[int, list[str]]) -> None:
    """Reject rows with extra fields or another delimiter. One may end every row, or the header."""
    named_count = max(index for index, heading in enumerate(headings) if heading) + 1
    field_count = max(len(headings), min(map(len, records.values()), default=0))
    for line_number, cells in records.items():
        split_count = max(map(cells[0].count, DELIMITERS)) + 1
        if len(cells) < named_count <= split_count:
            raise UserError(
                f"{member.path}: line {line_number} has another delimiter than the header. Use "
                "the same one in all rows."
            )
        if len(cells) > field_count or any(cells[named_count:]):
            raise UserError(
                f"{member.path}: line {line_number} has {len(cells)} fields, but the header names "
                f"{named_count}. Put double quotes around each value that contains the delimiter."
            )


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _find_column(headings: list[str], patterns: Sequence[str], name: str | None) -> int | None:
    """Return the index of the column `name` or, without one, of the first pattern match."""
    keys = [*map(_normalise_heading, headings)]
    patterns = [re.escape(_normalise_heading(name)), *patterns] if name else patterns
    return next(
        (i for pattern in patterns for i, key in enumerate(keys) if re.fullmatch(pattern, key)),
        None,
    )


def _find_split_column(headings: list[str], columns: list[list[str]]) -> int | None:
    """A column that is not headed `split` counts only if all its values name splits."""
    if (split := _find_column(headings, ["split"], None)) is not None:
        return split
    for index, heading in enumerate(map(_normalise_heading, headings)):
        if heading in OTHER_SPLIT_HEADINGS and all(map(_SPLIT_NAME.fullmatch, columns[index])):
            return index
    return None


def _decode_one_hot(
    member: Member, line_number: int, cells: list[str], class_names: dict[int, str]
) -> str:
    """Roboflow marks an image that has no class in a column `Unlabeled`."""
    positive = [name for index, name in class_names.items() if _BINARY[cells[index].lower()]]
    if len(positive) > 1:
        raise UserError(
            f"{member.path}: line {line_number} has the classes {format_list(positive)}, but an "
            "image must have one. If a single column holds the labels, name it in "
            "dataset.label_column."
        )
    return "".join(name for name in positive if name != "Unlabeled")
