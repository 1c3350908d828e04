"""The conditions that a study needs, and whether each is read from the dataset or synthesised."""

import difflib
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise, product, starmap
from typing import NamedTuple

from weatherproof.config.checks import list_network_notices
from weatherproof.config.networks import get_framing
from weatherproof.config.settings import Config
from weatherproof.data.sources.listing import SetInfo
from weatherproof.data.split import DEFAULT_VALIDATION_FRACTION
from weatherproof.errors import UserError
from weatherproof.formatting import format_list
from weatherproof.models.architectures import describe_architecture
from weatherproof.pipeline.plan.dataset_scan import ScanCache, get_inventory
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Adaptation
from weatherproof.schema.conditions import (
    CURE_TSR,
    IMAGENET_C,
    SEVERITIES,
    SITE,
    SPLITS,
    SYNTHETIC_CORRUPTIONS,
    TEST,
    TRAIN,
    VALIDATION,
    Condition,
)
from weatherproof.schema.fields import is_on_hub, suggest_nearest

MAX_LISTED_SETS = 10  # in one message


class CorruptionBackend(NamedTuple):
    """An implementation of a family of synthetic corruptions."""

    name: str
    id: str
    target: str
    corruptions: tuple[str, ...]
    seconds: float  # for one 32x32 image


BUILTIN_BACKEND = CorruptionBackend(
    "weatherproof",
    "corruptions",
    "weatherproof.data.synthetic.corruptions:apply_corruption",
    CURE_TSR,
    2e-4,
)
IMAGECORRUPTIONS_BACKEND = CorruptionBackend(
    "imagecorruptions-imaug",
    "imagecorruptions",
    "weatherproof.data.synthetic.imagenet_c:apply_corruption",
    IMAGENET_C,
    3e-4,
)


class TrainingSet(NamedTuple):
    """A model's training corruptions and severities, as `rain+snow` and `2+5`. Empty if none."""

    corruptions: str = ""
    severities: str = ""  # empty for a site


