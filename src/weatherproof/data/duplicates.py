"""Detecting leakage of training or validation images into scored sets."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.name_matching import match_names
from weatherproof.data.perceptual import compute_signatures, find_originals
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.schema.conditions import Condition

Sets = Mapping[Condition, ImageSet]
Row = dict[str, Any]


class Origin(NamedTuple):
    """The training image that a scored image duplicates."""

    condition: Condition
    row: int
    match: str  # `pixels` for an exact copy, `perceptual` for a re-encoded one, `name` for a twin


def find_duplicates(training: Sets, scored: Sets) -> list[Row]:
    """Return a row of duplicates.csv for each scored image with a training copy or twin.

    A twin shows the same photograph under another corruption. `place` is the scored image's index.
    """
    hashes = {
        hash(images.images[row].tobytes()): Origin(condition, row, "pixels")
        for condition, images in reversed([*training.items()])
        for row in range(len(images))
    }
    matches = {c: _find_origins(training, hashes, c, images) for c, images in scored.items()}
    for condition, index, source in _find_perceptual_copies(training, scored):
        matches[condition].setdefault(index, source)
    # Corrupted versions of a leaked clean image are leaked too.
    for clean in (c for c in scored if matches[c] and not c.corruption):
        for condition in (c for c in scored if c.corruption):
            for index, clean_index in _find_twins(scored[condition], scored[clean]):
                if origin := matches[clean].get(clean_index):
                    matches[condition].setdefault(index, origin._replace(match="name"))
    return [
        {
            "test_image": str(scored[condition].names[index]),
            "train_image": str(training[origin.condition].names[origin.row]),
            "test_set": str(condition),
            "train_set": str(origin.condition),
            "match": origin.match,
            "place": index,
        }
        for condition, origins in matches.items()
        for index, origin in sorted(origins.items())
    ]


def check_sets_not_empty(duplicate_rows: list[Row], scored: Sets) -> None:
    """Raise UserError if excluding `duplicate_rows` would leave a scored set empty."""
    for condition, images in scored.items():
        rows = [row for row in duplicate_rows if row["test_set"] == str(condition)]
        if len(rows) == len(images):
            train_sets, first = format_list(row["train_set"] for row in rows), rows[0]
            raise UserError(
                f"Every image of {condition} is also in {train_sets} (for example, "
                f"{first['test_image']} is {first['train_image']}), so none is left to score. "
                f"Remove them from {train_sets}, or set evaluation.overlaps to keep."
            )


def _find_origins(
    training: Sets, hashes: dict[int, Origin], condition: Condition, images: ImageSet
) -> dict[int, Origin]:
    origins = {
        index: Origin(other, row, "name")
        for other, train in training.items()
        if len({condition.corruption, other.corruption} - {""}) < 2
        for row, index in _find_twins(train, images)
    }
    for index in range(len(images)):
        exact_copy = hashes.get(hash((image := images.images[index]).tobytes()))
        if exact_copy and np.array_equal(
            image, training[exact_copy.condition].images[exact_copy.row]
        ):
            origins[index] = exact_copy
    return origins


def _find_perceptual_copies(
    training: Sets, scored: Sets
) -> Iterator[tuple[Condition, int, Origin]]:
    """Yield each scored image that is a re-encoded or resized training image of the same class."""
    references, queries = (
        compute_signatures(images.images for images in sets.values()) for sets in (training, scored)
    )
    reference_ids, query_ids = (
        [(condition, index) for condition, images in sets.items() for index in range(len(images))]
        for sets in (training, scored)
    )
    originals = find_originals(queries, references)
    for query in np.flatnonzero(originals >= 0):
        (condition, index), (source, row) = query_ids[query], reference_ids[originals[query]]
        if training[source].labels[row] in (UNLABELLED, scored[condition].labels[index]):
            yield condition, index, Origin(source, row, "perceptual")


def _find_twins(train: ImageSet, scored: ImageSet) -> list[tuple[int, int]]:
    """Return the (train, scored) index pairs that show the same photograph."""
    matches = match_names(train, scored)
    return matches.pairs if matches.are_twins else []
