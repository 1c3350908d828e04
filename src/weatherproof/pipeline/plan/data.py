"""The jobs that prepare a study's images: one for each condition that it needs."""

import importlib.util
from collections.abc import Iterable, Iterator

from weatherproof.data.sources.listing import SetInfo
from weatherproof.errors import UserError
from weatherproof.pipeline.job import Code, Cost, Job
from weatherproof.pipeline.plan import costs
from weatherproof.pipeline.plan.conditions import IMAGECORRUPTIONS_BACKEND, Conditions, TrainingSet
from weatherproof.pipeline.store.index import JobIndex
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Dataset
from weatherproof.schema.conditions import SPLITS, TRAIN, Condition
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import DataSettings, OverlapSettings

DataJob = Job[DataSettings]


def count_images(sets: Iterable[DataJob]) -> int:
    return sum(int(job.cost.units) for job in sets)


class DataPlan:
    """The data jobs of one `Framing`."""

    def __init__(self, conditions: Conditions, index: JobIndex, framing: Framing) -> None:
        config, source, self.conditions = conditions.config, conditions.source, conditions
        bit_depth = max((info.bit_depth or 0 for info in conditions.available.values()), default=0)
        framing = framing._replace(bit_depth=bit_depth or None)
        entry = get_entry(Dataset, config.dataset.kind)
        self.framing = framing
        self.size = framing.size
        self.jobs: dict[Condition, DataJob] = {}
        for condition in conditions.loaded:
            contents = conditions.inventory.contents[condition]
            assert contents
            settings = source.make_settings(condition, contents, framing)
            images = contents.image_count
            if condition.split == "test" and images > (subset := config.dataset.subset or images):
                settings, images = settings.model_copy(update={"subset": subset}), subset
            settings = _add_split_settings(settings, contents, config.validation_fraction)
            data = {f"{entry.name} {condition}": contents.identity}
            job_fields = {"data": data, "source": (config.make_spec(entry), config.dataset)}
            code = Code(components={entry.id: entry.target})
            cost = costs.estimate_data_cost(images, self.size)
            cost = cost._replace(megabytes=cost.megabytes + contents.decoding_megabytes)
            self.jobs[condition] = index.add_job(
                "data", str(condition), settings, {}, code, cost, **job_fields
            )
        for condition, backend in conditions.synthesised.items():
            if backend is IMAGECORRUPTIONS_BACKEND:
                _require_imagecorruptions(condition.corruption, self.size)
            clean = self.jobs[Condition(condition.split)]
            code = Code(components={backend.id: backend.target})
            settings = DataSettings(source="corrupt", condition=condition)
            cost = clean.cost._replace(unit_seconds=backend.seconds * (self.size / 32) ** 2)
            self.jobs[condition] = index.add_job(
                "data", str(condition), settings, {"clean": [clean]}, code, cost
            )

        # For `validation` and `test`, the job that finds that split's images in earlier splits.
        self.duplicate_searches = dict(self._add_duplicate_searches(index))

    def _add_duplicate_searches(
        self, index: JobIndex
    ) -> Iterator[tuple[str, Job[OverlapSettings]]]:
        conditions, config = self.conditions, self.conditions.config
        for split in () if conditions.source.synthetic else ("validation", "test"):
            earlier = [c for c in conditions.loaded if SPLITS.index(c.split) < SPLITS.index(split)]
            drops = config.drops_overlaps
            held_out = conditions.list_held_out() if drops and split == "validation" else []
            if earlier and (
                scored := [c for c in conditions.loaded if c.split == split] + held_out
            ):
                sets = {"train": earlier, "test": scored}
                inputs = {role: [self.jobs[c] for c in members] for role, members in sets.items()}
                settings = OverlapSettings(
                    validation=config.validation_fraction if held_out else 0, drops=drops
                )
                counts = [count_images([self.jobs[c]]) for c in (*earlier, *scored)]
                megabytes = (
                    400 + costs.estimate_pixels_mb(counts, self.size, False) + sum(counts) / 1000
                )
                cost = Cost(sum(counts), 2e-4 * self.size / 32, megabytes)
                yield split, index.add_job("duplicates", split, settings, inputs, Code(), cost)

    def get_exclusions(self, split: str) -> list[Job[OverlapSettings]]:
        """Return the job, if any, that lists the images to exclude from the scores of `split`."""
        search = self.duplicate_searches.get(split)
        return [search] if search and search.settings.drops else []

    @property
    def clean(self) -> DataJob:
        return self.jobs[TRAIN]

    def list_corrupted_jobs(self, training_set: TrainingSet) -> list[DataJob]:
        return [
            self.jobs[condition]
            for condition in self.conditions.list_training_conditions(training_set)
        ]

    def list_scored_jobs(self, split: str, corruptions: Iterable[str]) -> list[DataJob]:
        """List the jobs of `corruptions` by name and severity. "" is the clean set."""
        scored = (
            c for name in sorted(corruptions) for c in self.conditions.list_scored(split, name)
        )
        return [self.jobs[c] for c in scored if c in self.jobs]

    def list_selection_jobs(self, corruptions: list[str]) -> list[DataJob]:
        """List the jobs of `corruptions` that model selection uses."""
        return [
            self.jobs[c]
            for c in self.conditions.selection_conditions
            if c.corruption in corruptions
        ]


def _add_split_settings(
    settings: DataSettings, contents: SetInfo, validation_fraction: float
) -> DataSettings:
    """Set the fields about image names only where they affect a result, to keep other addresses."""
    is_split = settings.condition.split == "train" and validation_fraction > 0
    uses_names = is_split or settings.subset is not None
    fields = {
        "paired": contents.paired if is_split or not contents.is_labelled else None,
        "unique_names": (contents.has_repeated_names and uses_names) or None,
    }
    return settings.model_copy(update=fields)


def _require_imagecorruptions(corruption: str, size: int) -> None:
    if not importlib.util.find_spec("imagecorruptions"):
        raise UserError(
            f"corruptions: the dataset has no {corruption}, and synthesising it needs a package: "
            "pip install imagecorruptions-imaug"
        )
    if size < 32:
        raise UserError(f"dataset.size: {corruption} needs at least 32 pixels, not {size}.")