class Conditions:
    """A study's conditions. In `config`, `dataset.validation: auto` is resolved to a number."""

    def __init__(self, config: Config, scans: ScanCache) -> None:
        self.config, self.source = config, config.source
        self.inventory = get_inventory(config, self._list_candidates(), scans)
        self.available = {c: info for c, info in self.inventory.contents.items() if info}
        self.sites = {c.corruption for c in self.available if c.severity == SITE}
        self._check_sites_have_no_severity()
        self._resolve_validation_fraction()
        required, requested = self._list_requested()
        self.loaded = [c for c in requested if c in self.available]
        self.synthesised = self._assign_backends(
            [c for c in requested if c not in self.available and c.corruption]
        )
        sources = dict.fromkeys(Condition(c.split) for c in self.synthesised)
        requested += [c for c in sources if c not in requested]
        required += [c for c in sources if c == TRAIN]
        self.loaded += [c for c in sources if c in self.available and c not in self.loaded]
        self.present = {*self.loaded, *self.synthesised}
        absent = (c for c in requested if c not in self.present)
        if missing := [c for c in absent if c in required or not self._is_optional(c)]:
            raise UserError("\n".join(self._explain_missing(missing)))
        self.selection_conditions = self._add_selection_conditions()
        self._check_misnamed_directories()
        self._check_labels()

    def list_training_sets(self) -> list[TrainingSet]:
        return [
            TrainingSet(names, severities)
            for names in self.config.train_corruptions or self.config.corruptions
            for severities in (
                [""] if {*names.split("+")} <= self.sites else self.config.train_severities
            )
        ]

    def list_training_conditions(self, entry: TrainingSet) -> list[Condition]:
        return [
            Condition("train", name, severity)
            for name in entry.corruptions.split("+")
            for severity in (
                [SITE] if name in self.sites else map(int, entry.severities.split("+"))
            )
        ]

    def get_adaptation_condition(self, name: str) -> Condition:
        """Return the condition from which the frozen statistics of `name` are estimated."""
        return max(
            self.list_training_conditions(TrainingSet(name, "+".join(self.config.train_severities)))
        )

    def list_scored(self, split: str, name: str) -> list[Condition]:
        """List the conditions that score the corruption `name` ("" is clean) on `split`. Without a
        validation set in the dataset, validation uses the training conditions."""
        severities = sorted(self.config.evaluation.severities or SEVERITIES)
        severities = [0] if not name else [SITE] if name in self.sites else severities
        if split == "validation" and not self._has_validation_set(name):
            split = "train"
        return [Condition(split, name, severity) for severity in severities]

    def list_held_out(self) -> list[Condition]:
        """List the training conditions from which validation images are held out."""
        labelled = [c for c in self.loaded if c.split == "train" and self.available[c].is_labelled]
        held_out = [c for c in labelled if c in self.list_scored("validation", c.corruption)]
        return held_out if self.config.validation_fraction else []

    def _has_validation_set(self, name: str) -> bool:
        splits = {c.split for c in self.available if c.corruption == name}
        if "validation" in splits:
            return bool(name) or not self.config.validation_fraction
        return bool(name) and not splits and self._has_validation_set("")  # synthetic

    def _list_candidates(self) -> list[Condition]:
        """List every condition that the study could use."""
        config, evaluation = self.config, self.config.evaluation
        names = [*config.corruptions, *config.holdouts]
        candidates = [TRAIN] * config.has_training_split
        if self.source.is_user_defined:
            return [
                *candidates,
                VALIDATION,
                TEST,
                *starmap(Condition, product(SPLITS, names, (*SEVERITIES, SITE))),
            ]
        severities = evaluation.severities or SEVERITIES
        candidates += [TRAIN] * self._has_frozen_stats()  # source of synthetic sets
        if evaluation.split == "test":
            candidates += [TEST, *starmap(Condition, product(["test"], names, severities))]
        trained = [int(part) for entry in config.train_severities for part in entry.split("+")]
        trained *= bool(
            config.training_data_kinds & {"variation", "corrupted"} or self._has_frozen_stats()
        )
        if config.settings_requiring_validation or config.sweep or config.validation_fraction:
            trained += severities
        return list(
            dict.fromkeys([*candidates, *starmap(Condition, product(["train"], names, trained))])
        )

    def _has_frozen_stats(self) -> bool:
        return any(get_entry(Adaptation, name).frozen for name in self.config.evaluation.adapted)

    def _resolve_validation_fraction(self) -> None:
        config, fraction = self.config, self.config.dataset.validation
        if fraction == "auto":
            selects_models = config.settings_requiring_validation or config.sweep or self.sites
            is_needed = selects_models and config.trains and VALIDATION not in self.available
            fraction = DEFAULT_VALIDATION_FRACTION * bool(is_needed)
            self.config = config.with_validation_fraction(fraction)
        if not (fraction or VALIDATION in self.available) and (
            keys := config.settings_requiring_validation
        ):
            raise UserError(
                f"{', '.join(keys)}: needs validation images. Set dataset.validation, for "
                "instance to 0.1."
            )

    def _list_requested(self) -> tuple[list[Condition], list[Condition]]:
        """Return the required conditions, and all conditions that are used if available."""
        config, split = self.config, self.config.evaluation.split
        required = [TRAIN] if config.has_training_split else []
        if not self.source.benchmark_size and {*config.corruptions} - self.sites:
            required += self.list_scored(split, "")
        if config.training_data_kinds & {"variation", "corrupted"}:
            required += [
                c
                for entry in self.list_training_sets()
                for c in self.list_training_conditions(entry)
            ]
        required += map(
            self.get_adaptation_condition, config.corruptions if self._has_frozen_stats() else []
        )
        if config.settings_requiring_validation:
            required += self.list_scored("validation", "")
        scored: list[tuple[str, str]] = [(split, name) for name in ["", *config.corruptions]]
        scored += [(config.holdout_split, name) for name in config.holdouts]
        optional = [c for pair in scored for c in self.list_scored(*pair)]
        return required, list(dict.fromkeys([*required, *optional]))

    def _add_selection_conditions(self) -> list[Condition]:
        """Add the conditions for model selection: clean validation and each corruption's highest
        severity. A synthetic set is used only if the scored sets are synthetic too."""
        config = self.config
        has_clean = config.validation_fraction or VALIDATION in self.available
        if not (has_clean and (config.trains or config.sweep)):
            return []
        selected = []
        backends = {c.corruption: backend for c, backend in self.synthesised.items()}
        for name in ["", *config.corruptions]:
            candidates = self.list_scored("validation", name)
            if candidates[0].split == "train" and not (
                config.validation_fraction or name in self.sites
            ):
                continue  # no images are held out
            if name in backends and not any(c in self.available for c in candidates):
                self.synthesised[candidates[-1]] = backends[name]
            selected += [c for c in candidates if c in self.available or c in self.synthesised][-1:]
        self.loaded += [c for c in selected if c in self.available and c not in self.loaded]
        return selected

    def _is_optional(self, condition: Condition) -> bool:
        """Without `evaluation.severities`, a corruption is tested at the available severities."""
        if not condition.corruption or condition.severity == SITE:
            return self.config.evaluation.split == "test" and (
                self.config.trains or not condition.corruption or self._has_frozen_stats()
            )
        has_others = any(condition._replace(severity=s) in self.present for s in SEVERITIES)
        may_be_partial = self.source.benchmark_size or condition.corruption not in CURE_TSR
        return has_others and bool(may_be_partial) and not self.config.evaluation.severities

    def _assign_backends(self, missing: list[Condition]) -> dict[Condition, CorruptionBackend]:
        """Both backends have `snow` and `gaussian-blur`, which use the other corruptions' backend.
        A user-defined corruption is never synthesised, even at missing severities."""
        custom = {c.corruption for c in self.available if c.corruption not in CURE_TSR}
        custom = self.sites | (set() if self.source.benchmark_size else custom)
        missing = [
            c
            for c in missing
            if c.split in self.source.synthetic_splits and c.corruption not in custom
        ]
        names = {c.corruption for c in missing}
        uses_imagecorruptions = self.source.benchmark_size or names & {*IMAGENET_C} - {*CURE_TSR}
        order = (
            (IMAGECORRUPTIONS_BACKEND, BUILTIN_BACKEND)
            if uses_imagecorruptions
            else (BUILTIN_BACKEND,)
        )
        return {
            c: backend
            for c in missing
            for backend in reversed(order)
            if c.corruption in backend.corruptions
        }

    def _check_sites_have_no_severity(self) -> None:
        for c in (c for c in self.available if c.corruption in self.sites and c.severity != SITE):
            site = next(
                key
                for key in self.available
                if (key.corruption, key.severity) == (c.corruption, SITE)
            )
            raise UserError(
                f"dataset.path: {c} has a severity and {site} has none. Give one to all the "
                f"directories of {c.corruption}, or to none."
            )

    def _check_labels(self) -> None:
        config = self.config
        needs: list[tuple[str, Iterable[Condition]]] = [
            (
                "evaluation.split",
                (
                    c
                    for entry in config.corruptions
                    for c in self.list_scored(config.evaluation.split, entry)
                ),
            ),
            (
                "batchnorm.prior",
                (
                    c
                    for entry in config.holdouts
                    for c in self.list_scored(config.holdout_split, entry)
                ),
            ),
        ]
        if any(method.control for method in config.method_entries):
            needs.append(
                (
                    "methods: oracle",
                    (
                        c
                        for entry in self.list_training_sets()
                        for c in self.list_training_conditions(entry)
                    ),
                )
            )
        for key, conditions in needs:
            for c in (c for c in conditions if c in self.available):
                if not self.available[c].is_labelled:
                    count = self.available[c].labelled_count
                    amount = f"only {count:,}" if count else "none"
                    raise UserError(
                        f"{key} needs labels, and the images of {c} have {amount}. Put them all in "
                        "class directories or, for validation, some in "
                        f"{c._replace(split='val')}/<class>/."
                    )
                if c.split == "train" and not config.validation_fraction and "oracle" not in key:
                    raise UserError(
                        f"{key} needs validation images of {c.corruption}. Put some in "
                        f"{c._replace(split='val')}/<class>/, or set dataset.validation."
                    )

    def _explain_missing(self, missing: list[Condition]) -> Iterator[str]:
        source = self.source
        known = {"", *SYNTHETIC_CORRUPTIONS, *(c.corruption for c in self.available)}
        unknown = dict.fromkeys(c.corruption for c in missing if c.corruption not in known)
        if others := [str(c) for c in missing if c.corruption not in unknown]:
            names = format_list(others, MAX_LISTED_SETS)
            yield f"dataset.path: {source.path} has no images for {names}."
        if TRAIN in missing and source.benchmark_size:
            yield f"Set dataset.clean to your copy of {source.archives[-1].url}"
        unused_names = sorted(
            {c.corruption for c in self.inventory.unused.values() if c and c.corruption}
        )
        for name in unknown:
            similar_names = unused_names or difflib.get_close_matches(
                name, SYNTHETIC_CORRUPTIONS, cutoff=0.75
            )
            advice = (
                suggest_nearest(name, similar_names)
                if similar_names
                else "Put its images there, beside train/."
            )
            yield (
                f"corruptions: {name!r} has no directory train-{name}/ and cannot be synthesised. "
                f"{advice}"
            )
        yield from self.list_warnings()

    def _check_misnamed_directories(self) -> None:
        """Raise UserError if a synthetic set would replace a misnamed directory of real images."""
        known = {"", *SYNTHETIC_CORRUPTIONS, *self.config.corruptions}
        unused = self.inventory.unused
        suspects = sorted(
            directory for directory, c in unused.items() if not (c and c.corruption in known)
        )
        tested = {c.corruption for c in self.available if c.split == "test"}
        if self.config.evaluation.split == "test":
            suspects += [
                info.directory
                for c, info in self.available.items()
                if c.split == "validation" and c.corruption not in {"", *tested}
            ]
        for name in dict.fromkeys(c.corruption for c in self.synthesised):
            for directory in suspects:
                words = [
                    word
                    for word in re.findall("[a-z]+", directory.lower())
                    if not word.startswith("train")
                ]
                spellings = [*words, *map("-".join, pairwise(words))]
                if difflib.get_close_matches(name, spellings, cutoff=0.75):
                    raise UserError(
                        f"dataset.path: {name} would be synthesised, but {directory} seems to "
                        f"contain it. Rename that directory like test-{name}-5 or train-{name}-5, "
                        "beside train/ and with no number for a site, or move it away."
                        + "".join(f"\n{warning}" for warning in self.list_warnings())
                    )

    def describe_sets(self) -> Iterator[str]:
        """Describe the sets and label sources of a user-defined dataset."""
        if self.source.is_user_defined:
            sets = [f"{c} ({_format_counts(self.available[c])})" for c in self.loaded]
            yield f"Images: {format_list(sets, MAX_LISTED_SETS)}."
            for source in filter(
                None, dict.fromkeys(self.available[c].label_source for c in self.loaded)
            ):
                names = [str(c) for c in self.loaded if self.available[c].label_source == source]
                yield f"Labels of {format_list(names, MAX_LISTED_SETS)}: {source}."
            if drawn := dict.fromkeys(c.corruption for c in self.synthesised):
                yield f"Synthesised from the clean images: {', '.join(drawn)}."

    def list_warnings(self) -> Iterator[str]:
        yield from self.inventory.list_warnings(self.loaded)
        yield from list_network_notices(self.config)
        for name in filter(is_on_hub, self.config.classifiers):
            hub_size = describe_architecture(name).size
            if (size := get_framing(self.config, name).size) != hub_size:
                yield f"{name} was trained on images of {hub_size} pixels, and these have {size}."


def _format_counts(contents: SetInfo) -> str:
    if contents.is_labelled:
        return f"{contents.image_count:,}"
    labels = f"{contents.labelled_count:,} labelled" if contents.labelled_count else "unlabelled"
    return f"{contents.image_count:,}, {labels}"
