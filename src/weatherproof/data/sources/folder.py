"""A user-defined dataset: assigning its sets to conditions, and deriving its classes."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from weatherproof.data.image_set import UNLABELLED, find_name_matches
from weatherproof.data.sources.file_tree import (
    Member,
    PathFilter,
    get_natural_sort_key,
    list_members,
)
from weatherproof.data.sources.layout import UNSPLIT, Entry, Layout
from weatherproof.data.sources.listing import Listing, Sample
from weatherproof.data.sources.naming import decide_pairing, make_names_unique
from weatherproof.data.sources.source import Source
from weatherproof.data.sources.table import get_label_key
from weatherproof.data.split import DEFAULT_VALIDATION_FRACTION, get_holdout_mask
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.schema.conditions import SITE, TEST, TRAIN, VALIDATION, Condition
from weatherproof.schema.jobs import DataSettings

DEFAULT_TEST_FRACTION = 0.2  # under `dataset.test: auto`


class FolderSource(Source):
    corruptions, fit = None, "crop"

    def list_config_errors(self) -> Iterator[str]:
        yield from super().list_config_errors()
        if self.path.suffix.lower() == ".csv":
            yield "dataset.path: is a table. Name the directory that has the table and the images."

    def get_path_filter(self, conditions: Collection[Condition]) -> PathFilter:
        return lambda path: not path.lower().endswith(".zip")

    def list_job_images(self, settings: DataSettings) -> Listing:
        return self.list_images({settings.condition}, settings.test or 0)

    def list_images(
        self, conditions: Collection[Condition], test_fraction: float | None = None
    ) -> Listing:
        """`test_fraction` is the fraction that planning chose, or None while planning."""
        is_planning = test_fraction is None
        files = list(list_members(self.path, self.get_path_filter(conditions)))
        layout = Layout(files, {c.corruption for c in conditions}, self.dataset)
        if not any(layout.sets.values()):
            raise UserError(
                f"{self.path} has no class directories of images, nor a table with the columns "
                f"file and label. {' '.join(layout.notes)}"
            )
        if is_planning:
            layout.check_classes_unambiguous()
        if test_fraction is None and self.dataset.test != "auto":
            test_fraction = float(self.dataset.test) * (TRAIN in conditions)
        origins = _assign_sets(layout, conditions, bool(test_fraction))
        if test_fraction is None:
            test_fraction = DEFAULT_TEST_FRACTION * _lacks_test_images(origins, conditions)
        if test_fraction and TEST in origins:
            raise UserError(
                f"dataset.test: {layout.directories[origins[TEST]]} is the test set already."
            )
        clean = [origins[c] for c in (TRAIN, TEST, VALIDATION) if c in origins]
        classes = _list_classes(layout, [*clean, *sorted(layout.sets)])
        if TRAIN in origins and len(classes) < 2:
            raise UserError(f"{layout.directories[origins[TRAIN]]} needs at least two classes.")
        splittable = [c for c in origins if c.split == "train" and c.severity != SITE]
        to_split = splittable if test_fraction else []
        samples = {
            c: _list_samples(layout, origin, c, classes)
            for c, origin in origins.items()
            if c in conditions or c in to_split
        }
        notes = [*layout.notes, *_describe_reassignments(layout, origins, conditions)]
        for c in (c for c in samples if c.corruption and is_planning):
            notes += _describe_unknown_classes(
                layout.format_path(origins[c]), layout.sets[origins[c]], classes
            )
        directories = {
            c: layout.format_path(origin) for c, origin in origins.items() if c in conditions
        }
        unused = dict.fromkeys(layout.unused) | {
            layout.format_path(c): c
            for c, entries in layout.sets.items()
            if entries and layout.format_path(c) not in directories.values()
        }
        sources = {c: layout.label_sources.get(origin, "") for c, origin in origins.items()}
        listing = Listing(classes, samples, unused, notes, True, directories, label_sources=sources)
        if TRAIN in to_split:
            listing = _split_test_set(listing, origins, conditions, test_fraction)
        if is_planning:
            fraction = self.dataset.validation
            fraction = DEFAULT_VALIDATION_FRACTION if fraction == "auto" else fraction
            listing = replace(listing, paired=dict(decide_pairing(listing, fraction)))
        return listing


def _assign_sets(
    layout: Layout, conditions: Collection[Condition], splits_test: bool
) -> dict[Condition, Condition]:
    """Map each condition to the set in `layout` that provides its images."""
    origins = {c: c for c in layout.sets if c.split}
    for c, entries in sorted(layout.sets.items()):
        is_unlabelled = entries and not any(entry.label for entry in entries)
        if c.split in ("validation", "test") and is_unlabelled:
            del origins[c]  # it cannot be scored
            if c.severity == SITE:
                origins.setdefault(c._replace(split="train"), c)
    sites = {c.corruption for c in origins if c.severity == SITE}
    requested_sites = sites & {c.corruption for c in conditions}
    keeps_validation = requested_sites or any(c.split == "test" for c in origins)
    keeps_validation = keeps_validation or (splits_test and VALIDATION in origins)
    if not keeps_validation and any(c.split == "test" for c in conditions):
        origins = {
            c._replace(split="test") if c.split == "validation" else c: origin
            for c, origin in origins.items()
        }
    for c in (c for c in layout.sets if not c.split):
        is_train = c == UNSPLIT and (splits_test or TRAIN in conditions or TEST in origins)
        role = c._replace(split="train" if is_train else "test")
        if (first := origins.setdefault(role, c)) != c:
            raise UserError(
                f"Both {layout.directories[first]} and {layout.directories[c]} hold {role}."
            )
    return origins


def _lacks_test_images(
    origins: dict[Condition, Condition], conditions: Collection[Condition]
) -> bool:
    """A study of sites alone needs no clean test set, if it has another set to score."""
    if TRAIN not in conditions or TEST in origins:
        return False
    sites = {"", *(c.corruption for c in origins if c.severity == SITE)}
    has_scored_set = any(c.split != "train" and c in conditions for c in origins)
    only_sites = {c.corruption for c in conditions} <= sites
    return not (origins.get(TRAIN) == TRAIN and has_scored_set and only_sites)


def _describe_reassignments(
    layout: Layout, origins: dict[Condition, Condition], conditions: Collection[Condition]
) -> Iterator[str]:
    for c, origin in origins.items():
        if c in conditions and origin.split not in ("", c.split):
            reason = "it has no labels" if c.split == "train" else "there is no test directory"
            yield f"{layout.format_path(origin)} serves as {c}, since {reason}."
    for c in sorted(layout.sets.keys() - origins.values()):
        if c.corruption in layout.requested:
            hint = f" To learn from its images, move them to {c._replace(split='train')}/."
            hint = hint if c.corruption else ""
            yield f"{layout.format_path(c)} has no labels to score with.{hint}"
    if nested := [
        c
        for c in conditions
        if c.corruption and c in origins and "/" in layout.format_path(origins[c])[:-1]
    ]:
        suffix = ", and so on" * (len(nested) > 1)
        yield f"{layout.format_path(origins[min(nested)])} is read as {min(nested)}{suffix}."


def _list_classes(layout: Layout, candidates: list[Condition]) -> list[str]:
    """Return the sorted classes of the first labelled set in `candidates`."""
    for condition in candidates:
        if not (entries := layout.sets[condition]) and not condition.corruption:
            raise UserError(f"{layout.directories[condition][:-1]} holds no images.")
        classes = sorted(
            {entry.label for entry in entries if entry.label}, key=get_natural_sort_key
        )
        names_by_key: dict[str, str] = {}
        for name in classes:
            if (first := names_by_key.setdefault(name.strip().casefold(), name)) != name:
                raise UserError(
                    f"{layout.directories[condition]} has the classes {first!r} and {name!r}, "
                    "which differ only in case or spaces. Merge them, or rename one."
                )
        if classes:
            return classes
    first_image = next(entry for c in candidates for entry in layout.sets[c]).file
    raise _make_unlabelled_error(first_image, layout)


def _make_unlabelled_error(image: Member, layout: Layout) -> UserError:
    return UserError(
        f"{image.path} is not in a class directory. Move it into one, or list it in a table such "
        f"as labels.csv, with the columns file and label. {' '.join(layout.notes)}".rstrip()
    )


def _index_classes(classes: list[str], entries: list[Entry]) -> dict[str, int]:
    """Map the known class names of `entries` to labels. A table may have 7 for 00007."""
    by_name = {name: label for label, name in enumerate(classes)}
    by_key = {get_label_key(name): label for name, label in by_name.items()}
    keys = {name: get_label_key(name) for name in {entry.label for entry in entries} if name}
    return {name: by_key[key] for name, key in keys.items() if key in by_key} | by_name


def _describe_unknown_classes(
    set_name: str, entries: list[Entry], classes: list[str]
) -> Iterator[str]:
    """Report the subdirectories and table labels that may have been intended as classes."""
    labels = _index_classes(classes, entries)
    by_folded_name = {name.casefold(): name for name in classes}
    unknown = [entry for entry in entries if entry.label and entry.label not in labels]
    suggestions = {}
    for name in sorted({str(entry.label) for entry in unknown}, key=get_natural_sort_key):
        if close := difflib.get_close_matches(name.casefold(), by_folded_name, 1, cutoff=0.65):
            suggestions[name] = f" (did you mean {by_folded_name[close[0]]!r}?)"
    for directory in sorted({entry.name.rpartition("/")[0] for entry in unknown}):
        if nested := next((part for part in directory.split("/")[1:] if part in classes), None):
            suggestions[directory] = f" (move it up to {nested}/?)"
    has_labels = any(entry.label in labels for entry in entries)
    others = sorted({str(entry.label) for entry in unknown} - {*suggestions}) * has_labels
    if names := [f"{name!r}{suggestions.get(name, '')}" for name in [*suggestions, *others]]:
        yield (
            f"In {set_name}, these are not classes of the clean images, so their images are "
            f"unlabelled: {format_list(names, 10)}."
        )


def _list_samples(
    layout: Layout, origin: Condition, role: Condition, classes: list[str]
) -> list[Sample]:
    if not layout.sets[origin]:
        raise UserError(f"{layout.directories[origin][:-1]} holds no images.")
    labels = _index_classes(classes, layout.sets[origin])
    folded = {name.casefold(): name for name in classes}
    needs_labels = role.split != "train" or not role.corruption

    def make_sample(entry: Entry) -> Sample:
        label, name, file = entry
        if label is None and needs_labels:
            raise _make_unlabelled_error(file, layout)
        if label and label not in labels:
            if other := folded.get(label.casefold()):
                raise UserError(f"{file.path}: the classes {label!r} and {other!r} differ in case.")
            if needs_labels:
                raise UserError(
                    f"{file.path} is of the class {label!r}, which the clean images lack."
                )
        return Sample(labels.get(label or "", UNLABELLED), name, file)

    samples = sorted(
        map(make_sample, layout.sets[origin]),
        key=lambda sample: (sample.label, get_natural_sort_key(sample.name), sample.file.path),
    )
    return make_names_unique(samples if needs_labels else _adopt_twin_names(samples, layout))


def _adopt_twin_names(samples: list[Sample], layout: Layout) -> list[Sample]:
    """Give an unlabelled image its clean twin's name, so that they are held out together."""
    clean = [entry.name for entry in layout.sets.get(TRAIN) or layout.sets.get(UNSPLIT, [])]
    indices = find_name_matches((sample.name for sample in samples), clean)
    return [
        sample._replace(name=clean[index]) if sample.label == UNLABELLED and index >= 0 else sample
        for sample, index in zip(samples, indices, strict=True)
    ]


