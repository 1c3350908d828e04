"""The datasets of a call to `fit`, checked against each other and against its method."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from weatherproof.data.image_set import UNLABELLED, ImageSet
from weatherproof.data.torch_dataset import wrap_dataset
from weatherproof.errors import UserError
from weatherproof.schema.settings import Recipe
from weatherproof.training.arguments import Request
from weatherproof.training.input_range import (
    IDENTITY,
    Normalisation,
    find_normalisation,
    is_in_unit_range,
    undo_normalisation,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    sets: dict[str, ImageSet]  # by the name of fit's argument
    recipe: Recipe
    normalisation: Normalisation | None = None  # undone in `sets`, so the network must apply it

    @property
    def clean(self) -> ImageSet:
        return self.sets["dataset"]

    @property
    def target(self) -> ImageSet | None:
        return self.sets.get("target")

    @property
    def validation(self) -> ImageSet | None:
        return self.sets.get("validation")

    @classmethod
    def from_datasets(
        cls,
        request: Request,
        fine_tunes: bool,
        dataset: Any,
        target: Any,
        validation: Any,
        normalisation: tuple[Any, Any] | None,
    ) -> Self:
        """See `fit` for the arguments."""
        entry, sets = request.entry, {"dataset": wrap_dataset(dataset)}
        if entry.reads_corrupted != (target is not None):
            raise UserError(
                f"{entry.label} needs target=, a dataset of the target domain's images."
                if entry.reads_corrupted
                else f"{entry.label} does not use target=. dann, coral, self-training and a Method "
                "with uses_unlabelled = True do."
            )
        if target is not None:
            sets["target"] = wrap_dataset(target, reads_labels=entry.control)
        if validation is not None:
            sets["validation"] = wrap_dataset(validation)
        data = cls(sets, request.recipe.resolve(fine_tunes))
        data._check_sets(request)
        known = Normalisation.from_values(*normalisation) if normalisation else None
        return data._match_input_range(request, known or find_normalisation(dataset))

    def with_class_count(self, class_count: int) -> Self:
        """Give each set the network's number of classes."""
        for name, images in self.sets.items():
            if (label := images.labels.max()) >= class_count:
                raise UserError(f"{name} has the label {label}, but the network returns only "
                                f"{class_count} logits.")  # fmt: skip
        if 0 < len(self.clean.classes) < class_count:
            log.warning(
                "The network returns %d logits, but the dataset has %d classes.",
                *(class_count, len(self.clean.classes)),
            )
        classes = np.arange(class_count).astype(str)
        sets = {name: replace(images, classes=classes) for name, images in self.sets.items()}
        return replace(self, sets=sets)

    def compute_fingerprint(self) -> str:
        """Hash the shapes and labels of the sets that are trained on."""
        sets = (images for images in (self.clean, self.target) if images is not None)
        content = [(tuple(map(int, x.images.shape)), x.labels.tolist()) for x in sets]
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def _check_sets(self, request: Request) -> None:
        clean, target, validation = self.clean, self.target, self.validation
        if request.method_class.needs_labels and UNLABELLED in clean.labels:
            raise UserError(
                f"Item {clean.labels.argmin()} of dataset has no label. Pass unlabelled images as "
                "target=, or set needs_labels = False on a Method that trains without labels."
            )
        if validation is not None and UNLABELLED in validation.labels:
            raise UserError(f"Item {validation.labels.argmin()} of validation has no label.")
        if target is not None and target.images.shape[1:] != clean.images.shape[1:]:
            raise UserError(
                f"The images of target have (height, width, channels) {target.images.shape[1:]}, "
                f"but those of dataset have {clean.images.shape[1:]}."
            )
        for name, images in self.sets.items():
            for actual, expected in zip(images.classes, clean.classes, strict=False):
                is_named = not (actual.isdigit() or expected.isdigit())
                if is_named and actual != expected and images.labels.max() != UNLABELLED:
                    raise UserError(
                        f"{name} has the class '{actual}' at the index of dataset's '{expected}'. "
                        "Give both the same classes, in the same order."
                    )

    def _match_input_range(self, request: Request, normalisation: Normalisation | None) -> Self:
        """Map the sets to [0, 1] if the method or the augmentation needs that."""
        is_unit_range = is_in_unit_range(self.clean)
        if is_unit_range and normalisation is None:
            normalisation = IDENTITY
        for name, images in self.sets.items():
            if images is not self.clean and is_in_unit_range(images) != is_unit_range:
                raise UserError(
                    f"Only one of dataset and {name} has images in [0, 1]. Give them the same "
                    "normalisation."
                )
        augmentations = self.recipe.augment or []
        if not (request.needs_unit_range or "colour" in augmentations):
            return self
        if normalisation and is_in_unit_range(self.clean, normalisation):
            sets = {name: undo_normalisation(x, normalisation) for name, x in self.sets.items()}
            applied = None if normalisation == IDENTITY else normalisation
            return replace(self, sets=sets, normalisation=applied)
        problem = "needs images in [0, 1], and the dataset's are outside that range"
        if normalisation:
            problem += f" even after undoing {normalisation}"
        remedy = "Pass normalisation=(mean, std), or normalise inside the network."
        if request.needs_unit_range:
            raise UserError(f"{request.entry.label} {problem}. {remedy}")
        if "colour" in request.recipe.augment:
            raise UserError(f"augment: colour {problem}. {remedy}")
        log.warning("The default colour augmentation is off, since it %s. %s", problem, remedy)
        remaining = [name for name in augmentations if name != "colour"] or None
        return replace(self, recipe=self.recipe.model_copy(update={"augment": remaining}))
