"""From a config to every job of the study."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from weatherproof.config.settings import Config
from weatherproof.config.sweep import expand_sweep
from weatherproof.errors import UserError
from weatherproof.pipeline import stages
from weatherproof.pipeline.job import Code, Cost, Job
from weatherproof.pipeline.plan.conditions import BUILTIN_BACKEND
from weatherproof.pipeline.plan.data import count_images
from weatherproof.pipeline.plan.dataset_scan import ScanCache
from weatherproof.pipeline.plan.grid import Grid
from weatherproof.pipeline.plan.labels import Labels
from weatherproof.pipeline.store.index import Inputs, JobIndex
from weatherproof.schema.conditions import Condition
from weatherproof.schema.fields import Section
from weatherproof.schema.settings import Compute

PAGE_COST = Cost(1, 0.5, 500)


class Plan:
    """`index.jobs` holds the jobs in topological order. `report` and `preview` are the targets."""

    def __init__(self, config: Config, retrained: Collection[str] = ()) -> None:
        """`retrained` has the `Job.recipe` of each finished model to train again."""
        self.index = JobIndex(config.directory, config.compute, retrained)
        scans: ScanCache = {}
        self.grids = [Grid(point, self.index, scans) for point in expand_sweep(config)]
        self.conditions, self.size = self.grids[0].conditions, max(grid.size for grid in self.grids)
        methods = {"methods": self.grids[0].config.methods}
        self.config = config.with_validation_fraction(
            self.conditions.config.validation_fraction
        ).model_copy(update=methods)
        self.inventory, self.data = self.conditions.inventory, self.grids[0].data
        self.runs = [row for grid in self.grids for row in grid.runs]
        self.variations = [row for grid in self.grids for row in grid.variations.values()]
        self.labels = Labels(self.config, self.grids[0].swept)
        self._reject_ineffective_sweeps()
        self._add_pages()

    def list_required_jobs(self, page: Job[Any]) -> list[Job[Any]]:
        """Return the unfinished models that `page` covers, and `page` itself.

        Any other job runs only if one of these depends on it.
        """
        trained = self.list_stage_jobs("variations", *["runs", "probes"] * (page is self.report))
        return [*(job for job in trained if job.address not in self.index.finished), page]

    def list_pending_jobs(self) -> list[Job[Any]]:
        return self.index.list_pending(self.list_required_jobs(self.report))

    def list_stage_jobs(self, *names: str) -> list[Job[Any]]:
        return [job for job in self.index.jobs.values() if job.stage in names]

    def list_remarks(self) -> Iterator[str]:
        """Yield a message for each input that planning ignored, and each method that it added."""
        yield from self.conditions.list_warnings()
        yield from self.labels.list_warnings()
        for name in self.grids[0].baselines:
            yield f"{name} is added to methods, as the fallback for a selection without labels."
        if len(self.config.methods) == 1 and self.config.method_entries[0].unlabelled:
            yield "Add vanilla to methods, so that an adaptation that does harm can be rejected."
        if not self.config.training_data_kinds & {"variation", "corrupted"}:
            for condition in self.conditions.loaded:
                contents = self.conditions.available[condition]
                if contents.labelled_count and not contents.is_labelled:
                    yield f"No method trains on the labels in {condition}. adapted-probe would."

    @cached_property
    def preflight_jobs(self) -> dict[str, list[Job[Any]]]:
        """For each stage, the short jobs that must finish first so that their errors come early.

        One may reject the dataset, or report that no variation model fits it.
        """
        pending = self.list_pending_jobs()
        duplicate_searches = [
            job for job in pending if job.stage == "duplicates" and job.settings.drops
        ]
        fits = [job for job in pending if job.stage == "variations" and "judge" in job.inputs]
        return {
            "judges": duplicate_searches,
            "variations": duplicate_searches,
            "runs": duplicate_searches + fits,
            "features": duplicate_searches,
        }

    def _add_pages(self) -> None:
        """Add the table, figure and report jobs, whose addresses cover all that they show."""
        settings = stages.ReportSettings(
            config=self.config.model_copy(update={"compute": Compute()}),
            published=self.inventory.is_published,
            variations=self.variations,
        )
        variation_inputs = {
            stage: self.list_stage_jobs(stage) for stage in ("variations", "diagnostics")
        }
        self.preview = self._add_page("previews", settings, variation_inputs)
        details = {
            "runs": self.runs,
            "data": list(self._list_data_rows()),
            "remarks": list(self.list_remarks()),
        }
        scored_stages = ["duplicates", "runs", "pretrained", "sites", "predictions", "evaluations"]
        scored_stages += ["probes", "readouts"]
        inputs = variation_inputs | {stage: self.list_stage_jobs(stage) for stage in scored_stages}
        self.tables = self._add_page("summaries", settings.model_copy(update=details), inputs)
        style = self.config.report.style
        files = [style] if style and Path(style).expanduser().is_file() else []
        plots = self._add_page("plots", self.config.report, {"tables": [self.tables]}, *files)
        report_inputs: Inputs = {**variation_inputs, "tables": [self.tables], "figures": [plots]}
        self.report = self._add_page("reports", settings, report_inputs)

    def _list_data_rows(self) -> Iterator[stages.DataRow]:
        default_backend = BUILTIN_BACKEND.name if self.conditions.source.synthetic else None
        for condition, job in self.data.items():
            backend = self.conditions.synthesised.get(condition)
            contents = self.inventory.contents[Condition(condition.split) if backend else condition]
            yield stages.DataRow(
                condition=condition,
                images=None if contents and contents.is_expected else count_images([job]),
                drawn_by=backend.name if backend else default_backend,
                identity=job.settings.identity,
                job=job.address,
            )

    def _add_page[S: Section](self, stage: str, settings: S, inputs: Inputs, *files: str) -> Job[S]:
        return self.index.add_job(stage, "study", settings, inputs, Code(files=[*files]), PAGE_COST)

    def _reject_ineffective_sweeps(self) -> None:
        """Raise a UserError if a swept setting changes no job."""
        for key in self.grids[0].swept:
            outcomes = defaultdict(set)
            for grid in self.grids:
                others = repr([value for name, value in grid.swept.items() if name != key])
                outcomes[others].add(repr([run.model_dump(exclude={"swept"}) for run in grid.runs]))
            if len(outcomes) < len(self.grids) and max(map(len, outcomes.values())) == 1:
                raise UserError(
                    f"sweep: {key} changes no result of this study. Is the method, network or "
                    "adaptation that uses it listed?"
                )
