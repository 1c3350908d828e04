"""Labelled images outside a study: class directories, or a table of files and labels."""

import logging
import posixpath
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from weatherproof.data.decoding import is_image
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import Member, normalise_unicode
from weatherproof.data.sources.labels import LabelTables, get_set_name
from weatherproof.data.sources.layout import Layout, parse_condition
from weatherproof.data.sources.source import make_absolute_path
from weatherproof.data.sources.table import get_label_key
from weatherproof.deployment.images import (
    get_full_path,
    is_table,
    list_paths,
    list_tree,
    resolve_table_files,
    select_images,
)
from weatherproof.errors import UserError
from weatherproof.formatting import format_count, format_list

type Labelled = list[tuple[Member, str | None]]  # None where an image has no label

log = logging.getLogger(__name__)


def list_labelled_files(
    path: Path, classes: Sequence[str], split: str | None, columns: DatasetConfig
) -> tuple[list[Member], np.ndarray]:
    """Return the labelled images of `path`, and their (count,) indices into `classes`.

    Args:
        path: A directory or archive with class directories or a label table, or a table.
        classes: The model's class names.
        split: The set to read, such as `test-fog`, if `path` has several.
        columns: Its `file_column` and `label_column` name a table's columns.
    """
    (path,) = list_paths(path)
    if is_image(path.name) and path.is_file():
        raise UserError(f"{path} is one image. Name a directory of class directories, or a table.")
    indices = {get_label_key(name): index for index, name in enumerate(classes)}
    if is_table(path):
        entries = _select_set(path, _read_table(path, columns), split)
    else:
        members = list_tree(make_absolute_path(path))
        entries = _read_class_directories(select_images(path, members))
        has_table = any(member.path.lower().endswith(".csv") for member in members)
        has_classes = any(label and get_label_key(label) in indices for _, label in entries)
        is_flat = len({posixpath.dirname(file.path) for file, _ in entries}) == 1
        if not (has_classes or has_table or split) and (
            adjacent := _read_adjacent_tables(path, classes, columns)
        ):
            entries = adjacent
        elif is_flat and not (has_classes or has_table):
            raise UserError(
                f"{path} has no labels: its images are all in {entries[0][1]}/, which is not a "
                "class of the model. Move them to class directories, or name a table with the "
                "columns file and label."
            )
        elif has_table or split or columns.label_column or not has_classes:
            sets = _read_layout(members, classes, split, columns)
            entries = _select_set(path, sets, split) if sets or split else entries
    labels = {label: indices.get(get_label_key(label)) for _, label in entries if label}
    labels |= {name: index for index, name in enumerate(classes) if name in labels}
    if unknown := [repr(label) for label, index in labels.items() if index is None]:
        raise UserError(
            f"The model has no class {format_list(unknown, 5)}, which {path} has. Its classes are "
            f"{format_list(map(repr, classes), 10)}. Labels come from the names of the "
            "subdirectories, or from a table with the columns file and label."
        )
    if unlabelled := [file.path for file, label in entries if not label]:
        count = format_count(len(unlabelled), "image")
        log.warning("Skipped %s without a label: %s", count, format_list(unlabelled, 3))
    labelled = [(file, labels[label]) for file, label in entries if label]
    if not labelled:
        raise UserError(f"{path} has no labelled images.")
    return [file for file, _ in labelled], np.array([label for _, label in labelled])


def list_labelled_in_tables(path: Path, classes: Sequence[str]) -> list[str]:
    """Return the absolute paths of the images in the directory `path` that a study would label, if
    a label table is in it or beside it."""
    root, columns = make_absolute_path(path), DatasetConfig()
    entries = _read_adjacent_tables(root, classes, columns)
    if not entries and any(map(_is_label_table, root.iterdir())):
        sets = _label_sets(Layout(list_tree(root), [], columns), classes)
        entries = [*chain(*sets.values())]
    return [get_full_path(file, root) for file, label in entries if label]


