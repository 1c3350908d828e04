"""Assigning a user's files to sets, by the names of their directories and label tables."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from weatherproof.data.decoding import is_image
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.file_tree import TAR_SUFFIXES, Member
from weatherproof.data.sources.labels import LabelTables, get_set_name
from weatherproof.data.sources.path_resolver import PathResolver
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.schema.conditions import SEVERITIES, SITE, SYNTHETIC_CORRUPTIONS, Condition

UNSPLIT = Condition("")  # no split in the path, as in `snow/5/`
SEVERITY_NAMES = {str(severity) for severity in SEVERITIES}
_SET_NAME = re.compile(
    r"(?:(train|test)(?:ing)?|val|valid|validation)"
    r"(?:-?(?:set|data|dataset|images)|-((.+?)(?:-0?([1-5]))?))?"
)
_SCORED_SET_NAME = re.compile(r"(test(ing)?|val|valid|validation)\d*", re.IGNORECASE)
_DATA_SUFFIXES = (".zip", ".csv", ".tsv", ".jsonl", ".xls", ".xlsx", ".ods", *TAR_SUFFIXES)


class Entry(NamedTuple):
    label: str | None
    name: str
    file: Member


class SetLocation(NamedTuple):
    condition: Condition
    directory: str  # or table


def parse_condition(name: str, requested: Collection[str] = ()) -> Condition | None:
    """Parse a set name. The 2 of `test-camera-2` is a severity unless camera-2 is requested."""
    if not (match := _SET_NAME.fullmatch(_hyphenate_name(name))):
        return None
    split, full_name, corruption, severity = match.groups()
    if full_name in requested:
        corruption, severity = full_name, None
    return Condition(
        split or "validation", corruption or "", int(severity or SITE * bool(corruption))
    )


class Layout:
    """Every image is in `sets`, under a directory in `unused`, or reported in `notes`."""

    def __init__(
        self, members: Sequence[Member], requested: Collection[str], dataset: DatasetConfig
    ) -> None:
        self.requested = requested  # the corruptions of the study
        self.sets: dict[Condition, list[Entry]] = {}
        self.directories: dict[Condition, str] = {}
        self.label_sources: dict[Condition, str] = {}  # table and column, for the user
        self.unused: set[str] = set()
        self.notes: list[str] = []
        self.children: dict[str, set[str]] = defaultdict(set)
        for directory in {_get_dirname(member) for member in members}:
            parts = directory.split("/")[:-1]
            for depth in range(1, len(parts)):
                self.children["/".join(parts[:depth]) + "/"].add(parts[depth])
        images = [member for member in members if is_image(member.path)]
        self.root, self.is_split = self._find_root(images)
        self.get_location = cache(self._locate_directory)
        tables = self._choose_tables(members, images, dataset)
        labels = LabelTables(tables, dataset)
        rows = list(self._resolve_rows(labels, images))
        if self._tables_mirror_directories(rows):
            rows, self.label_sources = [], {}
        self.notes += labels.notes
        root_images = self._assign_images(images, rows)
        others = [
            member for member in members if not is_image(member.path) and member not in tables
        ]
        self._report_skipped_files(root_images, others)

    def format_path(self, condition: Condition) -> str:
        return self.directories[condition].removeprefix(self.root) or "./"

    def check_classes_unambiguous(self) -> None:
        """Raise UserError if a top-level directory name could be a class, a split or a site."""
        if self.directories.get(UNSPLIT) != self.root:
            return
        labels = sorted({str(entry.label) for entry in self.sets[UNSPLIT]})
        ambiguous = [
            label
            for label in labels
            if _hyphenate_name(label) in self.requested or _SCORED_SET_NAME.fullmatch(label)
        ]
        for c, entries in self.sets.items():
            is_known = c.corruption in (*self.requested, *SYNTHETIC_CORRUPTIONS)
            if c.severity == SITE and not (is_known or any(entry.label for entry in entries)):
                ambiguous.append(self.format_path(c)[:-1])
        if ambiguous:
            raise UserError(
                f"{self.root}{ambiguous[0]}/ may be a class or a set of images. Put the class "
                "directories under train/, and a site's images beside it, as in train-fog/."
            )

    def _find_root(self, images: Sequence[Member]) -> tuple[str, bool]:
        """Return the dataset root below any wrappers, and whether it has two clean splits."""
        ranked = []
        for directory, names in self.children.items():
            set_conditions = {name: c for name in names if (c := parse_condition(name))}
            clean = {c.split for c in set_conditions.values() if not c.corruption}
            paired = "train" in clean and len(clean) > 1
            if paired or any(
                c.corruption or f"{directory}{name}/" in self.children
                for name, c in set_conditions.items()
            ):
                ranked.append((not paired, directory.count("/"), directory))
        if not (ranked := sorted(ranked)):
            return posixpath.commonpath([*map(_get_dirname, images)] or [""]) + "/", False
        if len(ranked) > 1 and ranked[0][:2] == ranked[1][:2]:
            raise UserError(f"Both {ranked[0][2]} and {ranked[1][2]} hold a dataset. Name one.")
        return ranked[0][2], not ranked[0][0]

    def _locate_directory(self, directory: str) -> SetLocation | None:
        """Return the set that contains `directory`, if any."""
        if not directory.startswith(self.root) or directory == self.root:
            return None
        parts = directory.removeprefix(self.root).split("/")[:-1]
        set_directory = f"{self.root}{parts[0]}/"
        if condition := parse_condition(parts[0], self.requested):
            if condition.severity == SITE and self._has_severity_directories(set_directory):
                severity = [*parts, ""][1]
                location = SetLocation(
                    condition._replace(severity=int(severity or 0)), f"{set_directory}{severity}/"
                )
                return location if severity else None
            is_class = not (condition.corruption or self.is_split or set_directory in self.children)
            if len(parts) > 1 and self.children[set_directory] in ({parts[0]}, {"images"}):
                set_directory += f"{parts[1]}/"  # a wrapper around the class directories
            return None if is_class else SetLocation(condition, set_directory)
        if len(parts) > 2 and parts[-2] in SEVERITY_NAMES and "train" not in parts[0].lower():
            condition = Condition("", _hyphenate_name(parts[-3]), int(parts[-2]))
            return SetLocation(condition, directory.removesuffix(f"{parts[-1]}/"))
        return None

    def _is_clean(self, image: Member) -> bool:
        location = self.get_location(_get_dirname(image))
        return not (location and location.condition.corruption)

    def _has_severity_directories(self, directory: str) -> bool:
        """Distinguish `test-rain/5/<class>/` from a site whose classes are numbered."""
        if not (names := self.children.get(directory)) or not names <= SEVERITY_NAMES:
            return False
        siblings = self.children[self.root]
        clean = (child for child in siblings if (c := parse_condition(child)) and not c.corruption)
        classes = siblings.union(
            *(self.children.get(f"{self.root}{child}/", ()) for child in clean)
        )
        inner = {child for name in names for child in self.children.get(f"{directory}{name}/", ())}
        return bool(inner) and (inner <= classes or not names <= classes)

    def _choose_tables(
        self, members: Sequence[Member], images: Sequence[Member], dataset: DatasetConfig
    ) -> list[Member]:
        """Return the tables that are named as labels. Without any, return all tables if nothing
        else could label the images, or if `dataset.label_column` is set."""
        tables = [member for member in members if member.path.lower().endswith(".csv")]
        named = [
            table for table in tables if not (name := get_set_name(table)) or parse_condition(name)
        ]
        clean = {_get_dirname(image) for image in images if self._is_clean(image)}
        return named or (tables if len(clean) == 1 or dataset.label_column else [])

    def _resolve_rows(
        self, labels: LabelTables, images: Sequence[Member]
    ) -> Iterator[tuple[SetLocation, Entry]]:
        resolve_path = PathResolver(images if labels.tables else [], self._is_clean)
        set_paths = {
            location.condition: location.directory
            for image in images
            if (location := self.get_location(_get_dirname(image)))
        }
        for table, contents in labels.tables.items():
            missing, table_set = [], self.get_location(_get_dirname(table))
            assignments: dict[str, tuple[str, Condition]] = {}
            source = f"{table.path.removeprefix(self.root)} (column: {contents.label_column})"
            for row in contents.rows:
                stated = parse_condition(row.split or get_set_name(table), self.requested)
                if row.split and not stated:
                    raise UserError(f"{table.path}: {row.split!r} is not train, val or test.")
                scope = table_set.directory if table_set else set_paths.get(stated or UNSPLIT, "")
                if not (file := resolve_path(table, row.file, scope)):
                    missing.append(row.file)
                    continue
                condition = self._get_condition(table, file, stated)
                if (previous := assignments.get(file.path)) is None:
                    assignments[file.path] = row.label, condition
                    self.label_sources[condition] = source
                    name = f"{row.label}/{posixpath.basename(file.path).rpartition('.')[0]}"
                    yield SetLocation(condition, table.path), Entry(row.label, name, file)
                elif previous != (row.label, condition):
                    first, second = (previous[0], row.label)
                    if first == second:
                        first, second = f"in {previous[1]}", f"in {condition}"
                    raise UserError(f"{table.path}: {row.file} is both {first} and {second}.")
            if missing:
                raise UserError(
                    f"{table.path} lists images that do not exist: {format_list(missing, 3)}."
                )

    def _get_condition(self, table: Member, image: Member, stated: Condition | None) -> Condition:
        """A table's set overrides the directory's, unless a corrupted image would become clean."""
        location = self.get_location(_get_dirname(image))
        actual = location.condition if location else UNSPLIT
        if stated and not stated.corruption and actual.corruption in {*self.requested} - {""}:
            expected = actual._replace(split=stated.split)
            raise UserError(
                f"{table.path} assigns {image.path} to the clean set {stated}. Write "
                f"{expected} in its split column, or list the image in {expected}.csv."
            )
        return stated or actual

    def _tables_mirror_directories(self, rows: list[tuple[SetLocation, Entry]]) -> bool:
        """Whether the tables only rename the class directories, for example to numbers."""
        pairs = set()
        clean = (x for x in self.children if self._is_clean(Member(x, x)))
        classes = {name for directory in clean for name in self.children[directory]}
        for stated, entry in rows:
            location = self.get_location(_get_dirname(entry.file))
            if not location or location.condition != stated.condition:
                return False
            directory, condition = _make_entry(entry.file, location).label, location.condition
            if condition.split == "train" and condition.corruption and directory not in classes:
                return False  # a site's subdirectory, such as a date
            pairs.add((directory, entry.label))
        directories, labels = ({pair[side] for pair in pairs} for side in (0, 1))
        return None not in directories and len(pairs) == len(directories) == len(labels)

    def _assign_images(
        self, images: Sequence[Member], rows: list[tuple[SetLocation, Entry]]
    ) -> list[Member]:
        """Fill `sets` and `unused`. Return the unassigned images in the root directory."""
        for location, entry in rows:
            self._get_entries(location).append(entry)
        in_tables = {entry.file.path: location.condition.corruption for location, entry in rows}
        table_conditions = {c for c in self.sets if c.split != "train" or not c.corruption}
        labelled = {_get_dirname(entry.file) for _, entry in rows}
        unassigned = []
        for image in images:
            actual = self.get_location(_get_dirname(image))
            stated = in_tables.get(image.path)
            if stated is not None and (not actual or actual.condition.corruption == stated):
                continue
            if actual and actual.condition not in table_conditions:
                if actual.condition in self.sets and rows:  # a table labels some of them
                    self.directories[actual.condition] = actual.directory
                self._get_entries(actual).append(_make_entry(image, actual))
            else:
                unassigned.append(image)
        unlisted = [image.path for image in unassigned if _get_dirname(image) in labelled]
        if unlisted:
            self.notes.append(
                f"No table labels these images, which are not used: {format_list(unlisted, 3)}."
            )
        unassigned = [image for image in unassigned if _get_dirname(image) not in labelled]
        if all(condition.corruption for condition in self.sets):
            unassigned = self._assign_class_directories(unassigned)
        classes = {entry.label for entries in self.sets.values() for entry in entries}
        for directory in {*map(_get_dirname, unassigned)} - {self.root}:
            parts = directory.removeprefix(self.root).split("/")[:-1][:2]
            self.unused.add(
                ("/".join(part for part in parts if part not in classes) or parts[0]) + "/"
            )
        return [image for image in unassigned if _get_dirname(image) == self.root]

    def _assign_class_directories(self, images: list[Member]) -> list[Member]:
        """Without a clean split, directories are classes. Return the images outside them."""
        paths = map(_get_dirname, images)
        inside = {path for path in paths if path.startswith(self.root) and path != self.root}
        parents = sorted({*map(_get_parent, inside)})
        if len(parents) > 1:
            raise UserError(
                f"Both {parents[0]} and {parents[1]} contain image directories. Put the class "
                "directories under train/, or under test/ if nothing is to be trained."
            )
        for image in (image for image in images if _get_dirname(image) in inside):
            location = SetLocation(UNSPLIT, parents[0])
            self._get_entries(location).append(_make_entry(image, location))
        return [image for image in images if _get_dirname(image) not in inside]

    def _get_entries(self, location: SetLocation) -> list[Entry]:
        first = self.directories.setdefault(location.condition, location.directory)
        if first != location.directory:
            name = location.condition._replace(split=location.condition.split or "test")
            description = name if location.condition != UNSPLIT else "labels"
            raise UserError(
                f"Both {first} and {location.directory} hold {description}. Keep one of them."
            )
        return self.sets.setdefault(location.condition, [])

    def _report_skipped_files(self, root_images: list[Member], others: list[Member]) -> None:
        """Add a note that lists the skipped files that may have been intended as data."""
        skipped = [image.path for image in root_images]
        for member in others:
            name = posixpath.basename(member.path).lower()
            location = self.get_location(_get_dirname(member))
            if (
                location
                and location.condition not in self.sets
                and self.root == _get_parent(location.directory)
            ):
                self._get_entries(location)  # register the set as empty
            in_class = _get_parent(_get_dirname(member)) == self.directories.get(UNSPLIT)
            is_data = location or in_class or name.endswith(_DATA_SUFFIXES)
            if is_data and name not in ("", "thumbs.db", "desktop.ini"):
                skipped.append(member.path)
        if skipped:
            self.notes.append(f"These files are skipped: {format_list(skipped, 3)}.")


def _make_entry(image: Member, location: SetLocation) -> Entry:
    inside = image.path.removeprefix(location.directory)
    label, slash, _ = inside.partition("/")
    return Entry(label if slash else None, inside.rpartition(".")[0], image)


def _get_dirname(member: Member) -> str:
    return member.path.rpartition("/")[0] + "/"


def _get_parent(directory: str) -> str:
    return posixpath.dirname(directory[:-1]) + "/"


def _hyphenate_name(name: str) -> str:
    return re.sub("[_ ]", "-", name.lower())
