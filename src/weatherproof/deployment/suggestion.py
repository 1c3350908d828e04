"""`suggest`: active learning, which chooses the images that are most worth labelling."""

import logging
import os
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from weatherproof.data.sources.file_tree import Member
from weatherproof.deployment.contact_sheet import check_sheet_path, write_contact_sheet
from weatherproof.deployment.images import ImageFiles, Paths, list_image_files, list_paths
from weatherproof.deployment.inference import iterate_embeddings
from weatherproof.deployment.labelled import list_labelled_in_tables
from weatherproof.deployment.model import ModelSource, resolve_model
from weatherproof.errors import UserError
from weatherproof.evaluation.reference import Embedding
from weatherproof.formatting import format_count, format_list

MAX_COUNT = 2000
CANDIDATE_COUNT = 2 * MAX_COUNT  # the most uncertain images, which alone are kept in memory

log = logging.getLogger(__name__)


class Suggestion(NamedTuple):
    file: str
    predicted: str
    confidence: float  # in percent


class Candidates(NamedTuple):
    """Each field has one row for each image."""

    rows: Tensor
    features: Tensor
    uncertainties: Tensor  # 1 - the margin between the two highest probabilities
    labels: Tensor  # predicted
    confidences: Tensor

    @classmethod
    def from_embedding(cls, rows: Tensor, embedding: Embedding, temperature: float) -> "Candidates":
        top = (embedding.logits.double() / temperature).softmax(1).topk(2)
        uncertainties = (1 - top.values[:, 0] + top.values[:, 1]).float()
        return cls(rows, embedding.features, uncertainties, top.indices[:, 0], top.values[:, 0])

    def select(self, indices: Tensor) -> "Candidates":
        return Candidates(*(column[indices] for column in self))


def suggest(
    model: ModelSource, images: Paths, count: int = 30, sheet: str | PathLike[str] | None = None
) -> list[Suggestion]:
    """Return the `count` images that are most worth labelling, the most useful first.

    Args:
        model: A path that `load_classifier` takes, or what it returns.
        images: Image files, directories, archives, or tables with a column `file`. Images
            that a dataset's table labels are left out. So are those in class directories, unless
            all are.
        count: At most `MAX_COUNT`.
        sheet: An .html file, to write a contact sheet of the suggestions to.
    """
    if not 1 <= count <= MAX_COUNT:
        raise UserError(f"The count must be from 1 to {MAX_COUNT:,}, not {count}.")
    if sheet:
        check_sheet_path(Path(sheet))
    trained = resolve_model(model)
    files = ImageFiles(_list_unlabelled(list_paths(images), trained.classes), trained.framing)
    batches = (
        Candidates.from_embedding(torch.from_numpy(rows), embedding, trained.temperature)
        for rows, embedding in iterate_embeddings(trained, files)
    )
    chosen = choose_images(batches, count)
    if len(chosen.rows) < count:
        log.warning("Only %s can be suggested.", format_count(len(chosen.rows), "image"))
    members = [files.files[row] for row in chosen.rows]
    names = (trained.classes[label] for label in chosen.labels)
    percentages = (100 * chosen.confidences).tolist()
    suggestions = list(map(Suggestion, (member.path for member in members), names, percentages))
    if sheet:
        captions = [f"{x.predicted}? {x.confidence:.0f}%" for x in suggestions]
        write_contact_sheet(Path(sheet), members, captions, trained.framing.bit_depth)
    return suggestions


def _list_unlabelled(paths: list[Path], classes: Sequence[str]) -> list[Member]:
    files = {os.path.abspath(file.path): file for file in list_image_files(paths)}
    root, class_names = os.path.commonpath([*map(os.path.dirname, files)]), set(classes)
    labelled = {path for path in files if class_names & {*path.removeprefix(root).split("/")[:-1]}}
    if len(labelled) == len(files):  # a benchmark, whose labels are hidden
        labelled.clear()
    for directory in filter(Path.is_dir, paths):
        labelled |= files.keys() & list_labelled_in_tables(directory, classes)
    if len(labelled) == len(files):
        raise UserError(f"All images of {format_list(paths)} are labelled already.")
    if labelled:
        count = format_count(len(labelled), "image")
        log.warning("Left out %s that class directories or tables label already.", count)
    return [file for path, file in files.items() if path not in labelled]


def choose_images(batches: Iterable[Candidates], count: int) -> Candidates:
    """Choose `count` images of `batches` that are uncertain and that resemble many others."""
    parts, feature_sum, image_count = list[Candidates](), torch.zeros(()), 0
    for batch in batches:
        parts.append(batch)
        feature_sum = feature_sum + batch.features.sum(0)
        image_count += len(batch.rows)
        if sum(len(part.rows) for part in parts) >= 2 * CANDIDATE_COUNT:
            parts = [_keep_most_uncertain(parts)]
    candidates = _keep_most_uncertain(parts)
    centred = candidates.features - feature_sum / image_count
    return candidates.select(select_exemplars(centred, candidates.uncertainties, count))


def _keep_most_uncertain(parts: list[Candidates]) -> Candidates:
    candidates = Candidates(*map(torch.cat, zip(*parts, strict=True)))
    order = candidates.uncertainties.argsort(descending=True, stable=True)
    return candidates.select(order[:CANDIDATE_COUNT])


def select_exemplars(features: Tensor, weights: Tensor, count: int) -> Tensor:
    """Return up to `count` row indices, by greedy weighted facility location.

    An exemplar covers each row by their squared cosine similarity. Each step takes the row that
    adds the most weighted coverage, times the square root of its own weight.
    """
    unit_features, weights = F.normalize(features), weights.double() + 1e-12
    similarities = (unit_features @ unit_features.T).clamp_(min=0).square_().double()
    coverage, gains, chosen = torch.zeros_like(weights), weights @ similarities, list[int]()
    for _ in range(min(count, len(features))):
        scores = gains * weights.sqrt()
        scores[chosen] = -torch.inf
        chosen.append(int(scores.argmax()))
        rows = (similarities[chosen[-1]] > coverage).nonzero()[:, 0]
        old, new = coverage[rows, None], similarities[chosen[-1], rows, None]
        gains -= weights[rows] @ (similarities[rows].clamp_(old, new) - old)
        coverage[rows] = new[:, 0]
    return torch.tensor(chosen)
