"""Assigning each job its directory, and finding the results that `results/` already contains."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from weatherproof.pipeline.job import (
    Code,
    Cost,
    Job,
    discard_damaged_result,
    get_output_path,
    is_finished,
)
from weatherproof.pipeline.migrations import format1, format2
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store import fingerprint
from weatherproof.pipeline.store.retraining import Retrainings
from weatherproof.runtime.files import copy_file, link_or_copy
from weatherproof.runtime.locks import hold_lock
from weatherproof.runtime.syntax import hash_value
from weatherproof.schema.fields import Section
from weatherproof.schema.settings import Compute

Inputs = Mapping[str, Sequence[Job[Any]]]


class JobIndex:
    """A study's jobs by address. Planning only reads the disk; nothing is written until commit."""

    def __init__(self, study: Path, compute: Compute, retrained: Collection[str] = ()) -> None:
        """`retrained` has the `Job.recipe` of each model to train again."""
        self.study, self.compute = study, compute
        self.retrainings = Retrainings(study, retrained)
        self.jobs: dict[str, Job[Any]] = {}
        self.finished: set[str] = set()
        self.reused: dict[str, Path] = {}  # finished, but in another study's directory
        self._missing_models: dict[str, set[str]] = {}  # upstream of each job
        self._stale: set[str] = set()  # finished, but to be recomputed after those models
        self._other_studies = sorted(path for path in study.parent.glob("*/") if path != study)
        self._aliases = format1.AliasTable(study.parent)
        self._list_directories = cache(_list_directories)

    def add_job[S: Section](
        self,
        stage: str,
        name: str,
        settings: S,
        inputs: Inputs,
        code: Code,
        cost: Cost,
        **job_fields: Any,
    ) -> Job[S]:
        """Register a job and return it. `inputs` maps roles to upstream jobs."""
        inputs = {role: jobs for role, jobs in inputs.items() if jobs}
        upstream = [job for jobs in inputs.values() for job in jobs]
        changes = fingerprint.get_code_changes(stage, code)
        lineage = {item: state for job in upstream for item, state in job.lineage.items()} | changes
        recipes = {role: [job.recipe for job in jobs] for role, jobs in inputs.items()}
        recipe = hash_value([settings.model_dump(mode="json"), recipes])
        name = re.sub(r"[^A-Za-z0-9+]+", "-", name).strip("-")[:120]
        directory = self.study / stage / f"{name}-{hash_value([recipe, lineage])}"
        addresses = {role: [job.address for job in jobs] for role, jobs in inputs.items()}
        identities = {key: value for job in upstream for key, value in job.data.items()}
        job_fields.setdefault("data", identities)
        job_fields |= {"cost": cost, "compute": self.compute}
        job = Job(directory, settings, addresses, code, changes, lineage, recipe, **job_fields)
        job = self._locate_job(self.retrainings.select_version(job))
        if STAGES[stage].role in ("derived", "page"):
            self._missing_models[job.address] = {
                model
                for input_job in upstream
                for model in self._missing_models.get(input_job.address, ())
            }
            if self._missing_models[job.address] and job.address in self.finished:
                self.finished.remove(job.address)
                self.reused.pop(job.address, None)
                self._stale.add(job.address)
        elif stage in ("runs", "probes", "variations") and job.address not in self.finished:
            self._missing_models[job.address] = {job.address}
        return self.jobs.setdefault(job.address, job)

    def list_pending(self, targets: Iterable[Job[Any]]) -> list[Job[Any]]:
        """List the jobs that `targets` need, in topological order. Finished jobs need no inputs."""
        needed: set[str] = set()
        stack = [job.address for job in targets]
        while stack:
            if (address := stack.pop()) not in self.finished and address not in needed:
                needed.add(address)
                stack += self.jobs[address].input_addresses
        return [job for address, job in self.jobs.items() if address in needed]

    def commit_jobs(self, jobs: Sequence[Job[Any]]) -> None:
        """Write `job.json` for `jobs`, copy reused results, and delete stale outputs."""
        self._aliases.save()
        self.retrainings.save()
        for address, origin in self.reused.items():
            self.jobs[address].save()
            _reuse_result(origin, self.study / address)
        format2.replace_hard_links(self.jobs[address].output for address in self.finished)
        running = {job.address for job in jobs}
        for address in self._stale:
            if self._missing_models[address] & running:
                get_output_path(self.study / address).unlink(missing_ok=True)
        for job in jobs:
            job.save()

    def _locate_job[S: Section](self, job: Job[S]) -> Job[S]:
        studies = (self.study, *self._other_studies)
        same_name = [
            directory
            for study in studies
            for directory in self._list_directories(study / job.stage)[job.name]
        ]
        addresses = dict.fromkeys([job.address, *self._aliases.find_aliases(job, same_name)])
        candidates = (study / address for study in studies for address in addresses)
        existing = [directory for directory in candidates if directory in same_name]
        finished = next(filter(is_finished, existing), None)
        in_study = [directory for directory in existing if directory.parents[1] == self.study]
        chosen = finished if finished in in_study else next(iter(in_study), job.directory)
        located = replace(job, directory=chosen)
        if finished:
            self.finished.add(located.address)
            if finished != located.directory:
                self.reused[located.address] = finished
        return located


def _list_directories(stage_directory: Path) -> dict[str, list[Path]]:
    """Group a stage's result directories by job name."""
    directories = defaultdict(list)
    for directory in sorted(stage_directory.glob("*")):
        directories[directory.name.rpartition("-")[0]].append(directory)
    return directories


def _reuse_result(source: Path, directory: Path) -> None:
    """Copy another study's finished result, the output last. Only images are hard-linked."""
    files = [
        file for file in source.glob("[!.]*.*") if file.name != "job.json" and file.suffix != ".txt"
    ]
    transfer = link_or_copy if source.parent.name == "data" else copy_file
    with hold_lock(directory / ".lock"):
        if not is_finished(directory):
            discard_damaged_result(directory)
            for file in sorted(files, key=get_output_path(source).__eq__):
                transfer(file, directory / file.name)