def _split_test_set(
    listing: Listing,
    origins: dict[Condition, Condition],
    conditions: Collection[Condition],
    fraction: float,
) -> Listing:
    """Move `fraction` of the clean training images, and their corrupted twins, to test sets."""
    clean, samples, fractions = listing.samples[TRAIN], dict(listing.samples), {}
    test_mask = get_holdout_mask(np.array([sample.label for sample in clean]), fraction)
    if not test_mask.any():
        raise UserError(f"dataset.test: {fraction} of each class is no image. Increase it.")
    names = {sample.name for sample in compress(clean, test_mask)}
    for c in (c for c in listing.samples if c.split == "train" and c.severity != SITE):
        if twins := [sample for sample in samples[c] if sample.name in names]:
            samples[c] = [sample for sample in samples[c] if sample.name not in names]
            fractions[c] = fraction
            test = c._replace(split="test")
            if test not in origins and all(sample.label != UNLABELLED for sample in twins):
                samples[test], fractions[test] = twins, fraction
    note = (
        f"The dataset has no clean test set, so {test_mask.sum():,} of its {len(clean):,} labelled "
        "images are set aside as one. dataset.test sets the fraction."
    )
    unsplit = (c for c in listing.samples if c.corruption and not origins[c].split)  # `snow/5/`
    clean_names = {sample.name for sample in clean}
    if copies := [c for c in unsplit if {sample.name for sample in samples[c]} == clean_names]:
        samples |= {c: [sample for sample in samples[c] if sample.name in names] for c in copies}
        fractions |= dict.fromkeys(copies, fraction)
        note += " Where all of them have corrupted copies, only the test images' are scored."
    samples = {c: samples[c] for c in samples if c in conditions and samples[c]}
    sources = {
        c: listing.label_sources[c._replace(split="train")] for c in fractions if c not in origins
    }
    return replace(
        listing,
        samples=samples,
        notes=[*listing.notes, note],
        test_fractions=fractions,
        label_sources={**listing.label_sources, **sources},
    )