def _is_label_table(path: Path) -> bool:
    """Whether `path` is named like labels.csv or train-fog.csv."""
    name = get_set_name(Member(path.name, str(path)))
    return (
        is_table(path) and not path.name.startswith(".") and bool(not name or parse_condition(name))
    )


def _read_adjacent_tables(path: Path, classes: Sequence[str], columns: DatasetConfig) -> Labelled:
    """If `path` is one set of a dataset that has label tables, read it as a study would. Such are
    `train-fog/` with `train-fog.csv`, and `Test/` with `Test.csv`."""
    path = make_absolute_path(path)
    if not (path.is_dir() and (condition := parse_condition(path.name))):
        return []
    if not any(map(_is_label_table, path.parent.iterdir())):
        return []
    layout = Layout(list_tree(path.parent), [condition.corruption], columns)
    return _label_sets(layout, classes).get(str(condition), [])


def _read_class_directories(images: list[Member]) -> Labelled:
    """Label each image with its directory below their common one, or else with that one."""
    directories = {posixpath.dirname(image.path) for image in images}
    root = posixpath.commonpath(directories)
    if len(directories) == 1:
        return [(image, posixpath.basename(root)) for image in images]
    parts = (image.path.removeprefix(f"{root}/").partition("/") for image in images)
    return [
        (image, name if slash else None)
        for image, (name, slash, _) in zip(images, parts, strict=True)
    ]


def _read_layout(
    members: list[Member], classes: Sequence[str], split: str | None, columns: DatasetConfig
) -> dict[str, Labelled]:
    """Return the labelled sets that a study would find among `members`, by name."""
    layout = Layout(members, [str(split).partition("-")[2]], columns)
    for note in layout.notes:
        log.warning("%s", note)
    if len(layout.sets) == 1 and layout.unused:
        log.warning("These directories are not used: %s", format_list(sorted(layout.unused), 5))
    return _label_sets(layout, classes)


def _label_sets(layout: Layout, classes: Sequence[str]) -> dict[str, Labelled]:
    """Return the sets that have labels. Among a site's training images, a subdirectory that is not
    a class, such as a date, is no label."""
    keys, sets = {*map(get_label_key, classes)}, dict[str, Labelled]()
    for condition, entries in layout.sets.items():
        is_site = condition.split == "train" and condition.corruption
        labelled: Labelled = []
        for label, _, file in entries:
            is_directory = is_site and f"/{label}/" in file.path
            is_unknown = is_directory and get_label_key(str(label)) not in keys
            labelled.append((file, None if is_unknown else label))
        if any(label for _, label in labelled):
            sets[str(condition)] = labelled
    return sets


def _read_table(path: Path, columns: DatasetConfig) -> dict[str, Labelled]:
    """Return the rows of the table at `path`, by the set that its split column names."""
    member = Member(normalise_unicode(str(path)), str(path))
    tables = LabelTables([member], columns)
    if member not in tables.tables:
        raise UserError(" ".join(tables.notes))
    for note in tables.notes:
        log.warning("%s", note)
    rows, sets = tables.tables[member].rows, dict[str, dict[Member, str]]()
    files = list(resolve_table_files(path, [row.file for row in rows]))
    for file, row in zip(files, rows, strict=True):
        labels = sets.setdefault(str(parse_condition(row.split) or row.split), {})
        if labels.setdefault(file, row.label) != row.label:
            raise UserError(f"{path}: {row.file} is both {labels[file]} and {row.label}.")
    return {name: [*labels.items()] for name, labels in sets.items()}


def _select_set(path: Path, sets: dict[str, Labelled], split: str | None) -> Labelled:
    if split is None and len(sets) <= 1:
        return next(iter(sets.values()), [])
    for name in (split, str(parse_condition(str(split)))):
        if name in sets:
            return sets[name]
    if not (names := sorted(filter(None, sets))):
        raise UserError(f"{path} is not divided into sets, so it has no {split}.")
    raise UserError(
        f"{path} has the labelled sets {format_list(names, 10)}"
        f"{f', but not {split}' if split else ''}. Name one of them with --split."
    )
